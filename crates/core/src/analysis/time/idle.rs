//! Shares out each gap in one GPU's work among its causes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpuscope_format::StrId;

use super::ByPhase;
use crate::analysis::pass;
use crate::model::{Call, Launch, Phase, Role, SKEW_NS, Wait};
use crate::{Frame, Result, Trace};

/// A framework in Python may take this long to get from one launch to the next.
pub const DISPATCH_NS: i64 = 500_000;
/// Work that starts within this time of its call, or of earlier work, was not held up.
pub const SHORT_NS: i64 = 100_000;
/// A call for a copy that takes longer than this is copying, and not only submitting.
const SUBMIT_NS: i64 = 25_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cause {
    Host,
    Sync,
    Copy,
    Launch,
    OtherGpu,
    Profiler,
    Unknown,
}

impl Cause {
    const ALL: [Cause; 7] = {
        use Cause::*;
        [Host, Sync, Copy, Launch, OtherGpu, Profiler, Unknown]
    };

    pub fn name(self) -> String {
        ["host", "sync", "copy", "launch", "other_gpu", "profiler", "unknown"][self as usize].into()
    }
}

/// A cause, and the call that waited, where there was one.
type Key = (Cause, Option<StrId>);

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub idle_ns: i64,
    gap_count: i64,
    wait_count: i64,
    max_ns: i64,
    /// When the largest part began.
    max_start_ns: i64,
}

impl Tally {
    #[inline(always)]
    fn of(start_ns: i64, ns: i64, wait_count: i64) -> Tally {
        Tally { idle_ns: ns, gap_count: 1, wait_count, max_ns: ns, max_start_ns: start_ns }
    }

    #[inline]
    fn add(&mut self, more: &Tally) {
        self.idle_ns += more.idle_ns;
        self.gap_count += more.gap_count;
        self.wait_count += more.wait_count;
        if more.max_ns > self.max_ns {
            (self.max_ns, self.max_start_ns) = (more.max_ns, more.max_start_ns);
        }
    }
}

/// What is left of a gap. It is in the first of `phases` until `edge_ns`, and then in the second.
pub(super) struct Gap {
    pub start_ns: i64,
    pub end_ns: i64,
    pub edge_ns: i64,
    pub phases: [Option<Phase>; 2],
}

impl Gap {
    /// How much of it lies before a time.
    fn until(&self, time_ns: i64) -> i64 {
        time_ns.clamp(self.start_ns, self.end_ns) - self.start_ns
    }
}

#[derive(Default)]
pub(super) struct Causes {
    /// Few gaps have a call that waited, so the others are kept out of the map.
    by_cause: ByPhase<[Tally; Cause::ALL.len()]>,
    by_call: ByPhase<BTreeMap<Key, Tally>>,
    /// The wait that last let the GPU run dry, and how much of the lead that it cost the host
    /// has yet to show as gaps.
    lost_lead: Option<(Wait, i64)>,
}

impl Causes {
    /// Charges the next `ns` of a gap.
    #[inline(always)]
    fn charge(&mut self, gap: &mut Gap, key: Key, ns: i64, mut wait_count: i64) {
        let first_ns = gap.until(gap.edge_ns).min(ns);
        for (phase, ns) in [(gap.phases[0], first_ns), (gap.phases[1], ns - first_ns)] {
            if ns > 0 {
                let tally = match key {
                    (cause, None) => &mut self.by_cause.get_mut(phase)[cause as usize],
                    _ => self.by_call.get_mut(phase).entry(key).or_default(),
                };
                tally.add(&Tally::of(gap.start_ns, ns, std::mem::take(&mut wait_count)));
                gap.start_ns += ns;
            }
        }
    }

    /// Takes the gap before a launch. Gives the part that quicker launches would remove, unless
    /// that is too long to be their usual cost, or the host was well ahead.
    #[inline(always)]
    pub fn add(&mut self, gap: Gap, launch: &Launch) -> i64 {
        let (start_ns, gap_ns) = (gap.start_ns, gap.end_ns - gap.start_ns);
        // Nearly always, the work was queued and followed at once.
        let queued = launch.call.filter(|call| call.end_ns <= start_ns);
        if let Some(call) = queued.filter(|_| gap_ns < SHORT_NS && gap.edge_ns <= start_ns) {
            let tally = &mut self.by_cause.get_mut(gap.phases[1])[Cause::Launch as usize];
            tally.add(&Tally::of(start_ns, gap_ns, 0));
            return if call.end_ns + SKEW_NS < start_ns { 0 } else { gap_ns };
        }
        self.divide(gap, launch)
    }

    fn divide(&mut self, mut gap: Gap, launch: &Launch) -> i64 {
        let (start_ns, gap_ns) = (gap.start_ns, gap.end_ns - gap.start_ns);
        let waited_ns = match launch.call {
            Some(call) if call.end_ns > start_ns => self.charge_host(&mut gap, call, launch),
            _ => 0,
        };
        let left_ns = gap.end_ns - gap.start_ns;
        let counted = launch.call.is_some_and(|call| call.role == Role::Counted);
        let queued_ns = launch.call.map_or(start_ns, |call| call.end_ns.max(start_ns));
        if gap_ns >= SHORT_NS
            && left_ns >= SHORT_NS
            && (counted || gap.end_ns - queued_ns >= SHORT_NS)
        {
            let (before_ns, others_ns) = (gap.until(queued_ns), launch.others_until_ns);
            let cause = match () {
                _ if counted => Cause::Profiler,
                _ if launch.call.is_some() && others_ns > queued_ns.midpoint(gap.end_ns) => {
                    Cause::OtherGpu
                }
                _ => Cause::Unknown,
            };
            let before_ns = if counted { 0 } else { before_ns };
            self.charge(&mut gap, (Cause::Launch, None), before_ns, 0);
            self.charge(&mut gap, (cause, None), left_ns - before_ns, 0);
            return 0;
        }
        self.charge(&mut gap, (Cause::Launch, None), left_ns, 0);
        let ahead = launch.call.is_some_and(|call| call.end_ns + SKEW_NS < start_ns);
        let usual_ns = left_ns + waited_ns;
        if usual_ns < DISPATCH_NS + SHORT_NS && !ahead { usual_ns } else { 0 }
    }

    /// Charges the time for which the host was late, except for short pauses between launches.
    /// Gives the part that an earlier gap's wait is charged for, which would also go with quicker
    /// launches.
    fn charge_host(&mut self, gap: &mut Gap, call: &Call, launch: &Launch) -> i64 {
        let mut later_ns = 0;
        if let Some(&wait) = call.wait.as_deref().filter(|_| call.start_ns > gap.start_ns) {
            let others_ns = launch.others_until_ns;
            let is_new = self.lost_lead.is_none_or(|(known, _)| known != wait);
            // The clocks differ, so a sync may seem to return before the work that it waited for.
            let slack_ns = if wait.role == Role::Copy { 0 } else { SHORT_NS };
            let drained =
                is_new && (wait.start_ns..=wait.end_ns + slack_ns).contains(&gap.start_ns);
            if gap.until(wait.end_ns.min(others_ns)) >= SHORT_NS && wait.start_ns < others_ns {
                // What the host waited for was another GPU's work.
                self.charge(gap, (Cause::OtherGpu, None), gap.until(wait.end_ns.min(others_ns)), 0);
            }
            if drained {
                self.lost_lead = Some((wait, wait.length_ns()));
            }
            later_ns = self.charge_wait(gap, call, drained);
            // A copy can block the host with the GPU already idle.
            let blocked_ns = gap.until(wait.end_ns) - gap.until(wait.start_ns);
            if wait.role == Role::Copy && blocked_ns >= SUBMIT_NS {
                self.charge(gap, (Cause::Copy, None), blocked_ns, 0);
            }
        }
        if gap.until(call.start_ns) >= DISPATCH_NS {
            self.charge(gap, (Cause::Host, None), gap.until(call.start_ns), 0);
        }
        let blocked_ns = gap.until(call.end_ns) - gap.until(call.start_ns);
        if call.role == Role::Copy && blocked_ns >= SUBMIT_NS {
            self.charge(gap, (Cause::Copy, None), blocked_ns, 0);
        }
        later_ns
    }

    /// Had the host not waited, it would have been ahead by the length of the wait. So gaps are
    /// the wait's doing until they add up to that length.
    fn charge_wait(&mut self, gap: &mut Gap, call: &Call, drained: bool) -> i64 {
        let Some((wait, left_ns)) = self.lost_lead.as_mut().filter(|lead| lead.1 > 0) else {
            return 0;
        };
        // Work that stays queued long after its call is held up by something else.
        let held = gap.end_ns - call.end_ns >= SHORT_NS;
        let ns = gap.until(if held { call.end_ns } else { gap.end_ns }).min(*left_ns);
        *left_ns -= ns;
        let key = match wait.role {
            Role::Sync => (Cause::Sync, Some(wait.name)),
            Role::Copy => (Cause::Copy, Some(wait.name)),
            _ => (Cause::Profiler, None),
        };
        self.charge(gap, key, ns, drained.into());
        if drained { 0 } else { ns }
    }

    /// Each cause in one phase, or outside the steady state.
    pub fn of_phase(&self, phase: Option<Phase>) -> impl Iterator<Item = (Key, Tally)> {
        let by_call = self.by_call.get(phase).iter().map(|(&key, &tally)| (key, tally));
        by_call
            .chain(Cause::ALL.map(|cause| (cause, None)).into_iter().zip(*self.by_cause.get(phase)))
    }

    /// Those with any idle time in the whole run, or in its steady state.
    pub fn within(&self, steady: bool) -> Vec<(Key, Tally)> {
        let phases = Phase::ALL.map(Some).into_iter().chain((!steady).then_some(None));
        let mut all = BTreeMap::<Key, Tally>::new();
        for (key, tally) in phases.flat_map(|phase| self.of_phase(phase)) {
            all.entry(key).or_default().add(&tally);
        }
        all.into_iter().filter(|row| row.1.idle_ns > 0).collect()
    }
}

/// A row for each rank, device, cause and waiting call. Their times add up to the idle time.
pub fn idle_causes(trace: &Trace, steady: bool) -> Result<Frame> {
    let mut rows = Vec::new();
    for (rank, gpu) in pass::gpus(&pass::ranks(trace)?) {
        rows.extend(
            gpu.causes.within(steady).into_iter().map(|row| (rank, gpu.device, row.0, row.1)),
        );
    }
    rows.sort_by_key(|&(rank, device, _, sum)| (rank, device, Reverse(sum.idle_ns)));
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("device", |row| row.1)
        .text("cause", |row| row.2.0.name())
        .cells("call", |row| row.2.1)
        .cells("idle_ns", |row| row.3.idle_ns)
        .cells("gap_count", |row| row.3.gap_count)
        .cells("wait_count", |row| row.2.1.map(|_| row.3.wait_count))
        .cells("max_ns", |row| row.3.max_ns)
        .cells("max_start_ns", |row| row.3.max_start_ns)
        .done())
}
