//! Where the time went.

pub mod batches;
mod gpu_time;
mod idle;
mod launch_bound;
mod launch_delays;
mod median;
mod ranges;
mod step_times;
mod steps;
pub mod summary;
mod transfers;

pub(super) use self::gpu_time::Gpu;
pub use self::gpu_time::{gpu_time, unsteady_kernels};
pub use self::idle::idle_causes;
pub(super) use self::idle::{DISPATCH_NS, SHORT_NS};
pub use self::launch_bound::launch_bound;
pub use self::launch_delays::launch_delays;
pub(super) use self::ranges::{RangeScan, RangeWork};
pub use self::ranges::{range_summary, range_times};
pub(super) use self::step_times::GpuStep;
pub use self::steps::{iterations, step_breakdown, step_summary};
pub use self::transfers::{host_copies, surrounded_kernels};
use crate::model::Phase;

/// A value for each phase of the steady state, and one for all the time outside it.
#[derive(Default)]
struct ByPhase<T>([T; Phase::ALL.len() + 1]);

impl<T> ByPhase<T> {
    #[inline]
    fn get_mut(&mut self, phase: Option<Phase>) -> &mut T {
        &mut self.0[phase.map_or(Phase::ALL.len(), |phase| phase as usize)]
    }

    fn get(&self, phase: Option<Phase>) -> &T {
        &self.0[phase.map_or(Phase::ALL.len(), |phase| phase as usize)]
    }

    /// Those of the steady state, or else all.
    fn within(&self, steady: bool) -> &[T] {
        &self.0[..Phase::ALL.len() + usize::from(!steady)]
    }
}
