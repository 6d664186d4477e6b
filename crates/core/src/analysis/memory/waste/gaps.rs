//! The stretches of an object's life in which the GPU works on other things.

use std::ops::Range;

use super::objects::Object;
use super::order::{Between, OpId, Order, Tick};

#[derive(Clone, Debug)]
pub struct Gap {
    /// The operations that the dependencies put in it.
    pub count: u32,
    /// When the object need not be there.
    pub ticks: Range<Tick>,
}

/// An object that is used has a gap before its first use, after its last, and between any two.
pub struct Gaps {
    pub before: Option<Gap>,
    pub within: Vec<Gap>,
    pub after: Option<Gap>,
    /// From its first use to its last, with the work that may run at the same time as those.
    pub needed: Range<Tick>,
}

/// The first use in each stream, or with the uses reversed, the last.
pub fn frontier<'a>(order: &Order, uses: impl Iterator<Item = &'a OpId>) -> Vec<OpId> {
    let mut found: Vec<OpId> = Vec::new();
    for &op in uses {
        if found.iter().all(|&known| order.stream_of(known) != order.stream_of(op)) {
            found.push(op);
        }
    }
    found
}

impl Gaps {
    pub fn of(order: &Order, object: &Object) -> Option<Gaps> {
        let uses = &object.uses[..];
        let (first, last) = (*uses.first()?, *uses.last()?);
        let alive = order.issued(object.life.clone());
        // It can go once the operation before the gap is issued, and come back for the one after.
        let leaves = |found: &Between| order.op(found.first - 1).tick + 1;
        let returns = |found: &Between| order.op(found.last + 1).tick;
        let gap = |found: Between, ticks| Gap { count: found.count, ticks };

        let mut coming = frontier(order, uses.iter());
        let before = order.between(alive.start..first, &[], &coming);
        let before = before.map(|found| gap(found, object.life.start..returns(&found)));

        let (mut past, mut within) = (Vec::new(), Vec::new());
        for (index, &op) in uses.iter().enumerate() {
            let (stream, rest) = (order.stream_of(op), &uses[index + 1..]);
            past.retain(|&known| order.stream_of(known) != stream);
            past.push(op);
            coming.retain(|&known| known != op);
            coming.extend(rest.iter().find(|&&next| order.stream_of(next) == stream));
            let found = rest.first().and_then(|&next| order.between(op + 1..next, &past, &coming));
            within.extend(found.map(|found| gap(found, leaves(&found)..returns(&found))));
        }

        let after = order.between(last + 1..alive.end, &past, &[]);
        let after = after.map(|found| gap(found, leaves(&found)..object.life.end));
        let start = before.as_ref().map_or(order.op(alive.start).tick, |gap| gap.ticks.end);
        let end = after.as_ref().map_or(order.op(alive.end - 1).tick + 1, |gap| gap.ticks.start);
        Some(Gaps { before, within, after, needed: start..end })
    }
}
