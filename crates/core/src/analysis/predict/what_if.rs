//! Chooses a few steps to stand for all, and replays them with some fixes.

use std::ops::Range;

use foldhash::HashMap;
use gpuscope_format::schema::kernels;

use super::dependencies::{add_steps, adjoin};
use super::edits::{Edit, Remaining};
use super::graph::{Cost, Edge, Graph, Lateness};
use crate::analysis::ranks::{Arrival, for_each_collective, least_waiting};
use crate::model::{Step, steps};
use crate::{Frame, Result, Trace, Window};

/// About this many kernels are replayed, over all ranks, unless that is less than a few steps.
const KERNELS: usize = 1 << 15;
const MOST_RANKS: usize = 8;
/// There are about this many windows, and at most twice as many.
const WINDOWS: usize = 6;
/// Windows whose steps differ by less than this factor are alike.
const ALIKE: f64 = 1.15;

/// Runs of at most `most` steps, each with the time that it stands for. Steps of every length
/// are among them, so that a rare stall is.
fn windows(steps: &[Step], most: usize, count: usize) -> Vec<(Range<usize>, f64)> {
    let (mut all, mut at) = (Vec::new(), 0);
    for run in steps.chunk_by(adjoin).flat_map(|run| run.chunks(most)) {
        let length_ns = run.iter().map(|step| (step.end_ns - step.start_ns) as f64).sum();
        all.extend(run[0].is_steady().then(|| (at..at + run.len(), length_ns)));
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
    let lateness = |one: &Arrival, less_ns: i64, unseen_ns| Lateness {
        rank: one.rank,
        after_all_ns: waits_ns.get(1).map_or(0, |next_ns| next_ns - one.wait_ns - less_ns).max(0),
        after_mean_ns: (mean_ns - one.wait_ns - less_ns).max(0),
        unseen_ns,
    };
    for &(start, own) in &present {
        let arrival = |&(from, one): &(usize, Arrival)| Edge {
            from,
            delay_ns: graph.times_ns[start + 1] - one.start_ns - (one.wait_ns - unseen_ns),
            cost: Cost::Arrival(lateness(&one, 0, unseen_ns)),
        };
        graph.edges[start + 1] = present.iter().map(arrival).collect();
        // As far as the launch itself was late, the host too would have gone on sooner.
        let call = graph.edges[start][0].from;
        let late = lateness(&own, own.start_ns - graph.times_ns[call], 0);
        let returns =
            |edge: &&mut Edge| edge.from == call && matches!(edge.cost, Cost::Host { .. });
        if late.after_mean_ns > 0
            && let Some(edge) = graph.edges[start + 2..].iter_mut().flatten().find(returns)
        {
            edge.cost = Cost::Arrival(late);
        }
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
                marks.extend(add_steps(&mut graph, trace, *rank, all, own)?);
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
