//! PyTorch's native caching allocator.

mod adopt;
mod expandable;
mod free_list;
mod heap;
mod release;

use std::collections::BTreeMap;

use foldhash::HashSet;

use self::free_list::Key;
use self::heap::{Heap, PoolKey, State};
use crate::model::{Allocator, BlockId, Change, Limits, Request, SegmentEvent, Usage};
use crate::settings::Settings;

/// Which of two free blocks of one size is taken. It depends on the release of PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ties {
    #[default]
    LowestAddress,
    OldestSegment,
}

pub struct Caching {
    settings: Settings,
    ties: Ties,
    heap: Heap,
    closed_pools: HashSet<i64>,
    /// The driver tends to hand out falling addresses, so unknown ones go below this.
    lowest_address: u64,
    /// The address space handed out so far, which orders segments by age.
    handed_out: u64,
    /// The free blocks by address, while those older than the history are being taken over.
    adopted: BTreeMap<u64, u32>,
    usage: Usage,
    log: Vec<SegmentEvent>,
}

impl Caching {
    pub fn new(settings: Settings, ties: Ties) -> Self {
        Self {
            settings,
            ties,
            heap: Heap::new(),
            closed_pools: HashSet::default(),
            lowest_address: 1 << 63,
            handed_out: 0,
            adopted: BTreeMap::new(),
            usage: Usage::default(),
            log: Vec::new(),
        }
    }

    /// Takes the best fit out of the cache.
    #[inline]
    fn take_cached(&mut self, pool: u32, size: u64) -> Option<u32> {
        let Heap { blocks, pools, .. } = &mut self.heap;
        let free = &mut pools[pool as usize].free;
        let mut key = free.first_from(Key::first_of(size))?;
        // A block that could grow counts at that size, which keeps it for larger requests.
        let growable = |id: u32| match &blocks[blocks[id].next] {
            next if next.state == State::Unmapped => blocks[id].size + next.size,
            _ => blocks[id].size,
        };
        while blocks[key.id()].expandable
            && let Some(next) = free.first_from(key.successor())
            && growable(next.id()) < growable(key.id())
        {
            key = next;
        }
        let id = key.id();
        let settings = &self.settings;
        let too_large_from = if size < settings.max_split_size {
            settings.max_split_size
        } else {
            let slack = settings.max_non_split_rounding;
            size.saturating_add(slack.unwrap_or(settings.large_segment_size))
        };
        if blocks[id].size >= too_large_from {
            return None;
        }
        free.remove(key);
        blocks[id].state = State::Live;
        Some(id)
    }

    /// Gets memory from the driver, giving some back first if there is no room.
    #[cold]
    fn grow(&mut self, pool: u32, size: u64, request: &Request, limits: Limits) -> Option<u32> {
        if let (Some(share), Some(cap)) = (self.settings.garbage_collection_threshold, limits.cap) {
            self.collect_garbage((share * cap as f64) as u64);
        }
        let attempt = |this: &mut Self| this.try_grow(pool, size, request.address, limits);
        if let Some(id) = attempt(self) {
            return Some(id);
        }
        if self.release_oversize(pool, size)
            && let Some(id) = attempt(self)
        {
            return Some(id);
        }
        if request.capturing {
            return None;
        }
        self.usage.retries += 1;
        self.release_cache();
        attempt(self)
    }

    fn try_grow(&mut self, pool: u32, size: u64, at: Option<u64>, limits: Limits) -> Option<u32> {
        let segment_size = self.settings.segment_size(size);
        if !self.usage.has_room(segment_size, limits.cap) {
            return None;
        }
        if self.settings.expandable_segments {
            return self.expand(pool, size, at, limits.device);
        }
        if !self.usage.has_room(segment_size, limits.device) {
            return None;
        }
        let id = self.new_segment(pool, at, segment_size);
        self.account(Change::Alloc, id);
        Some(id)
    }

    fn new_segment(&mut self, pool: u32, address: Option<u64>, size: u64) -> u32 {
        let address = address.unwrap_or(self.lowest_address.wrapping_sub(size));
        self.lowest_address = self.lowest_address.min(address);
        let place = match self.ties {
            Ties::LowestAddress => address,
            Ties::OldestSegment => self.handed_out,
        };
        self.handed_out = self.handed_out.wrapping_add(size);
        self.heap.segment(pool, address, place, size)
    }

    /// Notes that a block's memory came from the driver, or went back.
    fn account(&mut self, change: Change, id: u32) {
        let (address, size) = (self.heap.blocks[id].address, self.heap.blocks[id].size);
        match change {
            Change::Alloc | Change::Map => self.usage.reserve(size),
            Change::Free | Change::Unmap => self.usage.reserved -= size,
        }
        self.log.push(SegmentEvent { change, address, size });
    }
}

impl Allocator for Caching {
    #[inline]
    fn alloc(&mut self, request: &Request, limits: Limits) -> Option<BlockId> {
        let size = self.settings.round(request.size);
        let key = PoolKey {
            private: request.pool,
            small: Settings::is_small(size),
            stream: request.stream,
        };
        let pool = self.heap.pool(key);
        self.end_adoption();
        self.heap.searches += u64::from(!key.small && key.private == 0);
        let id = match self.take_cached(pool, size) {
            Some(id) => id,
            None => self.grow(pool, size, request, limits)?,
        };
        let block = &self.heap.blocks[id];
        let size = match block.expandable {
            true => size,
            false => self.settings.taken(size, block.size),
        };
        self.heap.trim(id, size, State::Free);
        self.usage.allocated += size;
        Some(BlockId(id))
    }

    #[inline]
    fn free(&mut self, BlockId(id): BlockId) {
        self.end_adoption();
        self.usage.allocated -= self.heap.blocks[id].size;
        self.heap.list(id, State::Free);
    }

    fn empty_cache(&mut self) {
        self.end_adoption();
        self.release_cache();
    }

    #[inline]
    fn address(&self, BlockId(id): BlockId) -> u64 {
        self.heap.blocks[id].address
    }

    fn size(&self, BlockId(id): BlockId) -> u64 {
        self.heap.blocks[id].size
    }

    #[inline]
    fn usage(&self) -> Usage {
        self.usage
    }

    #[inline]
    fn log(&mut self) -> &mut Vec<SegmentEvent> {
        &mut self.log
    }

    fn close_pool(&mut self, pool: i64) {
        self.closed_pools.insert(pool);
    }

    fn adopt_segment(&mut self, segment: SegmentEvent, stream: i64, private: i64, small: bool) {
        let pool = self.heap.pool(PoolKey { private, small, stream });
        self.place_segment(pool, segment);
    }

    fn adopt_block(&mut self, address: u64, size: u64) -> Option<BlockId> {
        self.place_block(address, size).map(BlockId)
    }
}
