//! One device's final state and history, out of the layouts of every release of PyTorch.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpuscope_allocator::{Segment, Segments};
use gpuscope_format::{Cell, StrId, word};

use super::Problem;
use super::stacks::Stacks;
use super::value::{Document, Record, Value};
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

#[derive(Debug, Default)]
pub struct Device {
    pub end: State,
    pub entries: Vec<Entry>,
}

impl Device {
    pub fn expands(&self) -> bool {
        self.end.segments.iter().any(|segment| segment.expandable)
            || self.entries.iter().any(|entry| entry.action == word::SEGMENT_MAP)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Unix { first_ns: i64, last_ns: i64 },
    Index,
}

impl Clock {
    pub fn of<'a>(devices: impl Iterator<Item = &'a Device>) -> Clock {
        let times = devices.flat_map(|device| &device.entries).filter_map(|entry| entry.time_ns);
        let span = times.map(|time| (time, time)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        span.map_or(Clock::Index, |(first_ns, last_ns)| Clock::Unix { first_ns, last_ns })
    }
}

pub fn time_ns(record: Record) -> Option<i64> {
    let time_ns = record.int("time_us")?.checked_mul(1000)?;
    (0..=gpuscope_format::limits::TIME_NS).contains(&time_ns).then_some(time_ns)
}

pub struct Reader<'a> {
    document: &'a Document,
    sink: &'a mut Sink,
    stacks: Stacks,
    /// Private pools are numbered from 1, in the order that they are met.
    pools: HashMap<(i64, i64), i64>,
}

impl<'a> Reader<'a> {
    pub fn new(document: &'a Document, sink: &'a mut Sink) -> Self {
        Reader { document, sink, stacks: Stacks::default(), pools: HashMap::default() }
    }

    pub fn segment(&mut self, record: Record<'a>, device: &mut Device) -> Result<(), Problem> {
        let (Some(address), Some(size)) = (record.int("address"), record.bytes("total_size"))
        else {
            return self.skip();
        };
        let stream = record.int("stream");
        let mut consistent = device.end.segments.add(Segment {
            address,
            size,
            stream: stream.to_cell(),
            pool: self.pool(record.get("segment_pool_id"))?.to_cell(),
            expandable: record.int("is_expandable").is_some_and(|flag| flag != 0),
            first_size: size,
        });
        let mut offset = 0i64;
        for &block in record.list("blocks")? {
            let block = self.document.record(block)?;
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
            let old = self.document.record(old)?;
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

    pub fn entry(&mut self, record: Record<'a>, device: &mut Device) -> Result<(), Problem> {
        let action = match record.text("action") {
            Some("alloc") => word::ALLOC,
            Some("free_requested") => word::FREE_REQUESTED,
            Some("free_completed" | "free") => word::FREE,
            Some("segment_alloc") => word::SEGMENT_ALLOC,
            Some("segment_free") => word::SEGMENT_FREE,
            Some("segment_map") => word::SEGMENT_MAP,
            Some("segment_unmap") => word::SEGMENT_UNMAP,
            Some("oom") => word::OOM,
            Some("snapshot") => return Ok(()),
            _ => return self.skip(),
        };
        let address = record.int(if action == word::OOM { "device_free" } else { "addr" });
        let Some(size) = record.bytes("size").filter(|_| address.is_some() || action == word::OOM)
        else {
            return self.skip();
        };
        device.entries.push(Entry {
            action,
            address,
            size,
            stream: record.int("stream"),
            pool: self.pool(record.get("pool_id"))?,
            stack: self.stack(record)?,
            time_ns: time_ns(record),
        });
        Ok(())
    }

    fn stack(&mut self, record: Record) -> Result<Option<i64>, Problem> {
        self.stacks.number(self.document, record.get("frames"), self.sink)
    }

    fn pool(&mut self, id: Value) -> Result<Option<i64>, Problem> {
        let parts = self.document.list(id)?;
        let part = |index| parts.get(index).and_then(|&part| self.document.int(part)).unwrap_or(0);
        let (id, next) = ((part(0), part(1)), self.pools.len() as i64 + 1);
        Ok((id != (0, 0)).then(|| *self.pools.entry(id).or_insert(next)))
    }

    fn skip(&mut self) -> Result<(), Problem> {
        let message = "parts of the snapshot lack an address, a size or a known action, \
                       and were skipped";
        self.sink.note(word::WARNING, "snapshot-bad-entry", 1, message);
        Ok(())
    }
}
