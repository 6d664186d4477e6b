//! The ranges that are open on each thread, at a time that only moves forward.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use gpuscope_format::schema::ranges::{self, col};
use gpuscope_format::{StrId, word};

use crate::{Result, Rows, Trace, Window};

/// Beyond this depth on one thread, further ranges get no work.
pub const MAX_DEPTH: usize = 1024;
const MOST_KNOWN: usize = 1 << 14;

/// The distinct names of the ranges around a launch, outermost first.
pub type Names = Rc<[StrId]>;

struct Open {
    name: StrId,
    start_ns: i64,
    end_ns: i64,
    annotation: bool,
}

#[derive(Default)]
struct Thread {
    /// Ranges of no known thread apply to all threads.
    id: Option<i64>,
    open: Vec<Open>,
    /// What it takes from other threads, then that and each further range of `open`, as far as
    /// a launch has needed. Most ranges come and go at the top, and leave the rest as it is.
    names: Vec<Names>,
}

impl Thread {
    fn close(&mut self, time_ns: i64) {
        if let Some(first) = self.open.iter().position(|range| range.end_ns <= time_ns) {
            self.open.retain(|range| range.end_ns > time_ns);
            self.names.truncate(first + 1);
        }
    }

    fn annotations(&self) -> impl Iterator<Item = &Open> {
        self.open.iter().filter(|range| range.annotation)
    }

    fn names(&mut self, inherited: &[StrId], known: &mut Known) -> Names {
        if self.names.first().is_none_or(|first| **first != *inherited) {
            self.names = vec![known.outermost(inherited)];
        }
        for depth in self.names.len() - 1..self.open.len() {
            self.names.push(known.nested(&self.names[depth], self.open[depth].name));
        }
        self.names[self.open.len()].clone()
    }
}

/// A loop nests the same ranges again and again, and need not allocate their names each time.
#[derive(Default)]
struct Known {
    outermost: HashSet<Names>,
    /// By the address of the outer names, which the entry keeps in use, and the name inside them.
    nested: HashMap<(*const StrId, StrId), [Names; 2]>,
}

impl Known {
    fn outermost(&mut self, names: &[StrId]) -> Names {
        if let Some(names) = self.outermost.get(names) {
            return names.clone();
        }
        if self.outermost.len() == MOST_KNOWN {
            self.outermost.clear();
        }
        let names = Names::from(names);
        self.outermost.insert(names.clone());
        names
    }

    #[inline]
    fn nested(&mut self, outer: &Names, name: StrId) -> Names {
        match self.nested.get(&(outer.as_ptr(), name)) {
            Some([_, names]) => names.clone(),
            None => self.learn(outer, name),
        }
    }

    #[cold]
    fn learn(&mut self, outer: &Names, name: StrId) -> Names {
        if self.nested.len() == MOST_KNOWN {
            self.nested.clear();
        }
        let names = match outer.contains(&name) {
            true => outer.clone(),
            false => outer.iter().copied().chain([name]).collect(),
        };
        self.nested.insert((outer.as_ptr(), name), [outer.clone(), names.clone()]);
        names
    }
}

pub struct OpenRanges {
    rows: Rows<ranges::Row>,
    threads: Vec<Thread>,
    inherited: Vec<StrId>,
    known: Known,
    /// Serves the threads that have no range of their own.
    bare: Thread,
    pub too_deep: i64,
}

impl OpenRanges {
    pub fn new(trace: &Trace, rank: i64, window: Window) -> Self {
        let scan = trace.scan(ranges::TABLE, &[col::end_ns, col::name, col::thread, col::kind]);
        let (threads, inherited, known, bare) = Default::default();
        OpenRanges {
            rows: scan.window(window).ordered(rank).rows(),
            threads,
            inherited,
            known,
            bare,
            too_deep: 0,
        }
    }

    fn advance(&mut self, time_ns: i64) -> Result<()> {
        self.threads.retain_mut(|thread| {
            thread.close(time_ns);
            !thread.open.is_empty()
        });
        while let Some(row) = self.rows.next_until(time_ns)? {
            let ranges::Row { name, start_ns, end_ns, kind, thread: id, .. } = row;
            if end_ns > time_ns {
                let index =
                    self.threads.iter().position(|thread| thread.id == id).unwrap_or_else(|| {
                        self.threads.push(Thread { id, ..Thread::default() });
                        self.threads.len() - 1
                    });
                let annotation = kind.is_none_or(|kind| kind == word::ANNOTATION);
                match &mut self.threads[index].open {
                    open if open.len() == MAX_DEPTH => self.too_deep += 1,
                    open => open.push(Open { name, start_ns, end_ns, annotation }),
                }
            }
        }
        Ok(())
    }

    /// The ranges that a launch on this thread belongs to.
    pub fn at(&mut self, time_ns: i64, thread: Option<i64>) -> Result<Names> {
        self.advance(time_ns)?;
        let own = self.threads.iter().position(|open| open.id.is_some() && open.id == thread);
        self.inherited.clear();
        if self.threads.len() > usize::from(own.is_some()) {
            let borrows = own.is_none_or(|own| self.threads[own].annotations().next().is_none());
            let lenders = self.threads.iter().filter(|open| borrows && open.id.is_some());
            let aged = lenders.filter_map(|open| Some((open.annotations().next()?.start_ns, open)));
            let lent = aged.min_by_key(|(start_ns, open)| (*start_ns, open.id)).into_iter();
            let common = self.threads.iter().filter(|open| open.id.is_none()).flat_map(|t| &t.open);
            for range in common.chain(lent.flat_map(|(_, open)| open.annotations())) {
                if !self.inherited.contains(&range.name) {
                    self.inherited.push(range.name);
                }
            }
        }
        Ok(own
            .map_or(&mut self.bare, |own| &mut self.threads[own])
            .names(&self.inherited, &mut self.known))
    }
}
