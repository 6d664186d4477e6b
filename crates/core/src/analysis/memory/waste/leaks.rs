//! Blocks that are never freed. It needs no accesses.

use foldhash::HashSet;
use gpuscope_format::schema::memory_events::col;
use gpuscope_format::word;
use rangemap::RangeSet;

use super::super::growth::Run;
use super::super::sites::Sites;
use super::super::state::{Block, History, Moment, Space, Walk};
use super::super::{Place, cut_short, ends_early};
use super::Query;
use super::fold::Row;
use super::hoarding::hoarders;
use super::objects::may_be_one;
use super::rules::Evidence;
use crate::{Result, Trace};

/// The live blocks of a space that are objects, the oldest first.
fn objects(spaces: &[Space], space: &Space) -> Vec<Block> {
    let mut pooled = RangeSet::new();
    let above = |pool: &&Space| {
        space.layer == word::DRIVER && pool.is_pool() && may_be_one(pool.device, space.device)
    };
    let span = |address: i64, size: i64| address..address.saturating_add(size);
    for pool in spaces.iter().filter(above) {
        let segments = pool.regions().into_iter().map(|r| span(r.segment.address, r.segment.size));
        let blocks = pool.blocks().into_iter().map(|block| span(block.address, block.size));
        pooled.extend(segments.chain(blocks).filter(|span| !span.is_empty()));
    }
    let mut blocks = space.blocks();
    blocks.retain(|b| b.size > 0 && !b.pending && !pooled.overlaps(&span(b.address, b.size)));
    blocks.sort_by_key(|block| block.start_ns);
    blocks
}

/// The leaks of a rank. `studied` are those that its accesses gave, which know their saving.
pub fn leaks(trace: &Trace, rank: i64, query: &Query, studied: &[Row]) -> Result<Vec<Row>> {
    let (history, sites) = (History::of(trace, rank)?, Sites::of(trace)?);
    let (ends_early, cut_short) = (ends_early(trace), cut_short(trace, rank)?);
    let mut end = Walk::near(trace, rank, &[col::stack], Moment::before(trace.window().end_ns));
    end.run(Moment::END, &mut ())?;
    let mut rows = Vec::new();
    for space in history.spaces.iter().filter(|space| query.covers(trace, Place::of(rank, space))) {
        let place = Place::of(rank, space);
        let blocks = objects(end.spaces(), &end.spaces()[space.index]);
        let likely = cut_short || space.failures > 0;
        let left =
            || blocks.iter().map(|block| Row::leak(place, space.peak().allocated, block, likely));
        let known = || studied.iter().filter(|row| row.place == place).cloned();
        if query.by_object {
            let judged: HashSet<_> = known().map(|row| row.address).collect();
            let others = left().filter(|row| !ends_early && !judged.contains(&row.address));
            rows.extend(known().chain(others));
            continue;
        }
        let mut by_site = Row::by_site(&sites, left());
        let before = history.before.get(space.index).map_or(0, |before| before.0);
        let run = Run { trace, place, space: space.index, allocations: space.allocations - before };
        // Under a pool, most of the driver's growth is the pool's.
        let shared = space.layer == word::DRIVER && history.spaces.iter().any(Space::is_pool);
        let hoarders = hoarders(&run, shared.then_some(&blocks[..]))?;
        by_site.retain(|_, _| !ends_early);
        for (site, found) in Row::by_site(&sites, known()) {
            let Row { count, total_bytes, .. } = *by_site.get(&site).unwrap_or(&found);
            by_site.insert(site, Row { count, total_bytes, ..found });
        }
        for (site, found) in hoarders {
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
