//! Logs of `nvidia-smi --query-gpu`, `nvidia-smi dmon` and `dcgmi dmon`.
//!
//! Beside a trace, a log's readings go onto that trace's clock, ranks and devices.

mod activity;
mod clock;
mod fields;
mod first_pass;
mod matching;
mod readings;
mod rows;
mod stamp;

use std::io;

use gpuscope_format::schema::devices;
use gpuscope_format::word;
use jiff::tz::TimeZone;

use self::activity::Grid;
use self::clock::Clock;
use self::first_pass::{Epoch, LogSummary};
use self::matching::{ExistingReadings, TraceDevices};
use self::readings::Destination;
pub use self::rows::{Layout, sniff};
use super::source::Source;
use crate::{Error, Part, Result, Sink, Trace};

/// The command that writes the most useful log.
pub const COMMAND: &str = "nvidia-smi --query-gpu=timestamp,index,uuid,power.draw,power.draw.instant --format=csv -lms 50";

/// What a log does not say about its own clock.
#[derive(Clone, Debug, Default)]
pub struct Options {
    zone: Option<TimeZone>,
    interval_ns: Option<i64>,
}

impl Options {
    pub fn new(timezone: Option<&str>, interval_ms: Option<f64>) -> Result<Options> {
        let zone = timezone.map(|name| {
            stamp::parse_zone(name).ok_or_else(|| {
                Error::Usage(format!("unknown time zone {name:?}: use UTC, an offset such as UTC-08:00, a name such as Europe/Berlin, or local"))
            })
        });
        let interval_ns = interval_ms.map(|ms| match (0.001..=86_400_000.0).contains(&ms) {
            true => Ok((ms * 1e6).round() as i64),
            false => Err(Error::Usage(format!(
                "an interval of {ms} ms is not between 0.001 ms and a day"
            ))),
        });
        Ok(Options { zone: zone.transpose()?, interval_ns: interval_ns.transpose()? })
    }
}

pub struct Log {
    source: Source,
    layout: Layout,
    summary: LogSummary,
}

impl Log {
    pub fn open(source: Source, layout: Layout) -> io::Result<Log> {
        let summary = LogSummary::of(&source, layout)?;
        Ok(Log { source, layout, summary })
    }

    fn name(&self) -> String {
        self.source.name.file_name().unwrap_or_default().to_string_lossy().into()
    }

    fn mean_interval_ns(&self) -> i64 {
        let rows_per_gpu = (self.summary.rows / self.summary.gpus.len().max(1) as u64).max(1);
        self.summary
            .timelines
            .first()
            .map_or(i64::MAX, |line| (line.last - line.first) / rows_per_gpu as i64)
    }

    /// Writes the log on its own clock, with its own numbers for the GPUs.
    fn write_alone(&self, options: &Options, sink: &mut Sink) -> io::Result<()> {
        let clock = clock::own(self, options.zone.as_ref(), options.interval_ns, sink)?;
        let is_unix =
            matches!(&clock, Clock::Stamped(stamped) if stamped.timeline.epoch != Epoch::Midnight);
        sink.metadata("source", "power_log");
        sink.metadata("clock", if is_unix { "unix" } else { "relative" });
        let mut destinations = Vec::new();
        for gpu in &self.summary.gpus {
            let [name, uuid] =
                [&gpu.name, &gpu.uuid].map(|text| text.as_ref().map(|text| sink.intern(text)));
            let (memory_bytes, power_limit_w) = (gpu.memory_bytes, gpu.power_limit_w);
            let row = devices::Row { device: gpu.index, name, uuid, ..Default::default() };
            sink.push(devices::Row { memory_bytes, power_limit_w, ..row });
            let device = Some(gpu.index);
            destinations.push(Some(Destination { rank: None, device, zero_ns: 0 }));
        }
        let message = format!("{} holds no readings", self.name());
        sink.note(word::WARNING, "no-events", destinations.is_empty().into(), message);
        readings::write(self, &clock, &destinations, &ExistingReadings::new(), sink).map(drop)
    }

    /// Writes the log onto a trace's clock and devices. The inner error says why it does not fit.
    fn write_beside(
        &self,
        options: &Options,
        targets: &mut TraceDevices,
        sink: &mut Sink,
    ) -> io::Result<Result<(), String>> {
        let Some(run) = targets.run else {
            return Ok(Err(
                "the trace has no GPU work on a clock that tells the time of day".into()
            ));
        };
        let stamped = match clock::beside(self, options.zone.as_ref(), run, sink)? {
            Ok(stamped) => stamped,
            Err(why) => return Ok(Err(why)),
        };
        let (start_ns, end_ns) = stamped.span().unwrap_or_default();
        let clock = Clock::Stamped(stamped);
        let destinations = targets.assign(self, &clock, Grid::around(run), sink)?;
        let Some(first) = destinations.iter().flatten().next() else {
            return Ok(Err("none of its GPUs can be identified as one that the trace used: they \
                have other UUIDs, or were idle, or several were busy. Log only the job's GPUs, \
                with nvidia-smi -i"
                .into()));
        };
        sink.default_rank = first.rank;
        let existing = &mut targets.existing_readings;
        let written = readings::write(self, &clock, &destinations, existing, sink)?;
        for (destination, sensors) in destinations.into_iter().zip(written) {
            let Some(Destination { rank, device, .. }) = destination else { continue };
            for sensor in sensors {
                existing.entry((rank, device, sensor)).or_default().push(start_ns..=end_ns);
            }
        }
        Ok(Ok(()))
    }
}

/// Reads logs into parts: for `trace` if there is one, and each as a rank of its own otherwise.
pub fn import(mut logs: Vec<Log>, trace: Option<&Trace>, options: &Options) -> Result<Vec<Part>> {
    let mut targets = trace.map(TraceDevices::of).transpose()?;
    let mut free_rank = trace.and_then(|trace| trace.ranks().last().map(|last| last + 1));
    if targets.is_some() {
        // Two tools that poll one sensor would interleave into a jagged series: the finer wins.
        logs.sort_by_key(Log::mean_interval_ns);
    }
    let mut import = |log: &Log| -> io::Result<Sink> {
        let mut sink = Sink::new(&log.source.name);
        if let Some(targets) = &mut targets {
            let Err(why) = log.write_beside(options, targets, &mut sink)? else { return Ok(sink) };
            sink = Sink::new(&log.source.name);
            sink.default_rank = free_rank;
            free_rank = free_rank.map(|rank| rank + 1);
            let message = format!(
                "{} gives the trace no energy, and is shown as a rank of its own: {why}",
                log.name()
            );
            sink.note(word::WARNING, "log-not-aligned", 1, message);
        }
        log.write_alone(options, &mut sink).map(|()| sink)
    };
    let part = |log: &Log| {
        let Source { name, control, .. } = &log.source;
        let scratch = import(log).and_then(|sink| super::seal(&log.source, sink));
        scratch.map_err(|error| super::named(name, control, error))?.into_part(name.clone())
    };
    logs.iter().map(part).collect()
}
