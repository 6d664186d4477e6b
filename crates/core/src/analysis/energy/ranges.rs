//! The energy of the GPU work that each range launched, and of any other group of work.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::{StrId, word};
use rayon::prelude::*;

use super::estimate::Estimate;
use super::overlap::WorkClass;
use super::{EnergyModel, WorkRates, has_sensors, require_power};
use crate::analysis::pass;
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
    fn of(trace: &Trace, rates: &WorkRates) -> Result<Prices> {
        let model = EnergyModel::of(trace, rates)?;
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

/// Some work: ranks, devices, the numbers of classes on them, and their nanoseconds.
pub type ClassTimes = Vec<(i64, Option<i64>, i64, f64)>;

/// A row for each group, in their order. `all` is the whole of the work, given in the same way.
///
/// Launches of several sizes are given under the class of a typical one. So what `all` claims of a
/// class beyond its time is taken from the sizes of that name that have time left over.
pub fn group_energy(
    trace: &Trace,
    rates: &WorkRates,
    all: &ClassTimes,
    groups: &[ClassTimes],
) -> Result<Frame> {
    let prices = has_sensors(trace).then(|| Prices::of(trace, rates)).transpose()?;
    let timed = |&(rank, device, number, ns): &_| (WorkClass::numbered((rank, device), number), ns);
    let claimed: NsByClass = all.iter().map(timed).collect();
    let (mut kept, mut spare) = (NsByClass::default(), BTreeMap::<_, BTreeMap<_, f64>>::new());
    for (&class, (seconds, _)) in prices.iter().flat_map(|prices| &prices.entries) {
        let (ns, claimed_ns) = (seconds * 1e9, claimed.get(&class).copied().unwrap_or(0.0));
        kept.insert(class, (ns / claimed_ns).min(1.0));
        if ns > claimed_ns {
            spare.entry((class.name, class.device())).or_default().insert(class, ns - claimed_ns);
        }
    }
    let spread = |(class, ns): (WorkClass, f64)| {
        let own_ns = ns * kept.get(&class).unwrap_or(&0.0);
        let others = spare.get(&(class.name, class.device())).into_iter().flatten();
        let part = (ns - own_ns) / others.clone().map(|other| other.1).sum::<f64>();
        others.map(move |(&other, spare_ns)| (other, part * spare_ns)).chain([(class, own_ns)])
    };
    let price =
        |work: &ClassTimes| prices.as_ref()?.estimate(work.iter().map(timed).flat_map(spread));
    let rows: Vec<_> = groups.par_iter().map(price).collect();
    Ok(Frame::of(&rows)
        .cells("energy_j", |row| row.map(|e| e.joules))
        .cells("energy_low_j", |row| row.map(|e| e.low_j))
        .cells("energy_high_j", |row| row.map(|e| e.high_j))
        .text("basis", |row| row.map(|e| e.basis()))
        .done())
}

pub fn range_energy(trace: &Trace, rates: &WorkRates) -> Result<Frame> {
    require_power(trace)?;
    let ranks = pass::ranks(trace)?;
    let mut by_range = ByName::<Option<NsByClass>>::default();
    for (rank, work) in ranks.iter().map(|found| (found.rank, &found.ranges)) {
        for (name, launched) in work.by_range.entries() {
            match (by_range.get_or(*name, || Some(NsByClass::default())), &launched.ns_by_class) {
                (Some(by_class), Some(times)) => {
                    for (&class, &ns) in times {
                        let class = WorkClass::of(rank, &work.classes[&class]);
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
        let prices = Prices::of(trace, rates)?;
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
