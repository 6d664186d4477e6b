//! Finds the rate and phase at which the power sensor's analogue-to-digital converter (ADC) samples.
//!
//! The ADC measures for a small part of a cycle of its own, about 1,200 times a
//! second, and misses what happens in between. To a fit that ignores this, that is noise. To one
//! that knows the cycle, it is the best signal there is: each reading then holds a different mix
//! of kernels, even where their mix over any millisecond hardly changes.

use std::f64::consts::{PI, TAU};

use nalgebra::{DMatrix, DVector, DVectorView};
use rustfft::FftPlanner;
use rustfft::num_complex::Complex64;

use super::super::meter::Reading;
use super::super::series::{Series, quantile};
use super::regression::inverse;
use super::response::{Response, STEP, Signal};

/// The resolution at which power is given.
pub const FINE_STEP: f64 = STEP / FINE_CELLS as f64;
const FINE_CELLS: usize = 20;
/// The rates that are searched. The second harmonic of the usual one lies above them.
const BAND_HZ: (f64, f64) = (700.0, 2000.0);
/// Points of a transform, two fine cells each. Half of them are padding.
const POINTS: usize = 1 << 16;
/// The converter's clock drifts with temperature, so its phase is followed over this time.
const TRACKING_S: f64 = 0.5;
const HARMONICS: usize = 5;
/// The ADC measures for at least this part of a cycle. Smearing only widens it.
const OPEN: f64 = 1.0 / 6.0;
const TABLE: usize = 256;
const FEWEST_READINGS: usize = 100;
/// A part of the load's spectrum that is this much above the rest is a line.
const LINE: f64 = 6.0;
/// In irregular work the fundamental has this part of the load's variance at all harmonics. In a short
/// steady loop it has nearly all or none, and the phase cannot be told from the loop's own.
const IRREGULAR: std::ops::Range<f64> = 0.15..0.85;

/// The part of the readings that a fit that ignores the ADC leaves unexplained.
pub struct Residuals<'a> {
    /// The fitted power above idle, from `start`, in steps of [`FINE_STEP`].
    pub start: f64,
    pub watts: Vec<f64>,
    pub response: Response,
    pub readings: &'a [Reading],
    pub residuals: Vec<f64>,
    pub weights: &'a [f64],
}

#[derive(Clone, Debug)]
pub struct AdcSampling {
    start: f64,
    pub hertz: f64,
    /// How many cycles the converter is ahead of a steady clock, every tenth of `TRACKING_S`.
    drift: Vec<f64>,
    /// At the same times, 1 where the phase is known and 0 where it is not.
    locked: Vec<f64>,
    /// By phase, how far the sampled time is ahead of the time so far, in seconds.
    lead: Vec<f64>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    DVectorView::from(a).dot(&DVectorView::from(b))
}

fn interpolate(table: &[f64], place: f64) -> f64 {
    let cell = (place as usize).min(table.len() - 2);
    table[cell] + (table[cell + 1] - table[cell]) * (place - cell as f64)
}

impl AdcSampling {
    /// The time that the ADC has sampled until `time`, scaled to advance as fast on average.
    #[inline]
    pub fn sampled_time(&self, time: f64) -> f64 {
        let since = (time - self.start).max(0.0);
        let knot = since * (10.0 / TRACKING_S);
        let cycles = since * self.hertz + interpolate(&self.drift, knot);
        let lead = interpolate(&self.lead, (cycles - cycles.floor()) * TABLE as f64);
        time + lead * interpolate(&self.locked, knot)
    }
}

impl Residuals<'_> {
    /// The rate at which a clock explains the residuals, if exactly one stands out.
    pub fn rate(&self) -> Option<f64> {
        if self.readings.len() < FEWEST_READINGS {
            return None;
        }
        let step = 2.0 * FINE_STEP;
        // Each residual is spread back over the time that its reading came from.
        let mut backprojection = vec![0.0; self.watts.len() / 2];
        for ((reading, residual), weight) in
            self.readings.iter().zip(&self.residuals).zip(self.weights)
        {
            let (from, to) = self.response.window(reading);
            if let Some(cell) =
                backprojection.get_mut((((from + to) / 2.0 - self.start) / step) as usize)
            {
                *cell += residual * weight;
            }
        }
        let (keep, mut carried) = ((-step / self.response.lag).exp(), 0.0);
        for (cell, pair) in backprojection.iter_mut().zip(self.watts.chunks_exact(2)).rev() {
            carried = carried * keep + *cell + 1e-100;
            *cell = carried * (pair[0] + pair[1]);
        }

        let per_hertz = POINTS as f64 * step;
        let band = (BAND_HZ.0 * per_hertz) as usize..(BAND_HZ.1 * per_hertz) as usize;
        let width = (50.0 * per_hertz) as usize;
        let transform = FftPlanner::new().plan_fft_forward(POINTS);
        let (mut score, mut parts) = (vec![0.0; band.len()], 0.0);
        for (backprojection, load) in
            backprojection.chunks(POINTS / 2).zip(self.watts.chunks(POINTS))
        {
            // Two real signals share one transform. Neither may drown the other in rounding.
            let mean = load.iter().sum::<f64>() / load.len() as f64;
            let scale = (dot(load, load) / dot(backprojection, backprojection).max(1e-200)).sqrt();
            let pack = |(backprojection, pair): (&f64, &[f64])| {
                Complex64::new(backprojection * scale, pair[0] + pair[1] - 2.0 * mean)
            };
            let mut cells: Vec<_> =
                backprojection.iter().zip(load.chunks_exact(2)).map(pack).collect();
            cells.resize(POINTS, Complex64::ZERO);
            transform.process(&mut cells);
            let spectrum = |sign: f64| -> Vec<f64> {
                let power = |at: usize| (cells[at] + sign * cells[POINTS - at].conj()).norm_sqr();
                band.clone().map(power).collect()
            };
            let (backprojection, load) = (spectrum(1.0), spectrum(-1.0));
            let levels: Vec<f64> = load.chunks(width).map(|part| part.iter().sum()).collect();
            let broad = quantile(levels.iter().copied(), 0.5)?;
            let around =
                |at: usize| levels[at.saturating_sub(1)..].iter().take(3).sum::<f64>() / 3.0;
            let levels = (0..levels.len()).map(|at| levels[at].max(around(at)));
            for ((score, power), level) in
                score.chunks_mut(width).zip(backprojection.chunks(width)).zip(levels)
            {
                // Near a line in the load's own spectrum, any rate can mimic the true one.
                if level < LINE * broad {
                    let usual = quantile(power.iter().copied(), 0.5)? / std::f64::consts::LN_2;
                    let factor = broad / usual.max(1e-200);
                    score.iter_mut().zip(power).for_each(|(sum, power)| *sum += factor * power);
                }
            }
            parts += broad;
        }
        let peak = (0..score.len()).max_by(|&a, &b| score[a].total_cmp(&score[b]))?;
        let far = |index: &usize| index.abs_diff(peak) as f64 > 3.0 * per_hertz;
        let rival = (0..score.len()).filter(far).map(|index| score[index]).fold(0.0, f64::max);
        (score[peak] - parts > 1.6 * (rival - parts))
            .then(|| (band.start + peak) as f64 / per_hertz)
    }

    /// For each reading, what the load's component at each harmonic of the rate adds to it.
    fn phasors(&self, hertz: f64) -> Vec<[Complex64; HARMONICS]> {
        let mut by_reading = vec![[Complex64::ZERO; HARMONICS]; self.readings.len()];
        for harmonic in 0..HARMONICS {
            let turn = TAU * hertz * (harmonic + 1) as f64;
            let within = |cell: usize| turn * (cell as f64 + 0.5) * FINE_STEP;
            let cosines: Vec<f64> = (0..FINE_CELLS).map(|cell| within(cell).cos()).collect();
            let sines: Vec<f64> = (0..FINE_CELLS).map(|cell| within(cell).sin()).collect();
            // Averaging over a cell has dulled the higher harmonics by this much.
            let dulled = (turn * FINE_STEP / 2.0).sin() / (turn * FINE_STEP / 2.0);
            let mut rotor = Complex64::from(1.0 / dulled / FINE_CELLS as f64);
            let advance = Complex64::cis(turn * STEP);
            let (real, imaginary) = (self.watts.chunks_exact(FINE_CELLS))
                .map(|cells| {
                    let sum = rotor * Complex64::new(dot(cells, &cosines), dot(cells, &sines));
                    rotor *= advance;
                    (sum.re, sum.im)
                })
                .unzip();
            let seen =
                |watts| Signal { start: self.start, watts }.seen(&self.response, self.readings);
            for (phasors, (re, im)) in
                by_reading.iter_mut().zip(seen(real).into_iter().zip(seen(imaginary)))
            {
                phasors[harmonic] = Complex64::new(re, im);
            }
        }
        by_reading
    }

    /// Each reading's weighted mean of `values` over the readings around it.
    fn smoothed(&self, values: &[f64]) -> Vec<f64> {
        // Twice in each direction, an exponential filter is close to a Gaussian one.
        let keeps: Vec<f64> = (self.readings.windows(2))
            .map(|pair| (-2.0 * (pair[1].time - pair[0].time) / TRACKING_S).exp())
            .collect();
        let mut sums: Vec<f64> = values.iter().zip(self.weights).map(|(v, w)| v * w).collect();
        for _ in 0..2 {
            let (mut forward, mut backward) = (sums.clone(), sums.clone());
            for (index, keep) in keeps.iter().enumerate() {
                forward[index + 1] += keep * forward[index];
            }
            for (index, keep) in keeps.iter().enumerate().rev() {
                backward[index] += keep * backward[index + 1];
            }
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = forward[index] + backward[index] - *sum;
            }
        }
        sums
    }

    /// The phase at each reading, from the fundamental alone.
    fn rough_phases(&self, by_reading: &[[Complex64; HARMONICS]]) -> Vec<f64> {
        let products = || by_reading.iter().zip(&self.residuals).map(|(phasors, e)| phasors[0] * e);
        let real = self.smoothed(&products().map(|z| z.re).collect::<Vec<_>>());
        let imaginary = self.smoothed(&products().map(|z| z.im).collect::<Vec<_>>());
        let mut last = 0.0;
        let unwrap = |(re, im): (&f64, &f64)| {
            last += (-im.atan2(*re) - last + PI).rem_euclid(TAU) - PI;
            last
        };
        real.iter().zip(&imaginary).map(unwrap).collect()
    }

    /// The ADC's sampling near this rate, if it explains a fair part of the residuals.
    pub fn adc(&self, hertz: f64) -> Option<AdcSampling> {
        if self.readings.len() < FEWEST_READINGS {
            return None;
        }
        let mut by_reading = self.phasors(hertz);
        let power = |harmonics: usize| {
            let of = |phasors: &[Complex64; HARMONICS]| {
                phasors[..harmonics].iter().map(Complex64::norm_sqr).sum()
            };
            self.smoothed(&by_reading.iter().map(of).collect::<Vec<f64>>())
        };
        let shares = power(1).into_iter().zip(power(HARMONICS)).map(|(first, all)| first / all);
        let locked: Vec<f64> = shares.map(|share| IRREGULAR.contains(&share).into()).collect();
        for (phasors, locked) in by_reading.iter_mut().zip(&locked) {
            *phasors = phasors.map(|harmonic| harmonic * locked);
        }
        let mut phases = self.rough_phases(&by_reading);
        let mut shape = [Complex64::ZERO; HARMONICS];
        let mut left = 0.0;
        for _ in 0..5 {
            let turned = |(phasors, phase): (&[Complex64; HARMONICS], &f64)| -> [_; HARMONICS] {
                std::array::from_fn(|m| phasors[m] * Complex64::cis((m + 1) as f64 * phase))
            };
            let turned: Vec<_> = by_reading.iter().zip(&phases).map(turned).collect();
            shape = self.best_shape(&turned);
            let (mut gradients, mut curvature) = (Vec::new(), Vec::new());
            left = 0.0;
            for ((phasors, residual), weight) in
                turned.iter().zip(&self.residuals).zip(self.weights)
            {
                let terms = || (1..).zip(phasors.iter().zip(&shape).map(|(z, c)| z * c));
                let error = residual - terms().map(|(_, term)| term.re).sum::<f64>();
                let slope: f64 = terms().map(|(m, term)| -f64::from(m) * term.im).sum();
                gradients.push(slope * error);
                curvature.push(slope * slope);
                left += weight * error * error;
            }
            let steps = self.smoothed(&gradients).into_iter().zip(self.smoothed(&curvature));
            for (phase, (gradient, curvature)) in phases.iter_mut().zip(steps) {
                *phase += (gradient / curvature.max(f64::MIN_POSITIVE)).clamp(-0.3, 0.3);
            }
        }
        let squares = self.residuals.iter().zip(self.weights).map(|(e, w)| w * e * e);
        let (mut before, mut where_locked) = (0.0, 0.0);
        for (square, locked) in squares.zip(&locked) {
            (before, where_locked) = (before + square, where_locked + square * locked);
        }
        (before - left > 0.2 * where_locked && shape[0].norm() > 0.8)
            .then(|| self.tabulate(hertz, &phases, &locked, &shape))
    }

    /// The Fourier coefficients of the ADC's sampling window, by least squares.
    fn best_shape(&self, by_reading: &[[Complex64; HARMONICS]]) -> [Complex64; HARMONICS] {
        let (mut normal, mut gradient) =
            (DMatrix::identity(2 * HARMONICS, 2 * HARMONICS), DVector::zeros(2 * HARMONICS));
        for ((phasors, residual), weight) in
            by_reading.iter().zip(&self.residuals).zip(self.weights)
        {
            let row =
                DVector::from_iterator(2 * HARMONICS, phasors.iter().flat_map(|z| [z.re, -z.im]));
            normal.ger(*weight, &row, &row, 1.0);
            gradient.axpy(weight * residual, &row, 1.0);
        }
        let found = inverse(normal) * gradient;
        let opening = |m: usize| {
            let angle = PI * OPEN * (m + 1) as f64;
            angle.sin() / angle
        };
        std::array::from_fn(|m| {
            let coefficient = Complex64::new(found[2 * m], found[2 * m + 1]);
            // Harmonics that are too strong would pass for kernels that are too alike.
            let most = (found[0].hypot(found[1]) / opening(0)).min(2.0) * opening(m);
            coefficient * (most / coefficient.norm()).min(1.0)
        })
    }

    fn tabulate(
        &self,
        hertz: f64,
        phases: &[f64],
        locked: &[f64],
        shape: &[Complex64],
    ) -> AdcSampling {
        let age = self.response.age();
        let knots = (self.watts.len() as f64 * FINE_STEP * 10.0 / TRACKING_S) as usize + 2;
        let at_knots = |values: &[f64], scale: f64| {
            let times = self.readings.iter().map(|reading| reading.time - age - self.start);
            let series = Series(times.zip(values.iter().copied()).collect());
            (0..knots).map(|knot| scale * series.at(knot as f64 * TRACKING_S / 10.0)).collect()
        };
        let lead = |entry| {
            let angle = TAU * entry as f64 / TABLE as f64;
            let term = |(m, c): (i32, &Complex64)| {
                (c * Complex64::cis(f64::from(m) * angle)).im / f64::from(m)
            };
            (1..).zip(shape).map(term).sum::<f64>() / (TAU * hertz)
        };
        let (drift, locked) = (at_knots(phases, 1.0 / TAU), at_knots(locked, 1.0));
        AdcSampling {
            start: self.start,
            hertz,
            drift,
            locked,
            lead: (0..=TABLE).map(lead).collect(),
        }
    }
}
