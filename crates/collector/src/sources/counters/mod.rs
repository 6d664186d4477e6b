//! Hardware counters for a few launches of each kernel. `docs/reference/kernels.md` describes them.
//!
//! No kernel is replayed. A replay restores memory between passes, pinned host memory too, and so
//! undoes whatever a data loader or another rank wrote meanwhile. Each pass is a launch of the
//! job's own instead, which has the GPU to itself: the launching thread waits for the GPU before
//! and after it, and other threads' launches wait for that thread.

mod exclusive;
mod launch;
mod metrics;
mod plan;
mod reading;
mod samples;

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use gpuscope_format::word;

use self::exclusive::ExclusiveLaunch;
use self::launch::{Call, Launch, Skip};
use self::plan::Plan;
use self::samples::{Purpose, Samples};
use super::{Lifetime, Source};
use crate::nvidia::callbacks::CallbackData;
use crate::nvidia::callbacks::Listener;
use crate::nvidia::cupti::Cupti;
use crate::nvidia::profiler::{Failure, HARDWARE_BUSY, Profiler};
use crate::runtime::options::{Mode, Options};
use crate::runtime::os::{self, PerProcess, SECOND_NS};
use crate::runtime::window::Window;
use crate::runtime::{log, queue};

pub use self::exclusive::probe;

/// How long to wait for the GPU. If that is not enough, we leave the job alone for as long, and
/// then for ever longer, since it may have a kernel that never ends.
const PATIENCE: Duration = Duration::from_secs(5);
/// How many times in a row CUPTI may find the counters taken, as by another rank on the GPU.
const REFUSALS: u32 = 100;

static WANTED: AtomicBool = AtomicBool::new(false);
static STATE: PerProcess<(Mutex<State>, Condvar)> = PerProcess::new();
/// When each launch that was held up began and ended, by correlation.
static PAUSED: PerProcess<Mutex<HashMap<u32, Pause>>> = PerProcess::new();
static ANY_PAUSED: AtomicBool = AtomicBool::new(false);

type Pause = (i64, Option<i64>);

#[derive(Default)]
struct State {
    /// `None` once measuring is over.
    profiler: Option<&'static Profiler>,
    window: Option<Window>,
    /// By device.
    plans: HashMap<i32, &'static Plan>,
    samples: Samples,
    /// Whether a thread has the GPU to itself, and how many others are inside a call.
    taken: bool,
    calling: usize,
    captures: usize,
    /// The one thread that has launched, for as long as the job has no way to signal a kernel.
    only_thread: Option<i64>,
    can_signal: bool,
    backoff_until: Option<Instant>,
    timeouts: u32,
    refusals: u32,
    skipped: HashMap<Skip, i64>,
}

fn state() -> MutexGuard<'static, State> {
    os::lock(&STATE.get().0)
}

/// Waits for as long as `busy` holds, within limits.
fn wait(
    state: MutexGuard<'static, State>,
    patience: Duration,
    busy: impl FnMut(&mut State) -> bool,
) -> MutexGuard<'static, State> {
    let waited = STATE.get().1.wait_timeout_while(state, patience, busy);
    waited.unwrap_or_else(PoisonError::into_inner).0
}

/// Held by a thread from the start to the end of a call.
enum CallGuard {
    Shared,
    Alone,
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        let mut state = state();
        if state.taken {
            STATE.get().1.notify_all();
        }
        match self {
            CallGuard::Shared => state.calling -= 1,
            CallGuard::Alone => state.taken = false,
        }
    }
}

type Entered = (Option<ExclusiveLaunch>, CallGuard);

thread_local! {
    /// The calls that this thread is in. Only the outermost has a guard.
    static INSIDE: RefCell<Vec<Option<Entered>>> = const { RefCell::new(Vec::new()) };
}

/// Counters are read for as long as this lives.
pub struct Counters;

impl Counters {
    pub fn start(cupti: &'static Cupti, options: &Options) -> Option<Counters> {
        let profiler = Some(Profiler::load(cupti).map_err(give_up).ok()?);
        // After a delay, tracing must have started, as it is paused for each pass.
        let start_ns = options.window.start_ns + SECOND_NS / 10;
        let window = Some(Window { start_ns, ..options.window });
        let can_signal = options.mode != Mode::Injected;
        *state() = State { profiler, window, can_signal, ..State::default() };
        WANTED.store(true, Relaxed);
        Some(Counters)
    }
}

impl Source for Counters {
    fn lifetime(&self) -> Lifetime {
        Lifetime::Callbacks
    }

    fn listener(&self) -> Option<Listener> {
        Some(Listener { wants: |_, name| launch::is_watched(name), called })
    }
}

impl Drop for Counters {
    /// The callback that ends an exclusive launch must still come, or the profiler would stay on.
    fn drop(&mut self) {
        state().profiler = None;
        let state = wait(state(), 12 * PATIENCE, |state| state.taken);
        WANTED.store(false, Relaxed);
        for (message, count) in state.samples.incomplete() {
            log::note(word::INFO, "counters-partial", count, message.into());
        }
        for (skip, &count) in &state.skipped {
            log::note(word::INFO, "counters-skipped", count, skip.message().into());
        }
    }
}

pub fn give_up(why: String) {
    log::warn("no-counters", format!("counters are not recorded: {why}"));
}

fn called(_: u32, name: &str, data: &CallbackData) {
    if !WANTED.load(Relaxed) || !queue::is_open() {
        return;
    }
    // It is borrowed if the call is CUPTI's own, and gone if the thread is ending.
    let _ = INSIDE.try_with(|inside| {
        let Ok(mut inside) = inside.try_borrow_mut() else { return };
        if data.call.is_entering() {
            // SAFETY: this is the data of a call with that name.
            let call = inside.is_empty().then(|| enter(unsafe { Call::of(name, data) }));
            inside.push(call);
        } else if let Some(Some((exclusive, guard))) = inside.pop() {
            // SAFETY: the call has returned.
            let (succeeded, captures) = unsafe { launch::outcome(name, data) };
            if captures != 0 {
                let mut state = state();
                state.captures = state.captures.saturating_add_signed(captures);
            }
            if let Some(exclusive) = exclusive {
                exclusive.end(succeeded);
            }
            if matches!(guard, CallGuard::Alone)
                && let Some(pause) = os::lock(PAUSED.get()).get_mut(&data.correlation)
            {
                pause.1 = Some(os::now_ns());
            }
        }
    });
}

fn enter(call: Call) -> Entered {
    let start_ns = os::now_ns();
    let mut state = wait(state(), 12 * PATIENCE, |state| state.taken);
    let Some((profiler, launch, purpose)) = state.choose(call) else {
        state.calling += 1;
        return (None, CallGuard::Shared);
    };
    state.taken = true;
    let state = wait(state, PATIENCE, |state| state.calling > 0);
    let alone = state.calling == 0 && state.captures == 0;
    drop(state);
    let guard = CallGuard::Alone;
    os::lock(PAUSED.get()).insert(launch.correlation, (start_ns, None));
    ANY_PAUSED.store(true, Relaxed);
    let message = "launches were paused for counters, so the gaps around them are not the job's. \
                   Their calls' names end in \"(counters)\".";
    log::note(word::WARNING, "counters-paused", 1, message.into());
    let begun = if alone { ExclusiveLaunch::begin(profiler, launch, purpose) } else { Ok(None) };
    match &begun {
        Ok(Some(_)) => self::state().timeouts = 0,
        Ok(None) => {
            let mut state = self::state();
            let time = PATIENCE * 4u32.pow(state.timeouts.min(8));
            state.timeouts += 1;
            state.back_off(time);
        }
        Err(failure) => self::state().fail(*failure),
    }
    (begun.ok().flatten(), guard)
}

impl State {
    fn choose(&mut self, call: Call) -> Option<(&'static Profiler, Launch, Purpose)> {
        let profiler = self.profiler.filter(|_| !self.taken)?;
        let thread = os::thread_id();
        self.can_signal |=
            matches!(call, Call::OpensChannel) || *self.only_thread.get_or_insert(thread) != thread;
        self.window.filter(|window| window.contains(os::now_ns()))?;
        let why = match call {
            Call::OpensChannel | Call::Other => return None,
            Call::Skipped(why) => why,
            Call::Kernel(_) if self.captures > 0 => Skip::Captured,
            Call::Kernel(launch) => {
                let purpose = self.samples.choose(&launch, self.can_signal)?;
                if self.backoff_until.is_none_or(|until| Instant::now() >= until) {
                    return Some((profiler, launch, purpose));
                }
                Skip::Busy
            }
        };
        *self.skipped.entry(why).or_default() += 1;
        None
    }

    fn back_off(&mut self, time: Duration) {
        self.backoff_until = Some(Instant::now() + time);
        *self.skipped.entry(Skip::Busy).or_default() += 1;
    }

    fn fail(&mut self, failure: Failure) {
        self.refusals += 1;
        if failure.1 == HARDWARE_BUSY && self.refusals < REFUSALS {
            self.back_off(PATIENCE / 50);
        } else if let Some(profiler) = self.profiler.take() {
            give_up(profiler.explain(failure));
        }
    }
}

/// The start and the end of a call that was held up. CUPTI's own record of a call to the driver
/// leaves out the callbacks, in which that happens.
pub fn pause(correlation: u32) -> Option<(i64, i64)> {
    let look = || os::lock(PAUSED.get()).get(&correlation).copied();
    let (start_ns, _) = ANY_PAUSED.load(Relaxed).then(look)??;
    // The record can reach the writer while the last callback still runs.
    os::wait_until(PATIENCE / 5, || look().is_some_and(|pause| pause.1.is_some()));
    Some((start_ns, look()?.1.unwrap_or_else(os::now_ns)))
}
