//! Segments as linked lists of blocks, and the pools that index the free ones.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::free_list::{FreeList, Key};
use crate::model::Slab;

/// Stands for no neighbour. It is a real block that is never free, which saves a test.
pub(super) const EDGE: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Live,
    Free,
    /// Address space of an expandable segment, with no memory behind it.
    Unmapped,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub address: u64,
    /// The address of its segment.
    pub origin: u64,
    /// What breaks a tie between free blocks of one size.
    pub place: u64,
    pub size: u64,
    /// How many searches its pool had seen when it was cached.
    pub cached_at: u64,
    pub prev: u32,
    pub next: u32,
    pub pool: u32,
    pub state: State,
    pub expandable: bool,
}

impl Block {
    pub fn is_whole_segment(&self) -> bool {
        self.prev == EDGE && self.next == EDGE
    }
}

/// Blocks serve only requests with the same key. The order is that of releasing the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct PoolKey {
    pub private: i64,
    pub small: bool,
    pub stream: i64,
}

pub(super) struct Pool {
    pub key: PoolKey,
    pub free: FreeList,
    /// Places and ids.
    pub unmapped: BTreeSet<(u64, u32)>,
}

pub(super) struct Heap {
    pub blocks: Slab<Block>,
    pub pools: Vec<Pool>,
    /// Searches of the default large pool, which is the clock of garbage collection.
    pub searches: u64,
    by_key: HashMap<PoolKey, u32>,
    /// The large and the small pool that were used last.
    recent: [u32; 2],
}

impl Heap {
    pub fn new() -> Self {
        let mut blocks = Slab::new();
        blocks.insert(Block {
            address: 0,
            origin: 0,
            place: 0,
            size: 0,
            cached_at: 0,
            prev: EDGE,
            next: EDGE,
            pool: 0,
            state: State::Live,
            expandable: false,
        });
        Self { blocks, pools: Vec::new(), searches: 0, by_key: HashMap::default(), recent: [0; 2] }
    }

    #[inline]
    pub fn pool(&mut self, key: PoolKey) -> u32 {
        let recent = &mut self.recent[usize::from(key.small)];
        let last = self.pools.get(*recent as usize);
        if last.is_none_or(|pool| pool.key != key) {
            *recent = *self.by_key.entry(key).or_insert_with(|| {
                self.pools.push(Pool { key, free: FreeList::new(), unmapped: BTreeSet::new() });
                (self.pools.len() - 1) as u32
            });
        }
        *recent
    }

    /// A segment of one live block.
    pub fn segment(&mut self, pool: u32, address: u64, place: u64, size: u64) -> u32 {
        self.blocks.insert(Block {
            address,
            origin: address,
            place,
            size,
            prev: EDGE,
            next: EDGE,
            pool,
            ..self.blocks[EDGE]
        })
    }

    /// Takes a block out of its pool's index, to be changed.
    #[inline]
    pub fn unlist(&mut self, id: u32) {
        let block = &mut self.blocks[id];
        let pool = &mut self.pools[block.pool as usize];
        match std::mem::replace(&mut block.state, State::Live) {
            State::Free => pool.free.remove(Key::new(block.size, block.place, id)),
            State::Unmapped => _ = pool.unmapped.remove(&(block.place, id)),
            State::Live => {}
        }
    }

    /// Puts a block in its pool's index, merged with neighbours in the same state.
    #[inline]
    pub fn list(&mut self, mut id: u32, state: State) -> u32 {
        let Block { prev, next, .. } = self.blocks[id];
        if self.blocks[next].state == state {
            self.unlist(next);
            self.absorb_next(id);
        }
        if self.blocks[prev].state == state {
            self.unlist(prev);
            self.absorb_next(prev);
            id = prev;
        }
        let block = &mut self.blocks[id];
        let pool = &mut self.pools[block.pool as usize];
        block.state = state;
        block.cached_at = self.searches;
        match state {
            State::Free => pool.free.insert(Key::new(block.size, block.place, id)),
            State::Unmapped => _ = pool.unmapped.insert((block.place, id)),
            State::Live => {}
        }
        id
    }

    /// Cuts an unlisted block in two after `size` bytes, and returns the upper part.
    #[inline]
    pub fn split(&mut self, id: u32, size: u64) -> u32 {
        let whole = self.blocks[id];
        let upper = self.blocks.insert(Block {
            address: whole.address.wrapping_add(size),
            place: whole.place.wrapping_add(size),
            size: whole.size - size,
            prev: id,
            ..whole
        });
        self.blocks[whole.next].prev = upper;
        self.blocks[id].next = upper;
        self.blocks[id].size = size;
        upper
    }

    /// Shrinks an unlisted block to `size` bytes, and lists the rest as `rest`.
    #[inline]
    pub fn trim(&mut self, id: u32, size: u64, rest: State) {
        if size < self.blocks[id].size {
            let upper = self.split(id, size);
            self.list(upper, rest);
        }
    }

    /// Narrows an unlisted block to `size` bytes from `offset`, and lists the rest as `rest`.
    pub fn carve(&mut self, mut id: u32, offset: u64, size: u64, rest: State) -> u32 {
        if offset > 0 {
            let lower = id;
            id = self.split(lower, offset);
            self.list(lower, rest);
        }
        self.trim(id, size, rest);
        id
    }

    #[inline]
    fn absorb_next(&mut self, id: u32) {
        let gone = self.blocks[id].next;
        let Block { size, next, .. } = self.blocks[gone];
        self.blocks[id].size += size;
        self.blocks[id].next = next;
        self.blocks[next].prev = id;
        self.blocks.remove(gone);
    }
}
