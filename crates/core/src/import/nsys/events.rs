//! The event tables of an export. Each exists only where the run had such events.

use std::io;

use foldhash::{HashMap, HashSet};
use gpuscope_format::schema::{api_calls, copies, kernels, memory_events, ranges};
use gpuscope_format::{NULL, word};

use super::database::Database;
use super::nccl;
use super::output::{Output, pid, tid};
use crate::diagnostics::Diagnostic;
use crate::import::with_dimensions;

pub const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
const COPIES: &str = "CUPTI_ACTIVITY_KIND_MEMCPY";
const MEMSETS: &str = "CUPTI_ACTIVITY_KIND_MEMSET";
const CALLS: &str = "CUPTI_ACTIVITY_KIND_RUNTIME";
const NVTX: &str = "NVTX_EVENTS";
const MEMORY: &str = "CUDA_GPU_MEMORY_USAGE_EVENTS";
pub const TABLES: [&str; 7] = [KERNELS, GRAPHS, COPIES, MEMSETS, CALLS, NVTX, MEMORY];

// Values of ENUM_CUDA_MEM_KIND.
const PAGEABLE: i64 = 0;
const PINNED: i64 = 1;
const UNKNOWN_MEMORY: i64 = 7;

const WHOLE_GRAPHS: Diagnostic = Diagnostic::warning(
    "graphs-not-traced",
    "CUDA graphs were timed whole, and each launch is listed as one kernel; give nsys --cuda-graph-trace=node to see inside",
);
const BAD_COPY: Diagnostic =
    Diagnostic::warning("unknown-copy", "copies of an unknown kind are listed as d2d");
const NESTED: Diagnostic = Diagnostic::info(
    "nested-calls",
    "this version of Nsight Systems records some calls twice, one inside the other; the inner keeps its _v suffix, and has no correlation",
);
const OPEN_RANGE: Diagnostic = Diagnostic::info(
    "open-range",
    "NVTX ranges that never ended were closed at the last NVTX event",
);
const BAD_MEMORY: Diagnostic = Diagnostic::warning(
    "bad-memory-event",
    "memory events that are neither an allocation nor a free were skipped",
);

pub fn import(database: &Database, out: &mut Output) -> io::Result<()> {
    read_kernels(database, out)?;
    read_copies(database, out, COPIES)?;
    read_copies(database, out, MEMSETS)?;
    read_calls(database, out)?;
    read_ranges(database, out)?;
    read_memory(database, out)
}

/// The writer skips and counts a row whose time is null.
fn time(cell: Option<i64>) -> i64 {
    cell.unwrap_or(NULL)
}

/// The columns that every table of GPU work has, and then `more`.
fn work_columns<const MORE: usize, const N: usize>(more: [&str; MORE]) -> [&str; N] {
    let all = ["start", "end", "deviceId", "streamId", "correlationId", "globalPid", "graphNodeId"];
    [&all[..], &more].concat().try_into().expect("a name for each cell")
}

fn read_kernels(database: &Database, out: &mut Output) -> io::Result<()> {
    #[rustfmt::skip]
    let columns = work_columns([
        "demangledName", "shortName", "mangledName", "registersPerThread", "staticSharedMemory", "dynamicSharedMemory",
        "graphId", "gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ",
    ]);
    let (has_graphs, mut traced_launches) = (database.has(GRAPHS), HashSet::default());
    database.scan::<20>(KERNELS, columns, |row| {
        let [start, end, device, stream, correlation, process, node, rest @ ..] = row.cells;
        let [demangled, short, mangled, registers, fixed, dynamic, graph, sizes @ ..] = rest;
        let [x, y, z, block @ ..] = sizes;
        let row = kernels::Row {
            start_ns: time(start),
            end_ns: time(end),
            name: out.name(demangled.or(mangled).or(short)),
            raw_name: mangled.filter(|id| out.names.contains_key(id)).map(|id| out.name(Some(id))),
            device,
            stream,
            correlation,
            registers,
            shared_memory_bytes: fixed.and_then(|fixed| fixed.checked_add(dynamic.unwrap_or(0))),
            graph: graph.or(graph_of(node)).filter(|&graph| graph != 0),
            node: node.filter(|&node| node != 0),
            ..with_dimensions([x, y, z], block)
        };
        if has_graphs && row.graph.is_some() && correlation.is_some() {
            traced_launches.insert((process, correlation));
        }
        out.push(process, row);
    })?;

    // By default nsys times a graph's launch as a whole, and not the kernels in it.
    database.scan(GRAPHS, work_columns(["graphId"]), |row| {
        let [start, end, device, stream, correlation, process, _, graph] = row.cells;
        if !traced_launches.contains(&(process, correlation)) {
            let name = graph.map_or("CUDA graph".into(), |id| format!("CUDA graph {id}"));
            let (start_ns, end_ns, name) = (time(start), time(end), out.sink.intern(&name));
            let row = kernels::Row { start_ns, end_ns, name, ..Default::default() };
            out.push(process, kernels::Row { device, stream, correlation, graph, ..row });
            out.sink.notes.count(WHOLE_GRAPHS, 1);
        }
    })
}

/// CUPTI keeps a graph's id in the upper half of the ids of its nodes.
fn graph_of(node: Option<i64>) -> Option<i64> {
    node.map(|node| node >> 32).filter(|&graph| graph > 0)
}

/// The table of memsets is like that of copies, without the columns of kinds.
fn read_copies(database: &Database, out: &mut Output, table: &'static str) -> io::Result<()> {
    database.scan::<11>(table, work_columns(["bytes", "copyKind", "srcKind", "dstKind"]), |row| {
        let [start, end, device, stream, correlation, process, node, rest @ ..] = row.cells;
        let [size_bytes, kind, from, to] = rest;
        // ENUM_CUDA_MEMCPY_OPER also has kinds for arrays, which are on the device, and for migrations.
        let kind = match kind {
            Some(1 | 3 | 11) => word::H2D,
            Some(2 | 4 | 12) => word::D2H,
            Some(5..=8 | 13) => word::D2D,
            Some(9) => word::H2H,
            Some(10) => word::P2P,
            _ if table == MEMSETS => word::SET,
            _ => {
                out.sink.notes.count(BAD_COPY, 1);
                word::D2D
            }
        };
        let known = [from, to].iter().all(|side| side.is_some_and(|side| side != UNKNOWN_MEMORY));
        let pageable = [from, to].contains(&Some(PAGEABLE));
        let row = copies::Row {
            start_ns: time(start),
            end_ns: time(end),
            kind,
            size_bytes,
            device,
            stream,
            correlation,
            pageable: (pageable || known).then_some(pageable),
            graph: graph_of(node),
            node: node.filter(|&node| node != 0),
        };
        out.push(process, row);
    })
}

/// A call's name as `nsys stats` shows it: without a version of four digits.
fn without_version(name: &str) -> Option<&str> {
    let (stem, version) = name.rsplit_once("_v")?;
    (version.len() == 4 && version.bytes().all(|byte| byte.is_ascii_digit())).then_some(stem)
}

/// The ids of the versioned names whose calls the export also lists under the plain name.
fn doubled_names(database: &Database, out: &Output) -> io::Result<HashSet<i64>> {
    let versioned =
        || out.names.iter().filter_map(|(&id, name)| Some((id, without_version(&name.text)?)));
    let stems: HashSet<&str> = versioned().map(|(_, stem)| stem).collect();
    // Backtraces put the plain names into StringIds too, so only the table itself can tell.
    let plain: HashMap<i64, &str> = out
        .names
        .iter()
        .map(|(&id, name)| (id, &*name.text))
        .filter(|(_, text)| stems.contains(text))
        .collect();
    let mut called = HashSet::default();
    if !plain.is_empty() {
        database.scan(CALLS, ["nameId"], |row| {
            called.extend(row.cells[0].and_then(|id| plain.get(&id).copied()))
        })?;
    }
    Ok(versioned().filter(|(_, stem)| called.contains(stem)).map(|(id, _)| id).collect())
}

fn read_calls(database: &Database, out: &mut Output) -> io::Result<()> {
    let doubled = doubled_names(database, out)?;
    let mut names = HashMap::default();
    let mut previous: HashMap<Option<i64>, Option<i64>> = HashMap::default();
    database.scan(CALLS, ["start", "end", "globalTid", "correlationId", "nameId"], |row| {
        let [start, end, global, mut correlation, id] = row.cells;
        let stem = |out: &mut Output| {
            let text = &out.names.get(id.as_ref().filter(|id| !doubled.contains(id))?)?.text;
            without_version(text).map(|stem| out.sink.intern(stem))
        };
        let name = names.entry(id).or_insert_with(|| stem(out)).unwrap_or_else(|| out.name(id));
        // A second row with the same correlation would double every kernel that is joined to it.
        if !doubled.is_empty()
            && previous.insert(global, correlation) == Some(correlation)
            && correlation.is_some()
        {
            out.sink.notes.count(NESTED, 1);
            correlation = None;
        }
        let (start_ns, end_ns, thread) = (time(start), time(end), global.map(tid));
        out.push(global, api_calls::Row { start_ns, end_ns, name, thread, correlation });
    })
}

#[derive(Clone, Copy)]
struct Operator<'a> {
    sequence: Option<i64>,
    shapes: Option<&'a str>,
}

/// PyTorch's `emit_nvtx` writes `aten::mm, seq = 1, op_id = 2, sizes = [[8, 4], [4, 2]]`, and adds
/// the same to the job's own ranges. This gives the name alone, and the rest if it is an operator.
fn split_operator(text: &str) -> (&str, Option<Operator<'_>>) {
    let keys = [", seq = ", ", op_id = ", ", sizes = "];
    let Some(first) = keys.iter().filter_map(|key| text.find(key)).min() else {
        return (text, None);
    };
    let (name, rest) = text.split_at(first);
    let after = |key: &str| Some(rest.split_once(key)?.1);
    let sequence = after(keys[0]).and_then(|rest| rest.split(',').next()?.parse().ok());
    let shapes = after(keys[2]).and_then(|rest| rest.split(", input_op_ids").next());
    let shapes = shapes.filter(|shapes| shapes.starts_with("[["));
    let is_operator = name.contains("::") || sequence.is_some() || shapes.is_some();
    (name, is_operator.then_some(Operator { sequence, shapes }))
}

fn read_ranges(database: &Database, out: &mut Output) -> io::Result<()> {
    let mut domains: HashMap<(Option<i64>, Option<i64>), String> = HashMap::default();
    let (mut unended, mut latest_ns) = (Vec::new(), NULL);
    #[rustfmt::skip]
    let columns = [
        "start", "end", "eventType", "globalTid", "domainId", "textId", "$text", "jsonTextId", "$jsonText",
    ];
    database.scan(NVTX, columns, |row| {
        let [start, end, kind, global, domain, id, inline, json_id, json] = row.cells;
        latest_ns = latest_ns.max(time(start)).max(time(end));
        let listed = |id: Option<i64>| Some(&*out.names.get(&id?)?.text);
        let text = listed(id).or(row.text(inline)).unwrap_or_default();
        let domain = (global.map(pid), domain);
        // ENUM_NSYS_EVENT_TYPE: marks, then ranges, then the creation of a domain. The rest name things.
        let end = match kind {
            Some(34 | 65) => start,
            Some(59 | 60 | 70 | 71) => end,
            Some(75) => return drop(domains.insert(domain, text.to_owned())),
            _ => return,
        };
        let (text, operator) = split_operator(text);
        let name = match domains.get(&domain) {
            Some(domain) => out.sink.intern(&format!("{domain}:{text}")),
            None => out.sink.intern(text),
        };
        let payload = listed(json_id).or(row.text(json)).filter(|_| text.starts_with("nccl"));
        let nccl_call = payload.map(|payload| (text.to_owned(), payload.to_owned()));
        let thread = global.map(tid);
        let row = ranges::Row {
            start_ns: time(start),
            end_ns: time(end),
            name,
            thread,
            kind: Some(if operator.is_some() { word::OPERATOR } else { word::ANNOTATION }),
            sequence: operator.and_then(|operator| operator.sequence),
            shapes: operator
                .and_then(|operator| operator.shapes)
                .map(|shapes| out.sink.intern(&shapes.replace(' ', ""))),
            ..Default::default()
        };
        if let Some((name, payload)) = nccl_call {
            nccl::read_call(out, global, row.start_ns, &name, &payload);
        }
        if end.is_some() { out.push(global, row) } else { unended.push((global, row)) }
    })?;
    out.sink.notes.count(OPEN_RANGE, unended.len() as i64);
    unended
        .into_iter()
        .for_each(|(global, row)| out.push(global, ranges::Row { end_ns: latest_ns, ..row }));
    Ok(())
}

fn read_memory(database: &Database, out: &mut Output) -> io::Result<()> {
    #[rustfmt::skip]
    let columns = [
        "start", "globalPid", "deviceId", "address", "bytes", "memKind", "memoryOperationType", "correlationId",
        "streamId", "localMemoryPoolAddress", "localMemoryPoolSize",
    ];
    database.scan(MEMORY, columns, |row| {
        let [start, process, device, address, size_bytes, kind, rest @ ..] = row.cells;
        let [operation, correlation, stream, pool, pool_bytes] = rest;
        let action = match operation {
            Some(0) => word::ALLOC,
            Some(1) => word::FREE,
            _ => return out.sink.notes.count(BAD_MEMORY, 1),
        };
        let on_host = matches!(kind, Some(PAGEABLE | PINNED));
        let pool = pool.filter(|&pool| pool != 0);
        let row = memory_events::Row {
            time_ns: time(start),
            action,
            address,
            size_bytes,
            device: device.filter(|_| !on_host),
            layer: Some(if on_host { word::HOST } else { word::DRIVER }),
            stream: pool.and(stream),
            pool,
            correlation,
            total_reserved_bytes: pool.and(pool_bytes),
            ..Default::default()
        };
        out.push(process, row);
    })
}
