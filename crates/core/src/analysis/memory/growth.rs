//! Call sites whose live bytes climb from step to step, and are not given back.
//!
//! The run is cut into parts of whole steps. Where the steps are not known, as in most snapshots,
//! the parts have equally many allocations, and [`Passes`] tells a loop from a model's layers.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use gpuscope_format::schema::memory_events::col;
use gpuscope_format::schema::{kernels, operations};

use super::floors::{FloorTracker, Floors, PARTS};
use super::passes::Passes;
use super::sites::Sites;
use super::state::{Block, History, Moment, Observer, PoolState, Walk};
use super::summary::{PoolSummary, pool_summaries};
use super::{PoolKey, cut_short, ends_early, with_pool_columns};
use crate::threads::par_concat;
use crate::{Frame, Result, Scan, Trace, Window};

/// A site that grows with fewer blocks is making them larger.
const FEWEST_BLOCKS: usize = 4;

/// Warming up rises once or twice and stops. A leak keeps rising, and does not fall back.
/// A part that takes no time only restates what a recording found in place.
fn climbs(floors: &[i64], starts: &[i64]) -> bool {
    let timed = (1..starts.len()).filter(|&at| starts[at - 1] < starts[at]);
    let changes: Vec<_> = timed.map(|at| floors[at] - floors[at - 1]).collect();
    let rises = changes.iter().filter(|&&change| change > 0).count();
    let falls: i64 = changes.iter().filter(|&&change| change < 0).sum();
    let still_rising = changes.iter().rev().take(2).any(|&change| change > 0);
    let growth = floors[starts.len() - 1] - floors[0];
    rises >= (starts.len() / 2).max(3) && still_rising && -falls <= growth / 10
}

/// Finds the floors of parts with equally many allocations.
struct EqualParts<'a> {
    run: &'a PoolRun<'a>,
    sites: &'a Sites,
    tracker: FloorTracker,
    /// Allocations inside the window, and parts, so far.
    seen: i64,
    parts: i64,
    passes: Passes,
}

impl Observer for EqualParts<'_> {
    const NEEDS_PEAKS: bool = false;

    fn allocated(&mut self, pool: &PoolState, block: &Block) {
        if pool.index != self.run.pool {
            return;
        }
        if self.parts < PARTS as i64
            && self.seen * PARTS as i64 >= self.parts * self.run.allocations
        {
            self.parts += 1;
            self.tracker.start_part(block.start_ns);
        }
        self.seen += 1;
        self.tracker.allocated(block);
        let site = self.sites.get(self.run.key.rank, block.stack);
        self.passes.allocated(block, site.and_then(|site| site.phase));
    }

    fn freed(&mut self, pool: &PoolState, block: &Block, time_ns: i64) {
        if pool.index == self.run.pool {
            self.tracker.freed(block, time_ns);
        }
    }
}

pub(crate) struct GrowingSite {
    key: PoolKey,
    pub site: Option<u32>,
    /// Those of the parts that start at these times.
    floors: Vec<i64>,
    starts: Vec<i64>,
    /// Its blocks at the pool's last allocation, the oldest first.
    pub kept: Vec<Block>,
}

impl GrowingSite {
    fn last_bytes(&self) -> i64 {
        self.floors[self.floors.len() - 1]
    }

    pub fn growth_bytes(&self) -> i64 {
        self.last_bytes() - self.floors[0]
    }

    /// The first part takes in the program's start, so the rate is that of the others.
    fn bytes_per_s(&self) -> Option<f64> {
        let seconds = (self.starts.last()? - self.starts[1]) as f64 / 1e9;
        (seconds > 0.0).then(|| (self.last_bytes() - self.floors[1]) as f64 / seconds)
    }

    /// Whether one call stack left some of these blocks, the oldest first, all through the run.
    /// Those of the first part may be the program's setup, and those of the last still in use.
    pub fn accumulates(&self, blocks: &[Block]) -> bool {
        let mut parts_by_stack = HashMap::<_, Vec<_>>::default();
        for block in blocks {
            let part = self.starts.partition_point(|&start| start <= block.start_ns);
            let parts = parts_by_stack.entry(block.stack).or_default();
            if (2..self.starts.len()).contains(&part) && parts.last() != Some(&part) {
                parts.push(part);
            }
        }
        let is_steady = |parts: &Vec<usize>| {
            parts.len() >= self.starts.len() / 2 && parts.windows(2).all(|two| two[1] - two[0] <= 2)
        };
        are_many(blocks) && parts_by_stack.values().any(is_steady)
    }
}

/// Whether blocks, the oldest first, were allocated at enough different times.
pub(crate) fn are_many(blocks: &[Block]) -> bool {
    blocks.chunk_by(|a, b| a.start_ns == b.start_ns).count() >= FEWEST_BLOCKS
}

/// One pool, within the trace's window.
pub(crate) struct PoolRun<'a> {
    pub trace: &'a Trace,
    pub key: PoolKey,
    pub pool: usize,
    pub allocations: i64,
}

impl PoolRun<'_> {
    /// Each site's blocks, the oldest first.
    pub fn by_site<'b>(
        &self,
        sites: &Sites,
        blocks: impl IntoIterator<Item = &'b Block>,
    ) -> BTreeMap<Option<u32>, Vec<Block>> {
        let mut by_site = BTreeMap::<_, Vec<_>>::new();
        for block in blocks {
            by_site.entry(sites.number(self.key.rank, block.stack)).or_default().push(*block);
        }
        for blocks in by_site.values_mut() {
            blocks.sort_unstable_by_key(|block| (block.start_ns, block.address));
        }
        by_site
    }

    /// The GPU's work, if the trace has it.
    fn work(&self) -> Option<Scan> {
        let scan = |table| self.trace.scan(table, &[]).rank(self.key.rank);
        [operations::TABLE, kernels::TABLE].map(scan).into_iter().find(|scan| scan.most_rows() > 0)
    }

    /// Whether blocks were added while the GPU worked, and into the second half of that work.
    /// A program that takes its buffers in a loop, and only then computes, is not iterating.
    pub fn adds_at_work(&self, blocks: &[Block]) -> Result<bool> {
        let Some(work) = self.work() else { return Ok(true) };
        let middle_ns = work.span().map(|(start_ns, end_ns)| start_ns.midpoint(end_ns));
        let [first, last] = [blocks.first(), blocks.last()].map(|block| Some(block?.start_ns));
        let meanwhile = || work.window(Window::new(first, last)).batches().next().transpose();
        Ok(last >= middle_ns && meanwhile()?.is_some())
    }

    /// Also gives the walk, which has come to `until`.
    fn equal_parts(&self, until: Moment) -> Result<(Floors, Passes, Walk)> {
        let sites = Sites::of(self.trace)?;
        let mut walk = Walk::in_window(self.trace, self.key.rank, &[col::stack])?;
        let live = walk.pools().get(self.pool).map(PoolState::blocks).unwrap_or_default();
        let tracker = FloorTracker::new(sites.clone(), self.key.rank, &live);
        let passes = Passes::default();
        let mut parts = EqualParts { run: self, sites: &sites, tracker, seen: 0, parts: 0, passes };
        walk.run(until, &mut parts)?;
        Ok((parts.tracker.finish(), parts.passes, walk))
    }

    pub fn growing_sites(&self, sites: &Sites) -> Result<Vec<GrowingSite>> {
        let (trace, rank) = (self.trace, self.key.rank);
        let history = History::of(trace, rank)?;
        let profile = &history.profiles[self.pool];
        let last_alloc = Moment::after(profile.last_alloc_ns);
        let (Floors { starts, sites: mut climbing }, passes, walk) = match &profile.floors {
            Some(floors) => (floors.clone(), None, None),
            None if !history.step_edges.is_empty() || self.allocations < PARTS as i64 => {
                return Ok(Vec::new());
            }
            None => {
                let (floors, passes, walk) = self.equal_parts(last_alloc)?;
                (floors, Some(passes), Some(walk))
            }
        };
        climbing.retain(|site| !starts.is_empty() && climbs(&site.floors, &starts));
        if climbing.is_empty() {
            return Ok(Vec::new());
        }
        let mut walk = walk.map_or_else(|| Walk::to(trace, rank, &[col::stack], last_alloc), Ok)?;
        let mut by_site =
            self.by_site(sites, walk.pools()[self.pool].by_slot().into_iter().flatten());
        walk.run(Moment::END, &mut ())?;
        let end = &walk.pools()[self.pool];
        let left: HashSet<_> = end.by_slot().into_iter().flatten().map(|it| it.address).collect();
        let complete = !ends_early(trace) && !cut_short(trace, rank)?;
        let mostly_freed = |blocks: &mut dyn Iterator<Item = &Block>| {
            let signed = |it: &Block| if left.contains(&it.address) { -it.size } else { it.size };
            blocks.map(signed).sum::<i64>() > 0
        };
        let is_early = |block: &&Block| block.start_ns < starts[1];

        let has_kernels = trace.scan(kernels::TABLE, &[]).rank(rank).most_rows() > 0;
        let mut growing = Vec::new();
        for found in &climbing {
            let site = sites.number(rank, found.stack);
            let Some(kept) = by_site.get(&site) else { continue };
            // The last part also holds the tensors of the step that is under way.
            let added = &kept[kept.partition_point(|block| is_early(&block))..];
            let older = added.partition_point(|block| Some(&block.start_ns) < starts.last());
            let added = if older > 0 { &added[..older] } else { added };
            // A program that exits or fails lets go of all that it holds, leaks included.
            let others = by_site.iter().filter(|(other, _)| site.is_none() || **other != site);
            let setup = &mut others.flat_map(|(_, blocks)| blocks.iter().take_while(is_early));
            let given_back = mostly_freed(&mut added.iter())
                && !(end.failures > 0 || complete && mostly_freed(setup));
            let mut floors = found.floors[..starts.len()].to_vec();
            let held = kept.iter().map(|block| block.size).sum();
            floors[starts.len() - 1] = floors[starts.len() - 1].min(held);
            let (key, starts) = (self.key, starts.clone());
            let found = GrowingSite { key, site, floors, starts, kept: Vec::new() };
            let in_loop = match &passes {
                // Without stacks, only steps tell a loop from the layers of one pass.
                Some(_) if site.is_none() && has_kernels => false,
                Some(passes) if are_many(kept) => {
                    found.accumulates(kept)
                        && !passes.are_of_one(kept, complete)
                        && self.adds_at_work(kept)?
                }
                _ => true,
            };
            if in_loop && !given_back && climbs(&found.floors, &found.starts) {
                growing.push(found);
            }
        }
        growing.iter_mut().for_each(|it| it.kept = by_site.remove(&it.site).unwrap_or_default());
        Ok(growing)
    }
}

/// A row for each call site that grows, the fastest first.
pub fn growth(trace: &Trace, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let of_pool = |&PoolSummary { key, index, allocations, .. }: &PoolSummary| {
        let found = PoolRun { trace, key, pool: index, allocations }.growing_sites(&sites)?;
        Ok(found.into_iter().map(|it| GrowingSite { kept: Vec::new(), ..it }).collect())
    };
    let mut rows = par_concat(&pool_summaries(trace, layer)?, of_pool)?;
    rows.sort_by_key(|row| (-row.growth_bytes(), row.site));
    let frame = Frame::of(&rows)
        .text("call_site", |row| sites.name(row.site))
        .cells("growth_bytes", GrowingSite::growth_bytes)
        .cells("first_bytes", |row| row.floors[0])
        .cells("last_bytes", GrowingSite::last_bytes)
        .cells("bytes_per_s", GrowingSite::bytes_per_s);
    Ok(with_pool_columns(frame, |row| row.key))
}
