//! One layer of one device, such as PyTorch's pool or the driver: blocks, segments and totals.

use std::collections::BTreeMap;
use std::mem::take;

use foldhash::HashMap;
use gpuscope_allocator::{Segment, Segments};
use gpuscope_format::schema::memory_events::{Row, col};
use gpuscope_format::{Cell, NULL, StrId, word};
use serde::{Deserialize, Serialize};

use super::block::{AnomalyCounts, Block, Levels};
use super::event::Event;
use super::walk::{Moment, Observer};

/// How many addresses without a block are kept, beyond one for every eight slots.
const SPARE_ADDRESSES: usize = 1 << 12;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PoolState {
    pub device: Option<i64>,
    pub layer: StrId,
    /// Its position among the walk's pools.
    pub index: usize,
    pub first_ns: i64,
    pub allocations: i64,
    pub failures: i64,
    pub anomalies: AnomalyCounts,
    pub(super) segments: Segments,
    /// Whether the pool reports its segments itself.
    pub has_segments: bool,
    /// Positions in `blocks`, by address. An address stays after its free, as pools soon reuse it.
    #[serde(skip)]
    slots: HashMap<i64, Option<u32>>,
    #[serde(skip)]
    blocks: Vec<Block>,
    #[serde(skip)]
    vacant: Vec<u32>,
    /// The sums over live blocks: of requests, of sizes, of pending sizes and of loose sizes.
    requested: i64,
    held: i64,
    pub pending: i64,
    unsegmented: i64,
    /// The balance of the events that have no address.
    anonymous: i64,
    saw_requested: bool,
    /// The allocator's own totals: one of allocated bytes, and the size of each pool.
    reported_allocated: Option<i64>,
    reported_pools: BTreeMap<i64, i64>,
    reported_reserved: i64,
    /// Since `take_peak` was last called.
    peak: Levels,
    pub peak_at: Moment,
    earlier_peak: Levels,
}

impl PoolState {
    pub(super) fn new(device: Option<i64>, layer: StrId, index: usize, now: Moment) -> PoolState {
        let first_ns = now.time_ns;
        PoolState { device, layer, index, first_ns, peak_at: now, ..PoolState::default() }
    }

    #[inline]
    pub fn is_suballocator(&self) -> bool {
        self.layer != word::DRIVER && self.layer != word::HOST
    }

    /// Whether the source gives the allocator's totals, which cover blocks older than the trace.
    pub fn has_totals(&self) -> bool {
        self.reported_allocated.is_some()
    }

    /// Whether some of its reserved memory is in pools whose segments are not known.
    pub fn hides_segments(&self) -> bool {
        self.reported_reserved > self.segments.bytes
    }

    /// The driver gives what it is asked for. What a pool was asked for is known only if it says.
    pub fn knows_requests(&self) -> bool {
        self.saw_requested || !self.is_suballocator() && !self.has_totals()
    }

    /// What a block was asked for, if that is known.
    #[inline]
    pub fn request_of(&self, block: &Block) -> Option<i64> {
        let known = block.requested != NULL || !self.is_suballocator() && !self.has_totals();
        known.then(|| block.requested_or_size())
    }

    /// The bytes that cannot serve a request: allocated ones, and those whose free is pending.
    #[inline]
    pub fn held(&self) -> i64 {
        self.reported_allocated.map_or(self.held + self.anonymous, |total| total + self.pending)
    }

    #[inline]
    pub fn levels(&self) -> Levels {
        let held = self.held();
        let backed = self.segments.bytes.max(self.reported_reserved) + self.unsegmented;
        Levels {
            requested: self.requested + self.anonymous,
            allocated: held - self.pending,
            reserved: backed.max(held),
        }
    }

    /// The highest levels since the last call, the state at that call included.
    pub fn take_peak(&mut self, now: Moment) -> Levels {
        let levels = self.levels();
        let peak = std::mem::replace(&mut self.peak, levels);
        self.earlier_peak = self.earlier_peak.max(peak);
        self.peak_at = now;
        peak
    }

    pub fn peak(&self) -> Levels {
        self.peak
    }

    pub fn peak_ever(&self) -> Levels {
        self.earlier_peak.max(self.peak)
    }

    /// The most blocks that were live together.
    pub(super) fn slot_count(&self) -> usize {
        self.blocks.len()
    }

    /// The block in each slot.
    pub fn by_slot(&self) -> Vec<Option<&Block>> {
        let mut blocks: Vec<_> = self.blocks.iter().map(Some).collect();
        self.vacant.iter().for_each(|&slot| blocks[slot as usize] = None);
        blocks
    }

    /// A copy that has the totals of the live blocks, but not the blocks themselves.
    pub(super) fn without_blocks(&mut self) -> PoolState {
        let live = (take(&mut self.slots), take(&mut self.blocks), take(&mut self.vacant));
        let copy = self.clone();
        (self.slots, self.blocks, self.vacant) = live;
        copy
    }

    /// Gives such a copy its blocks back, in new slots.
    pub(super) fn restore(&mut self, blocks: impl Iterator<Item = Block>) {
        for (block, slot) in blocks.zip(0..) {
            self.slots.insert(block.address, Some(slot));
            self.blocks.push(Block { slot, ..block });
        }
    }

    /// The live blocks, by address.
    pub fn blocks(&self) -> Vec<Block> {
        let mut blocks: Vec<_> = self.by_slot().into_iter().flatten().copied().collect();
        blocks.sort_unstable_by_key(|block| block.address);
        blocks
    }

    /// Events that lead from nothing to this state. They have no time.
    pub fn as_events(&self) -> Vec<Row> {
        let (device, layer, known) = (self.device, Some(self.layer), Option::<i64>::from_cell);
        let row =
            Row { device, layer, total_allocated_bytes: self.reported_allocated, ..Row::default() };
        let reserved = |pool: i64| match self.layer {
            word::DRIVER => self.reported_pools.get(&pool).copied(),
            _ => Some(self.reported_reserved).filter(|&bytes| bytes > 0),
        };
        let mut rows = Vec::new();
        for segment in self.segments.iter().filter(|_| self.has_segments) {
            let action = if segment.expandable { word::SEGMENT_MAP } else { word::SEGMENT_ALLOC };
            let (address, size_bytes) = (Some(segment.address), Some(segment.size));
            let (stream, pool) = (known(segment.stream), known(segment.pool));
            rows.push(Row { action, address, size_bytes, stream, pool, ..row });
        }
        let mut blocks = self.blocks();
        blocks.sort_by_key(|block| block.start_ns);
        for block in blocks {
            let alloc = Row {
                action: word::ALLOC,
                address: Some(block.address),
                size_bytes: Some(block.size),
                requested_bytes: known(block.requested),
                stream: known(block.stream),
                pool: known(block.pool),
                stack: known(block.stack),
                thread: known(block.thread),
                total_reserved_bytes: reserved(block.pool).filter(|_| !block.unsegmented),
                ..row
            };
            rows.push(alloc);
            rows.extend(block.pending.then_some(Row { action: word::FREE_REQUESTED, ..alloc }));
        }
        if self.anonymous > 0 {
            rows.push(Row { action: word::ALLOC, size_bytes: Some(self.anonymous), ..row });
        }
        let pools = self.reported_pools.keys().copied();
        for pool in pools.chain((self.has_totals() || self.reported_reserved > 0).then_some(NULL)) {
            let (pool, total_reserved_bytes) = (known(pool), reserved(pool));
            rows.push(Row { action: word::POOL_RESIZE, pool, total_reserved_bytes, ..row });
        }
        rows
    }

    /// Whether an allocation would lie in no segment that is known so far.
    #[inline]
    pub(super) fn lacks_segment(&self, event: Event) -> bool {
        !self.has_segments
            && event.cell(col::total_reserved_bytes) == NULL
            && (!self.is_suballocator()
                || self.segments.holding(event.cell(col::address)).is_none())
    }

    /// `events` counts this one. `PLAIN` promises that neither the pool nor the event has
    /// totals, and that the driver's blocks are not its segments, which saves much of the work.
    #[inline(always)]
    pub(super) fn apply<const PLAIN: bool, O: Observer>(
        &mut self,
        event: Event,
        events: u64,
        observer: &mut O,
    ) {
        observer.coming(self, event);
        let action = event.action();
        match action {
            word::ALLOC => self.alloc::<PLAIN>(event, observer),
            word::FREE => self.free(event, observer),
            _ => self.other(event, observer),
        }
        if !PLAIN {
            if let Some(total) = event.bytes(col::total_allocated_bytes) {
                self.reported_allocated = Some(total);
            }
            if let Some(total) = event.bytes(col::total_reserved_bytes) {
                self.report_pool(event.cell(col::pool), total);
            }
        }
        if O::NEEDS_PEAKS && (!PLAIN || action != word::FREE) {
            let levels = self.levels();
            if levels.allocated > self.peak.allocated {
                self.peak_at = Moment { time_ns: event.time_ns(), events };
            }
            self.peak = self.peak.max(levels);
        }
        observer.settled(self, event.time_ns());
    }

    #[inline(always)]
    fn alloc<const PLAIN: bool>(&mut self, event: Event, observer: &mut impl Observer) {
        let (address, start_ns) = (event.cell(col::address), event.time_ns());
        let requested = event.bytes(col::requested_bytes);
        let Some(size) = event.bytes(col::size_bytes) else {
            self.anomalies.no_size += 1;
            return;
        };
        self.allocations += 1;
        if address == NULL {
            self.anomalies.no_address += 1;
            self.anonymous += size;
            return;
        }
        if self.slots.len() > self.blocks.len() + self.blocks.len() / 8 + SPARE_ADDRESSES {
            self.slots.retain(|_, slot| slot.is_some());
        }
        let known = self.slots.entry(address).or_default();
        let reused_address = known.is_some();
        let slot =
            *known.get_or_insert_with(|| self.vacant.pop().unwrap_or(self.blocks.len() as u32));
        if reused_address {
            self.reuse_address(slot, start_ns, observer);
        }
        let unsegmented = if PLAIN { !self.has_segments } else { self.lacks_segment(event) };
        if slot as usize == self.blocks.len() {
            self.blocks.push(Block::default());
        }
        self.blocks[slot as usize] = Block {
            address,
            size,
            requested: requested.unwrap_or(NULL),
            start_ns,
            stream: event.cell(col::stream),
            pool: event.cell(col::pool),
            stack: event.cell(col::stack),
            thread: event.cell(col::thread),
            slot,
            pending: false,
            unsegmented,
            reused_address,
        };
        self.saw_requested |= requested.is_some();
        self.requested += requested.unwrap_or(size);
        self.held += size;
        self.unsegmented += if unsegmented { size } else { 0 };
        observer.allocated(self, &self.blocks[slot as usize]);
    }

    #[cold]
    fn reuse_address(&mut self, slot: u32, time_ns: i64, observer: &mut impl Observer) {
        self.anomalies.reused_addresses += 1;
        self.retire(slot, time_ns, observer);
    }

    #[inline(always)]
    fn free(&mut self, event: Event, observer: &mut impl Observer) {
        let (address, time_ns) = (event.cell(col::address), event.time_ns());
        let Some(slot) = self.slots.get_mut(&address).and_then(Option::take) else {
            return self.free_unknown(event);
        };
        let block = &mut self.blocks[slot as usize];
        if block.reused_address && block.start_ns == time_ns {
            // The clock could not order this free and the next allocation. It is the old block's.
            block.reused_address = false;
            self.anomalies.reused_addresses -= 1;
            self.slots.insert(address, Some(slot));
            return;
        }
        self.vacant.push(slot);
        self.retire(slot, time_ns, observer);
    }

    #[cold]
    fn free_unknown(&mut self, event: Event) {
        let size = event.bytes(col::size_bytes).filter(|&size| size <= self.anonymous);
        match size.filter(|_| event.cell(col::address) == NULL) {
            Some(size) => self.anonymous -= size,
            None => self.anomalies.unmatched_frees += 1,
        }
    }

    #[inline(always)]
    fn retire(&mut self, slot: u32, time_ns: i64, observer: &mut impl Observer) {
        let block = &self.blocks[slot as usize];
        self.requested -= block.requested_or_size();
        self.held -= block.size;
        self.pending -= if block.pending { block.size } else { 0 };
        self.unsegmented -= if block.unsegmented { block.size } else { 0 };
        observer.freed(self, block, time_ns);
    }

    #[inline(never)]
    fn other(&mut self, event: Event, observer: &mut impl Observer) {
        let (action, address) = (event.action(), event.cell(col::address));
        let size = event.bytes(col::size_bytes).filter(|_| address != NULL);
        let matched = match (action, size) {
            (word::FREE_REQUESTED, _) => return self.defer(address, observer),
            (word::POOL_RESIZE, _) => return,
            (word::OOM, _) => {
                self.failures += 1;
                return observer.failed(self, event);
            }
            (word::SEGMENT_ALLOC | word::SEGMENT_MAP, Some(size)) => {
                self.has_segments = true;
                self.segments.add(Segment {
                    address,
                    size,
                    stream: event.cell(col::stream),
                    pool: event.cell(col::pool),
                    expandable: action == word::SEGMENT_MAP,
                    first_size: size,
                })
            }
            (word::SEGMENT_FREE | word::SEGMENT_UNMAP, _) => {
                let Some(&old) = self.segments.holding(address) else {
                    self.anomalies.unmatched_segments += 1;
                    return;
                };
                observer.releasing(self, old.pool);
                match size.filter(|_| action == word::SEGMENT_UNMAP) {
                    Some(size) => self.segments.cut(address, size) == size,
                    None => self.segments.remove(address).is_some(),
                }
            }
            (word::SEGMENT_ALLOC | word::SEGMENT_MAP, None) => return self.anomalies.no_size += 1,
            _ => return self.anomalies.unknown_actions += 1,
        };
        self.anomalies.unmatched_segments += i64::from(!matched);
        observer.resized(self, event);
    }

    fn defer(&mut self, address: i64, observer: &mut impl Observer) {
        let Some(&Some(slot)) = self.slots.get(&address) else { return };
        let block = &mut self.blocks[slot as usize];
        if !std::mem::replace(&mut block.pending, true) {
            self.pending += block.size;
            observer.deferred(self, &self.blocks[slot as usize]);
        }
    }

    fn report_pool(&mut self, pool: i64, total: i64) {
        // Only the driver reports each of its pools apart.
        if self.layer == word::DRIVER {
            self.reported_reserved += total - self.reported_pools.insert(pool, total).unwrap_or(0);
        } else {
            self.reported_reserved = total;
        }
    }
}
