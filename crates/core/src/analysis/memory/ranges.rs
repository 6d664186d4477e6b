//! Memory at the entry, the exit and the peak of each range.
//!
//! A range holds the events from its start up to, but not at, its end. It counts those of every
//! thread, as the pool's own counters would.

use gpuscope_format::StrId;
use gpuscope_format::schema::ranges;

use super::open_ranges::OpenRanges;
use super::profile::{RangeTotals, earliest_ns};
use super::state::{DeviceUsage, History, Ledger, Levels, Moment, Walk};
use super::summary::{PoolSummary, pool_summaries};
use super::{PoolKey, with_pool_columns};
use crate::{ByName, Error, Frame, Ordered, Result, Trace};

/// A range, and what a pool did during it.
#[derive(Clone, Copy)]
struct RangeLevels {
    name: StrId,
    start_ns: i64,
    end_ns: i64,
    thread: Option<i64>,
    /// Allocated bytes. A pool that starts mid-run has none before its first event.
    entry: Option<i64>,
    exit: Option<i64>,
    peak: Levels,
}

/// Merges ranges, which may overlap in any way, with the events of one pool.
struct Sweep {
    walk: Walk,
    usage: Option<DeviceUsage>,
    index: usize,
    /// What it held before its first event.
    at_first: Option<i64>,
    /// With the peaks of allocated and reserved bytes.
    open: OpenRanges<RangeLevels, 2>,
}

impl Sweep {
    fn new(trace: &Trace, summary: &PoolSummary, start_ns: i64) -> Result<Sweep> {
        let starts_empty = !summary.has_totals && !summary.key.starts_mid_run(trace)?;
        Ok(Sweep {
            walk: Walk::near(trace, summary.key.rank, &[], Moment::before(start_ns)),
            usage: None,
            index: summary.index,
            at_first: starts_empty.then_some(0),
            open: OpenRanges::default(),
        })
    }

    /// Goes to just before `time_ns`, and returns the levels there.
    #[inline(always)]
    fn advance(&mut self, time_ns: i64) -> Result<Option<Levels>> {
        let now = Moment::before(time_ns);
        match &mut self.usage {
            Some(usage) => usage.run(&mut self.walk, now)?,
            None => self.walk.run(now, &mut ())?,
        }
        let Some(pool) = self.walk.pools_mut().get_mut(self.index) else {
            self.open.raise([0; 2]);
            return Ok(self.at_first.map(|_| Levels::default()));
        };
        let peak = pool.take_peak(now);
        self.open.raise([peak.allocated, peak.reserved]);
        Ok(Some(pool.peak()))
    }

    /// Ranges must come in order of their start.
    #[inline]
    fn enter(
        &mut self,
        ranges::Row { name, start_ns, end_ns, thread, .. }: ranges::Row,
        ended: &mut impl FnMut(&Sweep, RangeLevels),
    ) -> Result<()> {
        self.leave_until(start_ns, ended)?;
        let levels = self.advance(start_ns)?;
        let (entry, peak) = (levels.map(|levels| levels.allocated), levels.unwrap_or_default());
        self.open
            .enter(end_ns, RangeLevels { name, start_ns, end_ns, thread, entry, exit: None, peak });
        Ok(())
    }

    /// Of ranges that end together, the later started ends first.
    #[inline]
    fn leave_until(
        &mut self,
        time_ns: i64,
        ended: &mut impl FnMut(&Sweep, RangeLevels),
    ) -> Result<()> {
        while let Some(end_ns) = self.open.next_end().filter(|&end_ns| end_ns <= time_ns) {
            let exit = self.advance(end_ns)?.map(|levels| levels.allocated);
            if let Some((range, [allocated, reserved])) = self.open.leave() {
                let peak = Levels { allocated, reserved, ..range.peak };
                ended(self, RangeLevels { exit, peak, ..range });
            }
        }
        Ok(())
    }
}

/// A stream of frames with a row for each device and range, in the order that the ranges end.
pub fn by_range(
    trace: &Trace,
    layer: Option<&str>,
) -> Result<impl Iterator<Item = Result<Frame>> + use<>> {
    let mut summaries = pool_summaries(trace, layer)?.into_iter();
    if trace.scan(ranges::TABLE, &[]).most_rows() == 0 {
        return Err(trace.missing("ranges", "Mark them with `gpuscope.range()` or NVTX."));
    }
    let (trace, mut current) = (trace.clone(), None::<(PoolKey, Sweep, Ordered)>);
    let mut next_frame = move || {
        let (key, sweep, batches) = match &mut current {
            Some(current) => current,
            None => {
                let Some(summary) = summaries.next() else { return Ok(None) };
                let rank = summary.key.rank;
                let mut sweep = Sweep::new(&trace, &summary, earliest_ns(&trace, rank)?)?;
                let columns = [ranges::col::end_ns, ranges::col::name, ranges::col::thread];
                let batches = trace.scan(ranges::TABLE, &columns).ordered(rank);
                sweep.usage = Some(DeviceUsage::new(&trace, &sweep.walk)?);
                current.insert((summary.key, sweep, batches))
            }
        };
        let (key, mut rows) = (*key, Vec::new());
        let ended = &mut |sweep: &Sweep, range| {
            let found = sweep.usage.as_ref().zip(sweep.walk.pools().get(sweep.index));
            let ledger = found.map(|(usage, pool)| usage.ledger(sweep.walk.pools(), pool));
            let empty = Ledger { requested: sweep.at_first, ..Ledger::default() };
            rows.push((range, ledger.unwrap_or(empty)));
        };
        match batches.next().transpose()? {
            Some(batch) => batch.records().try_for_each(|range| sweep.enter(range, ended))?,
            None => {
                sweep.leave_until(i64::MAX, ended)?;
                current = None;
            }
        }
        Ok(Some(frame(&rows, key)))
    };
    Ok(std::iter::from_fn(move || next_frame().transpose()))
}

fn frame(rows: &[(RangeLevels, Ledger)], key: PoolKey) -> Frame {
    let frame = Frame::of(rows)
        .cells("name", |(range, _)| range.name)
        .cells("start_ns", |(range, _)| range.start_ns)
        .cells("end_ns", |(range, _)| range.end_ns)
        .cells("allocated_bytes", |(range, _)| range.exit)
        .cells("requested_bytes", |(_, ledger)| ledger.requested)
        .cells("free_bytes", |(range, ledger)| range.exit.map(|_| ledger.cached))
        .cells("reserved_bytes", |(range, ledger)| range.exit.map(|_| ledger.held + ledger.cached))
        .cells("change_bytes", |(range, _)| Some(range.exit? - range.entry?))
        .cells("peak_allocated_bytes", |(range, _)| range.exit.map(|_| range.peak.allocated))
        .cells("peak_reserved_bytes", |(range, _)| range.exit.map(|_| range.peak.reserved))
        .cells("device_used_bytes", |(_, ledger)| ledger.device_used)
        .cells("device_total_bytes", |(_, ledger)| ledger.device_total)
        .cells("thread", |(range, _)| range.thread);
    with_pool_columns(frame, |_| key)
}

/// A row for each range name, to join to the summary of ranges. Entry, exit and peak are the
/// allocated bytes of the one range, on any device, that peaked highest. The change is their sum.
pub fn by_range_name(trace: &Trace) -> Result<Frame> {
    let mut names = ByName::default();
    for summary in pool_summaries(trace, None)? {
        for &(name, totals) in &History::of(trace, summary.key.rank)?.profiles[summary.index].ranges
        {
            names.get_or(name, || RangeTotals { change: 0, ..totals }).add(totals);
        }
    }
    Ok(Frame::of(names.entries())
        .cells("name", |(name, _)| *name)
        .cells("entry_bytes", |(_, totals)| totals.entry)
        .cells("exit_bytes", |(_, totals)| totals.exit)
        .cells("peak_bytes", |(_, totals)| totals.peak)
        .cells("change_bytes", |(_, totals)| totals.change)
        .done())
}

/// The peak of allocated bytes on a device between each of the rising `edges_ns` and the next.
/// It is empty if the device has no memory events. For the edges of the steps,
/// the answer is already at hand.
pub fn peaks_between(
    trace: &Trace,
    rank: i64,
    device: Option<i64>,
    edges_ns: &[i64],
) -> Result<Vec<Option<i64>>> {
    let mut summaries = match pool_summaries(trace, None) {
        Err(Error::MissingData(_)) => Vec::new(),
        found => found?,
    };
    let same = |other: Option<i64>| device.zip(other).is_none_or(|(one, other)| one == other);
    summaries.retain(|summary| summary.key.rank == rank && same(summary.key.device));
    let [summary] = &summaries[..] else { return Ok(Vec::new()) };
    let history = History::of(trace, rank)?;
    let first = history.step_edges.partition_point(|edge_ns| Some(edge_ns) < edges_ns.first());
    let shared = history.step_edges[first..].iter().zip(edges_ns).take_while(|(a, b)| a == b);
    let known = shared.count().saturating_sub(1);
    let step_peaks = &history.profiles[summary.index].step_peaks;
    let mut peaks: Vec<_> = step_peaks.iter().skip(first).take(known).copied().collect();
    let edges_ns = &edges_ns[known..];
    let [start_ns, _, ..] = *edges_ns else { return Ok(peaks) };
    let mut sweep = Sweep::new(trace, summary, start_ns)?;
    let ended =
        &mut |_: &Sweep, range: RangeLevels| peaks.push(range.exit.map(|_| range.peak.allocated));
    for span in edges_ns.windows(2) {
        sweep.enter(
            ranges::Row { start_ns: span[0], end_ns: span[1], ..Default::default() },
            ended,
        )?;
    }
    sweep.leave_until(i64::MAX, ended)?;
    Ok(peaks)
}
