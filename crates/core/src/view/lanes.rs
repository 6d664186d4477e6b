//! Sorts events into lanes: the rows of a timeline.

use std::cmp::Reverse;

use foldhash::HashMap;
use gpuscope_format::schema::{api_calls, copies, kernels, ranges};
use gpuscope_format::{Batch, Column, StrId, Table};
use serde::{Deserialize, Serialize};

use super::level::{Level, Piece};
use crate::frame::Builder;
use crate::{Frame, Result, Scan, Trace, Window};

/// Ranges that nest deeper share the last lane.
const MAX_DEPTH: usize = 63;

/// A table of named spans of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Source {
    Kernels,
    Copies,
    Ranges,
    ApiCalls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Lane {
    rank: i64,
    source: Source,
    device: Option<i64>,
    stream: Option<i64>,
    kind: Option<StrId>,
    thread: Option<i64>,
    depth: Option<i64>,
}

impl Source {
    pub const ALL: [Source; 4] =
        [Source::Kernels, Source::Copies, Source::Ranges, Source::ApiCalls];
    /// The tables all begin with a start, an end and a name.
    const EVENT: [Column; 3] = [kernels::col::start_ns, kernels::col::end_ns, kernels::col::name];

    pub fn table(self) -> &'static Table {
        match self {
            Source::Kernels => kernels::TABLE,
            Source::Copies => copies::TABLE,
            Source::Ranges => ranges::TABLE,
            Source::ApiCalls => api_calls::TABLE,
        }
    }

    /// The columns that decide a row's lane.
    fn keys(self) -> [Column; 2] {
        match self {
            Source::Kernels => [kernels::col::device, kernels::col::stream],
            Source::Copies => [copies::col::device, copies::col::kind],
            Source::Ranges => [ranges::col::thread, ranges::col::kind],
            Source::ApiCalls => [api_calls::col::thread; 2],
        }
    }

    pub fn scan(self, trace: &Trace, window: Window) -> Scan {
        let columns = [&Self::EVENT[..], &self.keys()].concat();
        trace.scan(self.table(), &columns).window(trace.window().intersect(window))
    }

    /// A row's lane, with no depth.
    pub fn lane(self, batch: &Batch, row: usize) -> Lane {
        let [first, second] = self.keys();
        let (rank, id) = (batch.rank.unwrap_or_default(), batch.get(first, row));
        let (device, stream, kind, thread, depth) = Default::default();
        let lane = Lane { rank, source: self, device, stream, kind, thread, depth };
        match self {
            Source::Kernels => Lane { device: id, stream: batch.get(second, row), ..lane },
            Source::Copies => Lane { device: id, kind: batch.get(second, row), ..lane },
            Source::Ranges => Lane { thread: id, kind: batch.get(second, row), ..lane },
            Source::ApiCalls => Lane { thread: id, ..lane },
        }
    }

    #[inline]
    pub fn event(batch: &Batch, row: usize) -> Piece {
        let [start, end, name] = Self::EVENT;
        Piece::event(batch.column(start)[row], batch.column(end)[row], batch.get(name, row))
    }

    /// The events in a window, merged within slots of at least `1 << shift` nanoseconds.
    /// Slots grow as far as it takes to keep to about `budget` pieces.
    pub fn gather(self, trace: &Trace, window: Window, shift: u32, budget: usize) -> Result<Level> {
        let scan = self.scan(trace, window);
        if self == Source::Ranges {
            return gather_ranges(trace, &scan, Level::new(shift), budget);
        }
        let share = budget / rayon::current_num_threads();
        let add = |level: &mut Level, batch: &Batch| {
            self.by_lane(batch).into_iter().for_each(|(lane, events)| level.extend(lane, events));
            level.keep_to(share);
        };
        Ok(scan.fold(|| Level::new(shift), add, Level::merge)?.sorted())
    }

    /// The events of each lane of a batch, in the batch's order.
    fn by_lane(self, batch: &Batch) -> Vec<(Lane, Vec<Piece>)> {
        let [first, second] = self.keys().map(|key| batch.column(key));
        let (mut lanes, mut positions) = (Vec::new(), HashMap::default());
        let mut from = 0;
        while from < batch.rows {
            let key = (first[from], second[from]);
            let same = (from..batch.rows).take_while(|&row| (first[row], second[row]) == key);
            let to = from + same.count();
            let position = *positions.entry(key).or_insert_with(|| {
                lanes.push((self.lane(batch, from), Vec::new()));
                lanes.len() - 1
            });
            lanes[position].1.extend((from..to).map(|row| Self::event(batch, row)));
            from = to;
        }
        lanes
    }
}

/// The ranges of one thread and kind, as they arrive in the order of their starts.
#[derive(Default)]
struct Nest {
    /// The end of the last range at each depth.
    ends: Vec<i64>,
    waiting: Vec<Piece>,
}

impl Nest {
    /// Gives a depth to each waiting range that starts before `until_ns`. The others wait on,
    /// since a longer one with the same start may yet come.
    fn place(&mut self, lane: Lane, until_ns: i64, level: &mut Level) {
        self.waiting.sort_by_key(|range| (range.start_ns, Reverse(range.end_ns)));
        let ready = self.waiting.partition_point(|range| range.start_ns < until_ns);
        let mut by_depth: Vec<Vec<Piece>> = Vec::new();
        for range in self.waiting.drain(..ready) {
            let free = self.ends.iter().position(|&end_ns| end_ns <= range.start_ns);
            let depth = free.unwrap_or(self.ends.len().min(MAX_DEPTH));
            if depth >= by_depth.len() {
                by_depth.resize(depth + 1, Vec::new());
                self.ends.resize(self.ends.len().max(depth + 1), i64::MIN);
            }
            self.ends[depth] = range.end_ns;
            by_depth[depth].push(range);
        }
        for (depth, ranges) in (0..).zip(by_depth).filter(|(_, ranges)| !ranges.is_empty()) {
            level.extend(Lane { depth: Some(depth), ..lane }, ranges);
        }
    }
}

/// Depth comes from how the ranges nest, since many sources do not record it. A window holds
/// every range around those in it, so each has the same depth at any zoom.
fn gather_ranges(trace: &Trace, scan: &Scan, mut level: Level, budget: usize) -> Result<Level> {
    for rank in trace.ranks() {
        let mut nests: HashMap<Lane, Nest> = HashMap::default();
        for batch in scan.clone().ordered(rank) {
            let batch = batch?;
            let until_ns = batch.column(ranges::col::start_ns).last().copied().unwrap_or(i64::MIN);
            for (lane, ranges) in Source::Ranges.by_lane(&batch) {
                let nest = nests.entry(lane).or_default();
                nest.waiting.extend(ranges);
                nest.place(lane, until_ns, &mut level);
            }
            level.keep_to(budget);
        }
        nests.into_iter().for_each(|(lane, mut nest)| nest.place(lane, i64::MAX, &mut level));
    }
    Ok(level.sorted())
}

/// Ends a frame with the columns that say which lane each row is in.
pub(super) fn with_lanes<R>(frame: Builder<R>, lane: impl Fn(&R) -> Lane) -> Frame {
    frame
        .text("table", |row| lane(row).source.table().name.to_owned())
        .cells("kind", |row| lane(row).kind)
        .cells("stream", |row| lane(row).stream)
        .cells("thread", |row| lane(row).thread)
        .cells("depth", |row| lane(row).depth)
        .cells("device", |row| lane(row).device)
        .cells("rank", |row| lane(row).rank)
        .done()
}
