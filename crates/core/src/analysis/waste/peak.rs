//! The peak of a pool, and what it would be with some bytes taken out for some of the time.

use std::ops::Range;

use super::objects::Object;
use super::order::Tick;

/// Bytes that a fix takes off the level. They are negative where it adds some.
#[derive(Clone, Debug)]
pub struct BytesSaved {
    pub ticks: Range<Tick>,
    pub bytes: i64,
}

/// The level over time, in a tree that gives the highest of any interval.
pub struct LevelTree {
    /// Where each level begins.
    ticks: Vec<Tick>,
    /// The levels fill its second half. An earlier node is the higher of its two children.
    tree: Vec<i64>,
}

/// The levels before a compaction: the highest from each mark to the next.
#[derive(Default)]
pub struct CompactedLevels {
    levels: Vec<(Tick, i64)>,
    pub end: Tick,
}

/// The savings of one fix.
///
/// Before a compaction, later savings can only start or end at a few *marks*. Between two marks
/// only the highest level that is left matters, and one saving that leaves as much stands for all.
#[derive(Default)]
pub struct Fix {
    savings: Vec<BytesSaved>,
    /// In order, from tick 0 to the compaction point.
    marks: Box<[Tick]>,
}

impl Fix {
    /// One that does not keep to the marks is cut down to them.
    pub fn extend(&mut self, savings: Vec<BytesSaved>) {
        let marks = &self.marks;
        self.savings.extend(savings.into_iter().map(|BytesSaved { ticks, bytes }| {
            let next = |tick| marks.get(marks.partition_point(|&mark| mark < tick)).copied();
            let previous = |tick| marks[marks.partition_point(|&mark| mark <= tick) - 1];
            let end = next(ticks.end).map_or(ticks.end, |_| previous(ticks.end));
            BytesSaved { ticks: next(ticks.start).unwrap_or(ticks.start)..end, bytes }
        }));
    }

    pub fn condense(&mut self, tree: &LevelTree, marks: &[Tick]) {
        let cut = marks[marks.len() - 1];
        let mut highest = vec![(0, i64::MIN); marks.len()];
        let mut mark = 0;
        for (start, level, bytes) in tree.intervals(&self.savings, marks) {
            mark += marks[mark + 1..].iter().take_while(|&&next| next <= start).count();
            let (before, after) = &mut highest[mark];
            (*before, *after) = (level.max(*before), level.saturating_sub(bytes).max(*after));
        }
        let old = marks.windows(2).zip(highest).map(|(ends, (before, after))| BytesSaved {
            ticks: ends[0]..ends[1],
            bytes: before.saturating_sub(after),
        });
        let later =
            |it: &BytesSaved| BytesSaved { ticks: it.ticks.start.max(cut)..it.ticks.end, ..*it };
        let all = old.chain(self.savings.iter().map(later));
        self.savings = all.filter(|it| it.bytes != 0 && !it.ticks.is_empty()).collect();
        self.marks = marks.into();
    }
}

/// The running total of some savings, wherever it changes, and at each of `also`.
fn totals(
    savings: impl Iterator<Item = BytesSaved>,
    also: impl IntoIterator<Item = Tick>,
) -> Vec<(Tick, i64)> {
    let edges = savings.filter(|saving| !saving.ticks.is_empty());
    let edges = edges.flat_map(|r| [(r.ticks.start, r.bytes), (r.ticks.end, -r.bytes)]);
    let mut edges: Vec<_> = edges.chain(also.into_iter().map(|tick| (tick, 0))).collect();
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

impl LevelTree {
    /// `objects` are all that live at or after the end of `past`.
    pub fn of<'a>(past: &CompactedLevels, objects: impl Iterator<Item = &'a Object>) -> LevelTree {
        let held = objects.map(|object| BytesSaved {
            ticks: object.life.start.max(past.end)..object.life.end,
            bytes: object.size,
        });
        let levels = past.levels.iter().copied().chain(totals(held, [past.end]));
        let (ticks, levels): (Vec<_>, Vec<_>) = levels.unzip();
        let mut tree = levels.repeat(2);
        for node in (1..ticks.len()).rev() {
            tree[node] = tree[2 * node].max(tree[2 * node + 1]);
        }
        LevelTree { ticks, tree }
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

    /// For each interval between two marks or edges of savings: its start, its highest level, and
    /// the bytes that are taken off it.
    fn intervals(
        &self,
        savings: &[BytesSaved],
        marks: &[Tick],
    ) -> impl Iterator<Item = (Tick, i64, i64)> + use<'_> {
        let totals = totals(savings.iter().cloned(), marks.iter().copied().chain([0, Tick::MAX]));
        let mut last = 0;
        (1..totals.len()).map(move |at| {
            let ((start, bytes), (end, _)) = (totals[at - 1], totals[at]);
            let first = self.level_before(start + 1, last);
            last = self.level_before(end, first);
            (start, self.highest(first..last + 1), bytes)
        })
    }

    /// The new peak, wherever it then lies.
    pub fn peak_with(&self, fix: &Fix) -> i64 {
        let left = |(_, level, bytes): (Tick, i64, i64)| level.saturating_sub(bytes);
        self.intervals(&fix.savings, &[]).map(left).max().unwrap_or(0)
    }

    /// What fixes with some of these marks need of the levels up to the last.
    pub fn past(&self, marks: &[Tick]) -> CompactedLevels {
        let levels = self.intervals(&[], marks).map(|(start, level, _)| (start, level));
        CompactedLevels {
            levels: levels.take(marks.len() - 1).collect(),
            end: marks[marks.len() - 1],
        }
    }
}
