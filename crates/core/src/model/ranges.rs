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
use crate::{ByName, Result, Rows, Trace, Window, grown};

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
    added: Vec<Option<u64>>,
    round: u64,
}

impl NameSet {
    fn clear(&mut self) {
        self.round += 1;
    }

    /// Says whether the name is new.
    #[inline]
    fn insert(&mut self, StrId(name): StrId) -> bool {
        grown(&mut self.added, name as usize).replace(self.round) != Some(self.round)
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

struct Thread {
    /// Ranges of no known thread apply to all threads.
    id: Option<i64>,
    open: Vec<Open>,
    /// What it takes from other threads, then that and each further range of `open`, as far as
    /// a launch has needed. Most ranges come and go at the top, and leave the rest as it is.
    names: Vec<Names>,
}

impl Thread {
    fn new(id: Option<i64>, lists: &Lists) -> Thread {
        Thread { id, open: Vec::new(), names: vec![lists.empty.clone()] }
    }

    #[inline(always)]
    fn first_end_ns(&self) -> i64 {
        self.open.last().map_or(i64::MAX, |last| last.first_end_ns)
    }

    #[inline(always)]
    fn close(&mut self, time_ns: i64) {
        while self.first_end_ns() <= time_ns {
            if self.open.pop_if(|last| last.end_ns <= time_ns).is_none() {
                return self.close_outer(time_ns);
            }
            if self.names.len() > self.open.len() + 1 {
                self.names.pop();
            }
        }
    }

    /// Ranges need not nest.
    #[cold]
    fn close_outer(&mut self, time_ns: i64) {
        self.names.truncate(self.open.partition_point(|range| range.first_end_ns > time_ns) + 1);
        let mut first_end_ns = i64::MAX;
        self.open.retain_mut(|range| {
            let stays = range.end_ns > time_ns;
            first_end_ns = first_end_ns.min(if stays { range.end_ns } else { i64::MAX });
            range.first_end_ns = first_end_ns;
            stays
        });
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
        match self.latest.get(name) {
            Some([last, names]) if Rc::ptr_eq(last, outer) => names.clone(),
            _ => self.look_up(outer, name),
        }
    }

    fn look_up(&mut self, outer: &Names, name: StrId) -> Names {
        if self.nested.len() == MOST_SHARED {
            self.nested.clear();
        }
        let key = (Rc::as_ptr(outer), name);
        let entry = self.nested.get(&key).cloned().unwrap_or_else(|| {
            let entry = [outer.clone(), self.distinct(outer.iter().copied().chain([name]))];
            self.nested.insert(key, entry.clone());
            entry
        });
        if self.latest.entries().len() < MOST_SHARED {
            *self.latest.get_or(name, || entry.clone()) = entry.clone();
        }
        entry[1].clone()
    }

    fn distinct(&mut self, names: impl Iterator<Item = StrId>) -> Names {
        self.seen.clear();
        let mut distinct = Vec::with_capacity(names.size_hint().0);
        names.filter(|&name| self.seen.insert(name)).for_each(|name| distinct.push(name));
        distinct.into()
    }

    /// Completes a thread's `names`. Beyond `SHARED_DEPTH`, it gives the whole list instead.
    #[inline(always)]
    fn fill(&mut self, Thread { open, names, .. }: &mut Thread) -> Option<Names> {
        if names[0].len() + open.len() > SHARED_DEPTH {
            return Some(
                self.distinct(names[0].iter().copied().chain(open.iter().map(|it| it.name))),
            );
        }
        while let Some(range) = open.get(names.len() - 1) {
            names.push(self.nested(&names[names.len() - 1], range.name));
        }
        None
    }
}

pub(super) struct OpenRanges {
    rows: Rows<ranges::Row>,
    /// That of the last launch. Ranges of no known thread are among the others.
    own: Thread,
    others: Vec<Thread>,
    inherited: Vec<StrId>,
    lists: Lists,
    /// The answer for `own`, where that is too deep to be among its `names`.
    deep: Option<Names>,
    /// Nothing opens or closes before this.
    until_ns: i64,
    pub too_deep: i64,
}

impl OpenRanges {
    /// Unless it is `wanted`, it reads nothing, and no range is ever open.
    pub fn new(trace: &Trace, rank: i64, wanted: bool) -> Self {
        let never = Window { start_ns: i64::MAX, end_ns: i64::MAX };
        let window = if wanted { trace.window().widened(QUEUE_NS) } else { never };
        let scan = trace.scan(ranges::TABLE, &[col::end_ns, col::name, col::thread, col::kind]);
        let rows = scan.unsampled().window(window).ordered(rank).rows();
        let (others, inherited, lists, deep, too_deep) = Default::default();
        let own = Thread::new(None, &lists);
        OpenRanges { rows, own, others, inherited, lists, deep, until_ns: i64::MIN, too_deep }
    }

    /// The ranges that a launch belongs to.
    #[inline(always)]
    pub fn at(&mut self, time_ns: i64, thread: Option<i64>) -> Result<&Names> {
        if self.own.id != thread {
            self.switch(thread);
        }
        if time_ns >= self.until_ns {
            self.advance(time_ns)?;
        }
        Ok(self.deep.as_ref().unwrap_or_else(|| &self.own.names[self.own.names.len() - 1]))
    }

    #[inline(always)]
    fn advance(&mut self, time_ns: i64) -> Result<()> {
        self.own.close(time_ns);
        while let Some(row) = self.rows.next_until(time_ns)? {
            let ranges::Row { name, start_ns, end_ns, kind, thread: id, .. } = row;
            if end_ns > time_ns {
                let is_own = id.is_some() && id == self.own.id;
                let thread = if is_own { &mut self.own } else { self.other(id, time_ns) };
                let annotation = kind.is_none_or(|kind| kind == word::ANNOTATION);
                let first_end_ns = thread.first_end_ns().min(end_ns);
                match &mut thread.open {
                    open if open.len() == MAX_DEPTH => self.too_deep += 1,
                    open => open.push(Open { name, start_ns, end_ns, first_end_ns, annotation }),
                }
            }
        }
        self.until_ns = self.own.first_end_ns().min(self.rows.next_start()?.unwrap_or(i64::MAX));
        if !(self.others.is_empty() && self.own.names[0].is_empty()) {
            self.inherit(time_ns);
        }
        self.deep = self.lists.fill(&mut self.own);
        Ok(())
    }

    #[inline(never)]
    fn other(&mut self, id: Option<i64>, time_ns: i64) -> &mut Thread {
        let at = self.others.iter().position(|thread| thread.id == id).unwrap_or_else(|| {
            self.others.push(Thread::new(id, &self.lists));
            self.others.len() - 1
        });
        self.others[at].close(time_ns);
        &mut self.others[at]
    }

    #[inline(never)]
    fn switch(&mut self, id: Option<i64>) {
        let known = self.others.iter().position(|thread| id.is_some() && thread.id == id);
        let next = known.map(|at| self.others.swap_remove(at));
        let last =
            std::mem::replace(&mut self.own, next.unwrap_or_else(|| Thread::new(id, &self.lists)));
        self.others.extend(Some(last).filter(|last| !last.open.is_empty()));
        self.until_ns = i64::MIN;
    }

    /// Brings the other threads up to `time_ns`, and takes from them what applies to `own`.
    #[inline(never)]
    fn inherit(&mut self, time_ns: i64) {
        self.others.retain_mut(|thread| {
            thread.close(time_ns);
            self.until_ns = self.until_ns.min(thread.first_end_ns());
            !thread.open.is_empty()
        });
        let borrows = self.own.annotations().next().is_none();
        let lenders = self.others.iter().filter(|open| borrows && open.id.is_some());
        let aged = lenders.filter_map(|open| Some((open.annotations().next()?.start_ns, open)));
        let lent = aged.min_by_key(|(start_ns, open)| (*start_ns, open.id)).into_iter();
        let common = self.others.iter().filter(|open| open.id.is_none()).flat_map(|t| &t.open);
        let all = common.chain(lent.flat_map(|(_, open)| open.annotations()));
        self.lists.seen.clear();
        self.inherited.clear();
        let names = all.map(|range| range.name);
        self.inherited.extend(names.filter(|&name| self.lists.seen.insert(name)));
        if *self.own.names[0] != self.inherited {
            let (names, outermost) = (self.inherited.iter().copied(), self.lists.empty.clone());
            self.own.names = vec![match names.len() > SHARED_DEPTH {
                true => self.lists.distinct(names),
                false => names.fold(outermost, |outer, name| self.lists.nested(&outer, name)),
            }];
        }
    }
}
