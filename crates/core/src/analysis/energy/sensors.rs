//! Reads the `sensors` table of one rank.

use std::collections::BTreeMap;

use gpuscope_format::schema::sensors::{self, col};
use gpuscope_format::{StrId, word};

use super::series::{Series, TimeOrigin};
use crate::{Result, Trace};

/// Readings this far outside a time window still say what happened in it.
const MARGIN_NS: i64 = 3_000_000_000;
/// No reading of any sensor comes near this, and squares of it still fit a float.
const LARGEST_VALUE: f64 = 1e15;

/// The sensors from which energy can be worked out.
pub(crate) const POWER: [StrId; 4] =
    [word::POWER_SAMPLE_W, word::ENERGY_J, word::POWER_INSTANT_W, word::POWER_AVERAGE_W];

/// The readings of one device, by sensor.
#[derive(Debug, Default)]
pub(crate) struct Sensors(BTreeMap<StrId, Series>);

impl Sensors {
    /// Takes a sensor's readings out. They are empty if it has none.
    pub fn take(&mut self, sensor: StrId) -> Series {
        self.0.remove(&sensor).unwrap_or_default()
    }

    pub fn get(&self, sensor: StrId) -> &Series {
        static NONE: Series = Series(Vec::new());
        self.0.get(&sensor).unwrap_or(&NONE)
    }

    /// How long the longest of the power sensors was read for.
    pub fn seconds(&self) -> f64 {
        POWER.iter().filter_map(|id| self.0.get(id)).map(Series::seconds).fold(0.0, f64::max)
    }

    pub fn has_power(&self) -> bool {
        POWER.iter().any(|sensor| self.0.contains_key(sensor))
    }
}

/// The power sensors and the `further` ones of each device of a rank.
pub(crate) fn read(
    trace: &Trace,
    rank: i64,
    origin: TimeOrigin,
    further: &[StrId],
) -> Result<BTreeMap<Option<i64>, Sensors>> {
    let scan = trace.scan(sensors::TABLE, &[col::time_ns, col::sensor, col::value, col::device]);
    let mut devices = BTreeMap::<_, Sensors>::new();
    let mut invalid = 0;
    for batch in scan.rank(rank).window(trace.window().widened(MARGIN_NS)).batches() {
        for row in batch?.records::<sensors::Row>() {
            if !POWER.contains(&row.sensor) && !further.contains(&row.sensor) {
                continue;
            }
            if (0.0..LARGEST_VALUE).contains(&row.value) {
                let series = devices.entry(row.device).or_default().0.entry(row.sensor);
                series.or_default().0.push((origin.seconds(row.time_ns), row.value));
            } else if POWER.contains(&row.sensor) {
                invalid += 1;
            }
        }
    }
    for Series(points) in devices.values_mut().flat_map(|sensors| sensors.0.values_mut()) {
        if !points.is_sorted_by_key(|point| point.0) {
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
        }
        points.dedup_by_key(|point| point.0);
    }
    let message = "power readings that are negative or not numbers were left out";
    trace.note(word::WARNING, rank, "sensor-invalid", invalid, message);
    Ok(devices)
}
