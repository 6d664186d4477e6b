//! Where the energy went. `docs/energy.md` describes the method.
//!
//! A board's sensors become a `meter`. One pass over its work gives the `usage` of each class of
//! kernel, and a few `excerpts` keep every run. The `fit` finds each class's power from those,
//! and the `account` divides the measured energy in the proportions of the fit.

mod account;
pub(crate) mod boards;
mod coverage;
mod estimate;
mod excerpts;
mod fit;
mod groups;
mod kernels;
mod measured;
pub(crate) mod meter;
mod ranges;
mod resting;
mod sensors;
pub(crate) mod series;
mod summary;
mod sweep;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpuscope_format::{schema, word};
use rayon::prelude::*;

use self::account::{Account, Books};
use self::boards::{Host, note};
use self::estimate::Estimate;
pub(crate) use self::fit::Response;
pub use self::kernels::kernel_energy;
pub use self::measured::{power_timeline, sensor_summary};
pub use self::ranges::range_energy;
use self::series::Origin;
pub use self::summary::energy_summary;
use self::usage::Bins;
use crate::{Error, Result, Trace, Window};

const HOW_TO_RECORD: &str = "Record with `gpuscope record`, or load a power log with the trace: \
    `nvidia-smi --query-gpu=timestamp,index,power.draw --format=csv -lms 50 -f power.csv`";

/// The accounts of all boards.
struct Model {
    accounts: Vec<Account>,
}

pub(crate) fn origin(trace: &Trace) -> Origin {
    Origin(trace.span().map_or(0, |span| span.0))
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

fn accounts_of(trace: &Trace, ranks: Vec<i64>) -> Result<Vec<Account>> {
    let origin = origin(trace);
    let further = [word::SM_CLOCK_MHZ, word::SM_UTILIZATION_PCT, word::PROCESS_COUNT];
    let host = Host::read(trace, ranks, origin, &further)?;
    // A bin must be long beside the time over which a sensor smears its edges.
    let meters = host.boards.iter().filter_map(|board| board.meter.as_ref());
    let smears = meters.map(|meter| Response::usual(meter.sensor).memory() + meter.interval);
    let bins = Bins::new(trace, &host.ranks, (8.0 * smears.fold(0.0, f64::max)).max(1.0));
    let mut usage = match &bins {
        Some(bins) => usage::tally(trace, &host, bins)?,
        None => vec![Vec::new(); host.boards.len() + 1],
    };
    let unmetered = Account::unmetered(Vec::new(), &usage.pop().unwrap_or_default());
    let account = |(index, classes): (usize, &Vec<_>)| {
        Books { trace, host: &host, index, origin, bins }.account(classes)
    };
    usage.iter().enumerate().map(account).chain([Ok(unmetered)]).collect()
}

impl Model {
    fn of(trace: &Trace) -> Result<Arc<Model>> {
        trace.memo("energy", || {
            let mut accounts = Vec::new();
            // A few at a time: a waiting thread would start on more, and each holds its excerpts.
            for hosts in boards::sharing(trace)?.chunks(rayon::current_num_threads()) {
                let found = hosts.par_iter().map(|ranks| accounts_of(trace, ranks.clone()));
                accounts.extend(found.collect::<Result<Vec<_>>>()?.into_iter().flatten());
            }
            Ok(Model { accounts })
        })
    }

    /// The energy of the chosen work in each account, or `None` if none of it was metered.
    fn estimate(&self, chosen: &BTreeMap<usize, Vec<(usize, f64)>>) -> Option<Estimate> {
        let estimates =
            chosen.iter().filter_map(|(&at, choice)| self.accounts[at].estimate(choice));
        estimates.reduce(|mut sum, estimate| {
            sum += estimate;
            sum
        })
    }

    fn note_unmetered(&self, trace: &Trace) {
        let unmetered = self.accounts.iter().filter(|account| account.totals.is_none());
        let places =
            unmetered.flat_map(|account| &account.entries).map(|entry| entry.class.place());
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
        Model::of(trace)?.note_unmetered(trace);
    }
    Ok(())
}
