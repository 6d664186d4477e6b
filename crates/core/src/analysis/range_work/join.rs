//! Joins GPU work to the host ranges that launched it.
//!
//! Work belongs to the ranges that were open on its thread when its launch call began. A thread
//! with no annotation of its own also takes those of the thread that has the oldest one open:
//! that is how autograd's thread comes under a `backward` range. Work whose launch call is
//! unknown takes those same annotations, at the time that it started on the GPU.

use gpuscope_format::schema::api_calls::{self, col};
use gpuscope_format::word;

use super::open::{MAX_DEPTH, Names, OpenRanges};
use crate::analysis::calls::{Calls, QUEUE_NS, SKEW_NS};
use crate::analysis::work::{Work, WorkStream};
use crate::{Result, Rows, Trace};

/// Calls `visit` for each kernel and copy of a rank, in the order that they started,
/// with the distinct names of the ranges that it belongs to, and whether it overlaps no other.
pub fn for_each(
    trace: &Trace,
    rank: i64,
    mut visit: impl FnMut(&Work, &Names, bool),
) -> Result<()> {
    let window = trace.window().widened(QUEUE_NS);
    let scan = trace.scan(api_calls::TABLE, &[col::thread, col::correlation]);
    let mut coming: Rows<api_calls::Row> = scan.window(window).ordered(rank).rows();
    let (mut on_host, mut on_gpu) = (OpenRanges::new(trace, rank, window), None);
    let mut calls = Calls::default();
    let mut stream = WorkStream::new(trace, rank, true);
    let mut latest_ns = i64::MIN;
    while let Some(work) = stream.next_work()? {
        let alone = latest_ns <= work.start_ns && work.end_ns <= stream.next_start()?;
        latest_ns = latest_ns.max(work.end_ns);
        while let Some(call) = coming.next_until(work.start_ns + SKEW_NS)? {
            if let Some(id) = call.correlation {
                calls.add(id, on_host.at(call.start_ns, call.thread)?);
            }
        }
        match work.correlation.and_then(|id| calls.find(id)) {
            Some(names) => visit(&work, names, alone),
            None => {
                let open = on_gpu.get_or_insert_with(|| OpenRanges::new(trace, rank, window));
                visit(&work, &open.at(work.start_ns, None)?, alone);
            }
        }
    }
    let message = format!("ranges nested over {MAX_DEPTH} deep were given no GPU work");
    let too_deep = on_host.too_deep.max(on_gpu.map_or(0, |open| open.too_deep));
    trace.note(word::WARNING, rank, "range-depth", too_deep, &message);
    Ok(())
}
