//! How each GPU's time divides into computing, communicating and idling.

use std::sync::Arc;

use rayon::prelude::*;

use super::work::{Union, Work, WorkStream};
use crate::{ByName, Frame, Result, Trace, Window};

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

/// In order of their numbers.
type Devices = Vec<(Option<i64>, Device)>;

/// The times of one rank's devices. Any pass over its work can add them up on its way.
pub struct Times {
    window: Window,
    devices: Devices,
    communicates: ByName<bool>,
}

impl Times {
    pub fn new(trace: &Trace) -> Times {
        Times { window: trace.window(), devices: Vec::new(), communicates: ByName::default() }
    }

    /// Work must come in the order that it started.
    #[inline]
    pub fn add(&mut self, trace: &Trace, work: &Work) {
        let start = work.start_ns.max(self.window.start_ns);
        let end = work.end_ns.min(self.window.end_ns);
        let found = self.devices.binary_search_by_key(&work.device, |known| known.0);
        let at = found.unwrap_or_else(|at| {
            self.devices.insert(at, (work.device, Device { start_ns: start, ..Device::default() }));
            at
        });
        let device = &mut self.devices[at].1;
        device.busy.add(start, end);
        if !work.is_kernel {
            return device.copies.add(start, end);
        }
        device.kernels.add(start, end);
        let communicates = || is_communication(trace.strings().get(work.name));
        match self.communicates.get_or(work.name, communicates) {
            true => device.comm.add(start, end),
            false => device.compute.add(start, end),
        }
    }

    /// Spares `gpu_time` its own pass over this rank.
    pub fn share(self, trace: &Trace, rank: i64) -> Result<()> {
        trace.memo(&key(rank), || Ok(self.devices)).map(drop)
    }
}

fn key(rank: i64) -> String {
    format!("gpu time {rank}")
}

fn of_rank(trace: &Trace, rank: i64) -> Result<Arc<Devices>> {
    trace.memo(&key(rank), || {
        let (mut times, mut stream) = (Times::new(trace), WorkStream::new(trace, rank, false));
        while let Some(work) = stream.next_work()? {
            times.add(trace, &work);
        }
        Ok(times.devices)
    })
}

/// A row for each rank and device. Every figure is a length of wall time, cut to the window.
pub fn gpu_time(trace: &Trace) -> Result<Frame> {
    let ranks = trace.ranks();
    let found: Vec<_> =
        ranks.par_iter().map(|&rank| of_rank(trace, rank)).collect::<Result<_>>()?;
    let mut rows = Vec::new();
    for (&rank, devices) in ranks.iter().zip(&found) {
        rows.extend(devices.iter().map(|(device, times)| (rank, *device, times)));
    }
    let span = |times: &Device| times.busy.end_ns - times.start_ns;
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("device", |row| row.1)
        .cells("start_ns", |row| row.2.start_ns)
        .cells("end_ns", |row| row.2.busy.end_ns)
        .cells("span_ns", |row| span(row.2))
        .cells("busy_ns", |row| row.2.busy.total_ns)
        .cells("idle_ns", |row| span(row.2) - row.2.busy.total_ns)
        .cells("compute_ns", |row| row.2.compute.total_ns)
        .cells("comm_ns", |row| row.2.comm.total_ns)
        .cells("overlap_ns", |(.., t)| t.compute.total_ns - (t.kernels.total_ns - t.comm.total_ns))
        .cells("copy_ns", |row| row.2.copies.total_ns)
        .done())
}
