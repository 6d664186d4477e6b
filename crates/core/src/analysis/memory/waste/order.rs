//! Which operations must run before which, by vector clocks.
//!
//! A clock says, for each stream, how many of its operations are known to be over.

use std::ops::Range;

use foldhash::HashMap;
use gpuscope_format::schema::operations::Row;
use gpuscope_format::{StrId, word};

/// A place in the host's order of allocations, frees and operations.
pub type Tick = u32;
/// An operation's place in the host's order of operations.
pub type OpId = u32;

type Clock = Vec<u32>;

#[derive(Clone, Copy, Debug)]
pub struct Op {
    pub time_ns: i64,
    pub stack: i64,
    pub name: StrId,
    pub tick: Tick,
    stream: u32,
    /// Its place in its stream.
    place: u32,
    /// The clock that it started under. Its own stream's entry may be out of date.
    clock: u32,
}

#[derive(Default)]
struct Stream {
    device: Option<i64>,
    kind: Option<StrId>,
    ops: Vec<OpId>,
    now: Clock,
    /// A kept copy of `now`, while only this stream's own entry has moved.
    kept: Option<u32>,
    /// Whether the host, and the legacy stream, have waited for all of `now`.
    host_knows: bool,
    legacy_knows: bool,
}

/// The operations that the dependencies put between two points.
#[derive(Clone, Copy, Debug)]
pub struct Between {
    pub count: u32,
    /// The first and the last of them that the host issued.
    pub first: OpId,
    pub last: OpId,
}

#[derive(Default)]
pub struct Order {
    pub ops: Vec<Op>,
    streams: Vec<Stream>,
    numbers: HashMap<(Option<i64>, Option<i64>), usize>,
    clocks: Vec<Box<[u32]>>,
    events: HashMap<Option<i64>, Clock>,
    host: Clock,
    clock_bytes: usize,
}

/// Raises `clock` to `other`, and says whether that changed it.
fn raise(clock: &mut Clock, other: &[u32]) -> bool {
    clock.resize(clock.len().max(other.len()), 0);
    let rises =
        |(mine, &theirs): (&mut u32, &u32)| theirs > std::mem::replace(mine, theirs.max(*mine));
    clock.iter_mut().zip(other).map(rises).fold(false, |any, rose| any | rose)
}

impl Stream {
    fn follow(&mut self, clock: &[u32]) -> bool {
        let moved = raise(&mut self.now, clock);
        if moved {
            (self.kept, self.host_knows, self.legacy_knows) = (None, false, false);
        }
        moved
    }
}

impl Order {
    pub fn bytes(&self) -> usize {
        self.ops.len() * (size_of::<Op>() + size_of::<OpId>()) + self.clock_bytes
    }

    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    pub fn op(&self, id: OpId) -> &Op {
        &self.ops[id as usize]
    }

    pub fn stream_of(&self, id: OpId) -> usize {
        self.op(id).stream as usize
    }

    /// The row's stream, after what anything that is sent to it waits for.
    pub fn enter(&mut self, row: &Row) -> usize {
        let fresh = self.streams.len();
        let index = *self.numbers.entry((row.device, row.stream)).or_insert(fresh);
        if index == fresh {
            let now = vec![0; fresh + 1];
            self.streams.push(Stream { device: row.device, now, ..Stream::default() });
        }
        let mut stream = std::mem::take(&mut self.streams[index]);
        stream.kind = row.stream_kind.or(stream.kind);
        stream.follow(&self.host);
        for other in self.streams.iter_mut().filter(|other| other.device == row.device) {
            match (stream.kind, other.kind) {
                (Some(word::BLOCKING), Some(word::LEGACY)) => _ = stream.follow(&other.now),
                (Some(word::LEGACY), Some(word::BLOCKING)) if !other.legacy_knows => {
                    other.legacy_knows = true;
                    stream.follow(&other.now);
                }
                _ => {}
            }
        }
        self.streams[index] = stream;
        index
    }

    /// Takes a `record`, a `wait` or a `sync`.
    pub fn synchronize(&mut self, row: &Row) {
        match (row.kind, row.event, row.stream) {
            (word::RECORD, ..) => {
                let stream = self.enter(row);
                let now = self.streams[stream].now.clone();
                self.clock_bytes += Self::size_of(&now);
                let old = self.events.insert(row.event, now);
                self.clock_bytes -= old.map_or(0, |old| Self::size_of(&old));
            }
            (word::WAIT, ..) => {
                let stream = self.enter(row);
                self.streams[stream].follow(self.events.get(&row.event).map_or(&[], Vec::as_slice));
            }
            (_, Some(_), _) => {
                raise(&mut self.host, self.events.get(&row.event).map_or(&[], Vec::as_slice));
            }
            (_, None, Some(_)) => {
                let stream = self.enter(row);
                raise(&mut self.host, &self.streams[stream].now);
            }
            (_, None, None) => {
                for stream in &mut self.streams {
                    let waited = row.device.is_none() || row.device == stream.device;
                    if waited && !std::mem::replace(&mut stream.host_knows, true) {
                        raise(&mut self.host, &stream.now);
                    }
                }
            }
        }
    }

    fn size_of(clock: &[u32]) -> usize {
        size_of_val(clock) + 2 * size_of::<Clock>()
    }

    /// Makes a stream's next operation follow an earlier one. False if it already did.
    pub fn depend(&mut self, stream: usize, earlier: OpId) -> bool {
        let Op { stream: theirs, place, clock, .. } = *self.op(earlier);
        let stream = &mut self.streams[stream];
        if stream.now.get(theirs as usize).is_some_and(|&over| over > place) {
            return false;
        }
        let mut clock = self.clocks[clock as usize].to_vec();
        clock[theirs as usize] = place + 1;
        stream.follow(&clock)
    }

    /// Adds an operation to a stream that was entered for it.
    pub fn issue(&mut self, index: usize, row: &Row, tick: Tick) -> OpId {
        let (id, stream) = (self.ops.len() as OpId, &mut self.streams[index]);
        let clock = *stream.kept.get_or_insert_with(|| {
            self.clock_bytes += Self::size_of(&stream.now);
            self.clocks.push(stream.now.as_slice().into());
            self.clocks.len() as u32 - 1
        });
        self.ops.push(Op {
            time_ns: row.time_ns,
            stack: gpuscope_format::Cell::to_cell(row.stack),
            name: row.name.unwrap_or(row.kind),
            tick,
            stream: index as u32,
            place: stream.now[index],
            clock,
        });
        stream.ops.push(id);
        stream.now[index] += 1;
        (stream.host_knows, stream.legacy_knows) = (false, false);
        id
    }

    pub fn precedes(&self, earlier: OpId, later: OpId) -> bool {
        let (a, b) = (self.op(earlier), self.op(later));
        if a.stream == b.stream {
            return a.place < b.place;
        }
        self.clocks[b.clock as usize].get(a.stream as usize).is_some_and(|&over| over > a.place)
    }

    /// The operations that the host issued within these ticks.
    pub fn issued(&self, ticks: Range<Tick>) -> Range<OpId> {
        let from = |tick| self.ops.partition_point(|op| op.tick < tick) as OpId;
        from(ticks.start)..from(ticks.end)
    }

    /// Those `among` the operations that follow all of `before` and precede all of `after`.
    pub fn between(&self, among: Range<OpId>, before: &[OpId], after: &[OpId]) -> Option<Between> {
        if among.is_empty() {
            return None;
        }
        let too_early =
            |&id: &OpId| id < among.start || !before.iter().all(|&op| self.precedes(op, id));
        let in_time = |&id: &OpId| id < among.end && after.iter().all(|&op| self.precedes(id, op));
        let in_stream = |stream: &Stream| {
            // An operation's place is behind its id by at most the count of the other streams'.
            let others = self.ops.len() - stream.ops.len();
            let end = stream.ops.len().min(among.end as usize);
            let near = &stream.ops[(among.start as usize).saturating_sub(others).min(end)..end];
            let rest = &near[near.partition_point(too_early)..];
            let found = &rest[..rest.partition_point(in_time)];
            Some(Between {
                count: found.len() as u32,
                first: *found.first()?,
                last: *found.last()?,
            })
        };
        let overlaps = |stream: &&Stream| {
            stream.ops.first() < Some(&among.end) && stream.ops.last() >= Some(&among.start)
        };
        self.streams.iter().filter(overlaps).filter_map(in_stream).reduce(|a, b| Between {
            count: a.count + b.count,
            first: a.first.min(b.first),
            last: a.last.max(b.last),
        })
    }
}
