//! A row of `memory_events`, read a cell at a time.

use gpuscope_format::schema::memory_events::{TABLE, col};
use gpuscope_format::{Batch, Cell, Column, NULL, StrId};

/// Larger sizes are taken for damage. It is 128 TiB.
const MAX_BYTES: i64 = 1 << 47;

pub(super) struct Columns<'a>([&'a [i64]; TABLE.columns.len()]);

impl<'a> Columns<'a> {
    pub fn of(batch: &'a Batch) -> Self {
        Columns(std::array::from_fn(|column| &batch.columns[column][..]))
    }
}

#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub(super) columns: &'a Columns<'a>,
    pub(super) row: usize,
}

impl Event<'_> {
    /// Null where the walk did not ask for the column.
    #[inline(always)]
    pub fn cell(self, column: Column) -> i64 {
        self.columns.0[column].get(self.row).copied().unwrap_or(NULL)
    }

    /// A number of bytes, if it is there and believable.
    #[inline(always)]
    pub fn bytes(self, column: Column) -> Option<i64> {
        Some(self.cell(column)).filter(|bytes| (0..=MAX_BYTES).contains(bytes))
    }

    #[inline(always)]
    pub fn time_ns(self) -> i64 {
        self.cell(col::time_ns)
    }

    #[inline(always)]
    pub fn action(self) -> StrId {
        StrId::from_cell(self.cell(col::action))
    }
}
