//! Finds the power of each class of work from the readings of a slow sensor.
//!
//! The board draws an idle power, plus a power for each kernel or copy that is running. The
//! powers and the sensor's response are fitted in turn, each given the other.

mod adc_sampling;
mod bounded;
mod design;
mod prior;
mod regression;
mod response;

use gpuscope_format::word;
use nalgebra::DMatrix;

use self::adc_sampling::{FINE_STEP, Residuals};
pub use self::design::AWAKE_S;
use self::design::{WindowDesign, rasterize};
pub use self::prior::{ClassColumn, IDLE};
use self::prior::{Levels, Prior};
use self::regression::{Noise, Row, Solution, inverse};
use self::response::Observed;
pub use self::response::Response;
use super::expected::Expected;
use super::fit_windows::FitWindow;
use super::meter::Meter;
use super::overlap::WorkClass;
use super::series::{Series, quantile};
use super::usage::Usage;
use crate::{Control, Result};

const MOST_ROUNDS: usize = 4;
/// A power limit holds the mean over many milliseconds. A single kernel can draw this much more.
const OVER_LIMIT: f64 = 1.6;
/// Where the limit is unknown, the most that a kernel draws over the highest level seen.
const OVER_SEEN: f64 = 1.9;

/// A bin of time, and the energy that the sensors show for it if they were read throughout.
#[derive(Clone, Copy, Debug)]
pub struct MeteredBin {
    pub from: f64,
    pub to: f64,
    pub joules: Option<f64>,
}

/// What the fit is given for one board.
pub struct FitInput<'a> {
    pub meter: &'a Meter,
    pub clock: &'a Series,
    pub limit_w: Option<f64>,
    pub classes: &'a [(WorkClass, Usage)],
    pub expected: &'a [Expected],
    pub fit_windows: &'a [FitWindow],
    pub periods: &'a [MeteredBin],
}

pub struct Fit {
    pub idle_w: f64,
    pub ceiling_w: f64,
    /// Each class's power above idle, at the usual clock.
    pub watts: Vec<f64>,
    pub class_columns: Vec<ClassColumn>,
    /// For each bin, how much more work draws at its clock than at the usual one.
    pub gains: Vec<f64>,
    /// Of the columns: under the prior, and knowing only the bounds.
    pub covariance: DMatrix<f64>,
    pub flat_covariance: DMatrix<f64>,
    pub response: Response,
    pub adc_hz: Option<f64>,
    pub residual_w: f64,
    pub explained_w: f64,
}

impl FitInput<'_> {
    fn levels(&self) -> Levels {
        let (first, last) = (self.periods[0].from, self.periods[self.periods.len() - 1].to);
        let near = self.meter.power.between(first - AWAKE_S, last + AWAKE_S);
        let level = |q| quantile(near.iter().map(|p| p.1), q).unwrap_or(self.meter.power.at(last));
        let (low, high) = (level(0.01), level(0.99).max(1.0));
        let rested = low < 0.6 * high || self.limit_w.is_some_and(|limit| low < 0.25 * limit);
        let idle_w = if rested { low } else { 0.3 * low };
        let mut busy = vec![0.0; self.periods.len()];
        for in_bin in self.classes.iter().flat_map(|(_, usage)| &usage.by_bin) {
            busy[in_bin.bin as usize] += f64::from(in_bin.share);
        }
        let (mut dynamic_j, mut busy_s) = (0.0, 1e-9);
        for (period, busy) in self.periods.iter().zip(busy).filter(|(_, busy)| *busy > 0.0) {
            let seconds = period.to - period.from;
            dynamic_j += period.joules.unwrap_or(level(0.5) * seconds) - idle_w * seconds;
            busy_s += busy;
        }
        // Sparse work draws more than any reading shows, but with a wrong idle level it only seems to.
        let busy_w = (idle_w + dynamic_j / busy_s).min(6.0 * high);
        let ceiling_w = match self.limit_w {
            Some(limit) => (OVER_LIMIT * limit).max(1.2 * high),
            None => OVER_SEEN * high.max(busy_w),
        };
        let idle_deviation = if rested { 0.4 * idle_w } else { 0.3 * low }.max(1.0);
        Levels { idle_w, idle_deviation, ceiling_w, dynamic_j }
    }
}

struct Fitter<'a> {
    input: &'a FitInput<'a>,
    prior: Prior,
    designs: Vec<WindowDesign<'a>>,
    response: Response,
    /// Power above idle goes as the clock to this power.
    exponent: i32,
    usual_clock: f64,
    solution: Solution,
}

impl Fitter<'_> {
    fn gain(&self, time: f64, exponent: i32) -> f64 {
        let clock = self.input.clock.held(time).unwrap_or(self.usual_clock);
        (clock / self.usual_clock).powi(exponent).clamp(0.1, 3.0)
    }

    fn gains(&self, design: &WindowDesign, exponent: i32) -> Vec<f64> {
        design.readings.iter().map(|reading| self.gain(reading.time, exponent)).collect()
    }

    /// The clock is lowest when nothing runs, so a bin's work has one of its higher clocks.
    fn period_gain(&self, period: &MeteredBin) -> f64 {
        let times = (0..16).map(|i| period.from + (period.to - period.from) * f64::from(i) / 15.0);
        quantile(times.map(|time| self.gain(time, self.exponent)), 0.7).unwrap_or(1.0)
    }

    /// A row for each bin with work that the readings of the fit windows do not already cover.
    fn period_rows(&self) -> Vec<Row> {
        let FitInput { periods, classes, meter, .. } = self.input;
        let mut seconds = vec![vec![0.0; self.prior.mean.len()]; periods.len()];
        for ((_, usage), place) in classes.iter().zip(&self.prior.class_columns) {
            for in_bin in &usage.by_bin {
                seconds[in_bin.bin as usize][place.column] +=
                    place.scale * f64::from(in_bin.seconds);
            }
        }
        let row = |(period, mut duties): (&MeteredBin, Vec<f64>)| {
            let length = period.to - period.from;
            let readings = self.designs.iter().flat_map(|design| &design.readings);
            let mut inside =
                readings.map(|r| r.time).filter(|t| (period.from..period.to).contains(t));
            let covered = inside.next().zip(inside.next_back()).map_or(0.0, |(a, b)| b - a);
            if covered >= length / 2.0 || duties.iter().all(|&seconds| seconds == 0.0) {
                return None;
            }
            let factor = self.period_gain(period) / length;
            duties.iter_mut().for_each(|duty| *duty *= factor);
            duties[IDLE] = 1.0;
            let blur = (meter.interval + self.response.age()) / length;
            let noise = Noise::Mean { relative: (0.2 * blur.min(1.0)).hypot(0.01) };
            Some(Row { duties: duties.into(), watts: period.joules? / length, noise })
        };
        periods.iter().zip(seconds).filter_map(row).collect()
    }

    fn solve(&mut self, rounds: usize) {
        let mut rows = Vec::new();
        let block_s = (8.0 * self.input.meter.interval).max(1.0);
        for design in &self.designs {
            let duties = design.duties(&self.response, &self.prior);
            let aliasing = if design.adc.is_some() { 0.0 } else { self.response.aliasing() };
            rows.extend(duties.into_iter().zip(&design.readings).map(|(duties, reading)| {
                let block = (reading.time / block_s) as i64 as u32;
                let noise = Noise::Reading { block, aliasing };
                Row { duties: duties.into(), watts: reading.watts, noise }
            }));
        }
        rows.append(&mut self.period_rows());
        for _ in 0..rounds {
            self.solution = regression::solve(&rows, &self.prior, &self.solution);
        }
    }

    /// Each window with the weights of its readings.
    fn weighted(&self) -> impl Iterator<Item = (&WindowDesign<'_>, &[f64])> {
        let mut rest = &self.solution.weights[..];
        self.designs.iter().map(move |design| {
            let own;
            (own, rest) = rest.split_at(design.readings.len());
            (design, own)
        })
    }

    /// Fits the response and the clock's effect to the powers. Says whether either changed.
    fn refit_sensor(&mut self) -> bool {
        let watts = self.prior.by_class(&self.solution.powers);
        let observe = |(design, weights)| {
            let design: &WindowDesign = design;
            let signal = design.signal(&watts, design.adc.as_ref());
            Observed { signal, readings: &design.readings, weights, gains: design.gains.clone() }
        };
        let mut observed: Vec<_> = self.weighted().map(observe).collect();
        let better = self.response.improved(&observed, self.input.meter.interval);
        let response = better.unwrap_or(self.response);

        let mut squared_error = |exponent| {
            for (part, design) in observed.iter_mut().zip(&self.designs) {
                part.gains = self.gains(design, exponent);
            }
            response.squared_error(&observed)
        };
        let mut best = (0.9 * squared_error(self.exponent), self.exponent);
        for exponent in 0..=3 {
            best = std::cmp::min_by(best, (squared_error(exponent), exponent), |a, b| {
                a.0.total_cmp(&b.0)
            });
        }
        let changed = better.is_some() || best.1 != self.exponent;
        (self.response, self.exponent) = (response, best.1);
        for index in 0..self.designs.len() {
            self.designs[index].gains = self.gains(&self.designs[index], self.exponent);
        }
        changed
    }

    /// Looks for the ADC's rate and phase in each window. Says whether it was found in any.
    fn refit_adc(&mut self) -> bool {
        let watts = self.prior.by_class(&self.solution.powers);
        let find = |(design, weights): (&WindowDesign, &[f64])| {
            let seen = design.signal(&watts, None).seen(&self.response, &design.readings);
            let residuals = (design.readings.iter().zip(seen).zip(&design.gains))
                .map(|((read, seen), gain)| (read.watts - self.solution.powers[IDLE]) / gain - seen)
                .collect();
            let unexplained = Residuals {
                start: design.fit_window.start,
                watts: rasterize(design.fit_window, FINE_STEP, &watts, None),
                response: self.response,
                readings: &design.readings,
                residuals,
                weights,
            };
            let known = design.adc.as_ref().map(|adc| adc.hertz);
            unexplained.adc(known.or_else(|| unexplained.rate())?)
        };
        let adcs: Vec<_> = self.weighted().map(find).collect();
        let involved = adcs.iter().chain(self.designs.iter().map(|design| &design.adc));
        let changed = involved.flatten().count() > 0;
        self.designs.iter_mut().zip(adcs).for_each(|(design, adc)| design.adc = adc);
        changed
    }
}

pub fn fit(input: &FitInput, control: &Control) -> Result<Fit> {
    let FitInput { meter, clock, classes, expected, fit_windows, periods, .. } = *input;
    let levels = input.levels();
    let prior = Prior::new(classes, expected, levels);
    let response = Response::usual(meter.sensor);
    let mut designs: Vec<_> =
        fit_windows.iter().map(|e| WindowDesign::new(e, meter, &response)).collect();
    designs.retain(|design| !design.readings.is_empty());
    let starts = fit_windows.iter().flat_map(|fit_window| fit_window.runs.iter().step_by(64));
    let clocks = starts.filter_map(|span| clock.held(span.start));
    let usual_clock = quantile(clocks, 0.5).unwrap_or(1.0).max(1.0);
    let solution = Solution::unfitted(&prior);
    let mut fitter = Fitter { input, prior, designs, response, exponent: 0, usual_clock, solution };

    fitter.solve(3);
    for _ in 0..MOST_ROUNDS {
        control.check()?;
        if fitter.designs.is_empty() || !fitter.refit_sensor() {
            break;
        }
        fitter.solve(2);
    }
    // Only the samples have timestamps good enough to find the ADC's phase.
    for round in 0..MOST_ROUNDS {
        control.check()?;
        if meter.sensor != word::POWER_SAMPLE_W || !fitter.refit_adc() {
            break;
        }
        if round == 1 {
            fitter.refit_sensor();
        }
        fitter.solve(2);
    }
    for _ in 0..MOST_ROUNDS {
        control.check()?;
        if !fitter.prior.widen(&fitter.solution) {
            break;
        }
        fitter.solve(1);
    }

    let Fitter { prior, solution, designs, .. } = &fitter;
    Ok(Fit {
        idle_w: solution.powers[IDLE],
        ceiling_w: levels.ceiling_w,
        watts: prior.by_class(&solution.powers),
        class_columns: prior.class_columns.clone(),
        gains: periods.iter().map(|period| fitter.period_gain(period)).collect(),
        covariance: solution.covariance.clone(),
        flat_covariance: inverse(&solution.information + &prior.flat_precision),
        response: fitter.response,
        adc_hz: designs.iter().find_map(|design| Some(design.adc.as_ref()?.hertz)),
        residual_w: solution.residual_w,
        explained_w: solution.explained_w,
    })
}
