//! What every replayed allocator has in common.

/// A live block of a replayed allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockId(pub(crate) u32);

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub size: u64,
    pub stream: i64,
    /// A private pool, or 0.
    pub pool: i64,
    /// During a graph capture, the cache cannot be released to make room.
    pub capturing: bool,
    /// Where the driver puts new memory, if the request needs any and that is known.
    pub address: Option<u64>,
}

/// What stops an allocator from growing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The process's own cap. PyTorch tests it with a whole segment's size, even when it would
    /// map fewer pages, and collects garbage only under one.
    pub cap: Option<u64>,
    /// How much the device will give.
    pub device: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub allocated: u64,
    pub reserved: u64,
    pub peak_reserved: u64,
    /// How often the whole cache was released to make room, which waits for the GPU.
    pub retries: u64,
}

impl Usage {
    pub(crate) fn reserve(&mut self, size: u64) {
        self.reserved += size;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }

    pub(crate) fn has_room(&self, size: u64, limit: Option<u64>) -> bool {
        self.reserved.saturating_add(size) <= limit.unwrap_or(i64::MAX as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Alloc,
    Free,
    Map,
    Unmap,
}

/// Memory that an allocator took from the driver, or gave back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentEvent {
    pub change: Change,
    pub address: u64,
    pub size: u64,
}

/// One device's allocator.
pub trait Allocator: Send {
    /// `None` is an out-of-memory error.
    fn alloc(&mut self, request: &Request, limits: Limits) -> Option<BlockId>;
    fn free(&mut self, block: BlockId);
    /// Gives back all that it can, as `torch.cuda.empty_cache()` does.
    fn empty_cache(&mut self);
    fn address(&self, block: BlockId) -> u64;
    fn size(&self, block: BlockId) -> u64;
    fn usage(&self) -> Usage;
    /// The segment events so far. The caller empties it as it goes.
    fn log(&mut self) -> &mut Vec<SegmentEvent>;

    /// Says that a private pool has no owner left, so that its cache may be released.
    fn close_pool(&mut self, _pool: i64) {}
    /// Takes over a segment that is older than the history.
    fn adopt_segment(&mut self, _segment: SegmentEvent, _stream: i64, _pool: i64, _small: bool) {}
    /// Takes over a live block in such a segment, if its place there is free.
    fn adopt_block(&mut self, _address: u64, _size: u64) -> Option<BlockId> {
        None
    }
}

/// Values that are addressed by small numbers, which are used again.
#[derive(Debug)]
pub(crate) struct Slab<T> {
    items: Vec<T>,
    vacant: Vec<u32>,
}

impl<T> Slab<T> {
    pub fn new() -> Self {
        Self { items: Vec::new(), vacant: Vec::new() }
    }

    #[inline]
    pub fn insert(&mut self, item: T) -> u32 {
        if let Some(id) = self.vacant.pop() {
            self.items[id as usize] = item;
            return id;
        }
        self.items.push(item);
        (self.items.len() - 1) as u32
    }

    #[inline]
    pub fn remove(&mut self, id: u32) {
        self.vacant.push(id);
    }
}

impl<T> std::ops::Index<u32> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: u32) -> &T {
        &self.items[id as usize]
    }
}

impl<T> std::ops::IndexMut<u32> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, id: u32) -> &mut T {
        &mut self.items[id as usize]
    }
}
