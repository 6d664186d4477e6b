//! Counts and duration statistics by name.

use std::cmp::Reverse;

use gpuscope_format::schema::{api_calls, copies, kernels};
use gpuscope_format::{Batch, Cell, Column, StrId, Table};

use super::median::{Interval, Probe};
use crate::analysis::operators;
use crate::{ByName, Frame, Result, Scan, Trace};

/// How many numbers the threads hold together, over all names, to find the medians.
const BUDGET: u64 = 1 << 23;
/// The sample that says where they lie has up to this many rows.
const SAMPLE: u64 = 1 << 22;
/// A name that the sample lacks has its values listed, up to this many.
const RARE: u64 = 1 << 10;
/// With `Scan::durations`, the place of `end_ns`.
const DURATION: Column = 1;

/// Sums are exact, so the result does not depend on the order of the chunks.
#[derive(Clone, Debug)]
struct Durations {
    count: u64,
    total: u128,
    squares: u128,
    min: u64,
    max: u64,
    probe: Probe,
}

impl Durations {
    fn new(probe: Probe) -> Self {
        Durations { count: 0, total: 0, squares: 0, min: u64::MAX, max: 0, probe }
    }

    #[inline(always)]
    fn add(&mut self, duration: u64) {
        self.count += 1;
        self.total += u128::from(duration);
        let (squares, overflows) = self.squares.overflowing_add(u128::from(duration).pow(2));
        self.squares = squares;
        if overflows || duration < self.min || duration > self.max {
            self.widen(duration, overflows);
        }
        self.probe.add(duration);
    }

    #[cold]
    fn widen(&mut self, duration: u64, overflows: bool) {
        (self.min, self.max) = (self.min.min(duration), self.max.max(duration));
        self.squares = if overflows { u128::MAX } else { self.squares };
    }

    fn merge(&mut self, other: Durations) {
        self.count += other.count;
        self.total += other.total;
        self.squares = self.squares.saturating_add(other.squares);
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.probe.merge(other.probe);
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

/// One pass, which probes each name's interval. Other names get `unlisted`, or are left out.
fn pass(
    scan: &Scan,
    key: Column,
    intervals: &ByName<Interval>,
    unlisted: Option<Interval>,
) -> Result<ByName<Durations>> {
    let costs =
        |most: u64| intervals.entries().iter().map(|one| one.1.cost().min(most)).sum::<u64>();
    let fits = |&most: &u64| costs(most) <= BUDGET / rayon::current_num_threads() as u64;
    let most = (6..=20).rev().map(|bits| 1 << bits).find(fits).unwrap_or(1 << 6);
    let add = |groups: &mut ByName<Durations>, batch: &Batch| {
        for (name, duration) in named_durations(batch, key) {
            if let Some(group) = groups.get_mut(name) {
                group.add(duration);
            } else if let Some(probe) = (intervals.get(name).map(|&own| Probe::new(own, most)))
                .or_else(|| Some(Probe::new(unlisted?, u64::MAX)))
            {
                groups.get_or(name, || Durations::new(probe)).add(duration);
            }
        }
    };
    scan.fold(ByName::default, add, |all, more| all.merge(more, Durations::merge))
}

fn durations(scan: &Scan, key: Column) -> Result<Vec<(StrId, Durations, f64)>> {
    let (stride, mut intervals) = (scan.most_rows().div_ceil(SAMPLE), ByName::default());
    if stride > 1 {
        let add = |values: &mut ByName<Vec<u64>>, batch: &Batch| {
            named_durations(batch, key)
                .for_each(|(name, ns)| values.get_or(name, Vec::new).push(ns));
        };
        let merge = |all: &mut ByName<Vec<u64>>, more| all.merge(more, Vec::extend);
        let sample =
            scan.clone().sample(stride.max(16) as usize).fold(ByName::default, add, merge)?;
        let around = |(name, mut values): (_, Vec<u64>)| {
            (name, Interval::around_median(&mut values, stride.max(16)))
        };
        intervals = sample.into_entries().into_iter().map(around).collect();
    }
    let mut unlisted = Some(Interval::all(if stride > 1 { RARE } else { SAMPLE }));
    let mut rows = Vec::new();
    while unlisted.is_some() || !intervals.entries().is_empty() {
        let found = pass(scan, key, &std::mem::take(&mut intervals), unlisted.take())?;
        for (name, mut group) in found.into_entries() {
            // A row must not keep the values that its probe holds.
            let mut probe = std::mem::replace(&mut group.probe, Probe::new(Interval::all(0), 1));
            match probe.finish(group.count, group.min, group.max) {
                Ok(median) => rows.push((name, group, median)),
                Err(narrower) => _ = intervals.get_or(name, || narrower),
            }
        }
    }
    Ok(rows)
}

/// A row for each value of the column `key` of a table of intervals, the longest total first.
pub fn by_name(trace: &Trace, table: &'static Table, key: Column) -> Result<Frame> {
    let mut rows = durations(&trace.scan(table, &[key]).durations().unsampled(), key)?;
    rows.sort_by_key(|(name, group, _)| (Reverse(group.total), trace.strings().get(*name)));
    Ok(Frame::of(&rows)
        .cells(table.columns[key].name, |row| row.0)
        .cells("count", |row| row.1.count as i64)
        .cells("total_ns", |row| i64::try_from(row.1.total).ok())
        .cells("mean_ns", |row| row.1.mean())
        .cells("median_ns", |row| row.2)
        .cells("min_ns", |row| row.1.min as i64)
        .cells("max_ns", |row| row.1.max as i64)
        .cells("stddev_ns", |row| row.1.stddev())
        .done())
}

pub fn kernels(trace: &Trace) -> Result<Frame> {
    let mut frame = by_name(trace, kernels::TABLE, kernels::col::name)?;
    frame.columns.extend(operators::of_kernels(trace, &frame.column("name"))?.columns);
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
