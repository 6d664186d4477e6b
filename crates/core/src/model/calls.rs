//! The host's calls to CUDA, remembered until the work that they launched has started.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::api_calls::{self, col};

use super::ranges::{Names, OpenRanges};
use super::work::Work;
use crate::{ByName, Result, Rows, Trace};

/// A launch call may seem to begin this long after its work, since the two clocks differ.
pub const SKEW_NS: i64 = 2_000_000;
/// With a time window, launch calls are looked for this long before it.
pub(super) const QUEUE_NS: i64 = 10_000_000_000;
/// At least this many calls are remembered. CUDA queues about a thousand launches on a stream.
const REMEMBERED: usize = 1 << 17;
/// The search for a launch with no work goes back over this many calls at most.
const SEARCHED: usize = 1 << 12;
/// Work runs within about this many places of the order of its calls.
const NEAR: usize = 256;
/// Calls are read this many at a time.
const READ_AHEAD: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Sync,
    /// It submits work, and may wait for it.
    Copy,
    /// A launch that the collector held up, and waited for, to read its counters.
    Counted,
    Kernel,
    Graph,
    /// It submits something else, such as a memset.
    Submit,
    Other,
}

impl Role {
    pub fn of(name: &str) -> Role {
        let has = |part| name.contains(part);
        match () {
            _ if name.ends_with("(counters)") => Role::Counted,
            _ if has("Synchronize") || (has("Free") && !has("Async")) => Role::Sync,
            _ if has("Memcpy") => Role::Copy,
            _ if has("GraphLaunch") => Role::Graph,
            _ if has("LaunchKernel") => Role::Kernel,
            _ if has("Launch") || has("Memset") => Role::Submit,
            _ => Role::Other,
        }
    }
}

/// A call that can hold its thread until the GPU has caught up.
#[derive(Clone, Copy, PartialEq)]
pub struct Wait {
    pub start_ns: i64,
    pub end_ns: i64,
    pub name: StrId,
    pub role: Role,
}

impl Wait {
    pub fn length_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }
}

pub struct Call {
    pub start_ns: i64,
    pub end_ns: i64,
    pub role: Role,
    /// The thread's last wait before this call. Of several in a row, it is the longest.
    pub wait: Option<Rc<Wait>>,
    /// With no correlation to go by, it is only the last call to submit work before this began.
    /// That is right, or nearly, for work that an idle GPU was waiting for.
    pub guessed: bool,
    pub thread: Option<i64>,
    /// Its correlation.
    pub id: i64,
    pub(super) ranges: Names,
    /// Whether it launched work that has not been seen yet.
    pending: Cell<bool>,
    matched: Cell<bool>,
}

#[derive(Default)]
struct Thread {
    id: Option<i64>,
    wait: Option<Rc<Wait>>,
    submitted_since: bool,
    /// The correlation and the end of its last call.
    last: Option<(i64, i64)>,
}

impl Thread {
    #[inline]
    fn note(&mut self, call: &api_calls::Row, role: Role) {
        match role {
            Role::Sync | Role::Copy | Role::Counted => {
                let api_calls::Row { start_ns, end_ns, name, .. } = *call;
                let new = Wait { start_ns, end_ns, name, role };
                let earlier =
                    self.wait.take().filter(|_| !self.submitted_since && role == Role::Sync);
                let longer = earlier.filter(|wait| wait.length_ns() >= new.length_ns());
                (self.wait, self.submitted_since) = (longer.or_else(|| Some(new.into())), false);
            }
            Role::Other => {}
            _ => self.submitted_since = true,
        }
    }
}

pub(super) struct Calls<'a> {
    trace: &'a Trace,
    pub ranges: OpenRanges,
    roles: ByName<Role>,
    /// That of the last call, and the others.
    thread: Thread,
    threads: HashMap<Option<i64>, Thread>,
    /// By correlation. Those climb, and work runs in about the order of its calls,
    /// so both ends of this are nearly always one step from where they were.
    recent: Vec<Call>,
    last_found: Cell<usize>,
    guesses: VecDeque<Call>,
    /// Whether any work so far had a correlation.
    correlated: bool,
    /// While a graph is captured, kernels are launched and do not run.
    captures: bool,
    /// The work of earlier calls may lie before the window.
    from_ns: i64,
    forgotten_untimed: i64,
}

/// A rank's calls, in order, from a little before the trace's window.
pub(super) fn rows(trace: &Trace, rank: i64) -> Rows<api_calls::Row> {
    let scan =
        trace.scan(api_calls::TABLE, &[col::end_ns, col::name, col::thread, col::correlation]);
    scan.window(trace.window().widened(QUEUE_NS)).ordered(rank).rows()
}

impl<'a> Calls<'a> {
    pub fn new(trace: &'a Trace, ranges: OpenRanges) -> Self {
        let captures = |text: &str| text.contains("GraphLaunch") || text.contains("BeginCapture");
        let (roles, thread, threads, recent, guesses) = Default::default();
        Calls {
            from_ns: trace.window().start_ns,
            captures: trace.strings().iter().any(|text| text.len() < 64 && captures(text)),
            last_found: Cell::new(0),
            correlated: false,
            forgotten_untimed: 0,
            trace,
            ranges,
            roles,
            thread,
            threads,
            recent,
            guesses,
        }
    }

    fn forget(&mut self) {
        // Only a graph's launch can have more work to come, and a short queue stays in the cache.
        let is_done = |call: &&Call| call.role != Role::Graph && call.matched.get();
        let passed = self.last_found.get().saturating_sub(NEAR);
        let behind = self.recent[..if 2 * passed < self.recent.len() { 0 } else { passed }].iter();
        let count =
            behind.take_while(is_done).count().max(self.recent.len().saturating_sub(REMEMBERED));
        if 2 * count < self.recent.len() {
            return;
        }
        self.forgotten_untimed +=
            self.recent.drain(..count).filter(|call| call.pending.get()).count() as i64;
        self.last_found.update(|at| at.saturating_sub(count));
    }

    /// Reads the calls that may have launched some of `work`, and says how much of it they cover.
    pub fn read(&mut self, rows: &mut Rows<api_calls::Row>, work: &[Work]) -> Result<usize> {
        self.correlated = self.correlated || work.iter().any(|work| work.correlation.is_some());
        loop {
            self.forget();
            while self.guesses.get(1).is_some_and(|next| next.start_ns <= work[0].start_ns) {
                self.guesses.pop_front();
            }
            for row in rows.take_until(work[work.len() - 1].start_ns + SKEW_NS, READ_AHEAD)? {
                self.add(&row)?;
            }
            let next_ns = rows.next_start()?.unwrap_or(i64::MAX);
            if let covered @ 1.. = work.partition_point(|work| work.start_ns + SKEW_NS < next_ns) {
                return Ok(covered);
            }
        }
    }

    #[inline(always)]
    fn add(&mut self, row: &api_calls::Row) -> Result<()> {
        let api_calls::Row { start_ns, end_ns, name, thread, correlation } = *row;
        let role = *self.roles.get_or(name, || Role::of(self.trace.strings().get(name)));
        if self.thread.id != thread {
            let next =
                self.threads.remove(&thread).unwrap_or(Thread { id: thread, ..Thread::default() });
            self.threads.insert(self.thread.id, std::mem::replace(&mut self.thread, next));
        }
        // Some profilers list a call again, inside itself, under its versioned or its driver's name.
        let outer = self.thread.last.filter(|last| start_ns < last.1).map(|last| last.0);
        if outer.is_some() && outer == correlation && role != Role::Counted {
            return Ok(());
        }
        if let Some(Ok(at)) = outer.map(|id| self.search(id)) {
            self.recent[at].pending.set(false);
        }
        self.thread.last = correlation.map(|id| (id, end_ns));
        let launches = role == Role::Graph || (role == Role::Kernel && !self.captures);
        let pending = launches && outer.is_none() && start_ns >= self.from_ns;
        let ranges = self.ranges.at(start_ns, thread)?;
        let call = |guessed| Call {
            wait: self.thread.wait.clone(),
            ranges: ranges.clone(),
            pending: pending.into(),
            matched: false.into(),
            id: correlation.unwrap_or_default(),
            guessed,
            start_ns,
            end_ns,
            role,
            thread,
        };
        if !(matches!(role, Role::Sync | Role::Other) || self.correlated && correlation.is_some()) {
            self.guesses.push_back(call(true));
        }
        if let Some(id) = correlation.filter(|_| role != Role::Sync) {
            if self.recent.last().is_none_or(|last| last.id < id) {
                // Unlike `push`, this builds the call in place.
                self.recent.extend(std::iter::once_with(|| call(false)));
            } else {
                let call = call(false);
                match self.search(id) {
                    Ok(index) => self.recent[index] = call,
                    Err(index) => self.recent.insert(index, call),
                }
            }
        }
        self.thread.note(row, role);
        Ok(())
    }

    #[cold]
    fn search(&self, id: i64) -> Result<usize, usize> {
        self.recent.binary_search_by_key(&id, |call| call.id)
    }

    #[inline(always)]
    pub fn find(&self, work: &Work) -> Option<&Call> {
        let (id, last) = (work.correlation?, self.last_found.get());
        let at =
            |at: usize| self.recent.get(at).filter(|call| call.id == id).map(|call| (at, call));
        let further =
            || at(last + 2).or_else(|| at(last + 3)).or_else(|| at(self.search(id).ok()?));
        let (at, call) = at(last + 1).or_else(|| at(last)).or_else(further)?;
        self.last_found.set(at);
        call.pending.set(false);
        call.matched.set(true);
        Some(call)
    }

    pub fn guess(&self, work: &Work) -> Option<&Call> {
        let after = self.guesses.partition_point(|call| call.start_ns <= work.start_ns);
        self.guesses.get(after.checked_sub(1)?)
    }

    /// Takes the first of `ahead`, whose call is missing, and says whether it precedes all calls.
    #[cold]
    pub fn add_unmatched(&self, ahead: &[Work], more_to_come: bool) -> bool {
        // Some profilers lose the correlation, and then this is the work of a launch that has none.
        let (work, first) = (&ahead[0], self.last_found.get().saturating_sub(NEAR));
        let near = self.recent[first..].iter().take(if self.correlated { 2 * NEAR } else { 0 });
        let launched = near.filter(|call| call.pending.get() && call.start_ns <= work.start_ns);
        let is_spare = |call: &&Call| ahead.iter().all(|work| work.correlation != Some(call.id));
        launched.take(8).find(is_spare).inspect(|call| call.pending.set(false));
        let first = self.recent.first().map(|call| call.id).or(more_to_come.then_some(i64::MAX));
        work.correlation.zip(first).is_some_and(|(id, first)| 0 < id && id < first)
    }

    /// When the first of the launches began that came just before the call last found, and whose
    /// work is neither behind us nor `ahead`.
    #[inline(always)]
    pub fn untimed_since(&self, ahead: &[Work]) -> Option<i64> {
        let last = self.last_found.get();
        if self.recent.get(last.checked_sub(1)?)?.matched.get() {
            return None;
        }
        let earlier = self.recent[..last].iter().rev().take(SEARCHED);
        let unmatched = earlier.take_while(|call| !call.matched.get());
        let is_due = |call: &&Call| call.pending.get() && call.end_ns <= self.recent[last].start_ns;
        let never = |call: &&Call| {
            ahead.iter().all(|work| work.correlation.is_some_and(|id| id != 0 && id != call.id))
        };
        unmatched.filter(is_due).take_while(never).last().map(|call| call.start_ns)
    }

    /// At the end, the launches whose work the trace lacks. The very last may just have been cut
    /// off, so one counts only if its thread then waited for the GPU, or later work was timed.
    pub fn untimed_count(&mut self, mut rows: Rows<api_calls::Row>, end_ns: i64) -> Result<i64> {
        if !self.correlated {
            return Ok(0);
        }
        while let Some(row) = rows.next_until(end_ns)? {
            self.add(&row)?;
            self.guesses.clear();
            self.forget();
        }
        let waits = self.threads.values().chain([&self.thread]).filter_map(|one| one.wait.as_ref());
        let timed = self.recent.iter().filter(|call| call.matched.get()).map(|call| call.start_ns);
        // In a part of the trace, the work of the last calls lies after its end.
        let waited = waits
            .filter(|wait| wait.role == Role::Sync && wait.end_ns < end_ns)
            .map(|wait| wait.start_ns);
        let last_ns = waited.chain(timed.filter(|_| end_ns == i64::MAX)).max().unwrap_or(i64::MIN);
        let untimed =
            self.recent.iter().filter(|call| call.pending.get() && call.start_ns < last_ns);
        Ok(self.forgotten_untimed + untimed.count() as i64)
    }
}
