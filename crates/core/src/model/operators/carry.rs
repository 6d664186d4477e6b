//! Carries operators from the launches that were seen to those that match them.
//!
//! A step is cut greedily into the longest runs that also occur among the seen launches. The layers
//! of a model are alike, but only the right one leads on to the same end, so its run is the longest.

use std::hash::{BuildHasher, Hash, Hasher};
use std::rc::Rc;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use gpuscope_format::{StrId, word};

use super::{Described, OperatorCall, Operators};
use crate::model::{Category, Work};
use crate::{ByName, Strings};

/// A shorter run may be chance, and counts only if it goes on from where the last one ended.
const SHORTEST_RUN: usize = 4;
/// So many seen launches may be missing from a step, or have no operator, without ending a run.
const GAP: usize = 8;
/// A matmul's grid may not depend on its shape. So a launch keeps its shapes only if this many
/// on either side have the names and grids that were seen, too.
const NEIGHBOURS: usize = 16;
/// Nor are shapes kept if most large kernels of a step are this many times slower or faster.
const OTHER_SPEED: f64 = 1.5;
const LARGE_NS: i64 = 20_000;
/// The search may compare this many launches at first, and this many more for each that comes.
const FIRST_COMPARISONS: usize = 1 << 26;
const COMPARISONS: usize = 64;
const MOST_CACHED_RUNS: usize = 1 << 18;

/// What two launches must share to match. Libraries choose among many kernels by shape,
/// so for their categories that is the category, and otherwise the name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Category(Category),
    Name(StrId),
    /// Stands between windows, and matches nothing.
    Break,
}

#[derive(Clone, Copy)]
struct Seen {
    key: Key,
    name: StrId,
    grid: u32,
    ns: i64,
    call: Option<OperatorCall>,
    /// Whether its operator was also seen with other shapes, among the same names and grids.
    varies: bool,
}

impl Seen {
    fn is_same(&self, work: &Work) -> bool {
        self.name == work.name && self.grid == work.grid
    }
}

#[derive(Clone, Copy, Default)]
struct Run {
    /// Where it starts in the step, and among the seen launches.
    at: usize,
    from: usize,
    length: usize,
    /// 1 for each launch with an operator, or 4 if its name and grid are the same too.
    score: usize,
}

pub(super) struct Carrier<'a> {
    strings: &'a Strings,
    keys: ByName<Key>,
    seen: Vec<Seen>,
    places: HashMap<Key, Vec<usize>>,
    /// Where the last run ended, and how often a run has started before that.
    next: usize,
    laps: i64,
    comparisons_left: usize,
    cached: HashMap<(u64, usize), Rc<[Run]>>,
    cached_runs: usize,
}

impl<'a> Carrier<'a> {
    pub fn new(strings: &'a Strings, windows: &[Vec<Described>], operators: &Operators) -> Self {
        let (keys, seen, places, next, laps, cached, cached_runs) = Default::default();
        let comparisons_left = FIRST_COMPARISONS;
        let mut carrier = Carrier {
            strings,
            keys,
            seen,
            places,
            next,
            laps,
            comparisons_left,
            cached,
            cached_runs,
        };
        let gap =
            Seen { key: Key::Break, name: StrId(0), grid: 0, ns: 0, call: None, varies: false };
        for window in windows {
            for alike in window.chunk_by(|a, b| a.seen == b.seen) {
                if !alike[0].seen && alike.len() > GAP {
                    carrier.seen.push(gap);
                    continue;
                }
                for &Described { work, call, .. } in alike {
                    let (key, ns) = (carrier.key(&work), work.end_ns - work.start_ns);
                    carrier.places.entry(key).or_default().push(carrier.seen.len());
                    carrier.seen.push(Seen {
                        key,
                        name: work.name,
                        grid: work.grid,
                        ns,
                        call,
                        ..gap
                    });
                }
            }
            carrier.seen.push(gap);
        }
        carrier.find_varying(operators);
        carrier
    }

    /// The length of a key-value cache, for one, may change no grid.
    fn find_varying(&mut self, operators: &Operators) {
        let (mut first, mut varying) = (HashMap::default(), HashSet::default());
        let hash = |seen: &Seen| FixedState::default().hash_one((seen.name, seen.grid));
        let hashes: Vec<u64> = self.seen.iter().map(hash).collect();
        for (at, seen) in self.seen.iter().enumerate() {
            let Some(OperatorCall { operator, .. }) = seen.call else { continue };
            let near = at.saturating_sub(NEIGHBOURS)..hashes.len().min(at + NEIGHBOURS + 1);
            let surroundings = FixedState::default().hash_one((at - near.start, &hashes[near]));
            let kind = (hashes[at], operators.get(operator).without_shapes());
            let other = *first.entry((surroundings, kind)).or_insert(operator);
            if operators.get(other).shapes != operators.get(operator).shapes
                && seen.name != word::SET
            {
                varying.insert(kind);
            }
        }
        for (seen, hash) in self.seen.iter_mut().zip(hashes) {
            let operator = seen.call.map(|call| operators.get(call.operator).without_shapes());
            seen.varies = operator.is_some_and(|operator| varying.contains(&(hash, operator)));
        }
    }

    fn key(&mut self, work: &Work) -> Key {
        use Category::*;
        *self.keys.get_or(work.name, || match Category::of_kernel(self.strings.get(work.name)) {
            found @ (Matmul | Convolution | Attention | Normalization | Reduction) => {
                Key::Category(found)
            }
            _ => Key::Name(work.name),
        })
    }

    /// The best run that starts at one of `places`. Of equals it is the first.
    fn best(
        &self,
        step: &[(Key, &Work)],
        at: usize,
        places: impl Iterator<Item = usize>,
        comparisons_left: &mut usize,
    ) -> Run {
        let mut best = Run::default();
        for from in places {
            *comparisons_left = comparisons_left.saturating_sub(1);
            if best.score < 4 * (step.len() - at).min(self.seen.len() - from) {
                let mut run = Run { at, from, length: 0, score: 0 };
                let pairs = step[at..].iter().zip(&self.seen[from..]);
                for ((_, work), seen) in pairs.take_while(|((key, _), seen)| *key == seen.key) {
                    run.length += 1;
                    run.score += seen.call.map_or(0, |_| if seen.is_same(work) { 4 } else { 1 });
                }
                *comparisons_left = comparisons_left.saturating_sub(run.length);
                best = if (run.score, run.length) > (best.score, best.length) { run } else { best };
            }
            if *comparisons_left == 0 {
                break;
            }
        }
        best
    }

    fn runs(&mut self, step: &[Described]) -> Vec<Run> {
        let step: Vec<_> = step.iter().map(|one| (self.key(&one.work), &one.work)).collect();
        let (mut runs, mut at, mut next) = (Vec::<Run>::new(), 0, self.next);
        let mut left = self.comparisons_left;
        while at < step.len() {
            let skipped = runs.last().map(|last| at - (last.at + last.length));
            let follows = skipped.is_some_and(|skipped| skipped <= GAP);
            let ahead = next..self.seen.len().min(next + GAP);
            let mut unlimited = usize::MAX;
            let near = self.best(&step, at, ahead.filter(|_| !runs.is_empty()), &mut unlimited);
            let least = if follows { 1 + usize::from(near.from > next) } else { SHORTEST_RUN };
            let mut run = Some(near).filter(|near| near.length >= least);
            // After the end of a window, the next one says nothing of where the step goes on.
            let broken = self.seen.get(next).is_none_or(|seen| seen.key == Key::Break);
            if (broken || near.length < SHORTEST_RUN)
                && let Some(places) = self.places.get(&step[at].0)
            {
                let (before, after) = places.split_at(places.partition_point(|&from| from < next));
                let far = self.best(&step, at, after.iter().chain(before).copied(), &mut left);
                let reaches_end =
                    at + far.length == step.len() && (at == 0 || broken && skipped == Some(0));
                let better = far.score > run.map_or(0, |near| 2 * near.score);
                if better && (far.length >= SHORTEST_RUN || reaches_end) {
                    run = Some(far);
                }
            }
            at += run.map_or(1, |run| run.length);
            next = run.map_or(next, |run| run.from + run.length);
            runs.extend(run);
        }
        self.comparisons_left = left;
        runs
    }

    fn cached_runs(&mut self, step: &[Described]) -> Rc<[Run]> {
        self.comparisons_left += COMPARISONS * step.len();
        let mut hasher = FixedState::default().build_hasher();
        step.iter().for_each(|one| (one.work.name, one.work.grid).hash(&mut hasher));
        let key = (hasher.finish() ^ step.len() as u64, self.next);
        if let Some(runs) = self.cached.get(&key) {
            return runs.clone();
        }
        let runs: Rc<[Run]> = self.runs(step).into();
        if self.cached_runs < MOST_CACHED_RUNS && self.comparisons_left > 0 {
            self.cached_runs += runs.len() + 1;
            self.cached.insert(key, runs.clone());
        }
        runs
    }

    pub fn carry(&mut self, step: &mut [Described], operators: &mut Operators) -> bool {
        // Whether the seen shapes hold for each launch. That is `None` where nothing matched.
        let mut same_shapes = vec![None; step.len()];
        let (mut changed, mut large, mut other_speed) = (Vec::new(), 0, 0);
        for run in self.cached_runs(step).iter() {
            self.laps += i64::from(run.from < self.next);
            self.next = run.from + run.length;
            for (at, seen) in (run.at..).zip(&self.seen[run.from..self.next]) {
                let launch = &mut step[at];
                same_shapes[at] = Some(!seen.varies);
                changed.extend((!seen.is_same(&launch.work)).then_some(at));
                if !launch.seen {
                    let anew = |call: OperatorCall| !call.instance ^ self.laps.rotate_left(36);
                    launch.call =
                        seen.call.map(|call| OperatorCall { instance: anew(call), ..call });
                }
                let ns = launch.work.end_ns - launch.work.start_ns;
                let (shorter, longer) = (ns.min(seen.ns), ns.max(seen.ns));
                if seen.key.is_dense() && longer >= LARGE_NS {
                    large += 1;
                    other_speed += usize::from(longer as f64 > OTHER_SPEED * shorter as f64);
                }
            }
        }
        if 2 * other_speed > large {
            changed = (0..step.len()).step_by(NEIGHBOURS).collect();
        }
        for at in changed {
            let near = at.saturating_sub(NEIGHBOURS)..step.len().min(at + NEIGHBOURS + 1);
            same_shapes[near].iter_mut().flatten().for_each(|same| *same = false);
        }

        let (mut at, mut dense_ns, mut unknown_ns) = (0, 0.0, 0.0);
        let identity = |launch: &Described| launch.call.map(|call| (call.operator, call.instance));
        for call in step.chunk_by_mut(|a, b| a.call.is_some() && identity(a) == identity(b)) {
            let same = same_shapes[at..at + call.len()].iter().all(|&same| same == Some(true));
            at += call.len();
            for launch in call {
                let known = same || launch.seen;
                if let Some(call) = launch.call.as_mut().filter(|_| !known) {
                    let operator = operators.get(call.operator).without_shapes();
                    call.operator = operators.number(operator);
                }
                if self.key(&launch.work).is_dense() {
                    let ns = (launch.work.end_ns - launch.work.start_ns) as f64;
                    dense_ns += ns;
                    unknown_ns += if known { 0.0 } else { ns };
                }
            }
        }
        unknown_ns <= 0.01 * dense_ns
    }
}

impl Key {
    fn is_dense(self) -> bool {
        matches!(self, Key::Category(category) if category.is_dense())
    }
}
