//! Finds objects that could have used the memory of one that is done with.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::Rule;
use super::gaps::frontier;
use super::objects::{Object, ObjectId};
use super::order::{OpId, Tick};
use super::peak::Relief;
use super::rules::Finding;
use super::study::Study;

/// An object gives up after this many donors of its size turn out to be in concurrent use.
const MOST_TRIES: usize = 256;

/// Memory that is on offer. The best fit sorts first, and then what is freed last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    size: i64,
    freed: Reverse<Tick>,
    owner: ObjectId,
    /// The last object to use it, which is the owner or one that it served.
    user: ObjectId,
}

impl Offer {
    fn first_of(size: i64) -> Offer {
        Offer { size, freed: Reverse(Tick::MAX), owner: 0, user: 0 }
    }
}

struct Market<'a> {
    study: &'a Study,
    slack: f64,
    /// Offers, by the last use that they wait for.
    waiting: BinaryHeap<Reverse<(OpId, Offer)>>,
    held: BTreeSet<Offer>,
    /// Those that went back to the driver. A pool reuses its own.
    released: BTreeSet<Offer>,
}

/// Goes through the used objects of one space, and gives those that have a donor.
pub fn redundant(study: &Study, mut ids: Vec<ObjectId>, slack: f64) -> Vec<(ObjectId, Finding)> {
    let (waiting, held, released) = Default::default();
    let mut market = Market { study, slack, waiting, held, released };
    ids.sort_by_key(|&id| market.object(id).uses[0]);
    ids.into_iter().filter_map(|id| Some((id, market.serve(id)?))).collect()
}

impl<'a> Market<'a> {
    fn object(&self, id: ObjectId) -> &'a Object {
        &self.study.objects.all[id as usize]
    }

    fn serve(&mut self, id: ObjectId) -> Option<Finding> {
        let object = self.object(id);
        while let Some(&Reverse((last, offer))) = self.waiting.peek()
            && last < object.uses[0]
        {
            self.waiting.pop();
            self.held.insert(offer);
        }
        let taken = if object.inherited { None } else { self.take(object) };
        if self.study.saw_end(object) {
            // The two are now one piece of memory, which the longer-lived one stands for.
            let outlives = |owner: &ObjectId| self.object(*owner).life.end >= object.life.end;
            let owner = taken.map(|(offer, _)| offer.owner).filter(outlives).unwrap_or(id);
            let (size, freed) = (self.object(owner).requested, self.object(owner).life.end);
            let offer = Offer { size, freed: Reverse(freed), owner, user: id };
            self.waiting.push(Reverse((object.uses[object.uses.len() - 1], offer)));
        }
        let (offer, distance) = taken?;
        let donor = self.object(offer.owner);
        let shared = object.life.start.max(donor.life.start)..object.life.end.min(donor.life.end);
        let mut finding = Finding::new(Rule::Redundant, object.size, Some(distance));
        finding.donor = Some(offer.owner);
        if !shared.is_empty() {
            // The donor has to stay for as long as the object lives.
            let swapped = Relief { ticks: object.life.clone(), bytes: object.size - donor.size };
            finding.reliefs = vec![swapped, Relief { ticks: shared, bytes: donor.size }];
        }
        Some(finding)
    }

    /// The best offer, and how many operations lie between its last use and this one's first.
    fn take(&mut self, object: &Object) -> Option<(Offer, u32)> {
        let (order, all) = (&self.study.order, &self.study.objects.all);
        let largest =
            object.requested.saturating_add((object.requested as f64 * self.slack) as i64);
        let sizes = Offer::first_of(object.requested)..Offer::first_of(largest.saturating_add(1));
        let (first, firsts) = (object.uses[0], frontier(order, object.uses.iter()));
        let free_by_then = |offer: &Offer| {
            let lasts = frontier(order, all[offer.user as usize].uses.iter().rev());
            let over = lasts.iter().all(|&last| firsts.iter().all(|&op| order.precedes(last, op)));
            let between = || order.between(lasts[0] + 1..first, &lasts, &firsts);
            over.then(|| (*offer, between().map_or(0, |found| found.count)))
        };
        let (mut gone, now) = (Vec::new(), order.op(first).tick);
        let still_held = |offer: &&Offer| {
            gone.extend((offer.freed.0 < now).then_some(**offer));
            offer.freed.0 > now
        };
        let held = self.held.range(sizes.clone()).filter(still_held);
        let found = held.take(MOST_TRIES).find_map(free_by_then);
        for offer in gone {
            self.held.remove(&offer);
            self.released.extend((!all[offer.owner as usize].pooled).then_some(offer));
        }
        let released = || self.released.range(sizes).take(MOST_TRIES).find_map(free_by_then);
        let (offer, distance) = found.or_else(released)?;
        self.held.remove(&offer);
        self.released.remove(&offer);
        Some((offer, distance))
    }
}
