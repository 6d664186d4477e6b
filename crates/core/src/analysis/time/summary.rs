//! Counts and duration statistics by name.

use std::cmp::Reverse;

use gpuscope_format::schema::{api_calls, copies, kernels};
use gpuscope_format::{Batch, Cell, Column, StrId, Table};

use super::median::{Histogram, Outcome, Probe, Search};
use crate::model::Category;
use crate::{ByName, Frame, Result, Scan, Trace};

/// How many numbers each thread holds, over all names, in a pass that narrows the medians.
const PROBE_BUDGET: u64 = 1 << 21;
/// With `Scan::durations`, the place of `end_ns`.
const DURATION: Column = 1;

/// Sums are exact, so the result does not depend on the order of the chunks.
#[derive(Clone, Debug, Default)]
struct Durations {
    count: u64,
    total: u128,
    squares: u128,
    min: u64,
    max: u64,
    histogram: Histogram,
    median: Option<f64>,
}

impl Durations {
    fn new() -> Self {
        Durations { min: u64::MAX, ..Default::default() }
    }

    #[inline]
    fn add(&mut self, duration: u64) {
        self.count += 1;
        self.total += u128::from(duration);
        self.squares = self.squares.saturating_add(u128::from(duration).pow(2));
        self.min = self.min.min(duration);
        self.max = self.max.max(duration);
        self.histogram.add(duration);
    }

    fn merge(&mut self, other: Durations) {
        self.count += other.count;
        self.total += other.total;
        self.squares = self.squares.saturating_add(other.squares);
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.histogram.merge(&other.histogram);
    }

    fn mean(&self) -> f64 {
        self.total as f64 / self.count as f64
    }

    /// The sample standard deviation, which one value does not have.
    fn stddev(&self) -> Option<f64> {
        (self.count > 1 && self.squares < u128::MAX).then(|| {
            // Taking out the mean's whole part in integers leaves nothing to cancel in floats.
            let count = u128::from(self.count);
            let (whole, rest) = (self.total / count, self.total % count);
            let centred = self.squares - whole * (self.total + rest);
            let squares = centred as f64 - (rest as f64).powi(2) / count as f64;
            (squares.max(0.0) / (count - 1) as f64).sqrt()
        })
    }
}

fn named_durations(batch: &Batch, key: Column) -> impl Iterator<Item = (StrId, u64)> {
    let pairs = batch.column(key).iter().zip(batch.column(DURATION));
    pairs.map(|(&name, &duration)| (StrId::from_cell(name), duration as u64))
}

fn find_medians(scan: &Scan, key: Column, groups: &mut ByName<Durations>) -> Result<()> {
    let mut searches: Vec<(StrId, Search)> = Vec::new();
    for (name, group) in groups.entries_mut() {
        if group.count <= 2 || group.min == group.max {
            group.median = Some((group.min as f64 + group.max as f64) / 2.0);
        } else {
            searches.extend(group.histogram.search().map(|search| (name, search)));
        }
    }
    while !searches.is_empty() {
        let budget = (PROBE_BUDGET / searches.len() as u64).clamp(64, 1 << 18);
        let new =
            || searches.iter().map(|&(name, search)| (name, Probe::new(search, budget))).collect();
        let add = |probes: &mut ByName<Probe>, batch: &Batch| {
            for (name, duration) in named_durations(batch, key) {
                if let Some(probe) = probes.get_mut(name) {
                    probe.add(duration);
                }
            }
        };
        let probes = scan.fold(new, add, |all, more| all.merge(more, Probe::merge))?;
        searches.clear();
        for (name, probe) in probes.into_entries() {
            match probe.finish() {
                Outcome::Median(median) => {
                    groups.get_or(name, Durations::new).median = Some(median)
                }
                Outcome::Narrowed(search) => searches.push((name, search)),
                Outcome::Lost => {}
            }
        }
    }
    Ok(())
}

/// A row for each value of the column `key` of a table of intervals, the longest total first.
pub fn by_name(trace: &Trace, table: &'static Table, key: Column) -> Result<Frame> {
    let scan = trace.scan(table, &[key]).durations();
    let add = |groups: &mut ByName<Durations>, batch: &Batch| {
        for (name, duration) in named_durations(batch, key) {
            groups.get_or(name, Durations::new).add(duration);
        }
    };
    let mut groups =
        scan.fold(ByName::default, add, |all, more| all.merge(more, Durations::merge))?;
    find_medians(&scan, key, &mut groups)?;
    let mut rows = groups.into_entries();
    rows.sort_by_key(|(name, group)| (Reverse(group.total), trace.strings().get(*name)));
    Ok(Frame::of(&rows)
        .cells(table.columns[key].name, |row| row.0)
        .cells("count", |row| row.1.count as i64)
        .cells("total_ns", |row| i64::try_from(row.1.total).ok())
        .cells("mean_ns", |row| row.1.mean())
        .cells("median_ns", |row| row.1.median)
        .cells("min_ns", |row| row.1.min as i64)
        .cells("max_ns", |row| row.1.max as i64)
        .cells("stddev_ns", |row| row.1.stddev())
        .done())
}

pub fn kernels(trace: &Trace) -> Result<Frame> {
    let mut frame = by_name(trace, kernels::TABLE, kernels::col::name)?;
    let category = |name: &StrId| Category::of_kernel(trace.strings().get(*name)).name();
    let names = frame.column::<StrId>("name");
    frame.columns.extend(Frame::of(&names).text("category", category).done().columns);
    Ok(frame)
}

pub fn api_calls(trace: &Trace) -> Result<Frame> {
    by_name(trace, api_calls::TABLE, api_calls::col::name)
}

/// The bytes of the copies whose size is known, and how long those took.
#[derive(Clone, Copy, Default)]
struct Volume {
    count: i64,
    bytes: i64,
    ns: i64,
}

impl Volume {
    fn add(&mut self, other: Volume) {
        self.count += other.count;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.ns = self.ns.saturating_add(other.ns);
    }
}

pub fn copies(trace: &Trace) -> Result<Frame> {
    use copies::col::{kind, size_bytes};
    let add = |volumes: &mut ByName<Volume>, batch: &Batch| {
        for (row, (name, ns)) in named_durations(batch, kind).enumerate() {
            if let Some(bytes) = batch.get(size_bytes, row) {
                volumes.get_or(name, Volume::default).add(Volume {
                    count: 1,
                    bytes,
                    ns: ns as i64,
                });
            }
        }
    };
    let scan = trace.scan(copies::TABLE, &[kind, size_bytes]).durations();
    let volumes = scan.fold(ByName::default, add, |all, more| all.merge(more, Volume::add))?;
    let mut frame = by_name(trace, copies::TABLE, kind)?;
    let kinds = frame.column::<StrId>("kind").into_iter().zip(frame.column::<i64>("count"));
    let rows: Vec<_> = kinds.map(|(name, count)| (volumes.get(name), count)).collect();
    let sizes = Frame::of(&rows)
        .cells("size_bytes", |row| row.0.map(|volume| volume.bytes))
        .cells("bytes_per_s", |row| {
            row.0.filter(|v| v.ns > 0).map(|v| v.bytes as f64 * 1e9 / v.ns as f64)
        })
        .cells("unsized_count", |row| row.1 - row.0.map_or(0, |volume| volume.count));
    frame.columns.extend(sizes.done().columns);
    Ok(frame)
}
