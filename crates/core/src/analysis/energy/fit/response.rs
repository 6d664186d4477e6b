//! How a sensor's readings follow the true power, and how that is found from a trace.

use gpuscope_format::{StrId, word};

use super::super::meter::Reading;

/// The resolution of a [`Signal`].
pub const STEP: f64 = 1e-3;
/// Timestamps are no better than this, so finer detail in a response would be invented.
const NARROWEST: f64 = 2e-3;
const WIDEST: f64 = 2.0;
/// The time between the ADC's samples.
const ADC_CYCLE: f64 = 0.8e-3;
/// A response replaces another only if it makes the readings this much likelier, as a logarithm.
const LOG_LIKELIHOOD_GAIN: f64 = 6.0;

/// A reading is the power after a first-order `lag`, averaged over `width`, and `delay` late.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Response {
    pub delay: f64,
    pub width: f64,
    pub lag: f64,
}

/// Power in even steps of time.
pub struct Signal {
    pub start: f64,
    pub watts: Vec<f64>,
}

/// A signal, the readings taken during it, and for each its weight and its clock's gain.
pub struct Observed<'a> {
    pub signal: Signal,
    pub readings: &'a [Reading],
    pub weights: &'a [f64],
    pub gains: Vec<f64>,
}

impl Response {
    /// What recent data-centre cards do. It holds until the readings show otherwise.
    pub fn usual(sensor: StrId) -> Response {
        match sensor {
            word::POWER_SAMPLE_W => Response { delay: 0.002, width: NARROWEST, lag: 0.014 },
            word::POWER_INSTANT_W => Response { delay: 0.002, width: 0.025, lag: 0.014 },
            word::ENERGY_J => Response { delay: 0.002, width: 0.01, lag: 0.014 },
            _ => Response { delay: 0.02, width: 1.0, lag: 0.014 },
        }
    }

    /// The mean age of the power in a reading.
    pub fn age(&self) -> f64 {
        self.delay + self.width / 2.0 + self.lag
    }

    /// Power older than this has left the readings.
    pub fn memory(&self) -> f64 {
        self.delay.max(0.0) + self.width + 5.0 * self.lag
    }

    /// The part of the power's variance that a reading keeps, as a mean of few samples. Evenly
    /// spaced samples keep about half of what independent ones would.
    pub fn aliasing(&self) -> f64 {
        0.5 * ADC_CYCLE / (2.0 * self.lag + self.width)
    }

    /// The times between which a reading averages the lagged power.
    pub fn window(&self, reading: &Reading) -> (f64, f64) {
        let end = reading.time - self.delay;
        (end - self.width - reading.covers, end)
    }

    fn reshaped(&self, width: f64, lag: f64) -> Response {
        let (width, lag) = (width.clamp(NARROWEST, WIDEST), lag.clamp(STEP, WIDEST));
        Response { delay: self.age() - width / 2.0 - lag, width, lag }
    }

    /// The response that explains the readings best, if it is clearly better than this one.
    pub fn improved(self, observed: &[Observed], interval: f64) -> Option<Response> {
        let count: usize = observed.iter().map(|part| part.readings.len()).sum();
        let squared_error = |response: &Response| response.squared_error(observed);
        let start = squared_error(&self);
        let mut best = (start, self);
        let consider = |best: &mut (f64, Response), candidate: Response| {
            let found = squared_error(&candidate);
            if found < best.0 {
                *best = (found, candidate);
            }
        };
        let reach = (2.0 * interval).max(self.age()).clamp(0.04, WIDEST);
        for step in -12..=12 {
            let delay = self.delay + reach * f64::from(step) / 12.0;
            consider(&mut best, Response { delay, ..self });
        }
        for (width, lag) in [(0.02, STEP), (0.1, STEP), (1.0, STEP), (0.0, 0.05), (0.0, 0.2)] {
            for delay in [0.0, interval / 2.0] {
                consider(&mut best, Response { delay, width: NARROWEST.max(width), lag });
            }
        }
        for factor in [3.0, 2.0, 2.0, 1.4, 1.4, 1.15, 1.15, 1.07] {
            for factor in [factor, 1.0 / factor] {
                let now = best.1;
                let shift = (now.width / 2.0 + now.lag) * f64::ln(factor) / 2.0;
                consider(&mut best, now.reshaped(now.width * factor, now.lag));
                consider(&mut best, now.reshaped(now.width, now.lag * factor));
                consider(&mut best, now.reshaped(now.width * factor, now.lag / factor));
                consider(&mut best, Response { delay: now.delay + shift, ..now });
            }
        }
        // Neighbouring readings share their errors, so count each as half.
        (count as f64 / 4.0 * (start / best.0).ln() > LOG_LIKELIHOOD_GAIN).then_some(best.1)
    }

    /// The weighted squared error that is left after the best offset and scale.
    pub fn squared_error(&self, observed: &[Observed]) -> f64 {
        let [mut sw, mut sx, mut sy, mut sxx, mut sxy, mut syy] = [0.0; 6];
        for part in observed {
            let seen = part.signal.seen(self, part.readings);
            for (index, (reading, w)) in part.readings.iter().zip(part.weights).enumerate() {
                let (x, y) = (seen[index] * part.gains[index], reading.watts);
                (sw, sx, sy) = (sw + w, sx + w * x, sy + w * y);
                (sxx, sxy, syy) = (sxx + w * x * x, sxy + w * x * y, syy + w * y * y);
            }
        }
        let (xx, xy, yy) = (sxx - sx * sx / sw, sxy - sx * sy / sw, syy - sy * sy / sw);
        // The powers are fitted already: a response that needs them much scaled is wrong.
        let scale = if xx > 0.0 { (xy / xx).clamp(0.5, 2.0) } else { 1.0 };
        (yy - 2.0 * scale * xy + scale * scale * xx).max(1e-12 * syy)
    }
}

impl Signal {
    /// What a sensor with this response would have read.
    pub fn seen(&self, response: &Response, readings: &[Reading]) -> Vec<f64> {
        let keep = (-STEP / response.lag).exp();
        let (mut joules, mut lagged) = (0.0, 0.0);
        let mut passed = Vec::with_capacity(self.watts.len() + 1);
        passed.push(0.0);
        passed.extend(self.watts.iter().map(|watts| {
            joules += watts * STEP;
            // The tiny term keeps a decaying value clear of subnormals, which are slow.
            lagged = lagged * keep + (watts * (1.0 - keep) + 1e-200);
            joules - response.lag * lagged
        }));
        let until = |time: f64| {
            let place = ((time - self.start) / STEP).clamp(0.0, self.watts.len() as f64);
            let (cell, next) = (place as usize, (place as usize + 1).min(self.watts.len()));
            passed[cell] + (passed[next] - passed[cell]) * (place - cell as f64)
        };
        let read = |(from, to)| (until(to) - until(from)) / (to - from);
        readings.iter().map(|reading| read(response.window(reading))).collect()
    }
}
