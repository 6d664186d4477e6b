//! Sets what the device reports as used beside what the events account for.

use std::collections::BTreeMap;

use gpuscope_format::schema::{devices, sensors};
use gpuscope_format::{StrId, word};

use super::pool_state::PoolState;
use super::walk::{Moment, Walk};
use crate::{Result, Rows, Trace, Window};

/// Where a device's used memory is. The parts add up to `device_used`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ledger {
    /// The sizes of the pool's live blocks, and what they were asked for.
    pub held: i64,
    pub requested: Option<i64>,
    pub cached: i64,
    /// What the process took from the driver outside this pool.
    pub other: Option<i64>,
    /// The context, loaded code and other processes, as of the last reading.
    pub remainder: Option<i64>,
    pub device_used: Option<i64>,
    pub device_total: Option<i64>,
}

/// Drives a walk, and stops it at each reading of the devices' used memory.
///
/// Readings are far rarer than allocations. So a reading fixes only the remainder, which
/// changes slowly, and the events supply the rest at any instant.
pub struct DeviceUsage {
    readings: Rows<sensors::Row>,
    remainders: BTreeMap<Option<i64>, i64>,
    totals: BTreeMap<Option<i64>, i64>,
}

impl DeviceUsage {
    /// For a walk that has not moved yet.
    pub fn new(trace: &Trace, walk: &Walk) -> Result<DeviceUsage> {
        let (rank, window) = (walk.rank, Window { start_ns: walk.now().time_ns, ..trace.window() });
        let used = sensors::col::sensor;
        let scan = trace.scan_all(sensors::TABLE).window(window);
        let scan =
            scan.filter(move |batch, row| batch.get::<StrId>(used, row) == word::MEMORY_USED_BYTES);
        let devices = trace.records::<devices::Row>()?.into_iter().filter(|row| row.0 == rank);
        let totals = devices.filter_map(|(_, row)| Some((Some(row.device), row.memory_bytes?)));
        let (readings, totals) = (scan.ordered(rank).rows(), totals.collect());
        Ok(DeviceUsage { readings, remainders: BTreeMap::new(), totals })
    }

    pub fn run(&mut self, walk: &mut Walk, until: Moment) -> Result<()> {
        while let Some(reading) = self.readings.next_until(until.time_ns)? {
            if (0.0..1e18).contains(&reading.value) {
                walk.run(Moment::after(reading.time_ns).min(until), &mut ())?;
                let known = accounted(walk.pools(), reading.device);
                self.remainders.insert(reading.device, (reading.value as i64 - known).max(0));
            }
        }
        walk.run(until, &mut ())
    }

    pub fn ledger(&self, pools: &[PoolState], pool: &PoolState) -> Ledger {
        let (levels, held) = (pool.levels(), pool.held());
        let own = Ledger {
            held,
            requested: pool.knows_requests().then_some(levels.requested),
            cached: levels.reserved - held,
            ..Ledger::default()
        };
        if pool.layer == word::HOST {
            return own;
        }
        let known = accounted(pools, pool.device).max(levels.reserved);
        let remainder = self.remainders.get(&pool.device).copied();
        let sees_driver =
            pools.iter().any(|other| other.layer == word::DRIVER && other.device == pool.device);
        Ledger {
            other: sees_driver.then_some(known - levels.reserved),
            remainder,
            device_used: remainder.map(|remainder| remainder + known),
            device_total: self.totals.get(&pool.device).copied(),
            ..own
        }
    }
}

/// All that the process is known to hold on a device. A pool's segments are driver blocks too.
fn accounted(pools: &[PoolState], device: Option<i64>) -> i64 {
    let own = pools.iter().filter(|pool| pool.device == device && pool.layer != word::HOST);
    own.map(|pool| pool.levels().reserved).max().unwrap_or(0)
}
