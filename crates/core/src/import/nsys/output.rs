//! Turns an export's string ids and process ids into those of a trace.

use std::io;

use foldhash::HashMap;
use gpuscope_format::schema::{copies, kernels};
use gpuscope_format::{Record, StrId, word};

use super::database::Database;
use crate::Sink;
use crate::diagnostics::Diagnostic;

const MAX_PROCESSES: usize = 1 << 16;
const NO_NAME: Diagnostic =
    Diagnostic::warning("no-name", "events whose name is not in StringIds are listed as (unknown)");

/// An entry of `StringIds`. Most are symbols of backtraces, which no row will use.
pub struct Name {
    pub text: Box<str>,
    id: Option<StrId>,
}

pub struct Output<'a> {
    pub sink: &'a mut Sink,
    pub names: HashMap<i64, Name>,
    /// Each process's rank, by pid.
    ranks: HashMap<i64, i64>,
    next_rank: i64,
    current_pid: Option<i64>,
    rows: u64,
    pub has_gpu_work: bool,
}

/// The pid in a `globalPid` or a `globalTid`.
pub fn pid(global: i64) -> i64 {
    global >> 24 & 0xff_ffff
}

pub fn tid(global: i64) -> i64 {
    global & 0xff_ffff
}

impl<'a> Output<'a> {
    pub fn new(database: &Database, sink: &'a mut Sink) -> io::Result<Self> {
        let mut names = HashMap::default();
        database.scan("StringIds", ["id", "$value"], |row| {
            if let (Some(id), Some(text)) = (row.cells[0], row.text(row.cells[1])) {
                names.insert(id, Name { text: text.into(), id: None });
            }
        })?;
        let mut ranks = HashMap::default();
        database.scan("MPI_RANKS", ["globalTid", "rank"], |row| {
            if let [Some(global), Some(rank @ 0..0x1000_0000)] = row.cells {
                ranks.insert(pid(global), rank);
            }
        })?;
        let next_rank = ranks.values().max().map_or(0, |last| last + 1);
        sink.default_rank = ranks.values().min().copied();
        let (current_pid, rows, has_gpu_work) = Default::default();
        let mut output = Output { sink, names, ranks, next_rank, current_pid, rows, has_gpu_work };

        // Launchers start their ranks in order, so the order of pids is the best guess at it.
        let mut pids = std::collections::BTreeSet::new();
        database.scan("TARGET_INFO_CUDA_STREAM", ["processId"], |row| pids.extend(row.cells[0]))?;
        pids.into_iter().for_each(|pid| output.enter(pid));
        Ok(output)
    }

    /// Makes a process the owner of the rows that follow.
    fn enter(&mut self, pid: i64) {
        if !self.ranks.contains_key(&pid) && self.ranks.len() < MAX_PROCESSES {
            self.ranks.insert(pid, self.next_rank);
            self.next_rank += 1;
        }
        // The first process is written with no rank, so that it can take a free one if it is alone.
        let first = self.sink.default_rank.unwrap_or(0);
        self.sink.set_rank(self.ranks.get(&pid).copied().filter(|&rank| rank != first));
        self.current_pid = Some(pid);
    }

    /// Calls `each` once for every process, as the owner of what it writes.
    pub fn for_each_process(&mut self, mut each: impl FnMut(&mut Sink, Option<i64>)) {
        let mut pids: Vec<i64> = self.ranks.keys().copied().collect();
        pids.sort_unstable();
        for &pid in &pids {
            self.enter(pid);
            each(self.sink, Some(pid));
        }
        if pids.is_empty() {
            each(self.sink, None);
        }
    }

    #[inline]
    pub fn name(&mut self, id: Option<i64>) -> StrId {
        match id.and_then(|id| self.names.get_mut(&id)) {
            Some(name) => *name.id.get_or_insert_with(|| self.sink.intern(&name.text)),
            None => {
                self.sink.notes.count(NO_NAME, 1);
                word::UNKNOWN
            }
        }
    }

    /// Adds a row to the process of `global`, a `globalPid` or a `globalTid`.
    #[inline]
    pub fn push<R: Record>(&mut self, global: Option<i64>, row: R) {
        if let Some(pid) = global.map(pid).filter(|&pid| Some(pid) != self.current_pid) {
            self.enter(pid);
        }
        self.sink.push(row);
        self.rows += 1;
        self.has_gpu_work |= R::TABLE == kernels::TABLE || R::TABLE == copies::TABLE;
    }

    pub fn finish(self) {
        if self.ranks.len() > 1 && self.sink.default_rank.is_none() {
            self.sink.default_rank = Some(0);
            let message = "the export names no ranks, so its processes were numbered in the order of their pids";
            self.sink.note(word::INFO, "no-rank", self.ranks.len() as i64, message);
        }
        let message =
            "the export holds no CUDA or NVTX events; record with `nsys profile -t cuda,nvtx`";
        self.sink.note(word::WARNING, "no-events", (self.rows == 0).into(), message);
        self.sink.add_coverage();
    }
}
