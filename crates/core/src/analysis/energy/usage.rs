//! The one pass over all the work: how long each class ran in each of a few hundred bins of time.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpuscope_format::schema::{copies, kernels};
use rayon::prelude::*;

use super::boards::BoardGroup;
use super::overlap::{ClippedWork, WorkClass, sweep};
use crate::{ByName, Result, Scan, Trace, Window};

const MOST_BINS: i64 = 256;
/// Tasks read the chunks at their edges twice, so each gets many.
const ROWS_PER_TASK: u64 = 1 << 21;
const MOST_TASKS: u64 = 32;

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

/// At least as many kernels and copies as these ranks have.
pub(super) fn most_rows(trace: &Trace, ranks: &[i64]) -> u64 {
    scans(trace, ranks).map(|scan| scan.most_rows()).sum()
}

impl Bins {
    /// Gives `None` if the ranks did no work.
    pub fn new(trace: &Trace, ranks: &[i64], shortest_s: f64) -> Option<Bins> {
        let runs = scans(trace, ranks).filter_map(|scan| scan.span());
        let (start_ns, end_ns) = runs.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        let length = end_ns.saturating_sub(start_ns);
        let count = ((length as f64 / 1e9 / shortest_s) as i64).clamp(1, MOST_BINS);
        Some(Bins { start_ns, end_ns, width_ns: (length / count).max(1), count: count as usize })
    }

    /// Where a bin starts. The last one takes what the division left over.
    pub fn edge_ns(&self, bin: usize) -> i64 {
        if bin == self.count { self.end_ns } else { self.start_ns + bin as i64 * self.width_ns }
    }

    pub fn of(&self, time_ns: i64) -> usize {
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

    #[inline]
    fn add(&mut self, piece: &ClippedWork, bins: &Bins) {
        let length = piece.end_ns - piece.start_ns;
        if self.edges_ns.0 <= piece.start_ns && piece.end_ns <= self.edges_ns.1 {
            self.ns = self.ns.saturating_add(length);
            self.share_ns += piece.share_ns;
            return;
        }
        for bin in bins.of(piece.start_ns)..=bins.of(piece.end_ns) {
            self.close_bin();
            (self.bin, self.edges_ns) = (bin, (bins.edge_ns(bin), bins.edge_ns(bin + 1)));
            self.ns = piece.end_ns.min(self.edges_ns.1) - piece.start_ns.max(self.edges_ns.0);
            self.share_ns = piece.share_ns * self.ns as f64 / length.max(1) as f64;
        }
    }
}

/// The tally of each class, with its board.
#[derive(Default)]
struct Tallies {
    all: Vec<(WorkClass, usize, Tally)>,
    positions: HashMap<WorkClass, usize>,
    /// The position that each name last had, which spares most hash lookups.
    latest: ByName<usize>,
}

impl Tallies {
    #[inline(always)]
    fn of(&mut self, class: WorkClass, board: usize) -> &mut Tally {
        let at = self.latest.get_or(class.name, || usize::MAX);
        if self.all.get(*at).is_none_or(|known| known.0 != class) {
            *at = *self.positions.entry(class).or_insert_with(|| {
                self.all.push((class, board, Tally::default()));
                self.all.len() - 1
            });
        }
        &mut self.all[*at].2
    }
}

/// The usage on each board, and last that on devices with no power readings.
pub(super) fn tally(
    trace: &Trace,
    group: &BoardGroup,
    bins: &Bins,
) -> Result<Vec<Vec<(WorkClass, Usage)>>> {
    let tasks = (most_rows(trace, &group.ranks) / ROWS_PER_TASK).clamp(1, MOST_TASKS) as usize;
    let tasks = tasks.min(bins.count);
    let edge = |task| (0 < task && task < tasks).then(|| bins.edge_ns(task * bins.count / tasks));
    let run = |task| {
        let window = Window::new(edge(task), edge(task + 1));
        let mut tallies = Tallies::default();
        sweep(trace, group, window, |board, piece| {
            let tally = tallies.of(piece.class, board);
            tally.add(piece, bins);
            if piece.whole.0 >= window.start_ns {
                let usage = &mut tally.usage;
                usage.count += 1;
                usage.total_ns = usage.total_ns.saturating_add(piece.whole.1 - piece.whole.0);
            }
        })?;
        Ok(tallies.all)
    };
    let found: Vec<_> = (0..tasks).into_par_iter().map(run).collect::<Result<_>>()?;
    let mut boards = vec![BTreeMap::<WorkClass, Usage>::new(); group.boards.len() + 1];
    for (class, board, mut tally) in found.into_iter().flatten() {
        tally.close_bin();
        let usage = boards[board].entry(class).or_default();
        usage.count += tally.usage.count;
        usage.total_ns = usage.total_ns.saturating_add(tally.usage.total_ns);
        usage.by_bin.append(&mut tally.usage.by_bin);
    }
    Ok(boards.into_iter().map(|classes| classes.into_iter().collect()).collect())
}
