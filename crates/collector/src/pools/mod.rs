//! Blocks inside the pools of frameworks, and the stacks that allocated them.

use crate::output::Output;

/// The driver calls, without `_v2` or `_ptsz`, on whose entry `allocating` runs.
pub const ALLOCATING_CALLS: &[&str] = &[];

/// This process will be recorded.
pub fn arm() {}

/// A file starts.
pub fn begin() {}

/// Runs on the writer thread, many times a second and once more before the file ends.
pub fn drain(_out: &mut Output) {}

/// The file has ended.
pub fn end() {}

/// Runs on the thread that is about to allocate.
pub fn allocating(_correlation: u32) {}

/// The stack that `allocating` saw.
pub fn stack_of(_correlation: u32, _out: &mut Output) -> Option<i64> {
    None
}
