//! The address map of a pool: its segments, and the blocks and gaps in each.

use gpuscope_allocator::{Segment, Settings};
use gpuscope_format::word;

use super::block::Block;
use super::pool_state::PoolState;

/// PyTorch's large pool takes more than this from the driver at a time, and its small pool less.
const LARGE_FROM: i64 = 10 << 20;

/// A block, or a gap between blocks.
#[derive(Clone, Copy, Debug)]
pub struct AddressSpan {
    pub address: i64,
    pub size: i64,
    pub block: Option<Block>,
}

#[derive(Clone, Debug)]
pub struct Region {
    pub segment: Segment,
    /// For PyTorch, whether it belongs to the pool of small blocks.
    pub small: Option<bool>,
    pub spans: Vec<AddressSpan>,
}

impl Region {
    pub fn gaps(&self) -> impl Iterator<Item = i64> {
        self.spans.iter().filter(|span| span.block.is_none()).map(|span| span.size)
    }

    /// The free bytes that its blocks keep from going back to the driver.
    fn pinned(&self) -> i64 {
        // An expandable segment gives back its free pages whatever lies between them.
        let pins = !self.segment.expandable && self.blocks().next().is_some();
        if pins { self.gaps().sum() } else { 0 }
    }

    /// Any one of its blocks would pin it, so each gets an equal share of the blame.
    pub fn pinned_per_block(&self) -> i64 {
        self.pinned() / self.blocks().count().max(1) as i64
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.spans.iter().filter_map(|span| span.block.as_ref())
    }
}

impl PoolState {
    /// By address. Blocks that lie in no segment are left out.
    pub fn regions(&self) -> Vec<Region> {
        let mut segments = self.segments.iter().peekable();
        let blocks = if segments.peek().is_some() { self.blocks() } else { Vec::new() };
        let region = |&segment: &Segment| {
            let from = blocks.partition_point(|block| block.address < segment.address);
            let to = blocks.partition_point(|block| block.address < segment.end());
            let small = match blocks[from..to].first() {
                Some(block) => Settings::is_small(block.size as u64),
                None => segment.first_size < LARGE_FROM,
            };
            let small = (self.layer == word::PYTORCH).then_some(small);
            Region { segment, small, spans: spans(&segment, &blocks[from..to]) }
        };
        segments.map(region).collect()
    }

    /// The bytes that are reserved and could serve a request.
    pub fn free_bytes(&self) -> i64 {
        self.levels().reserved - self.held()
    }

    /// The longest run of free bytes. It is unknown where the segments are.
    pub fn largest_free(&self) -> Option<i64> {
        let free = self.free_bytes();
        if free == 0 {
            return Some(0);
        }
        let largest = self.regions().iter().flat_map(Region::gaps).max();
        largest.filter(|_| !self.hides_segments()).map(|largest| largest.min(free))
    }
}

fn spans(segment: &Segment, blocks: &[Block]) -> Vec<AddressSpan> {
    let mut spans = Vec::new();
    let mut at = segment.address;
    for &block in blocks {
        if block.address > at {
            spans.push(AddressSpan { address: at, size: block.address - at, block: None });
        }
        spans.push(AddressSpan { address: block.address, size: block.size, block: Some(block) });
        at = at.max(block.address.saturating_add(block.size));
    }
    if segment.end() > at {
        spans.push(AddressSpan { address: at, size: segment.end() - at, block: None });
    }
    spans
}
