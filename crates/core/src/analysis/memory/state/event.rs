//! A row of `memory_events`, read a cell at a time.

use gpuscope_format::schema::memory_events::{TABLE, col};
use gpuscope_format::{Batch, Cell, Column, NULL, StrId};

/// Larger sizes are taken for damage. It is 128 TiB.
const MAX_BYTES: i64 = 1 << 47;

/// So many rows that a `u8` can index them with no test of bounds.
pub(super) const PAGE_ROWS: usize = 256;
static NULLS: [i64; PAGE_ROWS] = [NULL; PAGE_ROWS];

/// Consecutive rows. A column that the walk did not ask for is null.
pub(super) struct Page<'a>([&'a [i64; PAGE_ROWS]; TABLE.columns.len()]);

impl<'a> Page<'a> {
    /// Repeats the last row of a batch until it has whole pages. Its count of rows stays.
    pub fn pad(batch: &mut Batch) {
        for cells in &mut batch.columns {
            let last = cells.last().copied().unwrap_or(NULL);
            cells.resize(cells.len().next_multiple_of(PAGE_ROWS), last);
        }
    }

    #[inline]
    pub fn of(padded: &'a Batch, page: usize) -> Self {
        let mut columns = [&NULLS; TABLE.columns.len()];
        for (column, cells) in columns.iter_mut().zip(&padded.columns) {
            *column = cells.as_chunks().0.get(page).unwrap_or(&NULLS);
        }
        Page(columns)
    }

    /// Whether its rows are all of one pool, and none has the allocator's own totals.
    pub fn is_plain(&self) -> bool {
        let differs =
            |column: Column, cell| self.0[column].iter().fold(0, |bits, c| bits | c ^ cell);
        let (device, layer) = (self.0[col::device][0], self.0[col::layer][0]);
        differs(col::device, device) | differs(col::layer, layer) == 0
            && differs(col::total_allocated_bytes, NULL) | differs(col::total_reserved_bytes, NULL)
                == 0
    }
}

#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub(super) page: &'a Page<'a>,
    pub(super) row: u8,
}

impl Event<'_> {
    #[inline(always)]
    pub fn cell(self, column: Column) -> i64 {
        self.page.0[column][usize::from(self.row)]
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
