//! Puts a log's rows on a clock: its own, or that of the trace beside it.

use std::io::{self, Read};

use gpuscope_format::word;
use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};

use super::Log;
use super::first_pass::{Epoch, StampRange, StampReader};
use super::rows::{self, Layout, Row, Visited};
use super::stamp::{self, DAY, SECOND};
use crate::Sink;
use crate::import::text::BAD_ROW;

const ZONE_OPTION: &str = "--timezone (timezone= in Python)";
const INTERVAL_OPTION: &str = "--interval-ms (interval_ms= in Python)";

/// The offsets from UTC that are in use and are not whole hours, in minutes.
const ODD_OFFSETS: [i32; 13] = [-570, -210, -150, 210, 270, 330, 345, 390, 525, 570, 630, 765, 825];

/// When a trace ran, in Unix time.
#[derive(Clone, Copy, Debug)]
pub struct TraceTime {
    pub start_ns: i64,
    pub end_ns: i64,
    /// The zone of the machine, if the trace says.
    pub utc_offset_s: Option<i32>,
}

#[derive(Clone)]
pub enum Clock {
    /// The rows have no timestamps, and are this far apart.
    Counted {
        interval_ns: i64,
    },
    Stamped(Stamped),
}

impl Clock {
    /// Visits the rows of a log, each with its GPU's position and its time.
    pub fn visit(
        &self,
        log: &Log,
        input: impl Read,
        mut each: impl FnMut(usize, i64, &Row),
    ) -> io::Result<Visited> {
        let (summary, mut stamps, mut skipped) = (&log.summary, None, 0);
        let mut latest_ns = vec![None::<i64>; summary.gpus.len()];
        let mut turns = (0..summary.gpus.len()).cycle();
        let mut visited = rows::visit(log.layout, input, |row| {
            let gpu = if summary.take_turns { turns.next() } else { summary.gpu_of(row) };
            let time_ns = gpu.and_then(|gpu| match self {
                Clock::Counted { interval_ns } => {
                    latest_ns[gpu].map_or(Some(0), |ns| ns.checked_add(*interval_ns))
                }
                Clock::Stamped(clock) => {
                    let stamps = stamps.get_or_insert(StampReader::new(clock.timeline.order));
                    clock.to_unix(stamps.read(&row.stamp()?)?, latest_ns[gpu])
                }
            });
            match gpu.zip(time_ns) {
                Some((gpu, time_ns)) => each(gpu, *latest_ns[gpu].insert(time_ns), row),
                None => skipped += 1,
            }
        })?;
        visited.notes.count(BAD_ROW, skipped);
        Ok(visited)
    }
}

#[derive(Clone)]
pub struct Stamped {
    pub timeline: StampRange,
    zone: TimeZone,
    /// The date that times of day are given.
    midnight_ns: i64,
}

impl Stamped {
    fn to_unix(&self, time: i64, previous: Option<i64>) -> Option<i64> {
        match self.timeline.epoch {
            Epoch::Unix => Some(time),
            _ => stamp::to_unix(time.checked_add(self.midnight_ns)?, &self.zone, previous),
        }
    }

    pub fn span(&self) -> Option<(i64, i64)> {
        self.to_unix(self.timeline.first, None)
            .zip(self.to_unix(self.timeline.last, Some(i64::MAX)))
    }

    fn zone_name(&self) -> String {
        match self.zone.to_fixed_offset() {
            Ok(Offset::UTC) => "UTC".into(),
            Ok(_) => Timestamp::UNIX_EPOCH
                .to_zoned_datetime(self.zone.clone())
                .strftime("UTC%:z")
                .to_string(),
            Err(_) => self.zone.iana_name().unwrap_or("local").into(),
        }
    }
}

/// The clock of a log that stands alone.
pub fn own(
    log: &Log,
    zone: Option<&TimeZone>,
    interval_ns: Option<i64>,
    sink: &mut Sink,
) -> io::Result<Clock> {
    let name = log.name();
    let Some(&timeline) = log.summary.timelines.first() else {
        let interval_ns = interval_ns.map_or_else(|| guess_interval(log, sink), Ok)?;
        return Ok(Clock::Counted { interval_ns });
    };
    if log.summary.timelines.len() > 1 {
        let message = format!(
            "the dates of {name} were read as month/day, but may be day/month; write them as YYYY-MM-DD to be sure"
        );
        sink.note(word::WARNING, "date-order-assumed", 1, message);
    }
    if timeline.epoch == Epoch::Local && zone.is_none() {
        let message = format!(
            "{name} has local times with no zone, which were read as UTC; {ZONE_OPTION} sets the zone"
        );
        sink.note(word::INFO, "timezone-assumed", 1, message);
    }
    let zone = zone.filter(|_| timeline.epoch == Epoch::Local);
    let zone = zone.cloned().unwrap_or(TimeZone::UTC);
    Ok(Clock::Stamped(Stamped { timeline, zone, midnight_ns: 0 }))
}

fn guess_interval(log: &Log, sink: &mut Sink) -> io::Result<i64> {
    let (interval_ns, why) = match log.summary.interval_from_counter(&log.source, log.layout)? {
        Some(interval_ns) => (interval_ns, "as its energy counter implies"),
        None if log.layout == Layout::Dmon || log.summary.rows < 2 => (SECOND, "dmon's default"),
        None => {
            let lack = match &log.summary.unreadable_stamp {
                Some(text) => format!(
                    "its timestamps, such as {:?}, are not dates and times",
                    text.chars().take(40).collect::<String>()
                ),
                None => "it has no timestamps".into(),
            };
            return Err(io::Error::other(format!(
                "{lack}; give the interval between its readings with {INTERVAL_OPTION}"
            )));
        }
    };
    let (name, interval_ms) = (log.name(), interval_ns as f64 / 1e6);
    let message = format!(
        "{name} has no timestamps: its readings were taken to be {interval_ms:.1} ms apart, {why}; {INTERVAL_OPTION} sets the interval"
    );
    sink.note(word::WARNING, "interval-assumed", (log.summary.rows > 1).into(), message);
    Ok(interval_ns)
}

/// The clock under which a log covers the most of a run. The inner error says why there is none.
pub fn beside(
    log: &Log,
    zone: Option<&TimeZone>,
    run: TraceTime,
    sink: &mut Sink,
) -> io::Result<Result<Stamped, String>> {
    let Some(first) = log.summary.timelines.first() else {
        return Ok(Err(format!(
            "it has no timestamps (record with `{}`, or give nvidia-smi dmon `-o DT`)",
            super::COMMAND
        )));
    };
    let fixed = |seconds| Offset::from_seconds(seconds).ok().map(TimeZone::fixed);
    let zones: Vec<TimeZone> = match zone {
        Some(zone) => vec![zone.clone()],
        None if first.epoch == Epoch::Unix => vec![TimeZone::UTC],
        None => [0]
            .into_iter()
            .chain((-12..=14).map(|hours| hours * 60))
            .chain(ODD_OFFSETS)
            .filter_map(|minutes| fixed(minutes * 60))
            .collect(),
    };
    let day = run.start_ns.div_euclid(DAY) * DAY;
    let midnights = if first.epoch == Epoch::Midnight {
        vec![day, day - DAY, day + DAY, day - 2 * DAY]
    } else {
        vec![0]
    };

    // A whole-second timestamp is the start of the second in which the reading was taken.
    let slack_ns = log.summary.tick_ns.unwrap_or(0);
    let mut fits: Vec<(i64, i64, Stamped)> = Vec::new();
    for (&timeline, zone) in
        log.summary.timelines.iter().flat_map(|line| zones.iter().map(move |zone| (line, zone)))
    {
        for &midnight_ns in &midnights {
            let clock = Stamped { timeline, zone: zone.clone(), midnight_ns };
            let Some((start, end)) = clock.span() else { continue };
            let overlap = (end + slack_ns).min(run.end_ns).saturating_sub(start.max(run.start_ns));
            if overlap >= 0 && fits.iter().all(|fit| fit.1 != start) {
                fits.push((overlap, start, clock));
            }
        }
    }
    let best = fits.iter().map(|fit| fit.0).max().unwrap_or(0);
    fits.retain(|fit| fit.0 >= best - best / 100);
    let is_machines =
        |fit: &(i64, i64, Stamped)| run.utc_offset_s.and_then(fixed).as_ref() == Some(&fit.2.zone);
    if fits.iter().any(is_machines) {
        fits.retain(is_machines);
    }

    match &fits[..] {
        [] => {
            let [start, end, from, to] =
                [first.first, first.last, run.start_ns, run.end_ns].map(stamp::display);
            let zones = if zone.is_some() { "the zone given with" } else { "any zone; see" };
            Ok(Err(format!(
                "its times ({start} to {end}) do not overlap the trace's ({from} to {to} UTC) in {zones} {ZONE_OPTION}"
            )))
        }
        [(.., clock), rest @ ..] if rest.is_empty() || zone.is_some() => {
            if zones.len() > 1 {
                let (name, zone) = (log.name(), clock.zone_name());
                let message = format!(
                    "the times of {name} were read as {zone}, the time zone that fits the trace; {ZONE_OPTION} sets another"
                );
                sink.note(word::INFO, "timezone-assumed", 1, message);
            }
            Ok(Ok(clock.clone()))
        }
        _ => {
            let names: Vec<String> = fits.iter().take(6).map(|fit| fit.2.zone_name()).collect();
            let (names, more) = (names.join(", "), if fits.len() > 6 { " and more" } else { "" });
            Err(io::Error::other(format!(
                "its time zone is ambiguous: it covers the trace in {names}{more}; name the zone of the machine that wrote it with {ZONE_OPTION}"
            )))
        }
    }
}
