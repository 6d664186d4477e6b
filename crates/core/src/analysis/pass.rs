//! The one pass over each rank's launches. An analysis subscribes by being a field of `Tallies`.

use std::sync::Arc;

use rayon::prelude::*;

use super::energy::{BoardUsage, UsageScan, has_sensors};
use super::host::{HostScan, HostStalls};
use super::operators::{OperatorScan, OperatorWork};
use super::time::{Gpu, RangeScan, RangeWork};
use crate::model::{self, CollectiveScan, GpuCollectives, Launch, Step, Subscriber};
use crate::{Result, Trace, grown};

struct Tallies<'a> {
    trace: &'a Trace,
    steps: &'a [Step],
    gpus: Vec<Option<Gpu>>,
    ranges: RangeScan,
    usage: Option<UsageScan>,
    operators: Option<OperatorScan<'a>>,
    collectives: Option<CollectiveScan<'a>>,
    host: Option<HostScan<'a>>,
}

impl Subscriber for Tallies<'_> {
    fn add(&mut self, launch: &Launch) {
        self.add_all(std::slice::from_ref(launch));
    }

    fn add_all(&mut self, launches: &[Launch]) {
        for same in launches.chunk_by(Gpu::go_together) {
            let (gpu, window) = (grown(&mut self.gpus, same[0].gpu), self.trace.window());
            gpu.get_or_insert_with(|| Gpu::new(window, same[0].work))
                .add_all(same, self.steps, window);
        }
        self.ranges.add_all(launches);
        if let Some(operators) = &mut self.operators {
            launches.iter().for_each(|launch| operators.add(launch));
        }
        self.collectives.iter_mut().for_each(|scan| scan.add_all(launches));
        if let Some(host) = &mut self.host {
            launches.iter().for_each(|launch| host.add(launch));
        }
        self.usage.iter_mut().for_each(|usage| usage.add(launches));
    }
}

/// What the pass found for one rank.
pub(super) struct Rank {
    pub rank: i64,
    pub steps: Arc<Vec<Step>>,
    /// In order of their numbers.
    pub gpus: Vec<Gpu>,
    pub ranges: RangeWork,
    pub usage: Vec<BoardUsage>,
    pub operators: Option<Arc<OperatorWork>>,
    pub collectives: Option<Arc<[GpuCollectives]>>,
    pub host: Option<HostStalls>,
}

pub(super) fn of_rank(trace: &Trace, rank: i64) -> Result<Arc<Rank>> {
    trace.memo(&format!("pass {rank}"), || {
        let steps = model::steps(trace, rank)?;
        let mut tallies = Tallies {
            trace,
            steps: &steps,
            gpus: Vec::new(),
            ranges: RangeScan::new(trace, has_sensors(trace)),
            usage: UsageScan::new(trace, rank),
            host: HostScan::new(trace, rank, &steps)?,
            operators: model::has_shapes(trace)
                .then(|| OperatorScan::new(trace, rank))
                .transpose()?,
            collectives: super::ranks::scan(trace, rank)?,
        };
        model::scan(trace, rank, &mut tallies)?;
        let Tallies { gpus, ranges, usage, operators, collectives, host, .. } = tallies;
        let collectives = collectives.map(|scan| super::ranks::finish(trace, rank, scan));
        let host = host.map(HostScan::finish).transpose()?;
        let operators = operators.map(OperatorScan::finish).transpose()?.map(Arc::new);
        let mut gpus: Vec<Gpu> = gpus.into_iter().flatten().collect();
        gpus.sort_by_key(|gpu| gpu.device);
        let (ranges, usage) = (ranges.finish(), usage.map_or_else(Vec::new, UsageScan::finish));
        Ok(Rank { rank, steps, gpus, ranges, usage, operators, collectives, host })
    })
}

pub(super) fn ranks(trace: &Trace) -> Result<Vec<Arc<Rank>>> {
    trace.ranks().into_par_iter().map(|rank| of_rank(trace, rank)).collect()
}

/// Each GPU of some ranks, with its rank.
pub(super) fn gpus(ranks: &[Arc<Rank>]) -> impl Iterator<Item = (i64, &Gpu)> {
    ranks.iter().flat_map(|found| found.gpus.iter().map(|gpu| (found.rank, gpu)))
}
