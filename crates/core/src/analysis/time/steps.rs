//! The steps of each GPU: one by one, summarised, and broken down.

use std::collections::BTreeMap;

use super::Gpu;
use super::idle::Cause;
use super::step_times::GpuStep;
use crate::analysis::energy::{self, StepMeter};
use crate::analysis::memory::peaks_between;
use crate::analysis::pass::{self, Rank};
use crate::frame::Builder;
use crate::model::{Category, Phase, Step, began_ns};
use crate::threads::par_concat;
use crate::{Frame, Result, Selection, Trace};

/// The steps of one rank and device.
struct Steps {
    rank: i64,
    device: Option<i64>,
    rows: Vec<GpuStep>,
    joules: Vec<Option<f64>>,
}

fn of_ranks(trace: &Trace, ranks: Vec<i64>) -> Result<Vec<Steps>> {
    let meter = StepMeter::read(trace, &ranks)?;
    let mut found = Vec::new();
    for rank in ranks {
        let Rank { steps, gpus, .. } = &*pass::of_rank(trace, rank)?;
        found.extend(gpus.iter().map(|gpu| ((rank, gpu.device), gpu.steps.rows(steps))));
        let message =
            "the job is aperiodic: it marks no steps, and its kernels come in no repeating order";
        let aperiodic = steps.is_empty() && !gpus.is_empty();
        trace.note(gpuscope_format::word::INFO, rank, "aperiodic", aperiodic.into(), message);
    }
    if found.is_empty() {
        let row = |(start_ns, end_ns)| GpuStep {
            step: Step { start_ns, end_ns, ..Step::default() },
            start_ns,
            end_ns,
            work: None,
        };
        let periods = meter.periods(trace).into_iter();
        found.extend(periods.map(|(place, spans)| (place, spans.into_iter().map(row).collect())));
    }
    let measured = |((rank, device), rows): (_, Vec<GpuStep>)| {
        let joules =
            meter.joules((rank, device), rows.iter().map(|row| (row.start_ns, row.end_ns)));
        Steps { rank, device, rows, joules }
    };
    Ok(found.into_iter().map(measured).collect())
}

fn all(trace: &Trace) -> Result<Vec<Steps>> {
    let mut found = par_concat(energy::sharing(trace)?, |ranks| of_ranks(trace, ranks))?;
    found.sort_by_key(|steps| (steps.rank, steps.device));
    Ok(found)
}

/// A row for each step on each rank and device. An aperiodic job has none, and a diagnostic.
pub fn iterations(trace: &Trace) -> Result<Frame> {
    let found = all(trace)?;
    if found.is_empty() {
        return Err(
            trace.missing("kernels or usable power readings", "Record with `gpuscope record`.")
        );
    }
    let mut rows = Vec::new();
    for steps in found.iter().filter(|steps| !steps.rows.is_empty()) {
        // Memory is allocated in the host's time.
        let mut edges_ns: Vec<i64> = steps.rows.iter().map(|row| row.step.start_ns).collect();
        edges_ns.extend(steps.rows.last().map(|last| last.end_ns.max(last.step.end_ns)));
        let peaks = peaks_between(trace, steps.rank, steps.device, &edges_ns)?;
        rows.extend(
            steps.rows.iter().enumerate().map(|(at, row)| {
                (steps, at, row, steps.joules[at], peaks.get(at).copied().flatten())
            }),
        );
    }
    let seconds =
        |row: &GpuStep| Some((row.end_ns - row.start_ns) as f64 / 1e9).filter(|&s| s > 0.0);
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0.rank)
        .cells("device", |row| row.0.device)
        .cells("iteration", |row| row.1 as i64)
        .cells("start_ns", |row| row.2.start_ns)
        .cells("end_ns", |row| row.2.end_ns)
        .cells("duration_ns", |row| row.2.end_ns - row.2.start_ns)
        .cells("kernel_count", |row| row.2.work.map(|work| work.0))
        .cells("gpu_ns", |row| row.2.work.map(|work| work.1))
        .cells("energy_j", |row| row.3)
        .cells("mean_power_w", |row| Some(row.3? / seconds(row.2)?))
        .cells("edp_js", |row| Some(row.3? * seconds(row.2)?))
        .cells("peak_allocated_bytes", |row| row.4)
        .text("phase", |row| row.2.step.phase.name())
        .cells("tokens", |row| row.2.step.tokens.map(i64::from))
        .cells("warmup", |row| row.2.step.warmup)
        .done())
}

fn mean(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let (sum, count) = values.flatten().fold((0.0, 0.0), |(sum, count), v| (sum + v, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// The steps of one phase on one GPU that come after warm-up.
struct Summary<'a> {
    steps: &'a Steps,
    gpu: Option<&'a Gpu>,
    phase: Phase,
    /// Their positions, from the shortest step to the longest.
    chosen: Vec<usize>,
}

impl Summary<'_> {
    fn duration_ns(&self, at: usize) -> i64 {
        self.steps.rows[at].end_ns - self.steps.rows[at].start_ns
    }

    fn mean(&self, get: impl Fn(&GpuStep) -> Option<i64>) -> Option<f64> {
        mean(self.chosen.iter().map(|&at| Some(get(&self.steps.rows[at])? as f64)))
    }

    fn median_ns(&self) -> f64 {
        let middle = [self.chosen.len() - 1, self.chosen.len()].map(|twice| self.chosen[twice / 2]);
        middle.map(|at| self.duration_ns(at) as f64).iter().sum::<f64>() / 2.0
    }

    /// The mean time of each category of work, and of each cause of waiting.
    fn parts(&self) -> Vec<(bool, String, f64)> {
        let Some(gpu) = self.gpu else { return Vec::new() };
        let (times, mut causes) = (gpu.times.get(Some(self.phase)), BTreeMap::<Cause, i64>::new());
        for ((cause, _), tally) in gpu.causes.of_phase(Some(self.phase)) {
            *causes.entry(cause).or_default() += tally.idle_ns;
        }
        // A step may begin before the GPU's first work, or end after its last.
        let total_ns =
            self.chosen.iter().map(|&at| self.duration_ns(at)).fold(0, i64::saturating_add);
        let known_ns = times.busy_ns + times.unknown_ns + causes.values().sum::<i64>();
        *causes.entry(Cause::Host).or_default() += (total_ns - known_ns).max(0);
        let work =
            Category::ALL.map(|category| (true, category.name(), times.of_category(category)));
        let waits = causes.into_iter().map(|(cause, ns)| (false, cause.name(), ns));
        let mut parts: Vec<_> = work.into_iter().chain(waits).filter(|part| part.2 > 0).collect();
        parts.sort_by_key(|part| (!part.0, -part.2));
        parts
            .into_iter()
            .map(|(is_work, name, ns)| (is_work, name, ns as f64 / self.chosen.len() as f64))
            .collect()
    }
}

fn summarised(trace: &Trace, frame: impl Fn(&[Summary]) -> Frame) -> Result<Frame> {
    let (found, ranks, mut rows) = (all(trace)?, pass::ranks(trace)?, Vec::new());
    let gpus: BTreeMap<_, _> =
        pass::gpus(&ranks).map(|(rank, gpu)| ((rank, gpu.device), gpu)).collect();
    for (steps, phase) in found.iter().flat_map(|steps| Phase::ALL.map(|phase| (steps, phase))) {
        let counts =
            |at: &usize| steps.rows[*at].step.is_steady() && steps.rows[*at].step.phase == phase;
        let mut chosen: Vec<usize> = (0..steps.rows.len()).filter(counts).collect();
        chosen.sort_unstable_by_key(|&at| steps.rows[at].end_ns - steps.rows[at].start_ns);
        let gpu = gpus.get(&(steps.rank, steps.device)).copied();
        rows.extend((!chosen.is_empty()).then_some(Summary { steps, gpu, phase, chosen }));
    }
    Ok(frame(&rows))
}

fn keyed<'a, R>(rows: &'a [R], summary: impl Fn(&R) -> &Summary) -> Builder<'a, R> {
    Frame::of(rows)
        .cells("rank", |row| summary(row).steps.rank)
        .cells("device", |row| summary(row).steps.device)
        .text("phase", |row| summary(row).phase.name())
}

/// A row for each rank, device and phase, with the figures of one step after warm-up.
pub fn step_summary(trace: &Trace) -> Result<Frame> {
    let startup_ns = |row: &Summary| {
        let first = row.steps.rows.iter().find(|row| row.step.is_steady())?;
        let own = trace.select(Selection { ranks: Some(vec![row.steps.rank]), ..Selection::ALL });
        let began_ns = own.span()?.0.max(began_ns(trace, row.steps.rank).ok()??);
        Some((first.start_ns - began_ns).max(0))
    };
    let waiting_ns = |row: &Summary| {
        row.parts().iter().filter(|part| !part.0).map(|part| part.2).fold(0.0, |a, b| a + b)
    };
    summarised(trace, |rows| {
        keyed(rows, |row| row)
            .cells("count", |row| row.chosen.len() as i64)
            .cells("mean_ns", |row| row.mean(|step| Some(step.end_ns - step.start_ns)))
            .cells("median_ns", Summary::median_ns)
            .cells("max_ns", |row| row.duration_ns(row.chosen[row.chosen.len() - 1]))
            .cells("gpu_ns", |row| row.mean(|step| Some(step.work?.1)))
            .cells("idle_ns", |row| row.gpu.map(|_| waiting_ns(row)))
            .cells("kernel_count", |row| row.mean(|step| Some(step.work?.0)))
            .cells("startup_ns", startup_ns)
            .cells("end_ns", |row| row.chosen.iter().map(|&at| row.steps.rows[at].end_ns).max())
            .cells("energy_j", |row| mean(row.chosen.iter().map(|&at| row.steps.joules[at])))
            .cells("tokens", |row| row.mean(|step| step.step.tokens.map(i64::from)))
            .done()
    })
}

/// A row for each rank, device, phase and part of its mean step.
pub fn step_breakdown(trace: &Trace) -> Result<Frame> {
    summarised(trace, |rows| {
        let parts =
            rows.iter().flat_map(|row| row.parts().into_iter().map(move |part| (row, part)));
        keyed(&parts.collect::<Vec<_>>(), |row| row.0)
            .text("kind", |row| if row.1.0 { "gpu" } else { "waiting" }.to_owned())
            .text("name", |row| row.1.1.clone())
            .cells("time_ns", |row| row.1.2)
            .done()
    })
}
