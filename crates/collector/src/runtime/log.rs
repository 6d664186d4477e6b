//! Diagnostics, from any thread.

use gpuscope_format::{StrId, word};

use super::output::Output;
use super::{os, queue};

/// Adds a row to `diagnostics`.
pub fn note(severity: StrId, code: &'static str, count: i64, message: String) {
    queue::submit(message.len(), move |out| out.diagnostic(severity, code, count, &message));
}

/// Prints a warning, and adds it to `diagnostics`.
pub fn warn(code: &'static str, message: String) {
    os::warn(&message);
    queue::submit(0, Output::want_file);
    note(word::WARNING, code, 1, message);
}
