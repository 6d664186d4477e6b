//! One pass over a rank: its operations in their order, and the uses of each object.

use foldhash::HashMap;
use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{NULL, StrId, word};

use super::super::state::{Moment, Walk};
use super::objects::{Claim, Live, NEVER, Object, ObjectId, Objects};
use super::order::{OpId, Order, Tick};
use super::work::{Step, Touch, Work, span_of};
use crate::{Result, Trace};

/// The pass stops once its records would take this much, or at this many streams.
const MOST_BYTES: usize = 256 << 20;
const MOST_STREAMS: usize = 1 << 10;
/// An object forgets its oldest claim past this many. That can only hide findings.
const MOST_CLAIMS: usize = 64;

pub struct Study {
    pub order: Order,
    pub objects: Objects,
    /// For each space, the most bytes that one kernel touched, and its name.
    pub hungriest: HashMap<u32, (i64, StrId)>,
    /// Where the pass stopped, if it met a limit.
    pub stopped_ns: Option<i64>,
    /// The run goes on past what was read, so objects that are still live have more uses.
    goes_on: bool,
    /// So it would have, had the recording not ended.
    cut_short: bool,
    /// That of `record --accesses`, if it is known.
    level: Option<StrId>,
    /// The kernels that are known only by their arguments, though the level is a deeper one.
    unpatched: Vec<Tick>,
    touches: Vec<(ObjectId, Touch)>,
}

/// Whether the selection ends before the trace does.
pub fn ends_early(trace: &Trace) -> bool {
    trace.whole().span().is_some_and(|(_, last_ns)| trace.window().end_ns <= last_ns)
}

impl Study {
    pub fn of(trace: &Trace, rank: i64) -> Result<Study> {
        let level = trace.whole().metadata("accesses")?.into_iter().find(|(of, _)| *of == rank);
        let mut study = Study {
            order: Order::default(),
            objects: Objects::new(rank),
            hungriest: HashMap::default(),
            stopped_ns: None,
            goes_on: ends_early(trace),
            cut_short: super::cut_short(trace, rank)?,
            level: level.and_then(|(_, row)| row.value),
            unpatched: Vec::new(),
            touches: Vec::new(),
        };
        let mut walk = Walk::in_window(trace, rank, &[col::stack])?;
        study.inherit(&walk);
        let mut work = Work::new(trace, rank, trace.window());
        while let Some(step) = work.advance()? {
            if !study.catch_up(&mut walk, Moment::after(step.row.time_ns))? {
                break;
            }
            if step.is_work() { study.add(step) } else { study.order.synchronize(&step.row) }
        }
        study.catch_up(&mut walk, Moment::END)?;
        study.objects.finish();
        study.mark_doubts(trace)?;
        let message = "objects were searched for waste, which is as many as fit the memory for it. \
                       Select a later span of time for the rest";
        let count = study.stopped_ns.map_or(0, |_| study.objects.all.len().max(1));
        trace.note(word::WARNING, rank, "waste-limit", count as i64, message);
        Ok(study)
    }

    /// Takes in what is live at the start of the window.
    fn inherit(&mut self, walk: &Walk) {
        for space in walk.spaces() {
            space.blocks().iter().for_each(|block| self.objects.add(space, block));
        }
        for space in walk.spaces().iter().filter(|space| space.is_pool()) {
            for region in space.regions() {
                self.objects.cover(space.device, region.segment.address, region.segment.size);
            }
        }
        self.objects.all.iter_mut().for_each(|object| object.inherited = true);
    }

    /// Applies the memory events up to a moment. False once a limit is met.
    fn catch_up(&mut self, walk: &mut Walk, until: Moment) -> Result<bool> {
        while self.stopped_ns.is_none() {
            let bytes = self.order.bytes() + self.objects.bytes();
            if bytes > MOST_BYTES || self.order.stream_count() > MOST_STREAMS {
                let issued = self.order.ops.last().map(|op| op.time_ns);
                (self.stopped_ns, self.goes_on) = (issued.max(Some(walk.now().time_ns)), true);
            } else if !walk.step(until, &mut self.objects.watcher())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A recording that began late lacks first uses. One that is damaged may lack any.
    fn mark_doubts(&mut self, trace: &Trace) -> Result<()> {
        let damaged = !trace.damage().is_empty();
        let first_op = self.order.ops.first().map_or(NEVER, |op| op.tick);
        let mut restated = HashMap::default();
        for (&space, arena) in &self.objects.arenas {
            restated.insert(space, arena.place.starts_mid_run(trace)?);
        }
        for object in &mut self.objects.all {
            object.inherited |=
                restated[&object.space] && object.stack == NULL && object.life.start < first_op;
            object.likely |= damaged || self.cut_short && object.end_ns.is_none();
        }
        Ok(())
    }

    /// Whether its last use is among those that were read.
    pub fn saw_end(&self, object: &Object) -> bool {
        object.end_ns.is_some() || !self.goes_on && !self.cut_short
    }

    /// Whether nothing used it in all that was recorded of its life.
    pub fn never_used(&self, object: &Object) -> bool {
        let unpatched = |before| self.unpatched.partition_point(|&tick| tick < before);
        let all_read = !object.inherited && (object.end_ns.is_some() || !self.goes_on);
        let all_seen = || unpatched(object.life.start) == unpatched(object.life.end);
        object.uses.is_empty() && all_read && all_seen()
    }

    fn live(objects: &mut Objects, id: ObjectId) -> (&mut Object, &mut Live) {
        let object = &mut objects.all[id as usize];
        let arena = objects.arenas.get_mut(&object.space);
        let live = arena.and_then(|arena| arena.live.get_mut(&object.address));
        (object, live.expect("only live objects are found"))
    }

    fn add(&mut self, step: &Step) {
        let mut touches = std::mem::take(&mut self.touches);
        touches.clear();
        for span in &step.spans {
            self.objects.find(&span_of(span), span.device.or(step.row.device), |id| {
                let object = &self.objects.all[id as usize];
                touches.extend(Touch::of(span, object.address, object.size).map(|t| (id, t)));
            });
        }
        touches.sort_by_key(|(id, _)| *id);
        let by_object = || touches.chunk_by(|a, b| a.0 == b.0);

        let (stream, op) = (self.order.enter(&step.row), self.order.ops.len() as OpId);
        by_object().for_each(|run| self.claim(stream, op, run));
        let tick = self.objects.next_tick();
        self.order.issue(stream, &step.row, tick);

        let sampled = self.level.is_none_or(|level| level == word::ADDRESSES);
        let (mut eaten, mut own) = (HashMap::<u32, i64>::default(), Vec::new());
        for run in by_object() {
            own.clear();
            own.extend(run.iter().map(|(_, touch)| touch.clone()));
            let (object, live) = Study::live(&mut self.objects, run[0].0);
            object.uses.push(op);
            object.named = true;
            let touched = live.parts.add(op, step, &own, sampled);
            *eaten.entry(object.space).or_default() += touched.unwrap_or(object.size);
            self.objects.uses += 1;
        }
        for (space, bytes) in eaten.into_iter().filter(|_| step.row.kind == word::KERNEL) {
            let name = self.order.op(op).name;
            let most = self.hungriest.entry(space).or_insert((bytes, name));
            if bytes > most.0 {
                *most = (bytes, name);
            }
        }
        match step.row.observed {
            Some(word::ARGS) => {
                self.objects.guesses += 1;
                let deeper = self.level.is_some_and(|level| level != word::ARGS);
                self.unpatched.extend(deeper.then_some(tick));
            }
            Some(word::NONE) => self.touch_all(op),
            _ => {}
        }
        self.touches = touches;
    }

    /// An operation that was not observed may have used anything.
    fn touch_all(&mut self, op: OpId) {
        let Objects { all, arenas, uses, .. } = &mut self.objects;
        for live in arenas.values_mut().flat_map(|arena| arena.live.values_mut()) {
            let object = &mut all[live.id as usize];
            live.parts.obscure();
            if !object.segment && object.uses.last() != Some(&op) {
                object.uses.push(op);
                *uses += 1;
            }
        }
    }

    /// Orders the coming operation after those that it conflicts with in one object.
    fn claim(&mut self, stream: usize, op: OpId, touches: &[(ObjectId, Touch)]) {
        let claim = |writes: bool| {
            let alike =
                touches.iter().map(|(_, t)| t).filter(|t| (t.mode == word::WRITE) == writes);
            let single = |t: &Touch| Claim {
                op,
                bytes: t.bytes.clone(),
                writes,
                exact: t.density >= Some(1.0),
            };
            alike.map(single).reduce(|a, b| {
                let bytes = a.bytes.start.min(b.bytes.start)..a.bytes.end.max(b.bytes.end);
                Claim { bytes, exact: a.exact && b.exact && a.bytes.end == b.bytes.start, ..a }
            })
        };
        let new: Vec<_> = [false, true].into_iter().filter_map(claim).collect();
        let (order, mut guessed) = (&mut self.order, false);
        let (object, live) = Study::live(&mut self.objects, touches[0].0);
        let whole =
            |claim: &Claim| claim.exact && claim.bytes.end - claim.bytes.start >= object.requested;
        for new in &new {
            for old in live.claims.iter().rev().filter(|old| old.writes || new.writes) {
                if old.bytes.start < new.bytes.end && new.bytes.start < old.bytes.end {
                    // Two streams may just as well have touched different parts of it.
                    let certain = old.exact && new.exact || whole(old) || whole(new);
                    guessed |= order.depend(stream, old.op) && !certain;
                }
            }
            live.claims.retain(|old| {
                let covered = new.bytes.start <= old.bytes.start && old.bytes.end <= new.bytes.end;
                !covered || !new.writes && (old.writes || order.stream_of(old.op) != stream)
            });
        }
        live.claims.extend(new);
        live.claims.drain(..live.claims.len().saturating_sub(MOST_CLAIMS));
        self.objects.guesses += u64::from(guessed);
    }
}
