//! Turns a pool's events into what the program asked for, apart from what its allocator did.

use gpuscope_allocator::{Change, Limits, SMALL_SEGMENT, SegmentEvent, Settings};
use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{NULL, word};

use super::super::sites::Sites;
use super::super::state::{Block, Event, PoolState};
use super::failure::Failure;
use super::recorded::Recorded;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AllocRequest {
    pub slot: u32,
    pub time_ns: i64,
    pub size: u64,
    pub stream: i64,
    pub pool: i64,
    /// Where the recorded allocator put it.
    pub address: u64,
}

/// What the recorded allocator did with the driver, for one request or one `empty_cache()`.
#[derive(Debug, Default)]
pub(super) struct DriverActivity {
    pub events: Vec<SegmentEvent>,
    /// What it was then shown to be allowed to hold.
    pub allowed: u64,
    /// Limits that would have made it act so.
    pub limits: Limits,
}

/// The segments and blocks that a history found in place.
#[derive(Debug, Default)]
pub(super) struct Start {
    /// Each with its stream, its pool and whether it is of the small pool.
    pub segments: Vec<(SegmentEvent, i64, i64, bool)>,
    /// Each with its block's size.
    pub blocks: Vec<(AllocRequest, u64)>,
}

#[derive(Debug)]
pub(super) enum Op {
    Alloc(AllocRequest),
    /// A request that the recorded allocator refused.
    Fail(AllocRequest),
    /// The program let go of the block in this slot, but it is not free yet.
    Defer(u32),
    Free(u32),
    /// It belongs to the next request.
    DriverActivity(Box<DriverActivity>),
    EmptyCache(Box<DriverActivity>),
    ClosePool(i64),
    Start(Box<Start>),
    /// Bytes that were allocated before the trace, in blocks of which nothing is known.
    Hold(u64),
}

/// What a pass shows about the job and its limits.
#[derive(Clone, Debug, Default)]
pub(super) struct ObservedLimits {
    pub failures: Vec<Failure>,
    /// The most that the allocator was allowed. Any constant limit is at least this.
    pub allowed: u64,
    /// The least that it seems to have been refused, judging by its releases.
    pub refused: Option<u64>,
    pub deferred_frees: bool,
}

impl ObservedLimits {
    /// The least that the allocator could hold when the device was full.
    pub fn full_at(&self) -> Option<u64> {
        self.failures.iter().filter_map(Failure::device_limit).min()
    }
}

pub(super) struct Script<'a> {
    pub ops: Vec<Op>,
    pub observed: ObservedLimits,
    pub recorded: Recorded,
    /// With them, each failure is given its call sites.
    sites: Option<&'a Sites>,
    /// Whether the events so far only restate what was in place.
    restating: bool,
    /// The segment events since the last request, and the reserved bytes before them.
    waiting: Vec<SegmentEvent>,
    reserved_before: u64,
    release_stack: i64,
    /// The stream and size of each of those that is a release.
    released: Vec<(i64, u64)>,
    /// What an earlier pass found of `ObservedLimits::full_at`.
    full_at: Option<u64>,
    started: bool,
}

fn request_of(block: &Block) -> AllocRequest {
    AllocRequest {
        slot: block.slot,
        time_ns: block.start_ns,
        size: block.requested_or_size() as u64,
        stream: or_zero(block.stream),
        pool: or_zero(block.pool),
        address: block.address as u64,
    }
}

pub(super) fn or_zero(cell: i64) -> i64 {
    if cell == NULL { 0 } else { cell }
}

fn is_release(event: &SegmentEvent) -> bool {
    matches!(event.change, Change::Free | Change::Unmap)
}

impl<'a> Script<'a> {
    /// An earlier pass, if there was one, knows of limits that show only later.
    pub fn new(recorded: Recorded, sites: Option<&'a Sites>, earlier: &ObservedLimits) -> Self {
        Script {
            ops: Vec::new(),
            observed: ObservedLimits { allowed: earlier.allowed, ..ObservedLimits::default() },
            restating: recorded.starts_mid_run,
            recorded,
            sites,
            waiting: Vec::new(),
            reserved_before: 0,
            release_stack: NULL,
            released: Vec::new(),
            full_at: earlier.full_at(),
            started: false,
        }
    }

    #[inline]
    pub fn coming(&mut self, pool: &PoolState, event: Event) {
        if !self.started {
            self.start(pool, Some(event));
        }
    }

    #[cold]
    fn start(&mut self, pool: &PoolState, event: Option<Event>) {
        if !self.restating {
            self.started = true;
            let before = event.and_then(|event| {
                let (total, size) = (col::total_allocated_bytes, col::size_bytes);
                let size = event.bytes(size).filter(|_| event.action() == word::ALLOC);
                Some(event.bytes(total)? - size.unwrap_or(0))
            });
            self.ops.extend(before.filter(|&bytes| bytes > 0).map(|bytes| Op::Hold(bytes as u64)));
        } else if event.is_none_or(|event| event.time_ns() > pool.first_ns) {
            (self.started, self.restating) = (true, false);
            let segments = pool.regions().into_iter().map(|region| {
                let own = region.segment;
                let change = if own.expandable { Change::Map } else { Change::Alloc };
                let (address, size) = (own.address as u64, own.size as u64);
                let event = SegmentEvent { change, address, size };
                (event, or_zero(own.stream), or_zero(own.pool), region.small == Some(true))
            });
            let blocks =
                pool.blocks().into_iter().map(|block| (request_of(&block), block.size as u64));
            let start = Start { segments: segments.collect(), blocks: blocks.collect() };
            self.ops.push(Op::Start(Box::new(start)));
            self.reserved_before = pool.levels().reserved as u64;
            self.observed.allowed = self.observed.allowed.max(self.reserved_before);
        }
    }

    #[inline]
    pub fn allocated(&mut self, pool: &PoolState, block: &Block) {
        if self.restating {
            return;
        }
        let wanted = request_of(block);
        if !self.waiting.is_empty() {
            self.attach_activity(pool, &wanted, block.stack, None);
        }
        self.ops.push(Op::Alloc(wanted));
    }

    #[inline]
    pub fn freed(&mut self, pool: &PoolState, block: &Block) {
        if self.restating {
            return;
        }
        // Pending frees complete in the middle of making room, so they do not end it.
        if !self.waiting.is_empty() && !block.pending {
            self.empty_cache(pool);
        }
        self.ops.push(Op::Free(block.slot));
    }

    pub fn deferred(&mut self, block: &Block) {
        self.observed.deferred_frees = true;
        if !self.restating {
            self.ops.push(Op::Defer(block.slot));
        }
    }

    pub fn failed(&mut self, pool: &PoolState, event: Event) {
        let failure = Failure::new(pool, event, &self.recorded, self.sites);
        let wanted = AllocRequest {
            time_ns: failure.time_ns,
            size: event.bytes(col::requested_bytes).unwrap_or(failure.request) as u64,
            stream: or_zero(failure.stream),
            pool: or_zero(failure.pool),
            ..AllocRequest::default()
        };
        self.attach_activity(pool, &wanted, failure.stack, Some(&failure));
        self.ops.push(Op::Fail(wanted));
        self.observed.failures.push(failure);
    }

    /// A private pool gives memory back only once it has no owner.
    pub fn releasing(&mut self, pool: i64) {
        if or_zero(pool) != 0 {
            self.ops.push(Op::ClosePool(pool));
        }
    }

    pub fn resized(&mut self, event: Event) {
        let change = match event.action() {
            _ if self.restating => return,
            word::SEGMENT_ALLOC => Change::Alloc,
            word::SEGMENT_FREE => Change::Free,
            word::SEGMENT_MAP => Change::Map,
            _ => Change::Unmap,
        };
        let size = event.bytes(col::size_bytes).unwrap_or(0) as u64;
        let found = SegmentEvent { change, address: event.cell(col::address) as u64, size };
        if is_release(&found) {
            self.release_stack = event.cell(col::stack);
            self.released.push((or_zero(event.cell(col::stream)), size));
        }
        self.waiting.push(found);
    }

    pub fn finish(&mut self, pool: &PoolState) {
        if self.restating {
            self.start(pool, None);
        }
        self.empty_cache(pool);
    }

    /// Takes the waiting releases for a call of `empty_cache()`.
    #[cold]
    fn empty_cache(&mut self, pool: &PoolState) {
        let events: Vec<_> = self.waiting.extract_if(.., |event| is_release(event)).collect();
        self.released.clear();
        if !events.is_empty() {
            let grown: u64 = self.waiting.iter().map(|event| event.size).sum();
            self.reserved_before = (pool.levels().reserved as u64).saturating_sub(grown);
            let allowed = self.reserved_before;
            let activity = DriverActivity { events, allowed, limits: Limits::default() };
            self.ops.push(Op::EmptyCache(Box::new(activity)));
        }
    }

    /// What the allocator cannot have been refused below.
    fn limit(&self) -> u64 {
        let recorded = &self.recorded;
        // The context and other libraries pass some of a device, and rarely more than this.
        let device = recorded.device_bytes.map(|bytes| bytes - bytes / 5);
        let device = self.full_at.or(device.filter(|_| recorded.records_caps));
        let device = device.map(|bytes| bytes.max(self.observed.allowed));
        recorded.cap.into_iter().chain(device).min().unwrap_or(self.observed.allowed)
    }

    /// Whether the request could have had memory that was released just before it.
    fn would_have_served(&self, wanted: &AllocRequest) -> bool {
        let Some(settings) = self.recorded.settings() else { return false };
        let size = settings.round(wanted.size);
        self.released.iter().any(|&(stream, released)| {
            (stream, wanted.pool) == (wanted.stream, 0)
                && (size..settings.max_split_size).contains(&released)
                && Settings::is_small(size) == (released <= SMALL_SEGMENT)
        })
    }

    /// Attributes the waiting events to a request.
    ///
    /// Releases before it are either the allocator making room, which another might not need
    /// to, or the program's own `empty_cache()`, which every replay must repeat.
    #[cold]
    fn attach_activity(
        &mut self,
        pool: &PoolState,
        wanted: &AllocRequest,
        stack: i64,
        failure: Option<&Failure>,
    ) {
        let recorded = &self.recorded;
        let needed = recorded.needed(wanted.size);
        let reserved = pool.levels().reserved as u64;
        let growth = self.waiting.iter().filter(|event| !is_release(event));
        let grown: u64 = growth.map(|event| event.size).sum();
        let total = self.reserved_before.saturating_add(needed);
        let same_call =
            self.release_stack == stack || recorded.records_caps && self.release_stack == NULL;
        let forced =
            !self.released.is_empty() && grown > 0 && same_call && !self.would_have_served(wanted);
        let collected = recorded.collects_above().is_some_and(|level| self.reserved_before > level);
        let under_pressure = failure.is_some() || forced && total > self.limit();
        let mut limits = Limits { cap: recorded.collects_above().and(recorded.cap), device: None };
        if !(under_pressure || forced && collected) {
            self.empty_cache(pool);
        }

        // A cap is tested before any page is mapped. A full device may give some pages first.
        let mapped_first = self.waiting.first().is_some_and(|event| !is_release(event));
        let tested = reserved.saturating_sub(grown).saturating_add(needed);
        if under_pressure && mapped_first {
            let first = self.waiting.iter().take_while(|event| !is_release(event));
            let most = self.reserved_before + first.map(|event| event.size).sum::<u64>();
            limits.device = Some(most.max(reserved));
        } else if under_pressure && limits.cap.is_none_or(|cap| total <= cap) {
            limits.cap = Some(tested - u64::from(failure.is_some()).min(tested));
        }
        let allowed = match failure {
            Some(failure) => failure.device_limit().unwrap_or(reserved),
            None if grown > 0 && !(under_pressure && mapped_first) => reserved.max(tested),
            None => reserved,
        };
        if failure.is_none() {
            self.observed.allowed = self.observed.allowed.max(allowed);
            let refused = self.observed.refused.into_iter().chain(under_pressure.then_some(total));
            self.observed.refused = refused.min();
        }
        let events = std::mem::take(&mut self.waiting);
        self.released.clear();
        self.ops.push(Op::DriverActivity(Box::new(DriverActivity { events, allowed, limits })));
        self.reserved_before = reserved;
    }
}
