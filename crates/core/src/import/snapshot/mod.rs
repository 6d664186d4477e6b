//! PyTorch memory snapshots: the allocator's state at the end, and a history that led to it.

mod device;
mod history;
mod pickle;
mod settings;
pub(super) mod stacks;
pub(super) mod value;

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};

use foldhash::HashMap;
use gpuscope_format::schema::{metadata, ranges};
use gpuscope_format::word;

use self::device::{Clock, Device, Reader};
use self::pickle::Pickle;
use self::value::{Document, Record, Value};
use super::flight_recorder;
use crate::Sink;

const MAX_DEVICES: usize = 1 << 12;

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(
        "it is a pickle that names a class or function ({0}), so it could run code; \
         a PyTorch memory snapshot holds only data"
    )]
    Code(String),
    #[error("it is a pickle of protocol {0}, and only 2 to 5 are read")]
    Protocol(u8),
    #[error("it is a pickle with {0}, which is over the limit")]
    Limit(&'static str),
    #[error("it is a pickle that refers to its own parts over and over, which is over the limit")]
    Repetition,
    #[error("it is a corrupt pickle, with {found} at byte {offset}")]
    Corrupt { found: &'static str, offset: u64 },
    #[error("it is a pickle that is cut short, and a snapshot or a dump is of use only when whole")]
    Cut,
    #[error(
        "it is a pickle, but not a PyTorch memory snapshot: \
         write one with torch.cuda.memory._dump_snapshot()"
    )]
    Foreign,
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Problem::Cut } else { Problem::Io(error) }
    }
}

/// Whether a file that starts with these bytes is a pickle.
pub fn sniff(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

pub(super) fn import(input: impl Read, sink: &mut Sink) -> Result<(), Problem> {
    let input = BufReader::with_capacity(1 << 16, input);
    let mut reader = Reader::new(sink);
    let Pickle { turn: _turn, document, root } = pickle::read(input, &mut reader)?;
    let top = document.record(root)?;
    if flight_recorder::is_dump(top) {
        return flight_recorder::read(top, sink);
    }
    let (segments, traces) = match (root, top.get("segments"), top.get("device_traces")) {
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        (Value::List(_), ..) if is_list_of_segments(&document, root)? => (root, Value::Nothing),
        (_, segments @ Value::List(_), traces) | (_, segments, traces @ Value::List(_)) => {
            (segments, traces)
        }
        _ => return Err(Problem::Foreign),
    };
    let traces = document.list(traces)?;
    if traces.len() > MAX_DEVICES {
        return Err(Problem::Limit("over 4,096 devices"));
    }

    let mut devices: BTreeMap<i64, Device> = BTreeMap::new();

    for &segment in document.list(segments)? {
        let segment = document.record(segment)?;
        reader.segment(segment, devices.entry(segment.int("device").unwrap_or(0)).or_default())?;
    }
    for (number, &entries) in (0..).zip(traces) {
        for &entry in document.list(entries)? {
            match entry {
                Value::Entry(index) => devices.entry(number).or_default().history.push(index),
                Value::Nothing => {}
                _ => reader.skip()?,
            }
        }
    }

    let entries = reader.entries;
    let clock = entries.clock();
    sink.metadata("source", "pytorch_snapshot");
    sink.metadata("clock", if clock == Clock::Index { "index" } else { "unix" });
    let segments = || devices.values().flat_map(|device| device.end.segments.iter());
    let expands = segments().any(|segment| segment.expandable) || entries.has(word::SEGMENT_MAP);
    let settings = settings::read(&document, top.get("allocator_settings"), expands, sink)?;
    fact(sink, "allocator_settings", &settings.to_string(), None);
    match clock {
        Clock::Unix { last_ns, .. } => annotations(&document, top, last_ns, sink)?,
        Clock::Index => {
            let message = "the snapshot has no times, so each event's position stands in for one";
            sink.note(word::INFO, "no-clock", i64::from(!devices.is_empty()), message);
        }
    }
    drop(document);
    for (number, device) in devices {
        history::write(number, &device, &entries, &settings, clock, sink);
    }
    Ok(())
}

fn is_list_of_segments(document: &Document, list: Value) -> Result<bool, Problem> {
    let first = document.list(list)?.first().copied().unwrap_or(Value::Nothing);
    Ok(document.record(first)?.int("total_size").is_some())
}

/// Adds a row to `metadata` about PyTorch's pool.
fn fact(sink: &mut Sink, key: &str, value: &str, device: Option<i64>) {
    let (key, value) = (sink.intern(key), Some(sink.intern(value)));
    sink.push(metadata::Row { key, value, device, layer: Some(word::PYTORCH) });
}

/// The spans of `record_function`. One that was still open ends with the history.
fn annotations(
    document: &Document,
    top: Record,
    last_ns: i64,
    sink: &mut Sink,
) -> Result<(), Problem> {
    let mut names = HashMap::default();
    let mut open: BTreeMap<_, Vec<i64>> = BTreeMap::new();
    let mut unmatched = 0;
    let push = |sink: &mut Sink, name, start_ns, end_ns: i64| {
        let (end_ns, kind) = (end_ns.max(start_ns), Some(word::ANNOTATION));
        sink.push(ranges::Row { start_ns, end_ns, name, kind, ..Default::default() });
    };
    for &mark in top.list("external_annotations")? {
        let mark = document.record(mark)?;
        let text = mark.text("name").unwrap_or_default();
        let name = *names.entry(mark.get("name")).or_insert_with(|| sink.intern(text));
        let starts = open.entry((name, mark.int("device"))).or_default();
        match (mark.text("stage"), device::time_ns(mark)) {
            (Some("START"), Some(start_ns)) => starts.push(start_ns),
            (Some("END"), Some(end_ns)) => match starts.pop() {
                Some(start_ns) => push(sink, name, start_ns, end_ns),
                None => unmatched += 1,
            },
            _ => unmatched += 1,
        }
    }
    for ((name, _), starts) in open {
        starts.into_iter().for_each(|start_ns| push(sink, name, start_ns, last_ns));
    }
    let message = "annotations have no start or no time, and were skipped";
    sink.note(word::INFO, "snapshot-unmatched-annotation", unmatched, message);
    Ok(())
}
