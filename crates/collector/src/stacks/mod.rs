//! Call stacks: Python's where the thread has one, and otherwise the native one.
//!
//! Capturing a stack yields a fingerprint. Its frames are read only when that is new.

mod native;
mod python;
mod sampled;
mod symbols;

use std::cell::Cell;
use std::hash::BuildHasher;
use std::mem;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use gpuscope_format::word;

use crate::runtime::os::{self, PerProcess};
use crate::runtime::writer::{Drain, Round};
use crate::runtime::{log, queue};
pub use python::sampled::Interpreter;
pub use python::{leave as leave_python, running_frames};
pub use sampled::{Snapshot, Unwinder};

pub type StackId = u32;

static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();

/// The innermost frames that are kept.
const MAX_FRAMES: usize = 256;
/// A table that reaches this size starts again, so a stack may then get a second id.
const MAX_STACKS: usize = 1 << 18;
/// Calls whose records are yet to arrive, in each of two generations.
const MAX_CALLS: usize = 1 << 18;

#[derive(Clone, Hash)]
pub struct PythonFrame {
    function: Box<str>,
    file: Option<Box<str>>,
    line: Option<i32>,
}

/// Innermost first.
#[derive(Hash)]
pub enum Frames {
    Python(Vec<PythonFrame>),
    Native(Vec<native::Frame>),
}

/// The calling thread's stack, good until the function that captured it returns.
pub enum Capture {
    Python(u64),
    /// An autograd thread, with the fingerprint of whatever Python it is running.
    Backward(Option<u64>),
    Native(Vec<usize>),
    Skipped,
}

/// Does the loading that a first capture would otherwise do under an allocator's lock.
pub fn prepare() {
    python::fingerprint();
    native::prepare();
}

/// Captures the stack of a request for `bytes`.
pub fn capture(bytes: u64) -> Capture {
    let python = python::fingerprint();
    if is_autograd_thread() {
        return Capture::Backward(python);
    }
    match python {
        Some(fingerprint) => Capture::Python(fingerprint),
        None => native::unwind(bytes).map_or(Capture::Skipped, Capture::Native),
    }
}

/// Runs as a recording starts. The drain must come after those whose rows refer to stacks.
pub fn start() -> Drain {
    prepare();
    if python::is_unknown() {
        let message = "The frames of this Python cannot be read, so stacks are native ones.";
        log::note(word::INFO, "python-unknown", 1, message.into());
    }
    let mut symbols = symbols::Symbols::default();
    let mut rested_ns = 0;
    Box::new(move |out, round| {
        // Samples keep finding new addresses, and a large library is slow to open.
        let began_ns = os::monotonic_ns();
        if round == Round::Routine && began_ns < rested_ns {
            return;
        }
        let Some(mut table) = os::lock_or_give_up(TABLE.get()) else { return };
        let (fresh, skipped) = (mem::take(&mut table.fresh), mem::take(&mut table.skipped));
        drop(table);
        symbols.write(fresh, out);
        rested_ns = began_ns + 10 * (os::monotonic_ns() - began_ns).min(os::SECOND_NS);
        if skipped > 0 {
            let message = "Allocations have no stack, because unwinding them all would have \
                slowed the job by more than 2%.";
            out.diagnostic(word::INFO, "stacks-skipped", skipped, message);
        }
    })
}

/// Runs once the file has ended.
pub fn clear() {
    os::lock_or_give_up(TABLE.get()).as_deref_mut().map(mem::take);
}

fn with_table<T>(work: impl FnOnce(&mut Table) -> Option<T>) -> Option<T> {
    let mut table = os::lock(TABLE.get());
    // Asked under the lock, or a stack could slip in after `clear`.
    queue::is_open().then(|| work(&mut table))?
}

/// The stack's id in the trace. It must run on the thread that captured the stack.
pub fn intern(capture: Capture) -> Option<StackId> {
    with_table(|table| table.intern(capture))
}

/// The calling thread's stack. Only one that is `needed` may use up the time for unwinding.
pub fn here(needed: bool) -> Option<i64> {
    match capture(if needed { u64::MAX } else { 0 }) {
        Capture::Skipped if !needed => None,
        capture => intern(capture).map(i64::from),
    }
}

/// Keeps the calling thread's stack until the record of its driver call arrives.
pub fn remember_call(correlation: u32) {
    let capture = capture(u64::MAX);
    with_table(|table| {
        // A call that fails has no record, so nothing ever takes its entry.
        if table.calls[0].len() == MAX_CALLS {
            table.calls[1] = mem::take(&mut table.calls[0]);
        }
        let id = table.intern(capture)?;
        table.calls[0].insert(correlation, id)
    });
}

pub fn take_call(correlation: u32) -> Option<i64> {
    let mut table = os::lock_or_give_up(TABLE.get())?;
    table.calls.iter_mut().find_map(|calls| calls.remove(&correlation)).map(i64::from)
}

/// The stacks that a sampler has met, so that it needs the table only for a new one.
#[derive(Default)]
struct Seen(HashMap<u64, StackId>);

impl Seen {
    fn id(&mut self, fingerprint: u64, frames: impl FnOnce() -> Frames) -> Option<StackId> {
        if let Some(&id) = self.0.get(&fingerprint) {
            return Some(id);
        }
        if self.0.len() == MAX_STACKS {
            self.0.clear();
        }
        let frames = frames();
        let content = hash(&frames);
        let id = with_table(|table| Some(table.add(content, frames)))?;
        self.0.insert(fingerprint, id);
        Some(id)
    }
}

pub fn is_autograd_thread() -> bool {
    thread_local!(static KNOWN: Cell<Option<bool>> = const { Cell::new(None) });
    KNOWN.get().unwrap_or_else(|| {
        let mut name = [0u8; 16];
        // SAFETY: the kernel writes at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        let answer = name.starts_with(b"pt_autograd");
        KNOWN.set(Some(answer));
        answer
    })
}

fn hash(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// A call of `backward` or `grad`, and the frames that led to it.
struct BackwardCall {
    fingerprint: u64,
    frames: Vec<PythonFrame>,
}

impl BackwardCall {
    fn within(frames: &[PythonFrame]) -> Option<Arc<Self>> {
        let depth = frames.iter().position(|frame| {
            matches!(&*frame.function, "backward" | "grad")
                && frame
                    .file
                    .as_ref()
                    .is_some_and(|file| file.ends_with("torch/autograd/__init__.py"))
        })?;
        let mut frames = frames[depth..].to_vec();
        // It has moved on from this line by the time the engine runs.
        frames[0].line = None;
        Some(Arc::new(BackwardCall { fingerprint: hash(&frames), frames }))
    }
}

#[derive(Clone)]
struct KnownStack {
    id: StackId,
    backward: Option<Arc<BackwardCall>>,
}

#[derive(Default)]
struct Table {
    by_fingerprint: HashMap<u64, KnownStack>,
    /// Two places on one line have different fingerprints, but should share an id.
    by_content: HashMap<u64, StackId>,
    next_id: StackId,
    fresh: Vec<(StackId, Frames)>,
    skipped: i64,
    /// The thread whose latest allocation was inside a call of `backward`, and that call.
    backward: Option<(i64, Arc<BackwardCall>)>,
    /// The stacks of driver calls, by correlation id: the newer, then the older.
    calls: [HashMap<u32, StackId>; 2],
}

impl Table {
    fn intern(&mut self, capture: Capture) -> Option<StackId> {
        let known = match capture {
            Capture::Python(fingerprint) => {
                let known = self.find(fingerprint, || Frames::Python(python::frames()));
                let thread = os::thread_id();
                match &known.backward {
                    Some(call) => self.backward = Some((thread, call.clone())),
                    None => drop(self.backward.take_if(|(caller, _)| *caller == thread)),
                }
                known
            }
            // The engine's threads do not know who started them. But `backward` allocates the
            // loss's own gradient just before, so the latest such stack is taken to be the caller.
            Capture::Backward(own) => {
                let backward = self.backward.take();
                let call = backward.as_ref().map(|(_, call)| call);
                let known = self.find(hash((own, call.map(|call| call.fingerprint))), || {
                    let mut frames = python::frames();
                    match call {
                        Some(call) => frames.extend_from_slice(&call.frames),
                        None => frames.push(PythonFrame {
                            function: "<backward>".into(),
                            file: None,
                            line: None,
                        }),
                    }
                    Frames::Python(frames)
                });
                self.backward = backward;
                known
            }
            Capture::Native(addresses) => {
                self.find(hash(&addresses), || Frames::Native(native::locate(&addresses)))
            }
            Capture::Skipped => {
                self.skipped += 1;
                return None;
            }
        };
        Some(known.id)
    }

    fn find(&mut self, fingerprint: u64, read_frames: impl FnOnce() -> Frames) -> KnownStack {
        if let Some(known) = self.by_fingerprint.get(&fingerprint) {
            return known.clone();
        }
        if self.by_fingerprint.len() == MAX_STACKS {
            self.by_fingerprint.clear();
        }
        let frames = read_frames();
        let backward = match &frames {
            Frames::Python(frames) if !is_autograd_thread() => BackwardCall::within(frames),
            _ => None,
        };
        let known = KnownStack { id: self.add(hash(&frames), frames), backward };
        self.by_fingerprint.insert(fingerprint, known.clone());
        known
    }

    fn add(&mut self, content: u64, frames: Frames) -> StackId {
        if self.by_content.len() == MAX_STACKS {
            self.by_content.clear();
        }
        *self.by_content.entry(content).or_insert_with(|| {
            self.next_id += 1;
            self.fresh.push((self.next_id, frames));
            self.next_id
        })
    }
}
