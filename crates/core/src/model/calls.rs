//! The host's calls to CUDA, remembered until the work that they launched has started.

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
/// This many calls are remembered. CUDA queues about a thousand launches on a stream.
const REMEMBERED: usize = 1 << 17;
/// The search for a launch with no work goes back over this many calls at most.
const SEARCHED: usize = 1 << 12;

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
    fn of(name: &str) -> Role {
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
    pub(super) ranges: Names,
    id: i64,
    /// Whether it launched work that has not been seen yet.
    pending: bool,
    matched: bool,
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
    coming: Rows<api_calls::Row>,
    pub ranges: OpenRanges,
    roles: ByName<Role>,
    /// That of the last call, and the others.
    thread: Thread,
    threads: HashMap<Option<i64>, Thread>,
    /// By correlation. Those climb, and work runs in about the order of its calls,
    /// so both ends of this are nearly always one step from where they were.
    recent: VecDeque<Call>,
    last_found: usize,
    guesses: VecDeque<Call>,
    /// Whether any work so far had a correlation.
    correlated: bool,
    /// While a graph is captured, kernels are launched and do not run.
    captures: bool,
    forgotten_untimed: i64,
}

impl<'a> Calls<'a> {
    pub fn new(trace: &'a Trace, rank: i64, ranges: OpenRanges) -> Self {
        let columns = [col::end_ns, col::name, col::thread, col::correlation];
        let scan = trace.scan(api_calls::TABLE, &columns).window(trace.window().widened(QUEUE_NS));
        let captures = |text: &str| text.contains("GraphLaunch") || text.contains("BeginCapture");
        let (roles, thread, threads, recent, guesses) = Default::default();
        Calls {
            coming: scan.ordered(rank).rows(),
            captures: trace.strings().iter().any(|text| text.len() < 64 && captures(text)),
            last_found: 0,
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

    /// Reads the calls that may have launched `work`.
    #[inline(always)]
    pub fn advance(&mut self, work: &Work) -> Result<()> {
        self.correlated |= work.correlation.is_some();
        while let Some(row) = self.coming.next_until(work.start_ns + SKEW_NS)? {
            self.add(&row, work.start_ns)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn add(&mut self, row: &api_calls::Row, now_ns: i64) -> Result<()> {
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
            self.recent[at].pending = false;
        }
        self.thread.last = correlation.map(|id| (id, end_ns));
        let launches = role == Role::Graph || (role == Role::Kernel && !self.captures);
        let guessed = !self.correlated || correlation.is_none();
        let mut call = |id, guessed| -> Result<Call> {
            Ok(Call {
                wait: self.thread.wait.clone(),
                ranges: self.ranges.at(start_ns, thread)?,
                pending: launches && outer.is_none() && start_ns >= self.trace.window().start_ns,
                matched: false,
                start_ns,
                end_ns,
                role,
                guessed,
                id,
            })
        };
        if guessed && !matches!(role, Role::Sync | Role::Other) {
            let guess = call(0, true)?;
            if start_ns <= now_ns {
                self.guesses.clear();
            }
            self.guesses.push_back(guess);
        }
        if let Some(id) = correlation.filter(|_| role != Role::Sync) {
            let call = call(id, false)?;
            self.remember(call);
        }
        self.thread.note(row, role);
        Ok(())
    }

    #[inline(always)]
    fn remember(&mut self, call: Call) {
        if self.recent.len() == REMEMBERED {
            self.forgotten_untimed += i64::from(self.recent[0].pending);
            self.recent.pop_front();
            self.last_found = self.last_found.saturating_sub(1);
        }
        if self.recent.back().is_none_or(|last| last.id < call.id) {
            return self.recent.push_back(call);
        }
        match self.search(call.id) {
            Ok(index) => self.recent[index] = call,
            Err(index) => self.recent.insert(index, call),
        }
    }

    #[cold]
    fn search(&self, id: i64) -> Result<usize, usize> {
        self.recent.binary_search_by_key(&id, |call| call.id)
    }

    /// Looks for the call of `work`, and says whether it was found. `call` then gives it.
    #[inline(always)]
    pub fn find(&mut self, work: &Work) -> bool {
        let found = work.correlation.and_then(|id| {
            let is_at = |at: &usize| self.recent.get(*at).is_some_and(|call| call.id == id);
            let near = [1, 0, 2, 3].map(|ahead| self.last_found + ahead);
            near.into_iter().find(is_at).or_else(|| self.search(id).ok())
        });
        if let Some(at) = found {
            let call = &mut self.recent[at];
            (call.pending, call.matched, self.last_found) = (false, true, at);
        } else {
            while self.guesses.get(1).is_some_and(|next| next.start_ns <= work.start_ns) {
                self.guesses.pop_front();
            }
        }
        found.is_some()
    }

    #[inline(always)]
    pub fn call(&self, work: &Work, found: bool) -> Option<&Call> {
        match found {
            true => Some(&self.recent[self.last_found]),
            false => self.guesses.front().filter(|call| call.start_ns <= work.start_ns),
        }
    }

    /// Whether work whose call is missing was launched before the first call that is known.
    pub fn precedes_all(&mut self, work: &Work) -> Result<bool> {
        let any = !self.recent.is_empty() || self.coming.next_start()?.is_some();
        let first = self.recent.front().map_or(i64::MAX, |call| call.id);
        Ok(any && work.correlation.is_some_and(|id| 0 < id && id < first))
    }

    /// When the first of the launches began that came just before the call last found, and whose
    /// work is neither behind us nor `ahead`.
    #[inline]
    pub fn untimed_since(&self, ahead: &[Work]) -> Option<i64> {
        let before_ns = self.recent[self.last_found].start_ns;
        let earlier = (0..self.last_found).rev().take(SEARCHED).map(|at| &self.recent[at]);
        let unmatched = earlier.take_while(|call| !call.matched);
        let pending = unmatched.filter(|call| call.pending && call.end_ns <= before_ns);
        let never = |call: &&Call| ahead.iter().all(|work| work.correlation != Some(call.id));
        pending.take_while(never).last().map(|call| call.start_ns)
    }

    /// At the end, the launches whose work the trace lacks. The very last may just have been cut
    /// off, so one counts only if its thread then waited for the GPU, or later work was timed.
    pub fn untimed_count(&mut self, end_ns: i64) -> Result<i64> {
        if !self.correlated {
            return Ok(0);
        }
        while let Some(row) = self.coming.next_until(end_ns)? {
            self.add(&row, end_ns)?;
        }
        let waits = self.threads.values().chain([&self.thread]).filter_map(|one| one.wait.as_ref());
        let timed = self.recent.iter().filter(|call| call.matched).map(|call| call.start_ns);
        // In a part of the trace, the work of the last calls lies after its end.
        let waited = waits.filter(|wait| wait.end_ns < end_ns).map(|wait| wait.start_ns);
        let last_ns = waited.chain(timed.filter(|_| end_ns == i64::MAX)).max().unwrap_or(i64::MIN);
        let untimed = self.recent.iter().filter(|call| call.pending && call.start_ns < last_ns);
        Ok(self.forgotten_untimed + untimed.count() as i64)
    }
}
