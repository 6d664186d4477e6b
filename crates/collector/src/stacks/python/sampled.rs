//! Reads other threads' Python frames while they run.
//!
//! Anything may change or be freed meanwhile. So every read is a checked copy, and a stack counts
//! only if each frame leads to a code object and to a place within its bytecode.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use foldhash::HashMap;

use super::{
    BYTES_DATA, CO_OPTIMIZED, INSTRUCTION_POINTER, InstructionField, LENGTH, Layout, OBJECT_TYPE,
    Python, STRING_STATE, decode, is_hidden,
};
use crate::runtime::dynamic::Library;
use crate::runtime::os;
use crate::runtime::peek::{Memory, PAGE, Pages, int, word};
use crate::stacks::{Frames, MAX_FRAMES, PythonFrame, Seen, StackId, hash};

const NEXT_THREAD: usize = 8;
const MAX_THREADS: usize = 1024;
const MAX_CODES: usize = 1 << 15;
const MAX_TEXT_BYTES: usize = 4096;
const MAX_TABLE_BYTES: usize = 1 << 20;
/// A code object may die and another take its address, so it is read again after this long.
const TRUSTED_NS: i64 = 50_000_000;
/// The GIL's holder is stored at most this far before the words on which its waiters sleep.
const GIL_BYTES: usize = 160;
const RTLD_DL_SYMENT: c_int = 1;

/// The end of each run of bytecode that is on one line, and that line.
type Lines = Vec<(isize, Option<i32>)>;

/// The addresses of a code object's file, name and line table, its first line and its flags.
type Header = ([usize; 3], i32, i32);

struct Code {
    header: Header,
    checked_ns: i64,
    function: Box<str>,
    file: Box<str>,
    hidden: bool,
    fingerprint: u64,
    lines: Lines,
}

/// `Objects/lnotab_notes.txt` describes the table of 3.10.
fn paired_lines(table: &[u8], mut line: i32) -> Lines {
    let mut end = 0;
    let entry = |pair: &[u8]| {
        let change = Some(pair[1] as i8).filter(|&change| change != i8::MIN);
        (end, line) = (end + isize::from(pair[0]), line.wrapping_add(change.unwrap_or(0).into()));
        (end, change.map(|_| line))
    };
    table.chunks_exact(2).map(entry).collect()
}

/// `InternalDocs/code_objects.md` describes the table of later releases.
fn located_lines(table: &[u8], mut line: i32) -> Lines {
    let mut end = 0;
    let entry = |entry: &[u8]| {
        let form = entry[0] >> 3 & 15;
        let length = entry[1..].iter().position(|byte| byte & 64 == 0).map_or(0, |last| last + 1);
        let number = entry[1..][..length].iter().rfold(0, |n, byte| n << 6 | i32::from(byte & 63));
        line = line.wrapping_add(match form {
            13 | 14 if number & 1 == 1 => -(number >> 1),
            13 | 14 => number >> 1,
            10..=12 => i32::from(form) - 10,
            _ => 0,
        });
        end += 2 * (isize::from(entry[0] & 7) + 1);
        (end, (form != 15).then_some(line))
    };
    table.chunk_by(|_, next| next & 128 == 0).map(entry).collect()
}

pub struct Interpreter {
    python: &'static Python,
    str_type: usize,
    /// `_PyRuntime`, which holds the GIL.
    runtime: Range<usize>,
    main: unsafe extern "C" fn() -> usize,
    first_thread: unsafe extern "C" fn(usize) -> usize,
    /// Where the C library keeps the kernel's id of a thread, from its `pthread_t`.
    id_offset: usize,
    /// The address of the garbage collector's `collecting`.
    collecting: Option<usize>,
    /// The address of each thread's state and its `pthread_t`, by the kernel's id.
    threads: HashMap<i64, (usize, usize)>,
    codes: HashMap<usize, Code>,
    pages: Pages,
    seen: Seen,
}

impl Interpreter {
    /// It asks the dynamic linker, so it runs before the sampler does.
    pub fn find(memory: &Memory) -> Option<Interpreter> {
        let (python, program) = (Python::get()?, Library::program()?);
        python.layout.thread_id?;
        let runtime = program.address("_PyRuntime")?;
        // SAFETY: the functions have these signatures, and `dladdr1` gives a symbol or nothing.
        unsafe {
            let (mut info, mut symbol) = (std::mem::zeroed(), std::ptr::null_mut());
            libc::dladdr1(runtime as *const c_void, &mut info, &mut symbol, RTLD_DL_SYMENT);
            let size = symbol.cast::<libc::Elf64_Sym>().as_ref()?.st_size as usize;
            let own = libc::pthread_self() as usize;
            let is_id = |at: &usize| {
                let id = memory.array(own.wrapping_add(*at)).map(i32::from_ne_bytes);
                id.map(i64::from) == Some(os::thread_id())
            };
            Some(Interpreter {
                python,
                str_type: program.address("PyUnicode_Type")?,
                runtime: runtime..runtime + size,
                main: program.get("PyInterpreterState_Main")?,
                first_thread: program.get("PyInterpreterState_ThreadHead")?,
                id_offset: (0..PAGE / 2).step_by(16).find(is_id)?,
                collecting: None,
                threads: HashMap::default(),
                codes: HashMap::default(),
                pages: Pages::default(),
                seen: Seen::default(),
            })
        }
    }

    fn layout(&self) -> &'static Layout {
        &self.python.layout
    }

    /// Lists the threads again.
    pub fn refresh(&mut self, memory: &Memory) -> Option<()> {
        self.threads.clear();
        // SAFETY: it only reads a global.
        let main = Some(unsafe { (self.main)() }).filter(|&main| main != 0)?;
        self.collecting = self.collecting.or_else(|| self.find_collecting(memory, main));
        let mut state = match self.layout().instruction {
            // Until 3.10 the interpreter is on the heap.
            InstructionField::Index { .. } => memory.word(main + NEXT_THREAD)?,
            // SAFETY: it only reads a field of the main interpreter, which is a global.
            InstructionField::Pointer { .. } => unsafe { (self.first_thread)(main) },
        };
        for _ in 0..MAX_THREADS {
            let fields = memory.array::<184>(state)?;
            let pthread = word(&fields, self.layout().thread_id?)?;
            // A thread that is starting has its parent's id, and comes before it in the list.
            if let Some(id) = memory.array(pthread.wrapping_add(self.id_offset)) {
                self.threads.insert(i32::from_ne_bytes(id).into(), (state, pthread));
            }
            state = word(&fields, NEXT_THREAD)?;
        }
        Some(())
    }

    /// Its offset is not fixed within a release. From 3.14 on, `_PyRuntime` starts with a table of
    /// offsets. Before, it follows a pointer to the first of the generations just before that.
    fn find_collecting(&self, memory: &Memory, main: usize) -> Option<usize> {
        if let Some(entries) = self.layout().collecting {
            let [state, field] = entries.map(|at| memory.word(self.runtime.start + at));
            return Some(main.wrapping_add(state?).wrapping_add(field?));
        }
        let mut pages = Pages::default();
        let mut fields = (main + 72..main + 4 * PAGE).step_by(8);
        fields.find(|&at| pages.word(memory, at) == Some(at - 72)).map(|at| at + 104)
    }

    pub fn is_collecting(&self, memory: &Memory) -> bool {
        self.collecting.and_then(|at| memory.array(at)).map(i32::from_ne_bytes) == Some(1)
    }

    /// If a thread that sleeps on this futex is waiting for the GIL, the thread that has it.
    pub fn gil_holder(&self, memory: &Memory, futex: usize) -> Option<i64> {
        self.runtime.contains(&futex).then_some(())?;
        let before = memory.array::<GIL_BYTES>((futex & !7) - GIL_BYTES)?;
        (0..GIL_BYTES).step_by(8).rev().find_map(|at| {
            let state = word(&before, at)?;
            self.threads.iter().find(|(_, found)| found.0 == state).map(|(&id, _)| id)
        })
    }

    /// `None` if the thread runs no Python, or if its frames changed under each attempt.
    pub fn stack(&mut self, memory: &Memory, thread: i64, now_ns: i64) -> Option<StackId> {
        let &(state, pthread) = self.threads.get(&thread)?;
        if self.codes.len() >= MAX_CODES {
            self.codes.clear();
        }
        let calls = (0..3).find_map(|_| self.calls(memory, state, pthread, now_ns))?;
        let codes = calls.iter().map(|(code, line)| (&self.codes[code], *line));
        let fingerprint =
            codes.clone().fold(0, |all, (code, line)| hash((all, code.fingerprint, line)));
        let frame = |(code, line): (&Code, _)| PythonFrame {
            function: code.function.clone(),
            file: Some(code.file.clone()),
            line,
        };
        calls.first()?;
        self.seen.id(fingerprint, || Frames::Python(codes.map(frame).collect()))
    }

    /// The code object and the line of each frame.
    fn calls(
        &mut self,
        memory: &Memory,
        state: usize,
        pthread: usize,
        now_ns: i64,
    ) -> Option<Vec<(usize, Option<i32>)>> {
        let layout = self.layout();
        self.pages.clear();
        (self.pages.word(memory, state.wrapping_add(layout.thread_id?))? == pthread)
            .then_some(())?;
        let mut follow = |from: usize, at: usize| self.pages.word(memory, from.wrapping_add(at));
        let mut frame = layout.to_frame.iter().copied().try_fold(state, &mut follow)?;
        let mut places = Vec::new();
        for _ in 0..MAX_FRAMES {
            if frame == 0 {
                break;
            }
            let owner = |at: usize| Some(follow(frame, at & !7)?.to_ne_bytes()[at & 7]);
            if layout.owner.map_or(Some(0), owner)? < 3 {
                let code = follow(frame, layout.code)? & !3;
                let offset = match layout.instruction {
                    InstructionField::Index { at, unit } => {
                        follow(frame, at)? as i32 as isize * unit
                    }
                    InstructionField::Pointer { bytecode } => {
                        let at = follow(frame, INSTRUCTION_POINTER)?;
                        at.wrapping_sub(code).wrapping_sub(bytecode) as isize
                    }
                };
                places.push((code, offset));
            }
            frame = follow(frame, layout.caller)?;
        }
        let mut calls = Vec::with_capacity(places.len());
        for (address, offset) in places {
            let code = self.code(memory, address, now_ns)?;
            if !code.hidden {
                let run = code.lines.get(code.lines.partition_point(|run| run.0 <= offset));
                calls.push((address, run.filter(|_| offset >= -2)?.1.filter(|&line| line > 0)));
            }
        }
        Some(calls)
    }

    fn code(&mut self, memory: &Memory, address: usize, now_ns: i64) -> Option<&Code> {
        let known = self.codes.get(&address).map(|code| (code.checked_ns, code.header));
        if known.is_none_or(|known| now_ns - known.0 > TRUSTED_NS) {
            let header = self.header(memory, address)?;
            // The code of a notebook's cell often gets all the addresses of the one before it.
            if header.2 & CO_OPTIMIZED == 0 || known.is_none_or(|known| known.1 != header) {
                let code = self.read_code(memory, header)?;
                // Had it died meanwhile, its strings could be any of the job's.
                (self.header(memory, address)? == header).then_some(())?;
                self.codes.insert(address, code);
            }
            self.codes.get_mut(&address)?.checked_ns = now_ns;
        }
        self.codes.get(&address)
    }

    fn header(&self, memory: &Memory, address: usize) -> Option<Header> {
        let (layout, code) = (self.layout(), memory.array::<144>(address)?);
        (word(&code, 0)? != 0 && word(&code, OBJECT_TYPE)? == self.python.code_type)
            .then_some(())?;
        let [file, name, lines] =
            [layout.file, layout.file + 8, layout.line_table].map(|at| word(&code, at));
        Some(([file?, name?, lines?], int(&code, layout.first_line)?, int(&code, layout.flags)?))
    }

    fn read_code(&self, memory: &Memory, header: Header) -> Option<Code> {
        let ([file, name, table], first_line, _) = header;
        let (file, function) = (self.text(memory, file)?, self.text(memory, name)?);
        let length = memory.word(table.wrapping_add(LENGTH))?;
        let table = memory.bytes(table.wrapping_add(BYTES_DATA), length, MAX_TABLE_BYTES)?;
        let mut lines = match self.layout().instruction {
            InstructionField::Index { .. } => paired_lines(&table, first_line),
            InstructionField::Pointer { .. } => located_lines(&table, first_line),
        };
        lines.dedup_by(|next, run| {
            run.0 = if next.1 == run.1 { next.0 } else { run.0 };
            next.1 == run.1
        });
        lines.shrink_to_fit();
        let (hidden, fingerprint) = (is_hidden(&file), hash((&file, &function)));
        Some(Code { header, checked_ns: 0, function, file, hidden, fingerprint, lines })
    }

    fn text(&self, memory: &Memory, address: usize) -> Option<Box<str>> {
        let string = memory.array::<40>(address)?;
        let state = int(&string, STRING_STATE)?;
        let (width, ascii) = ((state >> 2 & 7) as usize, state & 64 != 0);
        if word(&string, OBJECT_TYPE)? != self.str_type || state & 32 == 0 || width == 0 {
            return Some("?".into());
        }
        let (at, length) = (self.layout().text[usize::from(!ascii)], word(&string, LENGTH)?);
        let units = memory.bytes(address + at, length.checked_mul(width)?, MAX_TEXT_BYTES)?;
        Some(decode(&units, width))
    }
}
