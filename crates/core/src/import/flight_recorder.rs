//! Dumps of PyTorch's Flight Recorder: one rank's latest collectives, and how far each had come.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use foldhash::HashMap;
use gpuscope_format::schema::{collective_calls, communicators};
use gpuscope_format::{limits, word};

use super::decimal::scaled;
use super::dtype_bytes;
use super::kineto::TRAILING;
use super::kineto::json::{Quotes, Scan, Scanner, Stop};
use super::snapshot::Problem;
use super::snapshot::stacks::Stacks;
use super::snapshot::value::{Document, Record, Value};
use crate::Sink;
use crate::model::{Pattern, members_text, parse_members};
use crate::trace::FileName;

const MAX_JSON_BYTES: u64 = 256 << 20;
const MAX_DEPTH: u32 = 16;

/// Whether the start of a JSON document or of a pickle is that of a dump.
pub fn sniff(head: &[u8]) -> bool {
    let has = |text| super::has(head, text);
    (has("profiling_name") || has("pg_config") && has("entries")) && !has("traceEvents")
}

pub fn is_dump(top: Record) -> bool {
    matches!(top.get("entries"), Value::List(_)) && top.get("version") != Value::Nothing
        || matches!(top.get("pg_status"), Value::Dict(_))
}

pub fn import_json(input: impl Read, sink: &mut Sink) -> io::Result<()> {
    let mut bytes = Vec::new();
    if input.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_JSON_BYTES {
        return Err(io::Error::other(
            "it is a Flight Recorder dump of over 256 MiB, which is the limit",
        ));
    }
    let mut document = Document { visits_left: u64::MAX.into(), ..Document::default() };
    let mut scanner = Scanner::new(&bytes, 0, Quotes::Strict);
    let root = parse(&mut scanner, &mut document, 0).map_err(|stop| {
        let problem = match stop {
            Stop::Short => "is cut short".into(),
            Stop::Malformed => format!("is not JSON at byte {}", scanner.position),
            Stop::TooDeep => format!("is nested deeper than the limit of {MAX_DEPTH} levels"),
        };
        io::Error::other(format!("it is a Flight Recorder dump that {problem}"))
    })?;
    sink.notes.count(TRAILING, scanner.peek().is_ok_and(|next| next != b'`'));
    let top = document.record(root).map_err(io::Error::other)?;
    if !is_dump(top) {
        return Err(super::foreign("it is JSON, but neither a trace nor a Flight Recorder dump"));
    }
    read(top, sink).map_err(io::Error::other)
}

/// Reads JSON as the values that the same dump has as a pickle.
fn parse(scanner: &mut Scanner, document: &mut Document, depth: u32) -> Scan<Value> {
    let text = |document: &mut Document, text: &str| {
        Value::Text(document.texts.insert_full(text.into()).0 as u32)
    };

    let mut items = Vec::new();
    let container: fn(u32) -> Value = match scanner.peek()? {
        _ if depth > MAX_DEPTH => return Err(Stop::TooDeep),
        b'{' => {
            scanner.object(|scanner, key| {
                items.push(text(document, &String::from_utf8_lossy(key)));
                parse(scanner, document, depth + 1).map(|value| items.push(value))
            })?;
            Value::Dict
        }
        b'[' => {
            scanner.array(|scanner| {
                parse(scanner, document, depth + 1).map(|value| items.push(value))
            })?;
            Value::List
        }
        _ => {
            let scalar = scanner.scalar()?;
            return Ok(match scalar.raw {
                _ if scalar.quoted => text(document, &scalar.text().0),
                b"true" => Value::of_int(1),
                b"false" => Value::of_int(0),
                raw => scaled(raw, 0).map_or(Value::Nothing, Value::of_int),
            });
        }
    };
    Ok(container(document.containers.insert_full(items.into()).0 as u32))
}

/// JSON has some numbers as text.
fn integer(document: &Document, value: Value) -> Option<i64> {
    value.int().or_else(|| document.text(value)?.parse().ok())
}

fn number(record: Record, key: &str) -> Option<i64> {
    integer(record.document, record.get(key))
}

/// A dump does not hold its rank. PyTorch puts it at the end of the file's name.
fn rank_in(path: &Path) -> Option<i64> {
    let name = FileName::new(path, path.parent()?);
    name.rank().or(name.numbers.last().map(|last| last.1).filter(|&rank| rank <= i32::MAX.into()))
}

#[derive(Default)]
struct Group<'a> {
    description: Option<&'a str>,
    local_id: Option<i64>,
    /// Gloo's dumps do not list them.
    members: Vec<i64>,
}

pub fn read(top: Record, sink: &mut Sink) -> Result<(), Problem> {
    let document = top.document;
    sink.default_rank = rank_in(sink.path());
    sink.metadata("source", "flight_recorder");
    sink.metadata("clock", "unix");
    let named = |key| -> Result<Vec<(&str, Record)>, Problem> {
        let pairs = document.record(top.get(key))?.items.chunks_exact(2);
        pairs
            .map(|pair| Ok((document.text(pair[0]).unwrap_or_default(), document.record(pair[1])?)))
            .collect()
    };
    let statuses: HashMap<i64, Record> = named("pg_status")?
        .into_iter()
        .filter_map(|(id, status)| Some((id.parse().ok()?, status)))
        .collect();

    let (mut rows, mut stacks, mut skipped) = (Vec::new(), Stacks::default(), 0);
    let (mut groups, mut finished_later) = (BTreeMap::<&str, Group>::new(), HashMap::default());
    for &entry in top.list("entries")?.iter().rev() {
        let entry = document.record(entry)?;
        let names = entry.list("process_group")?;
        let [group, description] = [0, 1].map(|at| document.text(*names.get(at)?));
        let time_ns =
            number(entry, "time_created_ns").filter(|ns| (0..limits::TIME_NS).contains(ns));
        let (Some(title), Some(group), Some(time_ns)) =
            (entry.text("profiling_name"), group, time_ns)
        else {
            skipped += 1;
            continue;
        };
        let (operation, ends) = title.split_once(' ').unwrap_or((title, ""));
        let is_p2p = number(entry, "is_p2p") == Some(1);
        let kind = match Pattern::of(operation) {
            Pattern::Other if is_p2p => Pattern::SendRecv,
            kind => kind,
        };
        let local_id = number(entry, "pg_id");
        groups.insert(group, Group { description, local_id, members: Vec::new() });
        let sequence = number(entry, "collective_seq_id").or(number(entry, "seq_id"));
        let state = entry.text("state").unwrap_or_default();
        // Only NCCL's entries have CUDA events, which give them a state.
        let retired = number(entry, "retired") == Some(1) && !operation.starts_with("nccl");
        let mut finished = state == "completed" || retired;
        // Nor have the transfers of a batch: they end with the entry that follows and closes it.
        let (collective_done, batch_done): &mut (bool, bool) =
            finished_later.entry(group).or_default();
        let status = |key| number(*statuses.get(&local_id?)?, key);
        // Set if all that the group has enqueued has ended.
        let drained = status("last_completed_collective")
            .filter(|&last| Some(last) == status("last_enqueued_collective"));
        if matches!(kind, Pattern::Send | Pattern::Recv) {
            let own = sequence.zip(number(entry, "p2p_seq_id")).map(|(a, b)| a.saturating_add(b));
            finished |= *batch_done || drained.is_some() && own != number(entry, "op_id");
        } else {
            finished |= *collective_done || drained.is_some() && sequence <= drained;
            (*collective_done, *batch_done) =
                (finished, finished && operation.ends_with("coalesced"));
        }
        let side = if kind == Pattern::ReduceScatter { "output" } else { "input" };
        rows.push(collective_calls::Row {
            time_ns,
            kind: sink.intern(kind.name()),
            communicator: Some(sink.intern(group)),
            sequence: sequence.filter(|_| !kind.is_point_to_point()),
            size_bytes: size_bytes(entry, side)?,
            peer_position: ends.rsplit(['>', '-']).next().and_then(|peer| peer.parse().ok()),
            started: Some(finished || state == "started"),
            finished: Some(finished),
            stack: if finished && !rows.is_empty() {
                None
            } else {
                stacks.number(document, entry.get("frames"), sink)?
            },
            ..Default::default()
        });
    }
    rows.into_iter().rev().for_each(|row| sink.push(row));
    let message = "Flight Recorder entries with no name, process group or time were skipped";
    sink.note(word::WARNING, "bad-row", skipped, message);

    let last_finished = |id| number(*statuses.get(&id)?, "last_completed_collective");
    for (name, config) in named("pg_config")?.into_iter().filter(|found| !found.0.is_empty()) {
        let listed = config.list("ranks")?.iter().filter_map(|rank| rank.int()).collect();
        let group = groups.entry(name).or_default();
        group.members = config.text("ranks").and_then(parse_members).unwrap_or(listed);
        group.description = config.text("desc").or(group.description);
    }
    let tied: foldhash::HashSet<i64> = groups.values().filter_map(|group| group.local_id).collect();
    for (name, Group { description, local_id, members }) in groups {
        let description = description.filter(|text| !matches!(*text, "" | "undefined"));
        let size = members.len() as i64;
        if description == Some("default_pg") && size > 0 {
            sink.metadata("world_size", &size.to_string());
        }
        let row = communicators::Row {
            communicator: Some(sink.intern(name)),
            description: description.map(|text| sink.intern(text)),
            size: (size > 0).then_some(size),
            members: (size > 0).then(|| sink.intern(&members_text(&members))),
            position: members
                .iter()
                .position(|&rank| Some(rank) == sink.default_rank)
                .map(|at| at as i64),
            local_id,
            last_finished: local_id.and_then(last_finished),
        };
        sink.push(row);
    }
    // Only an entry ties a group's status to its name, and a dump may hold no finished entries.
    let mut unnamed: Vec<i64> = statuses.keys().copied().collect();
    unnamed.retain(|id| !tied.contains(id));
    unnamed.sort_unstable();
    for id in unnamed {
        sink.push(communicators::Row {
            local_id: Some(id),
            last_finished: last_finished(id),
            ..Default::default()
        });
    }
    Ok(())
}

/// The size of an entry's tensors on one side.
fn size_bytes(entry: Record, side: &str) -> Result<Option<i64>, Problem> {
    let document = entry.document;
    let (shapes, dtypes) =
        (entry.list(&format!("{side}_sizes"))?, entry.list(&format!("{side}_dtypes"))?);
    let mut total = (!shapes.is_empty() && shapes.len() == dtypes.len()).then_some(0i64);
    for (&shape, &dtype) in shapes.iter().zip(dtypes) {
        let mut lengths = document.list(shape)?.iter();
        let bytes = document.text(dtype).and_then(dtype_bytes).and_then(|bytes| {
            lengths.try_fold(bytes, |bytes, &length| bytes.checked_mul(integer(document, length)?))
        });
        total = total.zip(bytes).and_then(|(total, bytes)| total.checked_add(bytes));
    }
    Ok(total)
}
