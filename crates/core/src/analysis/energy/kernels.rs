//! `kernel_energy()`: a row for each kernel name.

use std::collections::BTreeMap;

use gpuscope_format::StrId;
use nalgebra::DMatrix;

use super::attribution::{BoardEnergy, ClassEnergy};
use super::estimate::Estimate;
use super::{EnergyModel, WorkRates, groups};
use crate::{Frame, Result, Trace};

/// The names with the most energy are grouped one by one, and the rest as a whole.
const GROUPED_NAMES: usize = 200;

/// Work on several boards: the positions of its entries on each board.
type Positions = BTreeMap<usize, Vec<(usize, f64)>>;

struct Row {
    name: StrId,
    positions: Positions,
    estimate: Option<Estimate>,
    group: Option<(i64, Estimate)>,
}

impl Row {
    fn entries<'a>(&'a self, energies: &'a [BoardEnergy]) -> impl Iterator<Item = &'a ClassEnergy> {
        let of = move |(&at, subset): (&usize, &'a Vec<(usize, f64)>)| {
            subset.iter().map(move |&(index, _)| &energies[at].entries[index])
        };
        self.positions.iter().flat_map(of)
    }
}

fn joined<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Positions {
    let mut all = Positions::new();
    for (&energy, subset) in rows.into_iter().flat_map(|row| &row.positions) {
        all.entry(energy).or_default().extend(subset);
    }
    all.values_mut().for_each(|subset| subset.sort_by_key(|chosen| chosen.0));
    all
}

/// The covariance of the energies of some sets of work.
fn covariance(energies: &[BoardEnergy], items: &[Positions]) -> DMatrix<f64> {
    let mut covariance = DMatrix::zeros(items.len(), items.len());
    for (at, energy) in energies.iter().enumerate() {
        let Some(fit) = &energy.fit else { continue };
        let of =
            |item: &Positions| energy.sensitivity(fit, item.get(&at).map_or(&[], Vec::as_slice));
        let mut columns = DMatrix::zeros(fit.covariance.nrows(), items.len());
        items.iter().enumerate().for_each(|(index, item)| columns.set_column(index, &of(item)));
        covariance += columns.transpose() * (&fit.covariance * columns);
    }
    covariance
}

/// Numbers the groups of `rows`, which all have an estimate and come with the largest first.
fn assign_groups(model: &EnergyModel, rows: &mut [Row]) {
    let count = rows.len().min(GROUPED_NAMES + 1);
    let span = |item: usize| item..if item + 1 == count { rows.len() } else { item + 1 };
    let items: Vec<_> = (0..count).map(|item| joined(&rows[span(item)])).collect();
    let estimates = |item| rows[span(item)].iter().filter_map(|row| row.estimate);
    let joules = (0..count).map(|item| estimates(item).map(|e| e.joules).sum()).collect();
    let resolved: Vec<_> = (0..count).map(|item| estimates(item).all(|e| e.resolved())).collect();
    let gathered = groups::gather(joules, &resolved, covariance(&model.energies, &items));
    let mut groups: Vec<(Vec<usize>, Estimate)> = Vec::new();
    for items in gathered {
        let members: Vec<usize> = items.into_iter().flat_map(span).collect();
        let estimate = model.estimate(&joined(members.iter().map(|&row| &rows[row])));
        let worth = |e: &Estimate| members.len() > 1 && e.high_j - e.low_j <= 0.5 * e.joules;
        groups.extend(estimate.filter(worth).map(|estimate| (members, estimate)));
    }
    groups.sort_by(|a, b| b.1.joules.total_cmp(&a.1.joules));
    for (number, (members, estimate)) in (1..).zip(groups) {
        members.into_iter().for_each(|row| rows[row].group = Some((number, estimate)));
    }
}

pub fn kernel_energy(trace: &Trace, rates: &WorkRates) -> Result<Frame> {
    let model = EnergyModel::of(trace, rates)?;
    let energies = &model.energies;
    let mut names = BTreeMap::<StrId, Positions>::new();
    for (at, energy) in energies.iter().enumerate() {
        for (index, entry) in energy.entries.iter().enumerate() {
            if entry.class.is_kernel() {
                names
                    .entry(entry.class.name)
                    .or_default()
                    .entry(at)
                    .or_default()
                    .push((index, 1.0));
            }
        }
    }
    let row = |(name, mut positions): (StrId, Positions)| {
        let estimate = model.estimate(&positions);
        // A row's count and time are those of the runs that its energy is for.
        positions.retain(|&at, _| energies[at].fit.is_some() == estimate.is_some());
        Row { name, positions, estimate, group: None }
    };
    let mut rows: Vec<Row> = names.into_iter().map(row).collect();
    let total_ns =
        |row: &Row| row.entries(energies).fold(0, |sum, e| e.total_ns.saturating_add(sum));
    let joules = |row: &Row| row.estimate.map(|estimate| estimate.joules);
    rows.sort_by(|a, b| {
        let by_energy = joules(b).unwrap_or(-1.0).total_cmp(&joules(a).unwrap_or(-1.0));
        let text = |row: &Row| trace.strings().get(row.name);
        by_energy.then_with(|| total_ns(b).cmp(&total_ns(a)).then(text(a).cmp(text(b))))
    });
    let estimated = rows.partition_point(|row| row.estimate.is_some());
    assign_groups(&model, &mut rows[..estimated]);

    let seconds = |row: &Row| row.entries(energies).map(|entry| entry.seconds).sum::<f64>();
    Ok(Frame::of(&rows)
        .cells("name", |row| row.name)
        .cells("count", |row| row.entries(energies).map(|entry| entry.count).sum::<i64>())
        .cells("total_ns", total_ns)
        .cells("energy_j", joules)
        .cells("energy_low_j", |row| row.estimate.map(|e| e.low_j))
        .cells("energy_high_j", |row| row.estimate.map(|e| e.high_j))
        .cells("mean_power_w", |row| Some(joules(row)? / seconds(row)).filter(|w| w.is_finite()))
        .cells("resolved", |row| row.estimate.is_some_and(|e| e.resolved()))
        .cells("above_idle_j", |row| row.estimate.map(|e| e.above_idle_j))
        .cells("group", |row| row.group.map(|group| group.0))
        .cells("group_energy_j", |row| row.group.map(|group| group.1.joules))
        .cells("group_energy_low_j", |row| row.group.map(|group| group.1.low_j))
        .cells("group_energy_high_j", |row| row.group.map(|group| group.1.high_j))
        .text("basis", |row| Some(row.estimate?.basis()))
        .done())
}
