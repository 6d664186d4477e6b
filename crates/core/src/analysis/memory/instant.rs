//! The ledger, the call sites and the address map at one instant.

use foldhash::HashMap;
use gpuscope_format::schema::memory_events::col;
use rayon::prelude::*;

use super::placed;
use super::sites::{Site, Sites};
use super::state::{Gauge, Moment, Region, Space, Span, Walk};
use super::summary::{Survey, survey};
use crate::{Error, Frame, Result, Trace};

/// Just after the events of `time_ns`, or at the space's peak of allocated bytes.
pub(super) fn moment(trace: &Trace, survey: &Survey, time_ns: Option<i64>) -> Result<Moment> {
    match time_ns {
        None => Ok(survey.peak_at),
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

/// What `read` makes of each chosen space at the instant. One that does not exist yet is left out.
fn each_at<T: Send>(
    trace: &Trace,
    time_ns: Option<i64>,
    layer: Option<&str>,
    read: impl Fn(&Gauge, &Walk, &Space) -> T + Sync,
) -> Result<Vec<(Survey, i64, T)>> {
    let visit = |survey: Survey| {
        let (rank, at) = (survey.place.rank, moment(trace, &survey, time_ns)?);
        let mut walk = Walk::near(trace, rank, &[col::stream, col::stack], at);
        let mut gauge = Gauge::new(trace, &walk)?;
        gauge.run(&mut walk, at, &mut ())?;
        let found = walk.spaces().get(survey.index).map(|space| read(&gauge, &walk, space));
        Ok(found.map(|found| (survey, at.time_ns, found)))
    };
    let found: Vec<_> = survey(trace, layer)?.into_par_iter().map(visit).collect::<Result<_>>()?;
    Ok(found.into_iter().flatten().collect())
}

/// A row for each rank and device: where the memory that the device reports as used is.
pub fn ledger(trace: &Trace, time_ns: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let rows = each_at(trace, time_ns, layer, |gauge, walk, space| {
        (gauge.ledger(walk.spaces(), space), space.levels(), space.pending)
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
    Ok(placed(frame, |row| row.0.place))
}

/// A row for each rank, device, call site and origin, with the live blocks that it made.
pub fn by_call_site(trace: &Trace, time_ns: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let spaces = each_at(trace, time_ns, layer, |_, walk, space| {
        let mut held = HashMap::<_, (i64, i64, i64)>::default();
        for block in space.by_slot().into_iter().flatten().filter(|block| !block.pending) {
            let frames = sites.get(walk.rank, block.stack).map(Site::frames);
            let (bytes, blocks, _) = held.entry(frames).or_insert((0, 0, block.stack));
            (*bytes, *blocks) = (*bytes + block.size, *blocks + 1);
        }
        let mut held: Vec<_> = held.into_iter().collect();
        held.sort_unstable_by_key(|&(frames, (bytes, ..))| (-bytes, frames));
        held
    })?;
    let mut rows = Vec::new();
    for (survey, _, held) in spaces {
        rows.extend(held.into_iter().map(|(_, sums)| (survey.place, sums)));
    }
    let frame = Frame::of(&rows)
        .text("call_site", |(place, (.., stack))| sites.call_site(place.rank, *stack))
        .text("origin", |(place, (.., stack))| sites.origin(place.rank, *stack))
        .cells("size_bytes", |(_, (bytes, ..))| *bytes)
        .cells("blocks", |(_, (_, blocks, _))| *blocks);
    Ok(placed(frame, |row| row.0))
}

/// A row for each block and each gap in a pool's segments, in order of address.
pub fn address_map(trace: &Trace, time_ns: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let spaces = each_at(trace, time_ns, layer, |_, _, space| space.regions())?;
    let mut rows: Vec<(&Survey, &Region, &Span, Option<i64>)> = Vec::new();
    for (survey, _, regions) in &spaces {
        for region in regions {
            let share = region.pinned_per_block();
            let spans = region.spans.iter();
            rows.extend(spans.map(|span| (survey, region, span, span.block.map(|_| share))));
        }
    }
    let state = |span: &Span| match span.block {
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
        .text("call_site", |row| sites.call_site(row.0.place.rank, row.2.block?.stack))
        .text("origin", |row| sites.origin(row.0.place.rank, row.2.block?.stack))
        .cells("pinned_bytes", |row| row.3)
        .cells("segment_address", |row| row.1.segment.address)
        .cells("segment_bytes", |row| row.1.segment.size)
        .cells("expandable", |row| row.1.segment.expandable)
        .text("size_class", |row| row.1.small.map(class))
        .cells("stream", |row| row.1.segment.stream)
        .cells("pool", |row| row.1.segment.pool);
    Ok(placed(frame, |row| row.0.place))
}
