//! Ranges: their ends are noted on the job's threads, and paired on the writer's.

use std::sync::Mutex;

use foldhash::HashMap;
use gpuscope_format::schema::ranges::Row;
use gpuscope_format::word;

use crate::runtime::os::{self, PerProcess};
use crate::runtime::output::Output;
use crate::runtime::{queue, traced};
use crate::sources::windows;

const CAPACITY_BYTES: usize = 16 << 20;
/// Bytes kept of one name.
const NAME_BYTES: usize = 1 << 16;
/// Ranges open at once. A job that never closes its ranges must not grow us without end.
const OPEN_LIMIT: usize = 1 << 18;

#[derive(Clone, Copy)]
pub enum Event {
    /// Each thread has a stack of ranges for each NVTX domain, which is given here.
    Push(usize),
    Pop(usize),
    /// A range that any thread may end, by its id.
    Start(u64),
    End(u64),
    Mark,
    /// A range that was timed elsewhere, from its start to its end.
    Span(i64, i64),
}

struct TimedEvent {
    event: Event,
    time_ns: i64,
    thread: i64,
    name_bytes: usize,
}

#[derive(Default)]
struct Inbox {
    events: Vec<TimedEvent>,
    names: Vec<u8>,
    lost: usize,
}

static INBOX: PerProcess<Mutex<Inbox>> = PerProcess::new();

pub fn report(event: Event, name: &[u8]) {
    if !queue::is_open() {
        return;
    }
    let name = &name[..name.len().min(NAME_BYTES)];
    if let Event::Push(_) | Event::Start(_) | Event::Mark = event {
        windows::range_begins(name);
    }
    let noted = TimedEvent {
        event,
        time_ns: os::now_ns(),
        thread: os::thread_id(),
        name_bytes: name.len(),
    };
    let mut inbox = os::lock(INBOX.get());
    if size_of_val(&inbox.events[..]) + inbox.names.len() > CAPACITY_BYTES {
        inbox.lost += 1;
    } else {
        inbox.events.push(noted);
        inbox.names.extend(name);
    }
}

pub fn clear() {
    *os::lock(INBOX.get()) = Inbox::default();
}

#[derive(Default)]
pub struct Pairing {
    /// By thread, with each range's domain.
    pushed: HashMap<i64, Vec<(usize, Row)>>,
    started: HashMap<u64, Row>,
    open: usize,
}

impl Pairing {
    /// Writes the ranges that have ended.
    pub fn drain(&mut self, out: &mut Output) {
        let Inbox { events, names, mut lost } = std::mem::take(&mut *os::lock(INBOX.get()));
        let mut names = &names[..];
        for TimedEvent { event, time_ns, thread, name_bytes } in events {
            let name;
            (name, names) = names.split_at(name_bytes);
            let name = match event {
                Event::Pop(_) | Event::End(_) => word::UNKNOWN,
                _ if !traced::holds(time_ns, time_ns) => word::UNKNOWN,
                _ => out.intern(&String::from_utf8_lossy(name)),
            };
            let kind = Some(word::ANNOTATION);
            let row = Row {
                start_ns: time_ns,
                end_ns: time_ns,
                name,
                thread: Some(thread),
                depth: None,
                kind,
                ..Default::default()
            };
            if let Some(row) = self.pair(event, row) {
                out.range(row);
            }
        }
        // With ends missing, the next pop would close the wrong range.
        if lost > 0 || self.open > OPEN_LIMIT {
            lost += std::mem::take(self).open;
        }
        queue::count_lost(lost);
    }

    fn pair(&mut self, event: Event, row: Row) -> Option<Row> {
        let thread = row.thread?;
        let opened = match event {
            Event::Push(domain) => {
                let stack = self.pushed.entry(thread).or_default();
                stack.push((domain, Row { depth: Some(stack.len() as i64), ..row }));
                self.open += 1;
                return None;
            }
            Event::Start(id) => {
                self.started.insert(id, row);
                self.open += 1;
                return None;
            }
            Event::Mark => {
                let depth = self.pushed.get(&thread).map_or(0, Vec::len);
                return Some(Row { depth: Some(depth as i64), ..row });
            }
            Event::Span(start_ns, end_ns) => {
                return Some(Row { start_ns, end_ns, thread: None, ..row });
            }
            Event::Pop(domain) => {
                let stack = self.pushed.get_mut(&thread)?;
                stack.remove(stack.iter().rposition(|open| open.0 == domain)?).1
            }
            Event::End(id) => self.started.remove(&id)?,
        };
        self.open -= 1;
        Some(Row { end_ns: row.end_ns, ..opened })
    }

    /// Ends the ranges that are still open.
    pub fn finish(self, out: &mut Output) {
        let end_ns = os::now_ns();
        let pushed = self.pushed.into_values().flatten().map(|(_, row)| row);
        for row in pushed.chain(self.started.into_values()) {
            out.range(Row { end_ns, ..row });
        }
        if self.open > 0 {
            let message = "ranges that were still open end where the recording does";
            out.diagnostic(word::INFO, "open-range", self.open as i64, message);
        }
    }
}
