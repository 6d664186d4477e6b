//! What a file's chunk headers, metadata and name say about each process in it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gpuscope_format::schema::{
    communicators, copies, coverage, devices, diagnostics, kernels, metadata,
};
use gpuscope_format::{Projection, StrId, Table};

use super::file_name::{FileName, HOST_WORDS, MAX_RANK, PROCESS_WORDS, STEP_WORDS};
use super::part::Part;
use crate::Strings;

/// A time above this, which is in 2001, is a Unix time.
pub const UNIX_TIMES_NS: i64 = 1_000_000_000_000_000_000;
/// The tables that describe a recording, and hold none of its events.
const DESCRIPTIONS: [&Table; 4] =
    [metadata::TABLE, diagnostics::TABLE, devices::TABLE, coverage::TABLE];

/// The rows of one file that carry one rank, or none.
#[derive(Debug, Default)]
pub struct Process {
    pub part: usize,
    pub name: FileName,
    /// The rank in the file's content.
    pub declared: Option<i64>,
    /// A number in the file's name that may be the rank.
    pub guessed: Option<i64>,
    /// Whether the file holds the events of other processes too.
    pub shares_file: bool,
    /// A bit for each table that it fills.
    pub tables: u32,
    pub events: u64,
    pub span: Option<(i64, i64)>,
    pub kernel_span: Option<(i64, i64)>,
    /// From its first event to its last in any of the files, in Unix time.
    pub lifetime: Option<(i64, i64)>,
    /// Whether gpuscope recorded it.
    pub native: bool,
    pub snapshot: bool,
    pub host: Option<StrId>,
    pub pid: Option<i64>,
    pub command: Option<StrId>,
    pub run_id: Option<StrId>,
    pub world_size: Option<i64>,
    unix_ns: Option<i64>,
}

/// Whether both are known, and equal.
pub fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.is_some() && a == b
}

/// Whether both are known, and unequal.
pub fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.is_some() && b.is_some() && a != b
}

/// The time between two spans, which is negative if they overlap.
pub fn gap_ns(a: Option<(i64, i64)>, b: Option<(i64, i64)>) -> Option<i64> {
    a.zip(b).map(|(a, b)| a.0.max(b.0).saturating_sub(a.1.min(b.1)))
}

pub fn hull(a: (i64, i64), b: (i64, i64)) -> (i64, i64) {
    (a.0.min(b.0), a.1.max(b.1))
}

impl Process {
    /// The rank that the file states, in its content or else in its name.
    pub fn stated(&self) -> Option<i64> {
        self.declared.or(self.name.rank())
    }

    pub fn fills(&self, table: &Table) -> bool {
        self.tables & 1 << table.id != 0
    }

    pub fn has_gpu_work(&self) -> bool {
        self.fills(kernels::TABLE) || self.fills(copies::TABLE)
    }

    pub fn has_pid_of(&self, other: &Process) -> bool {
        agree(self.pid, other.pid) && !differ(self.host, other.host)
    }

    fn add_metadata(&mut self, row: metadata::Row, strings: &Strings) {
        let text = row.value.map_or("", |value| strings.get(value));
        match strings.get(row.key) {
            "host" => self.host = row.value,
            "pid" => self.pid = text.parse().ok(),
            "command" => self.command = row.value,
            "run_id" => self.run_id = row.value,
            "world_size" => self.world_size = text.parse().ok(),
            "unix_ns" => self.unix_ns = text.parse().ok(),
            "source" => {
                self.native |= text == "gpuscope";
                self.snapshot |= text == "pytorch_snapshot";
            }
            _ => {}
        }
    }

    fn unix_span(&self) -> Option<(i64, i64)> {
        match (self.span?, self.unix_ns) {
            (span @ (UNIX_TIMES_NS.., _), Some(began)) => Some(hull(span, (began, began))),
            (span @ (UNIX_TIMES_NS.., _), None) => Some(span),
            ((start, end), zero) => Some((start.checked_add(zero?)?, end.checked_add(zero?)?)),
        }
    }
}

/// The processes of all parts. Those whose names differ only in numbers are in numerical order.
pub fn list(parts: &mut [Part], folder: &Path, strings: &Strings) -> Vec<Process> {
    let mut all = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let name = FileName::new(&part.path, folder);
        let mut processes = BTreeMap::new();
        for (_, table, chunk) in part.row_chunks() {
            let declared = chunk.header.rank;
            let new =
                || Process { part: index, declared, name: name.clone(), ..Process::default() };
            let process = processes.entry(declared).or_insert_with(new);
            process.tables |= 1 << table.id;
            if !DESCRIPTIONS.contains(&table) {
                process.events += u64::from(chunk.header.rows);
                if table.time_columns().is_some() {
                    let span = part.span(chunk);
                    process.span = Some(hull(process.span.unwrap_or(span), span));
                    if table == kernels::TABLE {
                        process.kernel_span = Some(hull(process.kernel_span.unwrap_or(span), span));
                    }
                }
            } else if table == metadata::TABLE
                && let Ok(batch) = part.decode(table, chunk, Projection::ALL, None)
            {
                batch.records().for_each(|row| process.add_metadata(row, strings));
            }
        }
        let shares_file = processes.values().filter(|process| process.events > 0).count() > 1;
        all.extend(processes.into_values().map(|process| Process { shares_file, ..process }));
    }

    take_nccl_ranks(&mut all, parts);
    let mut lifetimes = BTreeMap::new();
    let identity = |p: &Process| (p.host, p.pid.ok_or(p.part), p.stated());
    for (process, span) in all.iter().filter_map(|p| Some((p, p.unix_span()?))) {
        let so_far = lifetimes.entry(identity(process)).or_insert(span);
        *so_far = hull(*so_far, span);
    }
    let mut first_alike = BTreeMap::new();
    for process in &mut all {
        process.lifetime = lifetimes.get(&identity(process)).copied();
        process.snapshot &= !process.has_gpu_work();
        first_alike.entry(process.name.template.clone()).or_insert(process.part);
    }
    all.sort_by_cached_key(|p| (first_alike[&p.name.template], p.name.numbers.clone()));
    all.chunk_by_mut(|a, b| a.name.template == b.name.template).for_each(guess_ranks);
    all
}

/// The size of a recorded process's largest communicator, and its position there. One that
/// drives several GPUs has no one position.
fn world_place(part: &Part) -> Option<(i64, i64)> {
    let chunks = part.row_chunks().filter(|chunk| chunk.1 == communicators::TABLE);
    let batches = chunks.flat_map(|(_, table, at)| part.decode(table, at, Projection::ALL, None));
    let rows: Vec<communicators::Row> =
        batches.flat_map(|batch| batch.records().collect::<Vec<_>>()).collect();
    let first = rows.iter().rev().max_by_key(|row| row.size)?;
    let is_alike = |row: &&communicators::Row| {
        (row.communicator, row.size) == (first.communicator, first.size)
    };
    let is_one = rows.iter().filter(is_alike).all(|row| row.position == first.position);
    first
        .size
        .zip(first.position)
        .filter(|&(size, at)| is_one && (0..size.min(MAX_RANK)).contains(&at))
}

/// Where the launcher gave no ranks, or gave several processes the same, they get their positions
/// in NCCL's largest communicator, if that tells them all apart.
fn take_nccl_ranks(all: &mut [Process], parts: &mut [Part]) {
    let uses_nccl = |p: &&mut Process| p.native && !p.shares_file && p.fills(communicators::TABLE);
    let members: Vec<_> = all.iter_mut().filter(uses_nccl).collect();
    let declared: BTreeSet<_> = members.iter().filter_map(|p| p.declared).collect();
    if declared.len() == members.len() {
        return;
    }
    let places: Vec<_> = members.iter().filter_map(|p| world_place(&parts[p.part])).collect();
    let distinct: BTreeSet<_> = places.iter().filter(|place| place.0 == places[0].0).collect();
    if distinct.len() == members.len() {
        for (process, (size, position)) in members.into_iter().zip(places) {
            let chunks = parts[process.part].index.chunks.iter_mut();
            let own = chunks.filter(|chunk| chunk.header.rank == process.declared);
            own.for_each(|chunk| chunk.header.rank = Some(position));
            (process.declared, process.world_size) = (Some(position), Some(size));
        }
    }
}

/// Takes the ranks of `worker0` to `worker11`, or of `trace_0` to `trace_11`, from their names.
fn guess_ranks(alike: &mut [Process]) {
    let column = |at: usize| alike.iter().map(|p| p.name.numbers[at].1).collect::<Vec<_>>();
    let may_be_ranks = |&at: &usize| {
        let (word, values) = (alike[0].name.numbers[at].0.as_str(), column(at));
        let limit = if PROCESS_WORDS.contains(&word) { MAX_RANK } else { 2 * alike.len() as i64 };
        !STEP_WORDS.contains(&word)
            && values.iter().any(|&value| value != values[0])
            && values.iter().all(|&value| value < limit)
    };
    let columns: Vec<usize> = (0..alike[0].name.numbers.len()).filter(may_be_ranks).collect();
    let Some(&first) = columns.first() else { return };
    let ranks = column(first);
    let pairs: BTreeSet<_> =
        alike.iter().zip(&ranks).filter_map(|(p, &rank)| Some(((p.host, p.pid?), rank))).collect();
    let one_for_each_pid =
        pairs.len() == pairs.iter().map(|pair| pair.0).collect::<BTreeSet<_>>().len();
    if one_for_each_pid
        && columns.iter().all(|&at| column(at) == ranks)
        && !HOST_WORDS.contains(&alike[0].name.numbers[first].0.as_str())
    {
        alike.iter_mut().zip(ranks).for_each(|(process, rank)| process.guessed = Some(rank));
    }
}
