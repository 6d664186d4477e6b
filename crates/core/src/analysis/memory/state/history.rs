//! One pass over a rank's events, with the state kept at points along the way.
//!
//! Later walks start from the nearest point, so that a look at any instant is quick.

use std::sync::Arc;

use gpuscope_format::Column;
use gpuscope_format::schema::memory_events::col;
use serde::{Deserialize, Serialize};

use super::space::Space;
use super::walk::{Checkpoint, Moment, Walk};
use crate::{Error, Result, Trace, Window};

/// Walking this many events takes a few milliseconds, so closer checkpoints gain nothing.
const LEAST_SPACING: u64 = 1 << 18;
const MOST_CHECKPOINTS: usize = 64;
/// In the checkpoints of all ranks together, which is about 40 MB.
const MOST_BLOCKS: usize = 1 << 19;
/// What a block can have besides the columns of every walk.
pub const BLOCK_COLUMNS: [Column; 3] = [col::stream, col::stack, col::thread];

#[derive(Serialize, Deserialize)]
pub struct History {
    pub checkpoints: Vec<Checkpoint>,
    /// The counts of allocations and of failures in each space before the window.
    pub before: Vec<(i64, i64)>,
    /// The spaces at the window's end, with their peaks inside it.
    pub spaces: Vec<Space>,
}

impl History {
    /// Only the window matters: choosing ranks or devices does not change a walk.
    pub fn of(trace: &Trace, rank: i64) -> Result<Arc<History>> {
        let owner = if trace.window() == Window::ALL { trace.whole() } else { trace.clone() };
        owner.cached(&key(rank), || History::read(trace, rank))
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
        let mut walk = Walk::near(trace, rank, &BLOCK_COLUMNS, start);
        let most_blocks = MOST_BLOCKS / trace.whole().ranks().len().max(1);
        let mut keeper = Keeper { kept: Vec::new(), spacing: LEAST_SPACING, most_blocks };
        keeper.run(&mut walk, start)?;
        walk.enter_window()?;
        let before = walk.spaces().iter().map(|s| (s.allocations, s.failures)).collect();
        keeper.run(&mut walk, Moment::END)?;
        Ok(History { checkpoints: keeper.kept, before, spaces: walk.spaces().to_vec() })
    }

    /// How many checkpoints lie before `moment`.
    pub fn count_before(&self, moment: Moment) -> usize {
        let earlier = |point: &Checkpoint| {
            point.moment.time_ns <= moment.time_ns && point.moment.events <= moment.events
        };
        self.checkpoints.partition_point(earlier)
    }
}

fn key(rank: i64) -> String {
    format!("memory history {rank}")
}

/// Takes checkpoints evenly. When there are too many, it drops every other one.
struct Keeper {
    kept: Vec<Checkpoint>,
    spacing: u64,
    most_blocks: usize,
}

impl Keeper {
    fn run(&mut self, walk: &mut Walk, until: Moment) -> Result<()> {
        loop {
            let last = self.kept.last().map_or(0, |point| point.moment.events);
            let due = (last + self.spacing).max(walk.now().events + 1);
            walk.run(Moment { events: due, ..until }, &mut ())?;
            if walk.now().events < due {
                return Ok(());
            }
            let blocks: usize = walk.spaces().iter().map(Space::slot_count).sum();
            // Copying a large live set must stay a small part of the work.
            self.spacing = self.spacing.max(16 * blocks as u64);
            self.kept.push(walk.checkpoint()?);
            let room = (self.most_blocks / blocks.max(1)).clamp(1, MOST_CHECKPOINTS);
            if self.kept.len() > room {
                let newest_first = self.kept.drain(..).rev().step_by(2);
                self.kept = newest_first.rev().collect();
                self.spacing *= 2;
            }
        }
    }
}
