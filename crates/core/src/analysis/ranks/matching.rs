//! Finds the same collective on every member of a communicator, and pairs sends with receives.
//!
//! Members issue a communicator's collectives in one order, so the n-th is the same on each,
//! though recordings may begin or end a few apart. A kernel whose communicator was not recorded
//! is matched with the kernels of its name.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::communicators;

use super::Member;
use crate::model::{Collective, Pattern, Peer, median, parse_members};
use crate::{Result, Trace};

/// How many collectives apart two recordings may begin.
const MOST_SHIFT: usize = 32;
/// How many collectives are compared to find that shift.
const COMPARED: usize = 128;
/// The other end of a transfer is looked for among this many that end next.
const NEAREST: usize = 8;

/// Some of one GPU's collectives, by their positions.
type Lane = Vec<u32>;
/// A lane for each GPU, by its position in the job.
type Lanes = BTreeMap<usize, Lane>;

/// A communicator, or the GPUs that run one kernel of no known communicator.
#[derive(Default)]
pub struct Communicator {
    pub name: Option<StrId>,
    pub description: Option<StrId>,
    /// All its ranks, loaded or not.
    pub ranks: Vec<i64>,
    pub size: i64,
    /// The collectives of each loaded member.
    pub lanes: Lanes,
}

/// Collectives that the same GPUs ran together.
pub struct Group {
    pub communicator: usize,
    pub gpus: Vec<usize>,
    /// For each collective in turn, its position on each of the GPUs.
    pub positions: Vec<u32>,
    pub basis: Basis,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    Communicator,
    /// The kernels have one name. They may be those of several communicators.
    Name,
    /// The sends of the first GPU to the second.
    Peers,
    /// Transfers with no recorded peer, which ended together.
    Time,
}

impl Group {
    pub fn rows(&self) -> std::slice::ChunksExact<'_, u32> {
        self.positions.chunks_exact(self.gpus.len())
    }

    /// Each member's part in one of the `rows`.
    pub fn parts<'a>(
        &'a self,
        gpus: &'a [Member],
        row: &'a [u32],
    ) -> impl Iterator<Item = &'a Collective> + Clone {
        self.gpus.iter().zip(row).map(|(&gpu, &at)| gpus[gpu].get(at))
    }

    pub fn is_point_to_point(&self) -> bool {
        matches!(self.basis, Basis::Peers | Basis::Time)
    }
}

/// The rank at each position of a communicator, where ranks state their own.
type Positions = HashMap<(usize, i64), i64>;

pub fn find(trace: &Trace, gpus: &[Member]) -> Result<(Vec<Communicator>, Vec<Group>)> {
    let (mut communicators, positions) = list(trace, gpus)?;
    let mut groups = Vec::new();
    for (index, communicator) in communicators.iter_mut().enumerate() {
        let mut add = |members: Vec<usize>, positions: Vec<u32>, basis| {
            if members.len() > 1 && !positions.is_empty() {
                groups.push(Group { communicator: index, gpus: members, positions, basis });
            }
        };
        let members: Vec<usize> = communicator.lanes.keys().copied().collect();
        if communicator.name.is_none() {
            // A kernel that one GPU runs far more often than another is not an operation of both.
            let counts = || communicator.lanes.values().map(Vec::len);
            let (least, most) = (counts().min().unwrap_or(0), counts().max().unwrap_or(0));
            if (most - least) * 4 <= most {
                add(members, line_up(gpus, &communicator.lanes), Basis::Name);
            }
            continue;
        }
        let rank_at = |position: i32| {
            let listed = communicator.ranks.get(usize::try_from(position).ok()?).copied();
            let is_whole = communicator.ranks.len() as i64 == communicator.size;
            positions.get(&(index, position.into())).copied().or(listed.filter(|_| is_whole))
        };
        let mut of_rank: HashMap<i64, Option<usize>> = HashMap::default();
        for &gpu in &members {
            of_rank.entry(gpus[gpu].rank).and_modify(|only| *only = None).or_insert(Some(gpu));
        }
        let (mut shared, mut loose) = (Lanes::new(), Vec::new());
        let mut channels: BTreeMap<(usize, usize), [Lane; 2]> = BTreeMap::new();
        for (&gpu, lane) in &communicator.lanes {
            for &at in lane {
                let one = gpus[gpu].get(at);
                let peer = match one.peer {
                    _ if members.len() == 2 && communicator.size == 2 => {
                        members.iter().copied().find(|&other| other != gpu)
                    }
                    Some(Peer::Rank(rank)) => of_rank.get(&rank.into()).copied().flatten(),
                    Some(Peer::Position(at)) => rank_at(at).and_then(|rank| *of_rank.get(&rank)?),
                    None => None,
                };
                match (one.kind, peer.filter(|&peer| peer != gpu)) {
                    (Pattern::Send, Some(to)) => channels.entry((gpu, to)).or_default()[0].push(at),
                    (Pattern::Recv, Some(from)) => {
                        channels.entry((from, gpu)).or_default()[1].push(at)
                    }
                    (kind, _) if !kind.is_point_to_point() => {
                        shared.entry(gpu).or_default().push(at)
                    }
                    _ if one.peer.is_none() => loose.push((one.end_ns, gpu, at)),
                    // Its peer is not loaded.
                    _ => {}
                }
            }
        }
        let positions = line_up(gpus, &shared);
        add(shared.into_keys().collect(), positions, Basis::Communicator);
        for ((from, to), [sends, receives]) in &channels {
            add(vec![*from, *to], line_up(gpus, [(from, sends), (to, receives)]), Basis::Peers);
        }
        for (pair, positions) in pair_by_time(gpus, loose) {
            add(pair.into(), positions, Basis::Time);
        }
    }
    Ok((communicators, groups))
}

fn list(trace: &Trace, gpus: &[Member]) -> Result<(Vec<Communicator>, Positions)> {
    let stated = trace.records::<communicators::Row>()?.into_iter();
    let stated: HashMap<_, _> = stated.map(|(rank, row)| ((rank, row.communicator), row)).collect();
    let (mut all, mut known) = (Vec::<Communicator>::new(), HashMap::default());
    let mut positions = Positions::default();
    for (gpu, member) in gpus.iter().enumerate() {
        let mut lanes: BTreeMap<_, Lane> = BTreeMap::new();
        for (at, one) in (0..).zip(member.all()) {
            lanes.entry(one.communicator.ok_or(one.name)).or_default().push(at);
        }
        for (key, lane) in lanes {
            let name = key.ok();
            let row = name.and(stated.get(&(member.rank, name))).copied().unwrap_or_default();
            // The groups that one split makes may share a name.
            let index = *known.entry((key, row.members)).or_insert_with(|| {
                let ranks = row.members.and_then(|text| parse_members(trace.strings().get(text)));
                let (ranks, description) = (ranks.unwrap_or_default(), row.description);
                all.push(Communicator { name, description, ranks, ..Default::default() });
                all.len() - 1
            });
            all[index].size = all[index].size.max(row.size.unwrap_or(0));
            all[index].lanes.insert(gpu, lane);
            positions.extend(row.position.map(|position| ((index, position), member.rank)));
        }
    }
    for one in &mut all {
        if one.ranks.is_empty() {
            let loaded: BTreeSet<i64> = one.lanes.keys().map(|&gpu| gpus[gpu].rank).collect();
            one.ranks = loaded.into_iter().collect();
        }
        one.size = one.size.max(one.ranks.len().max(one.lanes.len()) as i64);
    }
    Ok((all, positions))
}

/// The `positions` of the collectives that all the lanes have.
fn line_up<'a>(
    gpus: &[Member],
    lanes: impl IntoIterator<Item = (&'a usize, &'a Lane)>,
) -> Vec<u32> {
    let lanes = Vec::from_iter(lanes);
    if lanes.len() < 2 {
        return Vec::new();
    }
    let parts = |at: usize| {
        let (&gpu, lane) = lanes[at];
        lane.iter().map(move |&at| gpus[gpu].get(at))
    };
    let stated = |at| {
        let numbers: Vec<i64> = parts(at).map(|one| one.sequence).collect::<Option<_>>()?;
        let counts_all = !parts(at).any(|one| one.kind.is_point_to_point());
        (counts_all && numbers.is_sorted_by(|a, b| a < b)).then_some(numbers)
    };
    let numbers = (0..lanes.len()).map(stated).collect::<Option<Vec<_>>>().unwrap_or_else(|| {
        let first = |at| parts(at).take(COMPARED + MOST_SHIFT).collect::<Vec<_>>();
        let reference = first(0);
        let counted = |at: usize| {
            let count = lanes[at].1.len();
            let shift = shift(&reference, &first(at), count == lanes[0].1.len());
            (-shift..count as i64 - shift).collect()
        };
        (0..lanes.len()).map(counted).collect()
    });
    let mut positions = Vec::new();
    for number in &numbers[0] {
        let before = positions.len();
        let found = numbers.iter().zip(&lanes);
        positions
            .extend(found.map_while(|(own, lane)| Some(lane.1[own.binary_search(number).ok()?])));
        if positions.len() < before + lanes.len() {
            positions.truncate(before);
        }
    }
    positions
}

fn overlap(a: &Collective, b: &Collective) -> bool {
    a.start_ns <= b.end_ns && b.start_ns <= a.end_ns
}

/// How many more collectives `own` has before the first that it shares with `reference`.
///
/// Matching collectives end together, so at the right shift the differences hardly vary.
/// Where several shifts fit alike, as in a very steady loop, the clocks are taken to be close.
fn shift(reference: &[&Collective], own: &[&Collective], same_count: bool) -> i64 {
    let is_transfer = reference.first().is_some_and(|one| one.kind == Pattern::Send);
    // A small message is buffered, so its send may end long before its receive begins.
    let fit = |(a, b): (&&Collective, &&Collective)| {
        overlap(a, b) || is_transfer && a.start_ns <= b.end_ns
    };
    if same_count && reference.iter().zip(own).all(fit) {
        return 0;
    }
    let needed = reference.len().min(own.len()).div_ceil(2).max(4);
    let fit = |shift: i64| {
        let own = own.iter().skip(shift.max(0) as usize);
        let pairs = own.zip(reference.iter().skip((-shift).max(0) as usize));
        let gaps = pairs.map(|(a, b)| a.end_ns.saturating_sub(b.end_ns));
        let offset = median(gaps.clone()).filter(|_| gaps.len() >= needed)?;
        let scatter = gaps.clone().map(|gap| gap.abs_diff(offset) as f64).sum::<f64>();
        Some((shift, scatter / gaps.len() as f64, offset.unsigned_abs()))
    };
    let fits: Vec<_> = (-(MOST_SHIFT as i64)..=MOST_SHIFT as i64).filter_map(fit).collect();
    let best = fits.iter().map(|fit| fit.1).fold(f64::INFINITY, f64::min);
    let alike = fits.iter().filter(|fit| fit.1 <= 3.0 * best);
    alike
        .min_by_key(|&&(shift, _, offset)| (!(same_count && shift == 0), offset))
        .map_or(0, |fit| fit.0)
}

/// Pairs transfers that overlap, those whose ends are closest first.
fn pair_by_time(gpus: &[Member], mut loose: Vec<(i64, usize, u32)>) -> BTreeMap<[usize; 2], Lane> {
    loose.sort_unstable();
    let part = |n: usize| gpus[loose[n].1].get(loose[n].2);
    let mut candidates = Vec::new();
    for a in 0..loose.len() {
        for b in (a + 1..loose.len()).take(NEAREST) {
            let (x, y) = (part(a), part(b));
            let opposite = x.kind != y.kind && x.size_bytes == y.size_bytes;
            let batched = x.kind == Pattern::SendRecv || y.kind == Pattern::SendRecv;
            if loose[a].1 != loose[b].1 && (opposite || batched) && overlap(x, y) {
                candidates.push((y.end_ns - x.end_ns, loose[a].1.abs_diff(loose[b].1), a, b));
            }
        }
    }
    candidates.sort_unstable();
    let mut partners = vec![None; loose.len()];
    for (.., a, b) in candidates {
        if partners[a].is_none() && partners[b].is_none() {
            (partners[a], partners[b]) = (Some(b), Some(a));
        }
    }
    let mut pairs: BTreeMap<[usize; 2], Lane> = BTreeMap::new();
    for (&(_, gpu, at), partner) in loose.iter().zip(partners) {
        if let Some((_, other, other_at)) = partner.map(|n| loose[n]).filter(|found| gpu < found.1)
        {
            pairs.entry([gpu, other]).or_default().extend([at, other_at]);
        }
    }
    pairs
}
