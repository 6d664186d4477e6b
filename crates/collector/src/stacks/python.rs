//! Reads the calling thread's Python frames without the interpreter's lock.
//!
//! Waiting for that lock inside an allocator can deadlock, since its holder may be waiting for the
//! allocator. Nor is it needed: only a thread itself changes its frames, they keep their code
//! objects alive, and what is read of those never changes. `faulthandler` relies on the same.

pub mod sampled;

use std::ffi::{CStr, c_char, c_int};
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{iter, slice};

use foldhash::quality::FixedState;

use super::{MAX_FRAMES, PythonFrame};
use crate::runtime::dynamic::Library;

/// Where a frame keeps its place in the bytecode.
#[derive(Clone, Copy)]
enum InstructionField {
    /// An `int` at this offset, in units of so many bytes.
    Index { at: usize, unit: isize },
    /// A pointer, into the bytecode that starts at this offset of the code object.
    Pointer { bytecode: usize },
}

/// Offsets into CPython's structures, which are fixed within a minor release.
#[derive(Clone, Copy)]
struct Layout {
    /// The pointers that lead from the thread's state to its innermost frame.
    to_frame: &'static [usize],
    caller: usize,
    code: usize,
    instruction: InstructionField,
    locals: usize,
    /// Frames that the interpreter inserts for itself have an owner of 3 or more.
    owner: Option<usize>,
    flags: usize,
    first_line: usize,
    /// The function's name follows the file's.
    file: usize,
    line_table: usize,
    /// The text of a string that is ASCII, and of one that is not.
    text: [usize; 2],
    /// A thread state's `pthread_t`. Without it, other threads are not read.
    thread_id: Option<usize>,
    /// The two entries of `_Py_DebugOffsets` that lead to the garbage collector's `collecting`.
    collecting: Option<[usize; 2]>,
}

const INSTRUCTION_POINTER: usize = 56;
const OBJECT_TYPE: usize = 8;
const LENGTH: usize = 16;
const BYTES_DATA: usize = 32;
const STRING_STATE: usize = 32;
const CO_OPTIMIZED: c_int = 1;

const V8: Layout = Layout {
    to_frame: &[24],
    caller: 24,
    code: 32,
    instruction: InstructionField::Index { at: 104, unit: 1 },
    locals: 360,
    owner: None,
    flags: 36,
    first_line: 40,
    file: 104,
    line_table: 120,
    text: [48, 72],
    thread_id: None,
    collecting: None,
};
const V10: Layout = Layout {
    instruction: InstructionField::Index { at: 96, unit: 2 },
    locals: 352,
    thread_id: Some(176),
    ..V8
};
const V11: Layout = Layout {
    to_frame: &[56, 8],
    caller: 48,
    instruction: InstructionField::Pointer { bytecode: 184 },
    locals: 72,
    flags: 48,
    first_line: 72,
    file: 112,
    line_table: 136,
    thread_id: Some(152),
    ..V10
};
const V12: Layout = Layout {
    to_frame: &[56, 0],
    caller: 8,
    code: 0,
    instruction: InstructionField::Pointer { bytecode: 192 },
    owner: Some(70),
    first_line: 68,
    text: [40, 56],
    thread_id: Some(136),
    ..V11
};
const V13: Layout = Layout {
    to_frame: &[72],
    instruction: InstructionField::Pointer { bytecode: 200 },
    thread_id: Some(152),
    ..V12
};
const V14: Layout = Layout {
    instruction: InstructionField::Pointer { bytecode: 208 },
    locals: 80,
    owner: Some(74),
    collecting: Some([88, 656]),
    ..V13
};

/// The layout for what `Py_GetVersion` says. Alpha, beta and free-threaded builds differ.
fn layout(version: &str) -> Option<Layout> {
    let release = version.split(' ').next()?.strip_prefix("3.")?;
    if release.contains(['a', 'b']) || version.contains("free-threading") {
        return None;
    }
    match release.split('.').next()? {
        "8" | "9" => Some(V8),
        "10" => Some(V10),
        "11" => Some(V11),
        "12" => Some(V12),
        "13" => Some(V13),
        "14" => Some(V14),
        "15" => Some(Layout { thread_id: None, ..V14 }),
        _ => None,
    }
}

type IsRunning = unsafe extern "C" fn() -> c_int;
type ThreadState = unsafe extern "C" fn() -> usize;
type LineOf = unsafe extern "C" fn(usize, c_int) -> c_int;
type Version = unsafe extern "C" fn() -> *const c_char;

struct Python {
    layout: Layout,
    code_type: usize,
    is_running: IsRunning,
    thread_state: ThreadState,
    line_of: LineOf,
}

/// A live code object, and the offset of the running instruction.
#[derive(Clone, Copy)]
struct Call {
    frame: usize,
    code: usize,
    offset: isize,
}

static LEFT: AtomicBool = AtomicBool::new(false);

/// No frame is read after this.
pub fn leave() {
    LEFT.store(true, Relaxed);
}

/// # Safety
/// `base + offset` holds a `T`.
unsafe fn read<T: Copy>(base: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { ((base + offset) as *const T).read() }
}

fn decode(units: &[u8], width: usize) -> Box<str> {
    let point =
        |unit: &[u8]| unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
    let letter = |unit| char::from_u32(point(unit)).unwrap_or(char::REPLACEMENT_CHARACTER);
    units.chunks(width).map(letter).collect()
}

/// Our own hooks are left out, as is the frame that 3.13 puts under each `__init__` that it inlines.
fn is_hidden(file: &str) -> bool {
    file == "__init__" || file.ends_with("/gpuscope/pool.py") || file.contains("/gpuscope/hooks/")
}

impl Python {
    fn get() -> Option<&'static Python> {
        static PYTHON: OnceLock<Option<Python>> = OnceLock::new();
        PYTHON.get_or_init(Python::find).as_ref()
    }

    fn find() -> Option<Python> {
        let program = Library::program()?;
        // Until 3.13, a build that traces references has a longer header on each object.
        if program.address("PyModule_Create2TraceRefs").is_some() || size_of::<usize>() != 8 {
            return None;
        }
        // SAFETY: these functions have had these signatures in every release, and take no lock.
        unsafe {
            let version: Version = program.get("Py_GetVersion")?;
            Some(Python {
                layout: layout(CStr::from_ptr(version()).to_str().ok()?)?,
                code_type: program.address("PyCode_Type")?,
                is_running: program.get("Py_IsInitialized")?,
                thread_state: program.get("PyGILState_GetThisThreadState")?,
                line_of: program.get("PyCode_Addr2Line")?,
            })
        }
    }

    fn calls(&self) -> impl Iterator<Item = Call> {
        let layout = &self.layout;
        // SAFETY: each pointer is null or leads to this thread's own live state.
        let follow =
            |from: usize, offset: usize| Some(unsafe { read(from, offset) }).filter(|&to| to != 0);
        // SAFETY: both may be called at any time, on any thread.
        let state = unsafe {
            (!LEFT.load(Relaxed) && (self.is_running)() != 0).then(|| (self.thread_state)())
        };
        let state = state.filter(|&state| state != 0);
        let first = layout.to_frame.iter().fold(state, |from, &offset| follow(from?, offset));
        let frames = iter::successors(first, move |&frame| follow(frame, layout.caller));
        // SAFETY: the frame is this thread's, and a frame that is not inserted holds a live object.
        let calls = frames.filter_map(move |frame| unsafe {
            if layout.owner.is_some_and(|owner| read::<u8>(frame, owner) >= 3) {
                return None;
            }
            // From 3.14 on, the low bits are a tag.
            let code = read::<usize>(frame, layout.code) & !3;
            if code == 0 || read::<usize>(code, OBJECT_TYPE) != self.code_type {
                return None;
            }
            let offset = match layout.instruction {
                InstructionField::Index { at, unit } => read::<c_int>(frame, at) as isize * unit,
                InstructionField::Pointer { bytecode } => {
                    read::<usize>(frame, INSTRUCTION_POINTER).wrapping_sub(code + bytecode) as isize
                }
            };
            Some(Call { frame, code, offset })
        });
        calls.take(MAX_FRAMES)
    }

    /// The units of a string and their width. A subclass of `str` keeps them elsewhere.
    ///
    /// # Safety
    /// `string` is a live `str` that outlives the result.
    unsafe fn units<'a>(&self, string: usize) -> (&'a [u8], usize) {
        // SAFETY: a compact string's text follows its header.
        unsafe {
            let state: u32 = read(string, STRING_STATE);
            let (width, compact, ascii) =
                ((state >> 2 & 7) as usize, state & 32 != 0, state & 64 != 0);
            if !compact {
                return (b"?", 1);
            }
            let text = string + self.layout.text[usize::from(!ascii)];
            (slice::from_raw_parts(text as *const u8, read::<usize>(string, LENGTH) * width), width)
        }
    }

    /// # Safety
    /// `string` is a live `str`.
    unsafe fn text(&self, string: usize) -> Box<str> {
        // SAFETY: the caller's promise.
        let (units, width) = unsafe { self.units(string) };
        decode(units, width)
    }

    fn hash(&self, Call { code, offset, .. }: Call, hasher: &mut impl Hasher) {
        let layout = &self.layout;
        // SAFETY: the code object is live, and so are the string and the bytes that it holds.
        unsafe {
            let [file, name]: [usize; 2] = read(code, layout.file);
            let lines: usize = read(code, layout.line_table);
            (code, offset, file, name, lines, read::<c_int>(code, layout.first_line)).hash(hasher);
            // The code of a notebook's cell or of an `exec` dies once it has run, and the next
            // one often gets all of the same addresses.
            if read::<c_int>(code, layout.flags) & CO_OPTIMIZED == 0 {
                hasher.write(self.units(file).0);
                hasher.write(slice::from_raw_parts(
                    (lines + BYTES_DATA) as *const u8,
                    read(lines, LENGTH),
                ));
            }
        }
    }

    fn frame(&self, Call { code, offset, .. }: Call) -> Option<PythonFrame> {
        // SAFETY: the code object is live, and finding a line only reads its table.
        unsafe {
            let [file, name]: [usize; 2] = read(code, self.layout.file);
            let file = self.text(file);
            if is_hidden(&file) {
                return None;
            }
            let line = (self.line_of)(code, offset as c_int);
            Some(PythonFrame {
                function: self.text(name),
                file: Some(file),
                line: (line > 0).then_some(line),
            })
        }
    }
}

/// Whether the process has an interpreter whose frames cannot be read.
pub fn is_unknown() -> bool {
    Python::get().is_none()
        && Library::program().and_then(|it| it.address("Py_GetVersion")).is_some()
}

/// `None` if the thread is running no Python, or a Python whose layout is unknown.
pub fn fingerprint() -> Option<u64> {
    let python = Python::get()?;
    let mut hasher = FixedState::default().build_hasher();
    let depth = python.calls().map(|call| python.hash(call, &mut hasher)).count();
    (depth > 0).then(|| hasher.finish())
}

pub fn frames() -> Vec<PythonFrame> {
    let frames = |python: &Python| python.calls().filter_map(|call| python.frame(call)).collect();
    Python::get().map(frames).unwrap_or_default()
}

/// A frame of the calling thread, good until the function that found it returns.
pub struct RunningFrame(&'static Python, Call);

impl RunningFrame {
    pub fn code(&self) -> usize {
        self.1.code
    }

    pub fn offset(&self) -> isize {
        self.1.offset
    }

    pub fn function(&self) -> &[u8] {
        // SAFETY: the code object is live, and so is its name.
        unsafe { self.0.units(read::<[usize; 2]>(self.1.code, self.0.layout.file)[1]).0 }
    }

    /// Of a function that has arguments.
    pub fn first_argument(&self) -> usize {
        // SAFETY: the frame is live, and its arguments are its first locals.
        unsafe { read::<usize>(self.1.frame, self.0.layout.locals) & !3 }
    }
}

/// Innermost first.
pub fn running_frames() -> impl Iterator<Item = RunningFrame> {
    Python::get().into_iter().flat_map(|it| it.calls().map(move |call| RunningFrame(it, call)))
}

#[cfg(test)]
mod tests {
    use super::layout;

    #[test]
    fn only_releases_with_a_known_layout_are_read() {
        for known in [
            "3.8.18 (default)",
            "3.12.3+ (main)",
            "3.13.0rc1 (main)",
            "3.14.2 | packaged by a vendor",
        ] {
            assert!(layout(known).is_some(), "{known}");
        }
        let free_threaded = "3.13.1 experimental free-threading build (main)";
        for unknown in
            ["2.7.18", "3.7.16", "3.15.0a2 (main)", "3.16.0 (main)", "4.0.0", free_threaded, ""]
        {
            assert!(layout(unknown).is_none(), "{unknown}");
        }
    }
}
