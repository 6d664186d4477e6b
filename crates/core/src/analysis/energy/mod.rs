//! Where the energy went. `docs/reference/energy.md` describes the method.
//!
//! `meter` turns a board's sensors into joules. `usage` totals the time of each class of work, and
//! `fit_windows` reads a few windows of it run by run. `fit` regresses each class's power from
//! those, starting from what its work makes `expected`, and `attribution` divides the measured
//! energy in the proportions of the fit.

mod attribution;
mod boards;
mod estimate;
mod expected;
mod fit;
mod fit_windows;
mod groups;
mod idle_power;
mod kernels;
mod measured;
mod meter;
mod metered_bins;
mod overlap;
mod power_period;
mod ranges;
mod sensors;
mod series;
mod steps;
mod summary;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpuscope_format::{schema, word};

use self::attribution::{BoardAnalysis, BoardEnergy};
pub(crate) use self::boards::sharing;
use self::boards::{BoardGroup, note};
use self::estimate::Estimate;
pub use self::expected::{PeakShares, WorkRates};
pub(crate) use self::fit::Response;
pub use self::kernels::kernel_energy;
pub use self::measured::{power_timeline, sensor_summary};
pub(crate) use self::overlap::WorkClass;
pub use self::power_period::power_period;
pub use self::ranges::{ClassTimes, group_energy, range_energy};
use self::series::TimeOrigin;
pub(crate) use self::steps::StepMeter;
pub use self::summary::energy_summary;
pub use self::usage::{BoardUsage, UsageScan};
use super::pass;
use crate::cache::Key;
use crate::threads::par_concat;
use crate::{Error, Result, Trace, Window};

const HOW_TO_RECORD: &str = "Record with `gpuscope record`, or load a power log with the trace: \
    `nvidia-smi --query-gpu=timestamp,index,power.draw --format=csv -lms 50 -f power.csv`";

/// The key of a memo which says that some fit has left its notes on the trace.
const NOTED: &str = "energy noted";

/// The energy of every board, by class of work.
struct EnergyModel {
    energies: Vec<BoardEnergy>,
}

pub(crate) fn origin(trace: &Trace) -> TimeOrigin {
    let first_ns = trace.memo("first time", || Ok(trace.span().map_or(0, |span| span.0)));
    TimeOrigin(first_ns.map_or(0, |ns| *ns))
}

fn no_power(trace: &Trace) -> Error {
    trace.missing("usable power readings", HOW_TO_RECORD)
}

pub(crate) fn has_sensors(trace: &Trace) -> bool {
    let rows = || Ok(trace.scan(schema::sensors::TABLE, &[]).window(Window::ALL).most_rows());
    trace.memo("sensor rows", rows).is_ok_and(|rows| *rows > 0)
}

fn require_power(trace: &Trace) -> Result<()> {
    if has_sensors(trace) { Ok(()) } else { Err(no_power(trace)) }
}

fn board_energies(trace: &Trace, ranks: &[i64], rates: &WorkRates) -> Result<Vec<BoardEnergy>> {
    let origin = origin(trace);
    let further = [word::SM_CLOCK_MHZ, word::SM_UTILIZATION_PCT, word::PROCESS_COUNT];
    let group = BoardGroup::read(trace, ranks, origin, &further)?;
    let mut energies = Vec::new();
    let mut by_board = vec![Vec::new(); group.boards.len()];
    for &rank in ranks {
        for usage in &pass::of_rank(trace, rank)?.usage {
            match group.board_of(usage.users[0]) {
                Some(board) => by_board[board].push(usage.clone()),
                None => energies.push(BoardEnergy::unmetered(Vec::new(), &usage.classes)),
            }
        }
    }
    for (board, parts) in group.boards.iter().zip(by_board) {
        let analysis = BoardAnalysis { trace, board, origin, rates };
        energies.push(analysis.run(BoardUsage::merged(trace, parts)?)?);
    }
    Ok(energies)
}

impl EnergyModel {
    fn of(trace: &Trace, rates: &WorkRates) -> Result<Arc<EnergyModel>> {
        let bits = rates.iter().map(|(name, size, shares)| (name, size, shares.map(f64::to_bits)));
        trace.memo(&format!("energy {:?}", Key::of(bits.collect::<Vec<_>>())), || {
            let mut energies = Vec::new();
            // A few at a time: a waiting thread would start on more, and each holds its fit windows.
            for groups in boards::sharing(trace)?.chunks(rayon::current_num_threads()) {
                energies.extend(par_concat(groups, |ranks| board_energies(trace, ranks, rates))?);
            }
            let model = EnergyModel { energies };
            model.note_unmetered(trace);
            trace.memo(NOTED, || Ok(()))?;
            Ok(model)
        })
    }

    /// The energy of the chosen work on each board, or `None` if none of it was metered.
    fn estimate(&self, chosen: &BTreeMap<usize, Vec<(usize, f64)>>) -> Option<Estimate> {
        let estimates =
            chosen.iter().filter_map(|(&at, subset)| self.energies[at].estimate(subset));
        estimates.reduce(Estimate::plus)
    }

    fn note_unmetered(&self, trace: &Trace) {
        let unmetered = self.energies.iter().filter(|energy| energy.totals.is_none());
        let places = unmetered.flat_map(|energy| &energy.entries).map(|entry| entry.class.device());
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
        trace.memo(NOTED, || EnergyModel::of(trace, &[]).map(drop))?;
    }
    Ok(())
}
