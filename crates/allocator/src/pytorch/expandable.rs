//! Expandable segments: a long stretch of address space, backed page by page.

use super::Caching;
use super::heap::State;
use crate::model::Change;
use crate::settings::SMALL_SEGMENT;

/// Pages of address space in a segment. PyTorch takes 9/8 of the device, which jobs do not use up.
const PAGES: u64 = 1 << 18;

impl Caching {
    pub(super) fn page_size(&self, pool: u32) -> u64 {
        match self.heap.pools[pool as usize].key.small {
            true => SMALL_SEGMENT,
            false => self.settings.large_segment_size,
        }
    }

    /// Maps the pages that are missing from the lowest run of unused space that fits `size`.
    pub(super) fn expand(
        &mut self,
        pool: u32,
        size: u64,
        address: Option<u64>,
        limit: Option<u64>,
    ) -> Option<u32> {
        let found = self.find_run(pool, size);
        let mut id = found.unwrap_or_else(|| self.new_expandable(pool, address, size));
        if self.heap.blocks[id].state == State::Unmapped {
            id = self.map(id, size, limit)?;
        }
        while self.heap.blocks[id].size < size {
            let block = self.heap.blocks[id];
            id = self.map(block.next, size - block.size, limit)?;
        }
        self.heap.unlist(id);
        Some(id)
    }

    /// A segment with nothing mapped, and with room for at least `size` bytes.
    pub(super) fn new_expandable(&mut self, pool: u32, address: Option<u64>, size: u64) -> u32 {
        let page = self.page_size(pool);
        let space = (PAGES * page).min(1 << 47).max(size);
        let id = self.new_segment(pool, address, space.next_multiple_of(page));
        self.heap.blocks[id].expandable = true;
        self.heap.list(id, State::Unmapped)
    }

    fn find_run(&self, pool: u32, size: u64) -> Option<u32> {
        let blocks = &self.heap.blocks;
        let unmapped = self.heap.pools[pool as usize].unmapped.iter();
        let mut starts = unmapped.map(|&(_, id)| match blocks[id].prev {
            prev if blocks[prev].state == State::Free => prev,
            _ => id,
        });
        starts.find(|&(mut id)| {
            let mut room = 0;
            while room < size && blocks[id].state != State::Live {
                room += blocks[id].size;
                id = blocks[id].next;
            }
            room >= size
        })
    }

    /// Backs up to `size` bytes at the start of an unmapped block.
    /// Returns the free block that then holds them.
    fn map(&mut self, id: u32, size: u64, limit: Option<u64>) -> Option<u32> {
        let block = self.heap.blocks[id];
        let size = size.next_multiple_of(self.page_size(block.pool));
        let size = size.min(block.size);
        if !self.usage.has_room(size, limit) {
            return None;
        }
        self.heap.unlist(id);
        self.heap.trim(id, size, State::Unmapped);
        self.account(Change::Map, id);
        Some(self.heap.list(id, State::Free))
    }

    /// Gives back the whole pages inside a free block.
    pub(super) fn unmap(&mut self, id: u32) {
        let block = self.heap.blocks[id];
        let page = self.page_size(block.pool);
        let offset = block.address.wrapping_sub(block.origin);
        let skip = offset.next_multiple_of(page) - offset;
        let size = block.size.saturating_sub(skip) / page * page;
        if size == 0 {
            return;
        }
        self.heap.unlist(id);
        let id = self.heap.carve(id, skip, size, State::Free);
        self.account(Change::Unmap, id);
        let id = self.heap.list(id, State::Unmapped);
        if self.heap.blocks[id].is_whole_segment() {
            self.heap.unlist(id);
            self.heap.blocks.remove(id);
        }
    }
}
