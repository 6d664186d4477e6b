//! The GPU work that each range launched.

mod join;
mod open;

use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::{copies, kernels, ranges};
use rayon::prelude::*;

pub use self::join::for_each;
use self::open::Names;
use super::gpu_time::Times;
use super::summary;
use super::work::{Union, Work};
use crate::{ByName, Frame, Result, Trace, Window};

/// A job that numbers its ranges has endless names. Once this many times by sort are held,
/// over all ranks, further names get none.
const MOST_TIMES: usize = 1 << 22;

/// What the ranges of one name launched on one rank.
#[derive(Default)]
pub struct Launched {
    kernel_count: i64,
    kernel_ns: i64,
    copy_ns: i64,
    /// The time of the work that overlaps no other, and the union of the rest on each device.
    alone_ns: i64,
    busy: Vec<(Option<i64>, Union)>,
    /// The time within the window of each sort of work, by its place in [`RankWork::sorts`].
    pub ns_by_sort: Option<HashMap<u32, i64>>,
}

pub struct RankWork {
    pub rank: i64,
    pub by_range: ByName<Launched>,
    /// An example of each sort of work: one name, on one device, within a factor of two in length.
    pub sorts: Vec<Work>,
}

impl Launched {
    fn add_overlapping(&mut self, work: &Work) {
        let known = self.busy.iter().position(|(device, _)| *device == work.device);
        let index = known.unwrap_or_else(|| {
            self.busy.push((work.device, Union::default()));
            self.busy.len() - 1
        });
        self.busy[index].1.add(work.start_ns, work.end_ns);
    }

    fn busy_ns(&self) -> i64 {
        self.busy.iter().map(|(_, busy)| busy.total_ns).fold(self.alone_ns, i64::saturating_add)
    }
}

/// Work of one sort that is owed to a range name.
#[derive(Clone, Copy, Default)]
struct Owed {
    count: i64,
    total_ns: i64,
    alone_ns: i64,
    inside_ns: i64,
}

impl Owed {
    #[inline]
    fn add(&mut self, more: Owed) {
        self.count += more.count;
        self.total_ns = self.total_ns.saturating_add(more.total_ns);
        self.alone_ns = self.alone_ns.saturating_add(more.alone_ns);
        self.inside_ns = self.inside_ns.saturating_add(more.inside_ns);
    }
}

/// One sort of work. A kernel nearly always runs inside the same ranges as it did the last time,
/// or all but a few, so this spares a hash lookup for each of them.
struct Sort {
    key: (bool, Option<i64>, Option<u32>),
    index: u32,
    /// The ranges that it last ran in, and what it owes to them all.
    names: Names,
    latest: Owed,
    /// What it owes from before that, at each depth.
    earlier: Vec<(StrId, Owed)>,
}

struct Tally {
    found: RankWork,
    window: Window,
    /// How many more times by sort may be held.
    room: usize,
}

impl Tally {
    fn launched(&mut self, name: StrId) -> &mut Launched {
        let ns_by_sort = || (self.room > 0).then(HashMap::default);
        let new = || Launched { ns_by_sort: ns_by_sort(), ..Launched::default() };
        self.found.by_range.get_or(name, new)
    }

    fn settle(&mut self, sort: u32, (name, owed): (StrId, Owed)) {
        let is_kernel = self.found.sorts[sort as usize].is_kernel;
        let launched = self.launched(name);
        launched.kernel_count += owed.count * i64::from(is_kernel);
        let total = if is_kernel { &mut launched.kernel_ns } else { &mut launched.copy_ns };
        *total = total.saturating_add(owed.total_ns);
        launched.alone_ns = launched.alone_ns.saturating_add(owed.alone_ns);
        if let Some(times) = &mut launched.ns_by_sort {
            let before = times.len();
            let ns = times.entry(sort).or_default();
            *ns = ns.saturating_add(owed.inside_ns);
            let added = times.len() - before;
            self.room = self.room.saturating_sub(added);
        }
    }

    /// Puts a sort inside other ranges, and settles with those that it leaves.
    fn shift(&mut self, sort: &mut Sort, names: &Names) {
        let latest = std::mem::take(&mut sort.latest);
        sort.earlier[..sort.names.len()].iter_mut().for_each(|(_, owed)| owed.add(latest));
        for (depth, &name) in names.iter().enumerate() {
            let now = (name, Owed::default());
            match sort.earlier.get_mut(depth) {
                Some(known) if known.0 == name => continue,
                Some(known) => self.settle(sort.index, std::mem::replace(known, now)),
                None => sort.earlier.push(now),
            }
            self.launched(name);
        }
        sort.names = names.clone();
    }

    #[inline]
    fn add(&mut self, sorts: &mut Vec<Sort>, work: &Work, names: &Names, alone: bool) {
        let total_ns = work.end_ns - work.start_ns;
        let key = (work.is_kernel, work.device, total_ns.checked_ilog2());
        let at = sorts.iter().position(|sort| sort.key == key).unwrap_or_else(|| {
            let (names, latest, earlier) = Default::default();
            sorts.push(Sort { key, index: self.found.sorts.len() as u32, names, latest, earlier });
            self.found.sorts.push(*work);
            sorts.len() - 1
        });
        let sort = &mut sorts[at];
        if !Rc::ptr_eq(&sort.names, names) {
            self.shift(sort, names);
        }
        let Window { start_ns, end_ns } = self.window;
        let inside_ns = work.end_ns.min(end_ns) - work.start_ns.max(start_ns);
        let alone_ns = if alone { total_ns } else { 0 };
        sort.latest.add(Owed { count: 1, total_ns, alone_ns, inside_ns });
        if !alone {
            names.iter().for_each(|&name| self.launched(name).add_overlapping(work));
        }
    }

    fn close(&mut self, mut sort: Sort) {
        self.shift(&mut sort, &Names::default());
        sort.earlier.into_iter().for_each(|owed| self.settle(sort.index, owed));
    }
}

fn of_rank(trace: &Trace, rank: i64) -> Result<RankWork> {
    let found = RankWork { rank, by_range: ByName::default(), sorts: Vec::new() };
    if trace.scan(ranges::TABLE, &[]).rank(rank).most_rows() == 0 {
        return Ok(found);
    }
    let mut tally = Tally { found, window: trace.window(), room: MOST_TIMES / trace.ranks().len() };
    let (mut sorts, mut times) = (ByName::default(), Times::new(trace));
    for_each(trace, rank, |work, names, alone| {
        times.add(trace, work);
        tally.add(sorts.get_or(work.name, Vec::new), work, names, alone);
    })?;
    times.share(trace, rank)?;
    sorts
        .into_entries()
        .into_iter()
        .flat_map(|(_, sorts)| sorts)
        .for_each(|sort| tally.close(sort));
    Ok(tally.found)
}

/// One pass, which serves the time and the energy of ranges, and `gpu_time`.
pub fn launched(trace: &Trace) -> Result<Arc<Vec<RankWork>>> {
    trace.memo("range work", || {
        trace.ranks().into_par_iter().map(|rank| of_rank(trace, rank)).collect()
    })
}

/// A row for each range name: its statistics on the host, and the GPU work that it launched.
pub fn range_summary(trace: &Trace) -> Result<Frame> {
    let ranks = launched(trace)?;
    let mut frame = summary::by_name(trace, ranges::TABLE, ranges::col::name)?;
    // A trace with no GPU timeline does not show that a range launched nothing.
    let any_work = [kernels::TABLE, copies::TABLE]
        .iter()
        .any(|table| trace.scan(table, &[]).window(Window::ALL).most_rows() > 0);
    let total = |name: StrId, get: fn(&Launched) -> i64| {
        let each = ranks.iter().filter_map(|rank| rank.by_range.get(name));
        any_work.then(|| each.map(get).fold(0, i64::saturating_add))
    };
    let names = frame.column::<StrId>("name");
    let work = Frame::of(&names)
        .cells("gpu_ns", |&name| total(name, Launched::busy_ns))
        .cells("kernel_count", |&name| total(name, |launched| launched.kernel_count))
        .cells("kernel_ns", |&name| total(name, |launched| launched.kernel_ns))
        .cells("copy_ns", |&name| total(name, |launched| launched.copy_ns));
    frame.columns.extend(work.done().columns);
    Ok(frame)
}
