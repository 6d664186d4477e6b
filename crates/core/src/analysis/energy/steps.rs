//! The measured energy of steps, and the steps that power alone shows.

use gpuscope_format::word;

use super::boards::{BoardGroup, RankDevice, note};
use super::meter::Meter;
use super::power_period::{PowerPeriod, power_period};
use super::series::TimeOrigin;
use super::{Response, origin};
use crate::{Result, Trace, Window};

/// A period of fewer readings than this may be a shorter one in disguise.
const SURE_READINGS: f64 = 4.0;

pub(crate) struct StepMeter(BoardGroup, TimeOrigin);

impl StepMeter {
    pub fn read(trace: &Trace, ranks: &[i64]) -> Result<StepMeter> {
        Ok(StepMeter(BoardGroup::read(trace, ranks, origin(trace), &[])?, origin(trace)))
    }

    /// What a device's board drew in each span that its readings cover.
    pub fn joules(
        &self,
        place: RankDevice,
        spans: impl Iterator<Item = (i64, i64)>,
    ) -> Vec<Option<f64>> {
        let meter = self.0.board_of(place).and_then(|board| self.0.boards[board].meter.as_ref());
        let joules = |(start_ns, end_ns)| {
            let (meter, age) = (meter?, Response::usual(meter?.sensor).age());
            let [from, to] = [start_ns, end_ns].map(|ns| self.1.seconds(ns) + age);
            meter.covers(from, to, 2.0 * (age + meter.interval)).then(|| meter.joules(from, to))
        };
        spans.map(joules).collect()
    }

    /// For each board, the spans over which its power repeats.
    pub fn periods(&self, trace: &Trace) -> Vec<(RankDevice, Vec<(i64, i64)>)> {
        let boards = self.0.boards.iter().inspect(|board| board.note_faults(trace));
        let meters = boards.filter_map(|board| Some((board.users[0], board.meter.as_ref()?)));
        meters.map(|(place, meter)| (place, periods(trace, place, meter, self.1))).collect()
    }
}

fn periods(trace: &Trace, place: RankDevice, meter: &Meter, origin: TimeOrigin) -> Vec<(i64, i64)> {
    let Window { start_ns, end_ns } = trace.window();
    let readings = meter.readings(origin.seconds(start_ns), origin.seconds(end_ns));
    let points: Vec<_> = readings.iter().map(|reading| (reading.time, reading.watts)).collect();
    let Some(PowerPeriod { period, start, end }) = power_period(&points) else {
        let message = "the job is aperiodic, or its period is too short for the sensor: \
                       its power does not repeat";
        note(trace, word::INFO, place, "aperiodic", message);
        return Vec::new();
    };
    if period < SURE_READINGS * (end - start) / points.len() as f64
        || period < SURE_READINGS * meter.interval
    {
        let message = "the period is only a few readings long, so the true one may be shorter. \
                       A recording with kernels settles it";
        note(trace, word::WARNING, place, "period-uncertain", message);
    }
    let start = start - Response::usual(meter.sensor).age();
    let edge = |index: usize| origin.nanoseconds(start + index as f64 * period);
    (0..((end - start) / period).round() as usize).map(|at| (edge(at), edge(at + 1))).collect()
}
