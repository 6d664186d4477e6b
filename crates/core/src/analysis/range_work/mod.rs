//! The GPU work that each range launched.

mod join;
mod open;

use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::{copies, kernels, ranges};
use rayon::prelude::*;

pub use self::join::for_each;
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
    #[inline]
    fn add(&mut self, work: &Work) {
        self.kernel_count += i64::from(work.is_kernel);
        let total = if work.is_kernel { &mut self.kernel_ns } else { &mut self.copy_ns };
        *total = total.saturating_add(work.end_ns - work.start_ns);
        let known = self.busy.iter().position(|(device, _)| *device == work.device);
        let index = known.unwrap_or_else(|| {
            self.busy.push((work.device, Union::default()));
            self.busy.len() - 1
        });
        self.busy[index].1.add(work.start_ns, work.end_ns);
    }

    fn busy_ns(&self) -> i64 {
        self.busy.iter().map(|(_, busy)| busy.total_ns).fold(0, i64::saturating_add)
    }
}

/// Time that is owed to a range name, and not yet in its map.
struct Owed {
    name: StrId,
    ns: i64,
}

/// One sort of work, and what it owes at each depth. A kernel nearly always runs inside the same
/// ranges as it did the last time, so this spares a hash lookup for each of them.
struct Sort {
    key: (bool, Option<i64>, Option<u32>),
    index: u32,
    owed: Vec<Owed>,
}

struct Tally {
    found: RankWork,
    /// How many more times by sort may be held.
    room: usize,
}

impl Tally {
    fn settle(&mut self, sort: u32, owed: Owed) {
        let launched = self.found.by_range.get_mut(owed.name);
        if let Some(times) = launched.and_then(|launched| launched.ns_by_sort.as_mut()) {
            let before = times.len();
            *times.entry(sort).or_default() += owed.ns;
            self.room = self.room.saturating_sub(times.len() - before);
        }
    }

    #[inline]
    fn add(&mut self, sorts: &mut Vec<Sort>, work: &Work, names: &[StrId], inside_ns: i64) {
        let key = (work.is_kernel, work.device, (work.end_ns - work.start_ns).checked_ilog2());
        let at = sorts.iter().position(|sort| sort.key == key).unwrap_or_else(|| {
            sorts.push(Sort { key, index: self.found.sorts.len() as u32, owed: Vec::new() });
            self.found.sorts.push(*work);
            sorts.len() - 1
        });
        let sort = &mut sorts[at];
        for (depth, &name) in names.iter().enumerate() {
            let ns_by_sort = || (self.room > 0).then(HashMap::default);
            let new = || Launched { ns_by_sort: ns_by_sort(), ..Launched::default() };
            self.found.by_range.get_or(name, new).add(work);
            let now = Owed { name, ns: inside_ns };
            match sort.owed.get_mut(depth) {
                Some(owed) if owed.name == name => owed.ns += inside_ns,
                Some(owed) => self.settle(sort.index, std::mem::replace(owed, now)),
                None => sort.owed.push(now),
            }
        }
    }
}

fn of_rank(trace: &Trace, rank: i64) -> Result<RankWork> {
    let found = RankWork { rank, by_range: ByName::default(), sorts: Vec::new() };
    if trace.scan(ranges::TABLE, &[]).rank(rank).most_rows() == 0 {
        return Ok(found);
    }
    let window = trace.window();
    let mut tally = Tally { found, room: MOST_TIMES / trace.ranks().len() };
    let (mut sorts, mut times) = (ByName::default(), Times::new(trace));
    for_each(trace, rank, |work, names| {
        times.add(trace, work);
        let inside_ns = work.end_ns.min(window.end_ns) - work.start_ns.max(window.start_ns);
        tally.add(sorts.get_or(work.name, Vec::new), work, names, inside_ns);
    })?;
    times.share(trace, rank)?;
    for sort in sorts.into_entries().into_iter().flat_map(|(_, sorts)| sorts) {
        sort.owed.into_iter().for_each(|owed| tally.settle(sort.index, owed));
    }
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
