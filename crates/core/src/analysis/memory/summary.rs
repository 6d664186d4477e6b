//! The peak and the final state of each device, and what was odd about the events.

use std::sync::Arc;

use gpuscope_format::schema::memory_events::{TABLE, col};
use gpuscope_format::{StrId, word};

use super::state::{History, Levels, Moment, Space, main_spaces};
use super::{Place, choose, each_rank, no_device_events, placed};
use crate::{Frame, Result, Trace};

/// What one pass finds out about a space, within the window.
#[derive(Clone, Debug)]
pub(super) struct Survey {
    pub place: Place,
    /// Its position among the spaces of any walk of its rank.
    pub index: usize,
    pub peak_at: Moment,
    pub allocations: i64,
    /// Whether it held memory before its first event.
    pub has_totals: bool,
    pub knows_requests: bool,
    is_main: bool,
    peak: Levels,
    last: Levels,
    pub failures: i64,
}

fn survey_rank(trace: &Trace, rank: i64) -> Result<Vec<Survey>> {
    let history = History::of(trace, rank)?;
    let spaces = || history.spaces.iter().filter(|space| space.is_in(trace.selection()));
    note_oddities(trace, rank, &spaces().collect::<Vec<_>>());
    let main: Vec<_> = main_spaces(&history.spaces, None).iter().map(|space| space.index).collect();
    let survey = |space: &Space| {
        let (allocations, failures) = history.before.get(space.index).copied().unwrap_or_default();
        Survey {
            place: Place::of(rank, space),
            index: space.index,
            peak_at: space.peak_at,
            allocations: space.allocations - allocations,
            has_totals: space.has_totals(),
            knows_requests: space.knows_requests(),
            is_main: main.contains(&space.index),
            peak: space.peak(),
            last: space.levels(),
            failures: space.failures - failures,
        }
    };
    let mut surveys: Vec<_> = spaces().map(survey).collect();
    surveys.sort_by_key(|survey| survey.place.device);
    Ok(surveys)
}

fn survey_all(trace: &Trace) -> Result<Arc<Vec<Survey>>> {
    trace.memo("memory survey", || each_rank(trace, |rank| survey_rank(trace, rank)))
}

/// The spaces that `layer` stands for, by rank and device. There is at least one.
pub(super) fn survey(trace: &Trace, layer: Option<&str>) -> Result<Vec<Survey>> {
    let layer = choose(trace, layer)?;
    let chosen = |found: &&Survey| layer.map_or(found.is_main, |id| id == found.place.layer);
    let found: Vec<_> = survey_all(trace)?.iter().filter(chosen).cloned().collect();
    if found.is_empty() { Err(no_device_events(trace)) } else { Ok(found) }
}

/// The driver's space on the same device.
pub(super) fn driver_under(trace: &Trace, place: Place) -> Result<Option<Survey>> {
    let driver = Place { layer: word::DRIVER, ..place };
    let all = survey_all(trace)?;
    Ok(all.iter().find(|found| found.place == driver && place.layer != word::HOST).cloned())
}

/// A row for each rank and device.
pub fn summary(trace: &Trace, layer: Option<&str>) -> Result<Frame> {
    let with_driver = |found: Survey| Ok((driver_under(trace, found.place)?, found));
    let rows: Vec<_> = survey(trace, layer)?.into_iter().map(with_driver).collect::<Result<_>>()?;
    let frame = Frame::of(&rows)
        .cells("peak_requested_bytes", |(_, s)| s.knows_requests.then_some(s.peak.requested))
        .cells("peak_allocated_bytes", |(_, s)| s.peak.allocated)
        .cells("peak_reserved_bytes", |(_, s)| s.peak.reserved)
        .cells("final_requested_bytes", |(_, s)| s.knows_requests.then_some(s.last.requested))
        .cells("final_allocated_bytes", |(_, s)| s.last.allocated)
        .cells("final_reserved_bytes", |(_, s)| s.last.reserved)
        .cells("peak_driver_bytes", |(driver, _)| driver.as_ref().map(|d| d.peak.reserved))
        .cells("peak_time_ns", |(_, s)| s.peak_at.time_ns)
        .cells("allocations", |(_, s)| s.allocations)
        .cells("failures", |(_, s)| s.failures);
    Ok(placed(frame, |(_, found)| found.place))
}

/// Notes on the trace whatever the memory analyses have to skip or assume.
pub(crate) fn audit(trace: &Trace) -> Result<()> {
    survey_all(trace)?;
    each_rank(trace, |rank| {
        let message = "memory events were stored after later ones of the same layer and device, \
                       and were put in order of time";
        trace.note(word::INFO, rank, "memory-out-of-order", out_of_order(trace, rank)?, message);
        Ok(vec![()])
    })
    .map(drop)
}

fn out_of_order(trace: &Trace, rank: i64) -> Result<i64> {
    let scan = trace.scan(TABLE, &[col::time_ns, col::device, col::layer]).rank(rank);
    let (mut latest, mut count) = (foldhash::HashMap::default(), 0);
    for batch in scan.window(trace.window().with_history()).batches() {
        let batch = batch?;
        let (devices, layers) = (batch.column(col::device), batch.column(col::layer));
        let times = batch.column(col::time_ns);
        let mut row = 0;
        while row < batch.rows {
            let key = (devices[row], layers[row]);
            let latest = latest.entry(key).or_insert(i64::MIN);
            while row < batch.rows && (devices[row], layers[row]) == key {
                count += i64::from(times[row] < *latest);
                *latest = times[row].max(*latest);
                row += 1;
            }
        }
    }
    Ok(count)
}

fn note_oddities(trace: &Trace, rank: i64, spaces: &[&Space]) {
    let note = |severity: StrId, code, count: fn(&Space) -> i64, message| {
        trace.note(severity, rank, code, spaces.iter().copied().map(count).sum(), message);
    };
    note(
        word::INFO,
        "memory-free-without-alloc",
        |space| space.oddities.unmatched_frees,
        "frees match no allocation, and were skipped; their blocks may be older than the trace",
    );
    note(
        word::WARNING,
        "memory-address-reused",
        |space| space.oddities.reused_addresses,
        "allocations took the address of a live block, which was taken to be freed then",
    );
    note(
        word::WARNING,
        "memory-segment-mismatch",
        |space| space.oddities.unmatched_segments,
        "segment events overlap a segment or release an unknown one, so reserved bytes may be off",
    );
    note(
        word::INFO,
        "memory-no-address",
        |space| space.oddities.no_address,
        "allocations have no address: they count in the totals, but have no lifetime",
    );
    note(
        word::WARNING,
        "memory-bad-size",
        |space| space.oddities.no_size,
        "memory events have a size that is missing, negative or over 128 TiB, and were skipped",
    );
    note(
        word::WARNING,
        "memory-unknown-action",
        |space| space.oddities.unknown_actions,
        "memory events have an unknown action, and were skipped; the usual ones are alloc and free",
    );
}
