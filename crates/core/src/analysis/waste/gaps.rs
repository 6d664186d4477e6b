//! The intervals of an object's life in which the GPU works on other things.

use std::ops::Range;

use super::objects::{NEVER, Object};
use super::order::{Between, OpId, Order, Tick};

#[derive(Clone, Debug)]
pub struct Gap {
    /// The operations that the dependencies put in it.
    pub count: u64,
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

/// What remains of an object's uses and gaps from before a compaction.
#[derive(Clone, Debug)]
pub struct CompactedUses {
    /// How many of its `uses` are from then: the last in each stream.
    pub uses: usize,
    /// The operations before its first use, and the most between any two.
    before: Option<u64>,
    within: Option<u64>,
}

impl CompactedUses {
    pub fn has_gaps(&self) -> bool {
        self.before.or(self.within).is_some()
    }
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

/// The last use in each stream before `until`, the latest first.
fn last_uses(order: &Order, object: &Object, until: OpId) -> Vec<OpId> {
    frontier(order, object.uses[..object.uses.partition_point(|&op| op < until)].iter().rev())
}

/// The operations with which the gap that is open at `until` may start, and the ticks.
pub fn openings(order: &Order, object: &Object, until: OpId) -> (Vec<OpId>, Vec<Tick>) {
    let past = last_uses(order, object, until);
    let from = past.first().map_or_else(|| order.issued(object.life.clone()).start, |op| op + 1);
    let ops: Vec<_> =
        order.in_each_stream(from..OpId::MAX, &past, &[]).map(|it| it.first).collect();
    let last_use = past.first().map(|&op| order.op(op).tick + 1);
    let ticks = ops.iter().map(|&op| order.opening(op)).chain(last_use).collect();
    (ops, ticks)
}

/// Drops an object's uses before `until`, but for those that its next gap follows.
pub fn forget(order: &Order, object: &mut Object, until: OpId) {
    let Some(gaps) = Gaps::until(order, object, until) else { return };
    let past = last_uses(order, object, until);
    let longest = |gaps: &[Gap]| gaps.iter().map(|gap| gap.count).max().filter(|_| object.named);
    let (before, within) = (longest(gaps.before.as_slice()), longest(&gaps.within));
    object.earlier = Some(Box::new(CompactedUses { uses: past.len(), before, within }));
    let count = object.uses.partition_point(|&op| op < until);
    object.uses.splice(..count, past.into_iter().rev());
    object.uses.shrink_to_fit();
}

impl Gaps {
    /// `None` for an object with no use.
    pub fn of(order: &Order, object: &Object) -> Option<Gaps> {
        let mut gaps = Gaps::until(order, object, OpId::MAX)?;
        let (past, end) =
            (last_uses(order, object, OpId::MAX), order.issued(object.life.clone()).end);
        gaps.after = order.between(past[0] + 1..end, &past, &[]).map(|found| Gap {
            count: found.count,
            ticks: order.opening(found.first)..object.life.end,
        });
        gaps.needed.end =
            gaps.after.as_ref().map_or(order.op(end - 1).tick + 1, |gap| gap.ticks.start);
        Some(gaps)
    }

    /// Those that a use before `until` ends. Compacted ones have a count, but no ticks.
    pub fn until(order: &Order, object: &Object, until: OpId) -> Option<Gaps> {
        let uses = &object.uses[..];
        let first = *uses.first().filter(|&&op| op < until)?;
        // It can go once the operation before the gap is issued, and come back for the one after.
        let gap = |found: Between, start| Gap {
            count: found.count,
            ticks: start..order.closing(found.last),
        };
        let mut coming = frontier(order, uses.iter());
        let (before, mut within, start, known) = match object.earlier.as_deref() {
            Some(&CompactedUses { uses, before, within }) => {
                let old = |count| Gap { count, ticks: 0..0 };
                (before.map(old), Vec::from_iter(within.map(old)), object.life.start, uses)
            }
            None => {
                let from = order.issued(object.life.clone()).start;
                let before = order.between(from..first, &[], &coming);
                let before = before.map(|found| gap(found, object.life.start));
                let start = before.as_ref().map_or(order.op(from).tick, |gap| gap.ticks.end);
                (before, Vec::new(), start, 0)
            }
        };

        let mut past = Vec::new();
        for (index, pair) in uses.windows(2).enumerate().take_while(|(_, pair)| pair[1] < until) {
            let (op, stream) = (pair[0], order.stream_of(pair[0]));
            past.retain(|&other| order.stream_of(other) != stream);
            past.push(op);
            coming.retain(|&other| other != op);
            coming.extend(uses[index + 1..].iter().find(|&&next| order.stream_of(next) == stream));
            if index + 1 >= known {
                let found = order.between(op + 1..pair[1], &past, &coming);
                within.extend(found.map(|found| gap(found, order.opening(found.first))));
            }
        }
        Some(Gaps { before, within, after: None, needed: start..NEVER })
    }
}
