//! Reads one rank's calls in a few steps, each with the work that it launched.

use foldhash::HashMap;
use gpuscope_format::schema::{api_calls, copies, kernels};

use crate::model::{Role, SKEW_NS, Work};
use crate::{ByName, Result, Trace, Window};

/// A window with more calls than this is not replayed.
const MOST_CALLS: usize = 1 << 19;

pub struct Call {
    pub row: api_calls::Row,
    pub role: Role,
    /// With its streams, in the order that it started.
    pub work: Vec<(Work, Option<i64>)>,
}

pub struct Events {
    pub calls: Vec<Call>,
    /// The ends, in order, of the work that was launched before the window.
    pub backlog_ends_ns: Vec<i64>,
}

/// `None` if the trace does not say which calls launched its work.
pub fn read(trace: &Trace, rank: i64, window: Window) -> Result<Option<Events>> {
    let (mut calls, mut by_id) = (Vec::<Call>::new(), HashMap::default());
    let (mut roles, mut last) = (ByName::default(), HashMap::<_, usize>::default());
    let mut rows = trace.scan_all(api_calls::TABLE).window(window).ordered(rank).rows();
    while let Some(row) = rows.next_until(window.end_ns - 1)? {
        let api_calls::Row { start_ns, name, thread, correlation, .. } = row;
        if calls.len() == MOST_CALLS {
            return Ok(None);
        }
        // Some profilers list a call again, inside itself, under its driver's name.
        let outer = last.get(&thread).copied().filter(|&at| start_ns < calls[at].row.end_ns);
        if start_ns >= window.start_ns {
            by_id.extend(correlation.map(|id| (id, outer.unwrap_or(calls.len()))));
            if outer.is_none() {
                let role = *roles.get_or(name, || Role::of(trace.strings().get(name)));
                last.insert(thread, calls.len());
                calls.push(Call { row, role, work: Vec::new() });
            }
        }
    }
    let first_id = by_id.keys().copied().min().unwrap_or(i64::MAX);
    let last_id = by_id.keys().copied().max().unwrap_or(i64::MIN);
    let later = Window::new(Some(window.start_ns - SKEW_NS), None).intersect(trace.window());
    let (mut backlog_ends_ns, mut matched, mut unmatched) = (Vec::new(), 0, 0);
    // Says whether to read on. Work that was launched later shows that the window's is over.
    let mut add = |work: Work, stream, beyond: &mut usize| {
        match work.correlation.map(|id| (id, by_id.get(&id))) {
            Some((_, Some(&at))) => {
                calls[at].work.push((work, stream));
                (matched, *beyond) = (matched + 1, 0);
            }
            Some((id, None)) if 0 < id && id < first_id => backlog_ends_ns.push(work.end_ns),
            Some((id, None)) if id > last_id => *beyond += 1,
            _ if work.start_ns >= window.end_ns => *beyond += 1,
            _ => unmatched += 1,
        }
        *beyond < 1024 && matched + unmatched + backlog_ends_ns.len() < 2 * MOST_CALLS
    };
    let mut rows =
        trace.scan_all(kernels::TABLE).window(later).ordered(rank).rows::<kernels::Row>();
    let (mut beyond, mut end_ns) = (0, window.end_ns);
    while let Some(row) = rows.next_until(i64::MAX)?
        && add(row.into(), row.stream, &mut beyond)
    {
        end_ns = end_ns.max(row.end_ns);
    }
    let mut rows = trace.scan_all(copies::TABLE).window(later).ordered(rank).rows::<copies::Row>();
    let mut beyond = 0;
    while let Some(row) = rows.next_until(end_ns.saturating_add(SKEW_NS))?
        && add(row.into(), row.stream, &mut beyond)
    {}
    calls.iter_mut().for_each(|call| call.work.sort_by_key(|(work, _)| work.start_ns));
    // A profiler that starts while the GPU is behind may lack the work that was queued by then.
    let launched = calls.iter().filter_map(|call| Some((call.work.first()?.0.start_ns, call)));
    if let Some((start_ns, call)) = launched.min_by_key(|first| first.0)
        && backlog_ends_ns.is_empty()
        && start_ns - call.row.end_ns > SKEW_NS
    {
        backlog_ends_ns.push(start_ns);
    }
    backlog_ends_ns.sort_unstable();
    Ok((matched > 9 * unmatched).then_some(Events { calls, backlog_ends_ns }))
}
