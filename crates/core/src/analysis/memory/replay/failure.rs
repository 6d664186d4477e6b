//! The state of a pool when a request failed, and the cause that follows from it.

use foldhash::HashMap;
use gpuscope_allocator::Settings;
use gpuscope_format::NULL;
use gpuscope_format::schema::memory_events::col;

use super::super::sites::Sites;
use super::super::state::{Event, Levels, PoolState, Region};
use super::recorded::Recorded;
use super::script::or_zero;

/// How many call sites a failure's advice names.
const SITES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    Capacity,
    Fragmentation,
    OtherPool,
    OutsideAllocator,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Cause::Capacity => "capacity",
            Cause::Fragmentation => "fragmentation",
            Cause::OtherPool => "other_pool",
            Cause::OutsideAllocator => "outside_allocator",
        }
    }
}

/// Bytes by the stack that stands for them, the most first.
pub(super) type BytesByStack = Vec<(i64, i64)>;

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub time_ns: i64,
    pub request: i64,
    pub stream: i64,
    pub pool: i64,
    pub stack: i64,
    pub levels: Levels,
    /// How many requests had succeeded before it.
    pub allocations: i64,
    /// Cached bytes: all of them, those of the request's pool and stream, and their longest run.
    pub all_free: i64,
    pub own_free: i64,
    pub largest_free: Option<i64>,
    pub device_free: Option<i64>,
    /// What the driver would have had to give.
    pub needed: i64,
    /// Whether the process's own cap refused it, and not the device.
    pub capped: bool,
    pub holders: BytesByStack,
    pub pinners: BytesByStack,
}

impl Failure {
    pub fn new(
        pool: &PoolState,
        event: Event,
        recorded: &Recorded,
        sites: Option<&Sites>,
    ) -> Failure {
        // A request that fails can be of any size.
        let sizes = [col::size_bytes, col::requested_bytes].map(|column| event.cell(column));
        let request = sizes.into_iter().find(|&size| size >= 0).unwrap_or(0);
        let (stream, pool_id) = (event.cell(col::stream), event.cell(col::pool));
        let serves = |region: &&Region| {
            let own = &region.segment;
            (stream == NULL || own.stream == NULL || stream == own.stream)
                && or_zero(pool_id) == or_zero(own.pool)
                && region.small.is_none_or(|small| small == Settings::is_small(request as u64))
        };
        let regions = pool.regions();
        let gaps = || regions.iter().filter(serves).flat_map(Region::gaps);
        // The allocator's totals on this event are newer than the pool's.
        let mut levels = pool.levels();
        levels.allocated = event.bytes(col::total_allocated_bytes).unwrap_or(levels.allocated);
        levels.reserved = event.bytes(col::total_reserved_bytes).unwrap_or(levels.reserved);
        let all_free = (levels.reserved - levels.allocated - pool.pending).max(0);
        let hidden = regions.is_empty() && all_free > 0;

        let needed = recorded.needed(request as u64) as i64;
        let device_free = event.bytes(col::device_free_bytes);
        let over_cap = recorded.cap.is_some_and(|cap| levels.reserved as u64 + needed as u64 > cap);
        let top_stacks = |shares: &mut dyn Iterator<Item = (i64, i64)>| {
            sites.map_or(Vec::new(), |sites| top_stacks(sites, recorded.key.rank, shares))
        };
        let mut pins = regions.iter().flat_map(|region| {
            let share = region.pinned_per_block();
            region.blocks().map(move |block| (block.stack, share))
        });
        Failure {
            time_ns: event.time_ns(),
            request,
            stream,
            pool: pool_id,
            stack: event.cell(col::stack),
            levels,
            allocations: pool.allocations,
            all_free,
            own_free: if hidden { all_free } else { gaps().sum::<i64>().min(all_free) },
            largest_free: (!hidden).then(|| gaps().max().unwrap_or(0)),
            device_free,
            needed,
            capped: over_cap || device_free.is_some_and(|free| free >= needed),
            holders: top_stacks(&mut pool.blocks().iter().map(|block| (block.stack, block.size))),
            pinners: top_stacks(&mut pins),
        }
    }

    /// The most that the allocator could have held, if it was the device that was full.
    pub fn device_limit(&self) -> Option<u64> {
        (!self.capped).then(|| (self.levels.reserved + self.device_free.unwrap_or(0)) as u64)
    }

    /// `room` is what the allocator could hold with the device to itself, and `limit` what it
    /// could hold then. `replay_fits` says that a replay served the request within that limit.
    pub fn cause(&self, room: Option<u64>, limit: Option<i64>, replay_fits: bool) -> Cause {
        // No process has all of a device: its context takes some, and is no one else's doing.
        let usable = room.map(|room| room - (room / 50).min(1 << 30));
        let wanted = self.levels.reserved as u64 + self.needed as u64;
        let unreserved = limit.map_or(0, |limit| (limit - self.levels.reserved).max(0));
        let suffices = |cached: i64, more: i64| cached > 0 && cached >= self.request - more;
        let other_free = self.all_free - self.own_free;
        if self.request > 0 && suffices(self.own_free, 0) {
            Cause::Fragmentation
        } else if self.request > 0 && suffices(self.all_free, 0) {
            Cause::OtherPool
        } else if !self.capped && usable.is_some_and(|usable| wanted <= usable) {
            Cause::OutsideAllocator
        } else if self.request == 0 || !replay_fits && !suffices(self.all_free, unreserved) {
            Cause::Capacity
        } else if other_free > self.own_free {
            Cause::OtherPool
        } else {
            Cause::Fragmentation
        }
    }
}

/// Adds up bytes by stack for the call sites that have the most.
fn top_stacks(sites: &Sites, rank: i64, shares: impl Iterator<Item = (i64, i64)>) -> BytesByStack {
    let mut totals = HashMap::default();
    for (stack, bytes) in shares.filter(|&(_, bytes)| bytes > 0) {
        totals.entry(sites.get(rank, stack).map(|site| site.frames())).or_insert((stack, 0)).1 +=
            bytes;
    }
    let mut totals: BytesByStack = totals.into_values().collect();
    totals.sort_by_key(|&(stack, bytes)| (-bytes, stack));
    totals.truncate(SITES);
    totals
}
