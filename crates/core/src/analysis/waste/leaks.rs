//! Blocks that are never freed. It needs no accesses.

use foldhash::HashSet;
use gpuscope_format::schema::memory_events::col;
use gpuscope_format::word;
use rangemap::RangeSet;

use super::growth_savings::growing_sites;
use super::objects::may_be_one;
use super::rows::Row;
use super::rules::Evidence;
use super::{Query, covers, span};
use crate::analysis::memory::growth::PoolRun;
use crate::analysis::memory::sites::Sites;
use crate::analysis::memory::state::{Block, History, Moment, PoolState, Walk};
use crate::analysis::memory::{PoolKey, cut_short, ends_early};
use crate::{Result, Trace};

/// The live blocks of a pool that are objects, the oldest first.
fn objects(pools: &[PoolState], pool: &PoolState) -> Vec<Block> {
    let mut pooled = RangeSet::new();
    let above = |other: &&PoolState| {
        pool.layer == word::DRIVER
            && other.is_suballocator()
            && may_be_one(other.device, pool.device)
    };
    for pool in pools.iter().filter(above) {
        let segments = pool.regions().into_iter().map(|r| span(r.segment.address, r.segment.size));
        let blocks = pool.blocks().into_iter().map(|block| span(block.address, block.size));
        pooled.extend(segments.chain(blocks).filter(|span| !span.is_empty()));
    }
    let mut blocks = pool.blocks();
    blocks.retain(|b| b.size > 0 && !b.pending && !pooled.overlaps(&span(b.address, b.size)));
    blocks.sort_unstable_by_key(|block| (block.start_ns, block.address));
    blocks
}

/// The leaks of a rank. `scanned` are those that its accesses gave, which know their saving.
pub fn leaks(trace: &Trace, rank: i64, query: &Query, scanned: &[Row]) -> Result<Vec<Row>> {
    let (history, sites) = (History::of(trace, rank)?, Sites::of(trace)?);
    let (ends_early, cut_short) = (ends_early(trace), cut_short(trace, rank)?);
    let end = Walk::to(trace, rank, &[col::stack], Moment::before(trace.window().end_ns))?;
    let pools =
        history.pools.iter().filter(|pool| covers(trace, query.layer, PoolKey::of(rank, pool)));
    let pools: Vec<_> =
        pools.map(|pool| (pool, objects(end.pools(), &end.pools()[pool.index]))).collect();
    // A leak may keep millions of blocks, and the search for growth holds them again.
    drop(end);
    let mut rows = Vec::new();
    for (pool, blocks) in pools {
        let key = PoolKey::of(rank, pool);
        let likely = cut_short || pool.failures > 0;
        let left =
            || blocks.iter().map(|block| Row::leak(key, pool.peak().allocated, block, likely));
        let known = || scanned.iter().filter(|row| row.key == key).cloned();
        if query.by_object {
            let judged: HashSet<_> = known().map(|row| row.address).collect();
            let others = left().filter(|row| !ends_early && !judged.contains(&row.address));
            rows.extend(known().chain(others));
            continue;
        }
        let mut by_site = Row::by_site(&sites, left());
        let before = history.before.get(pool.index).map_or(0, |before| before.0);
        let run = PoolRun { trace, key, pool: pool.index, allocations: pool.allocations - before };
        // Under a pool, most of the driver's growth is the pool's.
        let shared =
            pool.layer == word::DRIVER && history.pools.iter().any(PoolState::is_suballocator);
        let blocks = shared.then_some(blocks);
        let growing_sites = growing_sites(&run, blocks.as_deref())?;
        by_site.retain(|_, _| !ends_early);
        for (site, found) in Row::by_site(&sites, known()) {
            let Row { count, total_bytes, .. } = *by_site.get(&site).unwrap_or(&found);
            by_site.insert(site, Row { count, total_bytes, ..found });
        }
        for (site, found) in growing_sites {
            let other = by_site.remove(&site);
            let distance = other.as_ref().and_then(|row| row.evidence.distance);
            let saving_bytes = found.saving_bytes.max(other.and_then(|row| row.saving_bytes));
            let evidence = Evidence { distance, ..found.evidence };
            by_site.insert(site, Row { saving_bytes, evidence, ..found });
        }
        rows.extend(by_site.into_values());
    }
    Ok(rows)
}
