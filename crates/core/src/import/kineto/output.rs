//! Writes the rows in the file's order, each under the rank and device that its `pid` stands for.

use std::collections::BTreeMap;
use std::io;

use foldhash::HashMap;
use gpuscope_format::schema::{api_calls, devices, kernels, ranges};

use super::collectives::Groups;
use super::inputs::InputTexts;
use super::rows::{Entry, NOT_WORK, Range, Row, Rows, UNKNOWN, id};
use super::xla::{self, number_after};
use crate::Sink;
use crate::diagnostics::Diagnostic;
use crate::import::foreign;

/// More labels than this are not kept, so that a file's size does not decide the memory needed.
const MAX_LABELS: usize = 1 << 16;

const UNREAD_WORK: Diagnostic = Diagnostic::warning(
    "unread-work",
    "events on a device that are of an unknown kind were left out, so it may seem idler than it was",
);
const XLA_LIMIT: Diagnostic = Diagnostic::warning(
    "truncated",
    "JAX and TensorFlow write at most a million events as JSON, and drop the rest: profile fewer steps",
);

/// What a `pid` stands for.
#[derive(Clone, Copy, Default)]
struct Process {
    rank: Option<i64>,
    kind: Kind,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Unnamed,
    /// gpuscope's own export, whose `pid`s are not those of the system.
    Exported,
    XlaHost,
    XlaGpu(i64),
    OtherDevice,
}

#[derive(Default)]
pub struct Output {
    /// Rows of `metadata` and `devices`, which hold for every rank.
    pub metadata: BTreeMap<&'static str, String>,
    pub devices: BTreeMap<i64, devices::Row>,
    pub groups: Groups,
    processes: HashMap<Vec<u8>, Process>,
    /// XLA's streams, by device and `tid`.
    streams: HashMap<(i64, Option<i64>), i64>,
    /// The rank of each label in a merged file, such as `TP01-PP00`.
    labels: HashMap<String, i64>,
    /// Each rank that has rows, with its system's pid.
    pids: BTreeMap<Option<i64>, Option<i64>>,
    /// The `pid` that launches each rank's kernels.
    launchers: HashMap<Option<i64>, i64>,
    inputs: InputTexts,
    several_launchers: bool,
    has_gpu_work: bool,
    xla_events: u64,
    unknown_events: i64,
    unread_work: i64,
}

impl Output {
    pub fn has_rows(&self) -> bool {
        !self.pids.is_empty()
    }

    /// The lowest rank that the events themselves name.
    pub fn first_rank(&self) -> Option<i64> {
        self.pids.keys().find_map(|&rank| rank)
    }

    pub fn write(&mut self, sink: &mut Sink, rows: Rows) {
        sink.notes.merge(rows.notes);
        for run in
            rows.entries.chunk_by(|a, b| a.pid == b.pid && !matches!(a.row, Row::ProcessName))
        {
            let process = self.process(&run[0]);
            sink.set_rank(process.rank);
            let mut wrote = false;
            for entry in run {
                wrote |= self.push(sink, &entry.row, entry, process);
            }
            if wrote {
                self.note_pid(run, process);
            }
        }
    }

    fn process(&mut self, entry: &Entry) -> Process {
        let known = self.processes.get(entry.pid).copied();
        let mut process = known.unwrap_or_default();
        if known.is_none() && self.labels.len() < MAX_LABELS {
            process.rank = self.rank_in(&String::from_utf8_lossy(entry.pid));
        }
        if let (Row::ProcessName, name) = (&entry.row, &*entry.name) {
            if let Some(device) = number_after(name, "/device:GPU:") {
                process.kind = Kind::XlaGpu(device);
            } else if name.contains("/host:") {
                process.kind = Kind::XlaHost;
            } else if name.contains("/device:") {
                process.kind = Kind::OtherDevice;
            } else if known.is_none() && process.rank.is_none() && name.starts_with("rank ") {
                process = Process { rank: self.rank_in(name), kind: Kind::Exported };
            }
        } else if known.is_some() {
            return process;
        }
        if self.processes.len() < MAX_LABELS {
            self.processes.insert(entry.pid.into(), process);
        }
        process
    }

    /// The rank in `rank 3 host`, or in the `[TP03] 4100` and `[TP01-PP01] 4100` that SGLang merges.
    fn rank_in(&mut self, text: &str) -> Option<i64> {
        let text = text.to_ascii_lowercase();
        let valid = |rank: &i64| *rank <= i32::MAX.into();
        if let Some(rank) = ["rank", "rank ", "rank_", "rank-"]
            .iter()
            .find_map(|prefix| number_after(&text, prefix))
        {
            return Some(rank).filter(valid);
        }
        let (label, _) = text.strip_prefix('[')?.split_once(']')?;
        if !self.labels.contains_key(label) {
            let first =
                ["tp", "dp", "pp", "ep"].iter().find_map(|prefix| number_after(label, prefix));
            let first = first.filter(valid)?;
            let taken = self.labels.values().any(|&rank| rank == first);
            let rank = if taken { self.labels.values().max()? + 1 } else { first };
            self.labels.insert(label.into(), rank);
        }
        self.labels.get(label).copied()
    }

    fn note_pid(&mut self, run: &[Entry], process: Process) {
        let pid = self.pids.entry(process.rank).or_default();
        let mut calls = run.iter().filter(|entry| matches!(entry.row, Row::Call(_))).peekable();
        if process.kind == Kind::Unnamed
            && calls.peek().is_some()
            && let Some(found) = run[0].pid.rsplit(|byte| b" _-".contains(byte)).next().and_then(id)
        {
            pid.get_or_insert(found);
            if found > 0
                && self.launchers.get(&process.rank) != Some(&found)
                && calls.any(|call| call.name.contains("Launch"))
            {
                self.several_launchers |= self.launchers.insert(process.rank, found).is_some();
            }
        }
    }

    /// Returns whether it wrote a row.
    fn push(&mut self, sink: &mut Sink, row: &Row, entry: &Entry, process: Process) -> bool {
        self.has_gpu_work |= matches!(row, Row::Kernel(_) | Row::Copy(_));
        match row {
            Row::Kernel(row) => {
                let name = sink.intern(&entry.name);
                sink.push(kernels::Row { name, ..**row });
            }
            Row::Collective(both) => {
                self.groups.push(sink, process.rank, &both.0, &both.1);
                return self.push(sink, &Row::Kernel(Box::new(both.0)), entry, process);
            }
            Row::Call(row) => {
                let name = sink.intern(&entry.name);
                sink.push(api_calls::Row { name, ..*row });
            }
            &Row::Range(Range { start_ns, end_ns, thread, kind, sequence, ref inputs }) => {
                let (name, kind) = (sink.intern(&entry.name), Some(kind));
                let mut row = ranges::Row { start_ns, end_ns, name, kind, ..Default::default() };
                if !inputs[0].is_empty() {
                    self.inputs.fill(&mut row, inputs, sink);
                }
                sink.push(ranges::Row { thread, sequence, ..row });
            }
            Row::Copy(row) => sink.push(**row),
            Row::Memory(row) => sink.push(**row),
            Row::Xla(event) => {
                let row = self.xla_row(sink, event, entry, process);
                return row.is_some_and(|row| self.push(sink, &row, entry, process));
            }
            &Row::ThreadName(thread) => {
                if let (Kind::XlaGpu(device), Some(stream)) =
                    (process.kind, number_after(&entry.name, "Stream #"))
                    && self.streams.len() < MAX_LABELS
                {
                    self.streams.insert((device, thread), stream);
                }
                return false;
            }
            &Row::Unknown { on_device } => {
                let on_device =
                    on_device || matches!(process.kind, Kind::XlaGpu(_) | Kind::OtherDevice);
                *(if on_device { &mut self.unread_work } else { &mut self.unknown_events }) += 1;
                return false;
            }
            Row::ProcessName => return false,
        }
        true
    }

    fn xla_row(
        &mut self,
        sink: &mut Sink,
        event: &xla::Event,
        entry: &Entry,
        process: Process,
    ) -> Option<Row<'static>> {
        let is_work = !event.details.is_empty();
        self.xla_events += u64::from(is_work || process.kind != Kind::Unnamed);
        match process.kind {
            Kind::XlaHost => Some(event.on_host(&entry.name)),
            Kind::XlaGpu(device) => {
                let stream = self.streams.get(&(device, event.thread)).copied();
                if stream.is_none() && !is_work {
                    sink.notes.count(NOT_WORK, 1);
                    self.unread_work += i64::from(self.streams.is_empty());
                    return None;
                }
                Some(event.on_gpu(&entry.name, Some(device), stream.or(event.thread)))
            }
            // Its process is not named yet. XLA gives GPU 0 the pid 1.
            Kind::Unnamed if is_work => {
                let device = id(entry.pid).filter(|&pid| pid > 0).map(|pid| pid - 1);
                Some(event.on_gpu(&entry.name, device, event.thread))
            }
            _ => Some(Row::Unknown { on_device: false }),
        }
    }

    /// Refuses a trace that would open as empty or as one process, when it is neither.
    pub fn check(&self) -> io::Result<()> {
        if self.several_launchers {
            return Err(foreign(
                "it merges the traces of several processes, and does not give their ranks; open the files that it was made from",
            ));
        }
        if !self.has_gpu_work
            && (self.unread_work > 0 || self.unknown_events > 0 && !self.has_rows())
        {
            return Err(foreign(match self.xla_events {
                0 => {
                    "it is a Chrome trace whose events gpuscope cannot read; it reads those of the PyTorch profiler and of JAX"
                }
                _ => {
                    "it is a trace from JAX or TensorFlow whose device work is not on GPU streams, and gpuscope reads only those"
                }
            }));
        }
        Ok(())
    }

    pub fn finish(mut self, sink: &mut Sink) {
        sink.notes.count(UNKNOWN, self.unknown_events);
        sink.notes.count(UNREAD_WORK, self.unread_work);
        sink.notes.count(XLA_LIMIT, self.xla_events >= xla::MAX_EVENTS);
        if self.pids.is_empty() {
            self.pids.insert(None, None);
        }
        for (rank, pid) in self.pids {
            sink.set_rank(rank);
            sink.metadata("source", if self.xla_events > 0 { "xla" } else { "kineto" });
            self.metadata.iter().for_each(|(key, value)| sink.metadata(key, value));
            self.devices.values().for_each(|&device| sink.push(device));
            if let Some(pid) = pid {
                sink.metadata("pid", &pid.to_string());
            }
        }
        self.groups.finish(sink);
        sink.add_coverage();
    }
}
