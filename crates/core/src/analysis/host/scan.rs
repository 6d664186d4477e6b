//! Charges each gap in the steady state to what the host was doing in it.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use gpuscope_format::schema::host_samples;

use super::Kind;
use super::stacks::{FrameId, StackId, Stacks};
use super::threads::{ThreadState, Threads};
use crate::analysis::time::{DISPATCH_NS, SHORT_NS};
use crate::model::{Call, Launch, Role, Step, Wait};
use crate::{Error, Result, Trace};

/// The collector notes the caller of a wait that is this long.
const LONG_WAIT_NS: i64 = 150_000;
/// So many of the largest causes in each step are kept.
const STEP_CAUSES: usize = 3;

/// A line, if it is known, and the kind of stall there.
pub type Cause = (Option<FrameId>, Kind);
type Blame = (Option<StackId>, Kind);

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub idle_ns: i64,
    pub count: i64,
    pub step_count: i64,
    pub longest_ns: i64,
    pub longest_start_ns: i64,
}

/// Gaps that are shorter than the sampling period. Those that a sample fell in stand for all.
#[derive(Default)]
struct ShortGaps {
    idle_ns: i64,
    count: i64,
    samples: HashMap<Blame, i64>,
}

/// The stalls of one GPU.
#[derive(Default)]
pub struct Stalls {
    pub device: Option<i64>,
    pub causes: HashMap<Cause, Tally>,
    pub stacks: HashMap<Blame, i64>,
    /// The start of a step, and one of the largest causes in it, in order.
    pub steps: Vec<(i64, Cause, i64)>,
    /// The step that is being added up, and its causes so far.
    step: (i64, HashMap<Blame, i64>),
    steps_begun: usize,
    /// Those of the gap that is being added up, and when each first showed.
    gap: HashMap<Cause, (i64, i64)>,
    /// Pauses, and gaps that follow a short wait for the GPU.
    short: [ShortGaps; 2],
}

fn cause(stacks: &Stacks, (stack, kind): Blame) -> Cause {
    (stack.map(|stack| stacks.get(stack).line), kind)
}

pub(super) fn blame(stacks: &Stacks, ThreadState { stack, state, .. }: ThreadState) -> Blame {
    let kind = match (state, stack.and_then(|stack| stacks.get(stack).hint)) {
        (Some(kind @ (Kind::Gc | Kind::Gil | Kind::Cores)), _) | (_, Some(kind)) => kind,
        (state, None) => state.unwrap_or(Kind::Unknown),
    };
    (stack, kind)
}

impl Stalls {
    fn charge(&mut self, stacks: &Stacks, steps: &[Step], blame: Blame, start_ns: i64, ns: i64) {
        if steps.get(self.steps_begun).is_some_and(|next| next.start_ns <= start_ns) {
            self.end_step(stacks);
            self.steps_begun = steps.partition_point(|step| step.start_ns <= start_ns);
            self.step.0 = steps[self.steps_begun - 1].start_ns;
        }
        *self.step.1.entry(blame).or_default() += ns;
        self.gap.entry(cause(stacks, blame)).or_insert((0, start_ns)).0 += ns;
    }

    fn end_gap(&mut self) {
        for (cause, (ns, start_ns)) in self.gap.drain() {
            let tally = self.causes.entry(cause).or_default();
            tally.idle_ns += ns;
            tally.count += i64::from(ns > 0);
            if ns > tally.longest_ns {
                (tally.longest_ns, tally.longest_start_ns) = (ns, start_ns);
            }
        }
    }

    fn end_step(&mut self, stacks: &Stacks) {
        let mut causes = HashMap::<Cause, i64>::default();
        for (blame, ns) in self.step.1.drain() {
            *self.stacks.entry(blame).or_default() += ns;
            *causes.entry(cause(stacks, blame)).or_default() += ns;
        }
        let mut causes = Vec::from_iter(causes);
        causes.iter().for_each(|found| self.causes.entry(found.0).or_default().step_count += 1);
        causes.sort_by_key(|&(cause, ns)| (Reverse(ns), cause));
        let large = causes.into_iter().take(STEP_CAUSES).filter(|found| found.1 >= DISPATCH_NS);
        self.steps.extend(large.map(|(cause, ns)| (self.step.0, cause, ns)));
    }

    fn finish(&mut self, stacks: &Stacks) {
        self.end_step(stacks);
        let kinds = [Kind::Unknown, Kind::GpuWait];
        for (mut short, kind) in std::mem::take(&mut self.short).into_iter().zip(kinds) {
            if short.samples.is_empty() && short.count > 0 {
                short.samples.insert((None, kind), 1);
            }
            let all = short.samples.values().sum::<i64>() as f64;
            for (blame, samples) in short.samples {
                let part = |whole: i64| (whole as f64 * samples as f64 / all).round() as i64;
                *self.stacks.entry(blame).or_default() += part(short.idle_ns);
                let tally = self.causes.entry(cause(stacks, blame)).or_default();
                tally.idle_ns += part(short.idle_ns);
                tally.count += part(short.count);
                tally.longest_ns =
                    tally.longest_ns.max(part(short.idle_ns).min(short.idle_ns / short.count));
            }
        }
    }
}

struct Gpu<'a> {
    threads: Threads<'a>,
    stalls: Stalls,
    /// The thread of the last launch, and of the last from another thread.
    callers: [Option<i64>; 2],
    was_steady: bool,
    /// The last wait that let the GPU run dry.
    wait: Option<Wait>,
    /// The last long one, and how much of the lead that it cost has yet to show as gaps.
    lost_lead: Option<(Blame, i64)>,
}

pub struct HostScan<'a> {
    trace: &'a Trace,
    rank: i64,
    steps: &'a [Step],
    sampled: bool,
    /// It is 0 where the times are exact.
    period_ns: i64,
    stacks: Stacks,
    main_thread: Option<i64>,
    /// The threads that have launched work so far.
    launchers: HashSet<Option<i64>>,
    gpus: Vec<Gpu<'a>>,
    error: Option<Error>,
}

/// What a scan found.
pub struct HostStalls {
    pub stacks: Stacks,
    pub gpus: Vec<Stalls>,
}

/// Whether a rank's threads were sampled, how often, and their stacks. It is `None` if the rank has
/// neither samples nor Python calls.
pub(super) fn sampling(trace: &Trace, rank: i64) -> Result<Option<(bool, i64, Stacks)>> {
    let sampled = trace.scan(host_samples::TABLE, &[]).rank(rank).most_rows() > 0;
    if !sampled && !trace.strings().iter().any(|text| text.contains(".py(")) {
        return Ok(None);
    }
    let period = trace.fact(rank, "host_period_ns")?.filter(|_| sampled);
    let period_ns = period.and_then(|text| text.parse::<u32>().ok()).map_or(0, i64::from);
    let stacks = if sampled { Stacks::read(trace, rank)? } else { Stacks::default() };
    Ok(Some((sampled, period_ns, stacks)))
}

impl<'a> HostScan<'a> {
    pub fn new(trace: &'a Trace, rank: i64, steps: &'a [Step]) -> Result<Option<Self>> {
        let Some((sampled, period_ns, stacks)) = sampling(trace, rank)? else { return Ok(None) };
        let main_thread =
            trace.fact(rank, "pid")?.and_then(|pid| pid.parse().ok()).filter(|_| sampled);
        let (launchers, gpus, error) = Default::default();
        Ok(Some(HostScan {
            trace,
            rank,
            steps,
            sampled,
            period_ns,
            stacks,
            main_thread,
            launchers,
            gpus,
            error,
        }))
    }

    #[inline]
    pub fn add(&mut self, launch: &Launch) {
        while self.gpus.len() <= launch.gpu {
            let threads = Threads::new(self.trace, self.rank, self.sampled);
            let (stalls, callers, was_steady, wait, lost_lead) = Default::default();
            self.gpus.push(Gpu { threads, stalls, callers, was_steady, wait, lost_lead });
        }
        let gpu = &mut self.gpus[launch.gpu];
        let was_steady = std::mem::replace(&mut gpu.was_steady, launch.phase.is_some());
        let Some(call) = launch.call else { return };
        if gpu.callers[0] != call.thread {
            // A new thread has no samples yet, and mostly it is the main thread that starts one.
            let is_new = self.launchers.insert(call.thread) && call.thread != self.main_thread;
            gpu.callers = [call.thread, self.main_thread.filter(|_| is_new).or(gpu.callers[0])];
        }
        let mut start_ns = launch.work.start_ns - launch.gap_ns;
        let mut end_ns = launch.work.start_ns - launch.unknown_ns;
        if call.end_ns <= start_ns || launch.phase.is_none() || call.role == Role::Counted {
            return;
        }
        if let Some(step) = launch.step.filter(|_| !was_steady) {
            start_ns = start_ns.max(self.steps[step].start_ns);
        }
        if end_ns - call.end_ns >= SHORT_NS {
            end_ns = call.end_ns;
        }
        if start_ns < end_ns && self.error.is_none() {
            gpu.stalls.device = launch.work.device;
            self.error = self.add_gap(launch.gpu, call, start_ns, end_ns).err();
        }
    }

    /// A pause is charged to what the host did in it. A shorter gap is the usual time from one
    /// launch to the next, which shows only because the host is not ahead. So it is charged to
    /// the wait that cost the host its lead, if there was one.
    fn add_gap(&mut self, gpu: usize, call: &Call, start_ns: i64, end_ns: i64) -> Result<()> {
        let HostScan { stacks, steps, period_ns, .. } = self;
        let (gpu, period_ns) = (&mut self.gpus[gpu], *period_ns);
        let drained = call.wait.as_deref().copied().filter(|wait| {
            // The clocks differ, so a sync may seem to return before the work that it waited for.
            let slack_ns = if wait.role == Role::Copy { 0 } else { SHORT_NS };
            gpu.wait != Some(*wait) && (wait.start_ns..=wait.end_ns + slack_ns).contains(&start_ns)
        });
        gpu.wait = drained.or(gpu.wait);
        if drained.is_some_and(|wait| wait.role == Role::Counted) {
            return Ok(());
        }
        let long = drained.filter(|wait| period_ns == 0 || wait.length_ns() >= LONG_WAIT_NS);
        if let Some(wait) = long {
            gpu.threads.advance(wait.start_ns.midpoint(wait.end_ns).min(start_ns), stacks)?;
            let doing = gpu.threads.doing(gpu.callers, stacks);
            let state =
                doing.state.filter(|&state| state == Kind::Allocator).or(Some(Kind::GpuWait));
            let lead_ns = wait.length_ns().max(end_ns - start_ns);
            gpu.lost_lead = Some((blame(stacks, ThreadState { state, ..doing }), lead_ns));
        }
        let lost = gpu.lost_lead.as_mut().filter(|lead| lead.1 > 0).map(|(blame, left_ns)| {
            let ns = (end_ns - start_ns).min(*left_ns);
            *left_ns -= ns;
            (*blame, ns)
        });
        // The time inside a copy's own call is the copy's.
        let paused_ns =
            end_ns.min(if call.role == Role::Copy { call.start_ns } else { call.end_ns });
        if paused_ns - start_ns >= DISPATCH_NS {
            gpu.sweep(stacks, steps, period_ns, start_ns..paused_ns, None)?;
        } else if drained.is_some() && long.is_none() {
            gpu.sweep(stacks, steps, period_ns, start_ns..end_ns, Some(Kind::GpuWait))?;
        } else if let Some((blame, ns)) = lost {
            gpu.stalls.charge(stacks, steps, blame, start_ns, ns);
        } else {
            return Ok(());
        }
        gpu.stalls.end_gap();
        Ok(())
    }

    pub fn finish(self) -> Result<HostStalls> {
        let mut gpus: Vec<_> = self.gpus.into_iter().map(|gpu| gpu.stalls).collect();
        gpus.iter_mut().for_each(|stalls| stalls.finish(&self.stacks));
        gpus.sort_by_key(|stalls| stalls.device);
        self.error.map_or(Ok(HostStalls { stacks: self.stacks, gpus }), Err)
    }
}

impl Gpu<'_> {
    /// Charges a gap to the samples that were taken within it. One from just before it would
    /// blame the line that merely waited while the GPU was busy.
    fn sweep(
        &mut self,
        stacks: &mut Stacks,
        steps: &[Step],
        period_ns: i64,
        gap: std::ops::Range<i64>,
        state: Option<Kind>,
    ) -> Result<()> {
        let is_short = gap.end - gap.start < period_ns;
        let short = usize::from(state.is_some());
        if is_short {
            self.stalls.short[short].idle_ns += gap.end - gap.start;
            self.stalls.short[short].count += 1;
        }
        let (mut time_ns, mut charged_ns) = (gap.start, gap.start);
        while time_ns < gap.end {
            let until_ns = self.threads.advance(time_ns, stacks)?.min(gap.end);
            let doing = self.threads.doing(self.callers, stacks);
            let blame = blame(stacks, ThreadState { state: state.or(doing.state), ..doing });
            let next_ns =
                |first_ns: i64| time_ns + (first_ns - time_ns).rem_euclid(period_ns.max(1));
            let is_seen = doing.sampled_ns.is_none_or(|first_ns| next_ns(first_ns) < until_ns);
            if is_short && doing.sampled_ns.is_some() {
                if is_seen {
                    *self.stalls.short[short].samples.entry(blame).or_default() += 1;
                    self.stalls.charge(stacks, steps, blame, time_ns, 0);
                }
                charged_ns = until_ns;
            } else if is_seen || until_ns == gap.end {
                // A change that a sample shows happened half a period before it, on average.
                let is_sample =
                    doing.sampled_ns.is_some_and(|ns| (until_ns - ns) % period_ns.max(1) == 0);
                let early_ns = if is_sample && until_ns < gap.end { period_ns / 2 } else { 0 };
                let until_ns = (until_ns - early_ns).max(charged_ns);
                self.stalls.short[short].idle_ns -= (until_ns - charged_ns) * i64::from(is_short);
                self.stalls.charge(stacks, steps, blame, charged_ns, until_ns - charged_ns);
                charged_ns = until_ns;
            }
            time_ns = until_ns;
        }
        Ok(())
    }
}
