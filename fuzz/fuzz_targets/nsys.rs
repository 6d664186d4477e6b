//! SQLite exports of Nsight Systems.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| gpuscope_fuzz::load(bytes));
