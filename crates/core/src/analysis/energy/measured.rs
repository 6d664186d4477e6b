//! What the sensors show with no model: power over time, and each sensor between marks.

use gpuscope_format::schema::{kernels, ranges};
use gpuscope_format::{StrId, word};

use super::boards::{Board, BoardGroup, RankDevice, sharing};
use super::meter::Meter;
use super::series::{MinMeanMax, TimeOrigin};
use super::{idle_power, no_power, origin};
use crate::threads::par_concat;
use crate::{Error, Frame, Result, Trace};

pub const MOST_BUCKETS: usize = 1 << 20;
/// Beyond this many, marks are left out of the summary, with a diagnostic.
const MOST_MARKS: usize = 100_000;

/// The sensors that are summarised beside power. Their columns are named after them.
const OTHERS: [StrId; 5] = [
    word::SM_UTILIZATION_PCT,
    word::MEMORY_UTILIZATION_PCT,
    word::SM_CLOCK_MHZ,
    word::MEMORY_CLOCK_MHZ,
    word::TEMPERATURE_C,
];

/// The rows that `of` gives for each user of each board, in the order of ranks and devices.
fn by_place<R: Send>(
    trace: &Trace,
    further: &[StrId],
    of: impl Fn(&Board, RankDevice) -> Result<Vec<R>> + Sync,
) -> Result<Vec<(RankDevice, R)>> {
    let of_group = |ranks: Vec<i64>| {
        let mut rows = Vec::new();
        for board in &BoardGroup::read(trace, &ranks, origin(trace), further)?.boards {
            board.note_faults(trace);
            for &place in &board.users {
                rows.extend(of(board, place)?.into_iter().map(|row| (place, row)));
            }
        }
        Ok(rows)
    };
    let mut rows = par_concat(sharing(trace)?, of_group)?;
    rows.sort_by_key(|row| row.0);
    if rows.is_empty() { Err(no_power(trace)) } else { Ok(rows) }
}

/// A row for each rank, device and equal part of the selection's time that has readings.
pub fn power_timeline(trace: &Trace, buckets: usize) -> Result<Frame> {
    if !(1..=MOST_BUCKETS).contains(&buckets) {
        return Err(Error::Usage(format!("buckets must be from 1 to {MOST_BUCKETS}")));
    }
    let (start_ns, end_ns) = trace.span().ok_or_else(|| no_power(trace))?;
    let (origin, length) = (origin(trace), i128::from(end_ns) - i128::from(start_ns));
    let buckets = (buckets as i128).min(length.max(1));
    let edge = |bucket: i128| (i128::from(start_ns) + length * bucket / buckets) as i64;
    let bucket = |meter: &Meter, bucket| {
        let (first, last) = meter.reach();
        let from = origin.seconds(edge(bucket)).max(first);
        let to = origin.seconds(edge(bucket + 1)).min(last);
        let read = from <= to
            && (meter.covers(from, to, 0.0) || !meter.power.between(from, to).is_empty());
        read.then(|| (edge(bucket), meter.spread(from, to)))
    };
    let rows = by_place(trace, &[], |board, _| {
        let of = |meter| (0..buckets).filter_map(|index| bucket(meter, index)).collect();
        Ok(board.meter.as_ref().map_or_else(Vec::new, of))
    })?;
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0.0)
        .cells("device", |row| row.0.1)
        .cells("time_ns", |row| row.1.0)
        .cells("min_power_w", |row| row.1.1.min)
        .cells("mean_power_w", |row| row.1.1.mean)
        .cells("max_power_w", |row| row.1.1.max)
        .done())
}

/// A named span of time. With no name it is the whole run.
#[derive(Clone, Copy)]
struct Phase {
    name: Option<StrId>,
    start_ns: i64,
    end_ns: i64,
}

/// The whole run, then each mark until the next one. With no kernels, each range too.
fn phases(trace: &Trace, rank: i64) -> Result<Vec<Phase>> {
    use ranges::col::{end_ns, name};
    let mut phases = vec![Phase { name: None, start_ns: i64::MIN, end_ns: i64::MAX }];
    let ranges_too = trace.scan(kernels::TABLE, &[]).rank(rank).most_rows() == 0;
    let (mut open_mark, mut skipped) = (None::<usize>, 0);
    let scan = trace.scan(ranges::TABLE, &[end_ns, name]).window(trace.window().with_history());
    for batch in scan.ordered(rank) {
        for row in batch?.records::<ranges::Row>() {
            let is_mark = row.start_ns == row.end_ns;
            if is_mark && let Some(mark) = open_mark.take() {
                phases[mark].end_ns = row.start_ns;
            }
            if !is_mark && !ranges_too {
                continue;
            } else if phases.len() > MOST_MARKS {
                skipped += 1;
                continue;
            }
            open_mark = is_mark.then_some(phases.len()).or(open_mark);
            let until = if is_mark { i64::MAX } else { row.end_ns };
            phases.push(Phase { name: Some(row.name), start_ns: row.start_ns, end_ns: until });
        }
    }
    let message = format!("the sensor summary has only the first {MOST_MARKS} marks and ranges");
    trace.note(word::WARNING, rank, "too-many-marks", skipped, &message);
    Ok(phases)
}

struct Measures {
    phase: Phase,
    power: Option<MinMeanMax>,
    joules: Option<f64>,
    above_idle_j: Option<f64>,
    others: [Option<MinMeanMax>; OTHERS.len()],
}

fn measure(trace: &Trace, origin: TimeOrigin, board: &Board, rank: i64) -> Result<Vec<Measures>> {
    let meter = board.meter.as_ref();
    let others = OTHERS.map(|sensor| board.sensors.get(sensor));
    let runs = others.iter().filter_map(|series| series.span());
    let read = meter.map(|m| m.span).or_else(|| runs.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))));
    let Some((first, last)) = read else { return Ok(Vec::new()) };
    let idle_w = meter.and_then(|meter| idle_power::idle_power(meter, others[0]));
    let window = trace.window();
    let measures = |phase: Phase| {
        let from = origin.seconds(phase.start_ns.max(window.start_ns)).max(first);
        let to = origin.seconds(phase.end_ns.min(window.end_ns)).min(last);
        (from < to).then(|| {
            let joules = meter.map(|meter| meter.joules(from, to));
            let [start_ns, end_ns] = [from, to].map(|time| origin.nanoseconds(time));
            Measures {
                phase: Phase { start_ns, end_ns, ..phase },
                power: meter.map(|meter| meter.spread(from, to)),
                joules,
                above_idle_j: joules.zip(idle_w).map(|(j, w)| (j - w * (to - from)).max(0.0)),
                others: others.map(|series| series.spread_held(from, to)),
            }
        })
    };
    Ok(phases(trace, rank)?.into_iter().filter_map(measures).collect())
}

/// For each rank and device, a row for the whole run and one for each mark.
pub fn sensor_summary(trace: &Trace) -> Result<Frame> {
    let origin = origin(trace);
    let rows = by_place(trace, &OTHERS, |board, place| measure(trace, origin, board, place.0))?;
    let mut frame = Frame::of(&rows)
        .cells("rank", |row| row.0.0)
        .cells("device", |row| row.0.1)
        .cells("mark", |row| row.1.phase.name)
        .cells("start_ns", |row| row.1.phase.start_ns)
        .cells("end_ns", |row| row.1.phase.end_ns)
        .cells("energy_j", |row| row.1.joules)
        .cells("above_idle_j", |row| row.1.above_idle_j);
    let others = (0..).map(Some).zip(OTHERS.map(|sensor| trace.strings().get(sensor)));
    for (index, name) in [(None, "power_w")].into_iter().chain(others) {
        let spread =
            |row: &(RankDevice, Measures)| index.map_or(row.1.power, |at| row.1.others[at]);
        frame = (frame.cells(format!("min_{name}"), |row| Some(spread(row)?.min)))
            .cells(format!("mean_{name}"), |row| Some(spread(row)?.mean))
            .cells(format!("max_{name}"), |row| Some(spread(row)?.max));
    }
    Ok(frame.done())
}
