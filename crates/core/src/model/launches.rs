//! The pass over a rank's kernels and copies, which joins each to its call, ranges and step.

use gpuscope_format::word;

use super::calls::{Call, Calls};
use super::ranges::{MAX_DEPTH, Names, OpenRanges};
use super::steps::{Phase, Step, steps, unpaced_until};
use super::work::{Union, Work, WorkStream};
use super::{Category, windows};
use crate::{ByName, Result, Trace};

/// Work that was launched but not timed would not fit in a shorter gap.
const SHORTEST_WORK_NS: i64 = 2_000;

/// A kernel or copy, with all that the model knows of it.
pub struct Launch<'a> {
    pub work: &'a Work,
    pub category: Category,
    pub call: Option<&'a Call>,
    /// When the host launched it, as far as that is known.
    pub launched_ns: i64,
    /// Work whose call is unknown takes the annotations that were open when it started.
    pub ranges: &'a Names,
    /// The position of the step that launched it, among `steps`.
    pub step: Option<usize>,
    /// Set for the steady state: the steps after warm-up, or the whole of a job with no steps.
    pub phase: Option<Phase>,
    /// The position of its device among the rank's, in the order that they first ran work.
    pub gpu: usize,
    /// The work on each of those devices so far, without this.
    pub busy: &'a [Union],
    /// The time since its device last ran anything. It is 0 for the device's first work.
    pub gap_ns: i64,
    /// The end of that gap which was not recorded, or in which work ran that was not timed.
    pub unknown_ns: i64,
    /// Whether it overlaps no other work of the rank.
    pub alone: bool,
}

/// An analysis that sees each launch of one rank, in the order that they started on the GPU.
pub trait Subscriber {
    fn add(&mut self, launch: &Launch);

    /// The same work again, without the join, a slice at a time.
    fn add_slice(&mut self, _: &[Work]) {}

    /// Whether it has seen enough.
    fn is_done(&self) -> bool {
        false
    }
}

impl<F: FnMut(&Launch)> Subscriber for F {
    #[inline(always)]
    fn add(&mut self, launch: &Launch) {
        self(launch);
    }
}

pub fn for_each(trace: &Trace, rank: i64, mut visit: impl FnMut(&Launch)) -> Result<()> {
    scan(trace, rank, &mut visit)
}

pub fn scan(trace: &Trace, rank: i64, subscriber: &mut impl Subscriber) -> Result<()> {
    join(trace, rank, Some(&steps(trace, rank)?), subscriber)
}

/// The search for steps runs this without them, and needs no ranges.
pub(super) fn join(
    trace: &Trace,
    rank: i64,
    steps: Option<&[Step]>,
    subscriber: &mut impl Subscriber,
) -> Result<()> {
    // A launch for a device that is not selected must not pass for one that has no work.
    let all = trace.with_all_devices();
    let selected = trace.selection().devices.as_ref();
    let is_selected = |work: &Work| selected.zip(work.device).is_none_or(|(s, d)| s.contains(&d));
    let (complete, steps) = (steps.is_some(), steps.unwrap_or_default());
    let (windows, unpaced_ns) = (windows(trace, rank)?, unpaced_until(trace, rank)?);
    let mut calls = Calls::new(&all, rank, OpenRanges::new(&all, rank, complete));
    let (mut stream, mut slice) = (WorkStream::new(&all, rank, true), Vec::new());
    let (mut devices, mut busy) = (Vec::new(), Vec::<Union>::new());
    let (mut categories, mut ranges_on_gpu) = (ByName::default(), None);
    let (mut last_launched_ns, mut latest_ns, mut step_at, mut window_at) = (None, i64::MIN, 0, 0);

    while !subscriber.is_done() && stream.next_slice(&mut slice)? {
        let after_ns = stream.next_start()?;
        for (index, work) in slice.iter().enumerate() {
            calls.advance(work)?;
            let found = calls.find(work);
            let gpu = devices.iter().position(|&known| known == work.device).unwrap_or_else(|| {
                devices.push(work.device);
                busy.push(Union::default());
                devices.len() - 1
            });
            let since_ns = Some(busy[gpu].end_ns).filter(|&ns| ns != i64::MIN).unwrap_or(i64::MAX);
            let gap_ns = work.start_ns.saturating_sub(since_ns).max(0);

            while windows.get(window_at + 1).is_some_and(|next| next.start_ns <= work.start_ns) {
                window_at += 1;
            }
            let unknown_ns = if window_at > 0 && since_ns < windows[window_at].start_ns {
                gap_ns
            } else if found && gap_ns >= SHORTEST_WORK_NS {
                let untimed_ns = calls.untimed_since(&slice[index..]);
                untimed_ns.map_or(0, |ns| (work.start_ns - ns).clamp(0, gap_ns))
            } else {
                0
            };

            let before_all = !found && last_launched_ns.is_none() && calls.precedes_all(work)?;
            let (call, unlaunched) = (calls.call(work, found), Names::default);
            let known = call.filter(|_| found);
            last_launched_ns = known.map(|call| call.start_ns).or(last_launched_ns);
            let launched_ns =
                last_launched_ns.unwrap_or(if before_all { i64::MIN } else { work.start_ns });
            let has = |at: usize| steps.get(at).is_some_and(|step| step.holds(launched_ns));
            if !has(step_at) {
                step_at = steps.partition_point(|step| step.end_ns <= launched_ns);
            }
            let step = has(step_at).then_some(step_at);
            let phase = match step.map(|at| &steps[at]) {
                Some(step) => step.is_steady().then_some(step.phase),
                None => (steps.is_empty() && launched_ns < unpaced_ns).then_some(Phase::Unlabelled),
            };

            let at_start;
            let ranges = match known {
                Some(call) => &call.ranges,
                None if before_all => {
                    at_start = unlaunched();
                    &at_start
                }
                None => {
                    let open =
                        ranges_on_gpu.get_or_insert_with(|| OpenRanges::new(&all, rank, complete));
                    at_start = open.at(work.start_ns, None)?;
                    &at_start
                }
            };
            let category = *categories.get_or(work.name, || match work.is_kernel {
                true => Category::of_kernel(trace.strings().get(work.name)),
                false => Category::Copy,
            });
            let next_ns = slice.get(index + 1).map_or(after_ns, |next| next.start_ns);
            if is_selected(work) {
                subscriber.add(&Launch {
                    phase,
                    alone: latest_ns <= work.start_ns && work.end_ns <= next_ns,
                    busy: &busy,
                    work,
                    category,
                    call,
                    launched_ns,
                    ranges,
                    step,
                    gpu,
                    gap_ns,
                    unknown_ns,
                });
            }
            busy[gpu].add(work.start_ns, work.end_ns);
            latest_ns = latest_ns.max(work.end_ns);
        }
        if selected.is_some() {
            slice.retain(is_selected);
        }
        subscriber.add_slice(&slice);
    }
    if complete {
        let message = format!("ranges nested over {MAX_DEPTH} deep were given no GPU work");
        let too_deep = calls.ranges.too_deep.max(ranges_on_gpu.map_or(0, |open| open.too_deep));
        trace.note(word::WARNING, rank, "range-depth", too_deep, &message);
        let message = "launches of kernels or CUDA graphs have no GPU work in the trace. \
                       The time in which they ran is unknown, and counts as neither busy nor idle";
        let untimed = calls.untimed_count(trace.window().end_ns)?;
        trace.note(word::WARNING, rank, "untimed-launches", untimed, message);
    }
    Ok(())
}
