//! Kernels and copies together, in the order that they started.

use gpuscope_format::schema::{copies, graph_nodes, kernels};
use gpuscope_format::{StrId, Table};

use crate::{Result, Rows, Trace, Window};

/// This much work fits in a core's cache.
const SLICE: usize = 512;

/// A kernel, a copy or a memset.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub start_ns: i64,
    pub end_ns: i64,
    /// A kernel's name, or a copy's kind.
    pub name: StrId,
    pub is_kernel: bool,
    pub device: Option<i64>,
    /// Null unless the stream was made with `correlated`.
    pub correlation: Option<i64>,
    /// Of a copy. Its size is 0 if unknown.
    pub size_bytes: i64,
    pub pageable: Option<bool>,
    /// A hash of a kernel's grid or a copy's size. Grids are read only in a trace with shapes.
    pub grid: u32,
    /// Its node in a CUDA graph, if the trace says when nodes were captured.
    pub node: Option<i64>,
}

/// Durations within a factor of four are one size.
#[inline]
pub fn size_class(duration_ns: i64) -> u32 {
    duration_ns.max(1).ilog2() / 2
}

impl From<kernels::Row> for Work {
    #[inline(always)]
    fn from(row: kernels::Row) -> Work {
        let kernels::Row { start_ns, end_ns, name, device, correlation, node, .. } = row;
        let size = |size: Option<i64>, bits| (size.unwrap_or(0) as u32).rotate_left(bits);
        let grid = size(row.grid_x, 0) ^ size(row.grid_y, 16) ^ size(row.grid_z, 24);
        let kernel = Work { is_kernel: true, ..Work::default() };
        Work { start_ns, end_ns, name, device, correlation, grid, node, ..kernel }
    }
}

impl From<copies::Row> for Work {
    #[inline(always)]
    fn from(row: copies::Row) -> Work {
        let copies::Row { start_ns, end_ns, device, correlation, pageable, node, .. } = row;
        let size_bytes = row.size_bytes.unwrap_or(0);
        let copy = Work { name: row.kind, size_bytes, grid: size_bytes as u32, ..Work::default() };
        Work { start_ns, end_ns, device, correlation, pageable, node, ..copy }
    }
}

pub struct WorkStream {
    kernels: Rows<kernels::Row>,
    copies: Rows<copies::Row>,
}

impl WorkStream {
    pub fn new(trace: &Trace, rank: i64, correlated: bool) -> Self {
        let grids = correlated && super::has_shapes(trace);
        let nodes = trace.scan(graph_nodes::TABLE, &[]).window(Window::ALL).most_rows() > 0;
        let rows = |table: &'static Table, name| {
            let wanted = ["end_ns", name, "device", "size_bytes", "pageable"]
                .into_iter()
                .chain(["grid_x", "grid_y", "grid_z"].into_iter().filter(|_| grids))
                .chain(nodes.then_some("node"))
                .chain(correlated.then_some("correlation"));
            let columns: Vec<_> = wanted.filter_map(|name| table.column(name)).collect();
            trace.scan(table, &columns).ordered(rank)
        };
        WorkStream {
            kernels: rows(kernels::TABLE, "name").rows(),
            copies: rows(copies::TABLE, "kind").rows(),
        }
    }

    /// When the next work starts, or `i64::MAX` at the end.
    #[inline(always)]
    pub fn next_start(&mut self) -> Result<i64> {
        let next_copy = self.copies.next_start()?.unwrap_or(i64::MAX);
        Ok(self.kernels.next_start()?.map_or(next_copy, |start| start.min(next_copy)))
    }

    #[inline(always)]
    pub fn next_work(&mut self) -> Result<Option<Work>> {
        let next_copy = self.copies.next_start()?.unwrap_or(i64::MAX);
        Ok(match self.kernels.next_until(next_copy)? {
            Some(row) => Some(row.into()),
            None => self.copies.next_until(i64::MAX)?.map(Work::from),
        })
    }

    /// Fills `slice` with the next work, and says whether there was any.
    pub fn next_slice(&mut self, slice: &mut Vec<Work>) -> Result<bool> {
        slice.clear();
        while slice.len() < SLICE
            && let Some(work) = self.next_work()?
        {
            slice.push(work);
            let next_copy = self.copies.next_start()?.unwrap_or(i64::MAX);
            slice.extend(self.kernels.take_until(next_copy, SLICE - slice.len())?.map(Work::from));
        }
        Ok(!slice.is_empty())
    }
}

/// The length of a union of intervals that arrive in the order of their starts.
#[derive(Clone, Copy, Debug)]
pub struct Union {
    pub total_ns: i64,
    /// The latest end so far.
    pub end_ns: i64,
}

impl Default for Union {
    fn default() -> Self {
        Union { total_ns: 0, end_ns: i64::MIN }
    }
}

impl Union {
    /// Gives the length that the interval added.
    #[inline]
    pub fn add(&mut self, start_ns: i64, end_ns: i64) -> i64 {
        let added_ns = (end_ns - start_ns.max(self.end_ns)).max(0);
        self.total_ns += added_ns;
        self.end_ns = self.end_ns.max(end_ns);
        added_ns
    }
}
