//! The range, and so the phase of training, in which a block was allocated.

use std::cmp::Reverse;
use std::sync::Arc;

use gpuscope_format::schema::ranges;
use gpuscope_format::{Cell, StrId, word};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::kinds::{Phase, Phases};
use super::state::{Block, History};
use crate::{ByName, Result, Trace, Window};

/// The time and the thread of an allocation, which are all that its origin depends on.
type Start = (i64, i64);

/// Named by the user before operators, on the block's own thread before others, then innermost.
type RangePriority = (bool, bool, i64, Reverse<i64>);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct EnclosingRange {
    pub range: Option<StrId>,
    pub phase: Option<Phase>,
}

pub(super) fn start_of(block: &Block) -> Start {
    (block.start_ns, block.thread)
}

/// The origins of the sorted `starts` of blocks that are live at some instant in `nearby`.
/// `phases` is shown the ranges there.
pub(super) fn find(
    trace: &Trace,
    rank: i64,
    starts: &[Start],
    nearby: Window,
    phases: &mut Phases,
) -> Result<Vec<EnclosingRange>> {
    let history = History::known(trace, rank).unwrap_or_default();
    let times: Vec<_> = history.checkpoints.iter().map(|point| point.moment.time_ns).collect();
    let interval = |start: &Start| times.partition_point(|&time_ns| time_ns < start.0);
    let is_older =
        |start: &Start| times.get(interval(start)).is_some_and(|&t| t <= nearby.start_ns);
    let (older, recent) = starts.split_at(starts.partition_point(is_older));
    let look_up = |starts: &[Start]| {
        let at = interval(&starts[0]);
        let start_ns = at.checked_sub(1).map_or(i64::MIN, |before| times[before] + 1);
        let known = survivors(trace, rank, &history, Window { start_ns, end_ns: times[at] + 1 })?;
        let origin = |start| known.0.binary_search(start).map(|at| known.1[at]).unwrap_or_default();
        Ok(starts.iter().map(origin).collect())
    };
    let intervals = older.par_chunk_by(|a, b| interval(a) == interval(b));
    let mut origins: Vec<Vec<_>> = intervals.map(look_up).collect::<Result<_>>()?;
    let start_ns = recent.first().map_or(i64::MAX, |first| first.0).min(nearby.start_ns);
    let saw = |phase, time_ns| phases.saw(phase, time_ns);
    origins.push(scan(trace, rank, recent, Window { start_ns, ..nearby }, saw)?);
    Ok(origins.concat())
}

/// The origins of the blocks that began between two checkpoints and outlived the second.
/// They are kept, since a leak leaves such blocks in every interval of a trace.
fn survivors(
    trace: &Trace,
    rank: i64,
    history: &History,
    Window { start_ns, end_ns }: Window,
) -> Result<Arc<(Vec<Start>, Vec<EnclosingRange>)>> {
    trace.whole().cached(&format!("memory origins {rank} {start_ns} {end_ns}"), || {
        let saved = history.saved_blocks.iter().flat_map(|of_pool| of_pool.iter());
        let all = saved.map(|saved| start_of(&saved.block));
        let mut starts: Vec<_> =
            all.filter(|start| (start_ns..end_ns).contains(&start.0)).collect();
        starts.sort_unstable();
        let start_ns = starts.first().map_or(end_ns, |first| first.0);
        let origins = scan(trace, rank, &starts, Window { start_ns, end_ns }, |_, _| {})?;
        Ok((starts, origins))
    })
}

fn scan(
    trace: &Trace,
    rank: i64,
    starts: &[Start],
    window: Window,
    mut saw: impl FnMut(Phase, i64),
) -> Result<Vec<EnclosingRange>> {
    let mut phase_of = ByName::default();
    let mut found = vec![(None::<(RangePriority, StrId)>, None::<Phase>); starts.len()];
    let mut from = 0;
    for batch in trace.scan_all(ranges::TABLE).rank(rank).window(window).batches() {
        for range in batch?.records::<ranges::Row>() {
            let phase =
                *phase_of.get_or(range.name, || Phase::of_range(trace.strings().get(range.name)));
            let phase = phase.or((range.kind == Some(word::MODULE)).then_some(Phase::Forward));
            phase.into_iter().for_each(|phase| saw(phase, range.start_ns));
            // Most ranges start between the same two blocks as the one before.
            let earlier = |start: &Start| start.0 < range.start_ns;
            if !starts[..from].last().is_none_or(earlier) || starts.get(from).is_some_and(earlier) {
                from = starts.partition_point(earlier);
            }
            let inside = starts[from..].iter().take_while(|start| start.0 < range.end_ns);
            for (&(_, thread), (best, latest)) in inside.zip(&mut found[from..]) {
                *latest = phase.max(*latest);
                let named = range.kind != Some(word::OPERATOR);
                let own_thread = range.thread.to_cell() == thread;
                let fit = (named, own_thread, range.start_ns, Reverse(range.end_ns));
                if range.kind != Some(word::PYTHON) {
                    *best = (*best).max(Some((fit, range.name)));
                }
            }
        }
    }
    let origin = |(best, phase): (Option<(RangePriority, StrId)>, _)| EnclosingRange {
        range: best.map(|b| b.1),
        phase,
    };
    Ok(found.into_iter().map(origin).collect())
}
