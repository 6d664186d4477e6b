//! Divides a GPU's time among the kernels and copies that overlap on it.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use gpuscope_format::{NULL, StrId};

use super::boards::RankDevice;
use crate::model::{Work, WorkStream, size_class};
use crate::{Result, Selection, Trace, Window};

/// Work that is taken to draw one power: a name, at one size, with one degree of overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WorkClass {
    pub name: StrId,
    /// The rank, and the device or `NULL`.
    place: (i64, i64),
    /// Bit 0: a kernel and not a copy. Bits 1 and 2: the overlap. The rest: the size.
    traits: u32,
}

impl WorkClass {
    /// The class that work would have if it ran alone.
    #[inline]
    pub fn of(rank: i64, work: &Work) -> WorkClass {
        let traits = size_class(work.end_ns - work.start_ns) << 3 | u32::from(work.is_kernel);
        WorkClass { name: work.name, place: (rank, work.device.unwrap_or(NULL)), traits }
    }

    /// A number that tells it from the other classes on its GPU.
    pub fn number(self) -> i64 {
        i64::from(self.name.0) << 16 | i64::from(self.traits)
    }

    pub fn numbered((rank, device): RankDevice, number: i64) -> WorkClass {
        let (name, traits) = (StrId((number >> 16) as u32), number as u16 as u32);
        WorkClass { name, place: (rank, device.unwrap_or(NULL)), traits }
    }

    pub fn alone(self) -> WorkClass {
        WorkClass { traits: self.traits & !0b110, ..self }
    }

    pub fn device(self) -> RankDevice {
        (self.place.0, Some(self.place.1).filter(|&device| device != NULL))
    }

    pub fn is_kernel(self) -> bool {
        self.traits & 1 == 1
    }

    pub fn size(self) -> u32 {
        self.traits >> 3
    }
}

/// The part of a kernel or copy that lies in a time window.
#[derive(Clone, Copy, Debug)]
pub(super) struct ClippedWork {
    pub class: WorkClass,
    pub start_ns: i64,
    pub end_ns: i64,
    /// Its length, with each moment divided among the kernels that ran then.
    /// A copy has a share only of the moments with no kernel.
    pub share_ns: f64,
    /// The duration before clipping.
    pub whole_ns: i64,
}

impl ClippedWork {
    #[inline(always)]
    pub fn new(rank: i64, work: &Work, window: Window) -> Self {
        let start_ns = work.start_ns.max(window.start_ns);
        let end_ns = work.end_ns.min(window.end_ns).max(start_ns);
        let (share_ns, whole_ns) = ((end_ns - start_ns) as f64, work.end_ns - work.start_ns);
        ClippedWork { class: WorkClass::of(rank, work), start_ns, end_ns, share_ns, whole_ns }
    }
}

/// Work that has begun. Until it ends, `share_ns` holds the tally at its start.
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
pub(super) struct Concurrency {
    running: BinaryHeap<Running>,
    counts: [u32; 2],
    /// The share that work would have, had it run since the board was last empty.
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

    /// Visits the work that has ended by `time_ns`, with its share and its overlap.
    pub fn finish_until(&mut self, time_ns: i64, mut visit: impl FnMut(&ClippedWork)) {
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

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// Takes work in start order, and visits it as it ends. No later work starts before `next_ns`.
    pub fn add(
        &mut self,
        mut piece: ClippedWork,
        next_ns: i64,
        mut visit: impl FnMut(&ClippedWork),
    ) {
        self.finish_until(piece.start_ns, &mut visit);
        if self.running.is_empty() && piece.end_ns <= next_ns {
            return visit(&piece);
        }
        self.pass_time(piece.start_ns);
        let kind = usize::from(piece.class.is_kernel());
        self.counts[kind] += 1;
        piece.share_ns = self.tallies[kind];
        self.running.push(Running(piece));
    }
}

/// Visits the work of one board's `users` in `window`, as it ends. Stops after `most` kernels and
/// copies, and returns the time up to which it saw them all.
pub(super) fn scan(
    trace: &Trace,
    users: &[RankDevice],
    window: Window,
    mut most: usize,
    mut visit: impl FnMut(&ClippedWork),
) -> Result<i64> {
    let trace = trace.select(Selection { window, ..Selection::ALL });
    let window = trace.window();
    let mut streams = Vec::new();
    for &(rank, _) in users.chunk_by(|a, b| a.0 == b.0).map(|same| &same[0]) {
        streams.push((rank, WorkStream::new(&trace, rank, false)));
    }
    let (mut concurrency, mut latest) = (Concurrency::default(), None);
    loop {
        let mut next = (i64::MAX, 0);
        for (index, (_, stream)) in streams.iter_mut().enumerate() {
            next = next.min((stream.next_start()?, index));
        }
        if let Some(piece) = latest.take() {
            concurrency.add(piece, next.0, &mut visit);
        }
        let (rank, stream) = &mut streams[next.1];
        let Some(work) = stream.next_work()?.filter(|_| most > 0) else {
            concurrency.finish_until(i64::MAX, visit);
            return Ok(next.0.max(window.start_ns).min(window.end_ns));
        };
        if users.contains(&(*rank, work.device)) {
            (latest, most) = (Some(ClippedWork::new(*rank, &work, window)), most - 1);
        }
    }
}
