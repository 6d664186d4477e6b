//! The GPU's work by operator. The models of FLOPs and bytes are Python's, in `_analysis/operators`.

mod tally;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::StrId;
use rayon::prelude::*;

use self::tally::Row;
pub(super) use self::tally::{OperatorScan, OperatorWork};
use super::energy::WorkClass;
use super::memory::sites::Sites;
use super::pass;
use crate::analysis::host::Location;
use crate::model::{self, Category, Launch, Operator, Pass};
use crate::{ByName, Frame, Result, Trace};

/// The one pass tallies operators only if they have shapes, since a report needs no others.
fn of_rank(trace: &Trace, rank: i64) -> Result<Arc<OperatorWork>> {
    if model::has_shapes(trace)
        && let Some(work) = &pass::of_rank(trace, rank)?.operators
    {
        return Ok(work.clone());
    }
    trace.memo(&format!("operator work {rank}"), || {
        let mut scan = OperatorScan::new(trace, rank)?;
        model::for_each(trace, rank, |launch: &Launch| scan.add(launch))?;
        scan.finish()
    })
}

struct Line<'a> {
    rank: i64,
    work: &'a OperatorWork,
    row: &'a Row,
    operator: Operator,
    /// By the kernel's name alone, and by its operator.
    categories: [Category; 2],
}

/// A row for each position in each distinct sequence of a step's launches, and for each other kind
/// of launch. Unless `always`, a trace with no shapes has none.
pub fn operator_launches(trace: &Trace, always: bool) -> Result<Frame> {
    let strings = trace.strings();
    let ranks = if always || model::has_shapes(trace) { trace.ranks() } else { Vec::new() };
    let found = ranks.par_iter().map(|&rank| of_rank(trace, rank)).collect::<Result<Vec<_>>>()?;
    let (mut lines, mut decided) = (Vec::new(), HashMap::default());
    for (&rank, work) in ranks.iter().zip(&found) {
        let (sample, mut by_name) = (model::sample(trace, rank)?, ByName::default());
        for row in &work.rows {
            let operator =
                row.key.operator.map_or_else(Operator::default, |at| *work.operators.get(at));
            let name = row.key.name;
            let [own, usual] = *by_name.get_or(name, || match row.key.is_kernel {
                true => [Category::of_kernel(strings.get(name)), sample.category(name, strings)],
                false => [Category::Copy; 2],
            });
            let decided = decided.entry((operator.name, operator.pass));
            let categories =
                [own, usual.under(*decided.or_insert_with(|| operator.category(strings)))];
            lines.push(Line { rank, work, row, operator, categories });
        }
    }
    let any_stack = lines.iter().any(|line| line.operator.source.stack.is_some());
    let sites = any_stack.then(|| Sites::of(trace)).transpose()?;
    let site = |line: &Line| {
        let source = line.operator.source;
        let of_stack = source.stack.and_then(|stack| sites.as_ref()?.call_site(line.rank, stack));
        let named = || Some(Location::parse(strings.get(source.function?)));
        of_stack.or_else(|| Some(named().filter(|place| place.line.is_some())?.describe()))
    };
    let path = |line: &Line, module: Option<u32>| Some(line.work.operators.path(module?, strings));
    let class = |line: &Line| WorkClass::of(line.rank, &line.row.typical);
    Ok(Frame::of(&lines)
        .cells("rank", |line| line.rank)
        .cells("device", |line| line.row.key.device)
        .cells("steady", |line| line.row.key.phase.is_some())
        .text("phase", |line| line.row.key.phase?.name())
        .cells("variant", |line| line.row.place.map(|place| place.0 as i64))
        .cells("position", |line| line.row.place.map(|place| place.1 as i64))
        .cells("complete", |line| line.row.key.complete)
        .cells("step_count", |line| line.row.steps)
        .cells("kernel", |line| line.row.key.name)
        .cells("is_kernel", |line| line.row.key.is_kernel)
        .text("kernel_category", |line| line.categories[0].name())
        .text("category", |line| line.categories[1].name())
        .cells("launch_count", |line| line.row.launches)
        .cells("gpu_ns", |line| line.row.total_ns)
        .cells("seen_ns", |line| line.row.seen_ns)
        .cells("count", |line| line.row.calls)
        .cells("name", |line| line.operator.name)
        .cells("outer", |line| line.operator.outer)
        .cells("shapes", |line| line.operator.shapes)
        .cells("dtypes", |line| line.operator.dtypes)
        .cells("arguments", |line| line.operator.arguments)
        .text("module", |line| path(line, line.operator.source.module))
        .text("entered", |line| path(line, line.row.key.entered))
        .text("call_site", site)
        .cells("backward", |line| matches!(line.operator.pass, Pass::Backward | Pass::Recomputed))
        .cells("recomputed", |line| line.operator.pass == Pass::Recomputed)
        .cells("inside_ns", |line| line.row.inside_ns)
        .cells("work_class", |line| class(line).number())
        .cells("work_size", |line| i64::from(class(line).size()))
        .done())
}

/// The columns `category` and `operator` for some kernels: the operator with most of each one's time.
pub(super) fn of_kernels(trace: &Trace, kernels: &[StrId]) -> Result<Frame> {
    let (strings, ranks) = (trace.strings(), trace.ranks());
    let samples = ranks.par_iter().map(|&rank| model::sample(trace, rank));
    let mut times = ByName::<(usize, BTreeMap<StrId, i64>)>::default();
    let samples = samples.collect::<Result<Vec<_>>>()?;
    for (at, sample) in samples.iter().enumerate() {
        for (kernel, operator, ns) in sample.times() {
            let total =
                times.get_or(kernel, || (at, BTreeMap::new())).1.entry(operator).or_default();
            *total = total.saturating_add(ns);
        }
    }
    let category = |&kernel: &StrId| match times.get(kernel) {
        Some(found) => samples[found.0].category(kernel, strings).name(),
        None => Category::of_kernel(strings.get(kernel)).name(),
    };
    let operator = |&kernel: &StrId| Some(*times.get(kernel)?.1.iter().max_by_key(|one| one.1)?.0);
    Ok(Frame::of(kernels).text("category", category).cells("operator", operator).done())
}
