//! Who waits for whom.
//!
//! Members leave a collective together, so the one that came last has the shortest kernel. That
//! much of each kernel is transfer, and the rest is waiting. This needs no common clock.

mod arrivals;
mod clocks;
mod communicators;
mod lateness;
mod matching;
mod pipeline;

use std::sync::Arc;

use gpuscope_format::word;

pub(super) use self::arrivals::{Arrival, for_each_collective, least_waiting};
use self::clocks::Clocks;
pub use self::communicators::{collectives, communicator_summary, wait_chain};
pub use self::lateness::{rank_steps, stragglers, waits};
use self::matching::{Communicator, Group};
pub use self::pipeline::pipeline_stages;
use super::pass;
use crate::model::{self, Collective, CollectiveScan, GpuCollectives};
use crate::{Result, Trace};

/// The collectives that are held, over all ranks. Each takes about 110 bytes.
const MOST_COLLECTIVES: usize = 1 << 22;

/// The pass collects them only from several ranks, so that the report on one pays nothing.
pub(super) fn scan(trace: &Trace, rank: i64) -> Result<Option<CollectiveScan<'_>>> {
    let count = trace.ranks().len();
    (count > 1).then(|| CollectiveScan::new(trace, rank, MOST_COLLECTIVES / count)).transpose()
}

pub(super) fn finish(trace: &Trace, rank: i64, scan: CollectiveScan) -> Arc<[GpuCollectives]> {
    let message = format!(
        "only the job's first {MOST_COLLECTIVES} collectives are analysed; select a span of time to see later ones"
    );
    trace.note(word::WARNING, rank, "collective-limit", scan.left_out, &message);
    scan.finish().into()
}

/// A GPU that communicates.
struct Member {
    rank: i64,
    device: Option<i64>,
    of_rank: Arc<[GpuCollectives]>,
    index: usize,
}

impl Member {
    fn all(&self) -> &[Collective] {
        &self.of_rank[self.index].all
    }

    fn get(&self, at: u32) -> &Collective {
        &self.all()[at as usize]
    }
}

struct Job {
    gpus: Vec<Member>,
    communicators: Vec<Communicator>,
    groups: Vec<Group>,
    /// For each GPU and each of its collectives that was matched.
    waits_ns: Vec<Vec<Option<i64>>>,
    /// The first GPU with a matched collective. Steps and clocks are given by it.
    reference: usize,
    clocks: Clocks,
}

impl Job {
    /// Each member of one of a group's rows: its GPU, its part, and how long it waited.
    fn members(
        &self,
        group: &Group,
        row: &[u32],
    ) -> impl Iterator<Item = (usize, &Collective, i64)> + Clone {
        group.gpus.iter().zip(row).map(|(&gpu, &at)| {
            (gpu, self.gpus[gpu].get(at), self.waits_ns[gpu][at as usize].unwrap_or(0))
        })
    }

    /// A GPU's clock less the reference's, or 0 if that is unknown.
    fn offset_ns(&self, gpu: usize) -> i64 {
        self.clocks.offsets[gpu].map_or(0, |offset| offset.offset_ns)
    }
}

fn job(trace: &Trace) -> Result<Arc<Job>> {
    trace.memo("collectives", || {
        let mut gpus = Vec::new();
        for found in pass::ranks(trace)? {
            let (rank, mut of_rank) = (found.rank, found.collectives.clone());
            if of_rank.is_none() && found.gpus.iter().any(|gpu| gpu.communicates()) {
                let mut scan = CollectiveScan::new(trace, rank, MOST_COLLECTIVES)?;
                model::scan(trace, rank, &mut scan)?;
                of_rank = Some(finish(trace, rank, scan));
            }
            let of_rank = of_rank.unwrap_or_default();
            for (index, gpu) in of_rank.iter().enumerate() {
                gpus.push(Member { rank, device: gpu.device, of_rank: of_rank.clone(), index });
            }
        }
        let (communicators, groups) = matching::find(trace, &gpus)?;
        let mut waits_ns: Vec<_> = gpus.iter().map(|gpu| vec![None; gpu.all().len()]).collect();
        for group in &groups {
            for row in group.rows() {
                let lengths = group.parts(&gpus, row).map(Collective::length_ns);
                let transfer_ns = lengths.clone().min().unwrap_or(0);
                for ((&gpu, &at), length_ns) in group.gpus.iter().zip(row).zip(lengths) {
                    waits_ns[gpu][at as usize] = Some(length_ns - transfer_ns);
                }
            }
        }
        for (gpu, waits) in gpus.iter().zip(&waits_ns).filter(|_| gpus.len() > 1) {
            let left = waits.iter().filter(|wait| wait.is_none()).count() as i64;
            let message =
                "collectives that not every member has count as neither waiting nor transfer";
            trace.note(word::INFO, gpu.rank, "unmatched-collective", left, message);
        }
        let reference = groups.iter().flat_map(|group| &group.gpus).min().copied().unwrap_or(0);
        let clocks = clocks::align(trace, &gpus, &groups, reference)?;
        Ok(Job { gpus, communicators, groups, waits_ns, reference, clocks })
    })
}
