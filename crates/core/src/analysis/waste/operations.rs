//! Joins `operations` with `accesses`: each operation, with the spans that it touched.

use std::ops::Range;

use gpuscope_format::schema::{accesses, operations};
use gpuscope_format::{StrId, word};

use crate::{Result, Rows, Trace, Window};

/// An operation with more spans than this counts as not observed.
const MOST_SPANS: usize = 1 << 20;

/// The part of a span that lies in one object, by its offsets there.
#[derive(Clone, Debug)]
pub struct ObjectAccess {
    pub bytes: Range<i64>,
    pub mode: StrId,
    /// How often each byte was touched, if the span is exact. Under 1, it has holes.
    pub density: Option<f64>,
}

impl ObjectAccess {
    pub fn of(row: &accesses::Row, address: i64, size: i64) -> Option<ObjectAccess> {
        let span = span_of(row);
        let (from, to) = (span.start.max(address), span.end.min(address.saturating_add(size)));
        let mode = row.mode.filter(|&mode| mode == word::READ || mode == word::WRITE);
        let exact = row.exact == Some(true) && row.size_bytes > Some(0) && mode.is_some();
        let traffic = row.traffic_bytes.filter(|&bytes| bytes > 0);
        let density = traffic.map_or(1.0, |bytes| bytes as f64 / (span.end - span.start) as f64);
        let (mode, density) = (mode.unwrap_or(word::ARGUMENT), exact.then_some(density));
        (from < to).then(|| ObjectAccess { bytes: from - address..to - address, mode, density })
    }
}

/// A span of unknown size stands for its first byte.
pub fn span_of(row: &accesses::Row) -> Range<i64> {
    super::span(row.address, row.size_bytes.unwrap_or(1).max(1))
}

#[derive(Default)]
pub struct Operation {
    /// Its `observed` is never null.
    pub row: operations::Row,
    pub spans: Vec<accesses::Row>,
}

impl Operation {
    pub fn is_work(&self) -> bool {
        ![word::RECORD, word::WAIT, word::SYNC].contains(&self.row.kind)
    }

    pub fn is_transfer(&self) -> bool {
        self.row.kind == word::COPY || self.row.kind == word::SET
    }

    /// The share of its blocks that the exact spans come from.
    pub fn share(&self) -> f64 {
        self.row.sampled_share.filter(|share| *share > 0.0).map_or(1.0, |share| share.min(1.0))
    }
}

pub struct Operations {
    operations: Rows<operations::Row>,
    accesses: Rows<accesses::Row>,
    operation: Operation,
}

impl Operations {
    /// Whether the rank was recorded with its accesses.
    pub fn is_recorded(trace: &Trace, rank: i64) -> bool {
        let has = |table| trace.whole().scan(table, &[]).rank(rank).most_rows() > 0;
        has(operations::TABLE) || has(accesses::TABLE)
    }

    /// It covers every device, since one can touch another's memory.
    pub fn new(trace: &Trace, rank: i64, window: Window) -> Operations {
        let ordered = |table| trace.whole().scan_all(table).window(window).ordered(rank);
        let (operations, accesses) = (ordered(operations::TABLE), ordered(accesses::TABLE));
        Operations {
            operations: operations.rows(),
            accesses: accesses.rows(),
            operation: Operation::default(),
        }
    }

    pub fn advance(&mut self) -> Result<Option<&Operation>> {
        let starts = [self.operations.next_start()?, self.accesses.next_start()?];
        let Some(time_ns) = starts.into_iter().flatten().min() else { return Ok(None) };
        let listed = self.operations.next_until(time_ns)?;
        let Operation { row, spans } = &mut self.operation;
        *row =
            listed.unwrap_or(operations::Row { time_ns, kind: word::KERNEL, ..Default::default() });
        spans.clear();
        if !self.operation.is_work() {
            return Ok(Some(&self.operation));
        }
        let Operation { row, spans } = &mut self.operation;
        while let Some(span) = self.accesses.next_until(time_ns)? {
            row.device = row.device.or(span.device.filter(|_| listed.is_none()));
            match spans.len() < MOST_SPANS {
                true => spans.push(span),
                false => row.observed = Some(word::NONE),
            }
        }
        row.observed = Some(match row.observed {
            Some(level @ (word::ADDRESSES | word::OBJECTS | word::ARGS)) => level,
            None if !spans.is_empty() => word::OBJECTS,
            _ => word::NONE,
        });
        Ok(Some(&self.operation))
    }
}
