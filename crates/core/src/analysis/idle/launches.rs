//! Joins GPU work to the call that launched it, and to what its thread last waited for.

use std::collections::VecDeque;

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::api_calls::{self, col};

use super::causes::Cause;
use crate::analysis::calls::{Calls, QUEUE_NS, SKEW_NS};
use crate::analysis::work::{Work, WorkStream};
use crate::{ByName, Result, Rows, Trace};

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Sync,
    /// It submits work, and may wait for it.
    Copy,
    /// A launch that the collector held up, and waited for, to read its counters.
    Counted,
    Submit,
    Other,
}

impl Role {
    fn of(name: &str) -> Role {
        let frees = name.contains("Free") && !name.contains("Async");
        if name.ends_with("(counters)") {
            Role::Counted
        } else if name.contains("Synchronize") || frees {
            Role::Sync
        } else if name.contains("Memcpy") {
            Role::Copy
        } else if name.contains("Launch") || name.contains("Memset") {
            Role::Submit
        } else {
            Role::Other
        }
    }
}

/// A call that can hold its thread until the GPU has caught up.
#[derive(Clone, Copy, PartialEq)]
pub struct Wait {
    pub start_ns: i64,
    pub end_ns: i64,
    pub name: StrId,
    pub cause: Cause,
}

impl Wait {
    pub fn length_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }
}

#[derive(Clone, Copy)]
pub struct Launch {
    pub start_ns: i64,
    pub end_ns: i64,
    /// The thread's last wait before this call. Of several in a row, it is the longest.
    pub wait: Option<Wait>,
    pub counted: bool,
    /// With no correlation to go by, it is only the last call to submit work before this began.
    /// That is right, or nearly, for work that an idle GPU was waiting for.
    pub guessed: bool,
}

#[derive(Default)]
struct Thread {
    wait: Option<Wait>,
    submitted_since: bool,
    /// The correlation and the end of its last call.
    last: Option<(i64, i64)>,
}

impl Thread {
    fn note(&mut self, call: &api_calls::Row, role: Role) {
        let api_calls::Row { start_ns, end_ns, name, .. } = *call;
        let cause = match role {
            Role::Sync => Cause::Sync,
            Role::Copy => Cause::Copy,
            Role::Counted => Cause::Profiler,
            Role::Submit => return self.submitted_since = true,
            Role::Other => return,
        };
        let new = Wait { start_ns, end_ns, name, cause };
        let earlier = self.wait.filter(|_| !self.submitted_since && role == Role::Sync);
        let longer = earlier.filter(|wait| wait.length_ns() >= new.length_ns());
        (self.wait, self.submitted_since) = (longer.or(Some(new)), false);
    }

    /// Some profilers list a call again, inside itself, under its versioned or its driver's name.
    fn repeats(&mut self, call: &api_calls::Row) -> bool {
        let repeats = self
            .last
            .is_some_and(|(id, end_ns)| call.correlation == Some(id) && call.start_ns < end_ns);
        if !repeats {
            self.last = call.correlation.map(|id| (id, call.end_ns));
        }
        repeats
    }
}

/// Calls `visit` for each kernel and copy of a rank, in the order that they started.
pub fn for_each(
    trace: &Trace,
    rank: i64,
    mut visit: impl FnMut(&Work, Option<&Launch>),
) -> Result<()> {
    let columns = [col::end_ns, col::name, col::thread, col::correlation];
    let scan = trace.scan(api_calls::TABLE, &columns).window(trace.window().widened(QUEUE_NS));
    let mut coming: Rows<api_calls::Row> = scan.ordered(rank).rows();
    let mut threads: HashMap<Option<i64>, Thread> = HashMap::default();
    let (mut roles, mut launches) = (ByName::default(), Calls::default());
    let mut stream = WorkStream::new(trace, rank, true);
    let (mut guesses, mut correlated) = (VecDeque::<Launch>::new(), false);
    while let Some(work) = stream.next_work()? {
        correlated |= work.correlation.is_some();
        while let Some(call) = coming.next_until(work.start_ns + SKEW_NS)? {
            let role = *roles.get_or(call.name, || Role::of(trace.strings().get(call.name)));
            let thread = threads.entry(call.thread).or_default();
            if thread.repeats(&call) && role != Role::Counted {
                continue;
            }
            let api_calls::Row { start_ns, end_ns, correlation, .. } = call;
            let (wait, counted) = (thread.wait, role == Role::Counted);
            let launch = Launch { start_ns, end_ns, wait, counted, guessed: false };
            if let Some(id) = correlation.filter(|_| role != Role::Sync) {
                launches.add(id, launch);
            }
            let traceable = correlated && correlation.is_some();
            if !traceable && !matches!(role, Role::Sync | Role::Other) {
                if start_ns <= work.start_ns {
                    guesses.clear();
                }
                guesses.push_back(Launch { guessed: true, ..launch });
            }
            thread.note(&call, role);
        }
        while guesses.get(1).is_some_and(|next| next.start_ns <= work.start_ns) {
            guesses.pop_front();
        }
        let guess = || guesses.front().filter(|call| call.start_ns <= work.start_ns);
        visit(&work, work.correlation.and_then(|id| launches.find(id)).or_else(guess));
    }
    Ok(())
}
