//! Memory at the entry, the exit and the peak of each range.
//!
//! A range holds the events from its start up to, but not at, its end. It counts those of every
//! thread, as the pool's own counters would.

use gpuscope_format::schema::ranges;
use gpuscope_format::{Column, NULL, StrId, word};
use rayon::prelude::*;

use super::state::{Gauge, Ledger, Levels, Moment, Space, Walk};
use super::summary::{Survey, survey};
use super::{Place, placed};
use crate::{ByName, Error, Frame, Ordered, Result, Trace};

/// A range, and what a space did during it.
#[derive(Clone, Copy)]
struct Visit {
    name: StrId,
    start_ns: i64,
    end_ns: i64,
    thread: i64,
    /// Allocated bytes. A space that starts mid-run has none before its first event.
    entry: Option<i64>,
    exit: Option<i64>,
    peak: Levels,
}

impl Visit {
    fn change(&self) -> Option<i64> {
        Some(self.exit? - self.entry?)
    }
}

/// Merges ranges, which may overlap in any way, with the events of one space.
struct Sweep {
    walk: Walk,
    gauge: Option<Gauge>,
    index: usize,
    /// What it held before its first event.
    at_first: Option<i64>,
    /// In order of start. Each has the peak only up to the start of the next, so that an event
    /// raises one peak however deep the ranges are.
    open: Vec<Visit>,
    /// No open range ends before this.
    first_end_ns: i64,
}

impl Sweep {
    fn new(trace: &Trace, survey: &Survey, start_ns: i64) -> Result<Sweep> {
        let starts_empty = !survey.has_totals && !survey.place.starts_mid_run(trace)?;
        Ok(Sweep {
            walk: Walk::near(trace, survey.place.rank, &[], Moment::before(start_ns)),
            gauge: None,
            index: survey.index,
            at_first: starts_empty.then_some(0),
            open: Vec::new(),
            first_end_ns: i64::MAX,
        })
    }

    fn space(&self) -> Option<&Space> {
        self.walk.spaces().get(self.index)
    }

    /// Goes to just before `time_ns`, and returns the levels there.
    #[inline(always)]
    fn advance(&mut self, time_ns: i64) -> Result<Option<Levels>> {
        let now = Moment::before(time_ns);
        match &mut self.gauge {
            Some(gauge) => gauge.run(&mut self.walk, now, &mut ())?,
            None => self.walk.run(now, &mut ())?,
        }
        let Some(space) = self.walk.spaces_mut().get_mut(self.index) else {
            return Ok(self.at_first.map(|_| Levels::default()));
        };
        let peak = space.take_peak(now);
        if let Some(last) = self.open.last_mut() {
            last.peak = last.peak.max(peak);
        }
        Ok(Some(space.peak()))
    }

    /// Ranges must come in order of their start.
    #[inline]
    fn enter(
        &mut self,
        name: StrId,
        (start_ns, end_ns): (i64, i64),
        thread: i64,
        ended: &mut impl FnMut(&Sweep, Visit),
    ) -> Result<()> {
        self.leave_until(start_ns, ended)?;
        let levels = self.advance(start_ns)?;
        let (entry, peak) = (levels.map(|levels| levels.allocated), levels.unwrap_or_default());
        self.open.push(Visit { name, start_ns, end_ns, thread, entry, exit: None, peak });
        self.first_end_ns = self.first_end_ns.min(end_ns);
        Ok(())
    }

    /// Of ranges that end together, the later started ends first.
    #[inline]
    fn leave_until(&mut self, time_ns: i64, ended: &mut impl FnMut(&Sweep, Visit)) -> Result<()> {
        while self.first_end_ns <= time_ns
            && let Some(at) = self.open.iter().rposition(|open| open.end_ns == self.first_end_ns)
        {
            let exit = self.advance(self.first_end_ns)?.map(|levels| levels.allocated);
            let visit = self.open.remove(at);
            if let Some(earlier) = self.open[..at].last_mut() {
                earlier.peak = earlier.peak.max(visit.peak);
            }
            let peak = self.open[at..].iter().fold(visit.peak, |peak, later| peak.max(later.peak));
            self.first_end_ns =
                self.open.iter().fold(i64::MAX, |first, open| first.min(open.end_ns));
            ended(self, Visit { exit, peak, ..visit });
        }
        Ok(())
    }

    /// Takes the next batch of ranges. Returns false once they have all ended.
    fn step(
        &mut self,
        ranges: &mut Ordered,
        ended: &mut impl FnMut(&Sweep, Visit),
    ) -> Result<bool> {
        let Some(batch) = ranges.next().transpose()? else {
            return self.leave_until(i64::MAX, ended).map(|()| false);
        };
        let (starts, ends) =
            (batch.column(ranges::col::start_ns), batch.column(ranges::col::end_ns));
        for row in 0..batch.rows {
            let (name, thread) =
                (batch.get(ranges::col::name, row), batch.get(ranges::col::thread, row));
            self.enter(name, (starts[row], ends[row]), thread, ended)?;
        }
        Ok(true)
    }
}

fn over_ranges(trace: &Trace, survey: &Survey, more: &[Column]) -> Result<(Sweep, Ordered)> {
    let columns = [&[ranges::col::end_ns, ranges::col::name], more].concat();
    let ranges = || trace.scan(ranges::TABLE, &columns).ordered(survey.place.rank);
    // A range that reaches into the window may start long before it.
    let start_ns = match trace.window().start_ns {
        i64::MIN => i64::MIN,
        start_ns => ranges().rows::<ranges::Row>().next_start()?.unwrap_or(start_ns),
    };
    Ok((Sweep::new(trace, survey, start_ns)?, ranges()))
}

/// A stream of frames with a row for each device and range, in the order that the ranges end.
pub struct RangeMemory {
    trace: Trace,
    surveys: std::vec::IntoIter<Survey>,
    current: Option<(Place, Sweep, Ordered)>,
}

impl RangeMemory {
    pub fn new(trace: &Trace, layer: Option<&str>) -> Result<Self> {
        let surveys = survey(trace, layer)?.into_iter();
        if trace.scan(ranges::TABLE, &[]).most_rows() == 0 {
            return Err(trace.missing("ranges", "Mark them with `gpuscope.range()` or NVTX."));
        }
        Ok(RangeMemory { trace: trace.clone(), surveys, current: None })
    }

    fn next_frame(&mut self) -> Result<Option<Frame>> {
        let (place, sweep, ranges) = match &mut self.current {
            Some(current) => current,
            None => {
                let Some(survey) = self.surveys.next() else { return Ok(None) };
                let (mut sweep, ranges) =
                    over_ranges(&self.trace, &survey, &[ranges::col::thread])?;
                sweep.gauge = Some(Gauge::new(&self.trace, &sweep.walk)?);
                self.current.insert((survey.place, sweep, ranges))
            }
        };
        let mut rows = Vec::new();
        let more = sweep.step(ranges, &mut |sweep, visit| {
            let found = sweep.gauge.as_ref().zip(sweep.space());
            let ledger = found.map(|(gauge, space)| gauge.ledger(sweep.walk.spaces(), space));
            rows.push((
                visit,
                ledger.unwrap_or(Ledger { requested: sweep.at_first, ..Ledger::default() }),
            ));
        })?;
        let frame = frame(&rows, *place);
        self.current.take_if(|_| !more);
        Ok(Some(frame))
    }
}

impl Iterator for RangeMemory {
    type Item = Result<Frame>;

    fn next(&mut self) -> Option<Result<Frame>> {
        self.next_frame().transpose()
    }
}

fn frame(rows: &[(Visit, Ledger)], place: Place) -> Frame {
    let frame = Frame::of(rows)
        .cells("name", |(visit, _)| visit.name)
        .cells("start_ns", |(visit, _)| visit.start_ns)
        .cells("end_ns", |(visit, _)| visit.end_ns)
        .cells("allocated_bytes", |(visit, _)| visit.exit)
        .cells("requested_bytes", |(_, ledger)| ledger.requested)
        .cells("free_bytes", |(visit, ledger)| visit.exit.map(|_| ledger.cached))
        .cells("reserved_bytes", |(visit, ledger)| visit.exit.map(|_| ledger.held + ledger.cached))
        .cells("change_bytes", |(visit, _)| visit.change())
        .cells("peak_allocated_bytes", |(visit, _)| visit.exit.map(|_| visit.peak.allocated))
        .cells("peak_reserved_bytes", |(visit, _)| visit.exit.map(|_| visit.peak.reserved))
        .cells("device_used_bytes", |(_, ledger)| ledger.device_used)
        .cells("device_total_bytes", |(_, ledger)| ledger.device_total)
        .cells("thread", |(visit, _)| visit.thread);
    placed(frame, |_| place)
}

/// A row for each range name, to join to the summary of ranges. Entry, exit and peak are the
/// allocated bytes of the one range, on any device, that peaked highest. The change is their sum.
pub fn by_range_name(trace: &Trace) -> Result<Frame> {
    let add = |(highest, total): &mut (Visit, i64), (visit, change): (Visit, i64)| {
        *total += change;
        if visit.peak.allocated > highest.peak.allocated {
            *highest = visit;
        }
    };
    let of_space = |survey: &Survey| {
        let (mut sweep, mut ranges) = over_ranges(trace, survey, &[])?;
        let mut names = ByName::default();
        while sweep.step(&mut ranges, &mut |_, visit| {
            if visit.exit.is_some() {
                add(names.get_or(visit.name, || (visit, 0)), (visit, visit.change().unwrap_or(0)));
            }
        })? {}
        Ok(names)
    };
    let of_spaces: Vec<_> = survey(trace, None)?.par_iter().map(of_space).collect::<Result<_>>()?;
    let mut names = ByName::default();
    of_spaces.into_iter().for_each(|more| names.merge(more, add));
    Ok(Frame::of(names.entries())
        .cells("name", |(name, _)| *name)
        .cells("entry_bytes", |(_, (visit, _))| visit.entry)
        .cells("exit_bytes", |(_, (visit, _))| visit.exit)
        .cells("peak_bytes", |(_, (visit, _))| visit.peak.allocated)
        .cells("change_bytes", |(_, (_, change))| *change)
        .done())
}

/// The peak of allocated bytes on a device between each of the rising `edges_ns` and the next.
/// It is `None` as a whole if the device has no memory events.
pub fn peaks_between(
    trace: &Trace,
    rank: i64,
    device: Option<i64>,
    edges_ns: &[i64],
) -> Result<Option<Vec<Option<i64>>>> {
    let mut surveys = match survey(trace, None) {
        Err(Error::MissingData(_)) => Vec::new(),
        found => found?,
    };
    let same = |other: Option<i64>| device.zip(other).is_none_or(|(one, other)| one == other);
    surveys.retain(|survey| survey.place.rank == rank && same(survey.place.device));
    let [survey] = &surveys[..] else { return Ok(None) };
    let mut sweep = Sweep::new(trace, survey, edges_ns.first().copied().unwrap_or(i64::MIN))?;
    let mut peaks = Vec::new();
    let ended = &mut |_: &Sweep, visit: Visit| peaks.push(visit.exit.map(|_| visit.peak.allocated));
    for span in edges_ns.windows(2) {
        sweep.enter(word::UNKNOWN, (span[0], span[1]), NULL, ended)?;
    }
    sweep.leave_until(i64::MAX, ended)?;
    Ok(Some(peaks))
}
