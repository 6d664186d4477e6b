//! The ledger, the call sites and the address map at one instant.

use foldhash::HashMap;
use gpuscope_format::NULL;

use super::enclosing_ranges::{self, start_of};
use super::kinds::Phases;
use super::sites::{Site, Sites};
use super::state::{AddressSpan, BLOCK_COLUMNS, DeviceUsage, Moment, PoolState, Region, Walk};
use super::summary::{PoolSummary, pool_summaries};
use super::with_pool_columns;
use crate::threads::par_concat;
use crate::{Error, Frame, Result, Trace, Window};

/// Just after the events of `time_ns`, or at the pool's peak of allocated bytes.
pub(super) fn moment(trace: &Trace, summary: &PoolSummary, time_ns: Option<i64>) -> Result<Moment> {
    match time_ns {
        None => Ok(summary.peak_at),
        Some(time_ns) if time_ns < trace.window().end_ns || trace.window().end_ns == i64::MAX => {
            Ok(Moment::after(time_ns))
        }
        Some(time_ns) => Err(Error::Usage(format!(
            "{} was loaded up to {} ns, so its memory at {time_ns} ns is not known",
            trace.label(),
            trace.window().end_ns
        ))),
    }
}

/// What `read` makes of each chosen pool at the instant. One that does not exist yet is left out.
fn each_at<T: Send>(
    trace: &Trace,
    time_ns: Option<i64>,
    layer: Option<&str>,
    read: impl Fn(&DeviceUsage, &Walk, &PoolState) -> T + Sync,
) -> Result<Vec<(PoolSummary, i64, T)>> {
    let visit = |summary: PoolSummary| {
        let (rank, at) = (summary.key.rank, moment(trace, &summary, time_ns)?);
        let mut walk = Walk::near(trace, rank, &BLOCK_COLUMNS, at);
        let mut usage = DeviceUsage::new(trace, &walk)?;
        usage.run(&mut walk, at)?;
        let found = walk.pools().get(summary.index).map(|pool| read(&usage, &walk, pool));
        Ok(Vec::from_iter(found.map(|found| (summary, at.time_ns, found))))
    };
    par_concat(pool_summaries(trace, layer)?, visit)
}

/// A row for each rank and device: where the memory that the device reports as used is.
pub fn ledger(trace: &Trace, time_ns: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let rows = each_at(trace, time_ns, layer, |usage, walk, pool| {
        (usage.ledger(walk.pools(), pool), pool.levels(), pool.pending)
    })?;
    let frame = Frame::of(&rows)
        .cells("time_ns", |row| row.1)
        .cells("requested_bytes", |(.., (ledger, ..))| ledger.requested)
        .cells("rounding_bytes", |(.., (ledger, ..))| ledger.requested.map(|r| ledger.held - r))
        .cells("free_bytes", |(.., (ledger, ..))| ledger.cached)
        .cells("other_bytes", |(.., (ledger, ..))| ledger.other)
        .cells("remainder_bytes", |(.., (ledger, ..))| ledger.remainder)
        .cells("allocated_bytes", |(.., (_, levels, _))| levels.allocated)
        .cells("pending_bytes", |(.., (.., pending))| *pending)
        .cells("reserved_bytes", |(.., (_, levels, _))| levels.reserved)
        .cells("device_used_bytes", |(.., (ledger, ..))| ledger.device_used)
        .cells("device_total_bytes", |(.., (ledger, ..))| ledger.device_total);
    Ok(with_pool_columns(frame, |row| row.0.key))
}

/// A row for each rank, device, call site and origin, with the live blocks that it made.
pub fn by_call_site(trace: &Trace, time_ns: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let pools = each_at(trace, time_ns, layer, |_, walk, pool| {
        let mut held = HashMap::<_, (i64, i64, i64)>::default();
        for block in pool.by_slot().into_iter().flatten().filter(|block| !block.pending) {
            let frames = sites.get(walk.rank, block.stack).map(Site::frames);
            let (bytes, blocks, _) = held.entry(frames).or_insert((0, 0, block.stack));
            (*bytes, *blocks) = (*bytes + block.size, *blocks + 1);
        }
        let mut held: Vec<_> = held.into_iter().collect();
        held.sort_unstable_by_key(|&(frames, (bytes, ..))| (-bytes, frames));
        held
    })?;
    let mut rows = Vec::new();
    for (summary, _, held) in pools {
        rows.extend(held.into_iter().map(|(_, sums)| (summary.key, sums)));
    }
    let frame = Frame::of(&rows)
        .text("call_site", |(key, (.., stack))| sites.call_site(key.rank, *stack))
        .text("origin", |(key, (.., stack))| sites.origin(key.rank, *stack))
        .cells("size_bytes", |(_, (bytes, ..))| *bytes)
        .cells("blocks", |(_, (_, blocks, _))| *blocks);
    Ok(with_pool_columns(frame, |row| row.0))
}

/// The bytes that are live at each device's peak, by their `stack`, or else by their `range`.
pub fn by_stack(trace: &Trace) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let pools = each_at(trace, None, None, |_, walk, pool| {
        let (mut bytes, mut stackless) = (HashMap::<_, i64>::default(), Vec::new());
        for block in pool.by_slot().into_iter().flatten().filter(|block| !block.pending) {
            match sites.get(walk.rank, block.stack) {
                Some(_) => *bytes.entry((block.stack, None)).or_default() += block.size,
                None => stackless.push((start_of(block), block.size)),
            }
        }
        stackless.sort_unstable();
        (bytes, stackless)
    })?;
    let mut rows = Vec::new();
    for (PoolSummary { key, .. }, time_ns, (mut bytes, stackless)) in pools {
        let starts: Vec<_> = stackless.iter().map(|block| block.0).collect();
        let instant = Window { start_ns: time_ns, end_ns: time_ns.saturating_add(1) };
        let phases = &mut Phases::around(time_ns);
        let ranges = enclosing_ranges::find(trace, key.rank, &starts, instant, phases)?;
        for ((_, size), enclosing) in stackless.into_iter().zip(ranges) {
            *bytes.entry((NULL, enclosing.range)).or_default() += size;
        }
        rows.extend(bytes.into_iter().map(|((stack, range), size)| (key, stack, range, size)));
    }
    let frame = Frame::of(&rows)
        .cells("stack", |row| row.1)
        .cells("range", |row| row.2)
        .cells("size_bytes", |row| row.3);
    Ok(with_pool_columns(frame, |row| row.0))
}

/// A row for each block and each gap in a pool's segments, in order of address.
pub fn address_map(trace: &Trace, time_ns: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let pools = each_at(trace, time_ns, layer, |_, _, pool| pool.regions())?;
    let mut rows: Vec<(&PoolSummary, &Region, &AddressSpan, Option<i64>)> = Vec::new();
    for (summary, _, regions) in &pools {
        for region in regions {
            let share = region.pinned_per_block();
            let spans = region.spans.iter();
            rows.extend(spans.map(|span| (summary, region, span, span.block.map(|_| share))));
        }
    }
    let state = |span: &AddressSpan| match span.block {
        Some(block) if block.pending => "pending",
        Some(_) => "live",
        None => "free",
    };
    let class = |small| if small { "small".to_owned() } else { "large".to_owned() };
    let frame = Frame::of(&rows)
        .cells("address", |row| row.2.address)
        .cells("size_bytes", |row| row.2.size)
        .text("state", |row| state(row.2).to_owned())
        .cells("start_ns", |row| row.2.block.map(|block| block.start_ns))
        .text("call_site", |row| sites.call_site(row.0.key.rank, row.2.block?.stack))
        .text("origin", |row| sites.origin(row.0.key.rank, row.2.block?.stack))
        .cells("pinned_bytes", |row| row.3)
        .cells("segment_address", |row| row.1.segment.address)
        .cells("segment_bytes", |row| row.1.segment.size)
        .cells("expandable", |row| row.1.segment.expandable)
        .text("size_class", |row| row.1.small.map(class))
        .cells("stream", |row| row.1.segment.stream)
        .cells("pool", |row| row.1.segment.pool);
    Ok(with_pool_columns(frame, |row| row.0.key))
}
