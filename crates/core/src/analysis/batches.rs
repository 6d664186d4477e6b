//! The time of each kernel and kind of copy, in a few consecutive batches.
//!
//! Neighbouring launches share a clock and a temperature, so they are not independent samples.
//! The spread between batches shows how well a mean is known.

use std::collections::BTreeMap;

use gpuscope_format::StrId;
use rayon::prelude::*;

use super::work::WorkStream;
use crate::{ByName, Frame, Result, Trace};

/// Of a name's launches, where no times divide them. It must be even.
const MOST_BATCHES: usize = 16;

/// The times that divide the work of each rank and device, in order.
pub type Edges = BTreeMap<(i64, Option<i64>), Vec<i64>>;

#[derive(Clone, Copy, Default)]
struct Batch {
    count: i64,
    total_ns: i64,
}

impl Batch {
    fn plus(self, other: Batch) -> Batch {
        let total_ns = self.total_ns.saturating_add(other.total_ns);
        Batch { count: self.count + other.count, total_ns }
    }
}

#[derive(Default)]
struct Series(Vec<Batch>);

impl Series {
    fn add_at(&mut self, index: usize, launch: Batch) {
        if self.0.len() <= index {
            self.0.resize(index + 1, Batch::default());
        }
        self.0[index] = self.0[index].plus(launch);
    }

    /// All batches but the last have one size, which doubles whenever they run out.
    fn add_next(&mut self, launch: Batch) {
        let full = self.0.last().is_none_or(|last| last.count == self.0[0].count);
        if full && self.0.len() == MOST_BATCHES {
            self.0 = self.0.chunks(2).map(|pair| pair[0].plus(pair[1])).collect();
        }
        self.add_at(self.0.len() - usize::from(!full), launch);
    }
}

struct Device<'a> {
    edges: Option<&'a [i64]>,
    passed: usize,
    /// Copies, and then kernels.
    series: [ByName<Series>; 2],
}

struct Row {
    place: (i64, Option<i64>),
    is_kernel: bool,
    name: StrId,
    index: usize,
    batch: Batch,
}

fn of_rank(trace: &Trace, rank: i64, edges: &Edges) -> Result<Vec<Row>> {
    let mut devices = BTreeMap::new();
    let mut stream = WorkStream::new(trace, rank, false);
    while let Some(work) = stream.next_work()? {
        let device = devices.entry(work.device).or_insert_with(|| {
            let edges = edges.get(&(rank, work.device)).map(Vec::as_slice);
            Device { edges, passed: 0, series: Default::default() }
        });
        let series = device.series[usize::from(work.is_kernel)].get_or(work.name, Series::default);
        let launch = Batch { count: 1, total_ns: work.end_ns.saturating_sub(work.start_ns) };
        let Some(edges) = device.edges else {
            series.add_next(launch);
            continue;
        };
        while edges.get(device.passed).is_some_and(|&edge| edge <= work.start_ns) {
            device.passed += 1;
        }
        series.add_at(device.passed, launch);
    }
    let mut rows = Vec::new();
    for (device, Device { series, .. }) in devices {
        for (is_kernel, names) in [false, true].into_iter().zip(series) {
            for (name, Series(batches)) in names.into_entries() {
                let row =
                    |(index, batch)| Row { place: (rank, device), is_kernel, name, index, batch };
                rows.extend(batches.into_iter().enumerate().map(row));
            }
        }
    }
    rows.retain(|row| row.batch.count > 0);
    Ok(rows)
}

/// A row for each rank, device, name and batch that has a launch.
///
/// Where there are `edges`, a launch's batch is the number of them up to its start. Elsewhere
/// batches go by the order of each name's launches, so two runs of one job have the same ones.
pub fn batches(trace: &Trace, edges: &Edges) -> Result<Frame> {
    let found = trace.ranks().into_par_iter().map(|rank| of_rank(trace, rank, edges));
    let rows: Vec<Row> = found.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.place.0)
        .cells("device", |row| row.place.1)
        .cells("is_kernel", |row| row.is_kernel)
        .cells("name", |row| row.name)
        .cells("batch", |row| row.index as i64)
        .cells("count", |row| row.batch.count)
        .cells("total_ns", |row| row.batch.total_ns)
        .done())
}
