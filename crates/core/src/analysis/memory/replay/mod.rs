//! Replays the recorded requests under other allocator settings, and explains failures by it.

mod explain;
mod failure;
mod pass;
mod player;
mod recorded;
mod script;
mod trials;

use gpuscope_allocator::{Config, MIB, Settings};

pub use self::explain::explain_oom;
use self::recorded::Recorded;
use self::trials::{PoolTrials, ReplayQuery, Trial};
use super::with_pool_columns;
use crate::{Error, Frame, Result, Trace};

/// A row for each rank and device. With no settings, it replays the recorded ones.
pub fn replay(
    trace: &Trace,
    settings: Option<&str>,
    capacity_bytes: Option<i64>,
    layer: Option<&str>,
) -> Result<Frame> {
    let config = settings.map(Config::parse).transpose();
    let config = config.map_err(|error| Error::Usage(error.to_string()))?;
    let configs = &|recorded: &Recorded| {
        let config = config.as_ref().or(recorded.config.as_ref()).cloned();
        vec![config.unwrap_or(Config::PyTorch(Settings::default()))]
    };
    let replays = ReplayQuery { layer, capacity_bytes, of_failures: false, configs }.run(trace)?;
    Ok(frame(&replays))
}

/// A row for each rank, device and candidate setting, the best of a device first.
pub fn advise(trace: &Trace, capacity_bytes: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let query = ReplayQuery { layer, capacity_bytes, of_failures: false, configs: &candidates };
    let mut replays = query.run(trace)?;
    for replayed in &mut replays {
        let mut trials = std::mem::take(&mut replayed.trials);
        trials.sort_by_key(|trial| {
            let outcome = &trial.outcome;
            let reached = std::cmp::Reverse(failed_ns(replayed, trial).unwrap_or(i64::MAX));
            // The upper bound allows for a replay that packs old blocks more tightly than they were.
            (reached, trial.bounds.1, outcome.retries)
        });
        replayed.trials = trials;
    }
    Ok(frame(&replays))
}

/// The recorded configuration, and then those worth trying in its place, the safest first.
fn candidates(recorded: &Recorded) -> Vec<Config> {
    let mut all: Vec<_> = recorded.config.iter().cloned().collect();
    let others: Vec<_> = match recorded.settings() {
        Some(settings) => pytorch_candidates(settings, recorded).map(Config::PyTorch).collect(),
        None => {
            let texts = ["expandable_segments:True", "", "backend:cub", "backend:cmssw"];
            texts.into_iter().flat_map(Config::parse).collect()
        }
    };
    all.extend(others.into_iter().filter(|config| recorded.config.as_ref() != Some(config)));
    all
}

fn pytorch_candidates(own: &Settings, recorded: &Recorded) -> impl Iterator<Item = Settings> {
    let plain = Settings { memory_fraction: own.memory_fraction, ..Settings::default() };
    let splits = [32, 64, 128, 256, 512, 1024]
        .map(|size| Settings { max_split_size: size * MIB, ..plain.clone() });
    let roundups =
        [2, 4, 8, 16].map(|count| Settings { roundup_divisions: [count; _], ..plain.clone() });
    let collections = [0.6, 0.8]
        .map(|share| Settings { garbage_collection_threshold: Some(share), ..plain.clone() });
    // PyTorch collects garbage only under a cap.
    let collections = collections.into_iter().filter(|_| recorded.cap.is_some());
    let expandable = Settings { expandable_segments: true, ..plain.clone() };
    [expandable, plain].into_iter().chain(splits).chain(roundups).chain(collections)
}

/// When the job would have died under a trial, if it would have.
fn failed_ns(replayed: &PoolTrials, trial: &Trial) -> Option<i64> {
    let fatal = replayed.pass.fatal().filter(|&at| !trial.serves(at));
    trial.outcome.stopped_ns.or(fatal.map(|at| replayed.pass.observed.failures[at].time_ns))
}

/// No allocator can reserve less than the requests that are live together.
fn lower_bound(replayed: &PoolTrials) -> i64 {
    let pass = &replayed.pass;
    let fatal = pass.fatal().map(|at| &pass.observed.failures[at]);
    let live =
        |levels: super::Levels| if pass.has_totals { levels.allocated } else { levels.requested };
    live(pass.peak).max(fatal.map_or(0, |fatal| fatal.request.saturating_add(live(fatal.levels))))
}

/// How to go from the recorded settings of PyTorch to those of a trial, if they differ.
///
/// PyTorch reads only the first of its variables that is set, and a trace tells neither which
/// that was, nor its options that no replay needs. So this names the changes, and not a new value.
fn how_to_apply(replayed: &PoolTrials, trial: &Trial) -> Option<String> {
    let Config::PyTorch(new) = &trial.config else { return None };
    let (old, new) = (replayed.pass.recorded.settings()?.options(), new.options());
    let [added, removed] = [(&new, &old), (&old, &new)].map(|(these, those)| {
        these.iter().filter(|it| !those.contains(it)).cloned().collect::<Vec<_>>().join(",")
    });
    let [first, .., last] = Settings::VARIABLES;
    let variable = format!("{first}, or in {last} if only that is set");
    Some(match (added.is_empty(), removed.is_empty()) {
        (true, true) => return None,
        (false, true) if old.is_empty() => format!(
            "Set {first}={added}. If the job already sets that variable or {last}, \
             add this to its options instead."
        ),
        (false, true) => format!("Add {added} to the options in {variable}."),
        (true, false) => format!("Remove {removed} from the options in {variable}."),
        (false, false) => format!("Replace {removed} with {added} in {variable}."),
    })
}

fn note(trial: &Trial) -> Option<String> {
    let assumed = "the cap is assumed to be the most that the job was seen to get";
    let all: Vec<_> =
        trial.caveats.iter().copied().chain(trial.capacity.assumed.then_some(assumed)).collect();
    (!all.is_empty()).then(|| all.join("; "))
}

fn frame(replays: &[PoolTrials]) -> Frame {
    let rows = replays
        .iter()
        .flat_map(|replayed| replayed.trials.iter().map(move |trial| (replayed, trial)));
    let rows: Vec<_> = rows.collect();
    let frame = Frame::of(&rows)
        .text("settings", |(_, trial)| trial.config.to_string())
        .cells("peak_reserved_bytes", |(_, trial)| trial.outcome.peak_reserved as i64)
        .cells("peak_allocated_bytes", |(_, trial)| trial.outcome.peak_allocated as i64)
        .cells("fits", |(replayed, trial)| failed_ns(replayed, trial).is_none())
        .cells("failure_time_ns", |(replayed, trial)| failed_ns(replayed, trial))
        .cells("retries", |(_, trial)| trial.outcome.retries as i64)
        .cells("capacity_bytes", |(_, trial)| trial.capacity.bytes().map(|bytes| bytes as i64))
        .cells("lower_bound_bytes", |(replayed, _)| lower_bound(replayed))
        .cells("estimate", |(_, trial)| !trial.caveats.is_empty())
        .cells("peak_reserved_low_bytes", |(_, trial)| trial.bounds.0 as i64)
        .cells("peak_reserved_high_bytes", |(_, trial)| trial.bounds.1 as i64)
        .text("note", |(_, trial)| note(trial))
        .text("advice", |(replayed, trial)| how_to_apply(replayed, trial))
        .text("recorded_settings", |(replayed, _)| {
            replayed.pass.recorded.config.as_ref().map(Config::to_string)
        })
        .cells("recorded_reserved_bytes", |(replayed, _)| replayed.pass.peak.reserved)
        .cells("match_share", |(replayed, _)| replayed.match_share);
    with_pool_columns(frame, |(replayed, _)| replayed.pass.recorded.key)
}
