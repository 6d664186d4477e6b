//! Replays a pool under its recorded settings, and then under each of some others.

use gpuscope_allocator::{Config, Limits, Ties};
use gpuscope_format::word;

use super::super::sites::Sites;
use super::super::summary::pool_summaries;
use super::super::{choose_layer, no_device_events};
use super::pass::{PassResult, pass};
use super::player::{Outcome, Plan, Role};
use super::recorded::{Capacity, Recorded, fraction_cap};
use super::script::ObservedLimits;
use crate::threads::par_concat;
use crate::{Error, Result, Trace};

const BOTH_TIES: [Ties; 2] = [Ties::LowestAddress, Ties::OldestSegment];

pub(super) struct ReplayQuery<'a> {
    pub layer: Option<&'a str>,
    pub capacity_bytes: Option<i64>,
    /// Whether it is about the failures. Then there are no trials unless there are failures,
    /// and a full device stays full whatever the capacity.
    pub of_failures: bool,
    pub configs: &'a (dyn Fn(&Recorded) -> Vec<Config> + Sync),
}

/// How a pool fared under one configuration.
pub(super) struct Trial {
    pub config: Config,
    pub capacity: Capacity,
    pub outcome: Outcome,
    /// Why it is only an estimate, if it is.
    pub caveats: Vec<&'static str>,
    /// The least and the most peak reserved bytes, over the assumptions that the caveats leave open.
    pub bounds: (u64, u64),
}

impl Trial {
    /// Whether it served the recorded failure with this number, and all requests before it.
    pub fn serves(&self, failure: usize) -> bool {
        self.outcome.served.get(failure) == Some(&true)
    }
}

pub(super) struct PoolTrials {
    pub pass: PassResult,
    /// The share of the recorded addresses, failures and segment events that a replay repeats.
    pub match_share: Option<f64>,
    pub trials: Vec<Trial>,
}

impl PassResult {
    fn outcome(&self, plan: &Plan) -> Option<&Outcome> {
        self.outcomes.iter().find(|(own, _)| own == plan).map(|(_, outcome)| outcome)
    }

    /// The better of the checks, if the trace has enough to check against.
    fn check(&self) -> Option<&(Plan, Outcome)> {
        let checks = self.outcomes.iter().filter(|(plan, _)| plan.role == Role::Check);
        let checkable = self.has_segments || self.recorded.settings().is_none();
        checks.filter(|_| checkable).min_by_key(|(_, outcome)| outcome.missed)
    }

    fn caveats(&self, config: &Config, capacity_bytes: Option<i64>) -> Vec<&'static str> {
        let own = self.recorded.config.as_ref() == Some(config) && capacity_bytes.is_none();
        let caveats = [
            (self.recorded.starts_mid_run || self.has_totals, "the history starts mid-run"),
            (
                self.observed.deferred_frees && !own,
                "frees that waited for another stream may pass more or less time",
            ),
            (
                self.check().is_some_and(|(_, check)| check.missed > 0),
                "the recorded run does not replay exactly",
            ),
        ];
        caveats.into_iter().filter(|doubt| doubt.0).map(|doubt| doubt.1).collect()
    }

    /// The failure that ended the job, if one did. A job that goes on allocating survived.
    pub fn fatal(&self) -> Option<usize> {
        let last = self.observed.failures.len().checked_sub(1)?;
        let stopped = self.observed.failures[last].allocations == self.allocations;
        self.recorded.died.unwrap_or(stopped).then_some(last)
    }
}

impl ReplayQuery<'_> {
    fn capacity(
        &self,
        recorded: &Recorded,
        observed: &ObservedLimits,
        config: &Config,
    ) -> Capacity {
        let shown = recorded.capacity(observed);
        let given = self.capacity_bytes.map(|bytes| bytes as u64);
        let other = recorded.config.as_ref() != Some(config);
        let cap = given.or(fraction_cap(config, recorded.device_bytes).filter(|_| other));
        let full = self.of_failures && observed.failures.iter().any(|failure| !failure.capped);
        let keeps_device = full || given.is_none();
        let limits = Limits { cap, device: shown.limits.device.filter(|_| keeps_device) };
        cap.map_or(shown, |_| Capacity { limits, yields: full, assumed: false })
    }

    fn plan(
        &self,
        recorded: &Recorded,
        observed: &ObservedLimits,
        config: &Config,
        ties: Ties,
    ) -> Plan {
        Plan {
            role: Role::Trial(self.capacity(recorded, observed, config)),
            follows: recorded.config.as_ref() == Some(config),
            config: config.clone(),
            ties,
            prompt_frees: false,
        }
    }

    /// Enough for a whole history that replays exactly and never ran short.
    fn first_plans(&self, recorded: &Recorded) -> Vec<Plan> {
        let configs = if self.of_failures { Vec::new() } else { (self.configs)(recorded) };
        let plan =
            |config| self.plan(recorded, &ObservedLimits::default(), config, Ties::default());
        check(recorded, Ties::default()).into_iter().chain(configs.iter().map(plan)).collect()
    }

    /// Empty if the first pass was enough.
    fn second_plans(&self, first: &PassResult) -> Vec<Plan> {
        let PassResult { recorded, observed, .. } = first;
        let configs = (self.configs)(recorded);
        let inexact =
            configs.iter().any(|config| !first.caveats(config, self.capacity_bytes).is_empty());
        let ran_short = !observed.failures.is_empty() || observed.refused.is_some();
        if !(inexact || ran_short) || self.of_failures && observed.failures.is_empty() {
            return Vec::new();
        }
        let mut plans = Vec::new();
        for &ties in &BOTH_TIES[..1 + usize::from(inexact)] {
            plans.extend(check(recorded, ties));
            plans.extend(configs.iter().map(|config| self.plan(recorded, observed, config, ties)));
        }
        if observed.deferred_frees && !self.of_failures {
            let plan = |config| self.plan(recorded, observed, config, Ties::default());
            plans.extend(configs.iter().map(|config| Plan { prompt_frees: true, ..plan(config) }));
        }
        plans.extend(self.control(first).filter(|_| inexact));
        plans
    }

    /// The recorded settings, replayed without their addresses. It shows how far off a trial can be.
    fn control(&self, PassResult { recorded, .. }: &PassResult) -> Option<Plan> {
        let blind = Plan { follows: false, ..check(recorded, Ties::default())? };
        Some(Plan { role: Role::Trial(Capacity::default()), ..blind })
    }

    fn conclude(&self, first: &PassResult, pass: PassResult) -> PoolTrials {
        let check = pass.check();
        let ties = check.map_or(Ties::default(), |(plan, _)| plan.ties);
        let control = self.control(&pass).and_then(|plan| pass.outcome(&plan));
        let error = control.map_or(0, |control| pass.peak.reserved - control.peak_reserved as i64);
        let trial = |config: Config| {
            let plan = self.plan(&pass.recorded, &first.observed, &config, ties);
            let outcome = pass.outcome(&plan)?.clone();
            let caveats = pass.caveats(&config, self.capacity_bytes);
            let alike = pass.outcomes.iter().filter(|(other, _)| {
                !caveats.is_empty() && (&other.config, other.role) == (&config, plan.role)
            });
            let corrected = match plan.follows && pass.has_segments {
                _ if caveats.is_empty() || outcome.stopped_ns.is_some() => outcome.peak_reserved,
                true if self.capacity_bytes.is_some() => outcome.peak_reserved,
                true => pass.peak.reserved as u64,
                false => outcome.peak_reserved.saturating_add_signed(error),
            };
            let capacity = self.capacity(&pass.recorded, &first.observed, &config);
            let corrected = corrected.max(outcome.peak_allocated);
            let corrected = corrected.min(capacity.bytes().unwrap_or(u64::MAX));
            let peaks = alike.map(|(_, other)| other.peak_reserved).chain([corrected]);
            let own = (outcome.peak_reserved, outcome.peak_reserved);
            let bounds = peaks.fold(own, |(low, high), peak| (low.min(peak), high.max(peak)));
            Some(Trial { config, capacity, outcome, caveats, bounds })
        };
        let trials = (self.configs)(&pass.recorded).into_iter().filter_map(trial).collect();
        let share =
            |(_, check): &(Plan, Outcome)| 1.0 - check.missed as f64 / check.compared.max(1) as f64;
        PoolTrials { match_share: check.map(share), trials, pass }
    }

    /// The trials of each rank and device.
    pub fn run(&self, trace: &Trace) -> Result<Vec<PoolTrials>> {
        if let Some(bytes @ ..=0) = self.capacity_bytes {
            return Err(Error::Usage(format!("the capacity must be positive, not {bytes} bytes")));
        }
        if self.of_failures
            && pool_summaries(trace, self.layer)?.iter().all(|found| found.failures == 0)
        {
            return Ok(Vec::new());
        }
        let layer = choose_layer(trace, self.layer)?;
        let sites = self.of_failures.then(|| Sites::of(trace)).transpose()?;
        let replays = par_concat(trace.ranks(), |rank| {
            let first_plans =
                |recorded: &Recorded| Some((self.first_plans(recorded), ObservedLimits::default()));
            let firsts = pass(trace, rank, layer, None, &first_plans)?;
            let second_plans = |recorded: &Recorded| {
                let first = firsts.get(&recorded.key.device)?;
                let plans = self.second_plans(first);
                let wanted = !plans.is_empty() || !first.observed.failures.is_empty();
                (wanted && first.recorded.key == recorded.key)
                    .then_some((plans, first.observed.clone()))
            };
            let mut seconds =
                match firsts.values().any(|pass| second_plans(&pass.recorded).is_some()) {
                    true => pass(trace, rank, layer, sites.as_deref(), &second_plans)?,
                    false => Default::default(),
                };
            let replayed = |(device, first): (_, &PassResult)| {
                self.conclude(first, seconds.remove(device).unwrap_or_else(|| first.clone()))
            };
            Ok(firsts.iter().map(replayed).collect())
        })?;
        for PoolTrials { pass, trials, .. } in &replays {
            let message = "the job ran under a memory cap that the trace does not hold; replays \
                           assume that it was the most that the job was seen to get";
            let assumed = trials.iter().any(|trial| trial.capacity.assumed).into();
            trace.note(word::INFO, pass.recorded.key.rank, "replay-assumed-cap", assumed, message);
        }
        if replays.is_empty() { Err(no_device_events(trace)) } else { Ok(replays) }
    }
}

fn check(recorded: &Recorded, ties: Ties) -> Option<Plan> {
    let config = recorded.config.clone()?;
    Some(Plan { config, ties, role: Role::Check, follows: true, prompt_frees: false })
}
