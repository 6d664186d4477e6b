//! The blocks that are live at an instant, with who made each, in which range and for what.

use foldhash::{HashMap, HashSet};
use gpuscope_format::{NULL, StrId, word};

use super::enclosing_ranges::{self, start_of};
use super::instant::moment;
use super::kinds::{Phase, Phases};
use super::sites::Sites;
use super::state::{BLOCK_COLUMNS, Block, History, Moment, Observer, PoolState, Walk};
use super::summary::{PoolSummary, pool_summaries};
use super::{PoolKey, with_pool_columns};
use crate::threads::par_concat;
use crate::{Frame, Result, Trace, Window};

struct LiveBlock {
    key: PoolKey,
    block: Block,
    requested: Option<i64>,
    end_ns: Option<i64>,
    phase: Option<Phase>,
    kind: Option<&'static str>,
    range: Option<StrId>,
}

/// Watches the phases go by, and notes when the blocks of the instant end.
struct PhaseObserver<'a> {
    summary: &'a PoolSummary,
    sites: &'a Sites,
    phases: Phases,
    /// When an allocation first had a stack.
    stacks_from_ns: i64,
    live: Vec<LiveBlock>,
    /// Positions in `live`, by address.
    open: HashMap<i64, usize>,
}

impl PhaseObserver<'_> {
    fn phase(&self, block: &Block) -> Option<Phase> {
        match self.sites.get(self.summary.key.rank, block.stack) {
            Some(site) => site.phase,
            // Autograd's threads run no Python, so a gap in Python's stacks is the backward pass.
            None if self.summary.key.layer == word::PYTORCH => {
                (block.start_ns > self.stacks_from_ns).then_some(Phase::Backward)
            }
            None => None,
        }
    }
}

impl Observer for PhaseObserver<'_> {
    fn allocated(&mut self, pool: &PoolState, block: &Block) {
        if pool.index == self.summary.index {
            if block.stack != NULL {
                self.stacks_from_ns = self.stacks_from_ns.min(block.start_ns);
            }
            self.phase(block).into_iter().for_each(|phase| self.phases.saw(phase, block.start_ns));
        }
    }

    fn freed(&mut self, pool: &PoolState, block: &Block, time_ns: i64) {
        if pool.index == self.summary.index
            && let Some(position) = self.open.remove(&block.address)
        {
            self.live[position].end_ns = Some(time_ns);
        }
    }
}

fn live_in(
    trace: &Trace,
    summary: &PoolSummary,
    sites: &Sites,
    at: Moment,
) -> Result<Vec<LiveBlock>> {
    let key = summary.key;
    let mut walk = Walk::near(trace, key.rank, &BLOCK_COLUMNS, at);
    let from_ns = walk.now().time_ns;
    let mut observer = PhaseObserver {
        summary,
        sites,
        phases: Phases::around(at.time_ns),
        stacks_from_ns: i64::MAX,
        live: Vec::new(),
        open: HashMap::default(),
    };
    walk.run(at, &mut observer)?;
    let Some(pool) = walk.pools().get(summary.index) else { return Ok(Vec::new()) };
    let blocks = pool.blocks();
    let stacked = blocks.iter().filter(|block| block.stack != NULL).map(|block| block.start_ns);
    observer.stacks_from_ns = stacked.fold(observer.stacks_from_ns, i64::min);
    let live = |block: Block| {
        let (requested, phase) = (pool.request_of(&block), observer.phase(&block));
        LiveBlock { key, block, requested, end_ns: None, phase, kind: None, range: None }
    };
    observer.live = blocks.into_iter().filter(|block| !block.pending).map(live).collect();
    observer.live.sort_by_key(|live| start_of(&live.block));
    observer.open =
        observer.live.iter().enumerate().map(|(at, live)| (live.block.address, at)).collect();
    let to_ns = follow(trace, walk, &mut observer)?;

    let PhaseObserver { mut live, mut phases, .. } = observer;
    let nearby = Window { start_ns: from_ns, end_ns: to_ns.saturating_add(1) };
    let nearby = nearby.intersect(trace.window().with_history());
    let starts: Vec<_> = live.iter().map(|live| start_of(&live.block)).collect();
    let origins = enclosing_ranges::find(trace, key.rank, &starts, nearby, &mut phases)?;
    for (live, origin) in live.iter_mut().zip(origins) {
        (live.range, live.phase) = (origin.range, live.phase.or(origin.phase));
    }
    let parameters = live.iter().filter(|live| live.phase == Some(Phase::Setup));
    let sizes: HashSet<_> = parameters.map(|live| live.block.requested_or_size()).collect();
    for LiveBlock { block, phase, end_ns, kind, .. } in &mut live {
        let like_parameter =
            (!sizes.is_empty()).then(|| sizes.contains(&block.requested_or_size()));
        *kind = phases.kind(*phase, block.start_ns, *end_ns, like_parameter);
    }
    live.sort_unstable_by_key(|LiveBlock { block, .. }| {
        (-block.size, block.start_ns, block.address)
    });
    Ok(live)
}

/// Goes on from the instant: for an interval in full, to see the phases that follow, and then only
/// between the checkpoints where a block of the instant ends. Returns where that interval ended.
fn follow(trace: &Trace, mut walk: Walk, observer: &mut PhaseObserver) -> Result<i64> {
    let (rank, history) = (walk.rank, History::known(trace, walk.rank).unwrap_or_default());
    let inside = history.count_before(Moment::before(trace.window().end_ns));
    let later =
        history.checkpoints.get(history.count_before(walk.now()) + 1..inside).unwrap_or_default();
    let end = |at: usize| later.get(at).map_or(Moment::END, |point| point.moment);
    walk.run(end(0), observer)?;
    drop(walk);
    // For each block, how many of the later checkpoints it is live at.
    let mut reached = vec![0; observer.live.len()];
    let of_pool = history.saved_blocks.get(observer.summary.index);
    for saved in of_pool.into_iter().flat_map(|blocks| blocks.iter()) {
        if let Some(&position) = observer.open.get(&saved.block.address)
            && observer.live[position].block.start_ns == saved.block.start_ns
        {
            let count = later.partition_point(|point| point.serial <= saved.last);
            reached[position] = count.max(reached[position]);
        }
    }
    let phases = observer.phases.clone();
    for (at, from) in later.iter().enumerate() {
        if reached.contains(&(at + 1)) {
            history.walk_from(trace, rank, &[], from).run(end(at + 1), observer)?;
        }
    }
    observer.phases = phases;
    Ok(end(0).time_ns)
}

/// A row for each live block, largest first within a device. With no time, each is at its peak.
pub fn memory_at(trace: &Trace, time_ns: Option<i64>, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let summaries = pool_summaries(trace, layer)?;
    let of_pool = |summary| live_in(trace, summary, &sites, moment(trace, summary, time_ns)?);
    let rows = par_concat(&summaries, of_pool)?;
    let frame = Frame::of(&rows)
        .cells("address", |row| row.block.address)
        .cells("size_bytes", |row| row.block.size)
        .cells("start_ns", |row| row.block.start_ns)
        .cells("end_ns", |row| row.end_ns)
        .cells("requested_bytes", |row| row.requested)
        .text("call_site", |row| sites.call_site(row.key.rank, row.block.stack))
        .text("origin", |row| sites.origin(row.key.rank, row.block.stack))
        .cells("range", |row| row.range)
        .text("kind", |row| row.kind.map(str::to_owned))
        .cells("stack", |row| row.block.stack)
        .cells("stream", |row| row.block.stream)
        .cells("pool", |row| row.block.pool);
    Ok(with_pool_columns(frame, |row| row.key))
}
