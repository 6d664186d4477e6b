//! Unwinds another thread of an x86-64 program from a copy of its stack.
//!
//! The unwinding tables are checked copies too, and libraries are found in `/proc/self/maps`.
//! So nothing here can fault, or waits for the dynamic linker.

use std::ops::Range;
use std::path::PathBuf;

use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, Pointer, RegisterRule,
    UnwindContext, UnwindSection, X86_64,
};
use foldhash::HashMap;

use super::native::{Frame, MAX_FRAMES};
use super::{Frames, Seen, StackId, hash, symbols};
use crate::runtime::os::SECOND_NS;
use crate::runtime::peek::{Memory, PAGE, int, word};

const MAX_TABLE_BYTES: usize = 32 << 20;
const PROGRAM_HEADER_BYTES: usize = 56;

pub struct Snapshot {
    pub instruction: usize,
    pub stack_pointer: usize,
    /// The kernel does not show it for a blocked thread.
    pub frame_pointer: Option<usize>,
    /// From the stack pointer up.
    pub stack: Vec<u8>,
}

impl Snapshot {
    fn word(&self, address: usize) -> Option<usize> {
        word(&self.stack, address.checked_sub(self.stack_pointer)?)
    }

    /// The frame pointer of `function`: the slot under the first return address of a call to it.
    fn find_frame(&self, memory: &Memory, from: usize, function: usize) -> Option<usize> {
        let relative =
            |end: usize, code: &[u8], at| Some(end.wrapping_add_signed(int(code, at)? as isize));
        let target = |after: usize| match memory.array::<6>(after.checked_sub(6)?)? {
            code @ [_, 0xe8, ..] => relative(after, &code, 2).and_then(|called| {
                // A call to another library goes through a stub, which jumps by a table.
                let stub = memory.array::<12>(called).filter(|_| called != function);
                let jump = stub.and_then(|stub| {
                    let at = stub.windows(2).position(|pair| pair == [0xff, 0x25])?;
                    memory.word(relative(called + at + 6, &stub, at + 2)?)
                });
                jump.or(Some(called))
            }),
            code @ [0xff, 0x15, ..] => memory.word(relative(after, &code, 2)?),
            _ => None,
        };
        let mut slots = (from..from.checked_add(PAGE / 4)?).step_by(8);
        slots.find(|slot| self.word(slot + 8).and_then(target) == Some(function))
    }
}

/// `.eh_frame_hdr` and `.eh_frame`, each with its address.
struct Tables {
    /// What is added to an address in the file.
    base: usize,
    index: (usize, Vec<u8>),
    entries: (usize, Vec<u8>),
}

impl Tables {
    fn read(memory: &Memory, start: usize) -> Option<Tables> {
        let elf = memory.array::<PAGE>(start).filter(|elf| elf.starts_with(b"\x7fELF"))?;
        let headers = elf.get(word(&elf, 32)?..)?.chunks_exact(PROGRAM_HEADER_BYTES);
        let segments = |kind: u32| {
            let all = headers.clone().take(elf[56].into());
            let of_kind = all.filter(move |header| int(header, 0) == Some(kind as i32));
            of_kind.filter_map(|header| Some((word(header, 16)?, word(header, 40)?)))
        };
        let base = start.wrapping_sub(segments(libc::PT_LOAD).next()?.0 & !(PAGE - 1));
        let (at, length) = segments(libc::PT_GNU_EH_FRAME).next()?;
        let at = base.wrapping_add(at);
        let index = (at, memory.bytes(at, length, MAX_TABLE_BYTES)?);
        let bases = BaseAddresses::default().set_eh_frame_hdr(at as u64);
        let parsed = EhFrameHdr::new(&index.1, NativeEndian).parse(&bases, 8).ok()?;
        let Pointer::Direct(at) = parsed.eh_frame_ptr() else { return None };
        let (at, within) = (at as usize, (at as usize).wrapping_sub(base));
        let length = segments(libc::PT_LOAD)
            .find_map(|(start, length)| length.checked_sub(within.checked_sub(start)?))?;
        let entries = (at, memory.bytes(at, length.min(MAX_TABLE_BYTES), MAX_TABLE_BYTES)?);
        Some(Tables { base, index, entries })
    }

    /// Moves the stack and frame pointers to the caller, and gives the return address.
    fn step(
        &self,
        memory: &Memory,
        snapshot: &Snapshot,
        address: usize,
        (stack, frame): &mut (usize, Option<usize>),
    ) -> Option<usize> {
        let bases = BaseAddresses::default().set_eh_frame_hdr(self.index.0 as u64);
        let bases = bases.set_eh_frame(self.entries.0 as u64);
        let index = EhFrameHdr::new(&self.index.1, NativeEndian).parse(&bases, 8).ok()?;
        let (entries, address) = (EhFrame::new(&self.entries.1, NativeEndian), address as u64);
        let table = index.table()?;
        let entry =
            table.fde_for_address(&entries, &bases, address, EhFrame::cie_from_offset).ok()?;
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&entries, &bases, &mut context, address).ok()?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        if register == X86_64::RBP && frame.is_none() {
            *frame = snapshot.find_frame(memory, *stack, entry.initial_address() as usize);
        }
        let from = match register {
            X86_64::RSP => *stack,
            X86_64::RBP => (*frame)?,
            _ => return None,
        };
        *stack = from.wrapping_add_signed(offset as isize);
        let saved = |register| match row.register(register) {
            RegisterRule::Offset(at) => snapshot.word(stack.wrapping_add_signed(at as isize)),
            _ => None,
        };
        *frame = saved(X86_64::RBP).or(*frame);
        saved(X86_64::RA)
    }
}

struct Mapping {
    code: Range<usize>,
    /// Where the start of its file is.
    start: usize,
    path: PathBuf,
}

#[derive(Default)]
pub struct Unwinder {
    mappings: Vec<Mapping>,
    listed_ns: i64,
    tables: HashMap<usize, Option<Tables>>,
    seen: Seen,
}

impl Unwinder {
    fn list(&mut self) {
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        let mut start = 0;
        let mapping = |line: &str| {
            let [span, rights, offset, _, _, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let number = |text| usize::from_str_radix(text, 16).ok();
            let (from, to) = span.split_once('-')?;
            let (code, path) = (number(from)?..number(to)?, path.trim_start());
            start = if number(offset)? == 0 && !path.is_empty() { code.start } else { start };
            let is_code = rights.contains('x') && !path.is_empty();
            is_code.then(|| Mapping { code, start, path: path.into() })
        };
        self.mappings = String::from_utf8_lossy(&maps).lines().filter_map(mapping).collect();
        self.tables.retain(|start, _| self.mappings.iter().any(|found| found.start == *start));
    }

    pub fn stack(&mut self, memory: &Memory, snapshot: &Snapshot, now_ns: i64) -> Option<StackId> {
        let (mut address, mut frames) = (Some(snapshot.instruction), Vec::new());
        let mut pointers = (snapshot.stack_pointer, snapshot.frame_pointer);
        while let Some(at) = address.filter(|_| frames.len() < MAX_FRAMES) {
            let Some(Mapping { start, path, .. }) =
                self.mappings.iter().find(|found| found.code.contains(&at))
            else {
                if now_ns - self.listed_ns < SECOND_NS {
                    break;
                }
                self.listed_ns = now_ns;
                self.list();
                continue;
            };
            let tables = self.tables.entry(*start).or_insert_with(|| Tables::read(memory, *start));
            let Some(tables) = tables else { break };
            frames
                .push(Frame { library: path.clone(), offset: at.wrapping_sub(tables.base) as u64 });
            // The driver's frames are never written, and would only multiply the stacks.
            if symbols::is_cuda(path) {
                frames.clear();
            }
            // A frame that makes no progress has been overwritten.
            let before = pointers.0;
            let after = tables.step(memory, snapshot, at, &mut pointers);
            address = after.filter(|_| pointers.0 > before).and_then(|after| after.checked_sub(1));
        }
        frames.first()?;
        self.seen.id(hash(&frames), || Frames::Native(frames))
    }
}
