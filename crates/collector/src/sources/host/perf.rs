//! The registers and the stack of a running x86-64 thread, which the kernel copies for us on a
//! timer. Unlike a signal, that runs no code on the thread and ends none of its system calls.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::runtime::peek::{PAGE, word};
use crate::stacks::Snapshot;

pub const STACK_BYTES: usize = 16 << 10;
const RING_BYTES: usize = 32 * PAGE;
const PERIOD_NS: u64 = 1_000_000;
const HEAD: usize = 1024;
const TAIL: usize = 1032;
const SAMPLE: usize = 9;

/// The address of an event's mapping, which keeps it alive.
pub struct Ring(usize);

impl Ring {
    /// `None` where `perf_event_open` is not allowed.
    pub fn open(thread: i64) -> Option<Ring> {
        // `perf_event_attr`: the software task clock, in user code only, with rbp, rsp and rip.
        let mut event = [0u64; 12];
        event[..4].copy_from_slice(&[1 | (96 << 32), 1, PERIOD_NS, 3 << 12]);
        (event[5], event[10], event[11]) = (3 << 5, 7 << 6, STACK_BYTES as u64);
        let close_on_exec = 8u64;
        // SAFETY: the structure has the size that it states, and the descriptor is our own.
        unsafe {
            let (call, event) = (libc::SYS_perf_event_open, event.as_ptr());
            let file = libc::syscall(call, event, thread, -1i64, -1i64, close_on_exec) as i32;
            (file >= 0).then_some(())?;
            let rights = libc::PROT_READ | libc::PROT_WRITE;
            let at =
                libc::mmap(ptr::null_mut(), PAGE + RING_BYTES, rights, libc::MAP_SHARED, file, 0);
            libc::close(file);
            (at != libc::MAP_FAILED).then(|| Ring(at as usize))
        }
    }

    /// The newest sample since the last call.
    pub fn take(&mut self) -> Option<Snapshot> {
        // SAFETY: both are aligned words of the mapping's first page.
        let [head, tail] =
            [HEAD, TAIL].map(|at| unsafe { AtomicUsize::from_ptr((self.0 + at) as _) });
        // SAFETY: records are aligned, and the kernel leaves those between tail and head alone.
        let read = |at: usize| unsafe { *((self.0 + PAGE + at % RING_BYTES) as *const usize) };
        let (end, mut at, mut newest) =
            (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed), None);
        while at < end {
            let (kind, length) = (read(at) as u32 as usize, (read(at) >> 48).max(8));
            newest = (kind == SAMPLE).then_some(at..at + length).or(newest);
            at += length;
        }
        let words = newest.unwrap_or_default().step_by(8).map(|at| read(at).to_ne_bytes());
        let record = words.collect::<Vec<_>>().into_flattened();
        tail.store(end, Ordering::Release);
        let copied = word(&record, record.len().checked_sub(8)?)?;
        Some(Snapshot {
            frame_pointer: word(&record, 16),
            stack_pointer: word(&record, 24)?,
            instruction: word(&record, 32)?,
            stack: record.get(48..)?.get(..copied)?.to_vec(),
        })
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing refers to it.
        unsafe { libc::munmap(self.0 as _, PAGE + RING_BYTES) };
    }
}
