//! The matched collectives of a few ranks, for a replay of their steps.

use super::{Member, job};
use crate::{Result, Trace, Window};

/// One member's kernel in a collective.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub rank: i64,
    pub device: Option<i64>,
    pub start_ns: i64,
    pub wait_ns: i64,
}

/// Up to `most` ranks, each with its clock's offset. Those that wait least, and so hold up the
/// others, come first.
pub fn least_waiting(trace: &Trace, most: usize) -> Result<Vec<(i64, i64)>> {
    let job = job(trace)?;
    let mut gpus: Vec<_> = (0..job.gpus.len()).collect();
    gpus.sort_by_cached_key(|&gpu| job.waits_ns[gpu].iter().flatten().sum::<i64>());
    let mut ranks: Vec<(i64, i64)> = Vec::new();
    let communicating = gpus.into_iter().map(|gpu| (job.gpus[gpu].rank, job.offset_ns(gpu)));
    for one in communicating.chain(trace.ranks().into_iter().map(|rank| (rank, 0))) {
        if ranks.len() < most && ranks.iter().all(|known| known.0 != one.0) {
            ranks.push(one);
        }
    }
    Ok(ranks)
}

/// Visits all the members of each collective that one of these ranks began in its window.
pub fn for_each_collective(
    trace: &Trace,
    windows: &[(i64, Window)],
    mut visit: impl FnMut(&[Arrival]),
) -> Result<()> {
    let job = job(trace)?;
    for group in &job.groups {
        let window = |&gpu: &usize| windows.iter().find(|own| own.0 == job.gpus[gpu].rank);
        let mut members = group.gpus.iter().enumerate();
        let Some((member, &(_, window))) = members.find_map(|(at, gpu)| Some((at, window(gpu)?)))
        else {
            continue;
        };
        for row in group.rows() {
            let start_ns = job.gpus[group.gpus[member]].get(row[member]).start_ns;
            if (window.start_ns..window.end_ns).contains(&start_ns) {
                let arrivals = job.members(group, row).map(|(gpu, one, wait_ns)| {
                    let Member { rank, device, .. } = job.gpus[gpu];
                    Arrival { rank, device, start_ns: one.start_ns, wait_ns }
                });
                visit(&arrivals.collect::<Vec<_>>());
            }
        }
    }
    Ok(())
}
