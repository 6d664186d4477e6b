//! Call stacks: Python's where the thread has one, and otherwise the native one.
//!
//! A look at the stack yields a fingerprint. Frames are spelled out only when it is new.

mod native;
mod python;
mod symbols;

use std::cell::Cell;
use std::hash::BuildHasher;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::event::StackId;
use crate::os;
pub use python::{is_unknown as python_is_unknown, leave as leave_python};
pub use symbols::Symbols;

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

/// The calling thread's stack, good until the function that looked returns.
pub enum Seen {
    Python(u64),
    /// An autograd thread, with the fingerprint of whatever Python it is running.
    Backward(Option<u64>),
    Native(Vec<usize>),
    Skipped,
}

/// Does the loading that a first look would otherwise do under an allocator's lock.
pub fn prepare() {
    python::fingerprint();
    native::prepare();
}

/// Looks at the stack of a request for `bytes`.
pub fn look(bytes: u64) -> Seen {
    let python = python::fingerprint();
    if is_autograd_thread() {
        return Seen::Backward(python);
    }
    match python {
        Some(fingerprint) => Seen::Python(fingerprint),
        None => native::unwind(bytes).map_or(Seen::Skipped, Seen::Native),
    }
}

fn is_autograd_thread() -> bool {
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
struct Known {
    id: StackId,
    backward: Option<Arc<BackwardCall>>,
}

#[derive(Default)]
pub struct Table {
    by_fingerprint: HashMap<u64, Known>,
    /// Two places on one line have different fingerprints, but should share an id.
    by_content: HashMap<u64, StackId>,
    next_id: StackId,
    fresh: Vec<(StackId, Frames)>,
    skipped: u64,
    /// The thread whose latest allocation was inside a call of `backward`, and that call.
    backward: Option<(i64, Arc<BackwardCall>)>,
    /// The stacks of driver calls, by correlation id: the newer, then the older.
    calls: [HashMap<u32, StackId>; 2],
}

impl Table {
    /// Must run on the thread that looked.
    pub fn intern(&mut self, seen: Seen) -> Option<StackId> {
        let known = match seen {
            Seen::Python(fingerprint) => {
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
            Seen::Backward(own) => {
                let call = self.backward.as_ref().map(|(_, call)| call.clone());
                self.find(hash((own, call.as_ref().map(|call| call.fingerprint))), || {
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
                })
            }
            Seen::Native(addresses) => {
                self.find(hash(&addresses), || Frames::Native(native::locate(&addresses)))
            }
            Seen::Skipped => {
                self.skipped += 1;
                return None;
            }
        };
        Some(known.id)
    }

    fn find(&mut self, fingerprint: u64, spell: impl FnOnce() -> Frames) -> Known {
        if let Some(known) = self.by_fingerprint.get(&fingerprint) {
            return known.clone();
        }
        if self.by_fingerprint.len() == MAX_STACKS {
            self.by_fingerprint.clear();
            self.by_content.clear();
        }
        let frames = spell();
        let backward = match &frames {
            Frames::Python(frames) if !is_autograd_thread() => BackwardCall::within(frames),
            _ => None,
        };
        let id = *self.by_content.entry(hash(&frames)).or_insert_with(|| {
            self.next_id += 1;
            self.fresh.push((self.next_id, frames));
            self.next_id
        });
        let known = Known { id, backward };
        self.by_fingerprint.insert(fingerprint, known.clone());
        known
    }

    pub fn note_call(&mut self, correlation: u32, seen: Seen) {
        // A call that fails has no record, so nothing ever takes its entry.
        if self.calls[0].len() == MAX_CALLS {
            self.calls[1] = mem::take(&mut self.calls[0]);
        }
        if let Some(id) = self.intern(seen) {
            self.calls[0].insert(correlation, id);
        }
    }

    pub fn take_call(&mut self, correlation: u32) -> Option<StackId> {
        self.calls.iter_mut().find_map(|calls| calls.remove(&correlation))
    }

    /// The stacks that are yet to be written.
    pub fn take_fresh(&mut self) -> Vec<(StackId, Frames)> {
        mem::take(&mut self.fresh)
    }

    pub fn take_skipped(&mut self) -> u64 {
        mem::take(&mut self.skipped)
    }
}
