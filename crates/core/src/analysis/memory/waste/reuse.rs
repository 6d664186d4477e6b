//! Finds objects that could have used the memory of one that is done with.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Rule;
use super::gaps::frontier;
use super::objects::Object;
use super::order::{OpId, Order, Tick};
use super::peak::Relief;
use super::rules::Finding;
use super::study::Study;

/// An object gives up after this many donors of its size turn out to be in concurrent use.
const MOST_TRIES: usize = 256;

/// An object whose memory is on offer. The best fit sorts first, and then what is freed last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Donor {
    requested: i64,
    freed: Reverse<Tick>,
    made: Tick,
    size: i64,
    pooled: bool,
    pub stack: i64,
    pub likely: bool,
}

impl Donor {
    fn of(object: &Object) -> Donor {
        let Object { requested, size, pooled, stack, likely, .. } = *object;
        let (made, freed) = (object.life.start, Reverse(object.life.end));
        Donor { requested, freed, made, size, pooled, stack, likely }
    }

    fn first_of(requested: i64) -> Donor {
        Donor { requested, freed: Reverse(Tick::MAX), ..Donor::default() }
    }
}

/// A donor's last use in each stream, the latest first: its own, or of one that it served.
type Offers = BTreeMap<Donor, Vec<OpId>>;

/// The offers of one space.
#[derive(Default)]
pub struct Market {
    /// Those that are still in use, by their last use.
    waiting: BTreeMap<(OpId, Donor), Vec<OpId>>,
    held: Offers,
    /// Those that went back to the driver. A pool reuses its own.
    released: Offers,
}

impl Market {
    /// Objects come in the order of their first uses. A donor may be larger by `slack`.
    pub fn serve(&mut self, study: &Study, object: &Object, slack: f64) -> Option<Finding> {
        while let Some(next) = self.waiting.first_entry()
            && next.key().0 < object.uses[0]
        {
            let ((_, donor), lasts) = next.remove_entry();
            self.held.insert(donor, lasts);
        }
        let taken = if object.inherited { None } else { self.take(&study.order, object, slack) };
        if study.saw_end(object) {
            // The two are now one piece of memory, which the longer-lived one stands for.
            let outlives = |donor: &Donor| donor.freed.0 >= object.life.end;
            let owner = taken.map(|(donor, _)| donor).filter(outlives).unwrap_or(Donor::of(object));
            let lasts = frontier(&study.order, object.uses.iter().rev());
            self.waiting.insert((lasts[0], owner), lasts);
        }
        let (donor, distance) = taken?;
        let shared = object.life.start.max(donor.made)..object.life.end.min(donor.freed.0);
        let mut finding = Finding::new(Rule::Redundant, object.size, Some(distance));
        finding.donor = Some(donor);
        if !shared.is_empty() {
            // The donor has to stay for as long as the object lives.
            let swapped = Relief { ticks: object.life.clone(), bytes: object.size - donor.size };
            finding.reliefs = vec![swapped, Relief { ticks: shared, bytes: donor.size }];
        }
        Some(finding)
    }

    /// The best offer, and how many operations lie between its last use and this one's first.
    fn take(&mut self, order: &Order, object: &Object, slack: f64) -> Option<(Donor, u64)> {
        let largest = object.requested.saturating_add((object.requested as f64 * slack) as i64);
        let sizes = Donor::first_of(object.requested)..Donor::first_of(largest.saturating_add(1));
        let (first, firsts) = (object.uses[0], frontier(order, object.uses.iter()));
        let free_by_then = |(donor, lasts): (&Donor, &Vec<OpId>)| {
            let over = lasts.iter().all(|&last| firsts.iter().all(|&op| order.precedes(last, op)));
            let between = || order.between(lasts[0] + 1..first, lasts, &firsts);
            over.then(|| (*donor, between().map_or(0, |found| found.count)))
        };
        let (mut gone, now) = (Vec::new(), order.op(first).tick);
        let still_held = |(donor, _): &(&Donor, _)| {
            gone.extend((donor.freed.0 < now).then_some(**donor));
            donor.freed.0 > now
        };
        let held = self.held.range(sizes.clone()).filter(still_held);
        let found = held.take(MOST_TRIES).find_map(free_by_then);
        for donor in gone {
            self.released.extend(self.held.remove_entry(&donor).filter(|_| !donor.pooled));
        }
        let released = || self.released.range(sizes).take(MOST_TRIES).find_map(free_by_then);
        let (donor, distance) = found.or_else(released)?;
        self.held.remove(&donor);
        self.released.remove(&donor);
        Some((donor, distance))
    }

    /// Withdraws what was freed before a tick. Gives the operations that the rest refer to.
    pub fn forget(&mut self, until: Tick) -> impl Iterator<Item = OpId> {
        self.waiting.retain(|(_, donor), _| donor.freed.0 >= until);
        self.held.retain(|donor, _| donor.freed.0 >= until);
        self.released.retain(|donor, _| donor.freed.0 >= until);
        let offers = self.waiting.values().chain(self.held.values()).chain(self.released.values());
        offers.flatten().copied()
    }
}
