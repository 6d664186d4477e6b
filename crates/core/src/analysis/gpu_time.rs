//! How each GPU's time divides into computing, communicating and idling.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::work::{Union, WorkStream};
use crate::{ByName, Frame, Result, Trace};

/// Whether a kernel belongs to NCCL, or to AMD's port of it.
pub fn is_communication(name: &str) -> bool {
    let name = name.strip_prefix("void ").unwrap_or(name);
    ["nccl", "rccl", "mscclKernel"].iter().any(|prefix| name.starts_with(prefix))
}

#[derive(Default)]
struct Device {
    start_ns: i64,
    busy: Union,
    kernels: Union,
    compute: Union,
    comm: Union,
    copies: Union,
}

fn of_rank(trace: &Trace, rank: i64) -> Result<BTreeMap<Option<i64>, Device>> {
    let mut devices = BTreeMap::new();
    let mut communicates = ByName::default();
    let window = trace.window();
    let mut stream = WorkStream::new(trace, rank, false);
    while let Some(work) = stream.next_work()? {
        let (start, end) = (work.start_ns.max(window.start_ns), work.end_ns.min(window.end_ns));
        let new = || Device { start_ns: start, ..Device::default() };
        let device = devices.entry(work.device).or_insert_with(new);
        device.busy.add(start, end);
        if !work.is_kernel {
            device.copies.add(start, end);
            continue;
        }
        device.kernels.add(start, end);
        match communicates.get_or(work.name, || is_communication(trace.strings().get(work.name))) {
            true => device.comm.add(start, end),
            false => device.compute.add(start, end),
        }
    }
    Ok(devices)
}

/// A row for each rank and device. Every figure is a length of wall time, cut to the window.
pub fn gpu_time(trace: &Trace) -> Result<Frame> {
    let ranks = trace.ranks();
    let found: Vec<_> =
        ranks.par_iter().map(|&rank| of_rank(trace, rank)).collect::<Result<_>>()?;
    let mut rows = Vec::new();
    for (&rank, devices) in ranks.iter().zip(found) {
        rows.extend(devices.into_iter().map(|(device, times)| (rank, device, times)));
    }
    let span = |times: &Device| times.busy.end_ns - times.start_ns;
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("device", |row| row.1)
        .cells("start_ns", |row| row.2.start_ns)
        .cells("end_ns", |row| row.2.busy.end_ns)
        .cells("span_ns", |row| span(&row.2))
        .cells("busy_ns", |row| row.2.busy.total_ns)
        .cells("idle_ns", |row| span(&row.2) - row.2.busy.total_ns)
        .cells("compute_ns", |row| row.2.compute.total_ns)
        .cells("comm_ns", |row| row.2.comm.total_ns)
        .cells("overlap_ns", |(.., t)| t.compute.total_ns - (t.kernels.total_ns - t.comm.total_ns))
        .cells("copy_ns", |row| row.2.copies.total_ns)
        .done())
}
