//! The events that put back what was in place when a time window starts.

use gpuscope_format::schema::memory_events::Row;
use gpuscope_format::word;

use super::each_rank;
use super::state::{BLOCK_COLUMNS, Walk};
use crate::{Frame, Result, Trace};

/// Rows of `memory_events`, timed just before the window. With those inside it, they make a
/// trace that has the same levels. There are none unless the window has a start.
pub fn events_before_window(trace: &Trace) -> Result<Frame> {
    let rows = each_rank(trace, |rank| {
        let Some(time_ns) = trace.window().start_ns.checked_sub(1) else { return Ok(Vec::new()) };
        let walk = Walk::in_window(trace, rank, &BLOCK_COLUMNS)?;
        let mut pools: Vec<_> =
            walk.pools().iter().filter(|it| it.is_in(trace.selection())).collect();
        // The driver's blocks come first, since they may be another layer's segments.
        pools.sort_by_key(|pool| pool.layer != word::DRIVER);
        let rows = pools.into_iter().flat_map(|pool| pool.as_events());
        Ok(rows.map(|row| (rank, Row { time_ns, ..row })).collect())
    })?;
    Ok(Frame::of(&rows)
        .cells("time_ns", |(_, row)| row.time_ns)
        .cells("action", |(_, row)| row.action)
        .cells("address", |(_, row)| row.address)
        .cells("size_bytes", |(_, row)| row.size_bytes)
        .cells("device", |(_, row)| row.device)
        .cells("layer", |(_, row)| row.layer)
        .cells("requested_bytes", |(_, row)| row.requested_bytes)
        .cells("stream", |(_, row)| row.stream)
        .cells("pool", |(_, row)| row.pool)
        .cells("stack", |(_, row)| row.stack)
        .cells("thread", |(_, row)| row.thread)
        .cells("total_allocated_bytes", |(_, row)| row.total_allocated_bytes)
        .cells("total_reserved_bytes", |(_, row)| row.total_reserved_bytes)
        .cells("rank", |(rank, _)| *rank)
        .done())
}
