//! The events that put back what was in place when a time window starts.

use gpuscope_format::schema::memory_events::{Row, TABLE};
use gpuscope_format::{Batch, word};

use super::state::{BLOCK_COLUMNS, Walk};
use crate::threads::par_concat;
use crate::{Frame, Result, Trace};

/// Rows of `memory_events`, timed just before the window. With those inside it, they make a
/// trace that has the same levels. There are none unless the window has a start.
pub fn events_before_window(trace: &Trace) -> Result<Frame> {
    let rows = par_concat(trace.ranks(), |rank| {
        let Some(time_ns) = trace.window().start_ns.checked_sub(1) else { return Ok(Vec::new()) };
        let walk = Walk::in_window(trace, rank, &BLOCK_COLUMNS)?;
        let mut pools: Vec<_> =
            walk.pools().iter().filter(|it| trace.selection().has_device(it.device)).collect();
        // The driver's blocks come first, since they may be another layer's segments.
        pools.sort_by_key(|pool| pool.layer != word::DRIVER);
        let rows = pools.into_iter().flat_map(|pool| pool.as_events());
        Ok(rows.map(|row| (rank, Row { time_ns, ..row })).collect())
    })?;
    let mut batch = Batch::new(TABLE, None);
    rows.iter().for_each(|(_, row)| batch.push(row));
    let mut frame = Frame::from_batch(batch, |name| name != "rank");
    frame.columns.extend(Frame::of(&rows).cells("rank", |(rank, _)| *rank).done().columns);
    Ok(frame)
}
