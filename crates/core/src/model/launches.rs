//! The pass over a rank's kernels and copies, which joins each to its call, ranges and step.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::{StrId, word};

use super::calls::{self, Call, Calls};
use super::operators::{Sample, sample};
use super::ranges::{MAX_DEPTH, Names, OpenRanges};
use super::steps::{Phase, Step, steps, unpaced_until};
use super::work::{Work, WorkStream, size_class};
use super::{Category, is_continuous, windows};
use crate::{ByName, Result, Trace, Window};

/// Work that was launched but not timed would not fit in a shorter gap.
const SHORTEST_WORK_NS: i64 = 2_000;
/// Subscribers take this many launches at a time, which fit in a core's first cache.
const AT_A_TIME: usize = 128;

/// A kernel or copy, with all that the model knows of it.
pub struct Launch<'a> {
    pub work: &'a Work,
    pub category: Category,
    /// Numbers the work of one name, device and `size_class`, in the order that such first ran.
    pub class: u32,
    pub call: Option<&'a Call>,
    /// When the host launched it, as far as that is known.
    pub launched_ns: i64,
    /// Work whose call is unknown takes the annotations that were open when it started.
    pub ranges: Cow<'a, Names>,
    /// The position of the step that launched it, among `steps`.
    pub step: Option<usize>,
    /// Set for the steady state: the steps after warm-up, or the whole of a job with no steps.
    pub phase: Option<Phase>,
    /// The position of its device among the rank's, in the order that they first ran work.
    pub gpu: usize,
    /// When the earlier work on its device ends, and that on the rank's others, or `i64::MIN`.
    pub since_ns: i64,
    pub others_until_ns: i64,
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

    /// Takes many launches. A loop for each tally is far quicker
    /// than one loop that feeds them all.
    #[inline(never)]
    fn add_all(&mut self, launches: &[Launch]) {
        launches.iter().for_each(|launch| self.add(launch));
    }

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

/// What the join carries from one piece of work to the next.
struct Join<'a> {
    trace: &'a Trace,
    rank: i64,
    steps: &'a [Step],
    wants_ranges: bool,
    windows: Vec<Window>,
    unpaced_ns: i64,
    /// Each device, and when its work so far ends.
    devices: Vec<(Option<i64>, i64)>,
    /// The last work's position in `devices`, and when the work on the others ends.
    gpu: usize,
    others_until_ns: i64,
    /// By name, and by device, size and whether it is a kernel.
    classes: HashMap<(StrId, u32), (u32, Category)>,
    /// The latest of each name's classes, which spare most hash lookups.
    latest: ByName<[(u32, (u32, Category)); 4]>,
    sample: Arc<Sample>,
    ranges_on_gpu: Option<OpenRanges>,
    last_launched_ns: Option<i64>,
    /// The span of the last launch's step, with its position and its phase.
    step: (Range<i64>, Option<usize>, Option<Phase>),
    window_at: usize,
    /// For a continuous recording, the window of the last launch on each GPU.
    launch_windows: Option<Vec<usize>>,
    /// Returning it with each launch would cost a copy of every launch.
    failure: Result<()>,
}

impl Join<'_> {
    /// When work whose call is missing was launched, and the ranges that it belongs to.
    #[cold]
    fn without_call(&mut self, work: &Work, precedes_all: bool) -> (i64, Cow<'static, Names>) {
        if precedes_all && self.last_launched_ns.is_none() {
            return (i64::MIN, Cow::default());
        }
        let new = || OpenRanges::new(self.trace, self.rank, self.wants_ranges);
        let ranges = self.ranges_on_gpu.get_or_insert_with(new);
        let names = ranges.at(work.start_ns, None).map_err(|error| self.failure = Err(error));
        let names = Cow::Owned(names.cloned().unwrap_or_default());
        // A call in an earlier window says nothing of this work.
        let opened_ns = self.windows.get(self.window_at).filter(|_| self.window_at > 0);
        let last_ns = self.last_launched_ns.max(opened_ns.map(|window| window.start_ns));
        (last_ns.unwrap_or(work.start_ns), names)
    }

    /// Untraced launches come before a window's first, and the GPU may reach it windows later.
    #[inline(never)]
    fn enters_window(&mut self, gpu: usize, launched_ns: i64) -> bool {
        let latest = self.launch_windows.get_or_insert_default();
        latest.resize(self.devices.len(), 0);
        let has_begun =
            |at: usize| self.windows.get(at).is_some_and(|it| it.start_ns <= launched_ns);
        if has_begun(latest[gpu].wrapping_sub(1)) && !has_begun(latest[gpu]) {
            return false;
        }
        let window = self.windows.partition_point(|window| window.start_ns <= launched_ns);
        std::mem::replace(&mut latest[gpu], window) != window
    }

    #[inline(never)]
    fn enter_step(&mut self, launched_ns: i64) {
        let at = self.steps.partition_point(|step| step.end_ns <= launched_ns);
        self.step = match self.steps.get(at).filter(|step| step.holds(launched_ns)) {
            Some(it) => (it.start_ns..it.end_ns, Some(at), it.is_steady().then_some(it.phase)),
            None if self.steps.is_empty() && launched_ns < self.unpaced_ns => {
                (i64::MIN..self.unpaced_ns, None, Some(Phase::Unlabelled))
            }
            None => (0..0, None, None),
        };
    }

    #[inline(never)]
    fn enter_device(&mut self, device: Option<i64>) {
        self.gpu = self.devices.iter().position(|known| known.0 == device).unwrap_or_else(|| {
            self.devices.push((device, i64::MIN));
            self.devices.len() - 1
        });
        let others = self.devices.iter().filter(|other| other.0 != device);
        self.others_until_ns = others.fold(i64::MIN, |until_ns, other| until_ns.max(other.1));
    }

    /// In a loop of its own, the cache misses overlap.
    #[inline(never)]
    fn classify(&mut self, launches: &mut [Launch]) {
        for Launch { work, gpu, class, category, .. } in launches {
            let size = size_class(work.end_ns - work.start_ns);
            let key = (*gpu as u32) << 6 | size << 1 | u32::from(work.is_kernel);
            (*class, *category) = match self.latest.get(work.name).map(|it| it[size as usize % 4]) {
                Some((known, found)) if known == key => found,
                _ => self.look_up(work, key),
            };
        }
    }

    #[inline(never)]
    fn look_up(&mut self, work: &Work, key: u32) -> (u32, Category) {
        let number = self.classes.len() as u32;
        let class = *self.classes.entry((work.name, key)).or_insert_with(|| match work.is_kernel {
            true => (number, self.sample.category(work.name, self.trace.strings())),
            false => (number, Category::Copy),
        });
        self.latest.get_or(work.name, || [(key, class); 4])[key as usize / 2 % 4] = (key, class);
        class
    }

    /// Joins the first of `ahead`, but for its class. The work after them all starts at `after_ns`.
    #[inline(always)]
    fn launch<'a>(
        &mut self,
        ahead: &'a [Work],
        after_ns: i64,
        calls: &'a Calls,
        more_calls: bool,
    ) -> Launch<'a> {
        let (work, known) = (&ahead[0], calls.find(&ahead[0]));
        if self.devices.get(self.gpu).is_none_or(|last| last.0 != work.device) {
            self.enter_device(work.device);
        }
        let (gpu, others_until_ns) = (self.gpu, self.others_until_ns);
        let since_ns = self.devices[gpu].1;
        self.devices[gpu].1 = since_ns.max(work.end_ns);
        let gap_ns = if since_ns == i64::MIN { 0 } else { (work.start_ns - since_ns).max(0) };

        while self
            .windows
            .get(self.window_at + 1)
            .is_some_and(|next| next.start_ns <= work.start_ns)
        {
            self.window_at += 1;
        }
        let follows_gap = match known.filter(|_| self.launch_windows.is_some()) {
            Some(call) => self.enters_window(gpu, call.start_ns),
            None => self.window_at > 0 && since_ns < self.windows[self.window_at].start_ns,
        };
        let unknown_ns = if follows_gap {
            gap_ns
        } else if known.is_some() && gap_ns >= SHORTEST_WORK_NS {
            calls.untimed_since(ahead).map_or(0, |ns| (work.start_ns - ns).clamp(0, gap_ns))
        } else {
            0
        };
        let (launched_ns, ranges) = match known {
            Some(call) => {
                (*self.last_launched_ns.insert(call.start_ns), Cow::Borrowed(&call.ranges))
            }
            None => self.without_call(work, calls.add_unmatched(ahead, more_calls)),
        };
        if !self.step.0.contains(&launched_ns) {
            self.enter_step(launched_ns);
        }
        let next_ns = ahead.get(1).map_or(after_ns, |next| next.start_ns);
        Launch {
            call: known.or_else(|| calls.guess(work)),
            alone: since_ns.max(others_until_ns) <= work.start_ns && work.end_ns <= next_ns,
            work,
            category: Category::Other,
            class: 0,
            launched_ns,
            ranges,
            step: self.step.1,
            phase: self.step.2,
            gpu,
            since_ns,
            others_until_ns,
            gap_ns,
            unknown_ns,
        }
    }
}

/// The search for steps runs this without them, and needs no ranges.
pub(super) fn join(
    trace: &Trace,
    rank: i64,
    steps: Option<&[Step]>,
    subscriber: &mut impl Subscriber,
) -> Result<()> {
    // A launch for a device that is not selected must not pass for one that has no work.
    let (all, complete) = (&trace.with_all_devices(), steps.is_some());
    let mut join = Join {
        trace: all,
        rank,
        steps: steps.unwrap_or_default(),
        wants_ranges: complete,
        windows: windows(trace, rank)?,
        unpaced_ns: unpaced_until(trace, &[rank])?,
        devices: Vec::new(),
        gpu: 0,
        others_until_ns: i64::MIN,
        classes: HashMap::default(),
        latest: ByName::default(),
        sample: sample(trace, rank)?,
        ranges_on_gpu: None,
        last_launched_ns: None,
        step: (0..0, None, None),
        window_at: 0,
        launch_windows: is_continuous(trace, rank)?.then(Vec::new),
        failure: Ok(()),
    };
    let (mut rows, mut calls) =
        (calls::rows(all, rank), Calls::new(all, OpenRanges::new(all, rank, complete)));
    let (mut stream, mut slice) = (WorkStream::new(all, rank, true), Vec::new());
    while !subscriber.is_done() && stream.next_slice(&mut slice)? {
        trace.control().check()?;
        let (mut ahead, after_ns) = (&slice[..], stream.next_start()?);
        while !ahead.is_empty() {
            let (count, more_calls) = (calls.read(&mut rows, ahead)?, rows.next_start()?.is_some());
            for first in (0..count).step_by(AT_A_TIME) {
                let joined = |at| join.launch(&ahead[at..], after_ns, &calls, more_calls);
                let mut launches: Vec<_> =
                    (first..count.min(first + AT_A_TIME)).map(joined).collect();
                std::mem::replace(&mut join.failure, Ok(()))?;
                join.classify(&mut launches);
                if let Some(devices) = &trace.selection().devices {
                    launches.retain(|one| one.work.device.is_none_or(|own| devices.contains(&own)));
                }
                subscriber.add_all(&launches);
            }
            ahead = &ahead[count..];
        }
    }
    if complete {
        let message = format!("ranges nested over {MAX_DEPTH} deep were given no GPU work");
        let too_deep =
            calls.ranges.too_deep.max(join.ranges_on_gpu.map_or(0, |open| open.too_deep));
        trace.note(word::WARNING, rank, "range-depth", too_deep, &message);
        let message = "launches of kernels or CUDA graphs have no GPU work in the trace. \
                       The time in which they ran is unknown, and counts as neither busy nor idle";
        let untimed = calls.untimed_count(rows, trace.window().end_ns)?;
        trace.note(word::WARNING, rank, "untimed-launches", untimed, message);
    }
    Ok(())
}
