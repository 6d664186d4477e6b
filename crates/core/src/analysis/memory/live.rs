//! The blocks that are live at an instant, with who made each, in which range and for what.

use foldhash::HashMap;

use gpuscope_format::schema::ranges;
use gpuscope_format::{Cell, NULL, StrId, word};
use rayon::prelude::*;

use super::instant::moment;
use super::kinds::{Phase, Phases};
use super::sites::Sites;
use super::state::{BLOCK_COLUMNS, Block, History, Moment, Observer, Space, Walk};
use super::summary::{Survey, survey};
use super::{Place, placed};
use crate::{ByName, Frame, Result, Trace, Window};

struct Live {
    place: Place,
    block: Block,
    requested: Option<i64>,
    end_ns: Option<i64>,
    phase: Option<Phase>,
    kind: Option<&'static str>,
    /// The best range so far that holds its start, and what makes it so.
    range: Option<(Fit, StrId)>,
}

/// Named by the user before operators, on the block's own thread before others, then innermost.
type Fit = (bool, bool, i64, std::cmp::Reverse<i64>);

/// Watches the phases go by, and notes when the blocks of the instant end.
struct Watch<'a> {
    survey: &'a Survey,
    sites: &'a Sites,
    phases: Phases,
    /// When an allocation first had a stack.
    stacks_from_ns: i64,
    live: Vec<Live>,
    /// Positions in `live`, by slot.
    open: HashMap<u32, usize>,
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
            && let Some(position) = self.open.remove(&block.slot)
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
    watch.live.sort_by_key(|live| live.block.start_ns);
    watch.open = watch.live.iter().enumerate().map(|(at, live)| (live.block.slot, at)).collect();
    let to_ns = follow(trace, walk, &mut watch)?;

    let Watch { mut live, mut phases, .. } = watch;
    let nearby = Window { start_ns: from_ns, end_ns: to_ns.saturating_add(1) };
    place_in_ranges(trace, place.rank, nearby, &mut live, &mut phases)?;
    for live in &mut live {
        live.kind = phases.kind(live.phase, live.block.start_ns, live.end_ns);
    }
    live.sort_by_key(|live| std::cmp::Reverse(live.block.size));
    Ok(live)
}

/// Goes on from the instant: for a stretch in full, to see the phases that follow, and then only
/// between the checkpoints where a block of the instant ends. Returns where that stretch ended.
fn follow(trace: &Trace, mut walk: Walk, watch: &mut Watch) -> Result<i64> {
    let history = History::known(trace, walk.rank);
    let later = history.as_ref().map_or(&[][..], |history| {
        let inside = history.count_before(Moment::before(trace.window().end_ns));
        history.checkpoints.get(history.count_before(walk.now()) + 1..inside).unwrap_or_default()
    });
    let end = |at: usize| later.get(at).map_or(Moment::END, |point| point.moment);
    walk.run(end(0), watch)?;
    let phases = watch.phases.clone();
    for (at, from) in later.iter().enumerate() {
        let next = later.get(at + 1).map(|next| &next.spaces()[watch.survey.index]);
        let mut open = watch.open.values().map(|&position| &watch.live[position].block);
        if open.any(|block| next.is_none_or(|next| !next.still_has(block))) {
            Walk::new(trace, walk.rank, &[], Some(from)).run(end(at + 1), watch)?;
        }
    }
    watch.phases = phases;
    Ok(end(0).time_ns)
}

/// The spans of time that hold `nearby` and the start of every block, with long gaps left out.
fn spans(trace: &Trace, nearby: Window, live: &[Live]) -> Vec<Window> {
    let gap = trace.whole().span().map_or(0, |(first, last)| (last - first) / 16);
    let older = &live[..live.partition_point(|live| live.block.start_ns < nearby.start_ns)];
    let groups = older.chunk_by(|a, b| b.block.start_ns - a.block.start_ns <= gap);
    let span = |group: &[Live]| Window {
        start_ns: group[0].block.start_ns,
        end_ns: group[group.len() - 1].block.start_ns + 1,
    };
    groups.map(span).chain([nearby.intersect(trace.window().with_history())]).collect()
}

/// Finds the range that each block began in. `live` is in order of start.
fn place_in_ranges(
    trace: &Trace,
    rank: i64,
    nearby: Window,
    live: &mut [Live],
    phases: &mut Phases,
) -> Result<()> {
    let mut phase_of = ByName::default();
    let mut from_ranges = vec![None; live.len()];
    let mut from = 0;
    let batches = |span| trace.scan_all(ranges::TABLE).rank(rank).window(span).batches();
    for batch in spans(trace, nearby, live).into_iter().flat_map(batches) {
        for range in batch?.records::<ranges::Row>() {
            let phase =
                *phase_of.get_or(range.name, || Phase::of_range(trace.strings().get(range.name)));
            let phase = phase.or((range.kind == Some(word::MODULE)).then_some(Phase::Forward));
            phase.into_iter().for_each(|phase| phases.saw(phase, range.start_ns));
            // Most ranges start between the same two blocks as the one before.
            let earlier = |live: &Live| live.block.start_ns < range.start_ns;
            if !live[..from].last().is_none_or(earlier) || live.get(from).is_some_and(earlier) {
                from = live.partition_point(earlier);
            }
            let inside = live[from..].iter_mut().zip(&mut from_ranges[from..]);
            for (live, found) in inside.take_while(|(live, _)| live.block.start_ns < range.end_ns) {
                *found = phase.max(*found);
                let own_thread = range.thread.to_cell() == live.block.thread;
                let named = range.kind != Some(word::OPERATOR);
                let fit = (named, own_thread, range.start_ns, std::cmp::Reverse(range.end_ns));
                if range.kind != Some(word::PYTHON) {
                    live.range = live.range.max(Some((fit, range.name)));
                }
            }
        }
    }
    live.iter_mut().zip(from_ranges).for_each(|(live, phase)| live.phase = live.phase.or(phase));
    Ok(())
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
        .cells("range", |row| row.range.map(|(_, name)| name))
        .text("kind", |row| row.kind.map(str::to_owned))
        .cells("stack", |row| row.block.stack)
        .cells("stream", |row| row.block.stream)
        .cells("pool", |row| row.block.pool);
    Ok(placed(frame, |row| row.place))
}
