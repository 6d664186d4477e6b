//! One pass over a rank's events, which plays each space's script on any number of allocators.

use std::collections::BTreeMap;

use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{StrId, word};
use rayon::prelude::*;

use super::super::Place;
use super::super::sites::Sites;
use super::super::state::{Block, Event, Levels, Moment, Observer, Space, Walk};
use super::player::{Outcome, Plan, Play};
use super::recorded::Recorded;
use super::script::{Facts, Script};
use crate::{Result, Trace};

/// What a pass found for one space.
#[derive(Clone, Debug)]
pub(super) struct Take {
    pub recorded: Recorded,
    pub facts: Facts,
    pub outcomes: Vec<(Plan, Outcome)>,
    pub peak: Levels,
    pub allocations: i64,
    pub has_segments: bool,
    pub has_totals: bool,
}

struct Lane<'a> {
    script: Script<'a>,
    plans: Vec<Plan>,
    players: Vec<Box<dyn Play>>,
}

/// Gives the plans for a space, and what an earlier pass found. `None` skips it.
type Cast<'a> = dyn Fn(&Recorded) -> Option<(Vec<Plan>, Facts)> + 'a;

struct Stage<'a> {
    trace: &'a Trace,
    rank: i64,
    layer: Option<StrId>,
    sites: Option<&'a Sites>,
    cast: &'a Cast<'a>,
    /// By the index of the space.
    lanes: Vec<Option<Lane<'a>>>,
    error: Option<crate::Error>,
}

impl<'a> Stage<'a> {
    #[cold]
    fn open(&mut self, space: &Space) {
        let wanted = self.layer.map_or(space.layer != word::HOST, |layer| layer == space.layer);
        let wanted = wanted && space.is_in(self.trace.selection());
        let recorded = wanted.then(|| Recorded::of(self.trace, Place::of(self.rank, space)));
        let recorded = recorded.and_then(|found| found.map_err(|e| self.error = Some(e)).ok());
        self.lanes.push(recorded.and_then(|recorded| {
            let (plans, earlier) = (self.cast)(&recorded)?;
            let players = plans.iter().map(Plan::player).collect();
            Some(Lane { script: Script::new(recorded, self.sites, &earlier), plans, players })
        }));
    }

    #[inline]
    fn with(&mut self, space: &Space, tell: impl FnOnce(&mut Script<'a>)) {
        if let Some(lane) = &mut self.lanes[space.index] {
            tell(&mut lane.script);
        }
    }
}

impl Observer for Stage<'_> {
    #[inline]
    fn coming(&mut self, space: &Space, event: Event) {
        if space.index == self.lanes.len() {
            self.open(space);
        }
        self.with(space, |script| script.coming(space, event));
    }

    #[inline]
    fn allocated(&mut self, space: &Space, block: &Block) {
        self.with(space, |script| script.allocated(space, block));
    }

    #[inline]
    fn freed(&mut self, space: &Space, block: &Block, _: i64) {
        self.with(space, |script| script.freed(space, block));
    }

    fn deferred(&mut self, space: &Space, block: &Block) {
        self.with(space, |script| script.deferred(block));
    }

    fn failed(&mut self, space: &Space, event: Event) {
        self.with(space, |script| script.failed(space, event));
    }

    fn releasing(&mut self, space: &Space, pool: i64) {
        self.with(space, |script| script.releasing(pool));
    }

    fn resized(&mut self, space: &Space, event: Event) {
        self.with(space, |script| script.resized(event));
    }
}

fn play(lanes: &mut [Option<Lane>]) {
    for Lane { script, players, .. } in lanes.iter_mut().flatten() {
        if !script.ops.is_empty() {
            players.par_iter_mut().for_each(|player| player.play(&script.ops));
            script.ops.clear();
        }
    }
}

/// Which space is the main one is known only at the end, so all that could be are played.
pub(super) fn pass(
    trace: &Trace,
    rank: i64,
    layer: Option<StrId>,
    sites: Option<&Sites>,
    cast: &Cast,
) -> Result<BTreeMap<Option<i64>, Take>> {
    let mut walk = Walk::new(trace, rank, &[col::stream, col::stack, col::device_free_bytes]);
    let mut stage = Stage { trace, rank, layer, sites, cast, lanes: Vec::new(), error: None };
    while walk.step(Moment::END, &mut stage)? {
        stage.error.take().map_or(Ok(()), Err)?;
        play(&mut stage.lanes);
    }
    walk.spaces().iter().for_each(|space| stage.with(space, |script| script.finish(space)));
    play(&mut stage.lanes);
    let take = |space: &Space| {
        let Lane { script, plans, players } = stage.lanes[space.index].take()?;
        let outcomes = plans.into_iter().zip(players.iter().map(|player| player.outcome()));
        let take = Take {
            recorded: script.recorded,
            facts: script.facts,
            outcomes: outcomes.collect(),
            peak: space.peak_ever(),
            allocations: space.allocations,
            has_segments: space.has_segments,
            has_totals: space.has_totals(),
        };
        Some((space.device, take))
    };
    Ok(walk.main_spaces(layer).into_iter().filter_map(take).collect())
}
