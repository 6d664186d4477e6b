//! Memory over time, in buckets of equal length.

use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{StrId, word};

use super::state::{Levels, Moment, Observer, PoolState, Walk};
use super::{PoolKey, choose_layer, no_device_events, with_pool_columns};
use crate::threads::par_concat;
use crate::{Error, Frame, Result, Trace};

const MAX_BUCKETS: i64 = 10_000_000;

/// The first and last nanosecond of each bucket. They cover the whole trace, or its window.
fn buckets(trace: &Trace, count: i64) -> Result<Vec<(i64, i64)>> {
    if !(1..=MAX_BUCKETS).contains(&count) {
        return Err(Error::Usage(format!("buckets must be from 1 to 10,000,000, not {count}")));
    }
    let window = trace.window();
    let (first, last) = trace.whole().span().unwrap_or_default();
    let first = first.max(window.start_ns);
    let length =
        i128::from(last.min(window.end_ns.saturating_sub(1)).max(first)) - i128::from(first) + 1;
    let count = length.min(count.into());
    let edge = |bucket: i128| (i128::from(first) + length * bucket / count) as i64;
    Ok((0..count).map(|bucket| (edge(bucket), edge(bucket + 1) - 1)).collect())
}

/// A pool, and what `read` made of it at the end of each bucket since its first event.
struct Series<T> {
    key: PoolKey,
    readings: Vec<Option<T>>,
    /// The same for the driver's pool on its device.
    driver: Option<Vec<Option<T>>>,
    knows_requests: bool,
    /// Whether it is known to have been empty before its first event.
    starts_empty: bool,
}

fn sample<T: Clone + Send>(
    trace: &Trace,
    layer: Option<&str>,
    buckets: &[(i64, i64)],
    read: impl Fn(&mut PoolState, Moment) -> T + Sync,
) -> Result<Vec<Series<T>>> {
    let layer = choose_layer(trace, layer)?;
    let series = par_concat(trace.ranks(), |rank| {
        let mut walk = Walk::in_window(trace, rank, &[col::stream])?;
        let mut readings: Vec<Vec<Option<T>>> = Vec::new();

        for (bucket, &(_, last_ns)) in buckets.iter().enumerate() {
            walk.run(Moment::after(last_ns), &mut ())?;
            readings.resize_with(walk.pools().len(), || vec![None; bucket]);
            for (pool, readings) in walk.pools_mut().iter_mut().zip(&mut readings) {
                readings.push(Some(read(pool, Moment::after(last_ns))));
            }
            trace.control().check()?;
        }
        let drivers = walk.main_pools(Some(word::DRIVER));
        let series = |pool: &PoolState| {
            let key = PoolKey::of(rank, pool);
            let driver = drivers.iter().find(|driver| driver.device == pool.device);
            let driver = driver.filter(|_| pool.layer != word::HOST);
            Ok(Series {
                key,
                readings: readings[pool.index].clone(),
                driver: driver.map(|driver| readings[driver.index].clone()),
                knows_requests: pool.knows_requests(),
                starts_empty: !pool.has_totals() && !key.starts_mid_run(trace)?,
            })
        };
        walk.main_pools(layer).into_iter().map(series).collect()
    })?;
    if series.is_empty() { Err(no_device_events(trace)) } else { Ok(series) }
}

/// Each pool's buckets in turn, with the reading of each.
fn rows<T: Copy>(series: &[Series<T>], empty: T) -> Vec<(&Series<T>, usize, Option<T>)> {
    let mut rows = Vec::new();
    for series in series {
        let empty = series.starts_empty.then_some(empty);
        let readings = series.readings.iter().enumerate();
        rows.extend(readings.map(|(bucket, reading)| (series, bucket, reading.or(empty))));
    }
    rows
}

/// A row for each rank, device and bucket, with the highest levels in it. `time_ns` is its start.
pub fn timeline(trace: &Trace, count: i64, layer: Option<&str>) -> Result<Frame> {
    let buckets = buckets(trace, count)?;
    let series = sample(trace, layer, &buckets, PoolState::take_peak)?;
    let rows = rows(&series, Levels::default());
    let frame = Frame::of(&rows)
        .cells("time_ns", |row| buckets[row.1].0)
        .cells("requested_bytes", |row| row.2.filter(|_| row.0.knows_requests).map(|l| l.requested))
        .cells("allocated_bytes", |row| row.2.map(|levels| levels.allocated))
        .cells("reserved_bytes", |row| row.2.map(|levels| levels.reserved))
        .cells("driver_bytes", |row| {
            row.0.driver.as_ref().map(|driver| driver[row.1].unwrap_or_default().reserved)
        });
    Ok(with_pool_columns(frame, |row| row.0.key))
}

/// Calls `visit` with the time, device, layer and levels after each of a rank's events in the
/// window, for every layer. What was there before the window comes first, at its start.
pub fn for_each_level(
    trace: &Trace,
    rank: i64,
    visit: impl FnMut(i64, Option<i64>, StrId, Levels),
) -> Result<()> {
    struct Visitor<'a, F>(F, &'a Trace);
    impl<F: FnMut(i64, Option<i64>, StrId, Levels)> Observer for Visitor<'_, F> {
        fn settled(&mut self, pool: &PoolState, time_ns: i64) {
            if self.1.selection().has_device(pool.device) {
                self.0(time_ns, pool.device, pool.layer, pool.levels());
            }
        }
    }
    let (mut walk, mut visitor) = (Walk::in_window(trace, rank, &[])?, Visitor(visit, trace));
    walk.pools().iter().for_each(|pool| visitor.settled(pool, trace.window().start_ns));
    walk.run(Moment::END, &mut visitor)
}

#[derive(Clone, Copy)]
struct FreeSpace {
    free: i64,
    largest_free: Option<i64>,
    rounding: i64,
}

/// A row for each rank, device and bucket, with the state at `time_ns`, its last nanosecond.
pub fn fragmentation(trace: &Trace, count: i64, layer: Option<&str>) -> Result<Frame> {
    let buckets = buckets(trace, count)?;
    let series = sample(trace, layer, &buckets, |pool, _| FreeSpace {
        free: pool.free_bytes(),
        largest_free: pool.largest_free(),
        rounding: pool.held() - pool.levels().requested,
    })?;
    let rows = rows(&series, FreeSpace { free: 0, largest_free: Some(0), rounding: 0 });
    let share = |space: FreeSpace| match space.free {
        0 => Some(0.0),
        free => Some(1.0 - space.largest_free? as f64 / free as f64),
    };
    let frame = Frame::of(&rows)
        .cells("time_ns", |row| buckets[row.1].1)
        .cells("free_bytes", |row| row.2.map(|space| space.free))
        .cells("largest_free_bytes", |row| row.2.and_then(|space| space.largest_free))
        .cells("fragmentation", |row| row.2.and_then(share))
        .cells("rounding_bytes", |row| row.2.filter(|_| row.0.knows_requests).map(|w| w.rounding));
    Ok(with_pool_columns(frame, |row| row.0.key))
}
