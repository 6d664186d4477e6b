//! Kineto JSON: once as a user loads it, and once through a window of a few hundred bytes.

#![no_main]

use gpuscope_core::import::kineto_in_slices;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    gpuscope_fuzz::load(bytes);
    if let Ok(trace) = kineto_in_slices(bytes, 8 + bytes.len() % 40) {
        gpuscope_fuzz::read_all(&trace);
    }
});
