//! Shares out each gap in one GPU's work among its causes.

use std::collections::BTreeMap;

use gpuscope_format::StrId;

use super::launches::{Launch, Wait};
use crate::analysis::calls::SKEW_NS;
use crate::analysis::work::Work;

/// A framework in Python may take this long to get from one launch to the next.
const DISPATCH_NS: i64 = 500_000;
/// Work that starts within this time of its call, or of earlier work, was not held up.
const SHORT_NS: i64 = 100_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Host,
    Sync,
    Copy,
    Launch,
    Profiler,
    Unknown,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Cause::Host => "host",
            Cause::Sync => "sync",
            Cause::Copy => "copy",
            Cause::Launch => "launch",
            Cause::Profiler => "profiler",
            Cause::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub idle_ns: i64,
    pub gap_count: i64,
    pub wait_count: i64,
    pub max_ns: i64,
    /// When the gap with the largest part began.
    pub max_start_ns: i64,
}

impl Tally {
    #[inline]
    fn add(&mut self, start_ns: i64, ns: i64) {
        self.idle_ns += ns;
        self.gap_count += i64::from(ns > 0);
        if ns > self.max_ns {
            (self.max_ns, self.max_start_ns) = (ns, start_ns);
        }
    }
}

#[derive(Default)]
pub struct Causes {
    launch: Tally,
    others: BTreeMap<(Cause, Option<StrId>), Tally>,
    /// The wait that last let the GPU run dry, and how much of the lead that it cost the host
    /// has yet to show as gaps.
    lost_lead: Option<(Wait, i64)>,
}

impl Causes {
    /// Takes the gap from `start_ns` to the start of `work`. Gives its part that is due to
    /// launching, unless that is too long to be the usual cost, or the host was well ahead.
    #[inline]
    pub fn add(&mut self, start_ns: i64, work: &Work, launch: Option<&Launch>) -> i64 {
        let gap_ns = work.start_ns - start_ns;
        let late_ns = launch.map_or(0, |call| (call.start_ns - start_ns).clamp(0, gap_ns));
        let (waited_ns, drained) = match launch {
            Some(call) if late_ns > 0 => self.charge_wait(start_ns, gap_ns, call.wait),
            _ => (0, false),
        };
        let mut launch_ns = gap_ns - waited_ns;
        let before_ns = (late_ns - waited_ns).max(0);
        let after_ns = launch_ns - before_ns;
        let in_call = launch.is_some_and(|call| call.end_ns > start_ns);
        let mut charge = |cause, ns| {
            if ns >= if cause == Cause::Host { DISPATCH_NS } else { SHORT_NS } {
                self.others.entry((cause, None)).or_default().add(start_ns, ns);
                launch_ns -= ns;
            }
        };
        charge(Cause::Host, before_ns);
        match (in_call, work.is_kernel) {
            _ if launch.is_some_and(|call| call.counted) => charge(Cause::Profiler, after_ns),
            (true, true) => {}
            (true, false) => charge(Cause::Copy, after_ns),
            (false, _) => charge(Cause::Unknown, after_ns),
        }
        self.launch.add(start_ns, launch_ns);
        let ahead = launch.is_some_and(|call| call.end_ns + SKEW_NS < start_ns);
        // The later gaps that a wait is charged for would also go with quicker launches.
        let usual_ns = if drained { launch_ns } else { launch_ns + waited_ns };
        if usual_ns < DISPATCH_NS + SHORT_NS && !ahead { usual_ns } else { 0 }
    }

    /// Had the host not waited, it would have been ahead by the length of the wait. So gaps are
    /// the wait's doing until they add up to that length. Gives the part charged, and whether
    /// this gap is the one in which the wait drained the GPU.
    fn charge_wait(&mut self, start_ns: i64, gap_ns: i64, wait: Option<Wait>) -> (i64, bool) {
        let drained = wait.filter(|wait| {
            // The clocks differ, so a sync may seem to return before the work that it waited for.
            let slack_ns = if wait.cause == Cause::Copy { 0 } else { SHORT_NS };
            (wait.start_ns..=wait.end_ns + slack_ns).contains(&start_ns)
                && self.lost_lead.is_none_or(|(known, _)| known != *wait)
        });
        if let Some(wait) = drained {
            self.lost_lead = Some((wait, wait.length_ns()));
        }
        let Some((wait, left_ns)) = self.lost_lead.as_mut().filter(|lead| lead.1 > 0) else {
            return (0, false);
        };
        let ns = gap_ns.min(*left_ns);
        *left_ns -= ns;
        let call = (wait.cause != Cause::Profiler).then_some(wait.name);
        let tally = self.others.entry((wait.cause, call)).or_default();
        tally.add(start_ns, ns);
        tally.wait_count += i64::from(drained.is_some());
        (ns, drained.is_some())
    }

    /// Each cause with any idle time, and the call that waited, where there was one.
    pub fn tallies(&self) -> impl Iterator<Item = (Cause, Option<StrId>, Tally)> {
        let others = self.others.iter().map(|(&(cause, call), &tally)| (cause, call, tally));
        others.chain([(Cause::Launch, None, self.launch)]).filter(|row| row.2.idle_ns > 0)
    }
}
