//! The least that each call site held in each part of a run.
//!
//! Tensors that come and go with each step do not raise this floor, and a leak does.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::PoolKey;
use super::sites::Sites;
use super::state::{Block, PoolState};

pub const PARTS: usize = 8;
/// The first step builds up state, and it takes two more rises to tell a trend from noise.
const FEWEST_STEPS: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct SiteFloors {
    /// One of the site's stacks.
    pub stack: i64,
    bytes: i64,
    /// The last one leaves out what the site freed after its own last allocation.
    pub floors: [i64; PARTS],
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Floors {
    /// When each part began.
    pub starts: Vec<i64>,
    pub sites: Vec<SiteFloors>,
}

pub struct FloorTracker {
    sites: Arc<Sites>,
    rank: i64,
    floors: Floors,
    /// The starts of the parts to come, the next one last.
    coming: Vec<i64>,
    /// Positions in `floors.sites`, by call site and by the slot of a live block.
    by_site: HashMap<Option<u32>, u32>,
    by_stack: HashMap<i64, u32>,
    by_slot: Vec<u32>,
}

impl FloorTracker {
    /// Whether the steps between these edges can show growth.
    pub fn has_enough(edges: &[i64]) -> bool {
        edges.len() > FEWEST_STEPS
    }

    /// Parts begin when `start_part` is called.
    pub fn new(sites: Arc<Sites>, rank: i64, live: &[Block]) -> Self {
        let (floors, coming, by_site, by_stack, by_slot) = Default::default();
        let mut tracker = FloorTracker { sites, rank, floors, coming, by_site, by_stack, by_slot };
        live.iter().for_each(|block| tracker.allocated(block));
        tracker
    }

    /// Each part is a run of whole steps.
    pub fn by_steps(sites: Arc<Sites>, key: PoolKey, pool: &PoolState, edges: &[i64]) -> Self {
        let steps = edges.len() - 1;
        let parts = steps.min(PARTS);
        let coming = (0..parts).rev().map(|part| edges[part * steps / parts]).collect();
        FloorTracker { coming, ..FloorTracker::new(sites, key.rank, &pool.blocks()) }
    }

    #[cold]
    pub fn start_part(&mut self, time_ns: i64) {
        let part = self.floors.starts.len();
        self.floors.starts.push(time_ns);
        for site in &mut self.floors.sites {
            if let Some(before) = part.checked_sub(1) {
                site.floors[before] = site.floors[before].min(site.bytes);
            }
            site.floors[part] = site.bytes;
        }
    }

    #[inline(always)]
    fn advance(&mut self, time_ns: i64) {
        while let Some(start_ns) = self.coming.pop_if(|start_ns| *start_ns <= time_ns) {
            self.start_part(start_ns);
        }
    }

    #[cold]
    fn add_stack(&mut self, stack: i64) -> u32 {
        let all = &mut self.floors.sites;
        let site = *self.by_site.entry(self.sites.number(self.rank, stack)).or_insert_with(|| {
            all.push(SiteFloors { stack, bytes: 0, floors: [0; PARTS] });
            all.len() as u32 - 1
        });
        self.by_stack.insert(stack, site);
        site
    }

    #[inline(always)]
    pub fn allocated(&mut self, block: &Block) {
        self.advance(block.start_ns);
        let known = self.by_stack.get(&block.stack).copied();
        let at = known.unwrap_or_else(|| self.add_stack(block.stack));
        *crate::grown(&mut self.by_slot, block.slot as usize) = at;
        let site = &mut self.floors.sites[at as usize];
        if let Some(part) = self.floors.starts.len().checked_sub(1) {
            site.floors[part] = site.floors[part].min(site.bytes);
        }
        site.bytes += block.size;
    }

    #[inline(always)]
    pub fn freed(&mut self, block: &Block, time_ns: i64) {
        self.advance(time_ns);
        self.floors.sites[self.by_slot[block.slot as usize] as usize].bytes -= block.size;
    }

    pub fn finish(mut self) -> Floors {
        self.advance(i64::MAX);
        self.floors
    }
}
