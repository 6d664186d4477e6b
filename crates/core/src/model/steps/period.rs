//! Finds the loop in a sequence of kernel launches.
//!
//! In a loop, some kernel comes back after the same number of launches every time. That holds
//! when streams reorder their kernels, and when changing shapes make a library pick other ones.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::sequence::{Item, hint};

/// The least part of the work that must be in regular iterations.
const LEAST_SCORE: f64 = 0.55;
/// Iterations may differ by this part of their launches.
const TOLERANCE: f64 = 0.02;
/// A shorter loop is passed over if this much more of the time goes to kernels outside it.
const OUTSIDE: f64 = 0.03;
const MOST_ANCHORS: usize = 96;
/// Where no kernel runs just once an iteration: how many are tried, and up to how many runs.
const REPEATED_ANCHORS: usize = 6;
const MOST_REPEATS: usize = 64;
/// A pause shorter than this does not mark the start of an iteration.
const PAUSE_NS: i64 = 20_000;
/// Turns of a loop are phases of a longer one if their kernels' times differ by this much,
/// and those of the longer one by this many times less.
const UNLIKE: f64 = 0.2;
const MORE_ALIKE: f64 = 4.0;
/// How many pairs of turns are compared for that.
const FEWEST_PAIRS: usize = 12;
const MOST_PAIRS: usize = 2 * MOST_REPEATS;

/// A transformer's layer has at most this many attention kernels, and matmuls.
const LAYER_ATTENTIONS: u32 = 2;
const LAYER_MATMULS: usize = 16;

/// An iteration has `launches` kernels, and starts `lead` of them before each `every`th `anchor`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Loop {
    pub anchor: u32,
    pub every: usize,
    pub lead: usize,
    pub launches: usize,
    /// The start of one of those anchors, which tells them from the ones between.
    pub anchor_ns: i64,
    /// The start of the launches in which it was found.
    pub from_ns: i64,
}

struct Candidate {
    found: Loop,
    /// The anchor's position in each iteration, and in each regular one.
    marks: Vec<usize>,
    regular: Vec<usize>,
    score: f64,
    /// The part of the time that goes to kernels which come only every few iterations.
    outside: f64,
}

struct Sequence<'a> {
    launches: &'a [Item],
    /// The time that the launches before each position took.
    elapsed_ns: Vec<f64>,
    /// Each name's positions, the rarest name first.
    names: Vec<(u32, Vec<usize>)>,
}

impl Sequence<'_> {
    fn candidate(&self, (anchor, all): &(u32, Vec<usize>), every: usize) -> Option<Candidate> {
        let marks: Vec<usize> = all.iter().copied().step_by(every).collect();
        let mut lengths: Vec<usize> = marks.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let count = Some(lengths.len()).filter(|&count| count >= 2)?;
        let launches = *lengths.select_nth_unstable(count / 2).1;
        let slack = (TOLERANCE * launches as f64) as usize;
        // Enough runs of any kernel are evenly spread, so those must match name for name.
        let names = |pair: &[usize]| self.launches[pair[0]..pair[1]].iter().map(|one| one.key);
        let steady = marks.windows(2).filter(|pair| match every {
            1 => launches.abs_diff(pair[1] - pair[0]) <= slack,
            _ => names(pair).eq(names(&marks[count / 2..])),
        });
        let regular: Vec<usize> = steady.map(|pair| pair[0]).collect();

        // What comes before the first anchor and after the last makes one more iteration.
        let total = self.launches.len();
        let by_launches = (regular.len() * launches) as f64 / (total - launches) as f64;
        let time = |&at: &usize| self.elapsed_ns[(at + launches).min(total)] - self.elapsed_ns[at];
        let regular_ns: f64 = regular.iter().map(time).sum();
        let by_time = regular_ns / (self.elapsed_ns[total] - regular_ns / regular.len() as f64);
        let score = (regular.len() as f64 / count as f64).min(by_launches).min(by_time);
        let anchor_ns = self.launches[*regular.first()?].start_ns;
        let from_ns = self.launches[0].start_ns;
        let found = Loop { anchor: *anchor, every, lead: 0, launches, anchor_ns, from_ns };
        (regular.len() >= 2 && score >= LEAST_SCORE).then(|| Candidate {
            found,
            outside: self.outside(&marks),
            marks,
            regular,
            score,
        })
    }

    /// How far the times of a turn's kernels usually are from those `lag` turns later: 0 to 1.
    /// Only turns of one length line up.
    fn unlikeness(&self, marks: &[usize], lag: usize) -> Option<f64> {
        let time = |at: usize| self.elapsed_ns[at + 1] - self.elapsed_ns[at];
        let turns = || marks.windows(2).map(|pair| pair[0]..pair[1]);
        let pairs = turns().zip(turns().skip(lag)).filter(|(a, b)| a.len() == b.len());
        let between = |(a, b): (Range<usize>, Range<usize>)| {
            let times = a.map(time).zip(b.map(time));
            let (apart, total) =
                times.fold((0.0, 0.0), |sums, (a, b)| (sums.0 + (a - b).abs(), sums.1 + a + b));
            apart / total
        };
        let mut found: Vec<f64> = pairs.take(MOST_PAIRS).map(between).collect();
        found.sort_by(f64::total_cmp);
        (found.len() >= FEWEST_PAIRS.max(lag)).then(|| found[(found.len() - 1) * 3 / 4])
    }

    /// The loop whose phases the turns of this one are, as when each phase of a step ends in a
    /// collective. Names cannot show that where they change with the batch, or serve all sizes.
    fn longer(&self, short: &Candidate) -> Option<Candidate> {
        let next = self.unlikeness(&short.marks, 1).filter(|&next| next > UNLIKE)?;
        let alike = |lag| self.unlikeness(&short.marks, lag).is_some_and(|d| MORE_ALIKE * d < next);
        let phases = (2..=MOST_REPEATS).find(|&lag| alike(lag))?;
        let marks: Vec<usize> = short.marks.iter().copied().step_by(phases).collect();
        let regular = marks[..marks.len() - 1].to_vec();
        let Loop { every, launches, .. } = short.found;
        let anchor_ns = self.launches[marks[0]].start_ns;
        let found =
            Loop { every: every * phases, launches: launches * phases, anchor_ns, ..short.found };
        Some(Candidate { found, marks, regular, ..*short })
    }

    fn turn(&self, candidate: &Candidate) -> &[Item] {
        let first = candidate.regular[candidate.regular.len() / 2];
        &self.launches[first..self.launches.len().min(first + candidate.found.launches)]
    }

    /// Whether a turn has the kernels of one transformer layer, while the model has others too.
    fn is_layer(&self, candidate: &Candidate) -> bool {
        let turn = self.turn(candidate);
        let attentions: u32 = turn.iter().map(|item| item.attentions).sum();
        let matmuls = turn.iter().filter(|item| item.has(hint::COMPUTE)).count();
        let keys: HashSet<u32> = turn.iter().map(|item| item.key).collect();
        let mut others = self.names.iter().filter(|name| !keys.contains(&name.0));
        (1..=LAYER_ATTENTIONS).contains(&attentions)
            && (2..=LAYER_MATMULS).contains(&matmuls)
            && !turn.iter().any(|item| item.has(hint::LOSS | hint::SAMPLING | hint::OPTIMIZER))
            && others.any(|name| self.launches[name.1[0]].has(hint::COMPUTE | hint::EMBEDDING))
    }

    fn outside(&self, marks: &[usize]) -> f64 {
        let (first, last) = (marks[0], marks[marks.len() - 1]);
        let mut rare_ns = 0.0;
        for (_, positions) in &self.names {
            let inside = &positions[positions.partition_point(|&at| at < first)..];
            let inside = &inside[..inside.partition_point(|&at| at < last)];
            let (mut present, mut rest) = (Vec::new(), inside);
            while let Some(&at) = rest.first() {
                let next = marks.partition_point(|&mark| mark <= at);
                present.push(next);
                rest = &rest[rest.partition_point(|&at| at < marks[next])..];
            }
            // A kernel that comes at random, as with changing shapes, is no sign of a longer loop.
            let even = present.windows(3).filter(|p| p[1] - p[0] == p[2] - p[1]).count();
            if 4 * present.len() < 3 * (marks.len() - 1) && 4 * even >= 3 * present.len().max(3) - 6
            {
                let time = |&at: &usize| self.elapsed_ns[at + 1] - self.elapsed_ns[at];
                rare_ns += inside.iter().map(time).sum::<f64>();
            }
        }
        rare_ns / (self.elapsed_ns[last] - self.elapsed_ns[first])
    }

    /// How far before the anchor an iteration starts: at the pause where the host waits for a
    /// result, or failing that, where the last iteration ends.
    fn lead(&self, Candidate { found, regular, .. }: &Candidate, whole: bool) -> usize {
        let (launches, length) = (self.launches, found.launches);
        let some = || regular.iter().step_by(regular.len().div_ceil(15));
        let pause = |offset: usize| {
            let pause = |&at: &usize| {
                Some(launches.get(at + offset)?.start_ns - launches[at + offset - 1].end_ns)
            };
            let mut pauses: Vec<i64> = some().filter_map(pause).collect();
            pauses.sort_unstable();
            (pauses.get(pauses.len() / 2).copied().unwrap_or(0), offset)
        };
        let mut pauses: Vec<_> = (1..=length).map(pause).collect();
        pauses.sort_unstable_by(|a, b| b.cmp(a));
        let clear = pauses[0].0 > PAUSE_NS.max(2 * pauses.get(1).map_or(0, |next| next.0));
        if clear || !whole {
            return length - pauses[0].1;
        }
        let last = regular[regular.len() - 1];
        let repeats = |&at: &usize| launches[at].key == launches[at - length].key;
        let further = (last + length..launches.len()).take_while(repeats).count();
        (length - further % length) % length
    }
}

/// The shortest loop that holds nearly all the work. `whole` says that these are all the launches.
pub(super) fn find(launches: &[Item], whole: bool) -> Option<Loop> {
    let mut positions = HashMap::<u32, Vec<usize>>::default();
    let mut elapsed_ns = vec![0.0];
    for (at, launch) in launches.iter().enumerate() {
        positions.entry(launch.key).or_default().push(at);
        elapsed_ns.push(elapsed_ns[at] + (launch.end_ns - launch.start_ns).max(1) as f64);
    }
    let mut names: Vec<_> = positions.into_iter().collect();
    names.sort_by_key(|(_, positions)| (positions.len(), positions[0]));
    let sequence = Sequence { launches, elapsed_ns, names };

    // Names that run equally often tell the same, and those of a start-up phase tell nothing.
    let lasting = |at: &[usize]| at.len() > 2 && 3 * (at[at.len() - 1] - at[0]) >= launches.len();
    let mut anchors: Vec<_> = sequence.names.iter().filter(|name| lasting(&name.1)).collect();
    anchors.dedup_by_key(|name| name.1.len());
    let alike = |name: &(u32, Vec<usize>)| {
        sequence.names.iter().filter(|other| other.1.len() == name.1.len()).count()
    };
    anchors.sort_by_cached_key(|name| usize::MAX - alike(name));
    anchors.truncate(MOST_ANCHORS);
    anchors.sort_by_key(|name| name.1.len());
    let mut candidates: Vec<_> = anchors.iter().filter_map(|a| sequence.candidate(a, 1)).collect();
    let settled = |candidate: &Candidate| candidate.score >= 0.9 && candidate.outside <= OUTSIDE;
    if !candidates.iter().any(settled) {
        let repeated = |anchor| {
            (2..=MOST_REPEATS).filter_map(|every| sequence.candidate(anchor, every)).find(settled)
        };
        candidates.extend(anchors.iter().copied().take(REPEATED_ANCHORS).find_map(repeated));
    }
    // A step is never a layer, however little of the time lies outside the layers.
    candidates.retain(|candidate| !sequence.is_layer(candidate));
    let has_loss = |one: &Candidate| sequence.turn(one).iter().any(|item| item.has(hint::LOSS));
    if candidates.iter().any(has_loss) {
        candidates.retain(has_loss);
    }
    let best = candidates.iter().map(|candidate| candidate.score).reduce(f64::max)?;
    candidates.retain(|candidate| candidate.score >= 0.75 * best);
    let least = candidates.iter().map(|candidate| candidate.outside).reduce(f64::min)?;
    let chosen = (candidates.iter())
        .filter(|candidate| candidate.outside <= least + OUTSIDE)
        .min_by_key(|candidate| candidate.found.launches)?;
    let longer = sequence.longer(chosen);
    let chosen = longer.as_ref().unwrap_or(chosen);
    Some(Loop { lead: sequence.lead(chosen, whole), ..chosen.found })
}
