//! Call sites whose live bytes climb as the run goes on.
//!
//! The run is cut into parts with equally many allocations. A site's floor in a part is the least
//! it held there, which tensors that come and go with each step do not raise.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpuscope_format::schema::memory_events::col;
use gpuscope_format::schema::{kernels, operations};
use rayon::prelude::*;

use super::passes::Passes;
use super::sites::Sites;
use super::state::{Block, Moment, Observer, PoolState, Walk};
use super::summary::{PoolSummary, pool_summaries};
use super::{PoolKey, cut_short, ends_early, with_pool_columns};
use crate::{Frame, Result, Scan, Trace, Window};

/// Fewer blocks are no pile: a site that grows with so few is making them larger.
const FEWEST_BLOCKS: usize = 4;
const PARTS: usize = 8;

#[derive(Clone, Copy, Default)]
struct Holding {
    bytes: i64,
    floors: [i64; PARTS],
}

impl Holding {
    /// Warming up rises once or twice and stops. A leak keeps rising, and does not fall back.
    /// A part that takes no time only restates what a recording found in place.
    fn climbs(&self, starts: &[i64]) -> bool {
        let step = |at: usize| self.floors[at] - self.floors[at - 1];
        let timed = (1..PARTS).filter(|&at| starts[at - 1] < starts[at]);
        let steps: Vec<_> = timed.map(step).collect();
        let rises = steps.iter().filter(|&&step| step > 0).count();
        let falls: i64 = steps.iter().filter(|&&step| step < 0).sum();
        let still_rising = steps.iter().rev().take(2).any(|&step| step > 0);
        rises >= PARTS / 2 && still_rising && -falls <= self.growth() / 10
    }

    fn growth(&self) -> i64 {
        self.floors[PARTS - 1] - self.floors[0]
    }
}

struct Floors<'a> {
    run: &'a Run<'a>,
    sites: &'a Sites,
    holdings: HashMap<Option<u32>, Holding>,
    /// Allocations inside the window so far.
    seen: i64,
    /// When each part began.
    starts: Vec<i64>,
    passes: Passes,
    /// What is live at the last allocation.
    kept: Vec<Block>,
}

impl Floors<'_> {
    fn holding(&mut self, block: &Block) -> &mut Holding {
        self.holdings.entry(self.sites.number(self.run.key.rank, block.stack)).or_default()
    }
}

impl Observer for Floors<'_> {
    const NEEDS_PEAKS: bool = false;

    fn allocated(&mut self, pool: &PoolState, block: &Block) {
        if pool.index != self.run.pool {
            return;
        }
        let part = self.starts.len();
        if part < PARTS && self.seen * PARTS as i64 >= part as i64 * self.run.allocations {
            self.starts.push(block.start_ns);
            self.holdings.values_mut().for_each(|site| site.floors[part] = site.bytes);
        }
        self.seen += 1;
        self.holding(block).bytes += block.size;
        let site = self.sites.get(self.run.key.rank, block.stack);
        self.passes.allocated(block, site.and_then(|site| site.phase));
        if self.seen == self.run.allocations {
            self.kept = pool.blocks();
        }
    }

    fn freed(&mut self, pool: &PoolState, block: &Block, _: i64) {
        if pool.index != self.run.pool {
            return;
        }
        // What is freed after the last allocation is the program tidying up, leaks included.
        let running = self.seen < self.run.allocations;
        let part = self.starts.len().checked_sub(1).filter(|_| running);
        let site = self.holding(block);
        site.bytes -= block.size;
        if let Some(part) = part {
            site.floors[part] = site.floors[part].min(site.bytes);
        }
    }
}

/// A call site that grows.
#[derive(Clone)]
pub(crate) struct Grower {
    key: PoolKey,
    pub site: Option<u32>,
    holding: Holding,
    /// From the second part's start to the last one's.
    seconds: f64,
    /// Its blocks at the pool's last allocation, the oldest first.
    pub kept: Vec<Block>,
}

impl Grower {
    pub fn growth_bytes(&self) -> i64 {
        self.holding.growth()
    }
}

/// Whether blocks, the oldest first, were added one after another.
pub(crate) fn is_pile(blocks: &[Block]) -> bool {
    blocks.chunk_by(|a, b| a.start_ns == b.start_ns).count() >= FEWEST_BLOCKS
}

/// One pool, within the trace's window.
pub(crate) struct Run<'a> {
    pub trace: &'a Trace,
    pub key: PoolKey,
    pub pool: usize,
    pub allocations: i64,
}

impl Run<'_> {
    pub fn walk(&self) -> Result<Walk> {
        Walk::in_window(self.trace, self.key.rank, &[col::stack])
    }

    /// Each site's blocks, the oldest first.
    pub fn by_site(&self, sites: &Sites, blocks: &[Block]) -> BTreeMap<Option<u32>, Vec<Block>> {
        let mut by_site = BTreeMap::<_, Vec<_>>::new();
        for block in blocks {
            by_site.entry(sites.number(self.key.rank, block.stack)).or_default().push(*block);
        }
        by_site.values_mut().for_each(|blocks| blocks.sort_by_key(|block| block.start_ns));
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

    pub fn growers(&self, sites: &Sites) -> Result<Vec<Grower>> {
        let (holdings, starts, passes, kept) = Default::default();
        let mut floors = Floors { run: self, sites, holdings, seen: 0, starts, passes, kept };
        let mut walk = self.walk()?;
        for block in walk.pools().get(self.pool).map(PoolState::blocks).unwrap_or_default() {
            floors.holding(&block).bytes += block.size;
        }
        walk.run(Moment::END, &mut floors)?;
        let Some(&last_ns) = floors.starts.get(PARTS - 1) else { return Ok(Vec::new()) };
        // The first part takes in the program's start, so the rate is that of the others.
        let seconds = (last_ns - floors.starts[1]) as f64 / 1e9;
        let complete = !ends_early(self.trace) && !cut_short(self.trace, self.key.rank)?;
        let (mut by_site, mut growers) = (self.by_site(sites, &floors.kept), Vec::new());
        for (site, holding) in
            floors.holdings.into_iter().filter(|(_, it)| it.climbs(&floors.starts))
        {
            let kept = by_site.remove(&site).unwrap_or_default();
            if !is_pile(&kept)
                || !floors.passes.are_of_one(&kept, complete) && self.adds_at_work(&kept)?
            {
                growers.push(Grower { key: self.key, site, holding, seconds, kept });
            }
        }
        Ok(growers)
    }
}

/// A row for each call site that grows, the fastest first.
pub fn growth(trace: &Trace, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let of_pool = |&PoolSummary { key, index, allocations, .. }: &PoolSummary| {
        let growers = Run { trace, key, pool: index, allocations }.growers(&sites)?;
        Ok(growers.into_iter().map(|it| Grower { kept: Vec::new(), ..it }).collect())
    };
    let rows: Vec<Vec<_>> =
        pool_summaries(trace, layer)?.par_iter().map(of_pool).collect::<Result<_>>()?;
    let mut rows = rows.concat();
    rows.sort_by_key(|row| (-row.growth_bytes(), row.site));
    let frame = Frame::of(&rows)
        .text("call_site", |row| sites.name(row.site))
        .cells("growth_bytes", Grower::growth_bytes)
        .cells("first_bytes", |row| row.holding.floors[0])
        .cells("last_bytes", |row| row.holding.floors[PARTS - 1])
        .cells("bytes_per_s", |&Grower { holding: Holding { floors, .. }, seconds, .. }| {
            (seconds > 0.0).then(|| (floors[PARTS - 1] - floors[1]) as f64 / seconds)
        });
    Ok(with_pool_columns(frame, |row| row.key))
}
