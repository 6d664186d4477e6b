//! One recording, from its start to its end, and the thread that steers it.
//!
//! Other threads never stop anything themselves. They ask, and wait for a bounded time, so that
//! neither a stuck disk nor a stuck driver can hang the job.

use std::sync::Once;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use gpuscope_format::{StrId, word};

use crate::accesses::{self, Following};
use crate::cupti::Tracing;
use crate::gpus::Watch;
use crate::options::{Mode, Options};
use crate::output::Output;
use crate::writing::Writing;
use crate::{intercept, os, pacing, pools, queue, ranges};

const POLL: Duration = Duration::from_millis(20);
/// It is shorter at first, so that a job that is killed young still leaves a trace.
const FLUSH_EVERY: Duration = Duration::from_millis(200);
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
}

impl Request {
    /// How long to wait for the kernels that are still on the GPU.
    fn grace(self) -> Duration {
        Duration::from_secs(match self {
            Request::Unsubscribe => 0,
            Request::Checkpoint | Request::Exit => 1,
            Request::StepAside => 5,
            Request::Stop => 30,
        })
    }

    fn is_made(self) -> bool {
        REQUESTS.load(SeqCst) & self as u8 != 0
    }

    fn answer(self) {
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
    os::wait_until(request.grace() + PATIENCE, || !request.is_made() || !is_running())
}

/// Puts a row in `diagnostics`, from any thread.
pub fn note(severity: StrId, code: &'static str, count: i64, message: String) {
    queue::submit(message.len(), move |out| out.diagnostic(severity, code, count, &message));
}

/// Tells the user now, and the reader of the trace later.
pub fn complain(code: &'static str, message: String) {
    os::warn(&message);
    queue::submit(0, Output::want_file);
    note(word::WARNING, code, 1, message);
}

pub fn start(options: Options) -> Result<(), String> {
    if RECORDER.swap(std::process::id(), SeqCst) == std::process::id() {
        return Err("this process is being recorded already".into());
    }
    REQUESTS.store(0, SeqCst);
    os::quiet_panics();
    let ending = Ending;
    if options.mode != Mode::Injected {
        queue::clear();
        ranges::clear();
        pools::arm();
    }
    queue::open_here();
    pools::begin();
    let no_thread = |error| format!("cannot start a thread: {error}");
    let writing = Writing::start(&options).map_err(no_thread)?;
    let mut session = Session {
        tracing: None,
        accesses: None,
        watch: None,
        writing: Some(writing),
        _ending: ending,
    };
    if options.mode != Mode::SensorsOnly {
        if let Some(seconds) = options.separate_energy_s {
            pacing::configure(seconds);
        }
        session.accesses = Following::start(&options);
        if !session.is_patching() {
            session.tracing = Tracing::start(&options)
                .map_err(|(code, why)| complain(code, format!("kernels are not recorded: {why}")))
                .ok();
        }
        intercept::exits();
    }
    if session.tracing.is_some() || session.is_patching() || options.mode == Mode::SensorsOnly {
        session.watch = Some(Watch::start(&options).map_err(no_thread)?);
    }
    // Registered after CUPTI's and NVML's own handlers, so it runs before them.
    static AT_EXIT: Once = Once::new();
    // SAFETY: this library is never unloaded.
    AT_EXIT.call_once(|| unsafe {
        libc::atexit(at_exit);
    });
    os::spawn("gpuscope", move || session.run(&options)).map(drop).map_err(no_thread)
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

/// Marks the recording as over, however it ends.
struct Ending;

impl Drop for Ending {
    fn drop(&mut self) {
        queue::close();
        os::guard((), pools::end);
        RECORDER.store(0, SeqCst);
    }
}

struct Session {
    tracing: Option<Tracing>,
    accesses: Option<Following>,
    watch: Option<Watch>,
    writing: Option<Writing>,
    _ending: Ending,
}

impl Session {
    fn is_patching(&self) -> bool {
        self.accesses.as_ref().is_some_and(Following::excludes_cupti)
    }

    fn run(mut self, options: &Options) {
        let started = Instant::now();
        let mut flushed = started;
        loop {
            let now_ns = os::now_ns();
            if let Some(end) = [Request::Exit, Request::Stop].into_iter().find(|end| end.is_made())
            {
                return self.leave_gpu(end);
            }
            if now_ns > options.window.end_ns {
                return self.leave_gpu(Request::StepAside);
            }
            if self.writing.as_ref().is_none_or(Writing::has_failed) {
                return;
            }
            self.serve();
            if let Some(tracing) = &mut self.tracing {
                if now_ns >= options.window.start_ns {
                    tracing.enable_work();
                }
                if flushed.elapsed() >= FLUSH_EVERY.min(started.elapsed() / 10) {
                    tracing.flush();
                    flushed = Instant::now();
                }
            }
            thread::sleep(POLL);
        }
    }

    fn serve(&mut self) {
        if Request::Unsubscribe.is_made() {
            if self.tracing.as_mut().is_some_and(Tracing::unsubscribe) {
                let message = "the job subscribed to CUPTI's callbacks, so later driver \
                               allocations have no stack";
                note(word::INFO, "subscriber-taken", 1, message.into());
                accesses::lose_sight();
            }
            Request::Unsubscribe.answer();
        }
        if Request::StepAside.is_made() {
            if self.tracing.is_some() {
                let message = "the job started a profiler of its own, and CUPTI serves only one. \
                               The trace keeps the kernels so far, and has none from here on.";
                complain("stepped-aside", message.into());
                accesses::lose_sight();
                self.leave_gpu(Request::StepAside);
            }
            Request::StepAside.answer();
        }
        if Request::Checkpoint.is_made() {
            if let Some(tracing) = &self.tracing {
                tracing.settle(Request::Checkpoint.grace());
            }
            self.accesses.iter().for_each(|accesses| accesses.settle(Request::Checkpoint.grace()));
            self.writing.iter().for_each(Writing::catch_up);
            Request::Checkpoint.answer();
        }
    }

    fn leave_gpu(&mut self, reason: Request) {
        if let Some(tracing) = self.tracing.take() {
            tracing.settle(reason.grace());
        }
        self.accesses.iter().for_each(|accesses| accesses.settle(reason.grace()));
        // The last records may be the first sign that a GPU was used.
        self.writing.iter().for_each(Writing::catch_up);
        self.watch = None;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        (self.tracing, self.watch) = (None, None);
        queue::close();
        if let Some(writing) = self.writing.take() {
            writing.finish();
        }
    }
}
