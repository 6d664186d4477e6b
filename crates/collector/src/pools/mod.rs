//! Blocks inside the pools of frameworks, and the stacks that allocated them.
//!
//! The job's threads note raw events in the `inbox`, often while they hold an allocator's lock.
//! So nothing here waits for Python's lock, or for the disk. The writer thread then turns the
//! events into rows, in the `ledger`.

mod api;
mod elf;
mod event;
mod inbox;
mod ledger;
mod operators;
mod rescue;
mod stacks;
mod torch;

use std::sync::Mutex;

use gpuscope_format::word;

use crate::os::{self, PerProcess};
use crate::output::Output;
use crate::session;
use ledger::Ledger;

/// The driver calls, without `_v2` or `_ptsz`, on whose entry `allocating` runs.
pub const ALLOCATING_CALLS: &[&str] = &[
    "cuArray3DCreate",
    "cuArrayCreate",
    "cuMemAlloc",
    "cuMemAllocAsync",
    "cuMemAllocFromPoolAsync",
    "cuMemAllocHost",
    "cuMemAllocManaged",
    "cuMemAllocPitch",
    "cuMemCreate",
    "cuMemHostAlloc",
    "cuMipmappedArrayCreate",
];

/// Only the writer thread takes this lock.
static LEDGER: PerProcess<Mutex<Ledger>> = PerProcess::new();

/// This process will be recorded.
pub fn arm() {}

/// A file starts.
pub fn begin() {
    stacks::prepare();
    if stacks::python_is_unknown() {
        let message = "The frames of this Python cannot be read, so stacks are native ones.";
        session::note(word::INFO, "python-unknown", 1, message.into());
    }
    rescue::schedule();
}

/// Runs on the writer thread, many times a second and once more before the file ends.
pub fn drain(out: &mut Output) {
    os::lock(LEDGER.get()).drain(out);
}

/// The file has ended.
pub fn end() {
    inbox::clear();
    *os::lock(LEDGER.get()) = Ledger::default();
}

/// Runs on the thread that is about to allocate.
pub fn allocating(correlation: u32) {
    let seen = stacks::look(u64::MAX);
    inbox::with(|inbox| inbox.stacks.note_call(correlation, seen));
}

/// The calling thread's stack. Only one that is `needed` may use up the time for unwinding.
pub fn stack_here(needed: bool) -> Option<i64> {
    match stacks::look(if needed { u64::MAX } else { 0 }) {
        stacks::Seen::Skipped if !needed => None,
        seen => inbox::with(|inbox| inbox.stacks.intern(seen))?.map(i64::from),
    }
}

/// The time, later than that of every event so far, and earlier than the next.
pub fn now_ns() -> i64 {
    inbox::with(inbox::Inbox::now_ns).unwrap_or_else(os::now_ns)
}

/// The stack that `allocating` saw.
pub fn stack_of(correlation: u32, out: &mut Output) -> Option<i64> {
    let (stack, fresh) = inbox::visit(|inbox| {
        let stacks = &mut inbox.stacks;
        (stacks.take_call(correlation), stacks.take_fresh())
    })?;
    os::lock(LEDGER.get()).write_stacks(fresh, out);
    stack.map(i64::from)
}
