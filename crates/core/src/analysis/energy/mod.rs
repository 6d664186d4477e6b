//! Where the energy went. `docs/energy.md` describes the method.
//!
//! A board's sensors become a `meter`. One pass over its work gives the `usage` of each class of
//! kernel, and a few `fit_windows` keep every run. The `fit` finds each class's power from those,
//! and the `energy` divides the measured energy in the proportions of the fit.

mod attribution;
pub(crate) mod boards;
mod estimate;
mod fit;
mod fit_windows;
mod groups;
mod idle_power;
mod kernels;
mod measured;
pub(crate) mod meter;
mod metered_bins;
mod overlap;
mod ranges;
mod sensors;
pub(crate) mod series;
mod summary;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpuscope_format::{schema, word};
use rayon::prelude::*;

use self::attribution::{BoardAnalysis, BoardEnergy};
use self::boards::{BoardGroup, note};
use self::estimate::Estimate;
pub(crate) use self::fit::Response;
pub use self::kernels::kernel_energy;
pub use self::measured::{power_timeline, sensor_summary};
pub use self::ranges::range_energy;
use self::series::TimeOrigin;
pub use self::summary::energy_summary;
use self::usage::Bins;
use crate::{Error, Result, Trace, Window};

const HOW_TO_RECORD: &str = "Record with `gpuscope record`, or load a power log with the trace: \
    `nvidia-smi --query-gpu=timestamp,index,power.draw --format=csv -lms 50 -f power.csv`";

/// The accounts of all boards.
struct EnergyModel {
    energies: Vec<BoardEnergy>,
}

pub(crate) fn origin(trace: &Trace) -> TimeOrigin {
    TimeOrigin(trace.span().map_or(0, |span| span.0))
}

fn no_power(trace: &Trace) -> Error {
    trace.missing("usable power readings", HOW_TO_RECORD)
}

fn has_sensors(trace: &Trace) -> bool {
    trace.scan(schema::sensors::TABLE, &[]).window(Window::ALL).most_rows() > 0
}

fn require_power(trace: &Trace) -> Result<()> {
    if has_sensors(trace) { Ok(()) } else { Err(no_power(trace)) }
}

fn board_energies(trace: &Trace, ranks: Vec<i64>) -> Result<Vec<BoardEnergy>> {
    let origin = origin(trace);
    let further = [word::SM_CLOCK_MHZ, word::SM_UTILIZATION_PCT, word::PROCESS_COUNT];
    let group = BoardGroup::read(trace, ranks, origin, &further)?;
    // A bin must be long beside the time over which a sensor smears its edges.
    let meters = group.boards.iter().filter_map(|board| board.meter.as_ref());
    let memories = meters.map(|meter| Response::usual(meter.sensor).memory() + meter.interval);
    let bins = Bins::new(trace, &group.ranks, (8.0 * memories.fold(0.0, f64::max)).max(1.0));
    let mut usage = match &bins {
        Some(bins) => usage::tally(trace, &group, bins)?,
        None => vec![Vec::new(); group.boards.len() + 1],
    };
    let unmetered = BoardEnergy::unmetered(Vec::new(), &usage.pop().unwrap_or_default());
    let energy = |(index, classes): (usize, &Vec<_>)| {
        BoardAnalysis { trace, group: &group, index, origin, bins }.energy(classes)
    };
    usage.iter().enumerate().map(energy).chain([Ok(unmetered)]).collect()
}

impl EnergyModel {
    fn of(trace: &Trace) -> Result<Arc<EnergyModel>> {
        trace.memo("energy", || {
            let mut energies = Vec::new();
            // A few at a time: a waiting thread would start on more, and each holds its excerpts.
            for groups in boards::sharing(trace)?.chunks(rayon::current_num_threads()) {
                let found = groups.par_iter().map(|ranks| board_energies(trace, ranks.clone()));
                energies.extend(found.collect::<Result<Vec<_>>>()?.into_iter().flatten());
            }
            Ok(EnergyModel { energies })
        })
    }

    /// The energy of the chosen work in each account, or `None` if none of it was metered.
    fn estimate(&self, chosen: &BTreeMap<usize, Vec<(usize, f64)>>) -> Option<Estimate> {
        let estimates =
            chosen.iter().filter_map(|(&at, subset)| self.energies[at].estimate(subset));
        estimates.reduce(|mut sum, estimate| {
            sum += estimate;
            sum
        })
    }

    fn note_unmetered(&self, trace: &Trace) {
        let unmetered = self.energies.iter().filter(|energy| energy.totals.is_none());
        let places = unmetered.flat_map(|energy| &energy.entries).map(|entry| entry.class.place());
        let message =
            format!("it has no usable power readings, so its energy is unknown. {HOW_TO_RECORD}");
        for place in places.collect::<BTreeSet<_>>() {
            note(trace, word::WARNING, place, "sensor-absent", &message);
        }
    }
}

/// Notes on the trace whatever the energy analyses have to skip or assume.
pub(super) fn audit(trace: &Trace) -> Result<()> {
    if has_sensors(trace) {
        EnergyModel::of(trace)?.note_unmetered(trace);
    }
    Ok(())
}
