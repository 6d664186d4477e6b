//! `energy_summary()`: a row for each rank and device.

use std::collections::BTreeSet;

use super::attribution::{BoardEnergy, Totals};
use super::boards::RankDevice;
use super::estimate::Estimate;
use super::fit::Fit;
use super::{EnergyModel, WorkRates};
use crate::{Frame, Result, Trace};

const JOULES_PER_KWH: f64 = 3.6e6;

struct Row<'a> {
    place: RankDevice,
    fit: Option<&'a Fit>,
    /// The board's totals, with `joules` cut to this rank's part.
    totals: Option<Totals>,
    kernels: Option<Estimate>,
    copies: Option<Estimate>,
    /// The energy that the board would have drawn anyway, and that is charged to this rank.
    baseline_j: Option<f64>,
}

impl Row<'_> {
    fn seconds(&self) -> Option<f64> {
        self.totals.map(|totals| totals.end_ns.saturating_sub(totals.start_ns) as f64 / 1e9)
    }

    fn joules(&self) -> Option<f64> {
        self.totals.map(|totals| totals.joules)
    }
}

/// Ranks that share a board each get their own work's energy, and an equal part of the rest.
fn rows(energy: &BoardEnergy) -> Vec<Row<'_>> {
    let worked: BTreeSet<RankDevice> =
        energy.entries.iter().map(|entry| entry.class.device()).collect();
    let mut places = energy.users.clone();
    if places.is_empty() {
        places.extend(&worked);
    }
    let sharers = places.len() as f64;
    let work_j: f64 = energy.entries.iter().map(|entry| entry.joules).sum();
    let busy_s: f64 = energy.entries.iter().map(|entry| entry.share).sum();
    let row = |(rank, device): RankDevice| {
        let own = || energy.entries.iter().enumerate().filter(|(_, e)| e.class.device().0 == rank);
        let estimate = |kernels: bool| {
            let chosen = own().filter(|(_, entry)| entry.class.is_kernel() == kernels);
            energy.estimate(&chosen.map(|(index, _)| (index, 1.0)).collect::<Vec<_>>())
        };
        // Sensors of no known device take the number of the only one that did any work.
        let devices: Vec<_> = worked.iter().filter(|place| place.0 == rank).collect();
        let only = (devices.len() == 1 && !energy.users.is_empty()).then(|| devices[0].1);
        let own_j: f64 = own().map(|(_, entry)| entry.joules).sum();
        let own_s: f64 = own().map(|(_, entry)| entry.share).sum();
        let part = |all: Totals| Totals { joules: own_j + (all.joules - work_j) / sharers, ..all };
        let mut row = Row {
            place: (rank, device.or(only.flatten())),
            fit: energy.fit.as_ref(),
            totals: energy.totals.map(part),
            kernels: estimate(true),
            copies: estimate(false),
            baseline_j: None,
        };
        let charged_s = row.seconds().map(|seconds| own_s + (seconds - busy_s) / sharers);
        row.baseline_j = charged_s.zip(row.totals.and_then(|t| t.idle_w)).map(|(s, w)| s * w);
        row
    };
    places.into_iter().map(row).collect()
}

pub fn energy_summary(trace: &Trace, rates: &WorkRates) -> Result<Frame> {
    let model = EnergyModel::of(trace, rates)?;
    let mut rows: Vec<Row> = model.energies.iter().flat_map(rows).collect();
    rows.sort_by_key(|row| row.place);
    let seconds_to_ns = |seconds: f64| (seconds * 1e9) as i64;
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.place.0)
        .cells("device", |row| row.place.1)
        .cells("start_ns", |row| row.totals.map(|totals| totals.start_ns))
        .cells("end_ns", |row| row.totals.map(|totals| totals.end_ns))
        .cells("total_j", Row::joules)
        .cells("kernel_j", |row| row.kernels.map(|e| e.joules))
        .cells("idle_j", |row| Some((row.joules()? - row.kernels?.joules).max(0.0)))
        .cells("mean_power_w", |row| Some(row.joules()? / row.seconds()?).filter(|w| w.is_finite()))
        .cells("kernel_low_j", |row| row.kernels.map(|e| e.low_j))
        .cells("kernel_high_j", |row| Some(row.kernels?.high_j.min(row.joules()?)))
        .cells("copy_j", |row| row.copies.map(|e| e.joules))
        .cells("above_idle_j", |row| Some((row.joules()? - row.baseline_j?).max(0.0)))
        .cells("idle_power_w", |row| row.totals?.idle_w)
        .cells("min_power_w", |row| row.totals.map(|totals| totals.power.min))
        .cells("max_power_w", |row| row.totals.map(|totals| totals.power.max))
        .cells("total_kwh", |row| Some(row.joules()? / JOULES_PER_KWH))
        .cells("edp_js", |row| Some(row.joules()? * row.seconds()?))
        .cells("sensor", |row| row.totals.map(|totals| totals.sensor))
        .cells("sensor_lag_ns", |row| row.fit.map(|fit| seconds_to_ns(fit.response.age())))
        .cells("sensor_rate_hz", |row| row.fit?.adc_hz)
        .cells("residual_w", |row| row.fit.map(|fit| fit.residual_w).filter(|&w| w > 0.0))
        .done())
}
