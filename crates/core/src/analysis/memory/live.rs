//! The blocks that are live at an instant, with who made each, in which range and for what.

use foldhash::HashMap;
use gpuscope_format::{NULL, StrId, word};
use rayon::prelude::*;

use super::instant::moment;
use super::kinds::{Phase, Phases};
use super::origins::{self, start_of};
use super::sites::Sites;
use super::state::{BLOCK_COLUMNS, Block, History, Moment, Observer, Space, Walk};
use super::summary::{Survey, survey};
use super::{Place, placed};
use crate::{Frame, Result, Trace, Window};

struct Live {
    place: Place,
    block: Block,
    requested: Option<i64>,
    end_ns: Option<i64>,
    phase: Option<Phase>,
    kind: Option<&'static str>,
    range: Option<StrId>,
}

/// Watches the phases go by, and notes when the blocks of the instant end.
struct Watch<'a> {
    survey: &'a Survey,
    sites: &'a Sites,
    phases: Phases,
    /// When an allocation first had a stack.
    stacks_from_ns: i64,
    live: Vec<Live>,
    /// Positions in `live`, by address.
    open: HashMap<i64, usize>,
}

impl Watch<'_> {
    fn phase(&self, block: &Block) -> Option<Phase> {
        match self.sites.get(self.survey.place.rank, block.stack) {
            Some(site) => site.phase,
            // Autograd's threads run no Python, so a gap in Python's stacks is the backward pass.
            None if self.survey.place.layer == word::PYTORCH => {
                (block.start_ns > self.stacks_from_ns).then_some(Phase::Backward)
            }
            None => None,
        }
    }
}

impl Observer for Watch<'_> {
    fn allocated(&mut self, space: &Space, block: &Block) {
        if space.index == self.survey.index {
            if block.stack != NULL {
                self.stacks_from_ns = self.stacks_from_ns.min(block.start_ns);
            }
            self.phase(block).into_iter().for_each(|phase| self.phases.saw(phase, block.start_ns));
        }
    }

    fn freed(&mut self, space: &Space, block: &Block, time_ns: i64) {
        if space.index == self.survey.index
            && let Some(position) = self.open.remove(&block.address)
        {
            self.live[position].end_ns = Some(time_ns);
        }
    }
}

fn live_in(trace: &Trace, survey: &Survey, sites: &Sites, at: Moment) -> Result<Vec<Live>> {
    let place = survey.place;
    let mut walk = Walk::near(trace, place.rank, &BLOCK_COLUMNS, at);
    let from_ns = walk.now().time_ns;
    let mut watch = Watch {
        survey,
        sites,
        phases: Phases::around(at.time_ns),
        stacks_from_ns: i64::MAX,
        live: Vec::new(),
        open: HashMap::default(),
    };
    walk.run(at, &mut watch)?;
    let Some(space) = walk.spaces().get(survey.index) else { return Ok(Vec::new()) };
    let blocks = space.blocks();
    let stacked = blocks.iter().filter(|block| block.stack != NULL).map(|block| block.start_ns);
    watch.stacks_from_ns = stacked.fold(watch.stacks_from_ns, i64::min);
    let live = |block: Block| {
        let (requested, phase) = (space.request_of(&block), watch.phase(&block));
        Live { place, block, requested, end_ns: None, phase, kind: None, range: None }
    };
    watch.live = blocks.into_iter().filter(|block| !block.pending).map(live).collect();
    watch.live.sort_by_key(|live| start_of(&live.block));
    watch.open = watch.live.iter().enumerate().map(|(at, live)| (live.block.address, at)).collect();
    let to_ns = follow(trace, walk, &mut watch)?;

    let Watch { mut live, mut phases, .. } = watch;
    let nearby = Window { start_ns: from_ns, end_ns: to_ns.saturating_add(1) };
    let nearby = nearby.intersect(trace.window().with_history());
    let starts: Vec<_> = live.iter().map(|live| start_of(&live.block)).collect();
    let origins = origins::find(trace, place.rank, &starts, nearby, &mut phases)?;
    for (live, origin) in live.iter_mut().zip(origins) {
        live.range = origin.range();
        live.kind = phases.kind(live.phase.or(origin.phase), live.block.start_ns, live.end_ns);
    }
    live.sort_unstable_by_key(|Live { block, .. }| (-block.size, block.start_ns, block.address));
    Ok(live)
}

/// Goes on from the instant: for a stretch in full, to see the phases that follow, and then only
/// between the checkpoints where a block of the instant ends. Returns where that stretch ended.
fn follow(trace: &Trace, mut walk: Walk, watch: &mut Watch) -> Result<i64> {
    let (rank, history) = (walk.rank, History::known(trace, walk.rank).unwrap_or_default());
    let inside = history.count_before(Moment::before(trace.window().end_ns));
    let later =
        history.checkpoints.get(history.count_before(walk.now()) + 1..inside).unwrap_or_default();
    let end = |at: usize| later.get(at).map_or(Moment::END, |point| point.moment);
    walk.run(end(0), watch)?;
    drop(walk);
    // For each block, how many of the later checkpoints it is live at.
    let mut reached = vec![0; watch.live.len()];
    for stay in history.stays.get(watch.survey.index).into_iter().flat_map(|stays| stays.iter()) {
        if let Some(&position) = watch.open.get(&stay.block.address)
            && watch.live[position].block.start_ns == stay.block.start_ns
        {
            let count = later.partition_point(|point| point.serial <= stay.last);
            reached[position] = count.max(reached[position]);
        }
    }
    let phases = watch.phases.clone();
    for (at, from) in later.iter().enumerate() {
        if reached.contains(&(at + 1)) {
            history.walk_from(trace, rank, &[], from).run(end(at + 1), watch)?;
        }
    }
    watch.phases = phases;
    Ok(end(0).time_ns)
}

/// A row for each live block, largest first within a device. With no time, each is at its peak.
pub fn memory_at(trace: &Trace, time_ns: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let surveys = survey(trace, layer)?;
    let of_space = |survey| live_in(trace, survey, &sites, moment(trace, survey, time_ns)?);
    let rows: Vec<_> = surveys.par_iter().map(of_space).collect::<Result<_>>()?;
    let rows: Vec<_> = rows.into_iter().flatten().collect();
    let frame = Frame::of(&rows)
        .cells("address", |row| row.block.address)
        .cells("size_bytes", |row| row.block.size)
        .cells("start_ns", |row| row.block.start_ns)
        .cells("end_ns", |row| row.end_ns)
        .cells("requested_bytes", |row| row.requested)
        .text("call_site", |row| sites.call_site(row.place.rank, row.block.stack))
        .text("origin", |row| sites.origin(row.place.rank, row.block.stack))
        .cells("range", |row| row.range)
        .text("kind", |row| row.kind.map(str::to_owned))
        .cells("stack", |row| row.block.stack)
        .cells("stream", |row| row.block.stream)
        .cells("pool", |row| row.block.pool);
    Ok(placed(frame, |row| row.place))
}
