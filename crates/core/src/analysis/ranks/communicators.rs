//! The collectives one by one, their totals for each communicator, and the waits between groups.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::job;
use super::matching::Communicator;
use crate::model::{Collective, Pattern, members_text};
use crate::{Frame, Result, Trace};

impl Communicator {
    fn size_bytes(&self, one: &Collective) -> Option<i64> {
        one.size_bytes.map(|bytes| one.kind.whole_bytes(bytes, self.size))
    }
}

/// A frame for each GPU, with a row for each of its collectives.
pub fn collectives(trace: &Trace) -> Result<impl Iterator<Item = Result<Frame>> + use<>> {
    let job = job(trace)?;
    // Where the job's own numbers are unknown, those that all members have are counted from 0.
    let mut numbers: Vec<_> = job.gpus.iter().map(|gpu| vec![None; gpu.all().len()]).collect();
    for group in &job.groups {
        for (number, row) in (0u32..).zip(group.rows()) {
            for (&gpu, &at) in group.gpus.iter().zip(row) {
                numbers[gpu][at as usize] = Some(number);
            }
        }
    }
    let mut owners = vec![Vec::new(); job.gpus.len()];
    for (index, communicator) in job.communicators.iter().enumerate() {
        communicator.lanes.keys().for_each(|&gpu| owners[gpu].push(index));
    }
    Ok((0..job.gpus.len()).map(move |gpu| {
        let member = &job.gpus[gpu];
        let mut rows = Vec::new();
        for communicator in owners[gpu].iter().map(|&index| &job.communicators[index]) {
            for (own, &at) in (0u32..).zip(&communicator.lanes[&gpu]) {
                let (at, alone) = (at as usize, communicator.lanes.len() == 1);
                let number = numbers[gpu][at].or(alone.then_some(own)).map(i64::from);
                rows.push((&member.all()[at], communicator, job.waits_ns[gpu][at], number, at));
            }
        }
        rows.sort_unstable_by_key(|row| row.4);
        Ok(Frame::of(&rows)
            .cells("communicator", |row| row.0.communicator)
            .cells("sequence", |row| row.0.sequence.or(row.3))
            .text("kind", |row| row.0.kind.name().to_owned())
            .cells("size_bytes", |row| row.1.size_bytes(row.0))
            .cells("start_ns", |row| row.0.start_ns)
            .cells("end_ns", |row| row.0.end_ns)
            .cells("wait_ns", |row| row.2)
            .cells("transfer_ns", |row| row.2.map(|wait_ns| row.0.length_ns() - wait_ns))
            .cells("exposed_ns", |row| row.0.exposed_ns)
            .cells("name", |row| row.0.name)
            .cells("device", |_| member.device)
            .cells("rank", |_| member.rank)
            .done())
    }))
}

#[derive(Clone, Copy, Default)]
struct Totals {
    count: i64,
    size_bytes: Option<i64>,
    /// Waiting and transfer, of those that were matched.
    matched: Option<(i64, i64)>,
    exposed_ns: i64,
    /// Of those with a size and a transfer.
    bus_bytes: f64,
    bus_ns: f64,
}

/// A row for each communicator and kind, and with `by_size` for each power of two.
pub fn communicator_summary(trace: &Trace, by_size: bool) -> Result<Frame> {
    let job = job(trace)?;
    let mut rows = Vec::new();
    for communicator in &job.communicators {
        let mut totals: BTreeMap<(Pattern, Option<i64>), Totals> = BTreeMap::new();
        for (&gpu, lane) in &communicator.lanes {
            let mut own: BTreeMap<_, (i64, Option<i64>)> = BTreeMap::new();
            for &at in lane {
                let one = job.gpus[gpu].get(at);
                let size_bytes = communicator.size_bytes(one);
                let class = size_bytes.filter(|_| by_size);
                let key =
                    (one.kind, class.map(|bytes| bytes.checked_ilog2().map_or(0, |n| 1i64 << n)));
                let (total, own) = (totals.entry(key).or_default(), own.entry(key).or_default());
                *own = (own.0 + 1, add(own.1, size_bytes));
                total.exposed_ns = total.exposed_ns.saturating_add(one.exposed_ns);
                if let Some(wait_ns) = job.waits_ns[gpu][at as usize] {
                    let (sums, transfer_ns) =
                        (total.matched.get_or_insert_default(), one.length_ns() - wait_ns);
                    *sums = (sums.0.saturating_add(wait_ns), sums.1.saturating_add(transfer_ns));
                    if let Some(bytes) = size_bytes {
                        total.bus_bytes += bytes as f64 * one.kind.bus_factor(communicator.size);
                        total.bus_ns += transfer_ns as f64;
                    }
                }
            }
            // Every member has the same collectives, and transfers of its own.
            for (key, (count, size_bytes)) in own {
                let total = totals.entry(key).or_default();
                (total.count, total.size_bytes) =
                    match key.0.is_point_to_point() && communicator.name.is_some() {
                        true => (total.count + count, add(total.size_bytes, size_bytes)),
                        false => (total.count, total.size_bytes).max((count, size_bytes)),
                    };
            }
        }
        rows.extend(totals.into_iter().map(|(key, total)| (communicator, key, total)));
    }
    let named = Frame::of(&rows)
        .cells("communicator", |row| row.0.name)
        .cells("description", |row| row.0.description)
        .text("ranks", |row| members_text(&row.0.ranks))
        .text("kind", |row| row.1.0.name().to_owned());
    Ok(if by_size { named.cells("from_bytes", |row| row.1.1) } else { named }
        .cells("count", |row| row.2.count)
        .cells("size_bytes", |row| row.2.size_bytes)
        .cells("wait_ns", |row| row.2.matched.map(|sums| sums.0))
        .cells("transfer_ns", |row| row.2.matched.map(|sums| sums.1))
        .cells("exposed_ns", |row| row.2.exposed_ns)
        .cells("bus_bytes_per_s", |row| {
            (row.2.bus_ns > 0.0).then(|| row.2.bus_bytes / row.2.bus_ns * 1e9)
        })
        .done())
}

fn add(a: Option<i64>, b: Option<i64>) -> Option<i64> {
    a.zip(b).map(|(a, b)| a.saturating_add(b)).or(a).or(b)
}

/// How the waits spread from one GPU: a row for each group that it held up, then for each group
/// that those held up, and so on. A GPU counts if it waited for `least_ns`.
pub fn wait_chain(trace: &Trace, rank: i64, device: Option<i64>, least_ns: i64) -> Result<Frame> {
    let job = job(trace)?;
    // For each GPU and each communicator, how long each other GPU waited when it came last.
    let mut links = vec![BTreeMap::<usize, BTreeMap<usize, i64>>::new(); job.gpus.len()];
    for group in &job.groups {
        for row in group.rows() {
            let waits = job.members(group, row).map(|(gpu, _, wait_ns)| (wait_ns, gpu));
            let Some((_, last)) = waits.clone().min() else { continue };
            let waiting = links[last].entry(group.communicator).or_default();
            waits.for_each(|(wait_ns, gpu)| *waiting.entry(gpu).or_default() += wait_ns);
        }
    }
    let is_root = |&gpu: &usize| {
        job.gpus[gpu].rank == rank && device.is_none_or(|_| job.gpus[gpu].device == device)
    };
    let mut reached: BTreeSet<usize> = (0..job.gpus.len()).filter(is_root).collect();
    let mut next: VecDeque<(i64, usize)> = reached.iter().map(|&gpu| (1, gpu)).collect();
    let mut rows = Vec::new();
    while let Some((depth, gpu)) = next.pop_front() {
        for (&communicator, waiting) in &links[gpu] {
            let new =
                waiting.iter().filter(|&(&other, &ns)| ns >= least_ns && reached.insert(other));
            let (others, waits): (Vec<usize>, Vec<i64>) =
                new.map(|(&other, &ns)| (other, ns)).unzip();
            next.extend(others.iter().map(|&other| (depth + 1, other)));
            if let Some(&wait_ns) = waits.iter().max() {
                let ranks: Vec<i64> = others.iter().map(|&other| job.gpus[other].rank).collect();
                let communicator = &job.communicators[communicator];
                rows.push((depth, job.gpus[gpu].rank, communicator, ranks, wait_ns));
            }
        }
    }
    Ok(Frame::of(&rows)
        .cells("depth", |row| row.0)
        .cells("rank", |row| row.1)
        .cells("communicator", |row| row.2.name)
        .cells("description", |row| row.2.description)
        .text("waiting_ranks", |row| members_text(&row.3))
        .cells("wait_ns", |row| row.4)
        .done())
}
