//! The windows in which a process was recorded. Time outside them is unknown, and never idle.

use gpuscope_format::schema::{api_calls, copies, coverage, kernels};

use crate::{Frame, Result, Trace, Window};

/// A rank's windows, in order and apart. A file that states none covers the span of its events.
pub fn windows(trace: &Trace, rank: i64) -> Result<Vec<Window>> {
    let scan = |table| trace.scan_all(table).rank(rank).window(Window::ALL);
    let mut stated = Vec::new();
    for batch in scan(coverage::TABLE).batches() {
        stated.extend(batch?.records().map(|row: coverage::Row| (row.start_ns, row.end_ns)));
    }
    let mut files = std::collections::BTreeMap::new();
    for table in [kernels::TABLE, copies::TABLE, api_calls::TABLE] {
        for (file, start_ns, end_ns) in scan(table).chunk_spans() {
            let span: &mut (i64, i64) = files.entry(file).or_insert((start_ns, end_ns));
            *span = (span.0.min(start_ns), span.1.max(end_ns));
        }
    }
    scan(coverage::TABLE).chunk_spans().for_each(|(file, ..)| _ = files.remove(&file));
    stated.extend(files.into_values());
    stated.sort_unstable();
    let mut merged: Vec<Window> = Vec::new();
    for (start_ns, end_ns) in stated {
        match merged.last_mut() {
            Some(last) if start_ns <= last.end_ns => last.end_ns = last.end_ns.max(end_ns),
            _ => merged.push(Window { start_ns, end_ns }),
        }
    }
    Ok(merged)
}

/// When a rank's recording began. A log of sensors that is loaded with it may begin long before.
pub fn began_ns(trace: &Trace, rank: i64) -> Result<Option<i64>> {
    let stated_ns = trace.fact(rank, "unix_ns")?.and_then(|text| text.parse().ok());
    Ok(windows(trace, rank)?.iter().map(|window| window.start_ns).chain(stated_ns).min())
}

/// Whether the job ran on between a rank's windows, with its sensors and its memory recorded.
pub fn is_continuous(trace: &Trace, rank: i64) -> Result<bool> {
    Ok(trace.fact(rank, "mode")? == Some("continuous"))
}

/// A row for each rank and window that touches the selection.
pub fn coverage(trace: &Trace) -> Result<Frame> {
    let mut rows = Vec::new();
    for rank in trace.ranks() {
        rows.extend(windows(trace, rank)?.into_iter().map(|window| (window, rank)));
    }
    rows.retain(|(window, _)| trace.window().overlaps(window.start_ns, window.end_ns));
    Ok(Frame::of(&rows)
        .cells("start_ns", |row| row.0.start_ns)
        .cells("end_ns", |row| row.0.end_ns)
        .cells("rank", |row| row.1)
        .done())
}
