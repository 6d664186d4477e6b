//! When CUPTI may be finalised and started again.
//!
//! Once it has traced a kernel, CUPTI slows every launch until it is finalised. But finalising
//! kills a job that has a CUDA graph, waits for every running kernel, and must not overlap another
//! thread's submissions. So the thread that marks the steps stops for it, and only if the GPU has
//! gone idle and the process has been seen to have neither graphs nor such threads.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::calls::BEGIN_CAPTURE;
use crate::nvidia::callbacks::CallbackData;
use crate::nvidia::cupti::{Cupti, Version};
use crate::nvidia::driver::Driver;
use crate::runtime::dynamic::fetch;
use crate::runtime::options::{Mode, Options};
use crate::runtime::os::{self, SECOND_NS};
use crate::runtime::traced;
use crate::stacks;

/// Each leaks about 0.1 MB of the host's memory.
const MOST_RESTARTS: u32 = 2048;
/// How long no other thread must have copied, allocated, loaded or waited. None may ever launch.
const QUIET_NS: i64 = 60 * SECOND_NS;
/// The same for the threads of autograd, which rest between steps.
const AUTOGRAD_QUIET: Duration = Duration::from_millis(10);
/// How long the job waits for the GPU, and how long it is left alone after waiting in vain.
const PATIENCE: Duration = Duration::from_millis(500);
const RETRY_NS: i64 = 600 * SECOND_NS;

/// Whether kernels have been traced since the last restart.
static IS_DUE: AtomicBool = AtomicBool::new(false);
static NOT_BEFORE_NS: AtomicI64 = AtomicI64::new(i64::MAX);
static RESTARTS: AtomicU32 = AtomicU32::new(0);
/// The process's one context, and the thread that marked the last step, or 0.
static CONTEXT: AtomicUsize = AtomicUsize::new(0);
static MARKING_THREAD: AtomicI64 = AtomicI64::new(0);
static IS_WAITING: AtomicBool = AtomicBool::new(false);
static IS_RESTARTING: AtomicBool = AtomicBool::new(false);

/// A recording starts. Only one that starts with CUDA sees every graph.
pub fn reset(cupti: &Cupti, options: &Options) {
    let is_safe = options.mode == Mode::Injected && cupti.version >= Version(12, 6);
    NOT_BEFORE_NS.store(if is_safe { 0 } else { i64::MAX }, SeqCst);
    IS_DUE.store(false, SeqCst);
}

pub fn forbid() {
    put_off(i64::MAX);
}

fn put_off(pause_ns: i64) {
    NOT_BEFORE_NS.fetch_max(os::monotonic_ns().saturating_add(pause_ns), SeqCst);
}

fn is_due() -> bool {
    IS_DUE.load(SeqCst) && traced::is_between() && os::monotonic_ns() >= NOT_BEFORE_NS.load(SeqCst)
}

/// A window opens. Says whether it is the first since CUPTI started.
pub fn note_tracing() -> bool {
    !IS_DUE.swap(true, SeqCst)
}

pub fn note_mark() {
    if ![0, os::thread_id()].contains(&MARKING_THREAD.swap(os::thread_id(), SeqCst)) {
        put_off(QUIET_NS);
    }
}

/// The slow calls that keep their callbacks between windows, so that another thread is seen in them.
pub fn is_watched(name: &str) -> bool {
    ["cuModuleLoad", "cuLibraryLoad", "cuCtxCreate"].iter().any(|start| name.starts_with(start))
}

pub fn note_call(name: &str, data: &CallbackData) {
    if NOT_BEFORE_NS.load(SeqCst) == i64::MAX {
        return;
    }
    let is_new_context = data.context != 0 && data.context != CONTEXT.load(SeqCst);
    if is_new_context && CONTEXT.swap(data.context, SeqCst) != 0
        || ["cuGraph", BEGIN_CAPTURE].iter().any(|start| name.starts_with(start))
    {
        forbid();
    }
    if ![0, os::thread_id()].contains(&MARKING_THREAD.load(SeqCst))
        && (IS_WAITING.load(SeqCst) || !stacks::is_autograd_thread())
    {
        put_off(if name.starts_with("cuLaunch") { i64::MAX } else { QUIET_NS });
    }
}

/// Runs on the thread that has marked a step, and gives the time that it lost, apart from its wait
/// for the GPU. `ask` has the session's thread call `if_safe`.
pub fn if_due(ask: fn()) -> Option<i64> {
    let driver = Driver::get().filter(|_| is_due())?;
    IS_WAITING.store(true, SeqCst);
    thread::sleep(AUTOGRAD_QUIET);
    // SAFETY: the pointer is writable.
    let current = fetch(|context| unsafe { driver.cuCtxGetCurrent(context) });
    let context = current.filter(|&it| it == CONTEXT.load(SeqCst) && is_due());
    let is_idle = context.is_some_and(|context| driver.wait_for(context, PATIENCE) == Ok(true));
    let asked = Instant::now();
    if is_idle {
        ask();
    }
    IS_WAITING.store(false, SeqCst);
    // `ask` gives up at once if the whole process was suspended meanwhile.
    os::wait_until(Duration::from_secs(5), || !IS_RESTARTING.load(SeqCst));
    if is_due() {
        put_off(RETRY_NS);
    }
    Some((AUTOGRAD_QUIET + asked.elapsed()).as_nanos() as i64)
}

pub fn is_awaited() -> bool {
    IS_WAITING.load(SeqCst) && is_due()
}

pub fn if_safe<T>(restart: impl FnOnce() -> T) -> Option<T> {
    IS_RESTARTING.store(true, SeqCst);
    let result = is_awaited().then(|| {
        IS_DUE.store(false, SeqCst);
        if RESTARTS.fetch_add(1, SeqCst) + 1 == MOST_RESTARTS {
            forbid();
        }
        restart()
    });
    IS_RESTARTING.store(false, SeqCst);
    result
}
