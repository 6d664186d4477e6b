//! What each thread was doing, at a time that only moves forward. It comes from the collector's
//! samples, or else from the Python calls and the CUDA calls in a trace of PyTorch's profiler.

use gpuscope_format::schema::{api_calls, host_samples, ranges};
use gpuscope_format::{StrId, word};

use super::Kind;
use super::stacks::{FrameId, StackId, Stacks};
use crate::{ByName, Result, Rows, Trace};

/// Python calls that are nested deeper than this are left out.
const MAX_DEPTH: usize = 1024;

/// What is known of one thread at one time.
#[derive(Clone, Copy, Default)]
pub struct ThreadState {
    pub stack: Option<StackId>,
    pub state: Option<Kind>,
    /// When the run of samples began. It is `None` if the times are exact.
    pub sampled_ns: Option<i64>,
}

#[derive(Default)]
struct Thread {
    id: Option<i64>,
    /// Each of these has its end beside it.
    sample: Option<(i64, ThreadState)>,
    call: Option<(i64, ThreadState)>,
    frames: Vec<(i64, FrameId)>,
}

enum Source {
    Samples(Rows<host_samples::Row>),
    Profiler(Rows<ranges::Row>, Box<Rows<api_calls::Row>>),
}

pub struct Threads<'a> {
    trace: &'a Trace,
    source: Box<Source>,
    threads: Vec<Thread>,
    kinds: ByName<Option<Kind>>,
}

/// That of a state in `host_samples`, or of a call to CUDA or HIP.
fn kind(name: &str) -> Option<Kind> {
    let is_call = name.starts_with("cu") || name.starts_with("hip");
    let has = |parts: &[&str]| is_call && parts.iter().any(|it| name.contains(it));
    match name {
        "running" => Some(Kind::Compute),
        "runnable" => Some(Kind::Cores),
        _ if has(&["Synchronize", "Memcpy"]) => Some(Kind::GpuWait),
        _ if has(&["Malloc", "Alloc", "Free"]) => Some(Kind::Allocator),
        _ if has(&["ModuleLoad"]) => Some(Kind::Compile),
        _ => Kind::ALL.into_iter().find(|kind| kind.name() == name),
    }
}

fn thread(threads: &mut Vec<Thread>, id: Option<i64>) -> &mut Thread {
    let at = threads.iter().position(|thread| thread.id == id).unwrap_or_else(|| {
        threads.push(Thread { id, ..Thread::default() });
        threads.len() - 1
    });
    &mut threads[at]
}

impl<'a> Threads<'a> {
    pub fn new(trace: &'a Trace, rank: i64, sampled: bool) -> Self {
        let source = match sampled {
            true => Source::Samples(trace.scan_all(host_samples::TABLE).ordered(rank).rows()),
            false => {
                use ranges::col::{end_ns, kind, name, thread};
                let ranges = trace.scan(ranges::TABLE, &[end_ns, name, thread, kind]);
                let calls = trace.scan_all(api_calls::TABLE).ordered(rank).rows();
                Source::Profiler(ranges.ordered(rank).rows(), Box::new(calls))
            }
        };
        Threads { trace, source: Box::new(source), threads: Vec::new(), kinds: ByName::default() }
    }

    /// Moves to a time, and gives the next at which anything changes.
    pub fn advance(&mut self, time_ns: i64, stacks: &mut Stacks) -> Result<i64> {
        let Threads { trace, threads, kinds, .. } = self;
        let mut until_ns = i64::MAX;
        threads.retain_mut(|Thread { sample, call, frames, .. }| {
            sample.take_if(|open| open.0 <= time_ns);
            call.take_if(|open| open.0 <= time_ns);
            frames.truncate(frames.partition_point(|open| open.0 > time_ns));
            sample.is_some() || call.is_some() || !frames.is_empty()
        });
        let mut kind = |name: StrId| *kinds.get_or(name, || kind(trace.strings().get(name)));
        let mut note = |next_ns: Option<i64>| until_ns = until_ns.min(next_ns.unwrap_or(i64::MAX));
        match &mut *self.source {
            Source::Samples(rows) => {
                while let Some(row) = rows.next_until(time_ns)? {
                    if row.end_ns <= time_ns {
                        continue;
                    }
                    // Waiting for the GIL is the doing of the line that holds it.
                    let stack = row.gil_stack.or(row.stack).and_then(|id| stacks.of_id(id));
                    let state = row.state.and_then(&mut kind);
                    let thread = thread(threads, Some(row.thread));
                    let (slot, sampled_ns) = match state {
                        Some(Kind::GpuWait | Kind::Allocator | Kind::Compile) => {
                            (&mut thread.call, None)
                        }
                        _ => (&mut thread.sample, Some(row.start_ns)),
                    };
                    *slot = Some((row.end_ns, ThreadState { stack, state, sampled_ns }));
                }
                note(rows.next_start()?);
            }
            Source::Profiler(ranges, calls) => {
                while let Some(row) = ranges.next_until(time_ns)? {
                    if row.end_ns > time_ns && row.kind == Some(word::PYTHON) {
                        let frames = &mut thread(threads, row.thread).frames;
                        let depth = frames.partition_point(|open| open.0 >= row.end_ns);
                        frames.insert(depth, (row.end_ns, stacks.named(trace, row.name)));
                        frames.truncate(MAX_DEPTH);
                    }
                }
                while let Some(row) = calls.next_until(time_ns)? {
                    if let Some(state) = kind(row.name).filter(|_| row.end_ns > time_ns) {
                        let doing = ThreadState { state: Some(state), ..ThreadState::default() };
                        thread(threads, row.thread).call = Some((row.end_ns, doing));
                    }
                }
                note(ranges.next_start()?);
                note(calls.next_start()?);
            }
        }
        for Thread { sample, call, frames, .. } in threads.iter() {
            sample.iter().chain(call).for_each(|open| note(Some(open.0)));
            note(frames.last().map(|open| open.0));
        }
        Ok(until_ns)
    }

    fn own(thread: &Thread, stacks: &mut Stacks) -> ThreadState {
        let mut doing = thread.sample.map(|open| open.1).unwrap_or_default();
        if let Some(&(_, innermost)) = thread.frames.last() {
            let function = stacks.place(innermost).function.as_deref().unwrap_or_default();
            let waits = function.starts_with("<built-in method acquire of _thread.");
            doing.state = Some(if waits { Kind::Blocked } else { Kind::Compute });
            doing.stack = stacks.of_frames(thread.frames.iter().map(|open| open.1).collect());
        }
        match thread.call {
            Some((_, call)) => ThreadState { stack: call.stack.or(doing.stack), ..call },
            None => doing,
        }
    }

    /// What held up the next launch, which the first of `callers` made. The second made the last
    /// launch from another thread.
    ///
    /// Autograd's thread runs no Python, and sleeps until it is given work. So a thread with no
    /// stack and the one that it works for count as one.
    pub fn doing(&self, callers: [Option<i64>; 2], stacks: &mut Stacks) -> ThreadState {
        let mut of = |id| {
            let found = self.threads.iter().find(|thread| thread.id == id);
            found.map(|thread| Threads::own(thread, stacks)).unwrap_or_default()
        };
        let first = of(callers[0]);
        if first.stack.is_some() && first.state != Some(Kind::Blocked) {
            return first;
        }
        let second = of(callers[1]);
        let is_busy = |doing: &ThreadState| doing.state.is_some_and(|state| state != Kind::Blocked);
        match (first.stack, second.stack) {
            (None, Some(stack)) if is_busy(&first) => ThreadState { stack: Some(stack), ..first },
            (None, Some(_)) => second,
            (Some(stack), None) if is_busy(&second) => ThreadState { stack: Some(stack), ..second },
            _ => first,
        }
    }
}
