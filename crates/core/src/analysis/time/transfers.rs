//! What copies between the host and the GPU cost, and which kernels they surround.

use std::collections::BTreeMap;

use gpuscope_format::{StrId, word};

use crate::analysis::pass;
use crate::frame::Builder;
use crate::model::{Union, Work};
use crate::{ByName, Frame, Result, Trace};

/// Copies surround a burst of kernels only if it has no more than this many.
const MOST_KERNELS: i64 = 8;

/// Sums over copies, and the span of the longest.
#[derive(Clone, Copy, Default)]
struct Volume {
    count: i64,
    pageable_count: i64,
    size_bytes: i64,
    total_ns: i64,
    upload_ns: i64,
    /// Their time after all earlier work had ended, and before the next kernel started.
    exposed_ns: i64,
    longest: (i64, i64),
}

impl Volume {
    fn add(&mut self, more: Volume) {
        if self.count == 0 || more.longest.1 - more.longest.0 > self.longest.1 - self.longest.0 {
            self.longest = more.longest;
        }
        self.count += more.count;
        self.pageable_count += more.pageable_count;
        self.size_bytes = self.size_bytes.saturating_add(more.size_bytes);
        self.total_ns = self.total_ns.saturating_add(more.total_ns);
        self.upload_ns = self.upload_ns.saturating_add(more.upload_ns);
        self.exposed_ns = self.exposed_ns.saturating_add(more.exposed_ns);
    }
}

/// Kernels with no such copy between them, with the uploads before and the downloads after.
#[derive(Clone, Copy, Default)]
struct Burst {
    kernel_count: i64,
    kernel_ns: i64,
    /// The duration and the name of its longest kernel.
    main: Option<(i64, StrId)>,
    steady: bool,
    copies: Volume,
}

#[derive(Clone, Copy, Default)]
struct Bursts {
    count: i64,
    steady_count: i64,
    kernel_ns: i64,
    copies: Volume,
}

/// A copy's kind, whether the host's memory was pageable, and whether it is in the steady state.
type Route = (StrId, Option<bool>, bool);

#[derive(Clone, Default)]
pub(super) struct Transfers {
    by_route: BTreeMap<Route, Volume>,
    by_kernel: ByName<Bursts>,
    burst: Burst,
    /// Those since the last kernel. They belong to the next burst.
    uploads: Volume,
    /// The last copy, unless a kernel has started since. That kernel may hide some of it.
    pending: Option<(Route, Volume)>,
    busy: Union,
}

impl Transfers {
    #[inline(always)]
    pub fn add(&mut self, work: &Work, steady: bool) {
        if work.is_kernel {
            self.kernel(work, steady);
        } else if [word::H2D, word::D2H].contains(&work.name) {
            self.copy(work, steady);
        }
    }

    #[inline(always)]
    fn kernel(&mut self, row: &Work, steady: bool) {
        if self.pending.is_some() {
            self.settle(row.start_ns);
            self.next_burst();
        }
        if self.burst.kernel_count <= MOST_KERNELS {
            let (burst, duration_ns) = (&mut self.burst, row.end_ns - row.start_ns);
            (burst.kernel_count, burst.steady) = (burst.kernel_count + 1, steady);
            burst.kernel_ns = burst.kernel_ns.saturating_add(duration_ns);
            burst.main = burst.main.max(Some((duration_ns, row.name)));
        }
        self.busy.add(row.start_ns, row.end_ns);
    }

    fn copy(&mut self, row: &Work, steady: bool) {
        self.settle(i64::MAX);
        let one = Volume {
            count: 1,
            pageable_count: i64::from(row.pageable == Some(true)),
            size_bytes: row.size_bytes.max(0),
            total_ns: row.end_ns - row.start_ns,
            upload_ns: if row.name == word::H2D { row.end_ns - row.start_ns } else { 0 },
            exposed_ns: self.busy.add(row.start_ns, row.end_ns),
            longest: (row.start_ns, row.end_ns),
        };
        self.pending = Some(((row.name, row.pageable, steady), one));
    }

    fn settle(&mut self, hidden_from_ns: i64) {
        let Some((route, mut one)) = self.pending.take() else { return };
        one.exposed_ns -= one.longest.1.saturating_sub(hidden_from_ns).clamp(0, one.exposed_ns);
        self.by_route.entry(route).or_default().add(one);
        if route.0 == word::H2D { &mut self.uploads } else { &mut self.burst.copies }.add(one);
    }

    fn next_burst(&mut self) {
        let next = Burst { copies: std::mem::take(&mut self.uploads), ..Burst::default() };
        let Burst { kernel_count, kernel_ns, main, steady, copies } =
            std::mem::replace(&mut self.burst, next);
        if let Some((_, name)) = main.filter(|_| kernel_count <= MOST_KERNELS && copies.count > 0) {
            let bursts = self.by_kernel.get_or(name, Bursts::default);
            bursts.count += 1;
            bursts.steady_count += i64::from(steady);
            bursts.kernel_ns = bursts.kernel_ns.saturating_add(kernel_ns);
            bursts.copies.add(copies);
        }
    }
}

/// Each GPU's copies, with its rank.
fn finished(trace: &Trace) -> Result<Vec<(i64, Transfers)>> {
    let finish = |(rank, gpu): (i64, &super::Gpu)| {
        let mut transfers = gpu.transfers.clone();
        transfers.settle(i64::MAX);
        transfers.next_burst();
        (rank, transfers)
    };
    Ok(pass::gpus(&pass::ranks(trace)?).map(finish).collect())
}

fn with_volume<R>(frame: Builder<'_, R>, volume: impl Fn(&R) -> Volume) -> Frame {
    frame
        .cells("count", |row| volume(row).count)
        .cells("pageable_count", |row| volume(row).pageable_count)
        .cells("size_bytes", |row| volume(row).size_bytes)
        .cells("total_ns", |row| volume(row).total_ns)
        .cells("upload_ns", |row| volume(row).upload_ns)
        .cells("exposed_ns", |row| volume(row).exposed_ns)
        .cells("start_ns", |row| volume(row).longest.0)
        .cells("end_ns", |row| volume(row).longest.1)
        .done()
}

/// A row for each GPU, direction and sort of host memory. The span is the longest copy's.
pub fn host_copies(trace: &Trace) -> Result<Frame> {
    let mut rows = Vec::new();
    for (rank, gpu) in finished(trace)? {
        rows.extend(gpu.by_route.iter().map(|(&route, &volume)| (rank, route, volume)));
    }
    let frame = Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("steady", |row| row.1.2)
        .cells("kind", |row| row.1.0)
        .cells("pageable", |row| row.1.1);
    Ok(with_volume(frame, |row| row.2))
}

/// A row for each GPU and each kernel that was the longest of some short burst between copies.
pub fn surrounded_kernels(trace: &Trace) -> Result<Frame> {
    let mut rows = Vec::new();
    for (rank, gpu) in finished(trace)? {
        rows.extend(gpu.by_kernel.entries().iter().map(|&(name, bursts)| (rank, name, bursts)));
    }
    let frame = Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("steady_count", |row| row.2.steady_count)
        .cells("name", |row| row.1)
        .cells("burst_count", |row| row.2.count)
        .cells("kernel_ns", |row| row.2.kernel_ns);
    Ok(with_volume(frame, |row| row.2.copies))
}
