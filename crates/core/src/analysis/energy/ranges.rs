//! The energy of the GPU work that each range launched.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::{StrId, word};
use rayon::prelude::*;

use super::estimate::Estimate;
use super::overlap::WorkClass;
use super::{EnergyModel, require_power};
use crate::analysis::pass;
use crate::model::Work;
use crate::{ByName, Frame, Result, Trace};

/// The nanoseconds of each class that ran, as if all ran alone.
type NsByClass = HashMap<WorkClass, f64>;

/// Work takes a part of each class's energy, by its part of the class's time.
struct Prices {
    model: Arc<EnergyModel>,
    /// Each class's seconds, and its positions among the boards' entries.
    entries: HashMap<WorkClass, (f64, Vec<(usize, usize)>)>,
}

impl Prices {
    fn of(trace: &Trace) -> Result<Prices> {
        let model = EnergyModel::of(trace)?;
        let mut entries = HashMap::<WorkClass, (f64, Vec<(usize, usize)>)>::default();
        for (at, energy) in model.energies.iter().enumerate() {
            for (index, entry) in energy.entries.iter().enumerate() {
                let (seconds, positions) = entries.entry(entry.class.alone()).or_default();
                *seconds += entry.seconds;
                positions.push((at, index));
            }
        }
        Ok(Prices { model, entries })
    }

    fn estimate(&self, by_class: impl IntoIterator<Item = (WorkClass, f64)>) -> Option<Estimate> {
        let mut chosen = BTreeMap::<usize, Vec<(usize, f64)>>::new();
        for (class, ns) in by_class {
            let Some((seconds, positions)) = self.entries.get(&class) else { continue };
            let part = ns / 1e9 / seconds.max(f64::MIN_POSITIVE);
            for &(at, index) in positions {
                chosen.entry(at).or_default().push((index, part));
            }
        }
        chosen.values_mut().for_each(|subset| subset.sort_by_key(|chosen| chosen.0));
        self.model.estimate(&chosen)
    }
}

/// The energy of so many nanoseconds of work that is like an example on a rank.
pub(crate) fn of_work(trace: &Trace, work: &[(i64, Work, i64)]) -> Result<Vec<Option<Estimate>>> {
    let prices = Prices::of(trace)?;
    let price = |(rank, example, ns): &(i64, Work, i64)| {
        prices.estimate([(WorkClass::of(*rank, example), *ns as f64)])
    };
    Ok(work.par_iter().map(price).collect())
}

pub fn range_energy(trace: &Trace) -> Result<Frame> {
    require_power(trace)?;
    let ranks = pass::ranks(trace)?;
    let mut by_range = ByName::<Option<NsByClass>>::default();
    for (rank, work) in ranks.iter().map(|found| (found.rank, &found.ranges)) {
        for (name, launched) in work.by_range.entries() {
            match (by_range.get_or(*name, || Some(NsByClass::default())), &launched.ns_by_class) {
                (Some(by_class), Some(times)) => {
                    for (&class, &ns) in times {
                        let class = WorkClass::of(rank, &work.classes[class as usize]);
                        *by_class.entry(class).or_default() += ns as f64;
                    }
                }
                (by_class, _) => *by_class = None,
            }
        }
        let unpriced = work.by_range.entries().iter().filter(|found| found.1.ns_by_class.is_none());
        let message = "range names came after too many others, and have no energy of their own";
        trace.note(word::INFO, rank, "range-energy-limit", unpriced.count() as i64, message);
    }

    let mut rows: Vec<(StrId, Option<Estimate>)> = Vec::new();
    if !by_range.entries().is_empty() {
        let prices = Prices::of(trace)?;
        let price = |(name, by_class): (StrId, Option<NsByClass>)| {
            (name, prices.estimate(by_class.unwrap_or_default()))
        };
        rows = by_range.into_entries().into_par_iter().map(price).collect();
    }
    Ok(Frame::of(&rows)
        .cells("name", |row| row.0)
        .cells("energy_j", |row| row.1.map(|e| e.joules))
        .cells("energy_low_j", |row| row.1.map(|e| e.low_j))
        .cells("energy_high_j", |row| row.1.map(|e| e.high_j))
        .cells("above_idle_j", |row| row.1.map(|e| e.above_idle_j))
        .done())
}
