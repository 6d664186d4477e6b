//! The design matrix of one fit window: each class's duty cycle, through the sensor's response.

use super::super::fit_windows::{ClassRun, FitWindow};
use super::super::meter::{Meter, Reading};
use super::adc_sampling::AdcSampling;
use super::prior::{IDLE, Prior};
use super::response::{Response, STEP, Signal};

/// A board may fall to a deeper idle state after this long with no work.
pub const AWAKE_S: f64 = 1.5;
/// More readings a second than this add nothing to the fit.
const MOST_READINGS_PER_S: f64 = 100.0;

pub struct WindowDesign<'a> {
    pub fit_window: &'a FitWindow,
    /// The readings that depend only on this window's work.
    pub readings: Vec<Reading>,
    /// For each, how much more the work draws at that moment's clock than at the usual one.
    pub gains: Vec<f64>,
    pub adc: Option<AdcSampling>,
}

impl ClassRun {
    #[inline]
    fn end(&self) -> f64 {
        self.start + f64::from(self.seconds)
    }
}

#[inline]
fn sampled_time(adc: Option<&AdcSampling>, time: f64) -> f64 {
    adc.map_or(time, |adc| adc.sampled_time(time))
}

/// The mean power in each `step` of a window, given the power of each class.
pub fn rasterize(
    fit_window: &FitWindow,
    step: f64,
    watts: &[f64],
    adc: Option<&AdcSampling>,
) -> Vec<f64> {
    let mut cells = vec![0.0; ((fit_window.end - fit_window.start) / step) as usize + 1];
    let per_step = step.recip();
    for span in &fit_window.runs {
        let mut cell = ((span.start - fit_window.start) * per_step) as usize;
        let mut exposed = sampled_time(adc, span.start);
        while let Some(sum) = cells.get_mut(cell) {
            cell += 1;
            let edge = fit_window.start + cell as f64 * step;
            let until = sampled_time(adc, edge.min(span.end()));
            *sum += watts[span.class as usize] * (until - exposed) * per_step;
            exposed = until;
            if edge >= span.end() {
                break;
            }
        }
    }
    cells
}

impl<'a> WindowDesign<'a> {
    pub fn new(fit_window: &'a FitWindow, meter: &Meter, response: &Response) -> Self {
        const COARSE: f64 = 0.1;
        let mut worked = vec![false; ((fit_window.end - fit_window.start) / COARSE) as usize + 1];
        let last = worked.len() - 1;
        let cell = |time: f64| (((time - fit_window.start) / COARSE) as usize).min(last);
        for span in &fit_window.runs {
            worked[cell(span.start)..=cell(span.end())].fill(true);
        }
        let mut readings = meter.readings(fit_window.start - meter.interval, fit_window.end);
        readings.dedup_by(|next, kept| next.time - kept.time < 0.5 / MOST_READINGS_PER_S);
        readings.retain(|reading| {
            let oldest = reading.time - reading.covers - response.memory();
            let near = cell(oldest - AWAKE_S)..=cell(reading.time + AWAKE_S);
            oldest >= fit_window.start && worked[near].contains(&true)
        });
        WindowDesign { fit_window, gains: vec![1.0; readings.len()], readings, adc: None }
    }

    /// The power above idle that the sensor was shown, given that of each class.
    pub fn signal(&self, watts: &[f64], adc: Option<&AdcSampling>) -> Signal {
        Signal { start: self.fit_window.start, watts: rasterize(self.fit_window, STEP, watts, adc) }
    }

    /// For each reading, how many watts it gains for each watt of each column.
    pub fn duties(&self, response: &Response, prior: &Prior) -> Vec<Vec<f64>> {
        let (columns, lag) = (prior.mean.len(), response.lag);
        let windows: Vec<_> = self.readings.iter().map(|r| response.window(r)).collect();
        let mut times: Vec<f64> = windows.iter().flat_map(|&(from, to)| [from, to]).collect();
        times.sort_by(f64::total_cmp);

        // For each time and column: the sampled time since the time before, and the part of it
        // that the lag still holds back.
        let mut sums = vec![[0.0; 2]; times.len() * columns];
        let mut next = 0;
        for span in &self.fit_window.runs {
            let place = prior.class_columns[span.class as usize];
            if times.get(next).is_none_or(|&time| time <= span.start)
                || next > 0 && times[next - 1] > span.start
            {
                next = times.partition_point(|&time| time <= span.start);
            }
            let mut from = span.start;
            for (index, &time) in times.iter().enumerate().skip(next) {
                let to = time.min(span.end());
                let [start, end] = [from, to].map(|t| sampled_time(self.adc.as_ref(), t));
                let (exposed, length) = (place.scale * (end - start), (to - from) / lag);
                let faded =
                    if length < 0.05 { 1.0 - length / 2.0 } else { -(-length).exp_m1() / length };
                let sum = &mut sums[index * columns + place.column];
                sum[0] += exposed;
                sum[1] += exposed * faded * ((to - time) / lag).exp();
                from = to;
                if to >= span.end() {
                    break;
                }
            }
        }
        for index in 1..times.len() {
            let keep = ((times[index - 1] - times[index]) / lag).exp();
            let (before, now) = sums[(index - 1) * columns..].split_at_mut(columns);
            for (now, before) in now.iter_mut().zip(before) {
                let held = if before[1].abs() < 1e-12 { 0.0 } else { keep * before[1] };
                *now = [now[0] + before[0], now[1] + held];
            }
        }

        let at = |time: f64| &sums[times.partition_point(|&t| t < time) * columns..][..columns];
        let row = |(&(from, to), gain): (&(f64, f64), &f64)| {
            let passed = |(a, b): (&[f64; 2], &[f64; 2])| (b[0] - a[0]) - (b[1] - a[1]);
            let changes = at(from).iter().zip(at(to)).map(passed);
            let mut duties: Vec<f64> = changes.map(|sum| gain * sum / (to - from)).collect();
            duties[IDLE] = 1.0;
            duties
        };
        windows.iter().zip(&self.gains).map(row).collect()
    }
}
