//! Joins GPU work to the host ranges that launched it.
//!
//! Work belongs to the ranges that were open on its thread when its launch call began. A thread
//! with no annotation of its own also takes those of the thread that has the oldest one open:
//! that is how autograd's thread comes under a `backward` range. Work whose launch call is
//! unknown takes those same annotations, at the time that it started on the GPU.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashMap;
use gpuscope_format::schema::{api_calls, copies, kernels, ranges};
use gpuscope_format::{StrId, word};
use rayon::prelude::*;

use super::summary;
use super::work::{Union, Work, WorkStream};
use crate::{ByName, Frame, Result, Rows, Trace, Window};

/// A launch call may seem to begin this long after its work, since the two clocks differ.
const SKEW_NS: i64 = 2_000_000;
/// With a time window, launch calls are looked for this long before it.
const QUEUE_NS: i64 = 10_000_000_000;
/// At least this many launch calls are remembered. CUDA queues about a thousand on a stream.
const REMEMBERED_CALLS: usize = 1 << 17;
/// Beyond this depth on one thread, further ranges get no work.
const MAX_DEPTH: usize = 1024;

#[derive(Clone, Copy)]
struct Open {
    name: StrId,
    start_ns: i64,
    end_ns: i64,
    annotation: bool,
}

/// The distinct names of the ranges around a launch, outermost first.
type Names = Rc<[StrId]>;

/// The ranges of one rank that are open at a time which only moves forward.
struct OpenRanges {
    rows: Rows<ranges::Row>,
    /// Ranges of no known thread apply to all threads.
    by_thread: BTreeMap<Option<i64>, Vec<Open>>,
    /// The next time at which a range opens or closes. `cached` holds until then.
    next_change_ns: i64,
    cached: Vec<(Option<i64>, Names)>,
    too_deep: i64,
}

impl OpenRanges {
    fn new(trace: &Trace, rank: i64) -> Self {
        use ranges::col::{end_ns, kind, name, thread};
        let scan = trace.scan(ranges::TABLE, &[end_ns, name, thread, kind]);
        OpenRanges {
            rows: scan.window(trace.window().widened(QUEUE_NS)).ordered(rank).rows(),
            by_thread: BTreeMap::new(),
            next_change_ns: i64::MIN,
            cached: Vec::new(),
            too_deep: 0,
        }
    }

    fn advance(&mut self, time_ns: i64) -> Result<()> {
        self.cached.clear();
        self.by_thread.retain(|_, open| {
            open.retain(|range| range.end_ns > time_ns);
            !open.is_empty()
        });
        while let Some(row) = self.rows.next_until(time_ns)? {
            if row.end_ns > time_ns {
                let ranges::Row { name, start_ns, end_ns, kind, .. } = row;
                let annotation = kind.is_none_or(|kind| kind == word::ANNOTATION);
                match self.by_thread.entry(row.thread).or_default() {
                    open if open.len() == MAX_DEPTH => self.too_deep += 1,
                    open => open.push(Open { name, start_ns, end_ns, annotation }),
                }
            }
        }
        let ends = self.by_thread.values().flatten().map(|range| range.end_ns);
        self.next_change_ns = ends.chain(self.rows.next_start()?).min().unwrap_or(i64::MAX);
        Ok(())
    }

    fn at(&mut self, time_ns: i64, thread: Option<i64>) -> Result<Names> {
        if time_ns >= self.next_change_ns {
            self.advance(time_ns)?;
        }
        if let Some((_, names)) = self.cached.iter().find(|(known, _)| *known == thread) {
            return Ok(names.clone());
        }
        let of = |thread| self.by_thread.get(&thread).map_or(&[][..], Vec::as_slice);
        let own = if thread.is_some() { of(thread) } else { &[] };
        let oldest = |open: &[Open]| open.iter().find(|range| range.annotation).map(|r| r.start_ns);
        let lenders = self.by_thread.range(Some(i64::MIN)..).filter(|_| oldest(own).is_none());
        let lender =
            lenders.filter_map(|(_, open)| Some((oldest(open)?, open))).min_by_key(|l| l.0);
        let borrowed = lender.iter().flat_map(|(_, open)| open.iter().filter(|r| r.annotation));
        let mut names = Vec::new();
        for range in of(None).iter().chain(borrowed).chain(own) {
            if !names.contains(&range.name) {
                names.push(range.name);
            }
        }
        let names = Names::from(names);
        self.cached.push((thread, names.clone()));
        Ok(names)
    }
}

/// Calls `visit` for each kernel and copy of a rank, in the order that they started,
/// with the distinct names of the ranges that it belongs to.
pub fn for_each(trace: &Trace, rank: i64, mut visit: impl FnMut(&Work, &[StrId])) -> Result<()> {
    use api_calls::col::{correlation, thread};
    let scan = trace.scan(api_calls::TABLE, &[thread, correlation]);
    let mut calls: Rows<api_calls::Row> =
        scan.window(trace.window().widened(QUEUE_NS)).ordered(rank).rows();
    let mut on_host = OpenRanges::new(trace, rank);
    let mut on_gpu = None;
    let (mut recent, mut older) = (HashMap::default(), HashMap::default());
    let mut stream = WorkStream::new(trace, rank, true);
    while let Some(work) = stream.next_work()? {
        while let Some(call) = calls.next_until(work.start_ns + SKEW_NS)? {
            let Some(id) = call.correlation else { continue };
            if recent.len() == REMEMBERED_CALLS {
                std::mem::swap(&mut recent, &mut older);
                recent.clear();
            }
            recent.insert(id, on_host.at(call.start_ns, call.thread)?);
        }
        match work.correlation.and_then(|id| recent.get(&id).or_else(|| older.get(&id))) {
            Some(names) => visit(&work, names),
            None => {
                let open = on_gpu.get_or_insert_with(|| OpenRanges::new(trace, rank));
                visit(&work, &open.at(work.start_ns, None)?);
            }
        }
    }
    let message = format!("ranges nested over {MAX_DEPTH} deep were given no GPU work");
    trace.note(word::WARNING, rank, "range-depth", on_host.too_deep, &message);
    Ok(())
}

#[derive(Clone, Default)]
struct Launched {
    kernel_count: i64,
    kernel_ns: i64,
    copy_ns: i64,
    busy: Vec<(Option<i64>, Union)>,
}

impl Launched {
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

    fn merge(&mut self, other: Launched) {
        self.kernel_count += other.kernel_count;
        self.kernel_ns = self.kernel_ns.saturating_add(other.kernel_ns);
        self.copy_ns = self.copy_ns.saturating_add(other.copy_ns);
        self.busy.extend(other.busy);
    }

    fn busy_ns(&self) -> i64 {
        self.busy.iter().fold(0, |total, (_, busy)| total.saturating_add(busy.total_ns))
    }
}

/// A row for each range name: its statistics on the host, and the GPU work that it launched.
pub fn range_summary(trace: &Trace) -> Result<Frame> {
    let mut frame = summary::by_name(trace, ranges::TABLE, ranges::col::name)?;
    let of_rank = |rank| {
        let mut launched = ByName::default();
        if trace.scan(ranges::TABLE, &[]).rank(rank).most_rows() > 0 {
            for_each(trace, rank, |work, names| {
                names.iter().for_each(|&name| launched.get_or(name, Launched::default).add(work));
            })?;
        }
        Ok(launched)
    };
    let launched = trace.ranks().into_par_iter().map(of_rank).try_reduce(
        ByName::default,
        |mut all, more| {
            all.merge(more, Launched::merge);
            Ok(all)
        },
    )?;
    // A trace with no GPU timeline does not show that a range launched nothing.
    let any_work = [kernels::TABLE, copies::TABLE]
        .iter()
        .any(|table| trace.scan(table, &[]).window(Window::ALL).most_rows() > 0);
    let nothing = any_work.then(Launched::default);
    let names = frame.column::<StrId>("name");
    let rows: Vec<_> = names.iter().map(|&name| launched.get(name).or(nothing.as_ref())).collect();
    let work = Frame::of(&rows)
        .cells("gpu_ns", |row| row.map(Launched::busy_ns))
        .cells("kernel_count", |row| row.map(|row| row.kernel_count))
        .cells("kernel_ns", |row| row.map(|row| row.kernel_ns))
        .cells("copy_ns", |row| row.map(|row| row.copy_ns));
    frame.columns.extend(work.done().columns);
    Ok(frame)
}
