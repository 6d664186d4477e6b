//! Follows the bytes of one live object, for the four rules that look inside it.

use std::ops::Range;

use foldhash::HashMap;
use gpuscope_format::{StrId, word};
use rangemap::{RangeMap, RangeSet};

use super::operations::{ObjectAccess, Operation};
use super::order::OpId;

/// Past this many separate runs of bytes, an object forgets detail. That can only hide findings.
const MOST_RUNS: usize = 1 << 12;

/// Of the writes that were overwritten unread, the one that lost the most at once.
#[derive(Clone, Copy, Debug)]
pub struct DeadWrite {
    pub write: OpId,
    pub overwrite: OpId,
    pub bytes: i64,
}

/// The launch whose accesses varied the most across the object.
#[derive(Clone, Copy, Debug)]
pub struct Unevenness {
    pub kernel: OpId,
    pub variation: f64,
    /// The bytes that it touched more often than the mean.
    pub hot_bytes: i64,
    pub share: f64,
}

/// What all operations together touched.
#[derive(Clone, Copy, Debug)]
pub struct Coverage {
    /// At most, with an allowance for what sampling left out.
    pub touched_bytes: i64,
    /// The longest run that nothing was seen to touch.
    pub longest_gap_bytes: i64,
    /// Their number and the largest, if no two operations touched the same byte.
    pub slices: Option<(i64, i64)>,
    /// The share of the launches and blocks that was seen.
    pub share: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ByteFindings {
    pub dead_write: Option<DeadWrite>,
    pub unevenness: Option<Unevenness>,
    pub coverage: Option<Coverage>,
}

impl ByteFindings {
    /// Those that it refers to.
    pub fn operations(&self) -> impl Iterator<Item = OpId> {
        let writes = self.dead_write.iter().flat_map(|dead| [dead.write, dead.overwrite]);
        writes.chain(self.unevenness.map(|found| found.kernel))
    }
}

/// Two bounds on the bytes that an operation was the first to touch: by where its spans lie,
/// and by its traffic, which is the lower where they have holes.
type NewBytes = [f64; 2];

#[derive(Default)]
struct AccessCounts {
    touched: RangeSet<i64>,
    gained: NewBytes,
    /// For each kernel, its launches that sampling skipped, and the gain of the last one seen.
    kernels: HashMap<Option<StrId>, (f64, Option<NewBytes>)>,
    overlapped: bool,
    largest: f64,
    seen: i64,
    skipped: i64,
    shares: f64,
}

#[derive(Default)]
pub struct ByteUsage {
    inside: ByteFindings,
    /// What copies and memsets wrote, and nothing has read since.
    unread: RangeMap<i64, OpId>,
    tally: Option<Box<AccessCounts>>,
    /// Something touched it, and there is no telling where.
    obscured: bool,
}

fn length(range: &Range<i64>) -> i64 {
    range.end - range.start
}

impl ByteUsage {
    /// Those that it refers to.
    pub fn operations(&self) -> impl Iterator<Item = OpId> {
        self.unread.iter().map(|(_, &write)| write).chain(self.inside.operations())
    }

    /// For an operation that may have read any of it.
    pub fn obscure(&mut self) {
        (self.obscured, self.tally) = (true, None);
        self.unread.clear();
    }

    /// `sampled` says that launches were skipped on purpose. Gives the bytes that the operation
    /// touched, if they are known.
    pub fn add(
        &mut self,
        id: OpId,
        operation: &Operation,
        touches: &[ObjectAccess],
        sampled: bool,
    ) -> Option<i64> {
        self.follow_writes(id, operation, touches);
        let share = operation.share();
        let exact = |touch: &ObjectAccess| touch.density.is_some();
        // A sampled launch also has an inexact span for each object, which adds nothing here.
        let is_known =
            |touch: &ObjectAccess| exact(touch) || share < 1.0 && touch.mode != word::ARGUMENT;
        if !touches.iter().all(is_known) || !touches.iter().any(exact) {
            let skipped =
                sampled && !operation.is_transfer() && operation.row.observed != Some(word::ARGS);
            if !skipped || touches.iter().any(|touch| touch.mode == word::ARGUMENT) {
                (self.obscured, self.tally) = (true, None);
            } else if !self.obscured {
                let tally = self.tally.get_or_insert_default();
                tally.kernels.entry(operation.row.name).or_default().0 += 1.0;
                tally.skipped += 1;
            }
            return None;
        }
        let runs = densities(touches);
        if !operation.is_transfer() {
            let found = unevenness(id, &runs, share);
            if self.inside.unevenness.map_or(0.0, |old| old.variation) < found.variation {
                self.inside.unevenness = Some(found);
            }
        }
        let touched = runs.iter().map(|(bytes, density)| length(bytes) as f64 * density.min(1.0));
        let touched = touched.sum::<f64>();
        if !self.obscured {
            self.tally.get_or_insert_default().add(operation, &runs, touched);
        }
        (share == 1.0).then_some(touched.round() as i64)
    }

    fn follow_writes(&mut self, id: OpId, operation: &Operation, touches: &[ObjectAccess]) {
        for touch in touches.iter().filter(|touch| touch.mode != word::WRITE) {
            match touch.density {
                Some(_) => self.unread.remove(touch.bytes.clone()),
                None => self.unread.clear(),
            }
        }
        if !operation.is_transfer() {
            return;
        }
        let mut lost: HashMap<OpId, i64> = HashMap::default();
        let solid = |touch: &&ObjectAccess| touch.mode == word::WRITE && touch.density >= Some(1.0);
        for ObjectAccess { bytes, .. } in touches.iter().filter(solid) {
            for (old, &write) in self.unread.overlapping(bytes).filter(|(_, write)| **write != id) {
                *lost.entry(write).or_default() +=
                    old.end.min(bytes.end) - old.start.max(bytes.start);
            }
            self.unread.insert(bytes.clone(), id);
        }
        let worst = lost.into_iter().max_by_key(|&(write, bytes)| (bytes, write));
        if let Some((write, bytes)) = worst
            && self.inside.dead_write.is_none_or(|old| old.bytes < bytes)
        {
            self.inside.dead_write = Some(DeadWrite { write, overwrite: id, bytes });
        }
        if self.unread.len() > MOST_RUNS {
            self.unread.clear();
        }
    }

    /// `size` is what the program asked for.
    pub fn finish(self, size: i64) -> ByteFindings {
        ByteFindings { coverage: self.tally.and_then(|tally| tally.coverage(size)), ..self.inside }
    }
}

impl AccessCounts {
    fn add(&mut self, operation: &Operation, runs: &[(Range<i64>, f64)], touched: f64) {
        let spanned: i64 = runs.iter().map(|(bytes, _)| length(bytes)).sum();
        let gaps = runs.iter().flat_map(|(bytes, _)| self.touched.gaps(bytes));
        let fresh: i64 = gaps.map(|gap| length(&gap)).sum();
        runs.iter().for_each(|(bytes, _)| self.touched.insert(bytes.clone()));
        let gain = [fresh as f64, touched].map(|bytes| bytes / operation.share());
        self.gained = [0, 1].map(|bound| self.gained[bound] + gain[bound]);
        if !operation.is_transfer() {
            self.kernels.entry(operation.row.name).or_default().1 = Some(gain);
        }
        self.overlapped |= fresh < spanned;
        self.largest = self.largest.max(spanned as f64 / operation.share());
        self.seen += 1;
        self.shares += operation.share();
        if self.touched.len() > MOST_RUNS {
            self.coarsen();
        }
    }

    /// Counts the smaller half of the gaps as touched.
    fn coarsen(&mut self) {
        let pairs = self.touched.iter().zip(self.touched.iter().skip(1));
        let mut gaps: Vec<_> = pairs.map(|(low, high)| low.end..high.start).collect();
        gaps.sort_by_key(length);
        for gap in gaps.drain(..gaps.len() - MOST_RUNS / 2) {
            self.gained[0] += length(&gap) as f64;
            self.touched.insert(gap);
        }
    }

    /// A skipped launch is taken to add as much as the last one of its kernel that was seen.
    fn coverage(&self, size: i64) -> Option<Coverage> {
        let mut gained = self.gained;
        for &(skipped, gain) in self.kernels.values() {
            let gain = gain?;
            gained = [0, 1].map(|bound| gained[bound] + skipped * gain[bound]);
        }
        let (whole, operations) = (0..size, self.seen + self.skipped);
        let gaps = self.touched.gaps(&whole).map(|gap| length(&gap));
        let sliced = !self.overlapped && self.seen > 1;
        Some(Coverage {
            touched_bytes: (gained[0].min(gained[1]).round() as i64).min(size),
            longest_gap_bytes: gaps.max().unwrap_or(0),
            slices: sliced.then_some((operations, self.largest.round() as i64)),
            share: self.shares / operations as f64,
        })
    }
}

/// The exact spans as runs that do not overlap, with reads and writes added up.
fn densities(touches: &[ObjectAccess]) -> Vec<(Range<i64>, f64)> {
    let mut edges = Vec::with_capacity(2 * touches.len());
    for touch in touches {
        if let Some(density) = touch.density {
            edges.extend([(touch.bytes.start, 1, density), (touch.bytes.end, -1, -density)]);
        }
    }
    edges.sort_by_key(|&(offset, change, _)| (offset, change));
    let (mut runs, mut open, mut density) = (Vec::new(), 0, 0.0);
    for pair in edges.windows(2) {
        open += pair[0].1;
        density = if open == 0 { 0.0 } else { density + pair[0].2 };
        if open > 0 && pair[0].0 < pair[1].0 {
            runs.push((pair[0].0..pair[1].0, density));
        }
    }
    runs
}

/// Over the bytes that were touched: those of a run with holes count as touched once.
fn unevenness(kernel: OpId, runs: &[(Range<i64>, f64)], share: f64) -> Unevenness {
    let weighted = || {
        let weigh = |(bytes, density): &(_, f64)| {
            (length(bytes) as f64 * density.min(1.0), density.max(1.0))
        };
        runs.iter().map(weigh)
    };
    let total: f64 = weighted().map(|(bytes, _)| bytes).sum();
    let mean = weighted().map(|(bytes, count)| bytes * count).sum::<f64>() / total;
    let squares: f64 = weighted().map(|(bytes, count)| bytes * (count - mean).powi(2)).sum();
    let hot: f64 = weighted().filter(|&(_, count)| count > mean).map(|(bytes, _)| bytes).sum();
    Unevenness { kernel, variation: (squares / total).sqrt() / mean, hot_bytes: hot as i64, share }
}
