//! How far apart the hosts' clocks are.
//!
//! Members leave a collective at about the same moment, so between hosts the differences of its
//! ends are those of their clocks. GPUs of one host share a clock, whatever the ends say.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;
use gpuscope_format::{StrId, word};

use super::Member;
use super::matching::{Basis, Group};
use crate::model::{Collective, median};
use crate::{Result, Trace};

/// Even the members of a tiny collective may leave it this far apart.
const SLACK_NS: i64 = 20_000;

/// A clock less the reference's, and the typical distance of a single end from that.
#[derive(Clone, Copy, Default)]
pub struct Offset {
    pub offset_ns: i64,
    pub error_ns: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Clock {
    Host(StrId),
    /// That of all the ranks which name no host, if nothing contradicts it.
    Shared,
    Rank(i64),
}

pub struct Clocks {
    /// For each GPU. It is unknown where no collective ties its host to the reference's.
    pub offsets: Vec<Option<Offset>>,
    /// For each group, how far apart its members leave a collective at best. An arrival that is
    /// later by less means nothing: the GPU may be shared, or the members not one communicator.
    pub noise_ns: Vec<i64>,
}

fn range(values: impl Iterator<Item = i64>) -> i64 {
    let (low, high) = values.fold((i64::MAX, i64::MIN), |(l, h), v| (l.min(v), h.max(v)));
    high.saturating_sub(low)
}

/// Whether no collective ends on one GPU before it begins on another that it needs.
fn fits_one_clock(group: &Group, gpus: &[Member]) -> bool {
    group.rows().all(|row| {
        let parts = group.parts(gpus, row);
        let first = gpus[group.gpus[0]].get(row[0]);
        let (start, end) = (|one: &Collective| one.start_ns, |one: &Collective| one.end_ns);
        match group.basis {
            Basis::Peers => parts.map(end).all(|end_ns| first.start_ns <= end_ns),
            _ => {
                !first.kind.synchronises() || parts.clone().map(start).max() <= parts.map(end).min()
            }
        }
    })
}

pub fn align(trace: &Trace, gpus: &[Member], groups: &[Group], reference: usize) -> Result<Clocks> {
    let values = |key| -> Result<HashMap<i64, StrId>> {
        let rows = trace.metadata(key)?.into_iter();
        Ok(rows.filter_map(|(rank, row)| Some((rank, row.value?))).collect())
    };
    let (hosts, kinds) = (values("host")?, values("clock")?);
    let is_shared = !groups.is_empty() && groups.iter().all(|group| fits_one_clock(group, gpus));
    // Each file of Nsight Systems counts from its own start.
    let is_relative =
        |rank| kinds.get(&rank).is_some_and(|&id| trace.strings().get(id) == "relative");
    let clock = |gpu: &Member| match hosts.get(&gpu.rank) {
        Some(&host) if !is_relative(gpu.rank) => Clock::Host(host),
        _ if is_shared => Clock::Shared,
        _ => Clock::Rank(gpu.rank),
    };
    let clocks: Vec<Clock> = gpus.iter().map(clock).collect();

    let mut links: HashMap<Clock, Vec<(Clock, Offset)>> = HashMap::default();
    let (mut noise_ns, mut mixed) = (Vec::new(), 0);
    for group in groups {
        let own = clocks[group.gpus[0]];
        // For each member, how much later than the first it left each collective.
        let mut lags = vec![Vec::<i64>::new(); group.gpus.len()];
        let (mut spreads, mut apart, mut last_transfer_ns) = (Vec::new(), 0, 0);
        for row in group.rows() {
            let first = gpus[group.gpus[0]].get(row[0]);
            if !first.kind.synchronises() && !group.is_point_to_point() {
                continue;
            }
            for (lags, one) in lags.iter_mut().zip(group.parts(gpus, row)) {
                lags.push(one.end_ns.saturating_sub(first.end_ns));
            }
            // On another clock, only the change since the last collective is known.
            let spread_ns =
                range(lags.iter().zip(&group.gpus).map(|(lags, &gpu)| match lags[..] {
                    [.., lag] if clocks[gpu] == own => lag,
                    [.., before, lag] => lag.saturating_sub(before),
                    _ => 0,
                }));
            let transfer_ns = group.parts(gpus, row).map(Collective::length_ns).min().unwrap_or(0);
            apart +=
                usize::from(spread_ns.saturating_sub(SLACK_NS) > transfer_ns.max(last_transfer_ns));
            last_transfer_ns = transfer_ns;
            spreads.push(spread_ns);
        }
        let quartile = spreads.len().checked_sub(1).map(|last| last / 4);
        noise_ns.push(quartile.map_or(0, |at| *spreads.select_nth_unstable(at).1));
        let is_mixed = group.basis == Basis::Name && apart * 10 > spreads.len();
        mixed += if is_mixed { spreads.len() as i64 } else { 0 };
        if is_mixed || group.basis == Basis::Time || spreads.is_empty() {
            continue;
        }
        for (lags, &gpu) in lags.into_iter().zip(&group.gpus) {
            let offset_ns = median(lags.iter().copied()).unwrap_or(0);
            let errors = lags.iter().map(|lag| lag.saturating_sub(offset_ns).saturating_abs());
            let (error_ns, other) = (median(errors).unwrap_or(0), clocks[gpu]);
            // Kernels of one name may be of groups that merely keep pace with each other.
            let is_chance = group.basis == Basis::Name && offset_ns.saturating_abs() / 4 < error_ns;
            let offset_ns = if is_chance { 0 } else { offset_ns };
            let back = Offset { offset_ns: offset_ns.saturating_neg(), error_ns };
            links.entry(own).or_default().push((other, Offset { offset_ns, error_ns }));
            links.entry(other).or_default().push((own, back));
        }
    }

    // Each clock is reached by the links that add up to the least error.
    let mut found = HashMap::default();
    let mut next: BinaryHeap<Reverse<(i64, i64, Clock)>> = BinaryHeap::new();
    next.extend(clocks.get(reference).map(|&clock| Reverse((0, 0, clock))));
    while let Some(Reverse((error_ns, offset_ns, clock))) = next.pop() {
        found.entry(clock).or_insert(Offset { offset_ns, error_ns });
        for (other, link) in links.remove(&clock).unwrap_or_default() {
            let error_ns = error_ns.saturating_add(link.error_ns);
            next.push(Reverse((error_ns, offset_ns.saturating_add(link.offset_ns), other)));
        }
    }
    if let Some(gpu) = gpus.get(reference) {
        let message = "collectives of no recorded communicator do not end together on all ranks, \
                       so the job has several groups: their waits are rough, and align no clocks";
        trace.note(word::INFO, gpu.rank, "groups-unknown", mixed, message);
    }
    Ok(Clocks { offsets: clocks.iter().map(|clock| found.get(clock).copied()).collect(), noise_ns })
}
