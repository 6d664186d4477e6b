//! A timeline for Perfetto: the Chrome trace format, in the PyTorch profiler's dialect.
//!
//! Each rank has a process for its host threads, and one for each GPU with its streams and counters.

mod json;
mod lanes;
mod objects;

use std::cmp::Reverse;
use std::io::{BufWriter, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use gpuscope_format::schema::{self, api_calls, copies, devices, kernels, ranges, sensors};
use gpuscope_format::{StrId, Table, word};

use self::json::{Args, Events};
use self::lanes::Lanes;
use crate::analysis::memory;
use crate::model::Role;
use crate::{ByName, Error, Result, Rows, Trace, Window, write_file};

/// Below this, about 13 days, a float holds every nanosecond, and times are written as they are.
const EXACT_TIMES_NS: i64 = 1 << 50;
const NO_SIZES: [[Option<i64>; 3]; 2] = [[None; 3]; 2];

/// Writes the selection as JSON, through gzip if `path` ends in `.gz`.
/// With `objects`, each allocation gets a track.
pub fn write_perfetto(trace: &Trace, path: &Path, objects: bool) -> Result<()> {
    let Some(first_ns) = first_time(trace)? else {
        return Err(trace.missing(
            "events with a time",
            "A timeline needs kernels, ranges, memory events or sensors.",
        ));
    };
    let base_ns = if (0..EXACT_TIMES_NS).contains(&first_ns) { 0 } else { first_ns };
    write_file(path, |out| {
        if path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("gz")) {
            return write(trace, path, out, base_ns, objects);
        }
        let mut zipped = GzEncoder::new(out, Compression::new(2));
        write(trace, path, BufWriter::with_capacity(1 << 20, &mut zipped), base_ns, objects)?;
        zipped.try_finish().map_err(|error| Error::write(path, error))
    })
}

/// An event that reaches into the window starts before it, and Perfetto drops negative times.
fn first_time(trace: &Trace) -> Result<Option<i64>> {
    let mut first = trace.span().map(|(start, _)| start);
    let is_cut = |table: &&&Table| table.time_columns().is_some() && trace.window() != Window::ALL;
    for batch in
        schema::ALL.iter().filter(is_cut).flat_map(|table| trace.scan(table, &[0]).batches())
    {
        first = batch?.column(0).iter().copied().chain(first).min();
    }
    Ok(first)
}

fn write(trace: &Trace, path: &Path, out: impl Write, base_ns: i64, objects: bool) -> Result<()> {
    let failed = |error| Error::write(path, error);
    let mut timeline = Timeline {
        trace,
        events: Events::new(out, base_ns).map_err(failed)?,
        gpus: trace.records()?,
        rank: 0,
        processes: HashMap::default(),
        threads: HashMap::default(),
        last_id: 0,
    };
    for rank in trace.ranks() {
        timeline.rank = rank;
        let usual = [Timeline::gpu_work, Timeline::host_work, Timeline::memory, Timeline::sensors];
        for part in usual.into_iter().chain(objects.then_some(Timeline::objects as fn(&mut _) -> _))
        {
            part(&mut timeline)?;
            timeline.events.status().map_err(failed)?;
        }
    }
    timeline.events.finish().map_err(failed)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Process {
    Host,
    Gpu(Option<i64>),
    Objects(Option<i64>),
}

/// A thread or a stream, and the tid of each of its lanes.
#[derive(Default)]
struct Thread {
    lanes: Lanes,
    tids: Vec<i64>,
}

struct Slice<'a> {
    process: Process,
    thread: Option<i64>,
    span: (i64, i64),
    /// Its category and its name.
    label: (&'static str, &'a str),
    /// The correlation that an arrow from a call to its work is drawn for.
    flow: Option<i64>,
}

struct Timeline<'a, W> {
    trace: &'a Trace,
    events: Events<W>,
    gpus: Vec<(i64, devices::Row)>,
    rank: i64,
    processes: HashMap<(i64, Process), i64>,
    threads: HashMap<(i64, Option<i64>), Thread>,
    /// Perfetto takes a tid to be unique across processes, as on Linux, so all ids share a counter.
    last_id: i64,
}

impl<'a, W: Write> Timeline<'a, W> {
    fn text(&self, id: StrId) -> &'a str {
        self.trace.strings().get(id)
    }

    fn rows<R: gpuscope_format::Record>(&self) -> Rows<R> {
        self.trace.scan_all(R::TABLE).ordered(self.rank).rows()
    }

    fn pid(&mut self, process: Process) -> i64 {
        if let Some(&pid) = self.processes.get(&(self.rank, process)) {
            return pid;
        }
        let what = match process {
            Process::Host => "host".to_owned(),
            Process::Objects(None) => "objects".to_owned(),
            Process::Objects(Some(device)) => format!("objects on GPU {device}"),
            Process::Gpu(None) => "GPU".to_owned(),
            Process::Gpu(Some(device)) => {
                let is_it = |it: &&(i64, devices::Row)| (it.0, it.1.device) == (self.rank, device);
                let model = self.gpus.iter().find(is_it).and_then(|(_, gpu)| gpu.name);
                model.map_or(format!("GPU {device}"), |it| {
                    format!("GPU {device} ({})", self.text(it))
                })
            }
        };
        self.last_id += 1;
        self.events.label("process", self.last_id, 0, &format!("rank {} {what}", self.rank));
        self.processes.insert((self.rank, process), self.last_id);
        self.last_id
    }

    fn slice(&mut self, slice: Slice, args: Args) {
        let pid = self.pid(slice.process);
        let thread = self.threads.entry((pid, slice.thread)).or_default();
        let lane = thread.lanes.place(slice.span.0, slice.span.1);
        if lane == thread.tids.len() {
            self.last_id += 1;
            thread.tids.push(self.last_id);
            let what = if slice.process == Process::Host { "thread" } else { "stream" };
            let number = slice.thread.map(|number| format!(" {number}")).unwrap_or_default();
            let extra = if lane > 0 { format!(" (overlap {lane})") } else { String::new() };
            self.events.label("thread", pid, self.last_id, &format!("{what}{number}{extra}"));
        }
        let (tid, ts) = (thread.tids[lane], self.events.time(slice.span.0));
        self.events.slice((pid, tid), slice.label, slice.span, args);
        if let Some(correlation) = slice.flow {
            let id = self.rank << 32 | correlation & 0xffff_ffff;
            let phase = if slice.process == Process::Host { r#""s""# } else { r#""f","bp":"e""# };
            self.events.event(format_args!(r#""ph":{phase},"cat":"ac2g","name":"ac2g","id":{id},"pid":{pid},"tid":{tid},"ts":{ts}"#));
        }
    }

    fn gpu_work(&mut self) -> Result<()> {
        let (mut kernels, mut copies) = (self.rows::<kernels::Row>(), self.rows::<copies::Row>());
        let has_calls = self.trace.scan(api_calls::TABLE, &[]).rank(self.rank).most_rows() > 0;
        loop {
            if let Some(row) = kernels.next_until(copies.next_start()?.unwrap_or(i64::MAX))? {
                let kernels::Row { device, stream: thread, correlation, .. } = row;
                let numbers = &[
                    ("device", device),
                    ("stream", thread),
                    ("correlation", correlation),
                    ("registers per thread", row.registers),
                    ("shared memory", row.shared_memory_bytes),
                    ("graph id", row.graph),
                ];
                let sizes =
                    [[row.grid_x, row.grid_y, row.grid_z], [row.block_x, row.block_y, row.block_z]];
                let (span, label) = ((row.start_ns, row.end_ns), ("kernel", self.text(row.name)));
                let (process, flow) = (Process::Gpu(device), correlation.filter(|_| has_calls));
                self.slice(Slice { process, thread, span, label, flow }, Args(numbers, sizes));
            } else if let Some(row) = copies.next_until(i64::MAX)? {
                let copies::Row { device, stream: thread, correlation, .. } = row;
                let numbers = &[
                    ("device", device),
                    ("stream", thread),
                    ("correlation", correlation),
                    ("bytes", row.size_bytes),
                ];
                let (category, name) = copy_name(&row);
                let (span, label) = ((row.start_ns, row.end_ns), (category, &*name));
                let (process, flow) = (Process::Gpu(device), correlation.filter(|_| has_calls));
                self.slice(Slice { process, thread, span, label, flow }, Args(numbers, NO_SIZES));
            } else {
                return Ok(());
            }
        }
    }

    fn host_work(&mut self) -> Result<()> {
        let (mut ranges, mut calls) = (self.rows::<ranges::Row>(), self.rows::<api_calls::Row>());
        let (mut together, mut roles) = (Vec::new(), ByName::default());
        while let Some(start_ns) = ranges.next_start()?.into_iter().chain(calls.next_start()?).min()
        {
            let slice = |thread, end_ns, label, flow| Slice {
                process: Process::Host,
                thread,
                span: (start_ns, end_ns),
                label,
                flow,
            };
            while let Some(row) = ranges.next_until(start_ns)? {
                let category = match row.kind {
                    Some(word::OPERATOR) => "cpu_op",
                    Some(word::MODULE | word::PYTHON) => "python_function",
                    _ => "user_annotation",
                };
                let label = (category, self.text(row.name));
                together.push((slice(row.thread, row.end_ns, label, None), None));
            }
            while let Some(row) = calls.next_until(start_ns)? {
                let name = self.text(row.name);
                let role = *roles.get_or(row.name, || Role::of(name));
                let flow = row.correlation.filter(|_| !matches!(role, Role::Sync | Role::Other));
                let call = slice(row.thread, row.end_ns, ("cuda_runtime", name), flow);
                together.push((call, row.correlation));
            }
            // Of those that start together, the longest is the outermost.
            together.sort_by_key(|(slice, _)| Reverse(slice.span.1));
            for (slice, correlation) in together.drain(..) {
                self.slice(slice, Args(&[("correlation", correlation)], NO_SIZES));
            }
        }
        Ok(())
    }

    fn memory(&mut self) -> Result<()> {
        let mut shown = HashMap::default();
        memory::for_each_level(self.trace, self.rank, |time_ns, device, layer, levels| {
            let process = if layer == word::HOST { Process::Host } else { Process::Gpu(device) };
            for (level, bytes) in [("allocated", levels.allocated), ("reserved", levels.reserved)] {
                if shown.insert((process, layer, level), bytes) != Some(bytes) {
                    let (pid, name) =
                        (self.pid(process), format!("{} {level}_bytes", self.text(layer)));
                    self.events.counter(pid, &name, time_ns, bytes);
                }
            }
        })
    }

    fn sensors(&mut self) -> Result<()> {
        let mut rows = self.rows::<sensors::Row>();
        while let Some(row) = rows.next_until(i64::MAX)? {
            if row.value.is_finite() {
                let pid = self.pid(Process::Gpu(row.device));
                self.events.counter(pid, self.text(row.sensor), row.time_ns, row.value);
            }
        }
        Ok(())
    }
}

/// The category and the name that the PyTorch profiler gives a copy.
fn copy_name(row: &copies::Row) -> (&'static str, String) {
    let direction = match row.kind {
        word::SET => return ("gpu_memset", "Memset".into()),
        word::H2D => "HtoD",
        word::D2H => "DtoH",
        word::P2P => "PtoP",
        word::H2H => "HtoH",
        _ => "DtoD",
    };
    let host = match row.pageable.filter(|_| direction.contains('H')) {
        Some(true) => " (Pageable)",
        Some(false) => " (Pinned)",
        None => "",
    };
    ("gpu_memcpy", format!("Memcpy {direction}{host}"))
}
