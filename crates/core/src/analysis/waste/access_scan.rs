//! One pass over a rank: its operations in their order, and the uses of each object.

use foldhash::HashMap;
use gpuscope_format::schema::memory_events::col;
use gpuscope_format::schema::{diagnostics, operations};
use gpuscope_format::{NULL, StrId, word};

use super::objects::{CompactionPoint, LiveObject, NEVER, Object, ObjectId, Objects, PriorAccess};
use super::operations::{ObjectAccess, Operation, Operations, span_of};
use super::order::{OpId, Order, Tick};
use crate::analysis::memory::state::{Moment, Walk};
use crate::analysis::memory::{cut_short, ends_early};
use crate::{Result, Trace};

/// The pass stops once its records take this much, or at this many streams that are not done.
const MOST_BYTES: usize = 256 << 20;
const MOST_STREAMS: usize = 1 << 10;
/// An object forgets its oldest access past this many. That can only hide findings.
const MOST_PRIOR_ACCESSES: usize = 64;

pub struct AccessScan {
    pub order: Order,
    pub objects: Objects,
    /// For each pool, the most bytes that one kernel touched, and its name.
    pub largest_working_set: HashMap<u32, (i64, StrId)>,
    /// Where the pass stopped, if it met a limit or the recorder lost sight of the job.
    pub stopped_ns: Option<i64>,
    /// The run goes on past what was read, so objects that are still live have more uses.
    goes_on: bool,
    /// So it would have, had the recording not ended.
    cut_short: bool,
    /// That of `record --accesses`, if it is known.
    level: Option<StrId>,
    /// The tick of the first operation, and the time of the latest.
    first_tick: Tick,
    latest_ns: i64,
    touches: Vec<(ObjectId, ObjectAccess)>,
}

/// Bounds the records. Each time that they have grown by `window_bytes`, it compacts all that
/// came before the interval, so what is compacted always has an interval of hindsight.
pub struct Compactor<'a> {
    window_bytes: usize,
    due_bytes: usize,
    start: Option<CompactionPoint>,
    /// Takes what it needs from before a compaction, and gives the operations that it refers to.
    compact: &'a mut dyn FnMut(&AccessScan, CompactionPoint) -> Vec<OpId>,
}

impl<'a> Compactor<'a> {
    pub fn new(
        window_bytes: usize,
        compact: &'a mut dyn FnMut(&AccessScan, CompactionPoint) -> Vec<OpId>,
    ) -> Self {
        Compactor { window_bytes, due_bytes: window_bytes, start: None, compact }
    }

    fn run(&mut self, scan: &mut AccessScan, trace: &Trace) -> Result<()> {
        if let Some(cut) = self.start.replace(scan.objects.cut(&scan.order)) {
            scan.mark_restated(trace)?;
            let mut needed = (self.compact)(scan, cut);
            needed.extend(scan.objects.forget(&scan.order, cut));
            scan.order.forget(cut.op, needed);
        }
        self.due_bytes = scan.bytes().saturating_add(self.window_bytes);
        Ok(())
    }
}

/// Whether operations stopped being recorded before the selection ends. A pool's blocks go on.
fn recording_ended(trace: &Trace, rank: i64) -> Result<bool> {
    let last = trace.whole().scan(operations::TABLE, &[]).rank(rank).span();
    let says_so = |(of, row): &(i64, diagnostics::Row)| {
        *of == rank && trace.strings().get(row.code) == "accesses-ended"
    };
    let none_later = last.is_none_or(|(_, last_ns)| last_ns < trace.window().end_ns);
    Ok(none_later && trace.whole().records()?.iter().any(says_so))
}

impl AccessScan {
    /// It has what `compactor` was not given.
    pub fn of(trace: &Trace, rank: i64, mut compactor: Compactor) -> Result<AccessScan> {
        let level = trace.whole().metadata("accesses")?.into_iter().find(|(of, _)| *of == rank);
        let mut scan = AccessScan {
            order: Order::default(),
            objects: Objects::new(rank),
            largest_working_set: HashMap::default(),
            stopped_ns: None,
            goes_on: ends_early(trace),
            cut_short: cut_short(trace, rank)?,
            level: level.and_then(|(_, row)| row.value),
            first_tick: NEVER,
            latest_ns: trace.span().map_or(0, |(start_ns, _)| start_ns),
            touches: Vec::new(),
        };
        let mut walk = Walk::in_window(trace, rank, &[col::stack])?;
        scan.inherit(&walk);
        let mut work = Operations::new(trace, rank, trace.window());
        while let Some(operation) = work.advance()? {
            if !scan.catch_up(
                trace,
                &mut walk,
                Moment::after(operation.row.time_ns),
                &mut compactor,
            )? {
                break;
            }
            if operation.is_work() {
                scan.add(operation)
            } else {
                scan.order.synchronize(&operation.row)
            }
        }
        let ended = scan.stopped_ns.is_none() && recording_ended(trace, rank)?;
        if ended {
            scan.stop(&walk);
        }
        scan.catch_up(trace, &mut walk, Moment::END, &mut compactor)?;
        scan.objects.finish();
        scan.mark_restated(trace)?;
        for object in scan.objects.all.iter_mut().filter(|_| scan.cut_short) {
            object.likely |= object.end_ns.is_none();
        }
        let message = "objects were in hand when the search for waste met its limit, and stopped. \
                       Select a later span of time for the rest";
        let count = scan.stopped_ns.filter(|_| !ended).map_or(0, |_| scan.objects.all.len().max(1));
        trace.note(word::WARNING, rank, "waste-limit", count as i64, message);
        Ok(scan)
    }

    fn bytes(&self) -> usize {
        self.order.bytes() + self.objects.bytes()
    }

    fn stop(&mut self, walk: &Walk) {
        (self.stopped_ns, self.goes_on) = (Some(self.latest_ns.max(walk.now().time_ns)), true);
    }

    /// Takes in what is live at the start of the window.
    fn inherit(&mut self, walk: &Walk) {
        for pool in walk.pools() {
            pool.blocks().iter().for_each(|block| self.objects.add(pool, block));
        }
        for pool in walk.pools().iter().filter(|pool| pool.is_suballocator()) {
            for region in pool.regions() {
                self.objects.cover(pool.device, region.segment.address, region.segment.size);
            }
        }
        self.objects.all.iter_mut().for_each(|object| object.inherited = true);
    }

    /// Applies the memory events up to a moment. False once a limit is met.
    fn catch_up(
        &mut self,
        trace: &Trace,
        walk: &mut Walk,
        until: Moment,
        compactor: &mut Compactor,
    ) -> Result<bool> {
        while self.stopped_ns.is_none() {
            let bytes = self.bytes();
            if bytes > compactor.due_bytes {
                compactor.run(self, trace)?;
            } else if bytes > MOST_BYTES || self.order.stream_count() > MOST_STREAMS {
                self.stop(walk);
            } else if !walk.step(until, &mut self.objects)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A recording that began late lacks the first uses of what it found in place.
    fn mark_restated(&mut self, trace: &Trace) -> Result<()> {
        let mut restated = HashMap::default();
        for (&pool, it) in &self.objects.live_by_pool {
            restated.insert(pool, it.key.starts_mid_run(trace)?.then_some(it.first_ns));
        }
        for object in self.objects.all.iter_mut().filter(|it| it.life.start < self.first_tick) {
            object.inherited |= restated[&object.pool]
                .is_some_and(|first_ns| object.stack == NULL || object.start_ns == first_ns);
        }
        Ok(())
    }

    /// Whether its last use is among those that were read.
    pub fn saw_end(&self, object: &Object) -> bool {
        object.end_ns.is_some() || !self.goes_on && !self.cut_short
    }

    /// Whether nothing used it in all that was recorded of its life.
    pub fn never_used(&self, object: &Object) -> bool {
        let all_read = !object.inherited && (object.end_ns.is_some() || !self.goes_on);
        object.uses.is_empty() && all_read && !object.unwatched
    }

    fn live(objects: &mut Objects, id: ObjectId) -> (&mut Object, &mut LiveObject) {
        let object = &mut objects.all[id as usize];
        let of_pool = objects.live_by_pool.get_mut(&object.pool);
        let live = of_pool.and_then(|it| it.live.get_mut(&object.address));
        (object, live.expect("only live objects are found"))
    }

    fn add(&mut self, operation: &Operation) {
        let mut touches = std::mem::take(&mut self.touches);
        touches.clear();
        for span in &operation.spans {
            self.objects.find(&span_of(span), span.device.or(operation.row.device), |id| {
                let object = &self.objects.all[id as usize];
                touches
                    .extend(ObjectAccess::of(span, object.address, object.size).map(|t| (id, t)));
            });
        }
        touches.sort_by_key(|(id, _)| *id);
        let by_object = || touches.chunk_by(|a, b| a.0 == b.0);

        let (stream, op) = (self.order.enter(&operation.row), self.order.next());
        by_object().for_each(|run| self.claim(stream, op, run));
        let tick = self.objects.next_tick();
        self.order.issue(stream, &operation.row, tick);
        (self.first_tick, self.latest_ns) = (self.first_tick.min(tick), operation.row.time_ns);

        let sampled = self.level.is_none_or(|level| level == word::ADDRESSES);
        let (mut working_set, mut own) = (HashMap::<u32, i64>::default(), Vec::new());
        for run in by_object() {
            own.clear();
            own.extend(run.iter().map(|(_, touch)| touch.clone()));
            let (object, live) = AccessScan::live(&mut self.objects, run[0].0);
            object.add_use(&self.order, op);
            object.named = true;
            let touched = live.parts.add(op, operation, &own, sampled);
            *working_set.entry(object.pool).or_default() += touched.unwrap_or(object.size);
            self.objects.uses += 1;
        }
        for (pool, bytes) in working_set.into_iter().filter(|_| operation.row.kind == word::KERNEL)
        {
            let name = self.order.op(op).name;
            let most = self.largest_working_set.entry(pool).or_insert((bytes, name));
            if bytes > most.0 {
                *most = (bytes, name);
            }
        }
        match operation.row.observed {
            Some(word::ARGS) => {
                self.objects.guesses += 1;
                let deeper = self.level.is_some_and(|level| level != word::ARGS);
                self.objects.unpatched += u64::from(deeper);
            }
            Some(word::NONE) => self.touch_all(op),
            _ => {}
        }
        self.touches = touches;
    }

    /// An operation that was not observed may have used anything.
    fn touch_all(&mut self, op: OpId) {
        let Objects { all, live_by_pool, uses, .. } = &mut self.objects;
        for live in live_by_pool.values_mut().flat_map(|it| it.live.values_mut()) {
            let object = &mut all[live.id as usize];
            live.parts.obscure();
            if !object.segment && object.uses.last() != Some(&op) {
                object.add_use(&self.order, op);
                *uses += 1;
            }
        }
    }

    /// Orders the coming operation after those that it conflicts with in one object.
    fn claim(&mut self, stream: usize, op: OpId, touches: &[(ObjectId, ObjectAccess)]) {
        let claim = |writes: bool| {
            let alike =
                touches.iter().map(|(_, t)| t).filter(|t| (t.mode == word::WRITE) == writes);
            let single = |t: &ObjectAccess| PriorAccess {
                op,
                bytes: t.bytes.clone(),
                writes,
                exact: t.density >= Some(1.0),
            };
            alike.map(single).reduce(|a, b| {
                let bytes = a.bytes.start.min(b.bytes.start)..a.bytes.end.max(b.bytes.end);
                let exact = a.exact && b.exact && a.bytes.end == b.bytes.start;
                PriorAccess { bytes, exact, ..a }
            })
        };
        let new: Vec<_> = [false, true].into_iter().filter_map(claim).collect();
        let (order, mut guessed) = (&mut self.order, false);
        let (object, live) = AccessScan::live(&mut self.objects, touches[0].0);
        let whole = |claim: &PriorAccess| {
            claim.exact && claim.bytes.end - claim.bytes.start >= object.requested
        };
        for new in &new {
            for old in live.prior_accesses.iter().rev().filter(|old| old.writes || new.writes) {
                if old.bytes.start < new.bytes.end && new.bytes.start < old.bytes.end {
                    // Two streams may just as well have touched different parts of it.
                    let certain = old.exact && new.exact || whole(old) || whole(new);
                    guessed |= order.depend(stream, old.op) && !certain;
                }
            }
            live.prior_accesses.retain(|old| {
                let covered = new.bytes.start <= old.bytes.start && old.bytes.end <= new.bytes.end;
                !covered || !new.writes && (old.writes || order.stream_of(old.op) != stream)
            });
        }
        live.prior_accesses.extend(new);
        live.prior_accesses.drain(..live.prior_accesses.len().saturating_sub(MOST_PRIOR_ACCESSES));
        self.objects.guesses += u64::from(guessed);
    }
}
