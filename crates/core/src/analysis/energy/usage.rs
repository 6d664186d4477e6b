//! How long each class of work ran in each of a few hundred time bins.

use foldhash::HashMap;
use gpuscope_format::schema::{copies, kernels};

use super::boards::RankDevice;
use super::overlap::{self, ClippedWork, Concurrency, WorkClass};
use crate::model::Launch;
use crate::{Result, Scan, Trace, Window, grown};

const MOST_BINS: i64 = 256;
const SHORTEST_BIN_NS: i64 = 1_000_000_000;

/// Equal parts of the time from the first work to the end of the last.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bins {
    pub start_ns: i64,
    pub end_ns: i64,
    width_ns: i64,
    pub count: usize,
}

fn scans<'a>(trace: &'a Trace, ranks: &'a [i64]) -> impl Iterator<Item = Scan> + 'a {
    let of_rank = |&rank| [kernels::TABLE, copies::TABLE].map(|t| trace.scan(t, &[]).rank(rank));
    ranks.iter().flat_map(of_rank)
}

/// An upper bound on the kernels and copies of these ranks.
pub(super) fn most_rows(trace: &Trace, ranks: &[i64]) -> u64 {
    scans(trace, ranks).map(|scan| scan.most_rows()).sum()
}

impl Bins {
    /// Gives `None` if the ranks did no work.
    fn new(trace: &Trace, ranks: &[i64]) -> Option<Bins> {
        let runs = scans(trace, ranks).filter_map(|scan| scan.span());
        let (start_ns, end_ns) = runs.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        let length = end_ns.saturating_sub(start_ns);
        let count = (length / SHORTEST_BIN_NS).clamp(1, MOST_BINS);
        Some(Bins { start_ns, end_ns, width_ns: (length / count).max(1), count: count as usize })
    }

    /// Where a bin starts. The last one takes what the division left over.
    pub fn edge_ns(&self, bin: usize) -> i64 {
        if bin == self.count { self.end_ns } else { self.start_ns + bin as i64 * self.width_ns }
    }

    fn of(&self, time_ns: i64) -> usize {
        ((time_ns.saturating_sub(self.start_ns) / self.width_ns).max(0) as usize)
            .min(self.count - 1)
    }
}

/// The time that a class ran for in one bin, and its share of the board's time there.
#[derive(Clone, Copy, Debug)]
pub(super) struct BinTime {
    pub bin: u32,
    pub seconds: f32,
    pub share: f32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Usage {
    pub count: i64,
    pub total_ns: i64,
    /// A bin may come more than once.
    pub by_bin: Vec<BinTime>,
}

impl Usage {
    pub fn seconds(&self) -> f64 {
        self.by_bin.iter().map(|in_bin| f64::from(in_bin.seconds)).sum()
    }

    pub fn share(&self) -> f64 {
        self.by_bin.iter().map(|in_bin| f64::from(in_bin.share)).sum()
    }
}

/// A class's usage, with the bin that is being filled kept apart.
#[derive(Default)]
struct Tally {
    usage: Usage,
    bin: usize,
    edges_ns: (i64, i64),
    ns: i64,
    share_ns: f64,
}

impl Tally {
    fn close_bin(&mut self) {
        if self.ns > 0 {
            let (seconds, share) = ((self.ns as f64 / 1e9) as f32, (self.share_ns / 1e9) as f32);
            self.usage.by_bin.push(BinTime { bin: self.bin as u32, seconds, share });
        }
        (self.ns, self.share_ns) = (0, 0.0);
    }

    #[inline(always)]
    fn add(&mut self, piece: &ClippedWork, bins: &Bins) {
        self.usage.count += 1;
        self.usage.total_ns = self.usage.total_ns.saturating_add(piece.whole_ns);
        let length = piece.end_ns - piece.start_ns;
        if self.edges_ns.0 <= piece.start_ns && piece.end_ns <= self.edges_ns.1 {
            self.ns = self.ns.saturating_add(length);
            self.share_ns += piece.share_ns;
        } else {
            self.add_to_other_bins(piece.start_ns, piece.end_ns, piece.share_ns, bins);
        }
    }

    #[cold]
    fn add_to_other_bins(&mut self, start_ns: i64, end_ns: i64, share_ns: f64, bins: &Bins) {
        for bin in bins.of(start_ns)..=bins.of(end_ns) {
            self.close_bin();
            (self.bin, self.edges_ns) = (bin, (bins.edge_ns(bin), bins.edge_ns(bin + 1)));
            self.ns = end_ns.min(self.edges_ns.1) - start_ns.max(self.edges_ns.0);
            self.share_ns = share_ns * self.ns as f64 / (end_ns - start_ns).max(1) as f64;
        }
    }
}

#[derive(Default)]
struct Tallies {
    all: Vec<(WorkClass, Tally)>,
    positions: HashMap<WorkClass, u32>,
}

impl Tallies {
    fn position(&mut self, class: WorkClass) -> u32 {
        *self.positions.entry(class).or_insert_with(|| {
            self.all.push((class, Tally::default()));
            self.all.len() as u32 - 1
        })
    }

    fn add(&mut self, piece: &ClippedWork, bins: &Bins) {
        let at = self.position(piece.class);
        self.all[at as usize].1.add(piece, bins);
    }

    fn finish(mut self, users: Vec<RankDevice>, bins: Bins) -> BoardUsage {
        self.all.sort_unstable_by_key(|(class, _)| *class);
        self.all.iter_mut().for_each(|(_, tally)| tally.close_bin());
        let classes = self.all.into_iter().map(|(class, tally)| (class, tally.usage)).collect();
        BoardUsage { users, bins, classes }
    }
}

/// The usage of each class that ran on one GPU, in the order of the classes.
#[derive(Clone)]
pub struct BoardUsage {
    pub(super) users: Vec<RankDevice>,
    pub(super) bins: Bins,
    pub(super) classes: Vec<(WorkClass, Usage)>,
}

impl BoardUsage {
    /// The usage of a board, from that of each rank on it. Work of several ranks may overlap,
    /// so theirs is scanned again, together.
    pub(super) fn merged(trace: &Trace, mut parts: Vec<BoardUsage>) -> Result<Option<BoardUsage>> {
        if parts.len() < 2 {
            return Ok(parts.pop());
        }
        let users: Vec<_> = parts.into_iter().flat_map(|part| part.users).collect();
        let ranks: Vec<_> = users.iter().map(|user| user.0).collect();
        let Some(bins) = Bins::new(trace, &ranks) else { return Ok(None) };
        let mut tallies = Tallies::default();
        overlap::scan(trace, &users, Window::ALL, usize::MAX, |piece| tallies.add(piece, &bins))?;
        Ok(Some(tallies.finish(users, bins)))
    }

    /// Joins neighbouring bins until they last at least `seconds`.
    pub(super) fn widen_bins(&mut self, seconds: f64) {
        let Bins { width_ns, count, .. } = &mut self.bins;
        let factor = ((seconds * 1e9 / *width_ns as f64).ceil() as usize).clamp(1, *count);
        (*width_ns, *count) = (*width_ns * factor as i64, *count / factor);
        for time in self.classes.iter_mut().flat_map(|(_, usage)| &mut usage.by_bin) {
            time.bin = (time.bin / factor as u32).min(*count as u32 - 1);
        }
    }
}

/// Accumulates the usage of each device of a rank, from its work in start order.
pub struct UsageScan {
    rank: i64,
    window: Window,
    bins: Bins,
    devices: Vec<(Option<i64>, Concurrency, Tallies)>,
    /// For each `Launch::class`, its position in its device's tallies when it runs alone.
    alone: Vec<Option<u32>>,
}

impl UsageScan {
    /// Gives `None` if the rank did no work.
    pub fn new(trace: &Trace, rank: i64) -> Option<UsageScan> {
        let bins = Bins::new(trace, &[rank])?;
        Some(UsageScan {
            rank,
            window: trace.window(),
            bins,
            devices: Vec::new(),
            alone: Vec::new(),
        })
    }

    pub fn add(&mut self, launches: &[Launch]) {
        let UsageScan { rank, window, ref bins, .. } = *self;
        for same in launches.chunk_by(|a, b| a.gpu == b.gpu) {
            let device = same[0].work.device;
            let at = self.devices.iter().position(|known| known.0 == device).unwrap_or_else(|| {
                self.devices.push((device, Concurrency::default(), Tallies::default()));
                self.devices.len() - 1
            });
            let (_, concurrency, tallies) = &mut self.devices[at];
            for (index, launch) in same.iter().enumerate() {
                let (piece, class) = (|| ClippedWork::new(rank, launch.work, window), launch.class);
                if !(launch.alone && concurrency.is_empty()) {
                    let next_ns = same.get(index + 1).unwrap_or(launch).work.start_ns;
                    concurrency.add(piece(), next_ns, |piece| tallies.add(piece, bins));
                    continue;
                }
                let alone = grown(&mut self.alone, class as usize);
                let at = *alone.get_or_insert_with(|| tallies.position(piece().class));
                tallies.all[at as usize].1.add(&piece(), bins);
            }
        }
    }

    pub fn finish(self) -> Vec<BoardUsage> {
        let finish = |(device, mut concurrency, mut tallies): (_, Concurrency, Tallies)| {
            concurrency.finish_until(i64::MAX, |piece| tallies.add(piece, &self.bins));
            tallies.finish(vec![(self.rank, device)], self.bins)
        };
        self.devices.into_iter().map(finish).collect()
    }
}
