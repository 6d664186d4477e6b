//! The source lines that leave the GPU idle, and the steps that they make slow.

mod pauses;
mod scan;
mod slow_steps;
mod stacks;
mod threads;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::schema::host_samples;

pub(super) use self::pauses::{Activity, Pauses};
use self::scan::Cause;
pub(super) use self::scan::{HostScan, HostStalls};
pub use self::slow_steps::slow_steps;
pub(super) use self::stacks::Location;
use self::stacks::{StackId, Stacks};
use super::pass::{self, Rank};
use crate::frame::Builder;
use crate::{Frame, Result, Trace};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Kind {
    DataLoader,
    Gc,
    Gil,
    Io,
    Sleep,
    GpuWait,
    Allocator,
    Compile,
    Cores,
    Compute,
    Blocked,
    Unknown,
}

impl Kind {
    const ALL: [Kind; 12] = {
        use Kind::*;
        [
            DataLoader, Gc, Gil, Io, Sleep, GpuWait, Allocator, Compile, Cores, Compute, Blocked,
            Unknown,
        ]
    };

    fn name(self) -> &'static str {
        let names = "data_loader gc gil io sleep gpu_wait allocator compile cores compute blocked";
        names.split(' ').nth(self as usize).unwrap_or("unknown")
    }
}

/// An error is not cached, so this one must come before the pass.
fn ranks(trace: &Trace) -> Result<Vec<Arc<Rank>>> {
    for rank in trace.ranks() {
        if scan::sampling(trace, rank)?.is_some() {
            return pass::ranks(trace);
        }
    }
    let how = "Record with `gpuscope record`, or give PyTorch's profiler with_stack=True.";
    Err(trace.missing("stacks of the host's threads", how))
}

/// Adds the columns `file`, `line`, `function` and `kind`.
fn with_cause<'a, 'b, R>(
    frame: Builder<'a, R>,
    get: impl Fn(&R) -> Option<(&'b Stacks, Cause)>,
) -> Builder<'a, R> {
    with_place(frame, |row| get(row).and_then(|(stacks, cause)| Some(stacks.place(cause.0?))))
        .text("kind", |row| get(row).map(|found| found.1.1.name().to_owned()))
}

fn with_place<'a, 'b, R>(
    frame: Builder<'a, R>,
    place: impl Fn(&R) -> Option<&'b Location>,
) -> Builder<'a, R> {
    frame
        .text("file", |row| place(row)?.file.clone())
        .cells("line", |row| place(row)?.line)
        .text("function", |row| place(row)?.function.clone())
}

fn described(stacks: &Stacks, stack: StackId) -> impl DoubleEndedIterator<Item = String> {
    stacks.get(stack).frames.iter().map(|&frame| stacks.place(frame).describe())
}

/// A row for each rank, device, line and kind, the costliest first.
pub fn host_stalls(trace: &Trace) -> Result<Frame> {
    let (ranks, mut rows) = (ranks(trace)?, Vec::new());
    for (rank, host) in ranks.iter().filter_map(|rank| Some((rank.rank, rank.host.as_ref()?))) {
        for gpu in &host.gpus {
            let mut heaviest = HashMap::<Cause, _>::default();
            for (&(stack, kind), &ns) in &gpu.stacks {
                let line = stack.map(|stack| host.stacks.get(stack).line);
                let best = heaviest.entry((line, kind)).or_insert((ns, stack));
                *best = (ns, stack).max(*best);
            }
            let causes = gpu.causes.iter().filter(|found| found.1.idle_ns > 0);
            rows.extend(causes.map(|(&cause, &tally)| {
                (rank, gpu.device, &host.stacks, cause, tally, heaviest[&cause].1)
            }));
        }
    }
    rows.sort_by_key(|row| (Reverse(row.4.idle_ns), row.0, row.1, row.3));
    let frame = Frame::of(&rows).cells("rank", |row| row.0).cells("device", |row| row.1);
    Ok(with_cause(frame, |row| Some((row.2, row.3)))
        .text("inside", |row| Some(row.2.place(row.2.get(row.5?).inside?).describe()))
        .cells("idle_ns", |row| row.4.idle_ns)
        .cells("count", |row| row.4.count)
        .cells("step_count", |row| row.4.step_count)
        .cells("longest_ns", |row| row.4.longest_ns)
        .cells("longest_start_ns", |row| Some(row.4.longest_start_ns).filter(|&ns| ns != 0))
        .text("stack", |row| Some(described(row.2, row.5?).collect::<Vec<_>>().join("\n")))
        .done())
}

/// A row for each rank, thread and stack that was sampled, whatever the GPU did meanwhile.
pub fn host_places(trace: &Trace) -> Result<Frame> {
    let (mut all, mut rows) = (Vec::new(), Vec::new());
    for rank in trace.ranks() {
        let (mut stacks, mut times) = (Stacks::read(trace, rank)?, BTreeMap::<_, i64>::new());
        for batch in trace.scan_all(host_samples::TABLE).rank(rank).batches() {
            for row in batch?.records::<host_samples::Row>() {
                if let Some(stack) = row.gil_stack.or(row.stack).and_then(|id| stacks.of_id(id)) {
                    let total = times.entry((row.thread, stack)).or_default();
                    *total = total.saturating_add(row.end_ns - row.start_ns);
                }
            }
        }
        rows.extend(
            times.into_iter().map(|((thread, stack), ns)| (rank, thread, all.len(), stack, ns)),
        );
        all.push(stacks);
    }
    let frame = Frame::of(&rows).cells("rank", |row| row.0).cells("thread", |row| row.1);
    Ok(with_place(frame, |row| Some(all[row.2].place(all[row.2].get(row.3).line)))
        .text("inside", |row| Some(all[row.2].place(all[row.2].get(row.3).inside?).describe()))
        .cells("sampled_ns", |row| row.4)
        .text("stack", |row| described(&all[row.2], row.3).rev().collect::<Vec<_>>().join("\n"))
        .done())
}

/// A row for each rank and `stack`, as `time_stacks` gives them, with idle time as its `weight`.
/// The kind of stall is its last frame.
pub fn idle_stacks(trace: &Trace) -> Result<Frame> {
    let mut rows = Vec::new();
    for rank in ranks(trace)? {
        let Some(HostStalls { stacks, gpus }) = &rank.host else { continue };
        for (&(stack, kind), &ns) in gpus.iter().flat_map(|gpu| &gpu.stacks) {
            let frames = stack.into_iter().flat_map(|stack| described(stacks, stack));
            let frames =
                frames.map(|frame| frame.replace(';', ",")).chain([format!("[{}]", kind.name())]);
            rows.push((rank.rank, frames.collect::<Vec<_>>().join(";"), ns));
        }
    }
    rows.retain(|row| row.2 > 0);
    rows.sort();
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .text("stack", |row| row.1.clone())
        .cells("weight", |row| row.2)
        .done())
}
