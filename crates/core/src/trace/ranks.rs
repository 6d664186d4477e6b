//! Gives every process a rank of its own, so that addresses and correlation ids never mix.

use std::collections::BTreeMap;

use gpuscope_format::schema::{
    api_calls, copies, counters, kernels, memory_events, metadata, ranges, sensors,
};
use gpuscope_format::{Projection, StrId, Table, word};

use super::part::{Part, Place};
use crate::Strings;
use crate::diagnostics::{Diagnostic, Diagnostics};

/// Two files that both fill one of these describe different work. Files that fill different
/// ones, such as a timeline and a power log, are views of the same process.
const EVENT_TABLES: [&Table; 6] = [
    kernels::TABLE,
    copies::TABLE,
    api_calls::TABLE,
    ranges::TABLE,
    memory_events::TABLE,
    counters::TABLE,
];

/// The rows of one file that carry one rank, or none.
#[derive(Debug, Default)]
struct Process {
    part: usize,
    declared: Option<i64>,
    /// A bit for each table that it fills.
    tables: u32,
    rows: u64,
    span: Option<(i64, i64)>,
    host: Option<StrId>,
    pid: Option<StrId>,
}

impl Process {
    fn clashes(&self, other: &Process, telling: u32) -> bool {
        let in_turn = match (self.span, other.span) {
            (Some(a), Some(b)) => a.1 <= b.0 || b.1 <= a.0,
            _ => false,
        };
        let same = match self.pid.zip(other.pid) {
            Some((a, b)) => a == b && self.host == other.host,
            None => self.declared.is_some() && self.declared == other.declared,
        };
        self.tables & other.tables & telling != 0 && !(same && in_turn)
    }
}

fn survey(parts: &[Part], strings: &Strings) -> Vec<Process> {
    let mut processes = BTreeMap::new();
    for (index, part) in parts.iter().enumerate() {
        for (_, table, chunk) in part.row_chunks() {
            let declared = chunk.header.rank;
            let new = || Process { part: index, declared, ..Process::default() };
            let process = processes.entry((index, declared)).or_insert_with(new);
            process.tables |= 1 << table.id;
            process.rows += u64::from(chunk.header.rows);
            if table.time_columns().is_some() {
                let (start, end) = part.span(chunk);
                let (first, last) = process.span.unwrap_or((start, end));
                process.span = Some((first.min(start), last.max(end)));
            }
            if table == metadata::TABLE
                && parts.len() > 1
                && let Ok(batch) = part.decode(table, chunk, Projection::ALL, None)
            {
                for row in batch.records::<metadata::Row>() {
                    match strings.get(row.key) {
                        "host" => process.host = row.value,
                        "pid" => process.pid = row.value,
                        _ => {}
                    }
                }
            }
        }
    }
    processes.into_values().collect()
}

/// Fills in the `places` of the parts that have none, and says where a rank had to be chosen.
pub(super) fn assign(parts: &mut [Part], strings: &Strings, diagnostics: &mut Diagnostics) {
    let mut processes = survey(parts, strings);
    let mut telling = EVENT_TABLES.iter().fold(0, |bits, table| bits | 1 << table.id);
    if processes.iter().all(|process| process.tables & telling == 0) {
        telling = 1 << sensors::TABLE.id;
    }
    // A rank's main process outweighs the helpers that inherited its environment.
    processes.sort_by_key(|p| (p.declared.is_none(), p.declared.map(|_| u64::MAX - p.rows)));

    let mut ranks: BTreeMap<i64, Vec<&Process>> = BTreeMap::new();
    let fits = |process: &Process, peers: &[&Process]| {
        peers.iter().all(|peer| !process.clashes(peer, telling))
    };
    let mut unplaced = Vec::new();
    let placed = |process: &Process| parts[process.part].places.get(&process.declared);
    for process in &processes {
        if let Some(place) = placed(process) {
            ranks.entry(place.rank).or_default().push(process);
        }
    }
    for process in processes.iter().filter(|process| placed(process).is_none()) {
        match process.declared.map(|rank| ranks.entry(rank).or_default()) {
            Some(peers) if fits(process, peers) => peers.push(process),
            _ => unplaced.push(process),
        }
    }
    let mut chosen = Vec::new();
    let mut unused = 0;
    for process in unplaced {
        while ranks.contains_key(&unused) {
            unused += 1;
        }
        let shared =
            ranks.iter().find(|(_, peers)| process.declared.is_none() && fits(process, peers));
        let rank = shared.map_or(unused, |(&rank, _)| rank);
        ranks.entry(rank).or_default().push(process);
        chosen.push((process, rank));
    }

    for (process, rank) in chosen {
        if ranks.len() > 1 && process.span.is_some() {
            let name = parts[process.part].name();
            let why = match process.declared {
                Some(taken) => format!("has rank {taken}, as another process does"),
                None => "has no rank".into(),
            };
            let message = format!("{name} {why}: it is shown as rank {rank}");
            diagnostics.add(Diagnostic::new(word::INFO, Some(rank), "rank-assigned", message), 1);
        }
    }
    for (&rank, peers) in &ranks {
        for (order, process) in (0..).zip(peers) {
            let place = Place { rank, stack_offset: order << 40 };
            parts[process.part].places.entry(process.declared).or_insert(place);
        }
    }
}
