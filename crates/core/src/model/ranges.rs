//! The ranges that are open on each thread, at a time that only moves forward.
//!
//! Work belongs to the ranges that were open on its thread when its launch call began. A thread
//! with no annotation of its own also takes those of the thread that has the oldest one open:
//! that is how autograd's thread comes under a `backward` range.

use std::rc::Rc;

use foldhash::HashMap;
use gpuscope_format::schema::ranges::{self, col};
use gpuscope_format::{StrId, word};

use super::calls::QUEUE_NS;
use crate::{ByName, Result, Rows, Trace, Window};

/// Beyond this depth on one thread, further ranges get no work.
pub(super) const MAX_DEPTH: usize = 1024;
/// Lists up to this long are shared, so that a loop need not allocate them in each turn.
const SHARED_DEPTH: usize = 64;
const MOST_SHARED: usize = 1 << 14;

/// The distinct names of the ranges around a launch, outermost first.
pub type Names = Rc<Vec<StrId>>;

/// A set of names that is emptied in constant time.
#[derive(Default)]
struct NameSet {
    /// The `round` in which each name was last added.
    added: Vec<u64>,
    round: u64,
}

impl NameSet {
    fn clear(&mut self) {
        self.round += 1;
    }

    /// Says whether the name is new.
    #[inline]
    fn insert(&mut self, StrId(name): StrId) -> bool {
        if self.added.len() <= name as usize {
            self.added.resize(name as usize + 1, u64::MAX);
        }
        std::mem::replace(&mut self.added[name as usize], self.round) != self.round
    }
}

struct Open {
    name: StrId,
    start_ns: i64,
    end_ns: i64,
    /// The earliest end of this range and those around it.
    first_end_ns: i64,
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
    #[inline(always)]
    fn first_end_ns(&self) -> i64 {
        self.open.last().map_or(i64::MAX, |last| last.first_end_ns)
    }

    #[inline(always)]
    fn close(&mut self, time_ns: i64) {
        while self.open.pop_if(|last| last.end_ns <= time_ns).is_some() {}
        let mut kept = self.open.len();
        // Ranges need not nest.
        if self.first_end_ns() <= time_ns {
            kept = self.open.partition_point(|range| range.first_end_ns > time_ns);
            let mut first_end_ns = i64::MAX;
            self.open.retain_mut(|range| {
                let stays = range.end_ns > time_ns;
                first_end_ns = first_end_ns.min(if stays { range.end_ns } else { i64::MAX });
                range.first_end_ns = first_end_ns;
                stays
            });
        }
        self.names.truncate(kept + 1);
    }

    fn annotations(&self) -> impl Iterator<Item = &Open> {
        self.open.iter().filter(|range| range.annotation)
    }
}

#[derive(Default)]
struct Lists {
    empty: Names,
    /// By the address of the outer names, which the entry keeps in use, and the name inside them.
    nested: HashMap<(*const Vec<StrId>, StrId), [Names; 2]>,
    /// The entry that each name last had, which spares most hash lookups.
    latest: ByName<[Names; 2]>,
    seen: NameSet,
}

impl Lists {
    #[inline(always)]
    fn nested(&mut self, outer: &Names, name: StrId) -> Names {
        if let Some([_, names]) = self.latest.get(name).filter(|last| Rc::ptr_eq(&last[0], outer)) {
            return names.clone();
        }
        let names = self.look_up(outer, name);
        if self.latest.entries().len() < MOST_SHARED {
            let entry = [outer.clone(), names.clone()];
            *self.latest.get_or(name, || entry.clone()) = entry.clone();
        }
        names
    }

    fn look_up(&mut self, outer: &Names, name: StrId) -> Names {
        if let Some([_, names]) = self.nested.get(&(Rc::as_ptr(outer), name)) {
            return names.clone();
        }
        if self.nested.len() == MOST_SHARED {
            self.nested.clear();
        }
        let names = self.distinct(outer.iter().copied().chain([name]));
        self.nested.insert((Rc::as_ptr(outer), name), [outer.clone(), names.clone()]);
        names
    }

    fn distinct(&mut self, names: impl Iterator<Item = StrId>) -> Names {
        self.seen.clear();
        let mut distinct = Vec::with_capacity(names.size_hint().0);
        names.filter(|&name| self.seen.insert(name)).for_each(|name| distinct.push(name));
        distinct.into()
    }

    #[inline(always)]
    fn of(&mut self, inherited: &[StrId], Thread { open, names, .. }: &mut Thread) -> Names {
        if inherited.len() + open.len() > SHARED_DEPTH {
            return self.distinct(inherited.iter().copied().chain(open.iter().map(|one| one.name)));
        }
        if names.first().is_none_or(|first| !first.iter().eq(inherited)) {
            let outermost = self.empty.clone();
            *names = vec![inherited.iter().fold(outermost, |outer, &n| self.nested(&outer, n))];
        }
        for depth in names.len() - 1..open.len() {
            names.push(self.nested(&names[depth], open[depth].name));
        }
        names[open.len()].clone()
    }
}

pub(super) struct OpenRanges {
    rows: Rows<ranges::Row>,
    threads: Vec<Thread>,
    inherited: Vec<StrId>,
    lists: Lists,
    /// Serves the threads that have no range of their own.
    bare: Thread,
    /// The last answer: its thread, the time until which it holds, and its names.
    last: (Option<i64>, i64, Names),
    pub too_deep: i64,
}

impl OpenRanges {
    /// Unless it is `wanted`, it reads nothing, and no range is ever open.
    pub fn new(trace: &Trace, rank: i64, wanted: bool) -> Self {
        let never = Window { start_ns: i64::MAX, end_ns: i64::MAX };
        let window = if wanted { trace.window().widened(QUEUE_NS) } else { never };
        let scan = trace.scan(ranges::TABLE, &[col::end_ns, col::name, col::thread, col::kind]);
        let (threads, inherited, lists, bare) = Default::default();
        let (rows, last) = (
            scan.unsampled().window(window).ordered(rank).rows(),
            (None, i64::MIN, Names::default()),
        );
        OpenRanges { rows, threads, inherited, lists, bare, last, too_deep: 0 }
    }

    /// Gives the time at which the next range opens or closes.
    #[inline(always)]
    fn advance(&mut self, time_ns: i64) -> Result<i64> {
        let (mut until_ns, mut any_empty) = (i64::MAX, false);
        for thread in &mut self.threads {
            thread.close(time_ns);
            until_ns = until_ns.min(thread.first_end_ns());
            any_empty |= thread.open.is_empty();
        }
        if any_empty && self.threads.len() > 1 {
            self.threads.retain(|thread| !thread.open.is_empty());
        }
        while let Some(row) = self.rows.next_until(time_ns)? {
            let ranges::Row { name, start_ns, end_ns, kind, thread: id, .. } = row;
            if end_ns > time_ns {
                let index = self.threads.iter().position(|thread| thread.id == id);
                let index = index.unwrap_or_else(|| {
                    self.threads.push(Thread { id, ..Thread::default() });
                    self.threads.len() - 1
                });
                let annotation = kind.is_none_or(|kind| kind == word::ANNOTATION);
                let first_end_ns = self.threads[index].first_end_ns().min(end_ns);
                match &mut self.threads[index].open {
                    open if open.len() == MAX_DEPTH => self.too_deep += 1,
                    open => open.push(Open { name, start_ns, end_ns, first_end_ns, annotation }),
                }
                until_ns = until_ns.min(end_ns);
            }
        }
        Ok(until_ns.min(self.rows.next_start()?.unwrap_or(i64::MAX)))
    }

    /// The ranges that the last launch belongs to.
    #[inline(always)]
    pub fn names(&self) -> Names {
        self.last.2.clone()
    }

    #[inline(always)]
    pub fn advance_to(&mut self, time_ns: i64, thread: Option<i64>) -> Result<()> {
        if self.last.0 != thread || time_ns >= self.last.1 {
            let until_ns = self.advance(time_ns)?;
            let own = self.threads.iter().position(|open| open.id.is_some() && open.id == thread);
            self.inherited.clear();
            if self.threads.len() > usize::from(own.is_some()) {
                self.inherit(own);
            }
            let own = own.map_or(&mut self.bare, |own| &mut self.threads[own]);
            self.last = (thread, until_ns, self.lists.of(&self.inherited, own));
        }
        Ok(())
    }

    fn inherit(&mut self, own: Option<usize>) {
        let borrows = own.is_none_or(|own| self.threads[own].annotations().next().is_none());
        let lenders = self.threads.iter().filter(|open| borrows && open.id.is_some());
        let aged = lenders.filter_map(|open| Some((open.annotations().next()?.start_ns, open)));
        let lent = aged.min_by_key(|(start_ns, open)| (*start_ns, open.id)).into_iter();
        let common = self.threads.iter().filter(|open| open.id.is_none()).flat_map(|t| &t.open);
        let all = common.chain(lent.flat_map(|(_, open)| open.annotations()));
        self.lists.seen.clear();
        let names = all.map(|range| range.name);
        self.inherited.extend(names.filter(|&name| self.lists.seen.insert(name)));
    }
}
