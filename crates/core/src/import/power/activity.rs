//! Compares the activity of a log's GPUs with the kernels of a trace's devices.

use std::collections::BTreeMap;
use std::io;

use gpuscope_format::schema::kernels::{self, col};
use gpuscope_format::word;

use super::Log;
use super::clock::{Clock, TraceTime};
use super::fields::{self, Field};
use super::stamp::SECOND;
use crate::{Result, Trace};

const MOST_BINS: i64 = 512;
/// A GPU that runs kernels most of the time draws more than this.
const BUSY_WATTS_PER_SM: f64 = 0.3;

/// Equal bins of Unix time that cover a trace, with a margin on each side.
#[derive(Clone, Copy)]
pub struct Grid {
    start_ns: i64,
    width_ns: i64,
    count: usize,
}

impl Grid {
    pub fn around(run: TraceTime) -> Grid {
        let length = run.end_ns - run.start_ns;
        let margin = (length / 8).max(3 * SECOND);
        let total = length.saturating_add(2 * margin);
        let width_ns = (total / MOST_BINS).max(SECOND / 4);
        Grid { start_ns: run.start_ns - margin, width_ns, count: (total / width_ns) as usize + 1 }
    }

    fn bin(&self, time_ns: i64) -> usize {
        time_ns.saturating_sub(self.start_ns).div_euclid(self.width_ns) as usize
    }
}

/// For each bin, the share of the last second or so in which a device ran kernels.
#[derive(Clone, Debug, Default)]
pub struct Busy(Vec<f64>);

impl Busy {
    /// The devices of a rank whose clock shows 0 at the Unix time `zero_ns`.
    pub fn of(
        trace: &Trace,
        rank: i64,
        zero_ns: i64,
        grid: Grid,
    ) -> Result<BTreeMap<Option<i64>, Busy>> {
        let grid = Grid { start_ns: grid.start_ns.saturating_sub(zero_ns), ..grid };
        let mut shares = BTreeMap::new();
        let scan = trace.scan(kernels::TABLE, &[col::start_ns, col::end_ns, col::device]);
        for batch in scan.rank(rank).batches() {
            for row in batch?.records::<kernels::Row>() {
                let shares = shares.entry(row.device).or_insert_with(|| vec![0.0; grid.count]);
                let (first, last) =
                    (grid.bin(row.start_ns), grid.bin(row.end_ns).min(grid.count - 1));
                for (bin, share) in shares[..=last].iter_mut().enumerate().skip(first) {
                    let edge = grid.start_ns + bin as i64 * grid.width_ns;
                    let ns = (row.end_ns - edge).min(grid.width_ns) - (row.start_ns - edge).max(0);
                    *share += ns as f64 / grid.width_ns as f64;
                }
            }
        }
        // NVML averages utilization and power over up to a second.
        let reach = (SECOND / grid.width_ns).max(1) as usize;
        let smooth = |(device, shares): (_, Vec<f64>)| {
            let recent =
                |bin: usize| mean(shares[..=bin].iter().rev().take(reach).map(|s| s.min(1.0)));
            (device, Busy((0..grid.count).filter_map(recent).collect()))
        };
        Ok(shares.into_iter().map(smooth).collect())
    }
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// One GPU of a log: the highest utilization and power in each bin that has a reading.
#[derive(Clone, Default)]
pub struct Activity {
    utilization: BTreeMap<usize, f64>,
    power: BTreeMap<usize, f64>,
}

impl Activity {
    pub fn read(log: &Log, clock: &Clock, grid: Grid) -> io::Result<Vec<Activity>> {
        let summary = &log.summary;
        let mut gpus = vec![Activity::default(); summary.gpus.len()];
        clock.visit(log, log.source.preview(), |gpu, time_ns, row| {
            let bin = grid.bin(time_ns);
            for (field, cell) in row.fields().filter(|_| bin < grid.count) {
                let series = match field {
                    Field::Sensor(word::SM_UTILIZATION_PCT) => &mut gpus[gpu].utilization,
                    Field::Sensor(word::POWER_AVERAGE_W | word::POWER_INSTANT_W) => {
                        &mut gpus[gpu].power
                    }
                    _ => continue,
                };
                if let Some(number) = fields::value(field, cell, &summary.locale) {
                    let highest = series.entry(bin).or_default();
                    *highest = highest.max(number.value);
                }
            }
        })?;
        Ok(gpus)
    }

    /// Whether this GPU, one of `all`, was too idle to have run a device's kernels.
    pub fn too_idle(&self, Busy(busy): &Busy, sm_count: Option<i64>, all: &[Activity]) -> bool {
        let highest = |series: &BTreeMap<usize, f64>| series.values().copied().fold(0.0, f64::max);
        let peak_share = busy.iter().copied().fold(0.0, f64::max);
        if peak_share < 0.02 {
            return false;
        }
        let series = self.series();
        let during = || series.iter().filter(|(bin, _)| busy[**bin] > 0.0);
        let share = mean(during().map(|(bin, _)| busy[*bin])).filter(|_| during().count() >= 3);
        if !self.utilization.is_empty() {
            let read_pct = mean(during().map(|(_, pct)| *pct)).unwrap_or(0.0);
            let others_used = all.iter().any(|gpu| highest(&gpu.utilization) > 0.0);
            return share.is_some_and(|share| share > 0.1 && read_pct < 25.0 * share)
                || others_used && highest(series) == 0.0;
        }
        let lowest_w = series.values().copied().fold(f64::MAX, f64::min);
        let most_w = all.iter().map(|gpu| highest(&gpu.power)).fold(0.0, f64::max);
        let busy_w = (most_w / 3.0).max(BUSY_WATTS_PER_SM * sm_count.unwrap_or(0) as f64);
        share.is_some_and(|share| share > 0.5)
            && highest(series) < busy_w.min(1.15 * lowest_w + 2.0)
    }

    /// Pearson's correlation with a device's kernels, or 0 if there are too few readings.
    pub fn correlation(&self, Busy(busy): &Busy) -> f64 {
        let pairs = || self.series().iter().filter_map(|(bin, &y)| Some((*busy.get(*bin)?, y)));
        let expect = |of: &dyn Fn((f64, f64)) -> f64| mean(pairs().map(of)).unwrap_or(0.0);
        let (mx, my) = (expect(&|(x, _)| x), expect(&|(_, y)| y));
        let variances = expect(&|(x, _)| (x - mx).powi(2)) * expect(&|(_, y)| (y - my).powi(2));
        let covariance = expect(&|(x, y)| (x - mx) * (y - my));
        if pairs().count() >= 6 && variances > 1e-9 { covariance / variances.sqrt() } else { 0.0 }
    }

    fn series(&self) -> &BTreeMap<usize, f64> {
        if self.utilization.is_empty() { &self.power } else { &self.utilization }
    }
}
