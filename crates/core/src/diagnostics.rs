//! Counts of what was lost, skipped, repaired or assumed.

use std::borrow::Cow;
use std::collections::BTreeMap;

use gpuscope_format::{StrId, word};
use serde::{Deserialize, Serialize};

use crate::{Frame, Selection};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Diagnostic {
    pub rank: Option<i64>,
    pub code: Cow<'static, str>,
    pub message: Cow<'static, str>,
    /// `word::INFO`, `word::WARNING` or `word::ERROR`.
    pub severity: StrId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Diagnostics(BTreeMap<Diagnostic, i64>);

impl Diagnostic {
    pub fn new(severity: StrId, rank: Option<i64>, code: &str, message: impl Into<String>) -> Self {
        Diagnostic { rank, code: code.to_owned().into(), message: message.into().into(), severity }
    }

    pub const fn info(code: &'static str, message: &'static str) -> Self {
        let (code, message) = (Cow::Borrowed(code), Cow::Borrowed(message));
        Diagnostic { rank: None, code, message, severity: word::INFO }
    }

    pub const fn warning(code: &'static str, message: &'static str) -> Self {
        let mut diagnostic = Diagnostic::info(code, message);
        diagnostic.severity = word::WARNING;
        diagnostic
    }
}

impl Diagnostics {
    pub fn add(&mut self, diagnostic: Diagnostic, count: i64) {
        let total = self.0.entry(diagnostic).or_default();
        *total = total.saturating_add(count);
    }

    /// Adds it if it happened at all.
    #[inline]
    pub fn count(&mut self, diagnostic: Diagnostic, times: impl Into<i64>) {
        if let count @ 1.. = times.into() {
            self.add(diagnostic, count);
        }
    }

    pub fn merge(&mut self, other: Diagnostics) {
        other.0.into_iter().for_each(|(diagnostic, count)| self.add(diagnostic, count));
    }

    /// Replaces the count, so that finding the same thing twice does not double it.
    pub fn set(&mut self, diagnostic: Diagnostic, count: i64) {
        self.0.insert(diagnostic, count);
    }

    /// Keeps those of the selected ranks, and those of no rank.
    pub fn select(mut self, selection: &Selection) -> Self {
        self.0.retain(|found, _| found.rank.is_none_or(|rank| selection.has_rank(rank)));
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Diagnostic, i64)> {
        self.0.iter().map(|(diagnostic, &count)| (diagnostic, count))
    }

    /// The gravest first.
    pub fn frame(&self) -> Frame {
        let mut rows: Vec<_> = self.iter().collect();
        rows.sort_by_key(|(found, _)| {
            (found.severity != word::ERROR, found.severity == word::INFO)
        });
        Frame::of(&rows)
            .cells("severity", |row| row.0.severity)
            .text("code", |row| row.0.code.to_string())
            .cells("count", |row| row.1)
            .text("message", |row| row.0.message.to_string())
            .cells("rank", |row| row.0.rank)
            .done()
    }
}
