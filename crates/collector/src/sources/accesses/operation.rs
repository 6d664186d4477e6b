//! An operation and its accesses, on their way to the writer thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use gpuscope_format::schema::{accesses, copies, kernels, operations};
use gpuscope_format::{StrId, word};

use super::objects::AddressSpan;
use super::settings::Level;
use crate::nvidia::driver;
use crate::runtime::output::Output;
use crate::runtime::queue;

#[derive(Clone, Copy)]
pub struct Access {
    pub span: AddressSpan,
    pub mode: StrId,
    /// `None` where only something within the span was touched.
    pub traffic_bytes: Option<u64>,
}

impl Access {
    pub fn argument(span: AddressSpan) -> Access {
        Access { span, mode: word::ARGUMENT, traffic_bytes: None }
    }
}

/// What `kernels` or `copies` says of it, where CUPTI is not there to say so.
#[derive(Clone, Copy)]
pub enum Work {
    Kernel { grid: [u32; 3], block: [u32; 3] },
    Copy { kind: StrId, bytes: Option<u64>, pageable: Option<bool> },
}

#[derive(Default)]
pub struct Operation {
    pub row: operations::Row,
    pub name: Arc<str>,
    pub asked: Level,
    pub observed: Option<Level>,
    pub accesses: Vec<Access>,
    pub work: Option<Work>,
    pub ran_ns: Option<(i64, i64)>,
}

impl Operation {
    /// Returns false if the queue had no room.
    pub fn submit(self) -> bool {
        queue::submit(size_of_val(&*self.accesses), move |out| self.write(out))
    }

    fn write(self, out: &mut Output) {
        let operations::Row { time_ns, device, stream, correlation, .. } = self.row;
        let name = out.intern(&self.name);
        let observed = self.observed.map(Level::word);
        out.want_file();
        if self.observed.is_some_and(|observed| observed < self.asked.min(Level::Objects)) {
            UNOBSERVED.fetch_add(1, Relaxed);
        }
        out.push(operations::Row { name: Some(name), observed, ..self.row });
        for Access { span, mode, traffic_bytes } in self.accesses {
            out.push(accesses::Row {
                time_ns,
                address: span.start as i64,
                size_bytes: Some((span.end - span.start) as i64),
                device: span.device.map(i64::from),
                correlation,
                mode: Some(mode),
                exact: Some(traffic_bytes.is_some()),
                traffic_bytes: traffic_bytes.map(|bytes| bytes as i64),
            });
        }
        let Some((work, (start_ns, end_ns))) = self.work.zip(self.ran_ns) else { return };
        device.into_iter().for_each(|device| driver::mark_used(device as u32));
        out.cover_to(end_ns);
        match work {
            Work::Kernel { grid, block } => {
                let [grid_x, grid_y, grid_z] = grid.map(|size| Some(size.into()));
                let [block_x, block_y, block_z] = block.map(|size| Some(size.into()));
                out.push(kernels::Row {
                    start_ns,
                    end_ns,
                    name,
                    device,
                    stream,
                    correlation,
                    grid_x,
                    grid_y,
                    grid_z,
                    block_x,
                    block_y,
                    block_z,
                    ..Default::default()
                });
            }
            Work::Copy { kind, bytes, pageable } => out.push(copies::Row {
                start_ns,
                end_ns,
                kind,
                size_bytes: bytes.map(|bytes| bytes as i64),
                device,
                stream,
                correlation,
                pageable,
                ..Default::default()
            }),
        }
    }
}

static UNOBSERVED: AtomicI64 = AtomicI64::new(0);

/// Runs on the writer thread, after the operations that were waiting have been written.
pub fn count_unobserved(out: &mut Output) {
    if let count @ 1.. = UNOBSERVED.swap(0, Relaxed) {
        let message = "kernels or graphs could not be observed as closely as was asked, so what \
                       they used is known only in part: see `operations.observed`";
        out.diagnostic(word::INFO, "kernels-unobserved", count, message);
    }
}
