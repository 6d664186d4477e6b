//! Nsight Compute's CSV, and the detection of text formats.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| gpuscope_fuzz::load(bytes));
