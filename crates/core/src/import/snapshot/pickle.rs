//! A reader of pickle protocols 2 to 5 that knows only data.
//!
//! It has no way to look up or call anything. An opcode that would is an error.

use std::io::{BufRead, Read};
use std::mem::take;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Problem;
use super::device::Reader;
use super::value::{Document, Record, Value};

const MAX_DEPTH: u8 = 64;
const MAX_TEXT_BYTES: u64 = 16 << 20;
const MAX_NUMBER_BYTES: u64 = 256;
/// Python adds to a list a thousand values at a time, so only a huge tuple comes near this.
const MAX_PENDING: usize = 1 << 20;
/// Memo slots are numbered in order. A far jump would only be a way to claim memory.
const MAX_MEMO_GAP: usize = 1 << 10;
/// The values may take this much memory, which is about 70 million entries of history.
const MAX_MEMORY_BYTES: u64 = 4 << 30;
/// Beyond a first 16 MiB, they may take this many times the bytes read. Real files need under one.
const MAX_MEMORY_RATIO: u64 = 16;
const VISITS_PER_OPCODE: u64 = 32;
const VALUE_BYTES: u64 = size_of::<Value>() as u64;
/// Once its values take this much memory, a pickle waits until no other large one is held.
const LARGE_BYTES: u64 = 4 << 20;

static LARGE_PICKLE: Mutex<()> = Mutex::new(());

pub struct Pickle {
    pub document: Document,
    pub root: Value,
    /// Keep it for as long as the contents are in memory.
    pub turn: Option<MutexGuard<'static, ()>>,
}

/// The entries of histories go to `reader` as they come, since they are nearly all of a snapshot.
pub fn read(input: impl BufRead, reader: &mut Reader) -> Result<Pickle, Problem> {
    let mut machine = Machine {
        input,
        reader,
        offset: 0,
        memory: 0,
        turn: None,
        document: Document { visits_left: (1 << 20).into(), ..Document::default() },
        depths: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
    };
    loop {
        let [opcode] = machine.take()?;
        if opcode == b'.' {
            let root = machine.pop()?;
            return Ok(Pickle { document: machine.document, root, turn: machine.turn });
        }
        *machine.document.visits_left.get_mut() += VISITS_PER_OPCODE;
        machine.run(opcode)?;
    }
}

/// A value on the stack. A container can be added to until it is taken off or referred to,
/// so one that holds itself is refused.
enum Item {
    Done(Value),
    Open { is_dict: bool, values: Vec<Value>, memo_slot: Option<u32> },
}

/// The memo has a few slots for each entry of a history, so each is packed into four bytes:
/// an index, above a position in this list.
const MEMO_KINDS: [fn(u32) -> Value; 4] = [Value::Text, Value::List, Value::Dict, Value::Entry];
/// The kind of any other value, which is kept as the only item of a container.
const MEMO_BOXED: u32 = 4;
/// The kind of a container that is still open. Its index is its position on the stack.
const MEMO_OPEN: u32 = 5;
const MEMO_EMPTY: u32 = 6;

struct Machine<'a, 'b, R> {
    input: R,
    reader: &'a mut Reader<'b>,
    offset: u64,
    memory: u64,
    turn: Option<MutexGuard<'static, ()>>,
    document: Document,
    /// How deeply each container nests.
    depths: Vec<u8>,
    stack: Vec<Item>,
    marks: Vec<usize>,
    memo: Vec<u32>,
}

impl<R: BufRead> Machine<'_, '_, R> {
    /// The names are those of Python's `pickletools`.
    fn run(&mut self, opcode: u8) -> Result<(), Problem> {
        let value = match opcode {
            // PROTO, FRAME
            0x80 => {
                return match self.take()? {
                    [2..=5] => Ok(()),
                    [other] => Err(Problem::Protocol(other)),
                };
            }
            0x95 => return self.take::<8>().map(drop),
            // NONE, NEWTRUE, NEWFALSE
            b'N' => Value::Nothing,
            0x88 => Value::of_int(1),
            0x89 => Value::of_int(0),
            // BININT1, BININT2, BININT, LONG1, LONG4, BINFLOAT
            b'K' => Value::of_int(u8::from_le_bytes(self.take()?)),
            b'M' => Value::of_int(u16::from_le_bytes(self.take()?)),
            b'J' => Value::of_int(i32::from_le_bytes(self.take()?)),
            0x8a => self.long::<1>()?,
            0x8b => self.long::<4>()?,
            b'G' => Value::Float(self.take()?),
            // Strings and bytes, by the width of their length
            0x8c | b'U' | b'C' => self.text::<1>()?,
            b'X' | b'T' | b'B' => self.text::<4>()?,
            0x8d | 0x8e | 0x96 => self.text::<8>()?,
            // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET, EMPTY_DICT; TUPLE1 to TUPLE3
            b']' | b')' | 0x8f | b'}' => return self.open(self.stack.len(), opcode == b'}'),
            0x85..=0x87 => return self.open(self.top(usize::from(opcode - 0x84))?, false),
            // TUPLE, LIST, FROZENSET, DICT
            b't' | b'l' | 0x91 | b'd' => {
                let from = self.pop_mark()?;
                return self.open(from, opcode == b'd');
            }
            // APPEND, SETITEM; APPENDS, ADDITEMS, SETITEMS
            b'a' => return self.extend(self.top(1)?, false),
            b's' => return self.extend(self.top(2)?, true),
            b'e' | 0x90 | b'u' => {
                let from = self.pop_mark()?;
                return self.extend(from, opcode == b'u');
            }
            // MARK, POP_MARK, POP, DUP
            b'(' => return self.mark(),
            b'1' => return self.pop_mark().and_then(|from| self.pop_from(from)).map(drop),
            b'0' => return self.pop().map(drop),
            b'2' => self.close(self.top(1)?)?,
            // MEMOIZE, BINPUT, LONG_BINPUT, BINGET, LONG_BINGET
            0x94 => return self.remember(self.memo.len() as u64),
            b'q' => return self.unsigned::<1>().and_then(|slot| self.remember(slot)),
            b'r' => return self.unsigned::<4>().and_then(|slot| self.remember(slot)),
            b'h' => self.unsigned::<1>().and_then(|slot| self.recall(slot))?,
            b'j' => self.unsigned::<4>().and_then(|slot| self.recall(slot))?,
            // GLOBAL, INST, STACK_GLOBAL
            b'c' | b'i' => return Err(Problem::Code(self.name_in_lines())),
            0x93 => return Err(Problem::Code(self.name_on_stack())),
            // REDUCE, BUILD, OBJ, NEWOBJ, NEWOBJ_EX, EXT1, EXT2, EXT4, PERSID, BINPERSID
            b'R' | b'b' | b'o' | 0x81..=0x84 | 0x92 | b'P' | b'Q' => {
                return Err(Problem::Code(format!("opcode {opcode:#04x}")));
            }
            _ => return Err(self.corrupt("an unknown opcode")),
        };
        self.push(Item::Done(value))
    }

    #[inline]
    fn push(&mut self, item: Item) -> Result<(), Problem> {
        if self.stack.len() == MAX_PENDING {
            return Err(Problem::Limit("a tuple or batch of over 1,048,576 values"));
        }
        self.stack.push(item);
        Ok(())
    }

    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes)?;
        self.offset += N as u64;
        Ok(bytes)
    }

    #[inline]
    fn unsigned<const N: usize>(&mut self) -> Result<u64, Problem> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.take::<N>()?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads an integer of any length. One that fits 64 bits unsigned keeps its bits, since
    /// PyTorch writes addresses and stream handles that way.
    fn long<const N: usize>(&mut self) -> Result<Value, Problem> {
        let length = self.unsigned::<N>()?;
        if length > MAX_NUMBER_BYTES {
            return Err(Problem::Limit("an integer of over 256 bytes"));
        }
        let mut buffer = [0; MAX_NUMBER_BYTES as usize];
        let bytes = &mut buffer[..length as usize];
        self.input.read_exact(bytes)?;
        self.offset += length;
        let negative = bytes.last().is_some_and(|&last| last >= 0x80);
        let sign = if negative { 0xff } else { 0 };
        let (low, high) = bytes.split_at(bytes.len().min(8));
        let mut number = [sign; 8];
        number[..low.len()].copy_from_slice(low);
        let number = i64::from_le_bytes(number);
        if high.iter().any(|&byte| byte != sign) || negative && number >= 0 || number == i64::MIN {
            return Ok(Value::Nothing);
        }
        Ok(Value::of_int(number))
    }

    fn text<const N: usize>(&mut self) -> Result<Value, Problem> {
        let length = self.unsigned::<N>()?;
        if length > MAX_TEXT_BYTES {
            return Err(Problem::Limit("a string of over 16 MiB"));
        }
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes)?;
        self.offset += length;
        let text = String::from_utf8_lossy(&bytes).into();
        let (index, new) = self.document.texts.insert_full(text);
        self.claim(if new { length + 48 } else { 0 })?;
        Ok(Value::Text(index as u32))
    }

    /// Starts a container with the values on the stack from `from` up.
    fn open(&mut self, from: usize, is_dict: bool) -> Result<(), Problem> {
        let values = self.pop_from(from)?;
        self.push(Item::Open { is_dict, values, memo_slot: None })
    }

    /// Moves the values from `from` up into the container that lies under them.
    fn extend(&mut self, from: usize, pairs: bool) -> Result<(), Problem> {
        let more = self.pop_from(from)?;
        let fits = |is_dict| is_dict == pairs && (!pairs || more.len().is_multiple_of(2));
        match self.stack.last_mut() {
            Some(Item::Open { is_dict, values, .. }) if fits(*is_dict) && values.is_empty() => {
                *values = more;
            }
            Some(Item::Open { is_dict, values, .. }) if fits(*is_dict) => values.extend(more),
            _ => return Err(self.corrupt("items with no container to go into")),
        }
        Ok(())
    }

    fn pop_from(&mut self, from: usize) -> Result<Vec<Value>, Problem> {
        let mut values = Vec::with_capacity(self.stack.len() - from);
        for at in from..self.stack.len() {
            values.push(self.close(at)?);
        }
        self.stack.truncate(from);
        self.claim(VALUE_BYTES * values.len() as u64)?;
        Ok(values)
    }

    /// The value at a position of the stack. If it is a container, that is now complete.
    #[inline]
    fn close(&mut self, at: usize) -> Result<Value, Problem> {
        let (is_dict, items, memo_slot) = match &mut self.stack[at] {
            Item::Done(value) => return Ok(*value),
            Item::Open { is_dict, values, memo_slot } => (*is_dict, take(values), *memo_slot),
        };
        let record = Record { document: &self.document, items: &items };
        let value = if is_dict && let Some(action) = record.text("action") {
            let entry = self.reader.entry(action, record)?;
            self.memory -= VALUE_BYTES * items.len() as u64;
            self.claim(32)?;
            entry
        } else if is_dict {
            Value::Dict(self.container(items)?)
        } else {
            Value::List(self.container(items)?)
        };
        self.stack[at] = Item::Done(value);
        if let Some(slot) = memo_slot
            && self.memo[slot as usize] == (at as u32) << 3 | MEMO_OPEN
        {
            self.memo[slot as usize] = self.pack(value)?;
        }
        Ok(value)
    }

    /// The index of the container with these values, whose memory is already claimed.
    fn container(&mut self, values: Vec<Value>) -> Result<u32, Problem> {
        let bytes = VALUE_BYTES * values.len() as u64;
        let (index, new) = self.document.containers.insert_full(values.into());
        if !new {
            self.memory -= bytes;
            return Ok(index as u32);
        }
        let depth = |value: &Value| match *value {
            Value::List(inner) | Value::Dict(inner) => self.depths[inner as usize],
            _ => 0,
        };
        let depth = 1 + self.document.containers[index].iter().map(depth).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return Err(TOO_DEEP);
        }
        self.depths.push(depth);
        self.claim(48)?;
        Ok(index as u32)
    }

    /// Where the top `count` values of the stack start.
    fn top(&self, count: usize) -> Result<usize, Problem> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let from = self.stack.len().checked_sub(count);
        from.filter(|&from| from >= floor)
            .ok_or_else(|| self.corrupt("an opcode that lacks its operands"))
    }

    fn pop(&mut self) -> Result<Value, Problem> {
        let top = self.top(1)?;
        Ok(self.pop_from(top)?[0])
    }

    fn mark(&mut self) -> Result<(), Problem> {
        if self.marks.len() == usize::from(MAX_DEPTH) {
            return Err(TOO_DEEP);
        }
        self.marks.push(self.stack.len());
        Ok(())
    }

    fn pop_mark(&mut self) -> Result<usize, Problem> {
        let mark = self.marks.pop();
        mark.ok_or_else(|| self.corrupt("an opcode that lacks its mark"))
    }

    fn remember(&mut self, slot: u64) -> Result<(), Problem> {
        let (slot, top) = (slot as usize, self.top(1)?);
        if let Some(gap) = slot.checked_sub(self.memo.len()) {
            if gap > MAX_MEMO_GAP {
                return Err(self.corrupt("a memo slot far out of order"));
            }
            self.claim(4 * (gap as u64 + 1))?;
            self.memo.resize(slot + 1, MEMO_EMPTY);
        }
        self.memo[slot] = match &mut self.stack[top] {
            Item::Open { memo_slot: memo_slot @ None, .. } => {
                *memo_slot = Some(slot as u32);
                (top as u32) << 3 | MEMO_OPEN
            }
            _ => self.close(top).and_then(|value| self.pack(value))?,
        };
        Ok(())
    }

    /// The limit on memory keeps every index below 2^29.
    fn pack(&mut self, value: Value) -> Result<u32, Problem> {
        Ok(match value {
            Value::Text(index) => index << 3,
            Value::List(index) => index << 3 | 1,
            Value::Dict(index) => index << 3 | 2,
            Value::Entry(index) => index << 3 | 3,
            _ => {
                self.claim(VALUE_BYTES)?;
                self.container(vec![value])? << 3 | MEMO_BOXED
            }
        })
    }

    #[inline]
    fn recall(&mut self, slot: u64) -> Result<Value, Problem> {
        let packed = self.memo.get(slot as usize).copied().unwrap_or(MEMO_EMPTY);
        match packed & 7 {
            MEMO_EMPTY => Err(self.corrupt("a reference to an empty memo slot")),
            MEMO_OPEN => self.close(packed as usize >> 3),
            MEMO_BOXED => Ok(self.document.containers[packed as usize >> 3][0]),
            kind => Ok(MEMO_KINDS[kind as usize](packed >> 3)),
        }
    }

    fn claim(&mut self, bytes: u64) -> Result<(), Problem> {
        self.memory += bytes;
        if self.memory > LARGE_BYTES && self.turn.is_none() {
            self.turn = Some(LARGE_PICKLE.lock().unwrap_or_else(PoisonError::into_inner));
        }
        if self.memory > MAX_MEMORY_BYTES {
            Err(Problem::Limit("over 4 GiB of values"))
        } else if self.memory > (16 << 20) + self.offset * MAX_MEMORY_RATIO {
            Err(Problem::Limit("values that take over 16 times its size"))
        } else {
            Ok(())
        }
    }

    fn name_in_lines(&mut self) -> String {
        let mut bytes = Vec::new();
        // The pickle is refused in any case, and the name only helps the message.
        _ = self.input.by_ref().take(200).read_to_end(&mut bytes);
        quoted_name(String::from_utf8_lossy(&bytes).lines().take(2))
    }

    fn name_on_stack(&self) -> String {
        let parts = &self.stack[self.stack.len().saturating_sub(2)..];
        quoted_name(parts.iter().filter_map(|part| match part {
            Item::Done(value) => self.document.text(*value),
            Item::Open { .. } => None,
        }))
    }

    fn corrupt(&self, found: &'static str) -> Problem {
        let offset = self.offset;
        Problem::Corrupt { found, offset }
    }
}

const TOO_DEEP: Problem = Problem::Limit("values nested over 64 deep");

fn quoted_name<'a>(parts: impl Iterator<Item = &'a str>) -> String {
    let name = parts.collect::<Vec<_>>().join(".");
    format!("{:?}", name.chars().take(100).collect::<String>())
}
