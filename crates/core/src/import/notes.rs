//! Counts of what an importer repaired, skipped or assumed, on their way to `diagnostics`.

use std::collections::BTreeMap;

use gpuscope_format::{StrId, word};

use crate::Sink;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Note {
    severity: StrId,
    code: &'static str,
    message: &'static str,
}

impl Note {
    pub const fn info(code: &'static str, message: &'static str) -> Self {
        Note { severity: word::INFO, code, message }
    }

    pub const fn warning(code: &'static str, message: &'static str) -> Self {
        Note { severity: word::WARNING, code, message }
    }
}

#[derive(Debug, Default)]
pub struct Notes(BTreeMap<Note, i64>);

impl Notes {
    pub fn add(&mut self, note: Note) {
        self.add_many(note, 1);
    }

    pub fn add_many(&mut self, note: Note, count: i64) {
        if count > 0 {
            *self.0.entry(note).or_default() += count;
        }
    }

    pub fn merge(&mut self, other: Notes) {
        other.0.into_iter().for_each(|(note, count)| self.add_many(note, count));
    }

    pub fn write(self, sink: &mut Sink) {
        for (note, count) in self.0 {
            sink.diagnostic(note.severity, note.code, count, note.message);
        }
    }
}

pub const CUT_SHORT: Note =
    Note::warning("truncated", "the file is cut short; everything before the cut was read");
pub const BAD_ROW: Note =
    Note::warning("bad-row", "rows that are damaged or incomplete were skipped");
pub const GUESSED_NUMBER: Note = Note::warning(
    "ambiguous-number",
    "nothing in the file tells a decimal mark from a thousands separator in numbers like 1.234, so \
     their units decided; write the file with LC_ALL=C to be sure",
);
