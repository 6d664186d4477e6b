//! The GPU time of each kernel, kind of copy and range, in a few consecutive batches.
//!
//! Neighbouring launches share a clock and a temperature, so they are not independent samples.
//! The spread between batches shows how well a mean is known.

use std::collections::BTreeMap;

use gpuscope_format::StrId;

use crate::model::{Launch, Union, Work, WorkStream, for_each};
use crate::threads::par_concat;
use crate::{ByName, Frame, Result, Trace, grown};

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
        let batch = grown(&mut self.0, index);
        *batch = batch.plus(launch);
    }

    /// All batches but the last have one size, which doubles whenever they run out.
    fn add_next(&mut self, launch: Batch) {
        let full = self.0.last().is_none_or(|last| last.count == self.0[0].count);
        if full && self.0.len() == MOST_BATCHES {
            self.0 = self.0.chunks(2).map(|pair| pair[0].plus(pair[1])).collect();
        }
        self.add_at(self.0.len() - usize::from(!full), launch);
    }

    fn add(&mut self, edges: Option<&Vec<i64>>, work: &Work, total_ns: i64) {
        let launch = Batch { count: 1, total_ns };
        match edges {
            Some(edges) => self.add_at(edges.partition_point(|&at| at <= work.start_ns), launch),
            None => self.add_next(launch),
        }
    }

    fn rows(self, is_kernel: bool, name: StrId) -> impl Iterator<Item = Row> {
        let row = move |(index, batch)| Row { is_kernel, name, index, batch };
        self.0.into_iter().enumerate().map(row).filter(|row| row.batch.count > 0)
    }
}

struct Row {
    is_kernel: bool,
    name: StrId,
    index: usize,
    batch: Batch,
}

fn of_work(trace: &Trace, rank: i64, edges: &Edges) -> Result<Vec<Row>> {
    let mut devices = BTreeMap::<_, (_, [ByName<Series>; 2])>::new();
    let mut stream = WorkStream::new(trace, rank, false);
    while let Some(work) = stream.next_work()? {
        let new = || (edges.get(&(rank, work.device)), Default::default());
        let (edges, kinds) = devices.entry(work.device).or_insert_with(new);
        let series = kinds[usize::from(work.is_kernel)].get_or(work.name, Series::default);
        series.add(*edges, &work, work.end_ns.saturating_sub(work.start_ns));
    }
    let mut rows = Vec::new();
    for (_, kinds) in devices.into_values() {
        for (is_kernel, names) in [false, true].into_iter().zip(kinds) {
            let names = names.into_entries().into_iter();
            rows.extend(names.flat_map(|(name, series)| series.rows(is_kernel, name)));
        }
    }
    Ok(rows)
}

fn of_ranges(trace: &Trace, rank: i64, edges: &Edges) -> Result<Vec<Row>> {
    let mut devices = BTreeMap::<_, (_, ByName<(Union, Series)>)>::new();
    for_each(trace, rank, |&Launch { work, ranges: ref names, .. }| {
        let new = || (edges.get(&(rank, work.device)), Default::default());
        let (edges, ranges) = devices.entry(work.device).or_insert_with(new);
        for &name in names.iter() {
            let (busy, series) = ranges.get_or(name, Default::default);
            series.add(*edges, work, busy.add(work.start_ns, work.end_ns));
        }
    })?;
    let names = devices.into_values().flat_map(|(_, ranges)| ranges.into_entries());
    Ok(names.flat_map(|(name, (_, series))| series.rows(false, name)).collect())
}

fn frame(trace: &Trace, of_rank: impl Fn(i64) -> Result<Vec<Row>> + Sync) -> Result<Frame> {
    let rows = par_concat(trace.ranks(), of_rank)?;
    Ok(Frame::of(&rows)
        .cells("is_kernel", |row| row.is_kernel)
        .cells("name", |row| row.name)
        .cells("batch", |row| row.index as i64)
        .cells("count", |row| row.batch.count)
        .cells("total_ns", |row| row.batch.total_ns)
        .done())
}

/// A row for each GPU, name and batch that has a launch.
///
/// Where there are `edges`, a launch's batch is the number of them up to its start. Elsewhere
/// batches go by the order of each name's launches, so two runs of one job have the same ones.
pub fn batches(trace: &Trace, edges: &Edges) -> Result<Frame> {
    frame(trace, |rank| of_work(trace, rank, edges))
}

/// The same for the work that each range launched, whose overlaps count once.
pub fn range_batches(trace: &Trace, edges: &Edges) -> Result<Frame> {
    frame(trace, |rank| of_ranges(trace, rank, edges))
}
