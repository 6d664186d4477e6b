//! One pass over a rank's events, with the state kept at points along the way.
//!
//! Later walks start from the nearest point, so that a look at any instant is quick.

use std::sync::Arc;

use gpuscope_format::Column;
use gpuscope_format::schema::memory_events::col;
use serde::{Deserialize, Serialize};

use super::checkpoint_blocks::{CheckpointBlock, CheckpointBlocks};
use super::pool_state::PoolState;
use super::walk::{Moment, Observer, State, Walk};
use crate::analysis::memory::profile::{PoolProfile, Profiler, earliest_ns};
use crate::{Error, Result, Trace, Window};

/// Walking this many events takes a few milliseconds, so closer checkpoints gain nothing.
const LEAST_SPACING: u64 = 1 << 18;
const MOST_CHECKPOINTS: usize = 256;
/// How many blocks that have ended, and segments, the checkpoints of all ranks may hold together.
const MOST_SPARE: usize = 1 << 18;
/// What a block can have besides the columns of every walk.
pub const BLOCK_COLUMNS: [Column; 3] = [col::stream, col::stack, col::thread];

/// The state after every event of some time, less its blocks.
#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    pub moment: Moment,
    /// Counts the checkpoints that were taken before it, dropped ones included.
    pub serial: u32,
    state: State,
}

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    pub checkpoints: Vec<Checkpoint>,
    /// The blocks of the checkpoints, by pool.
    pub saved_blocks: Vec<CheckpointBlocks>,
    /// The counts of allocations and of failures in each pool before the window.
    pub before: Vec<(i64, i64)>,
    /// The pools at the window's end, with their peaks inside it, and without their blocks.
    pub pools: Vec<PoolState>,
    pub(crate) profiles: Vec<PoolProfile>,
    /// When each step starts on the host, and when the last one ends.
    pub step_edges: Vec<i64>,
}

impl History {
    /// Only the window matters: choosing ranks or devices does not change a walk.
    pub fn of(trace: &Trace, rank: i64) -> Result<Arc<History>> {
        let owner = if trace.window() == Window::ALL { trace.whole() } else { trace.clone() };
        owner.cached(&key(rank), || History::read(&owner, rank))
    }

    /// A history that is at hand without a pass, and that covers the window.
    pub fn known(trace: &Trace, rank: i64) -> Option<Arc<History>> {
        let recall = |owner: Trace| {
            let key = key(rank);
            owner.memo(&key, || owner.recall(&key).ok_or(Error::Interrupted)).ok()
        };
        recall(trace.whole()).or_else(|| recall(trace.clone()))
    }

    fn read(trace: &Trace, rank: i64) -> Result<History> {
        let start = Moment::before(trace.window().start_ns);
        let earliest = Moment::before(earliest_ns(trace, rank)?);
        let mut walk = Walk::near(trace, rank, &BLOCK_COLUMNS, earliest);
        let most_spare = MOST_SPARE / trace.whole().ranks().len().max(1);
        let mut writer =
            CheckpointWriter { history: History::default(), spacing: LEAST_SPACING, most_spare };
        writer.run(&mut walk, earliest, &mut ())?;
        let steps = crate::model::steps(trace, rank)?;
        let starts = steps.iter().map(|step| step.start_ns);
        let step_edges: Vec<_> = starts.chain(steps.last().map(|last| last.end_ns)).collect();
        let mut profiler = Profiler::new(trace, rank, &step_edges, walk.pools())?;
        writer.run(&mut walk, start, &mut profiler)?;
        profiler.enter_window();
        walk.enter_window()?;
        let before = walk.pools().iter().map(|s| (s.allocations, s.failures)).collect();
        writer.run(&mut walk, Moment::END, &mut profiler)?;
        let pools = walk.pools_mut().iter_mut().map(PoolState::without_blocks).collect();
        Ok(History { before, pools, profiles: profiler.finish()?, step_edges, ..writer.history })
    }

    /// How many checkpoints lie before `moment`.
    pub fn count_before(&self, moment: Moment) -> usize {
        let earlier = |point: &Checkpoint| {
            point.moment.time_ns <= moment.time_ns && point.moment.events <= moment.events
        };
        self.checkpoints.partition_point(earlier)
    }

    /// A walk that starts at one of the checkpoints.
    pub fn walk_from(&self, trace: &Trace, rank: i64, more: &[Column], from: &Checkpoint) -> Walk {
        let mut state = from.state.clone();
        for (pool, saved) in state.pools.iter_mut().zip(&self.saved_blocks) {
            let live = saved.iter().filter(|it| (it.first..=it.last).contains(&from.serial));
            pool.restore(live.map(|it| it.block));
        }
        Walk::resume(trace, rank, more, from.moment, state)
    }

    /// Gives how many blocks and segments are now held only for the sake of earlier checkpoints.
    fn add_checkpoint(&mut self, walk: &mut Walk, observer: &mut impl Observer) -> Result<usize> {
        let mut spare = self.checkpoints.iter().map(|point| point.state.segment_count()).sum();
        let (moment, state) = walk.checkpoint(observer)?;
        let serial = self.checkpoints.last().map_or(0, |last| last.serial + 1);
        self.checkpoints.push(Checkpoint { moment, serial, state });
        self.saved_blocks.resize_with(walk.pools().len(), CheckpointBlocks::default);
        for (pool, saved_blocks) in walk.pools().iter().zip(&mut self.saved_blocks) {
            let mut unmatched = pool.by_slot();
            let before = std::mem::take(saved_blocks);
            let (mut old, mut slot) = (before.iter(), 0);
            let next = || {
                if let Some(saved) = old.next() {
                    let same = |block: &mut &_| saved.last + 1 == serial && **block == saved.block;
                    let lives = unmatched[saved.block.slot as usize].take_if(same).is_some();
                    spare += usize::from(!lives);
                    return Some(CheckpointBlock { last: saved.last + u32::from(lives), ..saved });
                }
                slot += unmatched[slot..].iter().position(Option::is_some)?;
                let block = *unmatched[slot].take()?;
                Some(CheckpointBlock { block, first: serial, last: serial })
            };
            *saved_blocks = std::iter::from_fn(next).collect();
        }
        Ok(spare)
    }

    /// Drops every other checkpoint, but never the newest.
    fn thin(&mut self) {
        let newest_first = self.checkpoints.drain(..).rev().step_by(2);
        self.checkpoints = newest_first.rev().collect();
        let points = &self.checkpoints;
        let needed = |saved: &CheckpointBlock| {
            points[points.partition_point(|point| point.serial < saved.first)].serial <= saved.last
        };
        self.saved_blocks.iter_mut().for_each(|it| *it = it.iter().filter(needed).collect());
    }
}

fn key(rank: i64) -> String {
    format!("memory history {rank}")
}

/// Takes checkpoints evenly, and further apart whenever there are too many.
struct CheckpointWriter {
    history: History,
    spacing: u64,
    most_spare: usize,
}

impl CheckpointWriter {
    fn run(&mut self, walk: &mut Walk, until: Moment, observer: &mut impl Observer) -> Result<()> {
        loop {
            let last = self.history.checkpoints.last().map_or(0, |point| point.moment.events);
            let due = (last + self.spacing).max(walk.now().events + 1);
            walk.run(Moment { events: due, ..until }, observer)?;
            if walk.now().events < due {
                return Ok(());
            }
            let blocks: usize = walk.pools().iter().map(PoolState::slot_count).sum();
            // Going through a large live set must stay a small part of the work.
            self.spacing = self.spacing.max(16 * blocks as u64);
            let spare = self.history.add_checkpoint(walk, observer)?;
            let history = &mut self.history;
            if history.checkpoints.len() > MOST_CHECKPOINTS || spare > self.most_spare {
                history.thin();
                self.spacing *= 2;
            }
        }
    }
}
