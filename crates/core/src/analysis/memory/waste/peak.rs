//! The peak of a space, and what it would be with some bytes taken out for some of the time.

use std::ops::Range;

use super::objects::Object;
use super::order::Tick;

/// Bytes that a fix takes off the level. They are negative where it adds some.
#[derive(Clone, Debug)]
pub struct Relief {
    pub ticks: Range<Tick>,
    pub bytes: i64,
}

/// The level over time, in a tree that gives the highest of any stretch.
pub struct Profile {
    /// Where each level begins.
    ticks: Vec<Tick>,
    /// The levels fill its second half. An earlier node is the higher of its two children.
    tree: Vec<i64>,
}

/// The running total of some reliefs, wherever it changes. It starts at tick 0.
fn totals(reliefs: impl Iterator<Item = Relief>) -> Vec<(Tick, i64)> {
    let edges = reliefs.filter(|relief| !relief.ticks.is_empty());
    let edges = edges.flat_map(|r| [(r.ticks.start, r.bytes), (r.ticks.end, -r.bytes)]);
    let mut edges: Vec<_> = edges.chain([(0, 0)]).collect();
    edges.sort_unstable_by_key(|&(tick, _)| tick);
    let mut total = 0i64;
    for (_, bytes) in &mut edges {
        total = total.saturating_add(*bytes);
        *bytes = total;
    }
    edges.dedup_by(|later, kept| {
        let same = later.0 == kept.0;
        if same {
            kept.1 = later.1;
        }
        same
    });
    edges
}

impl Profile {
    pub fn of<'a>(objects: impl Iterator<Item = &'a Object>) -> Profile {
        let held = objects.map(|object| Relief { ticks: object.life.clone(), bytes: object.size });
        let (ticks, levels): (Vec<_>, Vec<_>) = totals(held).into_iter().unzip();
        let mut tree = levels.repeat(2);
        for node in (1..ticks.len()).rev() {
            tree[node] = tree[2 * node].max(tree[2 * node + 1]);
        }
        Profile { ticks, tree }
    }

    pub fn peak(&self) -> i64 {
        self.tree[1]
    }

    /// The last level that begins before a tick, searching on from an earlier one.
    fn level_before(&self, tick: Tick, from: usize) -> usize {
        let rest = &self.ticks[from..];
        let mut reach = 1;
        while rest.get(reach).is_some_and(|&begins| begins < tick) {
            reach *= 2;
        }
        from + rest[..reach.min(rest.len())].partition_point(|&begins| begins < tick) - 1
    }

    fn highest(&self, levels: Range<usize>) -> i64 {
        let (mut low, mut high) = (self.ticks.len() + levels.start, self.ticks.len() + levels.end);
        let mut highest = 0;
        while low < high {
            if low % 2 == 1 {
                highest = highest.max(self.tree[low]);
            }
            if high % 2 == 1 {
                highest = highest.max(self.tree[high - 1]);
            }
            (low, high) = (low.div_ceil(2), high / 2);
        }
        highest
    }

    /// The new peak, wherever it then lies.
    pub fn peak_with(&self, reliefs: Vec<Relief>) -> i64 {
        let totals = totals(reliefs.into_iter());
        let ends = totals.iter().skip(1).map(|&(tick, _)| tick).chain([Tick::MAX]);
        let stretches = totals.iter().zip(ends).filter(|((start, _), end)| start < end);
        let mut last = 0;
        let level = |(&(start, bytes), end): (&(Tick, i64), Tick)| {
            let first = self.level_before(start + 1, last);
            last = self.level_before(end, first);
            self.highest(first..last + 1).saturating_sub(bytes)
        };
        stretches.map(level).max().unwrap_or(0)
    }
}
