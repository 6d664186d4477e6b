//! The energy of the GPU work that each range launched.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpuscope_format::{StrId, word};
use rayon::prelude::*;

use super::estimate::Estimate;
use super::sweep::Class;
use super::{Model, require_power};
use crate::analysis::range_work;
use crate::{ByName, Frame, Result, Trace};

/// The nanoseconds of each class that ran, as if all ran alone.
type Bill = HashMap<Class, f64>;

/// A range takes a part of each class's energy, by its part of the class's time.
pub fn range_energy(trace: &Trace) -> Result<Frame> {
    require_power(trace)?;
    let ranks = range_work::launched(trace)?;
    let mut bills = ByName::<Option<Bill>>::default();
    for work in ranks.iter() {
        for (name, launched) in work.by_range.entries() {
            match (bills.get_or(*name, || Some(Bill::default())), &launched.ns_by_sort) {
                (Some(bill), Some(times)) => {
                    for (&sort, &ns) in times {
                        let class = Class::of(work.rank, &work.sorts[sort as usize]);
                        *bill.entry(class).or_default() += ns as f64;
                    }
                }
                (bill, _) => *bill = None,
            }
        }
        let unpriced = work.by_range.entries().iter().filter(|found| found.1.ns_by_sort.is_none());
        let message = "range names came after too many others, and have no energy of their own";
        trace.note(word::INFO, work.rank, "range-energy-limit", unpriced.count() as i64, message);
    }

    let mut rows: Vec<(StrId, Option<Estimate>)> = Vec::new();
    if !bills.entries().is_empty() {
        let model = Model::of(trace)?;
        let mut entries = HashMap::<Class, (f64, Vec<(usize, usize)>)>::default();
        for (at, account) in model.accounts.iter().enumerate() {
            for (index, entry) in account.entries.iter().enumerate() {
                let (seconds, positions) = entries.entry(entry.class.alone()).or_default();
                *seconds += entry.seconds;
                positions.push((at, index));
            }
        }
        let price = |(name, bill): (StrId, Option<Bill>)| {
            let mut chosen = BTreeMap::<usize, Vec<(usize, f64)>>::new();
            for (class, ns) in bill.unwrap_or_default() {
                let Some((seconds, positions)) = entries.get(&class) else { continue };
                let part = ns / 1e9 / seconds.max(f64::MIN_POSITIVE);
                for &(at, index) in positions {
                    chosen.entry(at).or_default().push((index, part));
                }
            }
            chosen.values_mut().for_each(|choice| choice.sort_by_key(|chosen| chosen.0));
            (name, model.estimate(&chosen))
        };
        rows = bills.into_entries().into_par_iter().map(price).collect();
    }
    Ok(Frame::of(&rows)
        .cells("name", |row| row.0)
        .cells("energy_j", |row| row.1.map(|e| e.joules))
        .cells("energy_low_j", |row| row.1.map(|e| e.low_j))
        .cells("energy_high_j", |row| row.1.map(|e| e.high_j))
        .cells("above_idle_j", |row| row.1.map(|e| e.above_idle_j))
        .done())
}
