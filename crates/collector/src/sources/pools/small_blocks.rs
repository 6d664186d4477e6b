//! Which of PyTorch's blocks a continuous recording leaves without a stack.
//!
//! A job that waits for its host has mostly small tensors, and their stacks are most of what it
//! pays between windows. They explain a failure or a leak only if there come to be more of them,
//! so they have none while they hold less than they did in the first steps.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpuscope_allocator::Settings;
use gpuscope_format::word;

use crate::runtime::{log, traced};

/// Bounds what a failed allocation's report can lack lines for.
const MOST_BYTES: i64 = 256 << 20;
/// `backward` is known by the stack of the loss's gradient, which is no larger than this.
const SCALAR_BYTES: u64 = 8;

static IS_USUAL: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct SmallBlocks {
    bytes: i64,
    usual_bytes: i64,
    has_told: bool,
}

pub fn needs_stack(requested: u64) -> bool {
    let is_small = requested > SCALAR_BYTES && Settings::is_small(requested);
    !(is_small && traced::is_between() && traced::is_steady() && IS_USUAL.load(Relaxed))
}

impl SmallBlocks {
    /// `sign` is 1 for an allocation, and -1 for a free.
    #[inline]
    pub fn count(&mut self, requested: u64, sign: i64) {
        if !traced::is_continuous() || !Settings::is_small(requested) {
            return;
        }
        self.bytes += sign * requested.next_multiple_of(512) as i64;
        if !traced::is_steady() {
            self.usual_bytes = self.usual_bytes.max(self.bytes).min(MOST_BYTES);
        } else if !std::mem::replace(&mut self.has_told, true) {
            tell(self.usual_bytes);
        }
        IS_USUAL.store(self.bytes < self.usual_bytes, Relaxed);
    }
}

#[cold]
fn tell(bytes: i64) {
    // Rounded up, with room for the one block that crosses the limit.
    let mib = (bytes >> 20) + 2;
    let message = format!("up to {mib} MiB of small tensors from between windows have no stack");
    log::note(word::INFO, "small-tensors", 1, message);
}
