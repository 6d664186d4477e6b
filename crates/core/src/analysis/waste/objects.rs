//! The objects of a rank, and which of them are live at an address.

use std::collections::BTreeMap;
use std::ops::Range;

use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{NULL, word};

use super::byte_usage::{ByteFindings, ByteUsage};
use super::gaps::{self, CompactedUses};
use super::order::{OpId, Order, Tick};
use crate::analysis::memory::PoolKey;
use crate::analysis::memory::state::{Block, Event, Observer, PoolState};

pub type ObjectId = u32;

/// The tick at which an object that is never freed ends.
pub const NEVER: Tick = Tick::MAX;

/// A point in the pass: the first operation and the first tick that come after it.
#[derive(Clone, Copy)]
pub struct CompactionPoint {
    pub op: OpId,
    pub tick: Tick,
}

/// An allocation of the driver's, or a block of a pool.
#[derive(Clone, Debug, Default)]
pub struct Object {
    /// The index of its pool.
    pub pool: u32,
    pub address: i64,
    pub size: i64,
    pub requested: i64,
    pub stack: i64,
    pub start_ns: i64,
    pub end_ns: Option<i64>,
    pub life: Range<Tick>,
    /// The operations that touched it, and those that were not observed while it lived.
    pub uses: Vec<OpId>,
    pub earlier: Option<Box<CompactedUses>>,
    pub inside: Option<Box<ByteFindings>>,
    /// Once freed, its memory serves others without the driver.
    pub pooled: bool,
    /// It holds a pool's blocks, and so is no object.
    pub segment: bool,
    /// It is older than what was read, so its first uses are missing.
    pub inherited: bool,
    /// Some operation is known to have used it.
    pub named: bool,
    /// Some of what happened in its life is only inferred.
    pub likely: bool,
    /// A kernel that could not be patched ran in its life.
    pub unwatched: bool,
    /// Some two of its uses may run at the same time.
    pub concurrent: bool,
}

impl Object {
    pub fn add_use(&mut self, order: &Order, op: OpId) {
        // The gaps before a compaction were judged as if all later uses followed them.
        if let Some(earlier) = self.earlier.as_deref().filter(|earlier| earlier.has_gaps()) {
            self.likely |= !order.precedes(self.uses[earlier.uses - 1], op);
        }
        self.concurrent |= self.uses.last().is_some_and(|&last| !order.precedes(last, op));
        self.uses.push(op);
    }
}

/// An access that a later one on another stream may have to follow.
pub struct PriorAccess {
    pub op: OpId,
    pub bytes: Range<i64>,
    pub writes: bool,
    pub exact: bool,
}

/// What is kept only while an object lives.
#[derive(Default)]
pub struct LiveObject {
    pub id: ObjectId,
    end: i64,
    guesses_before: u64,
    unpatched_before: u64,
    pub parts: ByteUsage,
    pub prior_accesses: Vec<PriorAccess>,
}

pub struct LiveObjects {
    pub key: PoolKey,
    /// The time of the pool's first event.
    pub first_ns: i64,
    pub live: BTreeMap<i64, LiveObject>,
}

impl LiveObjects {
    fn overlapping(&self, span: &Range<i64>) -> impl Iterator<Item = &LiveObject> {
        let start = span.start;
        self.live.range(..span.end).rev().map(|(_, live)| live).take_while(move |l| l.end > start)
    }
}

#[derive(Default)]
pub struct Objects {
    rank: i64,
    pub all: Vec<Object>,
    /// By the index of the pool. The host's have none.
    pub live_by_pool: BTreeMap<u32, LiveObjects>,
    tick: Tick,
    /// The time of the memory event that is being applied.
    now_ns: i64,
    /// How often something had to be inferred so far.
    pub guesses: u64,
    /// The kernels so far that are known only by their arguments, though the level is a deeper one.
    pub unpatched: u64,
    /// The objects with an `inside`, and the uses of all.
    insides: usize,
    pub uses: usize,
}

impl Objects {
    pub fn new(rank: i64) -> Objects {
        Objects { rank, ..Objects::default() }
    }

    /// What is held now, and what the rules will add for it.
    pub fn bytes(&self) -> usize {
        let live: usize = self.live_by_pool.values().map(|it| it.live.len()).sum();
        self.all.len() * (size_of::<Object>() + 192)
            + self.insides * size_of::<ByteFindings>()
            + self.uses * 40
            + live * 4 * size_of::<LiveObject>()
    }

    pub fn next_tick(&mut self) -> Tick {
        self.tick += 1;
        self.tick
    }

    pub fn cut(&self, order: &Order) -> CompactionPoint {
        CompactionPoint { op: order.next(), tick: self.tick + 1 }
    }

    /// Drops the objects that ended before a compaction, and the others' uses before it. Gives the
    /// operations that are still needed.
    pub fn forget(&mut self, order: &Order, cut: CompactionPoint) -> Vec<OpId> {
        self.all.retain(|object| object.life.end >= cut.tick);
        let mut needed = Vec::new();
        for (id, object) in (0..).zip(&mut self.all) {
            if object.life.start < cut.tick {
                gaps::forget(order, object, cut.op);
                needed.extend(object.uses.iter().take_while(|&&op| op < cut.op));
                needed.extend(gaps::openings(order, object, cut.op).0);
                needed.extend(object.inside.iter().flat_map(|inside| inside.operations()));
            }
            let of_pool =
                self.live_by_pool.get_mut(&object.pool).filter(|_| object.end_ns.is_none());
            if let Some(live) = of_pool.and_then(|it| it.live.get_mut(&object.address)) {
                live.id = id;
                needed.extend(live.prior_accesses.iter().map(|it| it.op));
                needed.extend(live.parts.operations());
            }
        }
        self.uses = self.all.iter().map(|object| object.uses.len()).sum();
        self.insides = self.all.iter().filter(|object| object.inside.is_some()).count();
        needed
    }

    /// The live objects that a span overlaps. Addresses are unique across devices in a real
    /// process, but need not be in a table that was made by hand, so its own device comes first.
    pub fn find(&self, span: &Range<i64>, device: Option<i64>, mut visit: impl FnMut(ObjectId)) {
        let mut any = false;
        for own in [true, false] {
            let chosen = |it: &&LiveObjects| (it.key.device == device) == own;
            for live in self.live_by_pool.values().filter(chosen).flat_map(|a| a.overlapping(span))
            {
                any = true;
                if !self.all[live.id as usize].segment {
                    visit(live.id);
                }
            }
            if any {
                return;
            }
        }
    }

    /// Takes the driver's blocks under a span of a pool's for segments.
    pub fn cover(&mut self, device: Option<i64>, address: i64, size: i64) {
        let span = super::span(address, size);
        let under =
            |it: &&LiveObjects| it.key.layer == word::DRIVER && may_be_one(it.key.device, device);
        for live in self.live_by_pool.values().filter(under).flat_map(|it| it.overlapping(&span)) {
            self.all[live.id as usize].segment = true;
        }
    }

    fn retire(&mut self, live: LiveObject, end: Option<(Tick, i64)>) {
        let object = &mut self.all[live.id as usize];
        (object.life.end, object.end_ns) = (end.map_or(NEVER, |end| end.0), end.map(|end| end.1));
        object.likely |= self.guesses > live.guesses_before;
        object.unwatched = self.unpatched > live.unpatched_before;
        object.uses.shrink_to_fit();
        let inside = live.parts.finish(object.requested);
        let partial = |c: super::byte_usage::Coverage| {
            c.slices.is_some() || c.touched_bytes < object.requested
        };
        let informative = inside.coverage.is_some_and(partial)
            || inside.dead_write.is_some()
            || inside.unevenness.is_some();
        object.inside = informative.then(|| Box::new(inside));
        self.insides += usize::from(informative);
    }

    /// Ends the objects that are still live.
    pub fn finish(&mut self) {
        let rest = self.live_by_pool.values_mut().map(|it| std::mem::take(&mut it.live));
        for live in rest.collect::<Vec<_>>().into_iter().flat_map(BTreeMap::into_values) {
            self.retire(live, None);
        }
    }

    pub fn add(&mut self, pool: &PoolState, block: &Block) {
        if pool.layer == word::HOST || block.size == 0 || block.pending {
            return;
        }
        let span = super::span(block.address, block.size);
        // The driver's events have their own source, and may be stamped just after the pool's.
        let holds_blocks = |it: &LiveObjects| {
            it.key.layer != word::DRIVER
                && may_be_one(it.key.device, pool.device)
                && it.overlapping(&span).next().is_some()
        };
        let segment = !pool.is_suballocator() && self.live_by_pool.values().any(holds_blocks);
        if pool.is_suballocator() {
            self.cover(pool.device, block.address, block.size);
        }
        let (id, tick) = (self.all.len() as ObjectId, self.next_tick());
        self.all.push(Object {
            pool: pool.index as u32,
            address: block.address,
            size: block.size,
            requested: block.requested_or_size().clamp(1, block.size),
            stack: block.stack,
            start_ns: block.start_ns,
            life: tick..NEVER,
            pooled: pool.is_suballocator() || block.pool != NULL,
            segment,
            ..Object::default()
        });
        let fresh = || LiveObjects {
            key: PoolKey::of(self.rank, pool),
            first_ns: pool.first_ns,
            live: BTreeMap::new(),
        };
        let (end, guesses_before, unpatched_before) = (span.end, self.guesses, self.unpatched);
        let live = LiveObject { id, end, guesses_before, unpatched_before, ..Default::default() };
        let of_pool = self.live_by_pool.entry(pool.index as u32).or_insert_with(fresh);
        of_pool.live.insert(block.address, live);
    }
}

/// Whether two devices may be the same one.
pub fn may_be_one(a: Option<i64>, b: Option<i64>) -> bool {
    a == b || a.is_none() || b.is_none()
}

impl Observer for Objects {
    const NEEDS_PEAKS: bool = false;

    fn coming(&mut self, _: &PoolState, event: Event) {
        self.now_ns = event.time_ns();
    }

    fn allocated(&mut self, pool: &PoolState, block: &Block) {
        self.add(pool, block);
    }

    fn freed(&mut self, pool: &PoolState, block: &Block, time_ns: i64) {
        let of_pool = self.live_by_pool.get_mut(&(pool.index as u32));
        if let Some(live) = of_pool.and_then(|it| it.live.remove(&block.address)) {
            let tick = self.next_tick();
            self.retire(live, Some((tick, time_ns)));
        }
    }

    /// The program has done its part, and the block no longer counts as allocated.
    fn deferred(&mut self, pool: &PoolState, block: &Block) {
        self.freed(pool, block, self.now_ns);
    }

    fn resized(&mut self, pool: &PoolState, event: Event) {
        if pool.is_suballocator()
            && [word::SEGMENT_ALLOC, word::SEGMENT_MAP].contains(&event.action())
        {
            let size = event.bytes(col::size_bytes).unwrap_or(0);
            self.cover(pool.device, event.cell(col::address), size);
        }
    }
}
