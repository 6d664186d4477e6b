//! Why each GPU was idle, and how long launches took to start. One pass serves all three results.

mod causes;
mod launches;
mod stretches;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use self::causes::Causes;
use self::stretches::Stretches;
use super::work::Union;
use crate::{ByName, Frame, Result, Trace};

#[derive(Default)]
struct Gpu {
    busy: Union,
    causes: Causes,
    stretches: Stretches,
    /// That of the last work.
    correlation: Option<i64>,
}

#[derive(Clone, Copy)]
struct Delays {
    count: i64,
    total_ns: i128,
    calls_ns: i128,
    min_ns: i64,
    max_ns: i64,
}

impl Delays {
    const NONE: Delays = Delays { count: 0, total_ns: 0, calls_ns: 0, min_ns: i64::MAX, max_ns: 0 };

    #[inline]
    fn add(&mut self, more: Delays) {
        self.count += more.count;
        self.total_ns += more.total_ns;
        self.calls_ns += more.calls_ns;
        self.min_ns = self.min_ns.min(more.min_ns);
        self.max_ns = self.max_ns.max(more.max_ns);
    }
}

struct Rank {
    rank: i64,
    gpus: BTreeMap<Option<i64>, Gpu>,
    delays: ByName<Delays>,
}

fn of_rank(trace: &Trace, rank: i64) -> Result<Rank> {
    let mut found = Rank { rank, gpus: BTreeMap::new(), delays: ByName::default() };
    launches::for_each(trace, rank, |work, launch| {
        let gpu = found.gpus.entry(work.device).or_default();
        let before = gpu.busy;
        gpu.busy.add(work.start_ns, work.end_ns);
        let follows_gap = before.end_ns != i64::MIN && before.end_ns < work.start_ns;
        let gap_ns = if follows_gap { gpu.causes.add(before.end_ns, work, launch) } else { 0 };
        // The kernels of a graph have one call, so the host has no part in the gaps between them.
        let last = std::mem::replace(&mut gpu.correlation, work.correlation);
        let gap_ns =
            if last.is_some_and(|id| id > 0) && last == work.correlation { 0 } else { gap_ns };
        gpu.stretches.add(work, gpu.busy.total_ns - before.total_ns, gap_ns);
        if let Some(call) = launch.filter(|call| work.is_kernel && !call.guessed) {
            let ns = (work.start_ns - call.end_ns).max(0);
            let calls_ns = (call.end_ns - call.start_ns).into();
            let one = Delays { count: 1, total_ns: ns.into(), calls_ns, min_ns: ns, max_ns: ns };
            found.delays.get_or(work.name, || Delays::NONE).add(one);
        }
    })?;
    Ok(found)
}

fn ranks(trace: &Trace) -> Result<Arc<Vec<Rank>>> {
    trace.memo("idle", || trace.ranks().into_par_iter().map(|rank| of_rank(trace, rank)).collect())
}

fn gpus(ranks: &[Rank]) -> impl Iterator<Item = (i64, Option<i64>, &Gpu)> {
    ranks.iter().flat_map(|found| found.gpus.iter().map(|(&device, gpu)| (found.rank, device, gpu)))
}

/// A row for each rank, device, cause and waiting call. Their times add up to the idle time.
pub fn idle_causes(trace: &Trace) -> Result<Frame> {
    let mut rows = Vec::new();
    for (rank, device, gpu) in gpus(&ranks(trace)?) {
        rows.extend(
            gpu.causes.tallies().map(|(cause, call, sum)| (rank, device, cause, call, sum)),
        );
    }
    rows.sort_by_key(|&(rank, device, .., sum)| (rank, device, Reverse(sum.idle_ns)));
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("device", |row| row.1)
        .text("cause", |row| row.2.name().to_owned())
        .cells("call", |row| row.3)
        .cells("idle_ns", |row| row.4.idle_ns)
        .cells("gap_count", |row| row.4.gap_count)
        .cells("wait_count", |row| row.3.map(|_| row.4.wait_count))
        .cells("max_ns", |row| row.4.max_ns)
        .cells("max_start_ns", |row| row.4.max_start_ns)
        .done())
}

/// A row for each GPU with launch-bound stretches: their sums, and the span of the worst.
pub fn launch_bound(trace: &Trace) -> Result<Frame> {
    let ranks = ranks(trace)?;
    let each = gpus(&ranks).map(|(rank, device, gpu)| (rank, device, &gpu.stretches));
    let rows: Vec<_> = each.filter(|row| row.2.all.count > 0).collect();
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("device", |row| row.1)
        .cells("count", |row| row.2.all.count)
        .cells("busy_ns", |row| row.2.all.busy_ns)
        .cells("idle_ns", |row| row.2.all.gaps_ns)
        .cells("start_ns", |row| row.2.worst.start_ns)
        .cells("end_ns", |row| row.2.worst.end_ns)
        .done())
}

/// A row for each kernel name: the time from the return of its launch call to its start.
pub fn launch_delays(trace: &Trace) -> Result<Frame> {
    let mut all = ByName::default();
    ranks(trace)?.iter().for_each(|found| all.merge(found.delays.clone(), Delays::add));
    let mut rows = all.into_entries();
    rows.sort_by_key(|(name, delays)| (Reverse(delays.count), trace.strings().get(*name)));
    Ok(Frame::of(&rows)
        .cells("name", |row| row.0)
        .cells("count", |row| row.1.count)
        .cells("mean_ns", |row| row.1.total_ns as f64 / row.1.count as f64)
        .cells("min_ns", |row| row.1.min_ns)
        .cells("max_ns", |row| row.1.max_ns)
        .cells("mean_call_ns", |row| row.1.calls_ns as f64 / row.1.count as f64)
        .done())
}
