//! Gives every process a rank of its own, so that addresses and correlation ids never mix.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpuscope_format::schema::{
    api_calls, copies, counters, kernels, memory_events, ranges, sensors,
};
use gpuscope_format::{Table, word};

use super::part::{Assignment, Part};
use super::process::{Process, agree, gap_ns};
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

/// Whether two processes can be one: as different views of it, or as windows that follow each other.
fn can_share_rank(a: &Process, b: &Process, event_tables: u32) -> bool {
    let same = match a.pid.and(b.pid) {
        Some(_) => a.has_pid_of(b),
        None => agree(a.stated(), b.stated()),
    };
    // A recording goes on without kernels once the job's own profiler has taken over.
    let both_have_memory = a.fills(memory_events::TABLE) && b.fills(memory_events::TABLE);
    let in_turn = gap_ns(a.span, b.span) >= Some(0)
        || !both_have_memory && gap_ns(a.kernel_span, b.kernel_span) >= Some(0);
    a.tables & b.tables & event_tables == 0 || same && in_turn
}

/// Assigns the processes that have no rank yet, and names the file wherever its rank is a guess.
pub(super) fn assign(mut processes: Vec<&Process>, parts: &mut [Part], notes: &mut Diagnostics) {
    let mut event_tables = EVENT_TABLES.iter().fold(0, |bits, table| bits | 1 << table.id);
    if processes.iter().all(|process| process.tables & event_tables == 0) {
        event_tables = 1 << sensors::TABLE.id;
    }
    // A rank's main process outweighs the helpers that inherited its environment.
    processes.sort_by_key(|p| (Reverse(p.declared.map(|_| p.events)), p.stated().is_none()));

    let mut ranks: BTreeMap<i64, Vec<&Process>> = BTreeMap::new();
    let fits = |process: &Process, peers: &[&Process]| {
        peers.iter().all(|peer| can_share_rank(process, peer, event_tables))
    };
    processes.retain(|&process| {
        let known = parts[process.part].assignments.get(&process.declared);
        known.map(|known| ranks.entry(known.rank).or_default().push(process)).is_none()
    });
    let claims: [fn(&Process) -> Option<i64>; 3] =
        [|p| p.declared, |p| p.name.rank(), |p| p.guessed.filter(|_| p.stated().is_none())];
    for claim in claims {
        processes.retain(|&process| {
            let peers = claim(process).map(|rank| ranks.entry(rank).or_default());
            peers.filter(|peers| fits(process, peers)).map(|peers| peers.push(process)).is_none()
        });
    }
    let mut unused = 0;
    for process in processes {
        while ranks.contains_key(&unused) {
            unused += 1;
        }
        let mut open = ranks.iter().filter(|(_, peers)| fits(process, peers));
        let own = open.clone().find(|(_, peers)| peers.iter().any(|peer| peer.has_pid_of(process)));
        let shared = own.or_else(|| open.next().filter(|_| process.stated().is_none()));
        ranks.entry(shared.map_or(unused, |(&rank, _)| rank)).or_default().push(process);
    }

    for (&rank, peers) in &ranks {
        for (order, process) in (0..).zip(peers) {
            let assignments = &mut parts[process.part].assignments;
            if assignments.contains_key(&process.declared) {
                continue;
            }
            assignments.insert(process.declared, Assignment { rank, stack_offset: order << 40 });
            if process.stated() != Some(rank) && ranks.len() > 1 && process.span.is_some() {
                let why = match process.stated() {
                    Some(taken) => format!("has rank {taken}, as another process does"),
                    None => "states no rank".into(),
                };
                let message = format!("{} {why}: it is shown as rank {rank}", process.name.text);
                notes.add(Diagnostic::new(word::INFO, Some(rank), "rank-assigned", message), 1);
            }
        }
    }
}
