//! Descriptions of tables, and the macro that derives them and their row types from one list.

use std::ops::Range;

use crate::batch::Batch;
use crate::cell::Kind;

/// A column's position in its table, which is also its id on disk.
pub type Column = usize;

#[derive(Debug)]
pub struct ColumnInfo {
    pub name: &'static str,
    pub kind: Kind,
    pub required: bool,
}

#[derive(Debug)]
pub struct Table {
    pub id: u16,
    pub name: &'static str,
    pub columns: &'static [ColumnInfo],
}

/// Where a table keeps its times. They always come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// Column 0 is `start_ns` and column 1 is `end_ns`.
    Interval,
    /// Column 0 is `time_ns`.
    Instant,
    Timeless,
}

impl Table {
    pub fn by_id(id: u16) -> Option<&'static Table> {
        crate::schema::ALL.iter().copied().find(|t| t.id == id)
    }

    pub fn by_name(name: &str) -> Option<&'static Table> {
        crate::schema::ALL.iter().copied().find(|t| t.name == name)
    }

    pub fn column(&self, name: &str) -> Option<Column> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn timing(&self) -> Timing {
        match self.columns[0].name {
            "start_ns" => Timing::Interval,
            "time_ns" => Timing::Instant,
            _ => Timing::Timeless,
        }
    }

    /// The columns that hold a row's start and its end: one and the same for an instant.
    pub fn time_columns(&self) -> Option<(Column, Column)> {
        match self.timing() {
            Timing::Interval => Some((0, 1)),
            Timing::Instant => Some((0, 0)),
            Timing::Timeless => None,
        }
    }
}

impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// A typed row of one table.
pub trait Record: Sized {
    const TABLE: &'static Table;
    /// Appends each field to its column.
    fn append(&self, columns: &mut [Vec<i64>]);
    /// Reads a row. Columns that the batch lacks are read as null.
    fn read(batch: &Batch, row: usize) -> Self;
    /// Reads consecutive rows in the same way, with no test of bounds for each cell.
    fn read_all(batch: &Batch, rows: Range<usize>) -> impl ExactSizeIterator<Item = Self>;
}

/// For each table, makes a module with `TABLE`, `Row`, and a constant for each column in `col`.
macro_rules! tables {
    ($($(#[$doc:meta])* $id:literal $table:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            pub mod $table {
                #[allow(unused_imports)]
                use super::StrId;
                use crate::{Batch, Cell, ColumnInfo, Record, Table};

                /// The position of each column.
                #[allow(non_upper_case_globals, non_camel_case_types)]
                pub mod col {
                    enum Position { $($field,)* }
                    $(pub const $field: crate::Column = Position::$field as usize;)*
                }

                pub const TABLE: &Table = &Table {
                    id: $id,
                    name: stringify!($table),
                    columns: &[$(ColumnInfo {
                        name: stringify!($field),
                        kind: <$type>::KIND,
                        required: <$type>::REQUIRED,
                    },)*],
                };

                #[derive(Clone, Copy, Debug, Default, PartialEq)]
                pub struct Row { $(pub $field: $type,)* }

                impl Record for Row {
                    const TABLE: &'static Table = TABLE;

                    #[inline]
                    fn append(&self, columns: &mut [Vec<i64>]) {
                        $(columns[col::$field].push(self.$field.to_cell());)*
                    }

                    #[inline(always)]
                    fn read(batch: &Batch, row: usize) -> Self {
                        // One check of the length, so that unused fields leave no code behind.
                        let columns = &batch.columns[..TABLE.columns.len()];
                        let cell = |at: usize| columns[at].get(row).copied().unwrap_or(crate::NULL);
                        Row { $($field: Cell::from_cell(cell(col::$field)),)* }
                    }

                    #[inline(always)]
                    fn read_all(batch: &Batch, rows: std::ops::Range<usize>) -> impl ExactSizeIterator<Item = Self> {
                        let [$($field),*] = [$(batch.cells(col::$field, rows.clone())),*];
                        (0..rows.len()).map(move |row| Row { $($field: Cell::from_cell($field[row]),)* })
                    }
                }
            }
        )*

        /// Every table, in the order of their ids.
        pub const ALL: &[&crate::Table] = &[$($table::TABLE,)*];
    };
}
pub(crate) use tables;
