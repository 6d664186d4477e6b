//! What the pass over a rank's events gathers for reports, beside its checkpoints: memory by
//! range name and by step, and what the search for leaks needs.

use std::sync::Arc;

use gpuscope_format::schema::memory_events::col;
use gpuscope_format::schema::ranges;
use gpuscope_format::{NULL, StrId, word};
use serde::{Deserialize, Serialize};

use super::PoolKey;
use super::floors::{FloorTracker, Floors};
use super::open_ranges::OpenRanges;
use super::sites::Sites;
use super::state::{Block, Event, Observer, PoolState};
use crate::{ByName, Result, Rows, Trace};

/// Allocated bytes in the ranges of one name: those of the one that peaked highest, and the sum
/// of their changes. A pool that starts mid-run has no level before its first event.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RangeTotals {
    pub entry: Option<i64>,
    pub exit: i64,
    pub peak: i64,
    pub change: i64,
}

impl RangeTotals {
    #[inline]
    pub fn add(&mut self, other: RangeTotals) {
        let highest = if other.peak > self.peak { other } else { *self };
        *self = RangeTotals { change: self.change + other.change, ..highest };
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct PoolProfile {
    pub ranges: Vec<(StrId, RangeTotals)>,
    /// The peak of allocated bytes in each step.
    pub step_peaks: Vec<Option<i64>>,
    /// The time and the level of each allocation that took the pool higher than ever.
    pub new_highs: Vec<(i64, i64)>,
    /// Only if the job has enough steps to show growth.
    pub floors: Option<Floors>,
    pub last_alloc_ns: i64,
}

/// Gathers a [`PoolProfile`] for each pool of a walk.
pub struct Profiler<'a> {
    trace: &'a Trace,
    rank: i64,
    edges: &'a [i64],
    sites: Option<Arc<Sites>>,
    pools: Vec<PoolProfiler>,
    error: Option<crate::Error>,
}

struct PoolProfiler {
    key: PoolKey,
    profile: PoolProfile,
    /// Allocated bytes: now, at most since the last edge of a range or step, and at most in the step.
    level: Option<i64>,
    peak: i64,
    step_peak: i64,
    highest: i64,
    /// Nothing starts or ends before this.
    due_ns: i64,
    /// How many edges of steps have passed.
    edges_passed: usize,
    ranges: Option<Rows<ranges::Row>>,
    open: OpenRanges<(StrId, Option<i64>), 1>,
    totals: ByName<RangeTotals>,
    floors: Option<FloorTracker>,
}

fn ranges_of(trace: &Trace, rank: i64) -> Rows<ranges::Row> {
    trace
        .scan(ranges::TABLE, &[ranges::col::end_ns, ranges::col::name])
        .unsampled()
        .ordered(rank)
        .rows()
}

/// Where a walk must start to see the window, and all of the ranges that reach into it.
pub fn earliest_ns(trace: &Trace, rank: i64) -> Result<i64> {
    Ok(match trace.window().start_ns {
        i64::MIN => i64::MIN,
        start_ns => ranges_of(trace, rank).next_start()?.unwrap_or(start_ns).min(start_ns),
    })
}

impl PoolProfiler {
    /// Passes the starts and ends of ranges and steps up to `time_ns`.
    #[inline(never)]
    fn advance(&mut self, time_ns: i64, edges: &[i64]) -> Result<()> {
        let level = self.level.unwrap_or(0);
        self.step_peak = self.step_peak.max(self.peak);
        while edges.get(self.edges_passed).is_some_and(|&edge_ns| edge_ns <= time_ns) {
            if self.edges_passed > 0 {
                self.profile.step_peaks.push(self.level.map(|_| self.step_peak));
            }
            (self.edges_passed, self.step_peak) = (self.edges_passed + 1, level);
        }
        self.due_ns = edges.get(self.edges_passed).copied().unwrap_or(i64::MAX);
        let peak = std::mem::replace(&mut self.peak, level);
        let Some(ranges) = &mut self.ranges else { return Ok(()) };
        self.open.raise([peak]);
        let mut add = |name, entry: Option<i64>, peak| {
            let Some(exit) = self.level else { return };
            let one = RangeTotals { entry, exit, peak, change: exit - entry.unwrap_or(exit) };
            self.totals.get_or(name, || RangeTotals { change: 0, ..one }).add(one);
        };
        loop {
            let (start_ns, end_ns) = (ranges.next_start()?, self.open.next_end());
            if end_ns.is_some_and(|end_ns| end_ns <= time_ns.min(start_ns.unwrap_or(i64::MAX))) {
                if let Some(((name, entry), [peak])) = self.open.leave() {
                    add(name, entry, peak);
                }
            } else if let Some(range) = ranges.next_until(time_ns)? {
                if range.end_ns <= time_ns.min(end_ns.unwrap_or(i64::MAX)) {
                    // It holds no event.
                    add(range.name, self.level, level);
                } else {
                    self.open.enter(range.end_ns, (range.name, self.level));
                    self.open.raise([level]);
                }
            } else {
                let next_ns = start_ns.unwrap_or(i64::MAX).min(end_ns.unwrap_or(i64::MAX));
                self.due_ns = self.due_ns.min(next_ns);
                return Ok(());
            }
        }
    }
}

impl<'a> Profiler<'a> {
    /// `edges` are those of the steps, and `pools` those that the walk already has.
    pub fn new(trace: &'a Trace, rank: i64, edges: &'a [i64], pools: &[PoolState]) -> Result<Self> {
        let sites =
            FloorTracker::has_enough(edges).then(|| Sites::of(&trace.whole())).transpose()?;
        let mut profiler = Profiler { trace, rank, edges, sites, pools: Vec::new(), error: None };
        pools.iter().for_each(|pool| profiler.add(pool, Some(pool.levels().allocated)));
        Ok(profiler)
    }

    #[cold]
    fn add(&mut self, pool: &PoolState, level: Option<i64>) {
        let key = PoolKey::of(self.rank, pool);
        let floors = self.sites.clone().map(|it| FloorTracker::by_steps(it, key, pool, self.edges));
        self.pools.push(PoolProfiler {
            key,
            profile: PoolProfile::default(),
            level,
            peak: level.unwrap_or(0),
            step_peak: 0,
            highest: i64::MIN,
            due_ns: i64::MIN,
            edges_passed: 0,
            ranges: (pool.layer != word::HOST).then(|| ranges_of(self.trace, self.rank)),
            open: OpenRanges::default(),
            totals: ByName::default(),
            floors,
        });
        // Ranges describe the driver only on a device that has no other layer.
        let is_own = |key: PoolKey| ![word::DRIVER, word::HOST].contains(&key.layer);
        let pooled: Vec<_> =
            self.pools.iter().filter(|it| is_own(it.key)).map(|it| it.key.device).collect();
        for other in self.pools.iter_mut().filter(|it| it.key.layer == word::DRIVER) {
            other.ranges.take_if(|_| pooled.contains(&other.key.device));
        }
    }

    #[cold]
    fn add_at_first_event(&mut self, pool: &PoolState, event: Event) {
        let mid_run = PoolKey::of(self.rank, pool).starts_mid_run(self.trace);
        let mid_run = mid_run.map_err(|error| self.error = Some(error)).unwrap_or(true);
        let starts_empty = !mid_run && event.cell(col::total_allocated_bytes) == NULL;
        self.add(pool, starts_empty.then_some(0));
    }

    /// Forgets the highs before the window.
    pub fn enter_window(&mut self) {
        for pool in &mut self.pools {
            pool.highest = i64::MIN;
            pool.profile.new_highs.clear();
        }
    }

    pub fn finish(self) -> Result<Vec<PoolProfile>> {
        self.error.map_or(Ok(()), Err)?;
        let finish = |mut pool: PoolProfiler| {
            pool.advance(i64::MAX, self.edges)?;
            let (ranges, floors) =
                (pool.totals.into_entries(), pool.floors.map(FloorTracker::finish));
            Ok(PoolProfile { ranges, floors, ..pool.profile })
        };
        self.pools.into_iter().map(finish).collect()
    }
}

impl Observer for Profiler<'_> {
    #[inline(always)]
    fn coming(&mut self, pool: &PoolState, event: Event) {
        if pool.index == self.pools.len() {
            self.add_at_first_event(pool, event);
        }
        let own = &mut self.pools[pool.index];
        if event.time_ns() >= own.due_ns
            && let Err(error) = own.advance(event.time_ns(), self.edges)
        {
            (own.ranges, self.error) = (None, Some(error));
        }
    }

    #[inline(always)]
    fn allocated(&mut self, pool: &PoolState, block: &Block) {
        let own = &mut self.pools[pool.index];
        own.profile.last_alloc_ns = block.start_ns;
        if let Some(floors) = &mut own.floors {
            floors.allocated(block);
        }
    }

    #[inline(always)]
    fn freed(&mut self, pool: &PoolState, block: &Block, time_ns: i64) {
        if let Some(floors) = &mut self.pools[pool.index].floors {
            floors.freed(block, time_ns);
        }
    }

    #[inline(always)]
    fn settled(&mut self, pool: &PoolState, time_ns: i64) {
        let (own, level) = (&mut self.pools[pool.index], pool.held() - pool.pending);
        (own.level, own.peak) = (Some(level), own.peak.max(level));
        if level > own.highest {
            own.highest = level;
            own.profile.new_highs.push((time_ns, level));
        }
    }
}
