//! Which operations must run before which, by vector clocks.
//!
//! A clock says, for each stream, how many of its operations are known to be over.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;
use gpuscope_format::schema::operations::Row;
use gpuscope_format::{StrId, word};

/// A place in the host's order of allocations, frees and operations.
pub type Tick = u64;
/// An operation's place in the host's order of operations.
pub type OpId = u64;

type Clock = Vec<u64>;

/// Past this many streams, a new one takes the place of one that is done, to keep clocks short.
const FEW_STREAMS: usize = 16;

#[derive(Clone, Debug)]
pub struct Op {
    id: OpId,
    pub time_ns: i64,
    pub stack: i64,
    pub name: StrId,
    pub tick: Tick,
    stream: u32,
    /// Its place in its stream.
    key: u64,
    /// The clock that it started under. Its own stream's entry may be out of date.
    clock: Rc<[u64]>,
}

#[derive(Default)]
struct Stream {
    device: Option<i64>,
    kind: Option<StrId>,
    ops: Vec<OpId>,
    now: Clock,
    /// A kept copy of `now`, while only this stream's own entry has moved.
    kept: Option<Rc<[u64]>>,
    /// Whether the host, and the legacy stream, have waited for all of `now`.
    host_knows: bool,
    legacy_knows: bool,
}

/// The operations that the dependencies put between two points.
#[derive(Clone, Copy, Debug)]
pub struct Between {
    pub count: u64,
    /// The first and the last of them that the host issued.
    pub first: OpId,
    pub last: OpId,
}

#[derive(Default)]
pub struct Order {
    /// All from `complete_from` on, and some earlier ones.
    ops: Vec<Op>,
    complete_from: OpId,
    next: OpId,
    streams: Vec<Stream>,
    numbers: HashMap<(Option<i64>, Option<i64>), usize>,
    events: HashMap<Option<i64>, Clock>,
    host: Clock,
    clock_bytes: usize,
}

/// Raises `clock` to `other`, and says whether that changed it.
fn raise(clock: &mut Clock, other: &[u64]) -> bool {
    clock.resize(clock.len().max(other.len()), 0);
    let rises =
        |(mine, &theirs): (&mut u64, &u64)| theirs > std::mem::replace(mine, theirs.max(*mine));
    clock.iter_mut().zip(other).map(rises).fold(false, |any, rose| any | rose)
}

fn is_within(clock: &[u64], other: &[u64]) -> bool {
    clock.iter().enumerate().all(|(stream, &over)| over <= other.get(stream).map_or(0, |&n| n))
}

impl Stream {
    fn follow(&mut self, clock: &[u64]) -> bool {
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

    /// The id that the next operation will have.
    pub fn next(&self) -> OpId {
        self.next
    }

    /// How many of the operations in hand are earlier.
    fn position(&self, id: OpId) -> usize {
        match id >= self.complete_from {
            true => self.ops.len() - self.next.saturating_sub(id) as usize,
            false => self.ops.partition_point(|op| op.id < id),
        }
    }

    fn get(&self, id: OpId) -> Option<&Op> {
        self.ops.get(self.position(id)).filter(|op| op.id == id)
    }

    pub fn op(&self, id: OpId) -> &Op {
        self.get(id).expect("an operation is kept while anything refers to it")
    }

    /// The tick just after the operation before this one, or its own if that is forgotten.
    pub fn opening(&self, id: OpId) -> Tick {
        let before = id.checked_sub(1).and_then(|id| self.get(id));
        before.map_or_else(|| self.op(id).tick, |op| op.tick + 1)
    }

    /// The tick of the operation after this one, or just after its own if that is forgotten.
    pub fn closing(&self, id: OpId) -> Tick {
        self.get(id + 1).map_or_else(|| self.op(id).tick + 1, |op| op.tick)
    }

    pub fn stream_of(&self, id: OpId) -> usize {
        self.op(id).stream as usize
    }

    /// The row's stream, after what anything that is sent to it waits for.
    pub fn enter(&mut self, row: &Row) -> usize {
        let known = self.numbers.get(&(row.device, row.stream)).copied();
        let index = known.unwrap_or_else(|| self.open(row));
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

    /// All that the host issues follows a stream that it has waited for, so a new stream may as
    /// well continue that one.
    fn open(&mut self, row: &Row) -> usize {
        let fresh = self.streams.len();
        let done = || self.streams.iter().position(|stream| is_within(&stream.now, &self.host));
        let index = (fresh >= FEW_STREAMS).then(done).flatten().unwrap_or(fresh);
        if index == fresh {
            self.streams.push(Stream { now: vec![0; fresh + 1], ..Stream::default() });
        }
        (self.streams[index].device, self.streams[index].kind) = (row.device, None);
        self.numbers.retain(|_, number| *number != index);
        self.numbers.insert((row.device, row.stream), index);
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

    fn size_of(clock: &[u64]) -> usize {
        size_of_val(clock) + 2 * size_of::<Clock>()
    }

    /// Makes a stream's next operation follow an earlier one. False if it already did.
    pub fn depend(&mut self, stream: usize, earlier: OpId) -> bool {
        let Op { stream: theirs, key, clock, .. } = self.op(earlier).clone();
        let stream = &mut self.streams[stream];
        if stream.now.get(theirs as usize).is_some_and(|&over| over > key) {
            return false;
        }
        let mut clock = clock.to_vec();
        clock[theirs as usize] = key + 1;
        stream.follow(&clock)
    }

    /// Adds an operation to a stream that was entered for it.
    pub fn issue(&mut self, index: usize, row: &Row, tick: Tick) {
        let (id, stream) = (self.next, &mut self.streams[index]);
        let clock = Rc::clone(stream.kept.get_or_insert_with(|| {
            self.clock_bytes += Self::size_of(&stream.now);
            stream.now.as_slice().into()
        }));
        self.next += 1;
        self.ops.push(Op {
            id,
            time_ns: row.time_ns,
            stack: gpuscope_format::Cell::to_cell(row.stack),
            name: row.name.unwrap_or(row.kind),
            tick,
            stream: index as u32,
            key: stream.now[index],
            clock,
        });
        stream.ops.push(id);
        stream.now[index] += 1;
        (stream.host_knows, stream.legacy_knows) = (false, false);
    }

    pub fn precedes(&self, earlier: OpId, later: OpId) -> bool {
        let (a, b) = (self.op(earlier), self.op(later));
        if a.stream == b.stream {
            return a.key < b.key;
        }
        b.clock.get(a.stream as usize).is_some_and(|&over| over > a.key)
    }

    /// The operations that the host issued within these ticks.
    pub fn issued(&self, ticks: Range<Tick>) -> Range<OpId> {
        let first = |tick| self.ops.get(self.ops.partition_point(|op| op.tick < tick));
        let from = |tick| first(tick).map_or(self.next, |op| op.id);
        from(ticks.start)..from(ticks.end)
    }

    /// Those `among` the operations that follow all of `before` and precede all of `after`.
    pub fn between(&self, among: Range<OpId>, before: &[OpId], after: &[OpId]) -> Option<Between> {
        if among.is_empty() {
            return None;
        }
        self.in_each_stream(among, before, after).reduce(|a, b| Between {
            count: a.count + b.count,
            first: a.first.min(b.first),
            last: a.last.max(b.last),
        })
    }

    /// The same, for each stream that has any. Where operations were forgotten it may miss some.
    pub fn in_each_stream(
        &self,
        among: Range<OpId>,
        before: &[OpId],
        after: &[OpId],
    ) -> impl Iterator<Item = Between> {
        let Range { start, end } = among;
        let too_early =
            move |&id: &OpId| id < start || !before.iter().all(|&op| self.precedes(op, id));
        let in_time = move |&id: &OpId| id < end && after.iter().all(|&op| self.precedes(id, op));
        let (from, to) = (self.position(start), self.position(end));
        let in_stream = move |stream: &Stream| {
            // An operation's position in its stream is behind by at most the other streams' count.
            let (others, to) = (self.ops.len() - stream.ops.len(), stream.ops.len().min(to));
            let near = &stream.ops[from.saturating_sub(others).min(to)..to];
            let rest = &near[near.partition_point(too_early)..];
            let found = &rest[..rest.partition_point(in_time)];
            let (first, last) = (*found.first()?, *found.last()?);
            Some(Between { count: self.op(last).key - self.op(first).key + 1, first, last })
        };
        let overlaps = move |stream: &&Stream| {
            stream.ops.first() < Some(&end) && stream.ops.last() >= Some(&start)
        };
        self.streams.iter().filter(overlaps).filter_map(in_stream)
    }

    /// Of the operations before `until`, keeps those that are `wanted`, the last of each stream,
    /// and their neighbours.
    pub fn forget(&mut self, until: OpId, mut wanted: Vec<OpId>) {
        let last = |ops: &[OpId]| ops[..ops.partition_point(|&id| id < until)].last().copied();
        wanted.extend(self.streams.iter().filter_map(|stream| last(&stream.ops)));
        wanted.sort_unstable();
        let is_kept = |id: OpId| {
            let nearest = || wanted.get(wanted.partition_point(|&other| other + 1 < id));
            id >= until || nearest().is_some_and(|&other| other <= id + 1)
        };
        self.ops.retain(|op| is_kept(op.id));
        for stream in &mut self.streams {
            stream.ops.retain(|&id| is_kept(id));
            stream.ops.shrink_to_fit();
        }
        self.complete_from = until;
        self.events.retain(|_, clock| !is_within(clock, &self.host));
        let shares =
            self.ops.iter().map(|op| Self::size_of(&op.clock) / Rc::strong_count(&op.clock));
        self.clock_bytes = shares.chain(self.events.values().map(|it| Self::size_of(it))).sum();
    }
}
