//! The ranges that are open on one thread.

use gpuscope_format::schema::ranges::Row;
use gpuscope_format::{StrId, word};

use super::modules::{self, ModuleCall};
use crate::runtime::{os, queue, traced};

/// A job that never ends its ranges must not grow the list without end.
const MAX_OPEN: usize = 512;

#[derive(Default)]
pub struct Open {
    /// The address of the `RecordFunction` or the module, or the id of a module's call.
    pub key: u64,
    pub row: Row,
    /// The name, and then an operator's shapes, types and arguments, with zero bytes between.
    pub text: Vec<u8>,
    /// An operator's place in the Python code.
    pub position: u64,
    /// For a module that was found in the frames, the call site of its first operator.
    pub first_site: Option<u64>,
}

impl Open {
    pub fn new(key: u64, kind: StrId, text: Vec<u8>) -> Open {
        Open { key, row: Row { kind: Some(kind), ..Row::default() }, text, ..Open::default() }
    }

    fn is_operator(&self) -> bool {
        self.row.kind == Some(word::OPERATOR)
    }

    fn write(self, end_ns: i64) {
        let Open { row, text, .. } = self;
        queue::submit(text.capacity(), move |out| {
            if !traced::keeps_range(&Row { end_ns, ..row }) {
                return;
            }
            let text = String::from_utf8_lossy(&text);
            let mut parts = text.split('\0').map(|part| out.intern(part));
            let [name, shapes, dtypes, arguments] = [(); 4].map(|()| parts.next());
            let (name, end_ns) = (name.unwrap_or(word::UNKNOWN), end_ns.max(row.start_ns));
            out.range(Row { end_ns, name, shapes, dtypes, arguments, ..row });
        });
    }
}

#[derive(Default)]
pub struct Thread {
    open: Vec<Open>,
    /// When the latest range ended.
    ended_ns: i64,
}

impl Thread {
    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    pub fn innermost_operator(&mut self) -> Option<&mut Open> {
        self.open.iter_mut().rfind(|open| open.is_operator())
    }

    pub fn begin(&mut self, mut open: Open) {
        if self.open.len() == MAX_OPEN {
            self.open.remove(0);
        }
        open.row.thread = Some(os::thread_id());
        open.row.depth = Some(self.open.len() as i64);
        open.row.start_ns = os::now_ns();
        self.open.push(open);
    }

    fn find(&self, key: u64) -> Option<usize> {
        self.open.iter().rposition(|open| open.key == key)
    }

    /// Says whether it was open. Ranges need not end in order: a program can call
    /// `record_function`'s methods by hand.
    pub fn end(&mut self, key: u64) -> bool {
        let Some(index) = self.find(key) else { return false };
        self.leave_modules(index);
        self.ended_ns = os::now_ns();
        self.open.remove(index).write(self.ended_ns);
        true
    }

    pub fn forget(&mut self, key: u64) {
        self.open.retain(|open| open.key != key);
    }

    /// A module that was found in the frames lasts from its first operator to its last.
    pub fn leave_modules(&mut self, from: usize) {
        let is_busy = self.open[from..].iter().skip(1).any(Open::is_operator);
        let end_ns = if is_busy { os::now_ns() } else { self.ended_ns };
        let left = self.open.extract_if(from.., |open| open.first_site.is_some());
        left.for_each(|module| module.write(end_ns));
    }

    /// Makes `calls` the open modules, before an operator that is called from `site`.
    pub fn enter_modules(&mut self, calls: &[ModuleCall], site: u64) {
        let busy = self.open.iter().rposition(Open::is_operator).map_or(0, |index| index + 1);
        let mut calls = calls.iter().peekable();
        // A module whose first operator comes again has been called again from the same line.
        let stale = self.open.iter().enumerate().position(|(index, open)| {
            let is_again = index >= busy && open.first_site == Some(site);
            open.first_site.is_some()
                && calls.next_if(|call| call.id == open.key && !is_again).is_none()
        });
        if let Some(stale) = stale {
            self.leave_modules(stale);
        }
        for call in calls {
            let Some(name) = modules::name(call.module) else { break };
            let mut open = Open::new(call.id, word::MODULE, name);
            (open.first_site, open.row.sampled) = (Some(site), Some(true));
            self.begin(open);
        }
    }
}
