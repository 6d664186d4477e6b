//! Waiting and lateness, step by step.
//!
//! The steps are those of the lowest rank, on its clock. Where it has none, or
//! `by_collective` is set, each collective is a step. A step with no collectives has no rows.

use gpuscope_format::StrId;

use super::align;
use super::matching::Matcher;
use crate::analysis::pass;
use crate::{Frame, Result, Trace};

/// One rank's part in a step.
#[derive(Clone, Copy, Default)]
struct Share {
    rank: i64,
    wait_ns: i64,
    /// Summed over the collectives at which it came last.
    late_ns: i64,
    /// Its greatest lateness at one of those, and that one's name.
    worst: Option<(i64, StrId)>,
}

#[derive(Clone, Copy)]
struct Step {
    index: i64,
    start_ns: i64,
    end_ns: i64,
    count: i64,
    warmup: bool,
}

/// Calls `visit` as each step ends, so that only one step's shares are held.
fn each_step(
    trace: &Trace,
    by_collective: bool,
    mut visit: impl FnMut(Step, &[Share]),
) -> Result<()> {
    let how = "Record two or more ranks of a job that uses NCCL, and load them together.";
    let missing = || trace.missing("collectives that all of several ranks share", how);
    let mut matcher = Matcher::new(trace)?.ok_or_else(missing)?;
    let first = pass::of_rank(trace, matcher.ranks[0])?;
    let gpu = first.gpus.iter().find(|gpu| gpu.communicates());
    let mut steps = gpu.map_or_else(Vec::new, |gpu| gpu.steps.rows(&first.steps));
    let steady_ns =
        steps.iter().find(|row| row.step.is_steady()).map_or(i64::MIN, |row| row.start_ns);
    steps.retain(|_| !by_collective);
    let blank: Vec<_> =
        matcher.ranks.iter().map(|&rank| Share { rank, ..Share::default() }).collect();
    let (mut current, mut shares) = (None::<Step>, blank.clone());
    let clocks = align(&mut matcher, |one| {
        let own = one.collective.spans[0];
        let at = steps.partition_point(|step| step.end_ns < own.end_ns);
        let (index, start_ns, end_ns) = match steps.get(at) {
            _ if steps.is_empty() => {
                (current.map_or(0, |step| step.index + 1), own.start_ns, own.end_ns)
            }
            Some(step) if step.start_ns < own.end_ns => (at as i64, step.start_ns, step.end_ns),
            _ => return,
        };
        let warmup = own.end_ns <= steady_ns;
        if let Some(ended) = current.take_if(|step| step.index < index) {
            visit(ended, &shares);
            shares.copy_from_slice(&blank);
        }
        current.get_or_insert(Step { index, start_ns, end_ns, count: 0, warmup }).count += 1;
        shares.iter_mut().zip(one.waits_ns).for_each(|(share, wait_ns)| share.wait_ns += wait_ns);
        let last = &mut shares[one.late];
        last.late_ns += one.late_ns;
        last.worst = last.worst.max(Some((one.late_ns, one.collective.name)));
    })?;
    current.into_iter().for_each(|step| visit(step, &shares));
    clocks.map(drop).ok_or_else(missing)
}

/// A row for each step, with the rank that was latest in it.
pub fn stragglers(trace: &Trace, by_collective: bool) -> Result<Frame> {
    let mut rows = Vec::new();
    each_step(trace, by_collective, |step, shares| {
        let waited: f64 = shares.iter().map(|share| share.wait_ns as f64).sum();
        let latest = shares.iter().max_by_key(|share| (share.late_ns, share.worst));
        rows.extend(latest.map(|&latest| (step, latest, waited / shares.len() as f64)));
    })?;
    Ok(Frame::of(&rows)
        .cells("step", |row| row.0.index)
        .cells("start_ns", |row| row.0.start_ns)
        .cells("end_ns", |row| row.0.end_ns)
        .cells("late_rank", |row| row.1.rank)
        .cells("late_ns", |row| row.1.late_ns)
        .cells("mean_wait_ns", |row| row.2)
        .cells("collective_count", |row| row.0.count)
        .cells("name", |row| row.1.worst.map(|worst| worst.1))
        .cells("warmup", |row| row.0.warmup)
        .done())
}

/// A row for each step and rank.
pub fn rank_steps(trace: &Trace, by_collective: bool) -> Result<Frame> {
    let mut rows = Vec::new();
    each_step(trace, by_collective, |step, shares| rows.extend(shares.iter().map(|&s| (step, s))))?;
    Ok(Frame::of(&rows)
        .cells("step", |row| row.0.index)
        .cells("start_ns", |row| row.0.start_ns)
        .cells("end_ns", |row| row.0.end_ns)
        .cells("rank", |row| row.1.rank)
        .cells("wait_ns", |row| row.1.wait_ns)
        .cells("late_ns", |row| row.1.late_ns)
        .done())
}
