//! Chooses a few steps to stand for all, and replays them.

use std::ops::Range;

use foldhash::HashMap;
use gpuscope_format::schema::kernels;

use super::super::pass;
use super::super::ranks::{Arrival, for_each_collective, least_waiting};
use super::dependencies::{Marks, add_steps};
use super::edits::{Edit, Remaining};
use super::graph::{Cost, Edge, Graph, Lateness};
use crate::model::{Step, steps};
use crate::{Frame, Result, Trace, Window};

/// About this many kernels are replayed, over all ranks, unless that is less than a few steps.
const KERNELS: usize = 1 << 15;
const MOST_RANKS: usize = 8;
/// There are about this many windows, and at most twice as many.
const WINDOWS: usize = 6;
/// Windows whose steps differ by less than this factor are alike.
const ALIKE: f64 = 1.15;

fn length_ns(steps: &[Step]) -> f64 {
    steps.iter().map(|step| (step.end_ns - step.start_ns) as f64).sum()
}

/// Whether one step follows another with no long pause, such as a server's wait for a request.
fn adjoin(first: &Step, second: &Step) -> bool {
    let is_near = 2 * (second.start_ns - first.end_ns) < first.end_ns - first.start_ns;
    first.is_steady() && second.is_steady() && is_near
}

/// Runs of at most `most` steps, each with the time that it stands for. Steps of every length
/// are among them, so that a rare stall is.
fn windows(steps: &[Step], most: usize, count: usize) -> Vec<(Range<usize>, f64)> {
    let (mut all, mut at) = (Vec::new(), 0);
    for run in steps.chunk_by(adjoin).flat_map(|run| run.chunks(most)) {
        all.extend(run[0].is_steady().then(|| (at..at + run.len(), length_ns(run))));
        at += run.len();
    }
    let mean_ns = |window: &(Range<usize>, f64)| window.1.max(1.0) / window.0.len() as f64;
    all.sort_by(|a, b| mean_ns(a).total_cmp(&mean_ns(b)));
    let (Some(least_ns), Some(most_ns)) = (all.first().map(mean_ns), all.last().map(mean_ns))
    else {
        return all;
    };
    let width = ALIKE.ln().max((most_ns / least_ns).ln() / count as f64);
    let class = |window: &_| ((mean_ns(window) / least_ns).ln() / width) as usize;
    let (total_ns, mut chosen) = (all.iter().map(|window| window.1).sum::<f64>(), Vec::new());
    for alike in all.chunk_by(|a, b| class(a) == class(b)) {
        let ns: f64 = alike.iter().map(|window| window.1).sum();
        let wanted = ((count as f64 * ns / total_ns).round() as usize).max(1);
        for part in alike.chunks(alike.len().div_ceil(wanted)) {
            chosen.push((part[part.len() / 2].0.clone(), part.iter().map(|it| it.1).sum()));
        }
    }
    chosen
}

/// Adds some of a rank's steps, led in by the one before them, or else by one of their own.
fn add_window(
    graph: &mut Graph,
    trace: &Trace,
    rank: i64,
    all: &[Step],
    mut chosen: Range<usize>,
) -> Result<Option<Marks>> {
    let has_earlier = chosen.start > 0 && adjoin(&all[chosen.start - 1], &all[chosen.start]);
    chosen.start -= usize::from(has_earlier);
    add_steps(graph, trace, rank, &all[chosen.clone()], has_earlier || chosen.len() > 3)
}

/// Lets each member of a collective end only after all have begun.
fn join_members(
    graph: &mut Graph,
    members: &[Arrival],
    starts: &HashMap<(i64, Option<i64>, i64), usize>,
) {
    let node = |one: &Arrival| Some((*starts.get(&(one.rank, one.device, one.start_ns))?, *one));
    let present: Vec<_> = members.iter().filter_map(node).collect();
    let Some(unseen_ns) = present.iter().map(|it| it.1.wait_ns).min() else { return };
    let mut waits_ns: Vec<_> = members.iter().map(|one| one.wait_ns).collect();
    waits_ns.sort_unstable();
    let mean_ns = waits_ns.iter().sum::<i64>() / waits_ns.len() as i64;
    for &(start, _) in &present {
        let arrival = |&(from, one): &(usize, Arrival)| Edge {
            from,
            delay_ns: graph.times_ns[start + 1] - one.start_ns - (one.wait_ns - unseen_ns),
            cost: Cost::Arrival(Lateness {
                rank: one.rank,
                after_all_ns: waits_ns.get(1).map_or(0, |next_ns| next_ns - one.wait_ns).max(0),
                after_mean_ns: (mean_ns - one.wait_ns).max(0),
                unseen_ns,
            }),
        };
        graph.edges[start + 1] = present.iter().map(arrival).collect();
    }
}

/// A row for each set of edits, with the `share` of the steps' time that it leaves. There are no
/// rows if the trace has no steps, or does not say which call launched each kernel.
pub fn what_if(trace: &Trace, scenarios: &[Vec<Edit>]) -> Result<Frame> {
    let several = trace.ranks().len() > 1;
    let alone = || trace.ranks().into_iter().map(|rank| (rank, 0)).collect();
    let mut ranks = Vec::new();
    for (rank, offset_ns) in if several { least_waiting(trace, MOST_RANKS)? } else { alone() } {
        ranks.push((rank, offset_ns, steps(trace, rank)?));
    }
    ranks.retain(|rank| rank.2.iter().any(Step::is_steady));
    let Some((rank, reference_ns, reference)) = ranks.first() else { return Ok(Frame::default()) };
    let kernels = trace.scan(kernels::TABLE, &[]).rank(*rank).most_rows() as usize;
    let affordable = KERNELS / ranks.len() / (kernels / reference.len()).max(1);
    let count = (affordable / 4).clamp(1, WINDOWS);
    let most = if reference.len() <= affordable { usize::MAX } else { (affordable / count).max(2) };
    let (mut left_ns, mut total_ns) = (vec![0.0; scenarios.len()], 0.0);
    for (chosen, weight_ns) in windows(reference, most, count) {
        let (mut graph, mut marks) = (Graph::default(), Vec::new());
        let (mut spans, mut starts) = (Vec::new(), HashMap::default());
        for (rank, offset_ns, all) in &ranks {
            let from = |ns: i64| {
                let ns = ns + offset_ns - reference_ns;
                all.partition_point(|step| step.start_ns.midpoint(step.end_ns) < ns)
            };
            let own =
                from(reference[chosen.start].start_ns)..from(reference[chosen.end - 1].end_ns);
            let first_task = graph.tasks.len();
            if !own.is_empty() {
                marks.extend(add_window(&mut graph, trace, *rank, all, own)?);
            }
            let tasks = graph.tasks[first_task..].iter().filter(|task| several && task.is_kernel);
            let times_ns = tasks.clone().map(|task| graph.times_ns[task.start]);
            let span = times_ns.clone().min().zip(times_ns.clone().max());
            spans.extend(span.map(|(start_ns, ns)| (*rank, Window { start_ns, end_ns: ns + 1 })));
            starts.extend(tasks.zip(times_ns).map(|(it, ns)| ((*rank, it.device, ns), it.start)));
        }
        if several {
            for_each_collective(trace, &spans, |all| join_members(&mut graph, all, &starts))?;
        }
        let order = graph.order();
        let length_ns = |edits: &[Edit]| {
            let remaining = Remaining::after(edits, &graph, trace.strings())?;
            let times_ns = graph.replay(&order, |edge| remaining.delay(edge));
            let each =
                marks.iter().map(|marks| (times_ns[marks.last] - times_ns[marks.first]) as f64);
            Ok::<_, crate::Error>(each.sum::<f64>())
        };
        let unchanged_ns = length_ns(&[])?;
        if unchanged_ns > 0.0 {
            total_ns += weight_ns;
            for (left_ns, edits) in left_ns.iter_mut().zip(scenarios) {
                *left_ns += weight_ns * (length_ns(edits)? / unchanged_ns).clamp(0.0, 1.0);
            }
        }
    }
    left_ns.retain(|_| total_ns > 0.0);
    Ok(Frame::of(&left_ns).cells("share", |ns| ns / total_ns).done())
}

/// The position of the step whose work has the GPU at a time.
fn step_on_gpu(trace: &Trace, rank: i64, all: &[Step], time_ns: i64) -> Result<Option<usize>> {
    let ranks = pass::ranks(trace)?;
    let gpus = ranks.iter().filter(|own| own.rank == rank).flat_map(|own| &own.gpus);
    let mut rows = gpus.take(1).flat_map(|gpu| gpu.steps.rows(all));
    let running = rows.find(|row| (row.start_ns..row.end_ns).contains(&time_ns));
    Ok(running.map(|row| all.partition_point(|step| step.start_ns < row.step.start_ns)))
}

/// A row for each part of the chain that ends the step at a time, in order. It is on the
/// first rank that has steps.
/// With no time it is a step of the median length.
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
    let marks = at.map(|at| add_window(&mut graph, trace, rank, &all, at..at + 1)).transpose()?;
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
