//! Samples the threads that feed the GPU, from a thread of its own, and notes the caller of each
//! long wait for the GPU.
//!
//! The sampler only looks: it sends no signal, takes no lock of the job's or of Python's, and
//! reads the job's memory through copies that the kernel checks.

mod perf;
mod thread;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, mem};

use gpuscope_format::schema::host_samples::Row;
use gpuscope_format::word;

use self::thread::{Sample, SystemCall, Thread};
use super::{Lifetime, Source};
use crate::nvidia::callbacks::{CallbackData, Listener};
use crate::runtime::peek::{Memory, PAGE};
use crate::runtime::window::Window;
use crate::runtime::{log, os, queue, traced};
use crate::stacks::{self, Interpreter, Snapshot, Unwinder};

/// It is no round number, so that it does not keep step with a job's own timers.
const PERIOD_NS: i64 = 2_473_000;
/// How often threads are looked for, and rows sent.
const UPKEEP_NS: i64 = 25_000_000;
/// Sampling takes at most one part in this many of a core.
const SHARE: i64 = 10;
const MAX_THREADS: usize = 16;
/// A shorter call gets no row.
const LONG_CALL_NS: i64 = 100_000;
/// Between a continuous recording's windows, nothing shorter does.
const STALL_NS: i64 = 50_000_000;

/// The threads that have called CUDA of late, each in the slot that its id picks.
static CALLERS: [AtomicU32; 61] = [const { AtomicU32::new(0) }; 61];

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Runnable,
    Gc,
    Gil,
    Io,
    Sleep,
    Blocked,
    GpuWait,
    Allocator,
    Compile,
}

impl State {
    fn name(self) -> &'static str {
        let samples = ["running", "runnable", "gc", "gil", "io", "sleep", "blocked"];
        let calls = ["gpu_wait", "allocator", "compile"];
        samples.into_iter().chain(calls).nth(self as usize).unwrap_or_default()
    }

    /// That of a thread inside a driver call, if it is one that can take long.
    fn of_call(name: &str) -> Option<State> {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let copies = starts(&["cuMemcpy"]) && (name.contains("DtoH") || !name.ends_with("Async"));
        let memory = ["cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemCreate", "cuMemRelease"];
        match () {
            _ if copies || name.ends_with("Synchronize") => Some(State::GpuWait),
            _ if name.ends_with("Async") => None,
            _ if starts(&memory) || starts(&["cuMemUnmap", "cuMemSetAccess"]) => {
                Some(State::Allocator)
            }
            _ if starts(&["cuModuleLoad", "cuLinkAdd", "cuLinkComplete"]) => Some(State::Compile),
            _ => None,
        }
    }
}

/// Has a thread sampled, since it calls CUDA.
#[inline]
pub fn follow(thread: u32) {
    CALLERS[thread as usize % CALLERS.len()].store(thread, Relaxed);
}

fn send(rows: Vec<(Row, Option<State>)>) {
    queue::submit(size_of_val(&rows[..]), move |out| {
        for (row, state) in rows {
            let is_kept =
                row.end_ns - row.start_ns >= STALL_NS || traced::holds(row.end_ns, row.end_ns);
            if out.has_file() && out.window().contains(row.start_ns) && is_kept {
                let state = state.map(|state| out.intern(state.name()));
                out.push(Row { state, ..row });
            }
        }
    });
}

fn called(_: u32, name: &str, data: &CallbackData) {
    thread_local!(static ENTERED_NS: Cell<i64> = const { Cell::new(0) });
    let end_ns = os::now_ns();
    let start_ns = ENTERED_NS.replace(if data.call.is_entering() { end_ns } else { 0 });
    if !data.call.is_entering() && start_ns > 0 && end_ns - start_ns >= LONG_CALL_NS {
        let (thread, stack) = (os::thread_id(), stacks::here(false));
        // Whole microseconds take less room.
        let (start_ns, end_ns) = (start_ns / 1000 * 1000, end_ns / 1000 * 1000);
        let row = Row { start_ns, end_ns, thread, stack, ..Row::default() };
        send(vec![(row, State::of_call(name))]);
    }
}

pub struct Host {
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
}

impl Host {
    pub fn start(window: Window) -> io::Result<Host> {
        CALLERS.iter().for_each(|slot| slot.store(0, Relaxed));
        queue::submit(0, |out| out.metadata("host_period_ns", &PERIOD_NS.to_string(), None, None));
        let memory = Memory::open();
        let python = Interpreter::find(&memory);
        let reader = Reader { memory, python, native: Unwinder::default() };
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = os::spawn("gpuscope-host", move || run(reader, window, &stopped))?;
        Ok(Host { thread: Some(thread), stop })
    }
}

impl Source for Host {
    fn lifetime(&self) -> Lifetime {
        Lifetime::Activity
    }

    fn listener(&self) -> Option<Listener> {
        Some(Listener { wants: |_, name| State::of_call(name).is_some(), called })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Reader {
    memory: Memory,
    python: Option<Interpreter>,
    native: Unwinder,
}

impl Reader {
    fn is_native(&self) -> bool {
        self.python.is_none() && cfg!(target_arch = "x86_64")
    }

    fn look(
        &mut self,
        thread: &mut Thread,
        state: Option<State>,
        call: Option<SystemCall>,
    ) -> Sample {
        let (is_native, memory, now_ns) = (self.is_native(), &self.memory, os::monotonic_ns());
        let Some(python) = &mut self.python else {
            let running = thread.ring.as_mut().and_then(perf::Ring::take);
            let snapshot =
                call.filter(|_| is_native).map(|call| blocked(memory, &call)).or(running);
            let stack = snapshot.and_then(|snapshot| self.native.stack(memory, &snapshot, now_ns));
            return Sample { state, stack, gil: None };
        };
        let futex = call.filter(SystemCall::is_futex).map(|call| call.first_argument);
        let holder = futex.and_then(|futex| python.gil_holder(memory, futex));
        let state = match (state, holder) {
            (Some(State::Running) | None, _) | (_, Some(_)) if python.is_collecting(memory) => {
                Some(State::Gc)
            }
            (_, Some(_)) => Some(State::Gil),
            _ => state,
        };
        let stack = python.stack(memory, thread.id, now_ns);
        let holder = holder.filter(|&holder| holder != thread.id);
        Sample { state, stack, gil: holder.map(|id| (id, python.stack(memory, id, now_ns))) }
    }

    /// Starts on the threads that have called CUDA, and on the main one, which may drive them.
    fn upkeep(&mut self, threads: &mut Vec<Thread>, now_ns: i64) {
        let callers = CALLERS.iter().map(|slot| slot.swap(0, Relaxed)).filter(|&id| id != 0);
        for id in callers.flat_map(|id| [id, std::process::id()]).map(i64::from) {
            let at = threads.iter().position(|thread| thread.id == id).unwrap_or_else(|| {
                let mut thread = Thread::open(id);
                if self.is_native() && thread.is_alive() {
                    thread.ring = perf::Ring::open(id);
                    if thread.ring.is_none() {
                        let message = "threads have native stacks only while they are blocked, \
                                       because perf_event_open is not allowed";
                        log::note(word::INFO, "running-stacks", 1, message.into());
                    }
                }
                threads.push(thread);
                threads.len() - 1
            });
            threads[at].active_ns = now_ns;
        }
        if let Some(python) = self.python.as_mut().filter(|_| !threads.is_empty()) {
            python.refresh(&self.memory);
        }
    }
}

/// A blocked thread's stack holds still.
fn blocked(memory: &Memory, call: &SystemCall) -> Snapshot {
    let (instruction, stack_pointer, mut stack) =
        (call.instruction, call.stack_pointer, Vec::new());
    while stack.len() < perf::STACK_BYTES {
        let at = stack_pointer.wrapping_add(stack.len());
        let Some(page) = memory.bytes(at, PAGE - at % PAGE, PAGE) else { break };
        stack.extend(page);
    }
    Snapshot { instruction: instruction.wrapping_sub(1), stack_pointer, frame_pointer: None, stack }
}

fn run(mut reader: Reader, window: Window, stop: &AtomicBool) {
    let (mut threads, mut rows) = (Vec::<Thread>::new(), Vec::new());
    let (mut upkept_ns, mut paid_ns) = (0, 0);
    while !stop.load(Relaxed) {
        let (began_ns, now_ns) = (os::clock_ns(libc::CLOCK_THREAD_CPUTIME_ID), os::now_ns());
        // Times on a grid take next to no room in the file.
        let tick_ns = now_ns - now_ns % PERIOD_NS;
        if window.contains(tick_ns) {
            for thread in &mut threads {
                thread.sample(tick_ns, &mut rows, |thread, state, call| {
                    reader.look(thread, state, call)
                });
            }
        }
        if (now_ns - upkept_ns).abs() >= UPKEEP_NS {
            upkept_ns = now_ns;
            reader.upkeep(&mut threads, now_ns);
            threads.sort_by_key(|thread| -thread.active_ns);
            let mut kept = 0;
            threads.retain_mut(|thread| {
                let keep = kept < MAX_THREADS && thread.is_alive();
                kept += usize::from(keep);
                if !keep {
                    thread.end_run(&mut rows);
                }
                keep
            });
            if !rows.is_empty() {
                send(mem::take(&mut rows));
            }
        }
        // It may borrow a little, so that one slow sample does not cost the next.
        let spent_ns = os::clock_ns(libc::CLOCK_THREAD_CPUTIME_ID) - began_ns;
        let (now_ns, steady_ns) = (os::now_ns(), os::monotonic_ns());
        paid_ns = paid_ns.max(steady_ns - 10 * UPKEEP_NS) + spent_ns * SHARE;
        let idle = threads.is_empty() || !window.contains(now_ns) || traced::is_between();
        let pause_ns = if idle { UPKEEP_NS } else { (paid_ns - steady_ns).clamp(0, 4 * UPKEEP_NS) };
        let pause_ns = pause_ns + PERIOD_NS - (now_ns + pause_ns) % PERIOD_NS;
        std::thread::sleep(Duration::from_nanos(pause_ns as u64));
    }
    threads.iter_mut().for_each(|thread| thread.end_run(&mut rows));
    send(rows);
}
