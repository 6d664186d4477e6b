//! Memory that was held but not needed. `docs/reference/waste.md` defines the ten rules.
//!
//! An [`AccessScan`](access_scan::AccessScan) reads a rank once, and keeps its recent operations
//! and each object's uses. [`findings`](mod@findings) applies the rules to them, and computes what
//! each fix would take off the peak.

mod access_scan;
mod byte_usage;
mod findings;
mod gaps;
mod growth_savings;
mod heatmap;
mod leaks;
mod objects;
mod operations;
mod order;
mod peak;
mod reuse;
mod rows;
mod rules;
mod tracks;

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use gpuscope_format::{StrId, word};

pub use self::heatmap::heatmap;
use self::operations::Operations;
use self::rows::{PeakNeeded, Row};
pub use self::tracks::{Track, for_each_track};
use super::memory::sites::Sites;
use super::memory::{PoolKey, choose_layer, with_pool_columns};
use crate::threads::par_concat;
use crate::{Error, Frame, Result, Trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rule {
    Leak,
    Early,
    Late,
    Unused,
    Redundant,
    Idle,
    DeadWrite,
    Overallocation,
    Uneven,
    Sliced,
}

/// A threshold's default, and the least and the most that it may be.
type Threshold = (f64, f64, f64);

/// In the order of [`Rule`].
const RULES: [(&str, Option<Threshold>); 10] = [
    ("memory-leak", None),
    ("early-allocation", Some((1.0, 1.0, f64::INFINITY))),
    ("late-free", Some((1.0, 1.0, f64::INFINITY))),
    ("unused-allocation", None),
    ("redundant-allocation", Some((0.1, 0.0, f64::INFINITY))),
    ("temporary-idleness", Some((2.0, 1.0, f64::INFINITY))),
    ("dead-write", None),
    ("overallocation", Some((0.8, 0.0, 1.0))),
    ("uneven-access", Some((0.2, 0.0, f64::INFINITY))),
    ("sliced-access", Some((2.0, 2.0, f64::INFINITY))),
];

impl Rule {
    fn name(self) -> &'static str {
        RULES[self as usize].0
    }
}

#[derive(Clone, Debug)]
struct Thresholds([f64; RULES.len()]);

impl Default for Thresholds {
    fn default() -> Self {
        Thresholds(RULES.map(|(_, threshold)| threshold.map_or(0.0, |(default, ..)| default)))
    }
}

impl Thresholds {
    /// The defaults, but for the rules that are named.
    fn new(changes: &[(String, f64)]) -> Result<Thresholds> {
        let adjustable = || (0..).zip(RULES).filter_map(|(at, (name, t))| Some((at, name, t?)));
        let mut thresholds = Thresholds::default();
        for (rule, value) in changes {
            let Some((at, _, (_, least, most))) = adjustable().find(|found| found.1 == rule) else {
                let names = adjustable().map(|(_, name, _)| name).collect::<Vec<_>>().join(", ");
                let message = format!("{rule:?} has no threshold: choose from {names}");
                return Err(Error::Usage(message));
            };
            if !(least..=most).contains(value) {
                let top = if most.is_finite() { format!("to {most}") } else { "up".into() };
                let message = format!(
                    "the threshold of {rule} runs from {least} {top}, so it cannot be {value}"
                );
                return Err(Error::Usage(message));
            }
            thresholds.0[at] = *value;
        }
        Ok(thresholds)
    }

    fn of(&self, rule: Rule) -> f64 {
        self.0[rule as usize]
    }
}

#[derive(Debug)]
struct Query {
    thresholds: Thresholds,
    by_object: bool,
    layer: Option<StrId>,
    window_bytes: usize,
}

/// What to search for.
pub struct Search<'a> {
    pub thresholds: &'a [(String, f64)],
    pub layer: Option<&'a str>,
    /// The records of this much of the run are compacted at a time, and twice as much is held.
    pub window_bytes: usize,
}

impl Query {
    fn new(trace: &Trace, search: &Search, by_object: bool) -> Result<Query> {
        let thresholds = Thresholds::new(search.thresholds)?;
        let (layer, window_bytes) = (choose_layer(trace, search.layer)?, search.window_bytes);
        Ok(Query { thresholds, by_object, layer, window_bytes })
    }
}

/// Whether a pool is selected and of the layer. With no layer, any but the host's is.
fn covers(trace: &Trace, layer: Option<StrId>, key: PoolKey) -> bool {
    let chosen = layer.map_or(key.layer != word::HOST, |layer| layer == key.layer);
    chosen && trace.selection().has_device(key.device)
}

fn span(address: i64, size: i64) -> Range<i64> {
    address..address.saturating_add(size)
}

/// The ranks whose accesses were recorded. There is at least one.
fn recorded_ranks(trace: &Trace) -> Result<Vec<i64>> {
    let mut ranks = trace.ranks();
    ranks.retain(|&rank| Operations::is_recorded(trace, rank));
    let advice = "Record them with `gpuscope record --accesses objects`.";
    if ranks.is_empty() { Err(trace.missing("memory accesses", advice)) } else { Ok(ranks) }
}

/// What the accesses of all ranks show. They are scanned in turn, to bound the memory.
fn examine(trace: &Trace, query: &Query) -> Result<Arc<(Vec<Row>, Vec<PeakNeeded>)>> {
    let compute = || {
        let (mut rows, mut needs) = (Vec::new(), Vec::new());
        for rank in trace.ranks().into_iter().filter(|&rank| Operations::is_recorded(trace, rank)) {
            let (found, needed) = findings::examine(trace, rank, query)?;
            rows.extend(found);
            needs.extend(needed);
        }
        Ok((rows, needs))
    };
    // A row for each object is too much to keep.
    if query.by_object {
        compute().map(Arc::new)
    } else {
        trace.memo(&format!("{query:?}"), compute)
    }
}

/// A row for each rule and call site, or for each rule and object. The largest saving is first.
pub fn findings(trace: &Trace, search: &Search, by_object: bool) -> Result<Frame> {
    let query = Query::new(trace, search, by_object)?;
    let (leaked, mut rows): (Vec<_>, Vec<_>) =
        examine(trace, &query)?.0.iter().cloned().partition(|row| row.rule == Rule::Leak);
    rows.extend(par_concat(trace.ranks(), |rank| leaks::leaks(trace, rank, &query, &leaked))?);
    rows.sort_by_key(|row| {
        let saving = row.saving_bytes.unwrap_or(0);
        Reverse((saving, row.weight().0, row.total_bytes, row.evidence.distance))
    });
    let sites = Sites::of(trace)?;
    let frame = Frame::of(&rows)
        .text("rule", |row| row.rule.name().to_owned())
        .text("call_site", |row| sites.call_site(row.key.rank, row.stack))
        .cells("saving_bytes", |row| row.saving_bytes)
        .cells("peak_bytes", |row| row.peak_bytes)
        .cells("count", |row| row.count)
        .cells("total_bytes", |row| row.total_bytes)
        .cells("growth_bytes", |row| row.growth_bytes)
        .cells("likely", |row| row.likely)
        .cells("sampled_share", |row| row.evidence.sampled_share)
        .cells("address", |row| row.address)
        .cells("start_ns", |row| row.start_ns)
        .cells("size_bytes", |row| row.size_bytes)
        .cells("affected_bytes", |row| row.evidence.affected_bytes)
        .cells("distance", |row| row.evidence.distance)
        .cells("fragmentation", |row| row.evidence.fragmentation)
        .cells("variation", |row| row.evidence.variation)
        .cells("slices", |row| row.evidence.slices.map(|(count, _)| count))
        .cells("slice_bytes", |row| row.evidence.slices.map(|(_, bytes)| bytes))
        .cells("operation", |row| row.operation)
        .text("other_site", |row| sites.call_site(row.key.rank, row.other_stack))
        .text("origin", |row| sites.origin(row.key.rank, row.stack));
    Ok(with_pool_columns(frame, |row| row.key))
}

/// A row for each pool that has objects: its peak, and what that could have been.
pub fn needed(trace: &Trace, search: &Search) -> Result<Frame> {
    let query = Query::new(trace, search, false)?;
    recorded_ranks(trace)?;
    let mut needs = examine(trace, &query)?.1.clone();
    needs.retain(|need| need.objects > 0);
    needs.sort_by_key(|need| (need.key.rank, need.key.device, need.key.layer == word::DRIVER));
    let frame = Frame::of(&needs)
        .cells("peak_bytes", |need| need.peak_bytes)
        .cells("trimmed_peak_bytes", |need| need.trimmed_bytes)
        .cells("mended_peak_bytes", |need| need.fixed_bytes)
        .cells("kernel_bytes", |need| need.largest_working_set.map(|(bytes, _)| bytes))
        .cells("name", |need| need.largest_working_set.map(|(_, name)| name))
        .cells("objects", |need| need.objects)
        .cells("unknown_objects", |need| need.unknown_objects)
        .cells("likely", |need| need.likely)
        .cells("sampled", |need| need.sampled)
        .cells("stopped_time_ns", |need| need.stopped_ns);
    Ok(with_pool_columns(frame, |need| need.key))
}
