//! The result of an analysis: named columns, which Python hands to polars without a copy.

use std::borrow::Cow;

use gpuscope_format::{Batch, Cell, Kind};
use serde::{Deserialize, Serialize};

type Name = Cow<'static, str>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Values {
    /// Cells as in a batch, or none if all are null. Strings are ids in the trace's [`crate::Strings`].
    Cells(Kind, Vec<i64>),
    /// Text that an analysis composed.
    Text(Vec<Option<String>>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub rows: usize,
    pub columns: Vec<(Name, Values)>,
}

/// Builds a frame a column at a time: `Frame::of(&rows).cells("count", |row| row.count).done()`.
pub struct Builder<'a, R> {
    rows: &'a [R],
    frame: Frame,
}

impl Frame {
    pub fn of<R>(rows: &[R]) -> Builder<'_, R> {
        Builder { rows, frame: Frame { rows: rows.len(), columns: Vec::new() } }
    }

    /// The columns of a batch that `wanted` names, with `rank` among the choices.
    pub fn from_batch(batch: Batch, wanted: impl Fn(&str) -> bool) -> Frame {
        let named = batch.table.columns.iter().zip(batch.columns);
        let mut columns: Vec<_> = named
            .filter(|(info, _)| wanted(info.name))
            .map(|(info, cells)| (info.name.into(), Values::Cells(info.kind, cells)))
            .collect();
        if wanted("rank") {
            let ranks = vec![batch.rank.to_cell(); batch.rows];
            columns.push(("rank".into(), Values::Cells(Kind::Int, ranks)));
        }
        Frame { rows: batch.rows, columns }
    }

    /// The values of a column of cells. It panics if there is no such column.
    pub fn column<T: Cell>(&self, name: &str) -> Vec<T> {
        match self.columns.iter().find(|(found, _)| *found == name) {
            Some((_, Values::Cells(_, cells))) => cells.iter().map(|&c| T::from_cell(c)).collect(),
            _ => panic!("no column of cells is named {name}"),
        }
    }
}

impl<R> Builder<'_, R> {
    /// Adds a column of `i64`, `f64`, `bool` or `StrId`, or an `Option` of one.
    pub fn cells<T: Cell>(mut self, name: impl Into<Name>, get: impl Fn(&R) -> T) -> Self {
        let cells = self.rows.iter().map(|row| get(row).to_cell()).collect();
        self.frame.columns.push((name.into(), Values::Cells(T::KIND, cells)));
        self
    }

    /// Adds a column of `String` or `Option<String>`.
    pub fn text<T: Into<Option<String>>>(
        mut self,
        name: &'static str,
        get: impl Fn(&R) -> T,
    ) -> Self {
        let texts = self.rows.iter().map(|row| get(row).into()).collect();
        self.frame.columns.push((name.into(), Values::Text(texts)));
        self
    }

    pub fn done(self) -> Frame {
        self.frame
    }
}
