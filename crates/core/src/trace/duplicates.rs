//! Finds events that are in more than one file, so that they count once.
//!
//! A copy is known by its events, since it may be converted, exported, merged or cut.

use std::collections::BTreeSet;

use gpuscope_format::schema::{
    api_calls, copies, counters, devices, kernels, memory_events, ranges, sensors,
};
use gpuscope_format::{Cell, Chunk, Column, Projection, Table, word};

use super::file_name::{HOST_WORDS, PROCESS_WORDS, STEP_WORDS};
use super::part::Part;
use super::process::{Process, differ, gap_ns, hull};
use crate::Strings;
use crate::diagnostics::{Diagnostic, Diagnostics};

/// Beside its times, the columns that identify an event and that every export keeps.
const KEYS: [(&Table, &[Column]); 7] = [
    (kernels::TABLE, &[kernels::col::name, kernels::col::correlation]),
    (copies::TABLE, &[copies::col::size_bytes, copies::col::correlation]),
    (api_calls::TABLE, &[api_calls::col::name, api_calls::col::correlation]),
    (
        memory_events::TABLE,
        &[memory_events::col::address, memory_events::col::size_bytes, memory_events::col::device],
    ),
    (ranges::TABLE, &[ranges::col::name]),
    (counters::TABLE, &[counters::col::launch, counters::col::metric, counters::col::value]),
    (sensors::TABLE, &[sensors::col::sensor, sensors::col::value]),
];
/// A tool that passes a Unix time through a float moves it by less than this.
const ROUNDING_NS: u64 = 256;

pub struct Duplicates<'a> {
    pub parts: &'a [Part],
    pub strings: &'a Strings,
}

impl<'a> Duplicates<'a> {
    /// Keeps one snapshot of each process, since each holds the allocator's whole state:
    /// the last that ran out of memory, or else the last.
    pub fn keep_last_snapshots(&self, processes: &mut Vec<&Process>, notes: &mut Diagnostics) {
        let mut snapshots = processes.clone();
        snapshots.retain(|process| process.snapshot && process.declared.is_none());
        snapshots.sort_by_cached_key(|p| {
            let numbers: Vec<_> = p.name.numbers.iter().map(|pair| pair.1).collect();
            (self.ran_out_of_memory(p), p.lifetime.map(|span| span.1), numbers, p.events)
        });
        let mut kept: Vec<&Process> = Vec::new();
        for &snapshot in snapshots.iter().rev() {
            let Some(chosen) = kept.iter().find(|other| self.are_successive(snapshot, other))
            else {
                kept.push(snapshot);
                continue;
            };
            let message = format!(
                "{} was read, and other snapshots of its process were left out: open each alone to see it",
                chosen.name.text
            );
            notes.add(Diagnostic::new(word::WARNING, None, "snapshot-skipped", message), 1);
            processes.retain(|process| process.part != snapshot.part);
        }
    }

    fn ran_out_of_memory(&self, process: &Process) -> bool {
        let (table, action) = (memory_events::TABLE, memory_events::col::action);
        self.chunks(process, table).any(|(chunk, _)| {
            let batch =
                self.parts[process.part].decode(table, chunk, Projection::of(&[action]), None);
            batch.is_ok_and(|batch| batch.column(action).contains(&word::OOM.to_cell()))
        })
    }

    fn are_successive(&self, a: &Process, b: &Process) -> bool {
        if a.name.differs_in(&b.name, PROCESS_WORDS) || a.name.differs_in(&b.name, HOST_WORDS) {
            return false;
        }
        let may_be_two_ranks = a.stated().is_none() && differ(a.guessed, b.guessed);
        let is_copy = (a.events, a.span) == (b.events, b.span);
        gap_ns(a.lifetime, b.lifetime).is_some_and(|gap| gap > 0)
            || !may_be_two_ranks && a.name.differs_in(&b.name, STEP_WORDS)
            || !may_be_two_ranks && !is_copy && self.share_events(a, b, 0.5)
    }

    /// Where files hold the same events, keeps those that hold the most, or else the originals.
    pub fn drop_copies(&self, processes: &mut Vec<&Process>, notes: &mut Diagnostics) {
        let mut by_size = processes.clone();
        by_size.retain(|process| process.events > 0);
        by_size.sort_by_key(|p| (p.events, !p.fills(devices::TABLE), p.shares_file));
        let (mut kept, mut dropped): (Vec<&Process>, Vec<&Process>) = Default::default();
        for process in by_size {
            let same: Vec<_> =
                kept.extract_if(.., |other| self.are_copies(other, process)).collect();
            if same.iter().map(|other| other.events).sum::<u64>() >= process.events {
                kept.extend(same);
                dropped.push(process);
            } else {
                kept.push(process);
                dropped.extend(same);
            }
        }
        for &copy in dropped.iter().rev() {
            let same: Vec<_> = kept.iter().filter(|other| self.are_copies(other, copy)).collect();
            // What replaced it may have been replaced in turn, by a file that lacks its events.
            let Some(first) = same.first() else {
                kept.push(copy);
                continue;
            };
            let covered = same.iter().filter_map(|other| other.span).reduce(hull);
            let has_more = copy.span.zip(covered).is_some_and(|(own, covered)| {
                let (start, end) = hull(own, covered);
                start.abs_diff(covered.0).max(end.abs_diff(covered.1)) > ROUNDING_NS
            });
            let (severity, extent) =
                if has_more { (word::WARNING, "some of its") } else { (word::INFO, "its") };
            let original =
                if same.len() > 1 || copy.shares_file { "other files" } else { &first.name.text };
            let message = format!(
                "{} was left out, as a copy: {extent} events are in {original}",
                copy.name.text
            );
            notes.set(Diagnostic::new(severity, None, "copy-skipped", message), 1);
            processes.retain(|process| !std::ptr::eq(*process, copy));
        }
    }

    fn are_copies(&self, a: &Process, b: &Process) -> bool {
        let rank = |process: &Process| process.stated().or(process.guessed);
        // A file of several processes has the ranks that they were given when it was made.
        let renumbered = (a.shares_file || b.shares_file) && a.has_pid_of(b);
        a.part != b.part
            && !differ(a.pid, b.pid)
            && !differ(a.host, b.host)
            && (renumbered || !differ(rank(a), rank(b)))
            && gap_ns(a.span, b.span).is_none_or(|gap| gap <= 0)
            && self.share_events(a, b, 1.0)
    }

    /// Whether one holds at least `share` of a sample of the other's events.
    fn share_events(&self, a: &Process, b: &Process, share: f64) -> bool {
        KEYS.iter().find(|(table, _)| a.fills(table) && b.fills(table)).is_some_and(|&key| {
            [(a, b), (b, a)].iter().any(|(a, b)| self.share_found(a, b, key) >= Some(share))
        })
    }

    /// The share of one chunk of `a`'s events, from the time that `b` spans, that `b` has too.
    fn share_found(
        &self,
        a: &Process,
        b: &Process,
        key: (&'static Table, &[Column]),
    ) -> Option<f64> {
        let (table, columns) = key;
        let overlaps = |a, b| gap_ns(Some(a), Some(b)) <= Some(0);
        let times = table.time_columns();
        let tolerance =
            if times.is_some_and(|(start, end)| start != end) { ROUNDING_NS } else { 0 };
        let events = |process: &Process, chunk| {
            let part = &self.parts[process.part];
            let batch = part.decode(table, chunk, Projection::ALL, Some(self.strings)).ok()?;
            Some((0..batch.rows).map(move |row| {
                let cell = |column| batch.get::<i64>(column, row);
                let (start, end) = times.map_or((0, 0), |(start, end)| (cell(start), cell(end)));
                let mut key = [end.wrapping_sub(start), 0, 0, 0];
                key[1..].iter_mut().zip(columns).for_each(|(slot, &column)| *slot = cell(column));
                (key, start)
            }))
        };
        let within = self.chunks(b, table).map(|(_, span)| span).reduce(hull)?;
        let (chunk, sampled) = self.chunks(a, table).find(|&(_, span)| overlaps(span, within))?;
        let mut missing: BTreeSet<_> =
            events(a, chunk)?.filter(|&(_, at)| overlaps((at, at), within)).collect();
        let count = missing.len();
        for (chunk, _) in self.chunks(b, table).filter(|&(_, span)| overlaps(span, sampled)) {
            for (key, start) in events(b, chunk).into_iter().flatten() {
                let near = (key, start.saturating_sub_unsigned(tolerance))
                    ..=(key, start.saturating_add_unsigned(tolerance));
                while let Some(&found) = missing.range(near.clone()).next() {
                    missing.remove(&found);
                }
            }
        }
        (count > 0).then(|| (count - missing.len()) as f64 / count as f64)
    }

    fn chunks(
        &self,
        process: &Process,
        table: &'static Table,
    ) -> impl Iterator<Item = (&'a Chunk, (i64, i64))> + use<'a> {
        let (part, rank) = (&self.parts[process.part], process.declared);
        part.row_chunks()
            .filter(move |&(_, found, chunk)| found == table && chunk.header.rank == rank)
            .map(|(.., chunk)| (chunk, part.span(chunk)))
    }
}
