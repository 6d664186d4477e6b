//! Who waits for whom.
//!
//! All ranks leave a collective at about the same moment, so the differences between its ends
//! are the differences between their clocks. On one clock, a rank waits from its own start
//! until the last rank's, and the rest of its kernel is transfer.

mod matching;
mod steps;

use self::matching::{Collective, Matcher, median};
pub use self::steps::{rank_steps, stragglers};
use crate::{Frame, Result, Trace};

/// Clocks drift, so they are aligned again for each run of this many collectives.
const BLOCK: usize = 256;
/// At most this many blocks' alignments are kept, evenly spread, for the figures of a whole run.
const KEPT_BLOCKS: usize = 1024;

/// A collective on the reference rank's clock.
struct Aligned<'a> {
    collective: &'a Collective,
    /// For each rank, how long it waited for the last.
    waits_ns: &'a [i64],
    /// The position, among the ranks, of the last to arrive.
    late: usize,
    /// How long after the median rank that one came.
    late_ns: i64,
}

/// A rank's clock less the reference's, and the typical distance of a single end from that.
#[derive(Clone, Copy)]
struct Clock {
    offset_ns: i64,
    error_ns: i64,
}

fn clock(block: &[Collective], rank: usize) -> Clock {
    let gap = |one: &Collective| one.spans[rank].end_ns - one.spans[0].end_ns;
    let mut gaps: Vec<i64> = block.iter().map(gap).collect();
    let offset_ns = median(&mut gaps);
    gaps.iter_mut().for_each(|gap| *gap = gap.saturating_sub(offset_ns).saturating_abs());
    Clock { offset_ns, error_ns: median(&mut gaps) }
}

/// Visits every collective that all ranks have, and returns each rank's clock, if there was one.
fn align(matcher: &mut Matcher, mut visit: impl FnMut(&Aligned)) -> Result<Option<Vec<Clock>>> {
    let count = matcher.ranks.len();
    let (mut kept, mut stride): (Vec<Vec<Clock>>, usize) = (Vec::new(), 1);
    let mut pending = Vec::new();
    for index in 0usize.. {
        // Reading a block ahead lets a short last block join the one before it.
        while pending.len() < 2 * BLOCK
            && let Some(collective) = matcher.next_collective()?
        {
            pending.push(collective);
        }
        let size = if pending.len() < 2 * BLOCK { pending.len() } else { BLOCK };
        if size == 0 {
            break;
        }
        let clocks: Vec<Clock> = (0..count).map(|rank| clock(&pending[..size], rank)).collect();
        for collective in pending.drain(..size) {
            let spans = collective.spans.iter().zip(&clocks);
            let mut starts: Vec<i64> =
                spans.map(|(s, c)| s.start_ns.saturating_sub(c.offset_ns)).collect();
            let late = (0..count).max_by_key(|&rank| starts[rank]).unwrap_or(0);
            let last_ns = starts[late];
            let wait = |(start, span): (&i64, &matching::Span)| {
                last_ns.saturating_sub(*start).min(span.end_ns - span.start_ns)
            };
            let waits_ns: Vec<i64> = starts.iter().zip(&collective.spans).map(wait).collect();
            let late_ns = last_ns.saturating_sub(median(&mut starts));
            visit(&Aligned { collective: &collective, waits_ns: &waits_ns, late, late_ns });
        }
        if index.is_multiple_of(stride) {
            kept.push(clocks);
        }
        if kept.len() == KEPT_BLOCKS {
            (kept, stride) = (kept.into_iter().step_by(2).collect(), stride * 2);
        }
    }
    let overall = |rank: usize| {
        let of = |get: fn(Clock) -> i64| {
            median(&mut kept.iter().map(|c| get(c[rank])).collect::<Vec<_>>())
        };
        Clock { offset_ns: of(|clock| clock.offset_ns), error_ns: of(|clock| clock.error_ns) }
    };
    Ok((!kept.is_empty()).then(|| (0..count).map(overall).collect()))
}

#[derive(Clone, Copy, Default)]
struct Totals {
    count: i64,
    wait_ns: i64,
    transfer_ns: i64,
    late_count: i64,
    late_ns: i64,
}

/// A row for each rank that shares collectives with the others.
pub fn waits(trace: &Trace) -> Result<Frame> {
    let mut rows = Vec::new();
    if let Some(mut matcher) = Matcher::new(trace)? {
        let mut totals = vec![Totals::default(); matcher.ranks.len()];
        let clocks = align(&mut matcher, |one| {
            for ((total, wait_ns), span) in
                totals.iter_mut().zip(one.waits_ns).zip(&one.collective.spans)
            {
                total.count += 1;
                total.wait_ns += wait_ns;
                total.transfer_ns += span.end_ns - span.start_ns - wait_ns;
            }
            totals[one.late].late_count += 1;
            totals[one.late].late_ns += one.late_ns;
        })?;
        let ranks = matcher.ranks.into_iter().zip(totals).zip(clocks.unwrap_or_default());
        rows.extend(ranks.map(|((rank, totals), clock)| (rank, totals, clock)));
    }
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("collective_count", |row| row.1.count)
        .cells("wait_ns", |row| row.1.wait_ns)
        .cells("transfer_ns", |row| row.1.transfer_ns)
        .cells("late_count", |row| row.1.late_count)
        .cells("late_ns", |row| row.1.late_ns)
        .cells("clock_offset_ns", |row| row.2.offset_ns)
        .cells("clock_error_ns", |row| row.2.error_ns)
        .done())
}
