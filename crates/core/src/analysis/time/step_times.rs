//! When each step ran on one GPU, and the work that it launched there.

use crate::model::{Launch, Step, Union};

#[derive(Clone, Copy)]
struct Tally {
    start_ns: i64,
    last_kernel_end_ns: i64,
    /// When the work that came after it began.
    followed_ns: i64,
    busy: Union,
    kernel_count: u32,
    /// Whether any of its work was not timed.
    untimed: bool,
}

/// A step on one GPU. It runs from where the one before it ends, so it may lag behind the host.
#[derive(Clone, Copy)]
pub struct GpuStep {
    pub step: Step,
    pub start_ns: i64,
    pub end_ns: i64,
    /// Its kernels, and the wall time for which its work ran.
    pub work: Option<(i64, i64)>,
}

#[derive(Default)]
pub struct StepTimes {
    tallies: Vec<Option<Tally>>,
    last: Option<usize>,
}

impl StepTimes {
    /// The launches must be of one step, and only the first may follow unknown time.
    pub fn add_all(&mut self, launches: &[Launch], steps: &[Step]) {
        if self.last != launches[0].step || launches[0].unknown_ns > 0 {
            self.enter(&launches[0], steps);
        }
        let Some(tally) = self.last.and_then(|at| self.tallies[at].as_mut()) else { return };
        *tally = launches.iter().fold(*tally, |mut tally, Launch { work, .. }| {
            tally.busy.add(work.start_ns, work.end_ns);
            if work.is_kernel {
                tally.kernel_count = tally.kernel_count.saturating_add(1);
                tally.last_kernel_end_ns = tally.last_kernel_end_ns.max(work.end_ns);
            }
            tally
        });
    }

    fn enter(&mut self, launch: &Launch, steps: &[Step]) {
        let (now_ns, unknown) = (launch.work.start_ns, launch.unknown_ns > 0);
        self.tallies.resize(steps.len(), None);
        if let Some(at) = std::mem::replace(&mut self.last, launch.step)
            && let Some(tally) = &mut self.tallies[at]
        {
            tally.followed_ns = if launch.step == Some(at) { i64::MAX } else { now_ns };
            // Unrecorded time fills a whole gap, and begins where the step's own work ends.
            let partly = launch.unknown_ns < launch.gap_ns || steps[at].end_ns > launch.launched_ns;
            tally.untimed |= unknown && partly && now_ns - launch.unknown_ns < steps[at].end_ns;
        }
        if let Some(at) = launch.step {
            // Before the first work that was recorded, only the host's own delay is known.
            let first =
                launch.since_ns == i64::MIN || (unknown && launch.unknown_ns == launch.gap_ns);
            let delay_ns = if first { (now_ns - launch.launched_ns).max(0) } else { 0 };
            let start_ns =
                (steps[at].start_ns + delay_ns).clamp(launch.since_ns.min(now_ns), now_ns);
            self.tallies[at]
                .get_or_insert(Tally {
                    start_ns,
                    last_kernel_end_ns: i64::MIN,
                    followed_ns: i64::MAX,
                    busy: Union::default(),
                    kernel_count: 0,
                    untimed: unknown
                        && at > 0
                        && steps[at - 1].end_ns == steps[at].start_ns
                        && steps[at].start_ns < launch.launched_ns,
                })
                .followed_ns = i64::MAX;
        }
    }

    /// The steps that gave this GPU any work.
    pub fn rows(&self, steps: &[Step]) -> Vec<GpuStep> {
        let (mut rows, mut earliest_ns) = (Vec::<GpuStep>::new(), i64::MIN);
        for (&step, tally) in steps.iter().zip(&self.tallies) {
            let Some(tally) = tally else { continue };
            // An upload on another stream may start while earlier steps still run.
            let start_ns = tally.start_ns.max(earliest_ns);
            earliest_ns = tally.last_kernel_end_ns.max(start_ns);
            if let Some(last) = rows.last_mut() {
                let adjacent = last.step.end_ns == step.start_ns;
                last.end_ns = if adjacent { start_ns } else { last.end_ns.min(start_ns) };
            }
            let end_ns = step.end_ns.min(tally.followed_ns).max(tally.busy.end_ns).max(start_ns);
            let work = (!tally.untimed).then_some((tally.kernel_count.into(), tally.busy.total_ns));
            rows.push(GpuStep { step, start_ns, end_ns, work });
        }
        rows
    }
}
