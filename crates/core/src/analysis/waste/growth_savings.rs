//! Call sites that keep more with each step, and what freeing it would take off the peak.

use std::collections::BTreeMap;

use super::rows::{Row, Site};
use crate::Result;
use crate::analysis::memory::growth::{PoolRun, are_many};
use crate::analysis::memory::sites::Sites;
use crate::analysis::memory::state::{Block, History};

/// The peak if each of `kept`, the oldest first, were freed as soon as the next is made.
///
/// What is freed only rises with time, so the new peak is at one of the pool's `new_highs`.
fn peak_if_freed(new_highs: &[(i64, i64)], kept: &[Block]) -> i64 {
    let (mut pairs, mut freed) = (kept.windows(2).peekable(), 0);
    let level_left = |&(time_ns, level): &(i64, i64)| {
        while let Some(pair) = pairs.next_if(|pair| pair[1].start_ns <= time_ns) {
            freed += pair[0].size;
        }
        level - freed
    };
    new_highs.iter().map(level_left).max().unwrap_or(0)
}

/// A row for each site that grows by adding blocks. Given `suspects`, only their growth counts.
pub fn growing_sites(run: &PoolRun, suspects: Option<&[Block]>) -> Result<BTreeMap<Site, Row>> {
    let (sites, history) = (Sites::of(run.trace)?, History::of(run.trace, run.key.rank)?);
    let mut suspects = suspects.map(|blocks| run.by_site(&sites, blocks));
    let mut rows = BTreeMap::new();
    if suspects.as_ref().is_some_and(|by_site| !by_site.values().any(|blocks| are_many(blocks))) {
        return Ok(rows);
    }
    let new_highs = &history.profiles[run.pool].new_highs;
    let peak = new_highs.last().map_or(0, |high| high.1);
    for found in run.growing_sites(&sites)? {
        let own = suspects.as_mut().map(|by_site| by_site.remove(&found.site).unwrap_or_default());
        let (kept, growth) = (own.as_ref().unwrap_or(&found.kept), found.growth_bytes());
        let explains = growth <= kept.iter().map(|block| block.size).sum();
        if !found.accumulates(kept) || own.is_some() && !(explains && run.adds_at_work(kept)?) {
            continue;
        }
        // Without stacks, what is kept for good reason cannot be told from the rest.
        let leaks = kept.iter().map(|block| Row::leak(run.key, peak, block, found.site.is_none()));
        for (site, row) in Row::by_site(&sites, leaks) {
            let saving_bytes = Some(peak - peak_if_freed(new_highs, kept));
            rows.insert(site, Row { saving_bytes, growth_bytes: Some(growth), ..row });
        }
    }
    Ok(rows)
}
