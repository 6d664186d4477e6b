//! How each GPU's time divides into computing, communicating and idling.

use super::ByPhase;
use super::idle::{Causes, Gap};
use super::launch_bound::LaunchBound;
use super::step_times::StepTimes;
use super::transfers::Transfers;
use crate::analysis::pass;
use crate::model::{Category, Launch, Phase, Step, Union, Work};
use crate::{ByName, Frame, Result, Trace, Window};

/// Lengths of wall time, so that work which overlaps counts once.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    pub busy_ns: i64,
    pub unknown_ns: i64,
    kernel_ns: i64,
    compute_ns: i64,
    comm_ns: i64,
    copy_ns: i64,
    /// The part of `busy_ns` that each category has, communication apart. Of overlapping work,
    /// the first to start has the overlap.
    category_ns: [i64; Category::ALL.len()],
}

impl Times {
    /// Communication has only the time that nothing else hides, so these add up to `busy_ns`.
    pub fn of_category(&self, category: Category) -> i64 {
        match category {
            Category::Communication => (self.busy_ns - self.category_ns.iter().sum::<i64>()).max(0),
            _ => self.category_ns[category as usize],
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Unions {
    busy: Union,
    kernels: Union,
    compute: Union,
    comm: Union,
    copies: Union,
    all_but_comm: Union,
}

impl Unions {
    /// Adds to `times` what a launch adds to each union, and gives its part of the busy time.
    #[inline(never)]
    fn add(&mut self, launch: &Launch, (start, end): (i64, i64), times: &mut Times) -> i64 {
        if launch.category == Category::Communication {
            times.comm_ns += self.comm.add(start, end);
        } else {
            times.category_ns[launch.category as usize] += self.all_but_comm.add(start, end);
            match launch.work.is_kernel {
                true => times.compute_ns += self.compute.add(start, end),
                false => times.copy_ns += self.copies.add(start, end),
            }
        }
        if launch.work.is_kernel {
            times.kernel_ns += self.kernels.add(start, end);
        }
        let busy_ns = self.busy.add(start, end);
        times.busy_ns += busy_ns;
        busy_ns
    }
}

/// The tallies of one device of one rank.
#[derive(Default)]
pub(in crate::analysis) struct Gpu {
    pub device: Option<i64>,
    pub(super) start_ns: i64,
    unions: Unions,
    /// The step and the phase of the work that ends last.
    last: (Option<usize>, Option<Phase>),
    pub(super) times: ByPhase<Times>,
    pub(super) causes: Causes,
    pub(super) launch_bound: LaunchBound,
    pub(super) transfers: Transfers,
    pub steps: StepTimes,
    unsteady_ns: ByName<i64>,
}

impl Gpu {
    pub fn new(window: Window, first: &Work) -> Gpu {
        Gpu {
            device: first.device,
            start_ns: first.start_ns.max(window.start_ns),
            ..Gpu::default()
        }
    }

    pub fn communicates(&self) -> bool {
        self.unions.comm.end_ns > i64::MIN
    }

    /// Whether two launches can be in one call of `add_all`. Only its first may follow unknown time.
    #[inline(always)]
    pub fn go_together(a: &Launch, b: &Launch) -> bool {
        (a.gpu, a.step, a.phase) == (b.gpu, b.step, b.phase) && b.unknown_ns == 0
    }

    pub fn add_all(&mut self, launches: &[Launch], steps: &[Step], window: Window) {
        let Launch { phase, step, unknown_ns, .. } = launches[0];
        // A gap between two steps divides where the host went from one to the other.
        let edge = || step.map(|at| steps[at].start_ns).or(self.last.0.map(|at| steps[at].end_ns));
        let mut edge_ns = if self.last.1 == phase { i64::MIN } else { edge().unwrap_or(i64::MIN) };
        let (times, last_end_ns) = (self.times.get_mut(phase), self.unions.busy.end_ns);
        let (mut launch_bound, mut alone_ns) = (self.launch_bound.clone(), 0);
        times.unknown_ns += unknown_ns;
        for launch in launches {
            let Launch { work, category, gap_ns, .. } = *launch;
            let (start_ns, end_ns) = (work.start_ns - gap_ns, work.start_ns - launch.unknown_ns);
            let gap = Gap { start_ns, end_ns, edge_ns, phases: [self.last.1, phase] };
            let launch_gap_ns = if start_ns < end_ns { self.causes.add(gap, launch) } else { 0 };
            edge_ns = i64::MIN;

            let (start, end) = (work.start_ns.max(window.start_ns), work.end_ns.min(window.end_ns));
            let busy_ns = if launch.alone && work.is_kernel && category != Category::Communication {
                // No later work can overlap it, so the other unions need not know of it.
                let ns = (end - start).max(0);
                times.category_ns[category as usize] += ns;
                (alone_ns, self.unions.busy.end_ns) = (alone_ns + ns, end);
                ns
            } else {
                self.unions.add(launch, (start, end), times)
            };
            match phase {
                Some(_) => launch_bound.add(work, busy_ns, launch_gap_ns),
                None if work.is_kernel => {
                    let total_ns = self.unsteady_ns.get_or(work.name, || 0);
                    *total_ns = total_ns.saturating_add(work.end_ns - work.start_ns);
                }
                None => {}
            }
        }
        if self.unions.busy.end_ns > last_end_ns {
            self.last = (step, phase);
        }
        for total_ns in [&mut times.busy_ns, &mut times.compute_ns, &mut times.kernel_ns] {
            *total_ns += alone_ns;
        }
        self.launch_bound = launch_bound;
        self.steps.add_all(launches, steps);
        launches.iter().for_each(|launch| self.transfers.add(launch.work, phase.is_some()));
    }
}

/// A row for each GPU and kernel name, with its time outside the steady state.
pub fn unsteady_kernels(trace: &Trace) -> Result<Frame> {
    let ranks = pass::ranks(trace)?;
    let rows: Vec<_> = pass::gpus(&ranks).flat_map(|(_, gpu)| gpu.unsteady_ns.entries()).collect();
    Ok(Frame::of(&rows).cells("name", |row| row.0).cells("total_ns", |row| row.1).done())
}

/// A row for each rank and device: of its whole run, or of its `steady` state.
pub fn gpu_time(trace: &Trace, steady: bool) -> Result<Frame> {
    let ranks = pass::ranks(trace)?;
    let rows: Vec<_> = pass::gpus(&ranks).collect();
    let sum =
        |gpu: &Gpu, get: fn(&Times) -> i64| gpu.times.within(steady).iter().map(get).sum::<i64>();
    let idle_ns =
        |gpu: &Gpu| gpu.causes.within(steady).iter().map(|row| row.1.idle_ns).sum::<i64>();
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("device", |row| row.1.device)
        .cells("start_ns", |row| row.1.start_ns)
        .cells("end_ns", |row| row.1.unions.busy.end_ns)
        .cells("span_ns", |row| sum(row.1, |t| t.busy_ns + t.unknown_ns) + idle_ns(row.1))
        .cells("busy_ns", |row| sum(row.1, |t| t.busy_ns))
        .cells("idle_ns", |row| idle_ns(row.1))
        .cells("compute_ns", |row| sum(row.1, |t| t.compute_ns))
        .cells("comm_ns", |row| sum(row.1, |t| t.comm_ns))
        .cells("overlap_ns", |row| sum(row.1, |t| t.compute_ns - (t.kernel_ns - t.comm_ns)))
        .cells("copy_ns", |row| sum(row.1, |t| t.copy_ns))
        .cells("unknown_ns", |row| sum(row.1, |t| t.unknown_ns))
        .done())
}
