//! One pass over a rank's events, which plays each pool's script on any number of allocators.

use std::collections::BTreeMap;

use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{StrId, word};
use rayon::prelude::*;

use super::super::PoolKey;
use super::super::sites::Sites;
use super::super::state::{Block, Event, Levels, Moment, Observer, PoolState, Walk};
use super::player::{Outcome, Plan, Play};
use super::recorded::Recorded;
use super::script::{ObservedLimits, Script};
use crate::{Result, Trace};

/// What a pass found for one pool.
#[derive(Clone, Debug)]
pub(super) struct PassResult {
    pub recorded: Recorded,
    pub observed: ObservedLimits,
    pub outcomes: Vec<(Plan, Outcome)>,
    pub peak: Levels,
    pub allocations: i64,
    pub has_segments: bool,
    pub has_totals: bool,
}

struct PoolReplay<'a> {
    script: Script<'a>,
    plans: Vec<Plan>,
    players: Vec<Box<dyn Play>>,
}

/// Gives the plans for a pool, and what an earlier pass found. `None` skips it.
type PlanSelector<'a> = dyn Fn(&Recorded) -> Option<(Vec<Plan>, ObservedLimits)> + 'a;

struct ReplayPass<'a> {
    trace: &'a Trace,
    rank: i64,
    layer: Option<StrId>,
    sites: Option<&'a Sites>,
    select_plans: &'a PlanSelector<'a>,
    /// By the index of the pool.
    replays: Vec<Option<PoolReplay<'a>>>,
    error: Option<crate::Error>,
}

impl<'a> ReplayPass<'a> {
    #[cold]
    fn open(&mut self, pool: &PoolState) {
        let wanted = self.layer.map_or(pool.layer != word::HOST, |layer| layer == pool.layer);
        let wanted = wanted && self.trace.selection().has_device(pool.device);
        let recorded = wanted.then(|| Recorded::of(self.trace, PoolKey::of(self.rank, pool)));
        let recorded = recorded.and_then(|found| found.map_err(|e| self.error = Some(e)).ok());
        self.replays.push(recorded.and_then(|recorded| {
            let (plans, earlier) = (self.select_plans)(&recorded)?;
            let players = plans.iter().map(Plan::player).collect();
            Some(PoolReplay { script: Script::new(recorded, self.sites, &earlier), plans, players })
        }));
    }

    #[inline]
    fn with(&mut self, pool: &PoolState, tell: impl FnOnce(&mut Script<'a>)) {
        if let Some(replay) = &mut self.replays[pool.index] {
            tell(&mut replay.script);
        }
    }
}

impl Observer for ReplayPass<'_> {
    #[inline]
    fn coming(&mut self, pool: &PoolState, event: Event) {
        if pool.index == self.replays.len() {
            self.open(pool);
        }
        self.with(pool, |script| script.coming(pool, event));
    }

    #[inline]
    fn allocated(&mut self, pool: &PoolState, block: &Block) {
        self.with(pool, |script| script.allocated(pool, block));
    }

    #[inline]
    fn freed(&mut self, pool: &PoolState, block: &Block, _: i64) {
        self.with(pool, |script| script.freed(pool, block));
    }

    fn deferred(&mut self, pool: &PoolState, block: &Block) {
        self.with(pool, |script| script.deferred(block));
    }

    fn failed(&mut self, pool: &PoolState, event: Event) {
        self.with(pool, |script| script.failed(pool, event));
    }

    fn releasing(&mut self, pool: &PoolState, pool_id: i64) {
        self.with(pool, |script| script.releasing(pool_id));
    }

    fn resized(&mut self, pool: &PoolState, event: Event) {
        self.with(pool, |script| script.resized(event));
    }
}

fn play(replays: &mut [Option<PoolReplay>]) {
    for PoolReplay { script, players, .. } in replays.iter_mut().flatten() {
        if !script.ops.is_empty() {
            players.par_iter_mut().for_each(|player| player.play(&script.ops));
            script.ops.clear();
        }
    }
}

/// Which pool is the main one is known only at the end, so all that could be are played.
pub(super) fn pass(
    trace: &Trace,
    rank: i64,
    layer: Option<StrId>,
    sites: Option<&Sites>,
    select_plans: &PlanSelector,
) -> Result<BTreeMap<Option<i64>, PassResult>> {
    let mut walk = Walk::new(trace, rank, &[col::stream, col::stack, col::device_free_bytes]);
    let mut replay =
        ReplayPass { trace, rank, layer, sites, select_plans, replays: Vec::new(), error: None };
    while walk.step(Moment::END, &mut replay)? {
        replay.error.take().map_or(Ok(()), Err)?;
        play(&mut replay.replays);
    }
    walk.pools().iter().for_each(|pool| replay.with(pool, |script| script.finish(pool)));
    play(&mut replay.replays);
    let result = |pool: &PoolState| {
        let PoolReplay { script, plans, players } = replay.replays[pool.index].take()?;
        let outcomes = plans.into_iter().zip(players.iter().map(|player| player.outcome()));
        let pass = PassResult {
            recorded: script.recorded,
            observed: script.observed,
            outcomes: outcomes.collect(),
            peak: pool.peak_ever(),
            allocations: pool.allocations,
            has_segments: pool.has_segments,
            has_totals: pool.has_totals(),
        };
        Some((pool.device, pass))
    };
    Ok(walk.main_pools(layer).into_iter().filter_map(result).collect())
}
