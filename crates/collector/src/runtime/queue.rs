//! The bounded queue from the job's threads to the writer thread.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};

use super::os::{self, PerProcess};
use super::output::Output;

/// About two seconds of the fastest launch rate.
const CAPACITY_BYTES: usize = 64 << 20;

type Work = Box<dyn FnOnce(&mut Output) + Send>;

#[derive(Default)]
struct Queue {
    waiting: Mutex<Vec<(usize, Work)>>,
    bytes: AtomicUsize,
    lost: AtomicUsize,
}

static QUEUE: PerProcess<Queue> = PerProcess::new();
static OPEN: AtomicBool = AtomicBool::new(false);
/// The `fork_count` of the process whose writer reads the queue, or `NOBODY` before there is one.
static OWNER: AtomicU32 = AtomicU32::new(NOBODY);
const NOBODY: u32 = u32::MAX;

/// Whether events are wanted. Under `gpuscope record` they are from the start of the process,
/// before CUDA wakes the writer. They are not in a fork of a process that has a writer.
pub fn is_open() -> bool {
    OPEN.load(Relaxed) && [NOBODY, os::fork_count()].contains(&OWNER.load(Relaxed))
}

/// Accepts events for a writer that is yet to start.
pub fn open() {
    OPEN.store(true, Relaxed);
}

/// Accepts events for a writer in this process.
pub fn open_here() {
    QUEUE.get();
    OWNER.store(os::fork_count(), Relaxed);
    open();
}

pub fn close() {
    OPEN.store(false, Relaxed);
}

pub fn has_room(bytes: usize) -> bool {
    QUEUE.get().bytes.load(Relaxed) + 2 * bytes <= CAPACITY_BYTES
}

/// Hands work that holds `bytes` of memory to the writer thread, and never waits for it.
/// Returns false when nothing is being recorded, or when the queue is full, which is counted.
pub fn submit(bytes: usize, work: impl FnOnce(&mut Output) + Send + 'static) -> bool {
    if !is_open() {
        return false;
    }
    let queue = QUEUE.get();
    let bytes = bytes + size_of_val(&work) + size_of::<(usize, Work)>();
    if queue.bytes.fetch_add(bytes, Relaxed) + bytes > CAPACITY_BYTES {
        queue.bytes.fetch_sub(bytes, Relaxed);
        count_lost(1);
        return false;
    }
    os::lock(&queue.waiting).push((bytes, Box::new(work)));
    true
}

/// Does all waiting work.
pub fn drain(out: &mut Output) {
    let queue = QUEUE.get();
    let waiting = std::mem::take(&mut *os::lock(&queue.waiting));
    for (bytes, work) in waiting {
        work(out);
        queue.bytes.fetch_sub(bytes, Relaxed);
    }
}

/// Counts events that were dropped because the writer was behind.
pub fn count_lost(count: usize) {
    QUEUE.get().lost.fetch_add(count, Relaxed);
}

pub fn take_lost() -> usize {
    QUEUE.get().lost.swap(0, Relaxed)
}

/// Throws away what an earlier recording left, since it belongs in no later file.
pub fn clear() {
    let queue = QUEUE.get();
    for (bytes, _) in std::mem::take(&mut *os::lock(&queue.waiting)) {
        queue.bytes.fetch_sub(bytes, Relaxed);
    }
    queue.lost.store(0, Relaxed);
}
