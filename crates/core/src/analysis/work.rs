//! Kernels and copies together, in the order that they started.

use gpuscope_format::StrId;
use gpuscope_format::schema::{copies, kernels};

use crate::{Result, Rows, Trace};

/// A kernel, a copy or a memset.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    pub start_ns: i64,
    pub end_ns: i64,
    /// A kernel's name, or a copy's kind.
    pub name: StrId,
    pub is_kernel: bool,
    pub device: Option<i64>,
    /// Null unless the stream was made with `correlated`.
    pub correlation: Option<i64>,
}

pub struct WorkStream {
    kernels: Rows<kernels::Row>,
    copies: Rows<copies::Row>,
}

impl WorkStream {
    pub fn new(trace: &Trace, rank: i64, correlated: bool) -> Self {
        let (mut of_kernels, mut of_copies) = (
            vec![kernels::col::end_ns, kernels::col::name, kernels::col::device],
            vec![copies::col::end_ns, copies::col::kind, copies::col::device],
        );
        if correlated {
            of_kernels.push(kernels::col::correlation);
            of_copies.push(copies::col::correlation);
        }
        WorkStream {
            kernels: trace.scan(kernels::TABLE, &of_kernels).ordered(rank).rows(),
            copies: trace.scan(copies::TABLE, &of_copies).ordered(rank).rows(),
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
        if let Some(row) = self.kernels.next_until(next_copy)? {
            let kernels::Row { start_ns, end_ns, name, device, correlation, .. } = row;
            return Ok(Some(Work { start_ns, end_ns, name, is_kernel: true, device, correlation }));
        }
        Ok(self.copies.next_until(i64::MAX)?.map(|row| {
            let copies::Row { start_ns, end_ns, kind, device, correlation, .. } = row;
            Work { start_ns, end_ns, name: kind, is_kernel: false, device, correlation }
        }))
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
    #[inline]
    pub fn add(&mut self, start_ns: i64, end_ns: i64) {
        self.total_ns += (end_ns - start_ns.max(self.end_ns)).max(0);
        self.end_ns = self.end_ns.max(end_ns);
    }
}
