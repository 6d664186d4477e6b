//! The steps that are far slower than the median, and what differed in them.

use foldhash::HashMap;

use super::scan::{Cause, Stalls};
use super::with_cause;
use crate::analysis::pass;
use crate::analysis::time::GpuStep;
use crate::model::{Phase, median};
use crate::{Frame, Result, Trace};

/// With fewer steps, the median says little.
const FEWEST_STEPS: usize = 5;
/// A slow step is longer than the median by half, by this many median deviations, and by this time.
const DEVIATIONS: i64 = 8;
const LEAST_EXCESS_NS: i64 = 1_000_000;
/// A line is named if its extra idle time is at least one part in this many of the excess.
const EXPLAINS: i64 = 3;

struct Slow {
    iteration: usize,
    step: GpuStep,
    median_ns: i64,
    extra_gpu_ns: Option<i64>,
    /// The cause with the most idle time above what it has in other steps, and that time.
    cause: Option<(Cause, i64)>,
}

fn length_ns(step: &GpuStep) -> i64 {
    step.end_ns.saturating_sub(step.start_ns)
}

fn of_phase(steps: &[GpuStep], phase: Phase, stalls: Option<&Stalls>) -> Option<Vec<Slow>> {
    let is_chosen = |step: &GpuStep| step.step.phase == phase && step.step.is_steady();
    let chosen = steps.iter().enumerate().filter(|(_, step)| is_chosen(step));
    let count = Some(chosen.clone().count()).filter(|&count| count >= FEWEST_STEPS)?;
    let median_ns = median(chosen.clone().map(|(_, step)| length_ns(step)))?;
    let spread_ns = median(chosen.clone().map(|(_, step)| (length_ns(step) - median_ns).abs()))?;
    let gpu_ns = median(chosen.clone().filter_map(|(_, step)| Some(step.work?.1)));
    let least_ns = (median_ns / 2).max(spread_ns.saturating_mul(DEVIATIONS)).max(LEAST_EXCESS_NS);
    let slow: Vec<_> = chosen.filter(|(_, step)| length_ns(step) - median_ns >= least_ns).collect();

    let causes = |step: &GpuStep| {
        let (all, start_ns) = (stalls.map_or(&[][..], |it| &it.steps), step.step.start_ns);
        let from = all.partition_point(|row| row.0 < start_ns);
        all[from..].iter().take_while(move |row| row.0 == start_ns)
    };
    let mut elsewhere = HashMap::<Cause, i64>::default();
    for &(_, cause, ns) in slow.iter().flat_map(|(_, step)| causes(step)) {
        *elsewhere.entry(cause).or_insert(stalls?.causes[&cause].idle_ns) -= ns;
    }
    let others = (count - slow.len()).max(1) as i64;
    let row = |&(iteration, step): &(usize, &GpuStep)| {
        let extras = causes(step).map(|&(_, cause, ns)| (cause, ns - elsewhere[&cause] / others));
        let least_ns = (length_ns(step) - median_ns) / EXPLAINS;
        let cause = extras.max_by_key(|extra| extra.1).filter(|extra| extra.1 >= least_ns);
        let extra_gpu_ns = step.work.zip(gpu_ns).map(|(work, usual_ns)| work.1 - usual_ns);
        Slow { iteration, step: *step, median_ns, extra_gpu_ns, cause }
    };
    Some(slow.iter().map(row).collect())
}

/// A row for each slow step of each rank and device.
pub fn slow_steps(trace: &Trace) -> Result<Frame> {
    let (ranks, mut rows) = (pass::ranks(trace)?, Vec::new());
    for rank in &ranks {
        for gpu in &rank.gpus {
            let mut stalls = rank.host.iter().flat_map(|host| &host.gpus);
            let stalls = stalls.find(|it| it.device == gpu.device && !it.causes.is_empty());
            let steps = gpu.steps.rows(&rank.steps);
            let slow = Phase::ALL.into_iter().filter_map(|phase| of_phase(&steps, phase, stalls));
            rows.extend(slow.flatten().map(|slow| (&**rank, gpu.device, slow)));
        }
    }
    rows.sort_by_key(|row| (row.0.rank, row.1, row.2.iteration));
    let frame = Frame::of(&rows)
        .cells("rank", |row| row.0.rank)
        .cells("device", |row| row.1)
        .cells("iteration", |row| row.2.iteration as i64)
        .cells("start_ns", |row| row.2.step.start_ns)
        .cells("end_ns", |row| row.2.step.end_ns)
        .cells("duration_ns", |row| length_ns(&row.2.step))
        .cells("median_ns", |row| row.2.median_ns)
        .cells("extra_gpu_ns", |row| row.2.extra_gpu_ns)
        .cells("extra_idle_ns", |row| row.2.cause.map(|cause| cause.1));
    Ok(with_cause(frame, |row| Some((&row.0.host.as_ref()?.stacks, row.2.cause?.0))).done())
}
