//! Where the memory went. `docs/reference/memory.md` defines every figure.
//!
//! Each analysis walks a rank's events in order, and holds only the live set. `layer` names the
//! layer to describe: by default each device's main pool, or else the driver.

mod enclosing_ranges;
mod floors;
pub(super) mod growth;
mod instant;
mod kinds;
mod live;
mod liveness;
mod open_ranges;
mod passes;
mod profile;
mod ranges;
mod replay;
mod restate;
pub(super) mod sites;
pub(super) mod state;
mod summary;
mod timeline;

use std::collections::BTreeSet;

use gpuscope_format::schema::memory_events::{TABLE, col};
use gpuscope_format::{Cell, StrId, word};

pub use self::growth::growth;
pub use self::instant::{address_map, by_call_site, by_stack, ledger};
pub use self::live::memory_at;
pub use self::liveness::liveness;
pub use self::ranges::{by_range, by_range_name, peaks_between};
pub use self::replay::{advise, explain_oom, replay};
pub use self::restate::events_before_window;
pub use self::sites::{call_sites, stack_phases};
pub use self::state::Levels;
pub(super) use self::summary::audit;
pub use self::summary::summary;
pub use self::timeline::{for_each_level, fragmentation, timeline};
use crate::{Error, Result, Trace};

const HOW_TO_RECORD: &str = "Record them with `gpuscope record`, \
    `torch.profiler.profile(profile_memory=True)` or `nsys profile --cuda-memory-usage=true`.";

/// Checks that there are memory events, and finds the layer that the user named.
pub(super) fn choose_layer(trace: &Trace, layer: Option<&str>) -> Result<Option<StrId>> {
    let scan = trace.scan(TABLE, &[col::layer]).window(trace.window().with_history());
    if scan.most_rows() == 0 {
        return Err(trace.missing("memory events", HOW_TO_RECORD));
    }
    let Some(layer) = layer else { return Ok(None) };
    let layers = trace.memo("memory layers", || {
        let add = |layers: &mut BTreeSet<_>, batch: &gpuscope_format::Batch| {
            let runs = batch.column(col::layer).chunk_by(PartialEq::eq);
            layers.extend(runs.map(|run| Option::from_cell(run[0]).unwrap_or(word::DRIVER)));
        };
        scan.fold(BTreeSet::new, add, |layers, more| layers.extend(more))
    })?;
    trace.strings().find(layer).filter(|id| layers.contains(id)).map(Some).ok_or_else(|| {
        let names: Vec<_> = layers.iter().map(|&id| trace.strings().get(id)).collect();
        let (label, names) = (trace.label(), names.join(", "));
        Error::Usage(format!("{label} has no memory layer named {layer:?}. It has: {names}."))
    })
}

/// Whether the selection ends before the trace does.
pub(super) fn ends_early(trace: &Trace) -> bool {
    trace.whole().span().is_some_and(|(_, last_ns)| trace.window().end_ns <= last_ns)
}

/// Whether the program had more to do when the recording of it ended.
pub(super) fn cut_short(trace: &Trace, rank: i64) -> Result<bool> {
    let value = |key| trace.fact(rank, key);
    let taken_mid_run = matches!(value("source")?, Some("pytorch_snapshot" | "kineto"));
    let partial = value("fatal_error")?.or(value("history")?).is_some();
    Ok(taken_mid_run || partial || !trace.damage().is_empty())
}

/// For the analyses that describe a device, when all the events are the host's.
fn no_device_events(trace: &Trace) -> Error {
    let advice = format!("{HOW_TO_RECORD} Host memory, if there is any, is the layer \"host\".");
    trace.missing("memory events of a GPU", &advice)
}

/// Which pool a row describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PoolKey {
    pub rank: i64,
    pub device: Option<i64>,
    pub layer: StrId,
}

impl PoolKey {
    pub fn of(rank: i64, pool: &state::PoolState) -> PoolKey {
        PoolKey { rank, device: pool.device, layer: pool.layer }
    }

    /// A value of `metadata` for this pool: the last of those that name it most closely.
    fn metadata<'a>(&self, trace: &'a Trace, key: &str) -> Result<Option<&'a str>> {
        let rows = trace.metadata(key)?.into_iter().filter(|(rank, row)| {
            *rank == self.rank
                && row.device.is_none_or(|device| Some(device) == self.device)
                && row.layer.is_none_or(|layer| layer == self.layer)
        });
        let best = rows.max_by_key(|(_, row)| (row.device.is_some(), row.layer.is_some()));
        Ok(best.and_then(|(_, row)| row.value).map(|value| trace.strings().get(value)))
    }

    /// Whether the first events only restate what the history found in place.
    pub fn starts_mid_run(&self, trace: &Trace) -> Result<bool> {
        Ok(self.metadata(trace, "history")? == Some("partial"))
    }
}

/// Ends a frame with the columns that say whose its rows are.
pub(super) fn with_pool_columns<R>(
    frame: crate::frame::Builder<R>,
    key: impl Fn(&R) -> PoolKey,
) -> crate::Frame {
    frame
        .cells("layer", |row| key(row).layer)
        .cells("device", |row| key(row).device)
        .cells("rank", |row| key(row).rank)
        .done()
}
