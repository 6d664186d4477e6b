//! Call sites that keep more with each iteration, and what freeing it would take off the peak.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::rows::{Row, Site};
use crate::Result;
use crate::analysis::memory::growth::{Run, is_pile};
use crate::analysis::memory::sites::Sites;
use crate::analysis::memory::state::{Block, Moment, Observer, PoolState};

/// Finds the peak if a site freed each block that it kept as soon as it made the next.
struct PeakIfFreed {
    pool: usize,
    /// For a kept block, by address and start: its site, and what that would have freed by then.
    freed_by: HashMap<(i64, i64), (usize, i64)>,
    freed: Vec<i64>,
    peaks: Vec<i64>,
    peak: i64,
    /// An allocation is being applied, and the totals will soon have it.
    rising: bool,
}

impl Observer for PeakIfFreed {
    const NEEDS_PEAKS: bool = false;

    fn allocated(&mut self, pool: &PoolState, block: &Block) {
        self.rising = pool.index == self.pool;
        if let Some(&(site, bytes)) = self.freed_by.get(&(block.address, block.start_ns))
            && self.rising
        {
            self.freed[site] = bytes;
        }
    }

    fn settled(&mut self, pool: &PoolState, _: i64) {
        if std::mem::take(&mut self.rising) {
            let level = pool.levels().allocated;
            self.peak = self.peak.max(level);
            let both = self.peaks.iter_mut().zip(&self.freed);
            both.for_each(|(peak, freed)| *peak = (level - freed).max(*peak));
        }
    }
}

/// Each growing site's growth, and the blocks that it kept to the end of the run.
fn piles(
    run: &Run,
    sites: &Sites,
    suspects: Option<&[Block]>,
) -> Result<BTreeMap<Site, (i64, Vec<Block>)>> {
    let mut suspects = suspects.map(|blocks| run.by_site(sites, blocks));
    suspects.iter_mut().for_each(|by_site| by_site.retain(|_, blocks| is_pile(blocks)));
    let mut piles = BTreeMap::new();
    if suspects.as_ref().is_some_and(BTreeMap::is_empty) {
        return Ok(piles);
    }
    for grower in run.growers(sites)? {
        let growth_bytes = grower.growth_bytes();
        let pile = match suspects.as_mut().map(|by_site| by_site.remove(&grower.site)) {
            None => Some(grower.kept).filter(|kept| is_pile(kept)),
            Some(Some(own)) if run.adds_at_work(&own)? => {
                Some(own).filter(|own| growth_bytes <= own.iter().map(|block| block.size).sum())
            }
            Some(_) => None,
        };
        piles.extend(pile.map(|blocks| (grower.site, (growth_bytes, blocks))));
    }
    Ok(piles)
}

/// A row for each growing site. Given `suspects`, only growth that is theirs counts.
pub fn growing_sites(run: &Run, suspects: Option<&[Block]>) -> Result<BTreeMap<Site, Row>> {
    let sites = Sites::of(run.trace)?;
    let piles = piles(run, &sites, suspects)?;
    if piles.is_empty() {
        return Ok(BTreeMap::new());
    }
    let mut freed_by = HashMap::default();
    for (site, (_, blocks)) in piles.values().enumerate() {
        let mut earlier = 0;
        for block in blocks {
            freed_by.insert((block.address, block.start_ns), (site, earlier));
            earlier += block.size;
        }
    }
    let (pool, freed, peaks) = (run.pool, vec![0; piles.len()], vec![0; piles.len()]);
    let mut observer = PeakIfFreed { pool, freed_by, freed, peaks, peak: 0, rising: false };
    run.walk()?.run(Moment::END, &mut observer)?;
    let leak = |block| Row::leak(run.key, observer.peak, block, false);
    let mut rows = Row::by_site(&sites, piles.values().flat_map(|(_, blocks)| blocks).map(leak));
    for ((site, row), peak) in rows.iter_mut().zip(&observer.peaks) {
        (row.saving_bytes, row.growth_bytes) = (Some(observer.peak - peak), Some(piles[site].0));
        // Without stacks, what is kept for good reason cannot be told from the rest.
        row.likely = site.is_none();
    }
    Ok(rows)
}
