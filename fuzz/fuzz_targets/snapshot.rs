//! PyTorch memory snapshots, and the pickle reader under them.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| gpuscope_fuzz::load(bytes));
