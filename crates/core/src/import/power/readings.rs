//! The second pass over a log, which writes its readings.

use std::io;

use gpuscope_format::schema::sensors;
use gpuscope_format::{StrId, word};

use super::Log;
use super::clock::Clock;
use super::fields::{self, Field};
use super::matching::ExistingReadings;
use super::rows::Row;
use super::stamp::SECOND;
use crate::Sink;
use crate::diagnostics::Diagnostic;
use crate::import::text::GUESSED_NUMBER;

/// More rows than this under one timestamp are not readings in turn.
const MAX_ROWS_IN_TICK: usize = 1 << 16;

const NO_VALUE: Diagnostic =
    Diagnostic::info("no-reading", "cells that hold no reading, such as [N/A], were skipped");
const BAD_VALUE: Diagnostic =
    Diagnostic::warning("bad-number", "cells that are not a number, or are negative, were skipped");
const TURNS: Diagnostic = Diagnostic::warning(
    "gpus-assumed",
    "the log names no GPU, but its rows come in bursts, so they were read as several GPUs in turn; add index to --query-gpu",
);
const SPREAD: Diagnostic = Diagnostic::warning(
    "coarse-timestamps",
    "rows that share a whole-second or whole-minute timestamp were spread evenly over it",
);
const BACKWARDS: Diagnostic = Diagnostic::warning(
    "clock-stepped",
    "the log's times go backwards; if that is the end of summer time, name its zone with --timezone (timezone= in Python)",
);
const UNUSED_GPU: Diagnostic =
    Diagnostic::info("gpu-not-in-trace", "rows of GPUs that the trace did not use were left out");
const SUPERSEDED: Diagnostic = Diagnostic::info(
    "sensor-superseded",
    "readings that the trace or a finer log also has were left out",
);

/// Where the readings of one GPU go.
#[derive(Clone, Copy)]
pub struct Destination {
    pub rank: Option<i64>,
    pub device: Option<i64>,
    /// Subtracted from every time.
    pub zero_ns: i64,
}

type Values = Vec<(StrId, f64)>;

/// The state of one GPU's rows.
#[derive(Clone, Default)]
struct GpuRows {
    /// The rows that share the latest time.
    waiting: Vec<Values>,
    latest_ns: Option<i64>,
    sensors: Vec<StrId>,
}

struct Writer<'a> {
    log: &'a Log,
    destinations: &'a [Option<Destination>],
    existing_readings: &'a ExistingReadings,
    sink: &'a mut Sink,
    series: Vec<GpuRows>,
}

/// Writes the readings that do not exist already, and returns the sensors of each GPU.
pub fn write(
    log: &Log,
    clock: &Clock,
    destinations: &[Option<Destination>],
    existing_readings: &ExistingReadings,
    sink: &mut Sink,
) -> io::Result<Vec<Vec<StrId>>> {
    let series = vec![GpuRows::default(); destinations.len()];
    let mut writer = Writer { log, destinations, existing_readings, sink, series };
    let visited = clock.visit(log, log.source.text(), |gpu, ns, row| writer.add(gpu, ns, row))?;
    (0..destinations.len()).for_each(|gpu| writer.flush(gpu));

    let Writer { sink, series, .. } = writer;
    sink.notes.merge(visited.notes);
    sink.notes.count(TURNS, log.summary.take_turns);
    let unread = visited.unread_columns;
    let message = format!(
        "columns that gpuscope has no sensor for were left out: {}",
        unread[..unread.len().min(24)].join(", ")
    );
    sink.note(word::INFO, "not-imported", unread.len() as i64, message);
    Ok(series.into_iter().map(|series| series.sensors).collect())
}

impl Writer<'_> {
    fn add(&mut self, gpu: usize, time_ns: i64, row: &Row) {
        let mut values = Values::new();
        for (field, cell) in row.fields() {
            let Field::Sensor(sensor) = field else { continue };
            match fields::value(field, cell, &self.log.summary.locale) {
                _ if values.iter().any(|&(known, _)| known == sensor) => {}
                Some(number) => {
                    self.sink.notes.count(GUESSED_NUMBER, number.guessed);
                    values.push((sensor, number.value));
                }
                None => self
                    .sink
                    .notes
                    .count(if fields::is_absent(cell) { NO_VALUE } else { BAD_VALUE }, 1),
            }
        }
        let series = &self.series[gpu];
        let backwards = series.latest_ns.is_some_and(|latest| time_ns < latest - SECOND);
        self.sink.notes.count(BACKWARDS, backwards);
        if series.latest_ns != Some(time_ns) || series.waiting.len() == MAX_ROWS_IN_TICK {
            self.flush(gpu);
        }
        let series = &mut self.series[gpu];
        series.waiting.push(values);
        series.latest_ns = Some(time_ns);
    }

    fn flush(&mut self, gpu: usize) {
        let series = &mut self.series[gpu];
        let (count, start_ns) = (series.waiting.len() as i64, series.latest_ns.unwrap_or_default());
        let Some(Destination { rank, device, zero_ns }) = self.destinations[gpu] else {
            series.waiting.clear();
            return self.sink.notes.count(UNUSED_GPU, count);
        };
        let tick_ns = self.log.summary.tick_ns.filter(|_| count > 1).unwrap_or(0);
        self.sink.notes.count(SPREAD, if tick_ns > 0 { count } else { 0 });
        self.sink.set_rank(rank);
        for (order, values) in (0..).zip(series.waiting.drain(..)) {
            let time_ns = start_ns.saturating_add(tick_ns * order / count);
            for (sensor, value) in values {
                let existing = self.existing_readings.get(&(rank, device, sensor));
                if existing.into_iter().flatten().any(|span| span.contains(&time_ns)) {
                    self.sink.notes.count(SUPERSEDED, 1);
                    continue;
                }
                if !series.sensors.contains(&sensor) {
                    series.sensors.push(sensor);
                }
                let time_ns = time_ns.saturating_sub(zero_ns);
                self.sink.push(sensors::Row { time_ns, sensor, value, device });
            }
        }
    }
}
