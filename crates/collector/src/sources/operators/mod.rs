//! PyTorch's operators, modules and annotations as ranges, on the thread that runs them.
//!
//! By default annotations are always recorded, and the rest when the `Schedule` says so. With
//! `--operators` everything is, and the Python hook tells of the modules.

mod inputs;
mod modules;
mod schedule;
mod thread;
mod torch;

use std::ffi::{c_char, c_void};
use std::hash::BuildHasher;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use foldhash::HashMap;
use foldhash::fast::FixedState;
use gpuscope_format::word;

use super::{Lifetime, Source, windows};
use crate::nvidia::callbacks::Listener;
use crate::runtime::dynamic::bytes;
use crate::runtime::options::Options;
use crate::runtime::os::{self, PerProcess};
use crate::runtime::queue;
use crate::stacks;
use modules::Position;
use schedule::Schedule;
use thread::{Open, Thread};
use torch::{Callback, OPERATOR_SCOPES, Torch, USER_SCOPES};

/// Bytes kept of one name.
const NAME_BYTES: usize = 1 << 16;
/// How the name starts of the range around an autograd node and the sums of its gradients.
const BACKWARD: &[u8] = b"autograd::engine::evaluate_function";
const STEP: &[u8] = b"Optimizer.step#";

static OPERATORS: Callback = Callback::new(OPERATOR_SCOPES, start::<true>, Some(end::<true>), true);
static ANNOTATIONS: Callback =
    Callback::new(USER_SCOPES, start::<false>, Some(end::<false>), false);
static LAYOUT_CHECK: Callback = Callback::new(USER_SCOPES, inputs::learn, None, true);

static STATE: PerProcess<Mutex<State>> = PerProcess::new();
static NEW_WORK_NS: AtomicI64 = AtomicI64::new(0);

/// What the Python hook asks for.
#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Off,
    Sampled,
    All,
}

#[derive(Default)]
struct State {
    mode: Mode,
    /// `None` once kernels are no longer recorded.
    schedule: Option<Schedule>,
    threads: HashMap<i64, Thread>,
}

impl State {
    fn is_describing(&self) -> bool {
        let is_scheduled = self.schedule.as_ref().is_some_and(Schedule::is_describing);
        queue::is_open() && (self.mode == Mode::All || self.mode == Mode::Sampled && is_scheduled)
    }

    fn switch_callbacks(&mut self) {
        let describes = self.is_describing();
        if OPERATORS.is_on() && !describes {
            self.leave_modules();
        }
        OPERATORS.switch(describes);
        ANNOTATIONS.switch(self.mode != Mode::Off);
    }

    fn leave_modules(&mut self) {
        self.threads.values_mut().for_each(|thread| thread.leave_modules(0));
        self.threads.retain(|_, thread| !thread.is_idle());
    }

    fn tell_schedule(&mut self, event: impl FnOnce(&mut Schedule, i64)) {
        if let (Mode::Sampled, Some(schedule)) = (self.mode, &mut self.schedule) {
            event(schedule, os::now_ns());
        }
        self.switch_callbacks();
    }

    fn thread(&mut self) -> &mut Thread {
        self.threads.entry(os::thread_id()).or_default()
    }

    fn begin_operator(&mut self, mut open: Open, name: &[u8], here: &Position) {
        let is_sampled = self.mode == Mode::Sampled;
        let (site, is_backward) = (site(name, here), name.starts_with(BACKWARD));
        let outer = self.thread().innermost_operator().map(|outer| {
            if outer.text.starts_with(BACKWARD) && outer.text.ends_with(name) {
                outer.row.sequence = open.row.sequence;
            }
            outer.position
        });
        self.tell_schedule(|schedule, now_ns| {
            schedule.count_operator(is_backward);
            if outer.is_none() && !is_backward {
                schedule.call(now_ns, site, !here.modules.is_empty());
            }
        });
        if !OPERATORS.is_on() {
            return;
        }
        // An operator that another one calls from C++ has that one's stack.
        if outer != Some(here.hash) && here.hash != 0 {
            open.row.stack = stacks::here(false);
        }
        self.thread().enter_modules(&here.modules, site);
        (open.position, open.row.sampled) = (here.hash, is_sampled.then_some(true));
        self.thread().begin(open);
    }

    /// Says whether the range was open on this thread.
    fn end(&mut self, key: u64) -> bool {
        let was_open = self.thread().end(key);
        if !was_open {
            // An asynchronous range ends on another thread, and has no row.
            self.threads.values_mut().for_each(|thread| thread.forget(key));
        }
        if self.threads.len() > 64 {
            self.threads.retain(|_, thread| !thread.is_idle());
        }
        was_open
    }
}

fn site(name: &[u8], here: &Position) -> u64 {
    FixedState::default().hash_one((here.hash, name))
}

fn with_state(work: impl FnOnce(&mut State)) {
    os::guard((), || work(&mut os::lock(STATE.get())));
}

fn text_of(name: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(128);
    text.extend(&name[..name.len().min(NAME_BYTES)]);
    text
}

unsafe extern "C" fn start<const OPERATOR: bool>(
    result: *mut usize,
    function: *const c_void,
) -> *mut usize {
    os::guard(None, || {
        if !queue::is_open() {
            // This may be a forked worker, which has inherited a window that would never end.
            with_state(State::switch_callbacks);
            return None;
        }
        // SAFETY: PyTorch passes a live `RecordFunction`.
        let name = unsafe { Torch::get()?.name(function) };
        if !OPERATOR {
            windows::range_begins(name);
        }
        let here = OPERATORS.is_on().then(Position::here).unwrap_or_default();
        let kind = if OPERATOR { word::OPERATOR } else { word::ANNOTATION };
        let mut open = Open::new(function as u64, kind, text_of(name));
        if let (true, Some(layout)) = (OPERATOR, inputs::LAYOUT.get()) {
            // SAFETY: the same, and this callback asks for inputs.
            unsafe {
                layout.describe(function as usize, &mut open.text);
                open.row.sequence = layout.sequence(function as usize);
            }
        }
        // An optimizer for each parameter, inside the backward pass, marks no step.
        let is_partial = !OPERATOR && name.starts_with(STEP) && stacks::is_autograd_thread();
        let mut state = os::lock(STATE.get());
        if (here.is_compiling || is_partial) && state.mode == Mode::Sampled {
            return None;
        }
        if OPERATOR {
            state.begin_operator(open, name, &here);
        } else {
            if here.hash != 0 && OPERATORS.is_on() {
                state.thread().enter_modules(&here.modules, site(name, &here));
            }
            state.thread().begin(open);
        }
        Some(())
    });
    // SAFETY: C++ passes room for the result.
    unsafe { result.write(0) };
    result
}

unsafe extern "C" fn end<const OPERATOR: bool>(function: *const c_void, _context: *mut c_void) {
    let mut was_open = false;
    with_state(|state| was_open = state.end(function as u64));
    // SAFETY: PyTorch passes a live `RecordFunction`.
    let name = |torch: &Torch| unsafe { torch.name(function) };
    let name = (was_open && !OPERATOR).then(Torch::get).flatten().map(name);
    if let Some(name) = name.filter(|name| name.starts_with(STEP)) {
        windows::optimizer_ends(name);
        with_state(|state| state.tell_schedule(Schedule::mark));
    }
}

/// Tells that a kernel has run with a name or a grid that none had before.
pub fn note_new_work(start_ns: i64) {
    NEW_WORK_NS.fetch_max(start_ns, Relaxed);
}

/// Keeps the schedule for as long as there are kernels to describe.
pub struct Operators;

impl Operators {
    pub fn start(options: &Options) -> Operators {
        let start_ns = options.window.start_ns.max(os::now_ns());
        with_state(|state| state.schedule = Some(Schedule::new(start_ns)));
        Operators
    }
}

impl Source for Operators {
    fn lifetime(&self) -> Lifetime {
        Lifetime::Activity
    }

    fn listener(&self) -> Option<Listener> {
        const BEGIN: &str = "cuStreamBeginCapture";
        Some(Listener {
            wants: |_, name| name.starts_with(BEGIN) || name.starts_with("cuStreamEndCapture"),
            called: |_, name, data| {
                if data.call.is_entering() {
                    return;
                }
                // SAFETY: a call that is leaving has a result, if any is given.
                let failed = unsafe { data.call.result.as_ref() }.is_some_and(|&code| code != 0);
                with_state(|state| match name.starts_with(BEGIN) {
                    true if failed => {}
                    true => state.tell_schedule(Schedule::begin_capture),
                    false => state.tell_schedule(|schedule, _| schedule.end_capture()),
                });
            },
        })
    }

    fn poll(&mut self) {
        if let Some(mut state) = os::lock_or_give_up(STATE.get()) {
            state
                .tell_schedule(|schedule, now_ns| schedule.poll(now_ns, NEW_WORK_NS.load(Relaxed)));
        }
    }
}

impl Drop for Operators {
    /// The process may be ending, and PyTorch gone. So the next operator takes the callback out.
    fn drop(&mut self) {
        if let Some(mut state) = os::lock_or_give_up(STATE.get()) {
            state.schedule = None;
            state.leave_modules();
        }
    }
}

/// Sets what is recorded: 0 nothing, 1 a few steps, 2 every step. It says whether this PyTorch
/// allows that. `module_call` is 0, or a code object for which `gpuscope_python_reads` held.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_torch_operators(mode: usize, module_call: usize) -> bool {
    modules::CALL_CODE.store(module_call, Relaxed);
    with_state(|state| {
        state.mode = [Mode::Off, Mode::Sampled, Mode::All][mode];
        state.tell_schedule(|schedule, now_ns| schedule.poll(now_ns, 0));
        if state.mode == Mode::Off {
            state.threads.clear();
        }
    });
    Torch::get().is_some()
}

/// Starts or stops listening for the call that shows PyTorch's layout, and says if it is known.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_torch_check_layout(on: bool) -> bool {
    with_state(|_| LAYOUT_CHECK.switch(on));
    inputs::LAYOUT.get().is_some()
}

/// Whether the calling frame is found to run `code`, with `first_argument`.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_python_reads(code: usize, first_argument: usize) -> bool {
    os::guard(false, || {
        stacks::running_frames()
            .any(|it| it.code() == code && it.first_argument() == first_argument)
    })
}

/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_module_enter(module: u64, name: *const c_char) {
    // SAFETY: the caller's promise.
    let name = unsafe { bytes(name) };
    with_state(|state| state.thread().begin(Open::new(module, word::MODULE, text_of(name))));
}

#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_module_leave(module: u64) {
    with_state(|state| _ = state.thread().end(module));
}
