//! Plays a script on one allocator.

use foldhash::HashSet;
use gpuscope_allocator::{
    Allocator, Binned, BlockId, Caching, Change, Config, Limits, Request, SegmentEvent, Ties,
};

use super::recorded::Capacity;
use super::script::{AllocRequest, DriverActivity, Op, Start};

/// One way to play a script.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Plan {
    pub config: Config,
    pub ties: Ties,
    pub role: Role,
    /// Whether it starts from the recorded blocks, and takes the recorded addresses.
    pub follows: bool,
    /// Whether a block is free as soon as the program lets go of it.
    pub prompt_frees: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// Meets the refusals that the recording met, and is scored on doing the same.
    Check,
    /// Stops at the first request that the recorded job got and it cannot serve.
    Trial(Capacity),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Outcome {
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    pub retries: u64,
    pub stopped_ns: Option<i64>,
    /// For each recorded failure that it reached, whether it served the request.
    pub served: Vec<bool>,
    /// Of the addresses, failures and segment events, how many there were, and how many differed.
    pub compared: u64,
    pub missed: u64,
}

pub(super) trait Play: Send {
    fn play(&mut self, ops: &[Op]);
    fn outcome(&self) -> Outcome;
}

impl Plan {
    pub fn player(&self) -> Box<dyn Play> {
        match &self.config {
            Config::PyTorch(settings) => self.on(Caching::new(settings.clone(), self.ties)),
            Config::Binned(bins) => self.on(Binned::new(*bins)),
        }
    }

    fn on(&self, allocator: impl Allocator + 'static) -> Box<dyn Play> {
        let limits = match self.role {
            Role::Check => Limits::default(),
            Role::Trial(capacity) => capacity.limits,
        };
        Box::new(Player {
            allocator,
            plan: self.clone(),
            limits,
            blocks: Vec::new(),
            pending: HashSet::default(),
            pending_bytes: 0,
            address: None,
            expected: Vec::new(),
            outcome: Outcome::default(),
        })
    }
}

struct Player<A> {
    allocator: A,
    plan: Plan,
    limits: Limits,
    /// By the slot of the recorded block.
    blocks: Vec<Option<BlockId>>,
    pending: HashSet<u32>,
    pending_bytes: u64,
    /// For the next request: where new memory came from, and all that the recording did.
    address: Option<u64>,
    expected: Vec<SegmentEvent>,
    outcome: Outcome,
}

impl<A: Allocator> Play for Player<A> {
    fn play(&mut self, ops: &[Op]) {
        for op in ops {
            if self.outcome.stopped_ns.is_some() {
                return;
            }
            match op {
                Op::Alloc(wanted) => self.alloc(wanted),
                Op::Free(slot) => self.free(*slot),
                other => self.other(other),
            }
        }
    }

    fn outcome(&self) -> Outcome {
        let usage = self.allocator.usage();
        Outcome {
            peak_reserved: usage.peak_reserved,
            retries: usage.retries,
            ..self.outcome.clone()
        }
    }
}

impl<A: Allocator> Player<A> {
    #[inline]
    fn checks(&self) -> bool {
        matches!(self.plan.role, Role::Check)
    }

    #[inline]
    fn alloc(&mut self, wanted: &AllocRequest) {
        let mut block = self.request(wanted);
        if self.checks() {
            if block.is_none() {
                block = self.request(wanted);
            }
            self.score(block.map(|block| self.allocator.address(block)) == Some(wanted.address));
        } else if block.is_none() {
            self.outcome.stopped_ns = Some(wanted.time_ns);
        }
        self.keep(wanted.slot, block);
    }

    #[inline]
    fn keep(&mut self, slot: u32, block: Option<BlockId>) {
        *crate::grown(&mut self.blocks, slot as usize) = block;
    }

    #[inline]
    fn request(&mut self, wanted: &AllocRequest) -> Option<BlockId> {
        // A binned allocator's blocks are the driver's own, so their addresses are the driver's.
        let binned = self.checks() && matches!(self.plan.config, Config::Binned(_));
        let request = Request {
            size: wanted.size,
            stream: wanted.stream,
            pool: wanted.pool,
            // A private pool is most often a graph's. If it is not, this errs towards failing.
            capturing: wanted.pool != 0 && !self.checks(),
            address: self.address.take().or(binned.then_some(wanted.address)),
        };
        let mut block = self.allocator.alloc(&request, self.limits);
        if block.is_none() && !request.capturing && !self.checks() && !self.pending.is_empty() {
            // Before it gives up, PyTorch waits for the streams that still use freed blocks.
            self.pending.clone().into_iter().for_each(|slot| self.free(slot));
            block = self.allocator.alloc(&request, self.limits);
        }
        self.note_peak();
        if !self.allocator.log().is_empty() || !self.expected.is_empty() {
            self.compare_activity(!binned);
        }
        if self.checks() {
            self.limits = Limits::default();
        }
        block
    }

    #[inline]
    fn note_peak(&mut self) {
        let allocated = self.allocator.usage().allocated - self.pending_bytes;
        self.outcome.peak_allocated = self.outcome.peak_allocated.max(allocated);
    }

    #[inline]
    fn free(&mut self, slot: u32) {
        if let Some(block) = self.blocks.get_mut(slot as usize).and_then(Option::take) {
            if self.pending_bytes > 0 && self.pending.remove(&slot) {
                self.pending_bytes -= self.allocator.size(block);
            }
            self.allocator.free(block);
        }
    }

    #[inline]
    fn score(&mut self, matched: bool) {
        self.outcome.compared += 1;
        self.outcome.missed += u64::from(!matched);
    }

    /// Streams are released in an order that depends on their handles, so order is not compared.
    #[cold]
    fn compare_activity(&mut self, counts: bool) {
        let (mut expected, checks) = (std::mem::take(&mut self.expected), self.checks());
        let found = self.allocator.log();
        if checks && counts {
            expected.sort_unstable();
            let matched =
                found.iter().filter(|event| expected.binary_search(event).is_ok()).count();
            let compared = found.len().max(expected.len());
            self.outcome.compared += compared as u64;
            self.outcome.missed += (compared - matched) as u64;
        }
        found.clear();
    }

    #[inline(never)]
    fn other(&mut self, op: &Op) {
        match op {
            Op::Alloc(_) | Op::Free(_) => unreachable!("`play` handles these"),
            Op::Fail(wanted) => {
                // What the job would have done with the block is not known, so it goes at once.
                let block = self.request(wanted);
                self.outcome.served.push(block.is_some());
                self.score(block.is_none());
                block.into_iter().for_each(|block| self.allocator.free(block));
            }
            Op::Defer(slot) if self.plan.prompt_frees => self.free(*slot),
            Op::Defer(slot) => {
                if let Some(&Some(block)) = self.blocks.get(*slot as usize)
                    && self.pending.insert(*slot)
                {
                    self.pending_bytes += self.allocator.size(block);
                }
            }
            Op::DriverActivity(activity) => self.expect(activity),
            Op::EmptyCache(activity) => {
                self.expect(activity);
                self.allocator.empty_cache();
                self.compare_activity(matches!(self.plan.config, Config::PyTorch(_)));
            }
            Op::ClosePool(pool) => self.allocator.close_pool(*pool),
            Op::Start(start) => self.start(start),
            &Op::Hold(size) => _ = self.request(&AllocRequest { size, ..AllocRequest::default() }),
        }
    }

    fn expect(&mut self, activity: &DriverActivity) {
        match self.plan.role {
            Role::Check => {
                self.limits = activity.limits;
                self.expected.clone_from(&activity.events);
            }
            Role::Trial(Capacity { limits, yields: true, .. }) => {
                let raised = |limit: Option<u64>| limit.map(|limit| limit.max(activity.allowed));
                self.limits = Limits { cap: raised(limits.cap), device: raised(limits.device) };
            }
            Role::Trial(_) => {}
        }
        let mut events = activity.events.iter();
        let growth = events.find(|event| matches!(event.change, Change::Alloc | Change::Map));
        self.address = growth.filter(|_| self.plan.follows).map(|event| event.address);
    }

    /// Under other settings the blocks would lie elsewhere, so they are asked for again.
    /// A private pool stays as it is: a graph needs even its free blocks, whatever the settings.
    fn start(&mut self, start: &Start) {
        for &(segment, stream, pool, small) in &start.segments {
            if self.plan.follows || pool != 0 {
                self.allocator.adopt_segment(segment, stream, pool, small);
            }
        }
        let mut unplaced = Vec::new();
        for (wanted, size) in &start.blocks {
            match self.allocator.adopt_block(wanted.address, *size) {
                None => unplaced.push(wanted),
                block => self.keep(wanted.slot, block),
            }
        }
        self.note_peak();
        unplaced.into_iter().for_each(|wanted| self.alloc(wanted));
    }
}
