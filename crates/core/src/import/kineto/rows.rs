//! From events to rows. This runs on many threads, so names stay text until the rows are written.

use std::borrow::Cow;

use gpuscope_format::schema::{api_calls, copies, kernels, memory_events};
use gpuscope_format::{StrId, word};

use super::event::Event;
use super::inputs::Inputs;
use super::{collectives, xla};
use crate::diagnostics::{Diagnostic, Diagnostics};
use crate::import::decimal::scaled;
use crate::import::{has, with_dimensions};

const DAY_NS: i64 = 86_400 * 1_000_000_000;
/// CUPTI reports a start of 0 for work that it failed to time, which then seems to last decades.
const LONGEST_EVENT_NS: i64 = 365 * DAY_NS;

const NOT_WORK_CATEGORIES: [&[u8]; 5] =
    [b"cuda_sync", b"cuda_event", b"gpu_user_annotation", b"overhead", b"Trace"];

pub const REPAIRED: Diagnostic = Diagnostic::warning(
    "repaired-text",
    "events with invalid UTF-8, raw control characters, or unescaped quotes or backslashes were repaired",
);
const TEXT_TIME: Diagnostic =
    Diagnostic::info("text-timestamp", "timestamps written as strings were read as numbers");
const NO_TIME: Diagnostic = Diagnostic::warning(
    "zero-time",
    "events that were never timed, and have a ts of 0, were skipped",
);
const BAD_TIME: Diagnostic = Diagnostic::warning(
    "bad-time",
    "events whose ts or dur is missing, negative or absurd were skipped",
);
const NO_NAME: Diagnostic =
    Diagnostic::warning("no-name", "events with no name are listed as (unknown)");
const BAD_COPY: Diagnostic =
    Diagnostic::warning("unknown-copy", "copies whose name gives no direction are listed as d2d");
const BAD_MEMORY: Diagnostic =
    Diagnostic::warning("bad-memory-event", "memory events with no size were skipped");
pub const NOT_WORK: Diagnostic = Diagnostic::info(
    "not-imported",
    "waits, profiler overhead and GPU-side copies of annotations and operators are not GPU work, and were left out",
);
pub const UNKNOWN: Diagnostic = Diagnostic::info(
    "unknown-event",
    "events of a category or phase that gpuscope has no table for were left out",
);

/// Only what a Chrome trace says of a range, since a file may have millions.
#[derive(Clone, Copy, Default)]
pub struct Range<'a> {
    pub start_ns: i64,
    pub end_ns: i64,
    pub thread: Option<i64>,
    pub kind: StrId,
    pub sequence: Option<i64>,
    pub inputs: Inputs<'a>,
}

pub enum Row<'a> {
    Kernel(Box<kernels::Row>),
    /// A kernel that says which collective it is.
    Collective(Box<(kernels::Row, collectives::Args<'a>)>),
    Copy(Box<copies::Row>),
    Memory(Box<memory_events::Row>),
    Call(api_calls::Row),
    Range(Range<'a>),
    /// Its table depends on the names of its process and thread.
    Xla(xla::Event<'a>),
    ProcessName,
    ThreadName(Option<i64>),
    Unknown {
        on_device: bool,
    },
}

impl Row<'_> {
    fn start_ns(&self) -> Option<i64> {
        match self {
            Row::Kernel(row) => Some(row.start_ns),
            Row::Collective(both) => Some(both.0.start_ns),
            Row::Copy(row) => Some(row.start_ns),
            Row::Memory(row) => Some(row.time_ns),
            Row::Call(row) => Some(row.start_ns),
            Row::Range(row) => Some(row.start_ns),
            _ => None,
        }
    }
}

pub struct Entry<'a> {
    pub row: Row<'a>,
    pub name: Cow<'a, str>,
    pub pid: &'a [u8],
}

enum Category {
    Kernel,
    Copy,
    Memset,
    Call,
    Range(StrId),
    Xla,
}

/// What a slice of events gave.
#[derive(Default)]
pub struct Rows<'a> {
    pub entries: Vec<Entry<'a>>,
    pub notes: Diagnostics,
    /// The latest start of any row, on the file's own clock.
    pub latest_ns: i64,
}

impl<'a> Rows<'a> {
    /// `repaired` says that the event could be scanned only by guessing where its strings end.
    pub fn add(&mut self, event: &Event<'a>, mut repaired: bool) {
        let mut name = event.name.unwrap_or_default();
        let row = match (event.phase, name.raw) {
            (Some(b'X'), _) => self.span(event, name.raw),
            (Some(b'i' | b'I'), b"[memory]" | b"[OutOfMemory]") => {
                self.memory(event, name.raw == b"[memory]")
            }
            (Some(b'M'), key @ (b"process_name" | b"thread_name"))
                if !event.args.label.is_null() =>
            {
                name = event.args.label;
                Some(if key == b"process_name" {
                    Row::ProcessName
                } else {
                    Row::ThreadName(id(event.tid.raw))
                })
            }
            // JAX ends its list with an empty event.
            (None, b"") => None,
            // Flows repeat the correlation ids, and the rest only labels the viewer's rows.
            (Some(b's' | b't' | b'f' | b'M' | b'i' | b'I'), _) => None,
            _ => Some(unknown(event)),
        };
        if let Some(row) = row {
            let is_unknown = matches!(row, Row::Unknown { .. });
            let (mut text, damaged) = if is_unknown { Default::default() } else { name.text() };
            repaired |= damaged;
            if name.is_null() && !is_unknown {
                self.notes.count(NO_NAME, 1);
                text = word::ALL[word::UNKNOWN.0 as usize].into();
            }
            self.entries.push(Entry { row, name: text, pid: event.pid.raw });
        }
        self.notes.count(REPAIRED, repaired);
    }

    /// Kineto clamps a start that was never taken to 0, which is days before the events beside it.
    pub fn drop_untimed(&mut self) {
        if self.latest_ns > DAY_NS {
            let count = self.entries.len();
            self.entries.retain(|entry| entry.row.start_ns() != Some(0));
            self.notes.count(NO_TIME, (count - self.entries.len()) as i64);
        }
    }

    fn skip<T>(&mut self, why: Diagnostic) -> Option<T> {
        self.notes.count(why, 1);
        None
    }

    fn start(&mut self, event: &Event) -> Option<i64> {
        self.notes.count(TEXT_TIME, event.ts.quoted || event.dur.quoted);
        let start = scaled(event.ts.raw, 3).or_else(|| self.skip(BAD_TIME))?;
        self.latest_ns = self.latest_ns.max(start);
        Some(start)
    }

    fn span(&mut self, event: &Event<'a>, name: &[u8]) -> Option<Row<'a>> {
        if NOT_WORK_CATEGORIES.contains(&event.category) {
            return self.skip(NOT_WORK);
        }
        let Some(category) = category(event.category, name) else { return Some(unknown(event)) };
        let start_ns = self.start(event)?;
        // XLA leaves out the duration of an instant.
        let instant = matches!(category, Category::Xla).then_some(0);
        let end_ns = match scaled(event.dur.raw, 3).or(instant.filter(|_| event.dur.is_null())) {
            Some(0) if start_ns == 0 && instant.is_none() => return self.skip(NO_TIME),
            Some(duration @ 0..LONGEST_EVENT_NS) => start_ns.saturating_add(duration),
            _ => return self.skip(BAD_TIME),
        };
        let args = &event.args;
        let correlation = args.correlation;
        let device = || args.device.or_else(|| id(event.pid.raw));
        let stream = || args.stream.or_else(|| id(event.tid.raw));
        let [graph, node] = [args.graph, args.node].map(|id| id.filter(|&id| id != 0));
        let copy = |kind, pageable| {
            Row::Copy(Box::new(copies::Row {
                start_ns,
                end_ns,
                kind,
                size_bytes: args.bytes.filter(|&bytes| bytes >= 0),
                device: device(),
                stream: stream(),
                correlation,
                pageable,
                graph,
                node,
            }))
        };
        Some(match category {
            Category::Kernel => {
                let row = kernels::Row {
                    start_ns,
                    end_ns,
                    device: device(),
                    stream: stream(),
                    correlation,
                    registers: args.registers,
                    shared_memory_bytes: args.shared_memory,
                    graph,
                    node,
                    ..with_dimensions(args.grid, args.block)
                };
                match &args.collective {
                    Some(collective) => Row::Collective(Box::new((row, **collective))),
                    None => Row::Kernel(Box::new(row)),
                }
            }
            Category::Xla => Row::Xla(xla::Event {
                start_ns,
                end_ns,
                thread: id(event.tid.raw),
                correlation,
                graph,
                details: str::from_utf8(args.details).unwrap_or_default(),
            }),
            Category::Memset => copy(word::SET, None),
            Category::Copy => {
                let kind = direction(name).or_else(|| self.skip(BAD_COPY)).unwrap_or(word::D2D);
                let known = has(name, "Pinned") || has(name, "(Device -> Device)");
                copy(kind, if has(name, "Pageable") { Some(true) } else { known.then_some(false) })
            }
            Category::Call => Row::Call(api_calls::Row {
                start_ns,
                end_ns,
                thread: id(event.tid.raw),
                correlation,
                ..Default::default()
            }),
            Category::Range(kind) => Row::Range(Range {
                start_ns,
                end_ns,
                thread: id(event.tid.raw),
                kind,
                sequence: args.sequence.filter(|&sequence| sequence >= 0),
                inputs: args.inputs,
            }),
        })
    }

    fn memory(&mut self, event: &Event, succeeded: bool) -> Option<Row<'a>> {
        let args = &event.args;
        let time_ns = self.start(event)?;
        let bytes = args.bytes.or_else(|| self.skip(BAD_MEMORY))?;
        let on_host = args.device_type == Some(0);
        Some(Row::Memory(Box::new(memory_events::Row {
            time_ns,
            action: match (succeeded, bytes) {
                (false, _) => word::OOM,
                (true, 0..) => word::ALLOC,
                (true, _) => word::FREE,
            },
            address: args.address.filter(|_| succeeded),
            size_bytes: Some(bytes.saturating_abs()),
            device: args.device.filter(|&device| !on_host && device >= 0),
            layer: Some(if on_host { word::HOST } else { word::PYTORCH }),
            thread: id(event.tid.raw),
            total_allocated_bytes: args.total_allocated.filter(|&bytes| bytes >= 0),
            total_reserved_bytes: args.total_reserved.filter(|&bytes| bytes >= 0),
            ..Default::default()
        })))
    }
}

fn unknown<'a>(event: &Event) -> Row<'a> {
    let is_work = matches!(category(event.category, b""), Some(Category::Kernel | Category::Copy));
    Row::Unknown { on_device: is_work || event.args.stream.is_some() }
}

fn category(category: &[u8], name: &[u8]) -> Option<Category> {
    Some(match category {
        b"kernel" | b"Kernel" => Category::Kernel,
        b"gpu_memcpy" | b"Memcpy" => Category::Copy,
        b"gpu_memset" | b"Memset" => Category::Memset,
        b"cuda_runtime" | b"cuda_driver" | b"Runtime" | b"hip_runtime" => Category::Call,
        b"user_annotation" => Category::Range(word::ANNOTATION),
        // Older versions file annotations under the operators.
        b"cpu_op" | b"Operator" if name.starts_with(b"ProfilerStep#") => {
            Category::Range(word::ANNOTATION)
        }
        b"cpu_op" | b"Operator" => Category::Range(word::OPERATOR),
        b"python_function" if name.starts_with(b"nn.Module: ") => Category::Range(word::MODULE),
        b"python_function" => Category::Range(word::PYTHON),
        b"" => Category::Xla,
        _ => return None,
    })
}

pub fn direction(name: &[u8]) -> Option<StrId> {
    // `A` is a CUDA array, which is on the device. The long forms are ROCm's.
    let spellings: [(StrId, &[&str]); 5] = [
        (word::H2D, &["HtoD", "HtoA", "HostToDevice", "H2D"]),
        (word::D2H, &["DtoH", "AtoH", "DeviceToHost", "D2H"]),
        (word::D2D, &["DtoD", "AtoA", "AtoD", "DtoA", "DeviceToDevice", "D2D"]),
        (word::P2P, &["PtoP", "P2P"]),
        (word::H2H, &["HtoH", "HostToHost", "H2H"]),
    ];
    spellings
        .into_iter()
        .find(|(_, texts)| texts.iter().any(|text| has(name, text)))
        .map(|(kind, _)| kind)
}

/// A `pid` or `tid`: `7`, `"7"` or `"stream 7"`.
pub fn id(value: &[u8]) -> Option<i64> {
    scaled(value.strip_prefix(b"stream ").unwrap_or(value), 0)
}
