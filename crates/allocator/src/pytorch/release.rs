//! The three ways in which cached memory goes back to the driver.

use super::Caching;
use crate::model::Change;

impl Caching {
    /// Releases every wholly free segment and page, but for those of private pools still in use.
    pub(super) fn release_cache(&mut self) {
        let open = |private| private != 0 && !self.closed_pools.contains(&private);
        let pools = self.heap.pools.iter();
        let mut pools: Vec<_> = pools.filter(|pool| !open(pool.key.private)).collect();
        pools.sort_by_key(|pool| pool.key);
        let free: Vec<_> = pools.iter().flat_map(|pool| pool.free.ids()).collect();
        for id in free {
            if self.heap.blocks[id].expandable {
                self.unmap(id);
            } else if self.is_releasable(id) {
                self.release(id);
            }
        }
    }

    /// Releases blocks that are too large to split. Says whether that made room for `size`.
    pub(super) fn release_oversize(&mut self, pool: u32, size: u64) -> bool {
        let oversize = self.settings.max_split_size;
        let wanted = size.max(oversize);
        let mut free = self.heap.pools[pool as usize].free.ids();
        free.retain(|&id| self.is_releasable(id) && self.heap.blocks[id].size >= oversize);
        if let Some(&id) = free.iter().find(|&&id| self.heap.blocks[id].size >= wanted) {
            self.release(id);
            return true;
        }
        let mut released = 0;
        while released < wanted
            && let Some(id) = free.pop()
        {
            released += self.release(id);
        }
        released >= wanted
    }

    /// Releases the older free segments of the default large pool, until `target` is met.
    pub(super) fn collect_garbage(&mut self, target: u64) {
        let pools = self.heap.pools.iter();
        let large = pools.filter(|pool| pool.key.private == 0 && !pool.key.small);
        let free = large.flat_map(|pool| pool.free.ids());
        let age = |id| self.heap.searches - self.heap.blocks[id].cached_at;
        let releasable = free.filter(|&id| self.is_releasable(id));
        let mut candidates: Vec<_> = releasable.map(|id| (id, age(id))).collect();
        while self.usage.reserved > target && !candidates.is_empty() {
            let total: u64 = candidates.iter().map(|&(_, age)| age).sum();
            let mean = total.div_ceil(candidates.len() as u64);
            for (id, _) in candidates.extract_if(.., |&mut (_, age)| age >= mean) {
                self.release(id);
            }
        }
    }

    fn is_releasable(&self, id: u32) -> bool {
        let block = &self.heap.blocks[id];
        block.is_whole_segment() && !block.expandable
    }

    fn release(&mut self, id: u32) -> u64 {
        self.heap.unlist(id);
        self.account(Change::Free, id);
        self.heap.blocks.remove(id);
        self.heap.blocks[id].size
    }
}
