//! A reader of pickle protocols 2 to 5 that knows only data.
//!
//! It has no way to look up or call anything. An opcode that would is an error.

use std::io::{BufRead, Read};

use super::Problem;
use super::value::{Document, Value};

const MAX_DEPTH: u8 = 64;
const MAX_TEXT_BYTES: u64 = 16 << 20;
const MAX_NUMBER_BYTES: u64 = 256;
/// Python adds to a list a thousand values at a time, so only a huge tuple comes near this.
const MAX_PENDING: usize = 1 << 20;
/// Memo slots are numbered in order. A far jump would only be a way to claim memory.
const MAX_MEMO_GAP: usize = 1 << 10;
/// The values may take this much memory, which is about 10 million entries of history.
const MAX_MEMORY_BYTES: u64 = 4 << 30;
/// Beyond a first 16 MiB, they may take this many times the bytes read. Real files need 2 to 4.
const MAX_MEMORY_RATIO: u64 = 16;
const VISITS_PER_OPCODE: u64 = 32;

/// Returns all the values, and the outermost one.
pub fn read(input: impl BufRead) -> Result<(Document, Value), Problem> {
    let mut machine = Machine {
        input,
        offset: 0,
        memory: 0,
        document: Document::default(),
        depths: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
    };
    let mut opcodes = 0;
    loop {
        let [opcode] = machine.take()?;
        if opcode == b'.' {
            let root = machine.pop()?;
            let visits = (1 << 20) + opcodes * VISITS_PER_OPCODE;
            machine.document.visits_left.set(visits);
            return Ok((machine.document, root));
        }
        machine.run(opcode)?;
        opcodes += 1;
    }
}

struct Machine<R> {
    input: R,
    offset: u64,
    memory: u64,
    document: Document,
    /// How deeply each container nests.
    depths: Vec<u8>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Option<Value>>,
}

impl<R: BufRead> Machine<R> {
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
            0x88 => Value::Small(1),
            0x89 => Value::Small(0),
            // BININT1, BININT2, BININT, LONG1, LONG4, BINFLOAT
            b'K' => Value::Small(self.unsigned::<1>()? as i32),
            b'M' => Value::Small(self.unsigned::<2>()? as i32),
            b'J' => Value::Small(i32::from_le_bytes(self.take()?)),
            0x8a => self.long::<1>()?,
            0x8b => self.long::<4>()?,
            b'G' => {
                let bits = i64::from_be_bytes(self.take()?);
                Value::Float(self.number(bits)?)
            }
            // Strings and bytes, by the width of their length
            0x8c | b'U' | b'C' => self.text::<1>()?,
            b'X' | b'T' | b'B' => self.text::<4>()?,
            0x8d | 0x8e | 0x96 => self.text::<8>()?,
            // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET; TUPLE1 to TUPLE3; TUPLE, LIST, FROZENSET
            b']' | b')' | 0x8f => Value::List(self.container(self.stack.len())?),
            0x85..=0x87 => Value::List(self.container(self.top(usize::from(opcode - 0x84))?)?),
            b't' | b'l' | 0x91 => {
                let from = self.pop_mark()?;
                Value::List(self.container(from)?)
            }
            // EMPTY_DICT, DICT
            b'}' => Value::Dict(self.container(self.stack.len())?),
            b'd' => {
                let from = self.pop_mark()?;
                Value::Dict(self.container(from)?)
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
            b'1' => return self.pop_mark().map(|from| self.stack.truncate(from)),
            b'0' => return self.pop().map(drop),
            b'2' => self.stack[self.top(1)?],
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
        if self.stack.len() == MAX_PENDING {
            return Err(Problem::Limit("a tuple or batch of over 1,048,576 values"));
        }
        self.stack.push(value);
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
        self.number(number).map(Value::Large)
    }

    fn number(&mut self, bits: i64) -> Result<u32, Problem> {
        self.claim(8)?;
        self.document.numbers.push(bits);
        Ok(self.document.numbers.len() as u32 - 1)
    }

    fn text<const N: usize>(&mut self) -> Result<Value, Problem> {
        let length = self.unsigned::<N>()?;
        if length > MAX_TEXT_BYTES {
            return Err(Problem::Limit("a string of over 16 MiB"));
        }
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes)?;
        self.offset += length;
        self.claim(length + 24)?;
        let texts = &mut self.document.texts;
        texts.push(String::from_utf8_lossy(&bytes).into());
        Ok(Value::Text(texts.len() as u32 - 1))
    }

    /// A new container, of the values on the stack from `from` up.
    fn container(&mut self, from: usize) -> Result<u32, Problem> {
        self.claim(25)?;
        let index = self.depths.len() as u32;
        self.document.containers.push(Vec::new());
        self.depths.push(1);
        self.fill(index, from)?;
        Ok(index)
    }

    /// Moves the values from `from` up into the container that lies under them.
    fn extend(&mut self, from: usize, pairs: bool) -> Result<(), Problem> {
        let even = (self.stack.len() - from).is_multiple_of(2);
        match from.checked_sub(1).map(|under| self.stack[under]) {
            Some(Value::List(index)) if !pairs => self.fill(index, from),
            Some(Value::Dict(index)) if pairs && even => self.fill(index, from),
            _ => Err(self.corrupt("items with no container to go into")),
        }
    }

    fn fill(&mut self, index: u32, from: usize) -> Result<(), Problem> {
        self.claim(8 * (self.stack.len() - from) as u64)?;
        let mut depth = self.depths[index as usize];
        for value in &self.stack[from..] {
            if let Value::List(inner) | Value::Dict(inner) = *value {
                depth = depth.max(self.depths[inner as usize] + 1);
            }
        }
        if depth > MAX_DEPTH {
            return Err(TOO_DEEP);
        }
        self.depths[index as usize] = depth;
        self.document.containers[index as usize].extend(self.stack.drain(from..));
        Ok(())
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
        Ok(self.stack.remove(top))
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
        let (slot, value) = (slot as usize, self.stack[self.top(1)?]);
        if let Some(gap) = slot.checked_sub(self.memo.len()) {
            if gap > MAX_MEMO_GAP {
                return Err(self.corrupt("a memo slot far out of order"));
            }
            self.claim(8 * (gap as u64 + 1))?;
            self.memo.resize(slot + 1, None);
        }
        self.memo[slot] = Some(value);
        Ok(())
    }

    fn recall(&self, slot: u64) -> Result<Value, Problem> {
        let value = self.memo.get(slot as usize).copied().flatten();
        value.ok_or_else(|| self.corrupt("a reference to an empty memo slot"))
    }

    fn claim(&mut self, bytes: u64) -> Result<(), Problem> {
        self.memory += bytes;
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
        quoted_name(parts.iter().filter_map(|&part| self.document.text(part)))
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
