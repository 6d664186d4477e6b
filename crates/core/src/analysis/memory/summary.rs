//! The peak and the final state of each device, and what was odd about the events.

use std::sync::Arc;

use gpuscope_format::schema::memory_events::{TABLE, col};
use gpuscope_format::{StrId, word};

use super::state::{History, Levels, Moment, PoolState, main_pools};
use super::{PoolKey, choose_layer, no_device_events, with_pool_columns};
use crate::threads::par_concat;
use crate::{Frame, Result, Trace};

/// What one pass finds out about a pool, within the window.
#[derive(Clone, Debug)]
pub(super) struct PoolSummary {
    pub key: PoolKey,
    /// Its position among the pools of any walk of its rank.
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

fn summarize_rank(trace: &Trace, rank: i64) -> Result<Vec<PoolSummary>> {
    let history = History::of(trace, rank)?;
    let pools = || history.pools.iter().filter(|pool| trace.selection().has_device(pool.device));
    note_anomalies(trace, rank, &pools().collect::<Vec<_>>());
    let main: Vec<_> = main_pools(&history.pools, None).iter().map(|pool| pool.index).collect();
    let summary = |pool: &PoolState| {
        let (allocations, failures) = history.before.get(pool.index).copied().unwrap_or_default();
        PoolSummary {
            key: PoolKey::of(rank, pool),
            index: pool.index,
            peak_at: pool.peak_at,
            allocations: pool.allocations - allocations,
            has_totals: pool.has_totals(),
            knows_requests: pool.knows_requests(),
            is_main: main.contains(&pool.index),
            peak: pool.peak(),
            last: pool.levels(),
            failures: pool.failures - failures,
        }
    };
    let mut summaries: Vec<_> = pools().map(summary).collect();
    summaries.sort_by_key(|summary| summary.key.device);
    Ok(summaries)
}

fn all_summaries(trace: &Trace) -> Result<Arc<Vec<PoolSummary>>> {
    trace.memo("memory survey", || par_concat(trace.ranks(), |rank| summarize_rank(trace, rank)))
}

/// The pools that `layer` stands for, by rank and device. There is at least one.
pub(super) fn pool_summaries(trace: &Trace, layer: Option<&str>) -> Result<Vec<PoolSummary>> {
    let layer = choose_layer(trace, layer)?;
    let chosen = |found: &&PoolSummary| layer.map_or(found.is_main, |id| id == found.key.layer);
    let found: Vec<_> = all_summaries(trace)?.iter().filter(chosen).cloned().collect();
    if found.is_empty() { Err(no_device_events(trace)) } else { Ok(found) }
}

/// The driver's pool on the same device.
pub(super) fn driver_under(trace: &Trace, key: PoolKey) -> Result<Option<PoolSummary>> {
    let driver = PoolKey { layer: word::DRIVER, ..key };
    let all = all_summaries(trace)?;
    Ok(all.iter().find(|found| found.key == driver && key.layer != word::HOST).cloned())
}

/// A row for each rank and device.
pub fn summary(trace: &Trace, layer: Option<&str>) -> Result<Frame> {
    let with_driver = |found: PoolSummary| Ok((driver_under(trace, found.key)?, found));
    let rows: Vec<_> =
        pool_summaries(trace, layer)?.into_iter().map(with_driver).collect::<Result<_>>()?;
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
    Ok(with_pool_columns(frame, |(_, found)| found.key))
}

/// Notes on the trace whatever the memory analyses have to skip or assume.
pub(crate) fn audit(trace: &Trace) -> Result<()> {
    all_summaries(trace)?;
    par_concat(trace.ranks(), |rank| {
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

fn note_anomalies(trace: &Trace, rank: i64, pools: &[&PoolState]) {
    let note = |severity: StrId, code, count: fn(&PoolState) -> i64, message| {
        trace.note(severity, rank, code, pools.iter().copied().map(count).sum(), message);
    };
    note(
        word::INFO,
        "memory-free-without-alloc",
        |pool| pool.anomalies.unmatched_frees,
        "frees match no allocation, and were skipped; their blocks may be older than the trace",
    );
    note(
        word::WARNING,
        "memory-address-reused",
        |pool| pool.anomalies.reused_addresses,
        "allocations took the address of a live block, which was taken to be freed then",
    );
    note(
        word::WARNING,
        "memory-segment-mismatch",
        |pool| pool.anomalies.unmatched_segments,
        "segment events overlap a segment or release an unknown one, so reserved bytes may be off",
    );
    note(
        word::INFO,
        "memory-no-address",
        |pool| pool.anomalies.no_address,
        "allocations have no address: they count in the totals, but have no lifetime",
    );
    note(
        word::WARNING,
        "memory-bad-size",
        |pool| pool.anomalies.no_size,
        "memory events have a size that is missing, negative or over 128 TiB, and were skipped",
    );
    note(
        word::WARNING,
        "memory-unknown-action",
        |pool| pool.anomalies.unknown_actions,
        "memory events have an unknown action, and were skipped; the usual ones are alloc and free",
    );
}
