//! Logs of nvidia-smi and dcgmi, alone and beside a trace, with and without the options.

#![no_main]

use gpuscope_core::import::Options;

const TRACE: &[u8] =
    br#"[{"ph": "X", "cat": "kernel", "name": "k", "ts": 1700000001000000, "dur": 1e6, "pid": 0}]"#;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let options = match bytes.len() % 3 {
        0 => Options::new(Some("UTC+01:00"), Some(50.0)).unwrap(),
        _ => Options::default(),
    };
    gpuscope_fuzz::load_all(&[bytes, TRACE][..1 + bytes.len() % 2], &options);
});
