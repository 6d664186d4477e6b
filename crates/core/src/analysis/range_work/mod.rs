//! The GPU work that each range launched.

mod join;
mod open;

use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::{copies, kernels, ranges};
use rayon::prelude::*;

pub use self::join::for_each;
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

fn of_rank(trace: &Trace, rank: i64) -> Result<RankWork> {
    let mut found = RankWork { rank, by_range: ByName::default(), sorts: Vec::new() };
    if trace.scan(ranges::TABLE, &[]).rank(rank).most_rows() == 0 {
        return Ok(found);
    }
    let window = trace.window();
    let mut room = MOST_TIMES / trace.ranks().len();
    let mut known = ByName::<Vec<_>>::default();
    for_each(trace, rank, |work, names| {
        let key = (work.is_kernel, work.device, (work.end_ns - work.start_ns).checked_ilog2());
        let sorts = known.get_or(work.name, Vec::new);
        let sort = sorts.iter().find(|sort: &&(_, u32)| sort.0 == key).map(|sort| sort.1);
        let sort = sort.unwrap_or_else(|| {
            sorts.push((key, found.sorts.len() as u32));
            found.sorts.push(*work);
            found.sorts.len() as u32 - 1
        });
        let inside_ns = work.end_ns.min(window.end_ns) - work.start_ns.max(window.start_ns);
        for &name in names {
            let new = || Launched {
                ns_by_sort: (room > 0).then(HashMap::default),
                ..Launched::default()
            };
            let launched = found.by_range.get_or(name, new);
            launched.add(work);
            if let Some(times) = &mut launched.ns_by_sort {
                *times.entry(sort).or_insert_with(|| {
                    room = room.saturating_sub(1);
                    0
                }) += inside_ns;
            }
        }
    })?;
    Ok(found)
}

/// One pass, which serves both the time and the energy of ranges.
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
