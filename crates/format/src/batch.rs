//! Rows of one table and one rank, held as a vector for each column.

use crate::cell::{Cell, NULL};
use crate::table::{Column, Record, Table};

static NULLS: [i64; Batch::MOST_CELLS] = [NULL; _];

#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    pub table: &'static Table,
    pub rank: Option<i64>,
    pub rows: usize,
    /// One for each column of the table: `rows` cells, or none where it was not asked for.
    pub columns: Vec<Vec<i64>>,
}

impl Batch {
    pub const MOST_CELLS: usize = 1 << 10;

    pub fn new(table: &'static Table, rank: Option<i64>) -> Self {
        let columns = vec![Vec::new(); table.columns.len()];
        Batch { table, rank, rows: 0, columns }
    }

    #[inline]
    pub fn push<R: Record>(&mut self, row: &R) {
        debug_assert_eq!(R::TABLE, self.table);
        row.append(&mut self.columns);
        self.rows += 1;
    }

    /// The cells of a column that was asked for.
    #[inline]
    pub fn column(&self, column: Column) -> &[i64] {
        debug_assert_eq!(self.columns[column].len(), self.rows);
        &self.columns[column]
    }

    /// One cell, or null where the column was not asked for.
    #[inline]
    pub fn get<T: Cell>(&self, column: Column, row: usize) -> T {
        T::from_cell(self.columns[column].get(row).copied().unwrap_or(NULL))
    }

    /// Up to `MOST_CELLS` consecutive cells, or nulls where the column was not asked for.
    #[inline(always)]
    pub fn cells(&self, column: Column, rows: std::ops::Range<usize>) -> &[i64] {
        &self.columns[column].get(rows.clone()).unwrap_or(&NULLS)[..rows.len()]
    }

    pub fn records<R: Record>(&self) -> impl ExactSizeIterator<Item = R> {
        debug_assert_eq!(R::TABLE, self.table);
        (0..self.rows).map(|row| R::read(self, row))
    }

    /// The given rows, in the given order.
    pub fn take(&self, rows: &[usize]) -> Batch {
        // They are nearly always in long runs, which are quicker to copy whole.
        let runs: Vec<_> =
            rows.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
        let pick = |cells: &Vec<i64>| match cells.is_empty() {
            true => Vec::new(),
            false if 8 * runs.len() > rows.len() => rows.iter().map(|&row| cells[row]).collect(),
            false => runs.iter().map(|run| &cells[run.clone()]).collect::<Vec<_>>().concat(),
        };
        Batch { rows: rows.len(), columns: self.columns.iter().map(pick).collect(), ..*self }
    }

    /// A copy of some consecutive rows.
    pub fn slice(&self, rows: std::ops::Range<usize>) -> Batch {
        let pick = |cells: &Vec<i64>| cells.get(rows.clone()).unwrap_or_default().to_vec();
        Batch { rows: rows.len(), columns: self.columns.iter().map(pick).collect(), ..*self }
    }

    /// Keeps the rows for which `keep(self, row)` holds.
    pub fn retain(&mut self, keep: impl Fn(&Batch, usize) -> bool) {
        if !(0..self.rows).all(|row| keep(self, row)) {
            let kept: Vec<usize> = (0..self.rows).filter(|&row| keep(self, row)).collect();
            *self = self.take(&kept);
        }
    }

    /// Orders the rows by their start. Ties keep their order.
    pub fn sort_by_time(&mut self) {
        let Some((start, _)) = self.table.time_columns() else { return };
        let starts = &self.columns[start];
        if !starts.is_sorted() {
            *self = self.take(&stable_order(starts));
        }
    }

    /// Adds the rows of another batch. A column that only one of them has is null in the other.
    pub fn append(&mut self, other: Batch) {
        for (cells, more) in self.columns.iter_mut().zip(other.columns) {
            if self.rows == 0 {
                *cells = more;
            } else if !(cells.is_empty() && more.is_empty()) {
                cells.resize(self.rows, NULL);
                cells.extend(more);
                cells.resize(self.rows + other.rows, NULL);
            }
        }
        self.rows += other.rows;
    }

    /// Moves the rows from `at` on into a new batch.
    pub fn split_off(&mut self, at: usize) -> Batch {
        let split = |cells: &mut Vec<i64>| cells.split_off(at.min(cells.len()));
        let columns = self.columns.iter_mut().map(split).collect();
        let rest = Batch { rows: self.rows - at, columns, ..*self };
        self.rows = at;
        rest
    }

    /// The earliest start and the latest end, where the table has times and the batch has rows.
    pub fn span(&self) -> Option<(i64, i64)> {
        let (start, end) = self.table.time_columns()?;
        Some((*self.columns[start].iter().min()?, *self.columns[end].iter().max()?))
    }
}

/// Rows are usually nearly in order, as when a range is stored after those inside it. Insertion
/// suits that best, so it is tried until it has moved a few places for each row.
fn stable_order(keys: &[i64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..keys.len()).collect();
    let mut moves_left = 8 * keys.len();
    let mut latest = i64::MIN;
    for (row, &key) in keys.iter().enumerate() {
        if latest <= key {
            latest = key;
            continue;
        }
        let is_earlier = |&other: &usize| keys[other] <= key;
        let near = order[..row].iter().rev().take(8).position(is_earlier);
        let later = near.unwrap_or_else(|| row - order[..row].partition_point(is_earlier));
        if later > moves_left {
            order.sort_by_key(|&row| keys[row]);
            break;
        }
        moves_left -= later;
        order[row - later..=row].rotate_right(1);
    }
    order
}
