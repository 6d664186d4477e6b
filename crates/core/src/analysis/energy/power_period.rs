//! Finds the period of a job in its power readings.
//!
//! The spectrum proposes periods. Each is judged by folding the readings over it: at the true
//! period, readings of the same phase are alike. Folding uses the readings' own times, so it
//! also sorts out harmonics, and periods that the sampling has turned into others.

use rustfft::FftPlanner;
use rustfft::num_complex::Complex64;

use super::series::{Series, quantile};

const MOST_READINGS: usize = 1 << 14;
const FEWEST_READINGS: usize = 24;
const FEWEST_CYCLES: f64 = 4.0;
/// Readings are folded in blocks of this many cycles, or readings, so that the period may drift.
const BLOCK_CYCLES: f64 = 6.0;
const BLOCK_READINGS: f64 = 80.0;
/// The part of the variation that a period must explain. Few cycles need more.
const LEAST_SCORE: f64 = 0.3;
/// A multiple of a period wins only if it leaves this much less unexplained.
const LONGER_WINS: f64 = 0.7;
/// The same, for a period of under two readings against its alias.
const ALIAS_WINS: f64 = 0.6;
/// Swings below this part of the power are the sensor's own.
const LEAST_SWING: f64 = 0.004;

/// A period, and the time in which the job ran, all in seconds.
#[derive(Clone, Copy, Debug)]
pub struct PowerPeriod {
    pub period: f64,
    pub start: f64,
    pub end: f64,
}

struct Readings<'a> {
    points: &'a [(f64, f64)],
    interval: f64,
}

impl Readings<'_> {
    fn seconds(&self) -> f64 {
        self.points[self.points.len() - 1].0 - self.points[0].0
    }

    /// The period of the highest peak in each half octave of the spectrum.
    fn peaks(&self) -> Vec<f64> {
        let series = Series(self.points.to_vec());
        let count = ((self.seconds() / self.interval) as usize).clamp(2, 2 * MOST_READINGS);
        let step = self.seconds() / count as f64;
        let mean = series.values().sum::<f64>() / self.points.len() as f64;
        let cell = |index: usize| {
            let taper = (std::f64::consts::PI * index as f64 / count as f64).sin();
            Complex64::from(taper * (series.at(self.points[0].0 + index as f64 * step) - mean))
        };
        let mut cells: Vec<_> = (0..count).map(cell).collect();
        let size = (4 * count).next_power_of_two();
        cells.resize(size, Complex64::ZERO);
        FftPlanner::new().plan_fft_forward(size).process(&mut cells);
        let mut peaks = Vec::new();
        let mut low = (FEWEST_CYCLES * size as f64 / count as f64 * 0.9) as usize;
        while low < size / 2 {
            let high = (low * 3 / 2 + 1).min(size / 2 + 1);
            let peak =
                (low..high).max_by(|&a, &b| cells[a].norm_sqr().total_cmp(&cells[b].norm_sqr()));
            peaks.extend(peak.map(|index| size as f64 * step / index as f64));
            low = high;
        }
        peaks
    }

    fn block_s(&self, period: f64) -> f64 {
        let wanted = (BLOCK_CYCLES * period).max(BLOCK_READINGS * self.interval);
        self.seconds() / (self.seconds() / wanted).floor().max(1.0) * (1.0 + 1e-9)
    }

    /// The part of the variation that folding explains beyond chance, in the median block.
    fn score(&self, period: f64) -> f64 {
        let bins = ((period / self.interval) as usize).clamp(8, 48);
        let block = |time: f64| ((time - self.points[0].0) / self.block_s(period)) as usize;
        let explained = |points: &[(f64, f64)]| {
            let count = points.len() as f64;
            let mean = points.iter().map(|point| point.1).sum::<f64>() / count;
            let (mut sums, mut total) = (vec![(0.0, 0.0); bins], 0.0);
            for &(time, watts) in points {
                let phase = (time - points[0].0) / period;
                let sum = &mut sums[(phase * bins as f64) as usize % bins];
                *sum = (sum.0 + watts - mean, sum.1 + 1.0);
                total += (watts - mean).powi(2);
            }
            sums.retain(|sum| sum.1 > 0.0);
            let between: f64 = sums.iter().map(|(sum, count)| sum * sum / count).sum();
            // Neighbouring readings are alike anyway, so only other cycles count as evidence.
            let cycles = (points[points.len() - 1].0 - points[0].0) / period;
            let chance = ((sums.len() as f64 - 1.0) / (count - 1.0)).max(1.0 / cycles);
            let swings = total > count * (LEAST_SWING * mean).powi(2) && chance < 0.6;
            if swings { (between / total - chance) / (1.0 - chance) } else { 0.0 }
        };
        let blocks = self.points.chunk_by(|a, b| block(a.0) == block(b.0));
        quantile(blocks.map(explained), 0.5).unwrap_or(0.0)
    }

    /// The best score near a period, and where it is.
    fn refined(&self, period: f64) -> (f64, f64) {
        let step = period / self.block_s(period) / 24.0;
        let near = (-4..=4).map(|index| period * (1.0 + step * f64::from(index)));
        let scored = near.map(|period| (self.score(period), period));
        scored.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((0.0, period))
    }
}

/// The period of readings of `(seconds, watts)` in the order of time, if they have one.
pub fn power_period(points: &[(f64, f64)]) -> Option<PowerPeriod> {
    let level = |q| quantile(points.iter().map(|point| point.1), q);
    let (low, high) = (level(0.02)?, level(0.95)?);
    let busy = |point: &(f64, f64)| low > 0.7 * high || point.1 > (low + high) / 2.0;
    let active = &points[points.iter().position(busy)?..=points.iter().rposition(busy)?];
    let middle = &active[active.len().saturating_sub(MOST_READINGS) / 2..];
    let points = &middle[..middle.len().min(MOST_READINGS)];
    let interval = quantile(points.windows(2).map(|pair| pair[1].0 - pair[0].0), 0.5)?;
    if points.len() < FEWEST_READINGS || interval <= 0.0 {
        return None;
    }
    let readings = Readings { points, interval };
    let rate = ((readings.seconds() / interval).round() / readings.seconds()).max(1e-9);
    let mut periods = Vec::new();
    for peak in readings.peaks() {
        periods.extend((1..=4).map(|multiple| peak * f64::from(multiple)));
        periods.push(1.0 / (rate - 1.0 / peak));
    }
    let longest = readings.seconds() / FEWEST_CYCLES * 1.15;
    periods.retain(|period| (1.15 * interval..=longest).contains(period));
    let mut scored: Vec<_> = periods.into_iter().map(|period| readings.refined(period)).collect();
    scored.retain(|(score, period)| *score >= LEAST_SCORE + 1.2 * period / readings.seconds());
    // Evenly timed readings fit a period and its alias equally, and the longer is the likelier.
    let top = scored.iter().map(|found| found.0).fold(0.0, f64::max);
    let seen = scored.iter().filter(|found| found.1 >= 2.0 * interval);
    if seen.map(|found| found.0).any(|score| 1.0 - top >= ALIAS_WINS * (1.0 - score)) {
        scored.retain(|found| found.1 >= 2.0 * interval);
    }
    let best = *scored.iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    // Any multiple of the period folds as well as the period itself.
    let good = |score: f64| 1.0 - best.0 >= LONGER_WINS * (1.0 - score) || best.0 - score < 0.08;
    let mut parts = (2..=8).rev().map(|count| best.1 / f64::from(count));
    let part = parts.find(|&part| part >= 2.0 * interval && good(readings.score(part)));
    let period = part.unwrap_or(best.1);
    Some(PowerPeriod { period, start: active[0].0, end: active[active.len() - 1].0 })
}
