//! Finds objects that could have used the memory of one that is done with.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Rule;
use super::access_scan::AccessScan;
use super::gaps::frontier;
use super::objects::Object;
use super::order::{OpId, Order, Tick};
use super::peak::BytesSaved;
use super::rules::Finding;

/// An object gives up after this many candidates of its size turn out to be in concurrent use.
const MOST_TRIES: usize = 256;

/// An object whose memory can be reused. The best fit sorts first, and then what is freed last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReuseCandidate {
    requested: i64,
    freed: Reverse<Tick>,
    made: Tick,
    size: i64,
    pooled: bool,
    pub stack: i64,
    pub likely: bool,
}

impl ReuseCandidate {
    fn of(object: &Object) -> ReuseCandidate {
        let Object { requested, size, pooled, stack, likely, .. } = *object;
        let (made, freed) = (object.life.start, Reverse(object.life.end));
        ReuseCandidate { requested, freed, made, size, pooled, stack, likely }
    }

    fn first_of(requested: i64) -> ReuseCandidate {
        ReuseCandidate { requested, freed: Reverse(Tick::MAX), ..ReuseCandidate::default() }
    }
}

/// A candidate's last use in each stream, the latest first: its own, or of one that it served.
type Candidates = BTreeMap<ReuseCandidate, Vec<OpId>>;

/// The reuse candidates of one pool.
#[derive(Default)]
pub struct ReusePool {
    /// Those that are still in use, by their last use.
    waiting: BTreeMap<(OpId, ReuseCandidate), Vec<OpId>>,
    held: Candidates,
    /// Those that went back to the driver. A pool reuses its own.
    released: Candidates,
}

impl ReusePool {
    /// Objects come in the order of their first uses. A candidate may be larger by `slack`.
    pub fn serve(&mut self, scan: &AccessScan, object: &Object, slack: f64) -> Option<Finding> {
        while let Some(next) = self.waiting.first_entry()
            && next.key().0 < object.uses[0]
        {
            let ((_, candidate), lasts) = next.remove_entry();
            self.held.insert(candidate, lasts);
        }
        let taken = if object.inherited { None } else { self.take(&scan.order, object, slack) };
        if scan.saw_end(object) {
            // The two are now one piece of memory, which the longer-lived one stands for.
            let outlives = |candidate: &ReuseCandidate| candidate.freed.0 >= object.life.end;
            let owner = taken
                .map(|(candidate, _)| candidate)
                .filter(outlives)
                .unwrap_or(ReuseCandidate::of(object));
            let lasts = frontier(&scan.order, object.uses.iter().rev());
            self.waiting.insert((lasts[0], owner), lasts);
        }
        let (candidate, distance) = taken?;
        let shared = object.life.start.max(candidate.made)..object.life.end.min(candidate.freed.0);
        let mut finding = Finding::new(Rule::Redundant, object.size, Some(distance));
        finding.candidate = Some(candidate);
        if !shared.is_empty() {
            // The candidate has to stay for as long as the object lives.
            let swapped =
                BytesSaved { ticks: object.life.clone(), bytes: object.size - candidate.size };
            finding.savings = vec![swapped, BytesSaved { ticks: shared, bytes: candidate.size }];
        }
        Some(finding)
    }

    /// The best candidate, and how many operations lie between its last use and this one's first.
    fn take(
        &mut self,
        order: &Order,
        object: &Object,
        slack: f64,
    ) -> Option<(ReuseCandidate, u64)> {
        let largest = object.requested.saturating_add((object.requested as f64 * slack) as i64);
        let sizes = ReuseCandidate::first_of(object.requested)
            ..ReuseCandidate::first_of(largest.saturating_add(1));
        let (first, firsts) = (object.uses[0], frontier(order, object.uses.iter()));
        let free_by_then = |(candidate, lasts): (&ReuseCandidate, &Vec<OpId>)| {
            let over = lasts.iter().all(|&last| firsts.iter().all(|&op| order.precedes(last, op)));
            let between = || order.between(lasts[0] + 1..first, lasts, &firsts);
            over.then(|| (*candidate, between().map_or(0, |found| found.count)))
        };
        let (mut gone, now) = (Vec::new(), order.op(first).tick);
        let still_held = |(candidate, _): &(&ReuseCandidate, _)| {
            gone.extend((candidate.freed.0 < now).then_some(**candidate));
            candidate.freed.0 > now
        };
        let held = self.held.range(sizes.clone()).filter(still_held);
        let found = held.take(MOST_TRIES).find_map(free_by_then);
        for candidate in gone {
            self.released.extend(self.held.remove_entry(&candidate).filter(|_| !candidate.pooled));
        }
        let released = || self.released.range(sizes).take(MOST_TRIES).find_map(free_by_then);
        let (candidate, distance) = found.or_else(released)?;
        self.held.remove(&candidate);
        self.released.remove(&candidate);
        Some((candidate, distance))
    }

    /// Withdraws what was freed before a tick. Gives the operations that the rest refer to.
    pub fn forget(&mut self, until: Tick) -> impl Iterator<Item = OpId> {
        self.waiting.retain(|(_, candidate), _| candidate.freed.0 >= until);
        self.held.retain(|candidate, _| candidate.freed.0 >= until);
        self.released.retain(|candidate, _| candidate.freed.0 >= until);
        let candidates =
            self.waiting.values().chain(self.held.values()).chain(self.released.values());
        candidates.flatten().copied()
    }
}
