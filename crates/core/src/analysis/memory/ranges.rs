//! Memory at the entry, the exit and the peak of each range.
//!
//! A range holds the events from its start up to, but not at, its end. It counts those of every
//! thread, as the pool's own counters would.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpuscope_format::StrId;
use gpuscope_format::schema::ranges;

use super::state::{Gauge, Ledger, Levels, Moment, Walk};
use super::summary::{Survey, survey};
use super::{Place, each_rank, placed};
use crate::{ByName, Frame, Result, Rows, Trace};

const FRAME_ROWS: usize = 1 << 16;

/// A range, on one device.
#[derive(Clone, Copy)]
struct Visit {
    range: ranges::Row,
    place: Place,
    entry: Option<i64>,
    peak: Levels,
    exit: Option<Levels>,
    ledger: Ledger,
}

impl Visit {
    fn change(&self) -> Option<i64> {
        Some(self.exit?.allocated - self.entry?)
    }
}

/// Merges one rank's ranges with its memory events.
struct Sweep {
    walk: Walk,

    gauge: Gauge,
    /// The spaces to describe, and whether each was empty before its first event.
    spaces: Vec<(Survey, bool)>,
    /// A visit for each space, by the end of the range. Of equals, the later started ends first.
    open: BTreeMap<(i64, Reverse<u64>), Vec<Visit>>,
    opened: u64,
    ended: Vec<Visit>,
}

impl Sweep {
    fn new(trace: &Trace, rank: i64, surveys: &[Survey], start_ns: i64) -> Result<Sweep> {
        let walk = Walk::near(trace, rank, &[], Moment::before(start_ns));
        let own = surveys.iter().filter(|survey| survey.place.rank == rank);
        let space = |survey: &Survey| {
            Ok((survey.clone(), !survey.has_totals && !survey.place.starts_mid_run(trace)?))
        };
        Ok(Sweep {
            gauge: Gauge::new(trace, &walk)?,
            walk,
            spaces: own.map(space).collect::<Result<_>>()?,
            open: BTreeMap::new(),
            opened: 0,
            ended: Vec::new(),
        })
    }

    /// Goes to just before `time_ns`, and raises the peak of every open range on the way.
    fn advance(&mut self, time_ns: i64) -> Result<()> {
        let now = Moment::before(time_ns);
        self.gauge.run(&mut self.walk, now, &mut ())?;
        for (position, (survey, _)) in self.spaces.iter().enumerate() {
            if let Some(space) = self.walk.spaces_mut().get_mut(survey.index) {
                let peak = space.take_peak(now);
                let visits = self.open.values_mut().map(|visits| &mut visits[position]);
                visits.for_each(|visit| visit.peak = visit.peak.max(peak));
            }
        }
        Ok(())
    }

    fn levels(&self, (survey, starts_empty): &(Survey, bool)) -> Option<Levels> {
        let space = self.walk.spaces().get(survey.index);
        space.map(|space| space.levels()).or(starts_empty.then(Levels::default))
    }

    /// Ranges must come in order of their start.
    fn enter(&mut self, range: ranges::Row) -> Result<()> {
        self.leave_until(range.start_ns)?;
        self.advance(range.start_ns)?;
        let visit = |space: &(Survey, bool)| {
            let (entry, place) = (self.levels(space), space.0.place);
            let (peak, ledger) = (entry.unwrap_or_default(), Ledger::default());
            Visit { range, place, entry: entry.map(|l| l.allocated), peak, exit: None, ledger }
        };
        let visits = self.spaces.iter().map(visit).collect();
        self.opened += 1;
        self.open.insert((range.end_ns, Reverse(self.opened)), visits);
        Ok(())
    }

    fn leave_until(&mut self, time_ns: i64) -> Result<()> {
        while let Some((&key, _)) = self.open.first_key_value().filter(|(key, _)| key.0 <= time_ns)
        {
            self.advance(key.0)?;
            let visits = self.open.remove(&key).unwrap_or_default();
            for (visit, space) in visits.into_iter().zip(&self.spaces) {
                let all = self.walk.spaces();
                let empty = Ledger { requested: space.1.then_some(0), ..Ledger::default() };
                let ledger =
                    all.get(space.0.index).map_or(empty, |own| self.gauge.ledger(all, own));
                self.ended.push(Visit { exit: self.levels(space), ledger, ..visit });
            }
        }
        Ok(())
    }

    /// Takes the next ranges. Returns false once they have all ended.
    fn step(&mut self, ranges: &mut Rows<ranges::Row>) -> Result<bool> {
        while self.ended.len() < FRAME_ROWS {
            match ranges.next_until(i64::MAX)? {
                Some(range) => self.enter(range)?,
                None => return self.leave_until(i64::MAX).map(|()| false),
            }
        }
        Ok(true)
    }
}

fn over_ranges(trace: &Trace, rank: i64, surveys: &[Survey]) -> Result<(Sweep, Rows<ranges::Row>)> {
    let columns = [ranges::col::end_ns, ranges::col::name, ranges::col::thread];
    let mut ranges = trace.scan(ranges::TABLE, &columns).ordered(rank).rows();
    let start_ns = ranges.next_start()?.unwrap_or(i64::MIN);
    Ok((Sweep::new(trace, rank, surveys, start_ns)?, ranges))
}

/// A stream of frames with a row for each range and device, in the order that the ranges end.
pub struct RangeMemory {
    trace: Trace,
    surveys: Vec<Survey>,
    ranks: std::vec::IntoIter<i64>,
    current: Option<(Sweep, Rows<ranges::Row>)>,
}

impl RangeMemory {
    pub fn new(trace: &Trace, layer: Option<&str>) -> Result<Self> {
        let surveys = survey(trace, layer)?;
        if trace.scan(ranges::TABLE, &[]).most_rows() == 0 {
            return Err(trace.missing("ranges", "Mark them with `gpuscope.range()` or NVTX."));
        }
        let ranks = trace.ranks().into_iter();
        Ok(RangeMemory { trace: trace.clone(), surveys, ranks, current: None })
    }

    fn next_frame(&mut self) -> Result<Option<Frame>> {
        let (sweep, ranges) = match &mut self.current {
            Some(current) => current,
            None => {
                let Some(rank) = self.ranks.next() else { return Ok(None) };
                self.current.insert(over_ranges(&self.trace, rank, &self.surveys)?)
            }
        };
        let more = sweep.step(ranges)?;
        let frame = frame(&std::mem::take(&mut sweep.ended));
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

fn frame(visits: &[Visit]) -> Frame {
    let frame = Frame::of(visits)
        .cells("name", |visit| visit.range.name)
        .cells("start_ns", |visit| visit.range.start_ns)
        .cells("end_ns", |visit| visit.range.end_ns)
        .cells("allocated_bytes", |visit| visit.exit.map(|exit| exit.allocated))
        .cells("requested_bytes", |visit| visit.ledger.requested)
        .cells("free_bytes", |visit| visit.exit.map(|_| visit.ledger.cached))
        .cells("reserved_bytes", |visit| visit.exit.map(|exit| exit.reserved))
        .cells("change_bytes", Visit::change)
        .cells("peak_allocated_bytes", |visit| visit.exit.map(|_| visit.peak.allocated))
        .cells("peak_reserved_bytes", |visit| visit.exit.map(|_| visit.peak.reserved))
        .cells("device_used_bytes", |visit| visit.ledger.device_used)
        .cells("device_total_bytes", |visit| visit.ledger.device_total)
        .cells("thread", |visit| visit.range.thread);
    placed(frame, |visit| visit.place)
}

/// A row for each range name, to join to the summary of ranges. Entry, exit and peak are the
/// allocated bytes of the one range, on any device, that peaked highest. The change is their sum.
pub fn by_range_name(trace: &Trace) -> Result<Frame> {
    let surveys = survey(trace, None)?;
    let add = |names: &mut ByName<(Visit, i64)>, (name, (visit, change)): (StrId, (Visit, i64))| {
        let (highest, total) = names.get_or(name, || (visit, 0));
        *total += change;
        if visit.peak.allocated > highest.peak.allocated {
            *highest = visit;
        }
    };
    let of_ranks = each_rank(trace, |rank| {
        let (mut sweep, mut ranges) = over_ranges(trace, rank, &surveys)?;
        let (mut names, mut more) = (ByName::default(), true);
        while more {
            more = sweep.step(&mut ranges)?;
            for visit in sweep.ended.drain(..).filter(|visit| visit.exit.is_some()) {
                add(&mut names, (visit.range.name, (visit, visit.change().unwrap_or(0))));
            }
        }
        Ok(names.into_entries())
    })?;
    let mut names = ByName::default();
    of_ranks.into_iter().for_each(|entry| add(&mut names, entry));
    Ok(Frame::of(names.entries())
        .cells("name", |(name, _)| *name)
        .cells("entry_bytes", |(_, (visit, _))| visit.entry)
        .cells("exit_bytes", |(_, (visit, _))| visit.exit.map(|exit| exit.allocated))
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
        Err(crate::Error::MissingData(_)) => Vec::new(),
        found => found?,
    };
    let same = |other: Option<i64>| device.zip(other).is_none_or(|(one, other)| one == other);
    surveys.retain(|survey| survey.place.rank == rank && same(survey.place.device));
    if surveys.len() != 1 {
        return Ok(None);
    }
    let mut sweep =
        Sweep::new(trace, rank, &surveys, edges_ns.first().copied().unwrap_or(i64::MIN))?;
    for span in edges_ns.windows(2) {
        sweep.enter(ranges::Row { start_ns: span[0], end_ns: span[1], ..Default::default() })?;
    }
    sweep.leave_until(i64::MAX)?;
    Ok(Some(sweep.ended.iter().map(|visit| visit.exit.map(|_| visit.peak.allocated)).collect()))
}
