//! Steps from the ranges with which a job, its framework or a profiler marks them.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuscope_format::marks::{Label, Source, label, stem};
use gpuscope_format::schema::kernels;
use gpuscope_format::schema::ranges::{self, col};
use gpuscope_format::{Batch, word};

use super::{MOST_STEPS, Phase, Step, median};
use crate::{Result, Trace, Window};

/// No forward and backward pass is missed between two optimizers that are this close.
const CLOSE_NS: i64 = 1_000_000;

/// The marks of each sort and stem, in order, with none inside another.
fn read(trace: &Trace, rank: i64) -> Result<Vec<(Source, Vec<Step>)>> {
    let labels = trace
        .whole()
        .memo("step labels", || Ok(trace.strings().iter().map(label).collect::<Arc<[_]>>()))?;
    if labels.iter().all(Option::is_none) {
        return Ok(Vec::new());
    }
    let is_mark = {
        let labels = Arc::clone(&*labels);
        move |batch: &Batch, row: usize| labels[batch.columns[col::name][row] as usize].is_some()
    };
    let scan = trace.scan(ranges::TABLE, &[col::end_ns, col::name, col::kind]).filter(is_mark);
    let scan = scan.unsampled();
    let mut rows = scan.ordered(rank).rows();
    let mut found = BTreeMap::<_, Vec<Step>>::new();
    while let Some(ranges::Row { start_ns, end_ns, name, kind, .. }) = rows.next_until(i64::MAX)? {
        let Some(Label { source, phase, tokens }) = labels[name.0 as usize] else { continue };
        let by_stem = source == Source::Named;
        let stem = if by_stem { stem(trace.strings().get(name)) } else { "" };
        let selected = trace.window().start_ns <= start_ns && end_ns <= trace.window().end_ns;
        // A Python function or a module may be called `step` too.
        if selected && kind.is_none_or(|kind| kind == word::ANNOTATION || kind == word::OPERATOR) {
            let marks = found.entry((source, stem)).or_default();
            let apart = marks.last().is_none_or(|last| {
                last.start_ns < start_ns && last.end_ns <= start_ns + (end_ns - start_ns) / 2
            });
            if apart && marks.len() <= MOST_STEPS {
                marks.push(Step { start_ns, end_ns, tokens, phase, ..Step::default() });
            }
        }
    }
    Ok(found.into_iter().map(|((source, _), marks)| (source, marks)).collect())
}

pub(super) fn steps(trace: &Trace, rank: i64, windows: &[Window]) -> Result<Vec<Step>> {
    let found = read(trace, rank)?;
    let total_ns = |marks: &[Step]| marks.iter().map(Step::length_ns).fold(0, i64::saturating_add);
    let best = found.iter().min_by_key(|(source, marks)| (*source, -total_ns(marks)));
    let Some((source, marks)) = best else { return Ok(Vec::new()) };
    let trains = found.iter().any(|found| found.0 == Source::Optimizer);

    let window = |mark: &Step| windows.partition_point(|w| w.start_ns < mark.end_ns).max(1) - 1;
    let is_continuous = crate::model::is_continuous(trace, rank)?;
    let mut steps = Vec::with_capacity(marks.len());
    for marks in marks.chunk_by(|a, b| window(a) == window(b)) {
        let recorded = windows.get(window(&marks[0])).copied().unwrap_or(Window::ALL);
        let span_ns = marks[marks.len() - 1].end_ns - marks[0].start_ns;
        // A range named `step` that is a small part of the loop is the optimizer's.
        let small = *source == Source::Named && (1..span_ns / 2).contains(&total_ns(marks));
        match small || *source == Source::Optimizer {
            true => steps.extend(ending_at(marks, recorded.intersect(trace.window()).start_ns)),
            false => {
                let mut own = starting_at(marks);
                // The GPU's wait at the end of a window is unknown, like that at its start.
                if let [_, _, .., last] = &mut own[..] {
                    last.warmup = is_continuous;
                }
                steps.extend(own);
            }
        }
    }
    for step in steps.iter_mut().filter(|step| trains && step.phase == Phase::Unlabelled) {
        step.phase = Phase::Train;
    }
    if *source == Source::Optimizer && only_warm_up(trace, rank, &steps)? {
        steps.clear();
    }
    Ok(steps)
}

/// An optimizer that is compiled, or captured in a graph, makes no marks from then on.
fn only_warm_up(trace: &Trace, rank: i64, marked: &[Step]) -> Result<bool> {
    let Some(last) = marked.last() else { return Ok(false) };
    let all = trace.scan(kernels::TABLE, &[]).rank(rank);
    let later = Window { start_ns: last.end_ns, ..trace.window() };
    if 2 * all.clone().window(later).most_rows() <= all.most_rows() {
        return Ok(false);
    }
    let is_later = |step: &&Step| {
        step.start_ns >= last.end_ns && matches!(step.phase, Phase::Train | Phase::Unlabelled)
    };
    Ok(super::unmarked::steps(trace, rank)?.iter().filter(is_later).count() > marked.len())
}

/// Each step lasts until the next begins, so that it holds what the loop does between its marks.
fn starting_at(marks: &[Step]) -> Vec<Step> {
    let mut steps = marks.to_vec();
    (1..steps.len()).for_each(|next| steps[next - 1].end_ns = steps[next].start_ns);
    // A mark with no length does not say when the last step ends.
    steps.pop_if(|last| last.length_ns() == 0);
    steps
}

fn ending_at(marks: &[Step], recorded_from_ns: i64) -> Vec<Step> {
    // Optimizers that follow each other closely end one step together.
    let mut spacings: Vec<i64> = marks.windows(2).map(|p| p[1].start_ns - p[0].end_ns).collect();
    spacings.sort_unstable();
    let close_ns = spacings.get(spacings.len() * 3 / 4).map_or(0, |usual| usual / 10);
    let together = |a: &Step, b: &Step| b.start_ns - a.end_ns < close_ns.min(CLOSE_NS);
    let mut steps: Vec<Step> = marks.chunk_by(together).map(|same| same[same.len() - 1]).collect();
    let first_ns = steps[0].start_ns;
    steps[0].start_ns = recorded_from_ns.min(first_ns);
    (1..steps.len()).for_each(|next| steps[next].start_ns = steps[next - 1].end_ns);
    // Nothing marks where start-up ends, so a long first step is given the usual length.
    let usual_ns = median(steps[1..].iter().map(Step::length_ns));
    if let Some(usual_ns) = usual_ns.filter(|&usual_ns| steps[0].length_ns() / 2 > usual_ns) {
        (steps[0].start_ns, steps[0].warmup) = ((first_ns - usual_ns).max(steps[0].start_ns), true);
    }
    steps
}
