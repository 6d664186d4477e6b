//! Streams the work of a host, and finds each piece's share of the time on its board.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use gpuscope_format::{NULL, StrId};

use super::boards::{BoardGroup, RankDevice};
use crate::analysis::work::{Work, WorkStream};
use crate::{Result, Selection, Trace, Window};

/// Work that is taken to draw one power: a name, at one size, with so much beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct WorkClass {
    pub name: StrId,
    /// The rank, and the device or `NULL`.
    place: (i64, i64),
    /// Bit 0: a kernel and not a copy. Bits 1 and 2: the crowding. The rest: the size.
    traits: u32,
}

/// Durations within a factor of four are one size.
pub(super) fn size_of(duration_ns: i64) -> u32 {
    duration_ns.max(1).ilog2() / 2
}

impl WorkClass {
    /// The class that work would have if it ran alone.
    #[inline]
    pub fn of(rank: i64, work: &Work) -> WorkClass {
        let traits = size_of(work.end_ns - work.start_ns) << 3 | u32::from(work.is_kernel);
        WorkClass { name: work.name, place: (rank, work.device.unwrap_or(NULL)), traits }
    }

    pub fn alone(self) -> WorkClass {
        WorkClass { traits: self.traits & !0b110, ..self }
    }

    pub fn place(self) -> RankDevice {
        (self.place.0, Some(self.place.1).filter(|&device| device != NULL))
    }

    pub fn is_kernel(self) -> bool {
        self.traits & 1 == 1
    }

    pub fn size(self) -> u32 {
        self.traits >> 3
    }
}

/// The part of a kernel or copy that lies in the swept window.
#[derive(Clone, Copy, Debug)]
pub(super) struct ClippedWork {
    pub class: WorkClass,
    pub start_ns: i64,
    pub end_ns: i64,
    /// Its length, with each moment divided among the kernels that ran then.
    /// A copy has a share only of the moments with no kernel.
    pub share_ns: f64,
    /// The whole work's start and end.
    pub whole: (i64, i64),
}

/// A piece that has begun. Until it ends, `share_ns` holds the tally at its start.
struct Running(ClippedWork);

impl Ord for Running {
    fn cmp(&self, other: &Self) -> Ordering {
        other.0.end_ns.cmp(&self.0.end_ns)
    }
}

impl PartialOrd for Running {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Running {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Running {}

/// What runs on one board. Both arrays have copies first, then kernels.
#[derive(Default)]
struct Concurrency {
    /// A piece that has had the board to itself so far. Most do, and need no tally.
    lone: Option<ClippedWork>,
    running: BinaryHeap<Running>,
    counts: [u32; 2],
    /// The share that a piece would have, had it run since the board was last empty.
    tallies: [f64; 2],
    now_ns: i64,
}

impl Concurrency {
    #[inline]
    fn pass_time(&mut self, to_ns: i64) {
        let kind = usize::from(self.counts[1] > 0);
        match self.counts[kind] {
            0 => self.tallies = [0.0; 2],
            1 => self.tallies[kind] += (to_ns - self.now_ns) as f64,
            count => self.tallies[kind] += (to_ns - self.now_ns) as f64 / f64::from(count),
        }
        self.now_ns = to_ns;
    }

    #[inline(always)]
    fn finish_until(&mut self, time_ns: i64, mut visit: impl FnMut(&ClippedWork)) {
        if let Some(piece) = self.lone.as_ref().filter(|piece| piece.end_ns <= time_ns) {
            visit(piece);
            self.lone = None;
        }
        while self.running.peek().is_some_and(|first| first.0.end_ns <= time_ns)
            && let Some(Running(mut piece)) = self.running.pop()
        {
            self.pass_time(piece.end_ns);
            let kind = usize::from(piece.class.is_kernel());
            self.counts[kind] -= 1;
            piece.share_ns = self.tallies[kind] - piece.share_ns;
            if piece.class.is_kernel() {
                let length = (piece.end_ns - piece.start_ns) as f64;
                let below = |limit: f64| u32::from(piece.share_ns < limit * length);
                piece.class.traits |= (below(0.85) + below(0.6) + below(0.4)) << 1;
            }
            visit(&piece);
        }
    }

    #[inline(always)]
    fn start(&mut self, piece: ClippedWork) {
        if self.lone.is_none() && self.running.is_empty() {
            self.lone = Some(piece);
        } else {
            self.lone
                .take()
                .into_iter()
                .chain([piece])
                .for_each(|piece| self.start_overlapping(piece));
        }
    }

    fn start_overlapping(&mut self, mut piece: ClippedWork) {
        self.pass_time(piece.start_ns);
        let kind = usize::from(piece.class.is_kernel());
        self.counts[kind] += 1;
        piece.share_ns = self.tallies[kind];
        self.running.push(Running(piece));
    }
}

/// Visits the work in `window` as it ends, each piece with the index of its board. Work on a
/// device with no power readings has the index after the last board's.
pub(super) fn sweep(
    trace: &Trace,
    group: &BoardGroup,
    window: Window,
    mut visit: impl FnMut(usize, &ClippedWork),
) -> Result<()> {
    let trace = trace.select(Selection { window, ..Selection::ALL });
    let window = trace.window();
    let mut streams = Vec::new();
    for &rank in &group.ranks {
        let mut stream = WorkStream::new(&trace, rank, false);
        streams.extend(stream.next_work()?.map(|next| (rank, next, stream)));
    }
    let mut boards: Vec<_> = (0..=group.boards.len()).map(|_| Concurrency::default()).collect();
    let mut routes = foldhash::HashMap::default();
    let mut last_route = None;
    while let Some(first) = (0..streams.len()).min_by_key(|&index| streams[index].1.start_ns) {
        let (rank, work, stream) = &mut streams[first];
        let place = (*rank, work.device);
        let board = match last_route {
            Some((last, board)) if last == place => board,
            _ => *routes
                .entry(place)
                .or_insert_with(|| group.board_of(place).unwrap_or(group.boards.len())),
        };
        last_route = Some((place, board));
        let start_ns = work.start_ns.max(window.start_ns);
        let end_ns = work.end_ns.min(window.end_ns).max(start_ns);
        let (class, whole) = (WorkClass::of(*rank, work), (work.start_ns, work.end_ns));
        boards[board].finish_until(start_ns, |piece| visit(board, piece));
        let share_ns = (end_ns - start_ns) as f64;
        boards[board].start(ClippedWork { class, start_ns, end_ns, share_ns, whole });
        match stream.next_work()? {
            Some(next) => *work = next,
            None => drop(streams.swap_remove(first)),
        }
    }
    for (board, concurrency) in boards.iter_mut().enumerate() {
        concurrency.finish_until(i64::MAX, |piece| visit(board, piece));
    }
    Ok(())
}
