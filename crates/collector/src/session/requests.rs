//! How the job's threads reach the session's thread.
//!
//! They never stop anything themselves. They ask, and wait for a bounded time, so that neither a
//! stuck disk nor a stuck driver can hang the job.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use crate::runtime::os;

/// How long a thread waits for its request, on top of the wait for running kernels.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Request {
    /// Write all that is known, since the process may be replaced.
    Checkpoint = 1,
    /// Someone else wants CUPTI's one callback subscription.
    Unsubscribe = 2,
    /// Someone else wants CUPTI's activity records.
    StepAside = 4,
    /// The process is ending.
    Exit = 8,
    /// The recorded block has ended, and its kernels may be running still.
    Stop = 16,
    /// The job stands still, so CUPTI can be finalised and started again.
    Restart = 32,
}

impl Request {
    /// How long to wait for the kernels that are still on the GPU.
    pub fn timeout(self) -> Duration {
        Duration::from_secs(match self {
            Request::Unsubscribe | Request::Restart => 0,
            Request::Checkpoint | Request::Exit => 1,
            Request::StepAside => 5,
            Request::Stop => 30,
        })
    }

    pub fn is_made(self) -> bool {
        REQUESTS.load(SeqCst) & self as u8 != 0
    }

    pub fn answer(self) {
        REQUESTS.fetch_and(!(self as u8), SeqCst);
    }
}

/// The id of the process that is recording, or 0. A child of `fork` or `vfork` sees its parent's.
static RECORDER: AtomicU32 = AtomicU32::new(0);
static REQUESTS: AtomicU8 = AtomicU8::new(0);

fn is_running() -> bool {
    RECORDER.load(SeqCst) == std::process::id()
}

/// Makes a request, and says whether it was met in time. It is safe in a signal handler.
pub fn ask(request: Request) -> bool {
    if !is_running() {
        return true;
    }
    REQUESTS.fetch_or(request as u8, SeqCst);
    os::wait_until(request.timeout() + PATIENCE, || !request.is_made() || !is_running())
}

pub extern "C" fn at_exit() {
    if !ask(Request::Exit) {
        // A fixed text, since `_exit` may come from a signal handler, where we cannot allocate.
        let line =
            b"gpuscope: gave up waiting for the disk or the driver; the trace lacks its end\n";
        // SAFETY: the pointer and the length are those of `line`.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    }
}

/// This process counts as recording for as long as this lives.
pub struct Running(());

impl Running {
    pub fn claim() -> Option<Running> {
        (RECORDER.swap(std::process::id(), SeqCst) != std::process::id()).then(|| {
            REQUESTS.store(0, SeqCst);
            Running(())
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        RECORDER.store(0, SeqCst);
    }
}
