//! Starting from the segments and blocks that a history found in place.

use super::Caching;
use super::heap::{EDGE, State};
use crate::model::{Change, SegmentEvent};
use crate::settings::MAX_REQUEST;

impl Caching {
    /// The first request or free would outdate `adopted`.
    #[inline]
    pub(super) fn end_adoption(&mut self) {
        if !self.adopted.is_empty() {
            self.adopted.clear();
        }
    }

    /// Runs of pages join one expandable segment if they come in order of address.
    pub(super) fn place_segment(&mut self, pool: u32, segment: SegmentEvent) {
        let SegmentEvent { address, size, .. } = segment;
        if size == 0 || size > MAX_REQUEST || !self.usage.has_room(size, None) {
            return;
        }
        let id = if segment.change == Change::Map {
            let blocks = &self.heap.blocks;
            let mut unmapped = self.heap.pools[pool as usize].unmapped.iter();
            let holder = unmapped.find(|&&(_, id)| self.holds(id, address, size));
            let holder = holder.map(|&(_, id)| (id, address - blocks[id].address));
            let (id, offset) =
                holder.unwrap_or_else(|| (self.new_expandable(pool, Some(address), size), 0));
            self.heap.unlist(id);
            self.heap.carve(id, offset, size, State::Unmapped)
        } else {
            self.new_segment(pool, Some(address), size)
        };
        self.usage.reserve(size);
        let next = self.heap.blocks[id].next;
        if self.heap.blocks[next].state == State::Free {
            self.adopted.remove(&self.heap.blocks[next].address);
        }
        let id = self.heap.list(id, State::Free);
        self.adopted.insert(self.heap.blocks[id].address, id);
    }

    pub(super) fn place_block(&mut self, address: u64, size: u64) -> Option<u32> {
        let (&start, &id) = self.adopted.range(..=address).next_back()?;
        if size == 0 || self.heap.blocks[id].state != State::Free || !self.holds(id, address, size)
        {
            return None;
        }
        self.adopted.remove(&start);
        self.heap.unlist(id);
        let id = self.heap.carve(id, address - start, size, State::Free);
        for side in [self.heap.blocks[id].prev, self.heap.blocks[id].next] {
            if side != EDGE && self.heap.blocks[side].state == State::Free {
                self.adopted.insert(self.heap.blocks[side].address, side);
            }
        }
        self.usage.allocated += size;
        Some(id)
    }

    fn holds(&self, id: u32, address: u64, size: u64) -> bool {
        let block = &self.heap.blocks[id];
        let offset = address.checked_sub(block.address);
        offset.is_some_and(|offset| offset.saturating_add(size) <= block.size)
    }
}
