//! The turns of a job's main loop: optimizer steps, tokens or a solver's iterations.
//!
//! A step is a span of the host's time, and its work is whatever was launched in that span, on any
//! thread. The job's own marks give the steps, and without marks the order of its launches does.

mod marks;
mod period;
mod sequence;
mod shapes;
mod unmarked;

use std::sync::Arc;

pub use gpuscope_format::marks::Phase;
use gpuscope_format::word;

use crate::threads::par_concat;
use crate::{Frame, Result, Trace};

/// Later turns of a loop are not listed, so that memory stays bounded.
const MOST_STEPS: usize = 1 << 20;
/// A first step is warm-up if it takes this many times as long as the median.
const WARMUP_RATIO: f64 = 1.5;
/// Compilers and CUDA graphs warm up within this many steps, not all of which are slow.
const WARMUP_STEPS: usize = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    pub start_ns: i64,
    pub end_ns: i64,
    pub tokens: Option<u32>,
    pub phase: Phase,
    pub warmup: bool,
    /// Whether `--separate-energy` delayed its launches.
    pub paced: bool,
}

impl Step {
    /// Whether it shows the job at its own usual pace.
    #[inline]
    pub fn is_steady(&self) -> bool {
        !self.warmup && !self.paced
    }

    #[inline]
    pub(super) fn holds(&self, time_ns: i64) -> bool {
        (self.start_ns..self.end_ns).contains(&time_ns)
    }

    fn length_ns(&self) -> i64 {
        self.end_ns.saturating_sub(self.start_ns)
    }
}

/// The lower median.
pub fn median(values: impl Iterator<Item = i64>) -> Option<i64> {
    let mut values: Vec<i64> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}

/// A rank's steps, in order and apart. A job with no loop has none.
pub fn steps(trace: &Trace, rank: i64) -> Result<Arc<Vec<Step>>> {
    trace.memo(&format!("steps {rank}"), || {
        let windows = super::windows(trace, rank)?;
        let mut steps = marks::steps(trace, rank, &windows)?;
        if steps.is_empty() {
            steps = unmarked::steps(trace, rank)?;
            // A turn that spans unrecorded time is the pieces of two.
            let window = |ns| windows.partition_point(|window| window.start_ns <= ns).max(1);
            for step in &mut steps {
                if window(step.start_ns) != window(step.end_ns) {
                    step.end_ns = windows[window(step.start_ns) - 1].end_ns;
                }
            }
        }
        let message = format!("only the first {MOST_STEPS} turns of the loop count as steps");
        trace.note(word::INFO, rank, "step-limit", (steps.len() >= MOST_STEPS).into(), &message);
        steps.truncate(MOST_STEPS);
        steps.shrink_to_fit();
        shapes::label(trace, rank, &mut steps)?;
        let unpaced_ns = unpaced_until(trace, &[rank])?;
        steps.iter_mut().for_each(|step| step.paced = step.end_ns > unpaced_ns);
        Phase::ALL.into_iter().for_each(|phase| find_warmup(&mut steps, phase));
        if super::is_continuous(trace, rank)? {
            // A window's first step pays for starting CUPTI, and the GPU's wait for it is unknown.
            let window = |step: &Step| windows.partition_point(|it| it.start_ns < step.end_ns);
            steps.chunk_by_mut(|a, b| window(a) == window(b)).for_each(|own| own[0].warmup = true);
        }
        Ok(steps)
    })
}

/// A row for each rank, with the number of its steps.
pub fn step_counts(trace: &Trace) -> Result<Frame> {
    let counts = par_concat(trace.ranks(), |rank| Ok(vec![steps(trace, rank)?.len() as i64]))?;
    Ok(Frame::of(&counts).cells("count", |&count| count).done())
}

fn find_warmup(steps: &mut [Step], phase: Phase) {
    let mut steps: Vec<_> =
        steps.iter_mut().filter(|step| step.phase == phase && !step.paced).collect();
    let Some(usual_ns) = median(steps.iter().map(|step| step.length_ns())) else { return };
    let is_slow = |at: &usize| steps[*at].length_ns() as f64 > WARMUP_RATIO * usual_ns as f64;
    let most = (steps.len() / 10).max(WARMUP_STEPS).min(steps.len() / 2);
    let first = (0..most.min(WARMUP_STEPS)).rfind(is_slow).map_or(0, |last| last + 1);
    let count = first + (first..most).take_while(is_slow).count();
    steps[..count].iter_mut().for_each(|step| step.warmup = true);
}

/// When `--separate-energy` began to delay launches. What follows is not the job's own pace.
pub fn unpaced_until(trace: &Trace, ranks: &[i64]) -> Result<i64> {
    let own = trace.metadata("paced_from_ns")?.into_iter().filter(|found| ranks.contains(&found.0));
    let times = own.filter_map(|(_, row)| trace.strings().get(row.value?).parse().ok());
    Ok(times.min().unwrap_or(i64::MAX))
}
