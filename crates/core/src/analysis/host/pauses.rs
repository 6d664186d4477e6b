//! What the host did in any span of time, whether or not the GPU idled in it.

use std::ops::Range;

use foldhash::HashMap;

use super::Kind;
use super::scan::{blame, sampling};
use super::stacks::Stacks;
use super::threads::Threads;
use crate::{Result, Trace};

/// A `kind` and a call site, as in `host_stalls`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Activity {
    pub kind: &'static str,
    pub call_site: Option<String>,
    /// Whether it is PyTorch's own work between two launches.
    pub dispatches: bool,
}

pub struct Pauses<'a> {
    threads: Threads<'a>,
    stacks: Stacks,
    period_ns: i64,
}

impl<'a> Pauses<'a> {
    /// `None` if the rank has no stacks of its threads.
    pub fn new(trace: &'a Trace, rank: i64) -> Result<Option<Self>> {
        let Some((sampled, period_ns, stacks)) = sampling(trace, rank)? else { return Ok(None) };
        Ok(Some(Pauses { threads: Threads::new(trace, rank, sampled), stacks, period_ns }))
    }

    /// The share of a span that each activity has, by the samples that were taken within it.
    /// Spans must come in order. `callers` are as for `Threads::doing`.
    pub fn during(
        &mut self,
        span: Range<i64>,
        callers: [Option<i64>; 2],
    ) -> Result<Vec<(Activity, f64)>> {
        let Pauses { threads, stacks, period_ns } = self;
        let (mut found, mut time_ns) = (HashMap::<_, i64>::default(), span.start);
        while time_ns < span.end {
            let until_ns = threads.advance(time_ns, stacks)?.min(span.end);
            let doing = threads.doing(callers, stacks);
            let sampled = |first_ns: i64| {
                let period_ns = (*period_ns).max(1);
                let count = |ns: i64| (ns - 1 - first_ns).div_euclid(period_ns);
                (count(until_ns) - count(time_ns)) * period_ns
            };
            if doing.state.is_some() {
                let ns = doing.sampled_ns.map_or(until_ns - time_ns, sampled);
                *found.entry(blame(stacks, doing)).or_default() += ns;
            }
            time_ns = until_ns;
        }
        let all_ns = found.values().sum::<i64>() as f64;
        let mut found: Vec<_> = found.into_iter().filter(|found| found.1 > 0).collect();
        found.sort_unstable();
        let described = found.into_iter().map(|((stack, kind), ns)| {
            let stack = stack.map(|stack| stacks.get(stack));
            let inside = stack.and_then(|stack| stacks.place(stack.inside?).file.as_deref());
            let in_pytorch = inside.is_some_and(|file| {
                file.rsplit("-packages/").next().is_some_and(|file| file.contains("torch/"))
            });
            let activity = Activity {
                kind: kind.name(),
                call_site: stack.map(|stack| stacks.place(stack.line).describe()),
                dispatches: in_pytorch && matches!(kind, Kind::Compute | Kind::Blocked),
            };
            (activity, ns as f64 / all_ns)
        });
        Ok(described.collect())
    }
}
