//! Finds the iterations of a job that has no annotations: from its kernels, or from its power.

mod rhythm;
mod sequence;

use std::collections::{BTreeMap, VecDeque};

use gpuscope_format::schema::kernels;
use gpuscope_format::{Batch, Record, word};
use rayon::prelude::*;

pub use self::rhythm::{Rhythm, rhythm};
use self::sequence::{Launch, Loop};
use super::energy::boards::{BoardGroup, RankDevice, note, sharing};
use super::energy::meter::Meter;
use super::energy::series::TimeOrigin;
use super::energy::{Response, origin};
use super::memory::peaks_between;
use super::work::{Union, Work, WorkStream};
use crate::{Frame, Result, Trace, Window};

/// The loop is looked for in this many launches, from the middle of a longer trace.
const SAMPLE: usize = 400_000;
/// A period of fewer readings than this may be a shorter one in disguise.
const SURE_READINGS: f64 = 4.0;

#[derive(Clone, Copy, Debug, Default)]
struct Iteration {
    start_ns: i64,
    end_ns: i64,
    /// The kernels launched, and the time for which the GPU was busy.
    work: Option<(i64, i64)>,
    joules: Option<f64>,
    peak_bytes: Option<i64>,
}

/// A moment, with the launches and the busy time before it.
#[derive(Clone, Copy)]
struct Milestone {
    time_ns: i64,
    launches: i64,
    busy_ns: i64,
}

/// Cuts one device's work into iterations.
struct Cutter {
    found: Loop,
    anchors: usize,
    launches: i64,
    busy: Union,
    /// The starts of the latest launches, back to where an iteration would begin.
    recent: VecDeque<Milestone>,
    open: Option<Milestone>,
    /// Where the open iteration ends if no other follows.
    complete: Option<Milestone>,
    done: Vec<Iteration>,
}

impl Cutter {
    fn new(trace: &Trace, (rank, device): RankDevice, found: Loop) -> Result<Self> {
        use kernels::col;
        // The loop may have been found in the middle of the trace, so count back from there.
        let mut anchors = 0;
        if found.every > 1 {
            let earlier = move |batch: &Batch, row| {
                let kernel = kernels::Row::read(batch, row);
                (kernel.name, kernel.device) == (found.anchor, device)
                    && kernel.start_ns < found.anchor_ns
            };
            let scan = trace.scan(kernels::TABLE, &[col::start_ns, col::name, col::device]);
            let window = Window { end_ns: found.anchor_ns, ..trace.window() };
            let count = scan.rank(rank).window(window).filter(earlier).count()?;
            anchors = found.every - count as usize % found.every;
        }
        let (busy, recent, done) = Default::default();
        Ok(Cutter { found, anchors, launches: 0, busy, recent, open: None, complete: None, done })
    }

    fn close(&mut self, end: Milestone) {
        if let Some(start) = self.open.replace(end) {
            let work = Some((end.launches - start.launches, end.busy_ns - start.busy_ns));
            let (start_ns, end_ns) = (start.time_ns, end.time_ns);
            self.done.push(Iteration { start_ns, end_ns, work, ..Iteration::default() });
        }
        self.complete = None;
    }

    fn add(&mut self, work: &Work) {
        let ahead_ns = self.busy.end_ns.saturating_sub(work.start_ns).max(0);
        let (launches, busy_ns) = (self.launches, self.busy.total_ns - ahead_ns);
        self.busy.add(work.start_ns, work.end_ns);
        if !work.is_kernel {
            return;
        }
        self.launches += 1;
        if self.recent.len() > self.found.lead {
            self.recent.pop_front();
        }
        self.recent.push_back(Milestone { time_ns: work.start_ns, launches, busy_ns });
        if work.name == self.found.anchor {
            // A first iteration may lack a few of the usual kernels, but not many.
            let enough = 10 * (self.recent.len() - 1) >= 9 * self.found.lead;
            let start = self.recent[0];
            let later = self.open.is_none_or(|open| start.launches > open.launches);
            if self.anchors.is_multiple_of(self.found.every) && enough && later {
                self.close(start);
            }
            self.anchors += 1;
        }
        if self.open.is_some_and(|open| self.launches - open.launches == self.found.launches as i64)
        {
            let (time_ns, busy_ns) = (self.busy.end_ns, self.busy.total_ns);
            self.complete = Some(Milestone { time_ns, launches: self.launches, busy_ns });
        }
    }

    fn finish(mut self) -> Vec<Iteration> {
        if let Some(end) = self.complete {
            self.close(end);
        }
        self.done
    }
}

/// The loop of each device of a rank that ran kernels, if it has one.
fn loops(trace: &Trace, rank: i64) -> Result<BTreeMap<Option<i64>, Option<Loop>>> {
    use kernels::col::{device, end_ns, name};
    let mut scan = trace.scan(kernels::TABLE, &[end_ns, name, device]).rank(rank);
    let whole = scan.most_rows() <= SAMPLE as u64;
    if let Some((first, last)) = scan.span().filter(|_| !whole) {
        // The latest start from which there are still enough launches, but not past the middle.
        let from = |parts: i64| Window {
            start_ns: first + (last / 8 - first / 8) * parts,
            ..trace.window()
        };
        let enough = |&window: &Window| scan.clone().window(window).most_rows() >= SAMPLE as u64;
        scan = scan.clone().window((1..=4).rev().map(from).find(enough).unwrap_or(trace.window()));
    }
    let mut samples = BTreeMap::<_, Vec<Launch>>::new();
    let mut rows = scan.ordered(rank).rows::<kernels::Row>();
    for _ in 0..SAMPLE {
        let Some(row) = rows.next_until(i64::MAX)? else { break };
        let launch = Launch { name: row.name, start_ns: row.start_ns, end_ns: row.end_ns };
        samples.entry(row.device).or_default().push(launch);
    }
    Ok(samples.into_iter().map(|(at, launches)| (at, sequence::find(&launches, whole))).collect())
}

/// The iterations on each device of a rank that ran kernels.
fn from_kernels(trace: &Trace, rank: i64) -> Result<Vec<(RankDevice, Vec<Iteration>)>> {
    let mut cutters = Vec::new();
    for (device, found) in loops(trace, rank)? {
        let cutter = found.map(|found| Cutter::new(trace, (rank, device), found));
        cutters.push((device, cutter.transpose()?));
    }
    if cutters.iter().any(|(_, cutter)| cutter.is_some()) {
        let mut stream = WorkStream::new(trace, rank, false);
        while let Some(work) = stream.next_work()? {
            if let Some((_, Some(cutter))) = cutters.iter_mut().find(|own| own.0 == work.device) {
                cutter.add(&work);
            }
        }
    }
    let finish = |(device, cutter): (_, Option<Cutter>)| {
        if cutter.is_none() {
            let message = "the job is aperiodic: its kernels come in no repeating order";
            note(trace, word::INFO, (rank, device), "aperiodic", message);
        }
        ((rank, device), cutter.map_or_else(Vec::new, Cutter::finish))
    };
    Ok(cutters.into_iter().map(finish).collect())
}

fn from_power(
    trace: &Trace,
    place: RankDevice,
    meter: &Meter,
    origin: TimeOrigin,
) -> Vec<Iteration> {
    let Window { start_ns, end_ns } = trace.window();
    let readings = meter.readings(origin.seconds(start_ns), origin.seconds(end_ns));
    let points: Vec<_> = readings.iter().map(|reading| (reading.time, reading.watts)).collect();
    let Some(Rhythm { period, start, end }) = rhythm(&points) else {
        let message = "the job is aperiodic, or its period is too short for the sensor: \
                       its power does not repeat";
        note(trace, word::INFO, place, "aperiodic", message);
        return Vec::new();
    };
    if period < SURE_READINGS * (end - start) / points.len() as f64
        || period < SURE_READINGS * meter.interval
    {
        let message = "the period is only a few readings long, so the true one may be shorter. \
                       A recording with kernels settles it";
        note(trace, word::WARNING, place, "period-uncertain", message);
    }
    let start = start - Response::usual(meter.sensor).age();
    let edge = |index: usize| origin.nanoseconds(start + index as f64 * period);
    let iteration =
        |at| Iteration { start_ns: edge(at), end_ns: edge(at + 1), ..Default::default() };
    (0..((end - start) / period).round() as usize).map(iteration).collect()
}

fn of_host(trace: &Trace, ranks: Vec<i64>) -> Result<Vec<(RankDevice, Vec<Iteration>)>> {
    let origin = origin(trace);
    let host = BoardGroup::read(trace, ranks, origin, &[])?;
    let mut found = Vec::new();
    for &rank in &host.ranks {
        found.extend(from_kernels(trace, rank)?);
    }
    if found.is_empty() {
        for board in &host.boards {
            let (place, meter) = (board.users[0], board.meter.as_ref());
            board.note_faults(trace);
            found.extend(meter.map(|meter| (place, from_power(trace, place, meter, origin))));
        }
    }
    for (place, iterations) in found.iter_mut().filter(|found| !found.1.is_empty()) {
        let meter = host.board_of(*place).and_then(|board| host.boards[board].meter.as_ref());
        let mut edges_ns: Vec<i64> = iterations.iter().map(|one| one.start_ns).collect();
        edges_ns.extend(iterations.last().map(|last| last.end_ns));
        let peaks = peaks_between(trace, place.0, place.1, &edges_ns)?.unwrap_or_default();
        for (index, one) in iterations.iter_mut().enumerate() {
            one.peak_bytes = peaks.get(index).copied().flatten();
            one.joules = meter.and_then(|meter| {
                let age = Response::usual(meter.sensor).age();
                let [from, to] = [one.start_ns, one.end_ns].map(|ns| origin.seconds(ns) + age);
                meter.covers(from, to, 2.0 * (age + meter.interval)).then(|| meter.joules(from, to))
            });
        }
    }
    Ok(found)
}

/// A row for each iteration on each rank and device. An aperiodic job has none, and a diagnostic.
pub fn iterations(trace: &Trace) -> Result<Frame> {
    let hosts = sharing(trace)?.into_par_iter().map(|ranks| of_host(trace, ranks));
    let mut found: Vec<_> = hosts.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    if found.is_empty() {
        return Err(
            trace.missing("kernels or usable power readings", "Record with `gpuscope record`.")
        );
    }
    found.sort_by_key(|found| found.0);
    let mut rows: Vec<(RankDevice, i64, &Iteration)> = Vec::new();
    for (place, iterations) in &found {
        rows.extend((0..).zip(iterations).map(|(number, one)| (*place, number, one)));
    }
    let duration_ns = |one: &Iteration| one.end_ns - one.start_ns;
    let seconds = |one: &Iteration| Some(duration_ns(one) as f64 / 1e9).filter(|&s| s > 0.0);
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0.0)
        .cells("device", |row| row.0.1)
        .cells("iteration", |row| row.1)
        .cells("start_ns", |row| row.2.start_ns)
        .cells("end_ns", |row| row.2.end_ns)
        .cells("duration_ns", |row| duration_ns(row.2))
        .cells("kernel_count", |row| row.2.work.map(|work| work.0))
        .cells("gpu_ns", |row| row.2.work.map(|work| work.1))
        .cells("energy_j", |row| row.2.joules)
        .cells("mean_power_w", |row| Some(row.2.joules? / seconds(row.2)?))
        .cells("edp_js", |row| Some(row.2.joules? * seconds(row.2)?))
        .cells("peak_allocated_bytes", |row| row.2.peak_bytes)
        .done())
}
