//! Joins GPU work to the host ranges that launched it.
//!
//! Work belongs to the ranges that were open on its thread when its launch call began. A thread
//! with no annotation of its own also takes those of the thread that has the oldest one open:
//! that is how autograd's thread comes under a `backward` range. Work whose launch call is
//! unknown takes those same annotations, at the time that it started on the GPU.

use std::collections::VecDeque;

use gpuscope_format::schema::api_calls::{self, col};
use gpuscope_format::{StrId, word};

use super::open::{MAX_DEPTH, Names, OpenRanges};
use crate::analysis::work::{Work, WorkStream};
use crate::{Result, Rows, Trace};

/// A launch call may seem to begin this long after its work, since the two clocks differ.
const SKEW_NS: i64 = 2_000_000;
/// With a time window, launch calls are looked for this long before it.
const QUEUE_NS: i64 = 10_000_000_000;
/// This many calls are remembered. CUDA queues about a thousand launches on a stream.
const REMEMBERED_CALLS: usize = 1 << 17;

/// Recent calls by correlation id. Ids climb, and work runs in about the order of its calls,
/// so both ends of this are nearly always one step from where they were.
#[derive(Default)]
struct Calls {
    sorted: VecDeque<(i64, Names)>,
    last_found: usize,
}

impl Calls {
    fn add(&mut self, id: i64, names: Names) {
        if self.sorted.len() == REMEMBERED_CALLS {
            self.sorted.pop_front();
            self.last_found = self.last_found.saturating_sub(1);
        }
        match self.sorted.back() {
            Some(last) if last.0 >= id => match self.search(id) {
                Ok(index) => self.sorted[index].1 = names,
                Err(index) => self.sorted.insert(index, (id, names)),
            },
            _ => self.sorted.push_back((id, names)),
        }
    }

    fn search(&self, id: i64) -> Result<usize, usize> {
        self.sorted.binary_search_by_key(&id, |call| call.0)
    }

    fn find(&mut self, id: i64) -> Option<&Names> {
        let mut near = self.last_found..self.sorted.len().min(self.last_found + 4);
        self.last_found =
            near.find(|&at| self.sorted[at].0 == id).or_else(|| self.search(id).ok())?;
        Some(&self.sorted[self.last_found].1)
    }
}

/// Calls `visit` for each kernel and copy of a rank, in the order that they started,
/// with the distinct names of the ranges that it belongs to.
pub fn for_each(trace: &Trace, rank: i64, mut visit: impl FnMut(&Work, &[StrId])) -> Result<()> {
    let window = trace.window().widened(QUEUE_NS);
    let scan = trace.scan(api_calls::TABLE, &[col::thread, col::correlation]);
    let mut coming: Rows<api_calls::Row> = scan.window(window).ordered(rank).rows();
    let (mut on_host, mut on_gpu) = (OpenRanges::new(trace, rank, window), None);
    let mut calls = Calls::default();
    let mut stream = WorkStream::new(trace, rank, true);
    while let Some(work) = stream.next_work()? {
        while let Some(call) = coming.next_until(work.start_ns + SKEW_NS)? {
            if let Some(id) = call.correlation {
                calls.add(id, on_host.at(call.start_ns, call.thread)?);
            }
        }
        match work.correlation.and_then(|id| calls.find(id)) {
            Some(names) => visit(&work, names),
            None => {
                let open = on_gpu.get_or_insert_with(|| OpenRanges::new(trace, rank, window));
                visit(&work, &open.at(work.start_ns, None)?);
            }
        }
    }
    let message = format!("ranges nested over {MAX_DEPTH} deep were given no GPU work");
    let too_deep = on_host.too_deep.max(on_gpu.map_or(0, |open| open.too_deep));
    trace.note(word::WARNING, rank, "range-depth", too_deep, &message);
    Ok(())
}
