//! One device's final state and history, out of the layouts of every release of PyTorch.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpuscope_allocator::{Segment, Segments};
use gpuscope_format::{Cell, NULL, StrId, word};

use super::Problem;
use super::stacks::Stacks;
use super::value::{IndexSet, Record, Value};
use crate::Sink;

#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    /// The history does not hold it.
    pub size: Option<i64>,
    pub requested: Option<i64>,
    pub stream: Option<i64>,
    pub stack: Option<i64>,
    /// The program let go of it, but another stream still uses it.
    pub pending: bool,
    /// It is known only by its free.
    pub freed: bool,
}

#[derive(Clone, Debug, Default)]
pub struct State {
    pub segments: Segments,
    pub blocks: BTreeMap<i64, Block>,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub action: StrId,
    /// For a failure, the device's free bytes.
    pub address: Option<i64>,
    /// For a block, what was asked for.
    pub size: i64,
    pub stream: Option<i64>,
    pub pool: Option<i64>,
    pub stack: Option<i64>,
    pub time_ns: Option<i64>,
}

/// The entries of all histories, in 32 bytes each.
#[derive(Default)]
pub struct Entries {
    /// Address, size and time; then the stack, and a position in `kinds`.
    rows: Vec<([i64; 3], u32, u32)>,
    /// Action, stream and pool.
    kinds: IndexSet<(StrId, Option<i64>, Option<i64>)>,
}

impl Entries {
    fn push(&mut self, entry: Entry) -> u32 {
        let (kind, _) = self.kinds.insert_full((entry.action, entry.stream, entry.pool));
        let cells = [entry.address.to_cell(), entry.size, entry.time_ns.to_cell()];
        self.rows.push((cells, entry.stack.map_or(0, |stack| stack as u32 + 1), kind as u32));
        self.rows.len() as u32 - 1
    }

    #[inline]
    pub fn get(&self, index: u32) -> Entry {
        let ([address, size, time_ns], stack, kind) = self.rows[index as usize];
        let (action, stream, pool) = self.kinds[kind as usize];
        let (address, time_ns) = (Option::from_cell(address), Option::from_cell(time_ns));
        let stack = stack.checked_sub(1).map(i64::from);
        Entry { action, address, size, stream, pool, stack, time_ns }
    }

    pub fn has(&self, action: StrId) -> bool {
        self.kinds.iter().any(|kind| kind.0 == action)
    }

    pub fn clock(&self) -> Clock {
        let times = self.rows.iter().map(|row| row.0[2]).filter(|&time| time != NULL);
        let span = times.map(|time| (time, time)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        span.map_or(Clock::Index, |(first_ns, last_ns)| Clock::Unix { first_ns, last_ns })
    }
}

#[derive(Debug, Default)]
pub struct Device {
    pub end: State,
    /// Positions in [`Entries`].
    pub history: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Unix { first_ns: i64, last_ns: i64 },
    Index,
}

pub fn time_ns(record: Record) -> Option<i64> {
    let time_ns = record.int("time_us")?.checked_mul(1000)?;
    (0..=gpuscope_format::limits::TIME_NS).contains(&time_ns).then_some(time_ns)
}

pub struct Reader<'a> {
    sink: &'a mut Sink,
    pub entries: Entries,
    stacks: Stacks,
    /// Private pools are numbered from 1, in the order that they are met.
    pools: HashMap<(i64, i64), i64>,
}

impl<'a> Reader<'a> {
    pub fn new(sink: &'a mut Sink) -> Self {
        let (entries, stacks, pools) = Default::default();
        Reader { sink, entries, stacks, pools }
    }

    pub fn segment(&mut self, record: Record, device: &mut Device) -> Result<(), Problem> {
        let (Some(address), Some(size)) = (record.int("address"), record.bytes("total_size"))
        else {
            return self.skip();
        };
        let stream = record.int("stream");
        let mut consistent = device.end.segments.add(Segment {
            address,
            size,
            stream: stream.to_cell(),
            pool: self.pool(record, "segment_pool_id")?.to_cell(),
            expandable: record.int("is_expandable").is_some_and(|flag| flag != 0),
            first_size: size,
        });
        let mut offset = 0i64;
        for &block in record.list("blocks")? {
            let block = record.document.record(block)?;
            let Some(size) = block.bytes("size") else {
                self.skip()?;
                continue;
            };
            let at = block.int("address").unwrap_or(address.saturating_add(offset));
            offset = offset.saturating_add(size);
            let Some(state) = block.text("state").filter(|state| state.starts_with("active"))
            else {
                continue;
            };
            // Before PyTorch 2.1, a block's request and stack were in a list of its own.
            let old = block.list("history")?.first().copied().unwrap_or(Value::Nothing);
            let old = record.document.record(old)?;
            let found = Block {
                size: Some(size),
                requested: block.bytes("requested_size").or(old.bytes("real_size")),
                stream,
                stack: self.stack(block)?.or(self.stack(old)?),
                pending: state != "active_allocated",
                freed: false,
            };
            consistent &= device.end.blocks.insert(at, found).is_none();
        }
        let message = "segments of the snapshot overlap, or their blocks do not add up to them; \
                       allocated bytes are those of the blocks, and reserved those of the segments";
        let odd = !consistent || offset != size;
        self.sink.note(word::WARNING, "snapshot-inconsistent", odd.into(), message);
        Ok(())
    }

    /// Stores a dictionary that has an action. It gives `Nothing` for one that changes no state.
    pub fn entry(&mut self, action: &str, record: Record) -> Result<Value, Problem> {
        let action = match action {
            "alloc" => word::ALLOC,
            "free_requested" => word::FREE_REQUESTED,
            "free_completed" | "free" => word::FREE,
            "segment_alloc" => word::SEGMENT_ALLOC,
            "segment_free" => word::SEGMENT_FREE,
            "segment_map" => word::SEGMENT_MAP,
            "segment_unmap" => word::SEGMENT_UNMAP,
            "oom" => word::OOM,
            "snapshot" => return Ok(Value::Nothing),
            _ => return self.skip().map(|()| Value::Nothing),
        };
        let address = record.int(if action == word::OOM { "device_free" } else { "addr" });
        let size = match action {
            // A request that fails can be of any size. One from 2^63 up reads as negative.
            word::OOM => record.int("size").map(|size| if size < 0 { i64::MAX } else { size }),
            _ => address.and(record.bytes("size")),
        };
        let Some(size) = size else { return self.skip().map(|()| Value::Nothing) };
        let (pool, stack) = (self.pool(record, "pool_id")?, self.stack(record)?);
        let (stream, time_ns) = (record.int("stream"), time_ns(record));
        let entry = Entry { action, address, size, stream, pool, stack, time_ns };
        Ok(Value::Entry(self.entries.push(entry)))
    }

    fn stack(&mut self, record: Record) -> Result<Option<i64>, Problem> {
        self.stacks.number(record.document, record.get("frames"), self.sink)
    }

    fn pool(&mut self, record: Record, key: &str) -> Result<Option<i64>, Problem> {
        let parts = record.list(key)?;
        let part = |index| parts.get(index).and_then(|part: &Value| part.int()).unwrap_or(0);
        let (id, next) = ((part(0), part(1)), self.pools.len() as i64 + 1);
        Ok((id != (0, 0)).then(|| *self.pools.entry(id).or_insert(next)))
    }

    pub fn skip(&mut self) -> Result<(), Problem> {
        let message = "parts of the snapshot lack an address, a size or a known action, \
                       and were skipped";
        self.sink.note(word::WARNING, "snapshot-bad-entry", 1, message);
        Ok(())
    }
}
