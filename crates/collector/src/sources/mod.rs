//! The sources of a trace's rows. `session` lists those that a recording starts.

pub mod accesses;
pub mod activity;
pub mod counters;
pub mod graphs;
pub mod host;
pub mod nvtx;
pub mod operators;
pub mod pacing;
pub mod pools;
pub mod sensors;
pub mod windows;

use std::time::Duration;

use crate::nvidia::callbacks::Listener;
use crate::runtime::writer::Drain;

/// The steps in which a recording ends, in their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lifetime {
    /// Until just before CUPTI's callbacks end.
    Callbacks,
    /// Until the GPU's work is no longer traced.
    Activity,
    /// Until the last activity record has been written.
    LastRecord,
    /// Until the file is closed.
    File,
}

/// A source starts when it is made, and stops when it is dropped. It sends rows through
/// `runtime::queue`, or buffers events itself and writes them in its `Drain`.
pub trait Source: Send {
    fn lifetime(&self) -> Lifetime {
        Lifetime::File
    }

    /// Its work on the writer thread, which goes on until the file is closed.
    fn drain(&self) -> Option<Drain> {
        None
    }

    /// The driver calls that it wants to hear of, on the job's threads.
    fn listener(&self) -> Option<Listener> {
        None
    }

    /// Runs about every 20 ms on the session's thread.
    fn poll(&mut self) {}

    /// Waits, for at most `timeout`, until the GPU work launched so far has been queued as rows.
    fn settle(&self, _timeout: Duration) {}

    /// Another tool is about to have CUPTI's callbacks, and the recording goes on without them.
    fn replace_callbacks(&mut self) {}

    /// Another tool has CUPTI's callbacks, so the listener is not called from here on.
    fn callbacks_taken(&self) {}
}
