//! The chain of calls and work that decides when a step ends.

use super::dependencies::{Marks, add_steps};
use super::graph::{Cost, Edge, Graph};
use crate::analysis::pass;
use crate::model::{Step, steps};
use crate::{Frame, Result, Trace};

/// The position of the step whose work has the GPU at a time.
fn step_on_gpu(trace: &Trace, rank: i64, all: &[Step], time_ns: i64) -> Result<Option<usize>> {
    let found = pass::of_rank(trace, rank)?;
    let mut rows = found.gpus.iter().take(1).flat_map(|gpu| gpu.steps.rows(all));
    let running = rows.find(|row| (row.start_ns..row.end_ns).contains(&time_ns));
    Ok(running.map(|row| all.partition_point(|step| step.start_ns < row.step.start_ns)))
}

/// A row for each part of the chain that ends the step at a time, in order. It is on the
/// first rank that has steps. With no time it is a step of the median length.
pub fn critical_path(trace: &Trace, time_ns: Option<i64>) -> Result<Frame> {
    let has_steps = |&rank: &i64| !steps(trace, rank).is_ok_and(|all| all.is_empty());
    let rank = trace.ranks().into_iter().find(has_steps).unwrap_or_default();
    let all = steps(trace, rank)?;
    let mut steady: Vec<_> = (0..all.len()).filter(|&at| all[at].is_steady()).collect();
    steady.sort_by_key(|&at| all[at].end_ns - all[at].start_ns);
    let at = match time_ns {
        Some(ns) if !all.is_empty() => Some(all.partition_point(|it| it.start_ns <= ns).max(1) - 1),
        _ => steady.get(steady.len() / 2).copied(),
    };
    // The GPU may be steps behind the host, and then it is still at work on an earlier step.
    let running = time_ns.map(|ns| step_on_gpu(trace, rank, &all, ns)).transpose()?.flatten();
    let at = running.or(at);
    let mut graph = Graph::default();
    let marks = at.map(|at| add_steps(&mut graph, trace, rank, &all, at..at + 1)).transpose()?;
    let Some(Marks { first, last }) = marks.flatten() else {
        let how = "Record a loop with `gpuscope record`, or with PyTorch's profiler.";
        return Err(trace.missing("steps whose kernels have their launch calls", how));
    };
    let (from_ns, mut node, mut end_ns) = (graph.times_ns[first], last, graph.times_ns[last]);
    let mut rows: Vec<(i64, i64, &str, Option<usize>)> = Vec::new();
    let due_ns = |edge: &&Edge| graph.times_ns[edge.from] + edge.delay_ns;
    while let Some(edge) = graph.edges[node].iter().max_by_key(due_ns).filter(|_| end_ns > from_ns)
    {
        let start_ns = graph.times_ns[edge.from].clamp(from_ns, end_ns);
        let (kind, task) = match edge.cost {
            Cost::Run(task) if graph.tasks[task].is_kernel => ("kernel", Some(task)),
            Cost::Run(task) => ("copy", Some(task)),
            Cost::Host { .. } => ("host", None),
            _ => ("latency", None),
        };
        match rows.last_mut() {
            Some(later) if task.is_none() && later.2 == kind => later.0 = start_ns,
            _ => rows.extend((start_ns < end_ns).then_some((start_ns, end_ns, kind, task))),
        }
        (node, end_ns) = (edge.from, start_ns);
    }
    rows.reverse();
    let task = |task: Option<usize>| task.map(|task| &graph.tasks[task]);
    Ok(Frame::of(&rows)
        .cells("start_ns", |row| row.0)
        .cells("end_ns", |row| row.1)
        .text("kind", |row| row.2.to_owned())
        .cells("name", |row| Some(task(row.3)?.name))
        .cells("stream", |row| task(row.3)?.stream)
        .cells("device", |row| task(row.3)?.device)
        .cells("rank", |_| rank)
        .done())
}
