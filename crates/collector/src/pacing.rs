//! Varies the schedule of launches, so that the energy of kernels can be told apart.

use crate::output::Output;

/// Runs when a recording starts with `--separate-energy`.
pub fn configure(_seconds: f64) {}

/// Runs on the thread that is about to launch a kernel.
pub fn before_launch() {}

/// Runs on the writer thread, many times a second and once more before the file ends.
pub fn drain(_out: &mut Output) {}
