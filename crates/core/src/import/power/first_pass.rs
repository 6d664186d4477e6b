//! A first pass over a log: its GPUs, its clock and how it prints numbers.

use std::io;

use gpuscope_format::word;

use super::fields::{self, Field};
use super::rows::{self, Layout, Row};
use super::stamp::{self, DAY, DateOrder, SECOND, Stamp};
use crate::import::source::Source;
use crate::import::text::number::{Locale, integer};

const MAX_GPUS: usize = 1024;
/// How many rows show whether unlabelled rows take turns among several GPUs.
const PATTERN_ROWS: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct Gpu {
    /// The text that its rows carry, if they carry any.
    label: Option<String>,
    pub index: i64,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub power_limit_w: Option<f64>,
    pub memory_bytes: Option<i64>,
}

/// What the timestamps count from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epoch {
    Unix,
    Local,
    Midnight,
}

/// Reads a log's timestamps one after another.
#[derive(Clone, Copy, Debug)]
pub struct StampReader {
    order: DateOrder,
    previous: i64,
    /// Of the timestamps so far.
    range: Option<StampRange>,
}

impl StampReader {
    pub fn new(order: DateOrder) -> Self {
        StampReader { order, previous: 0, range: None }
    }

    pub fn read(&mut self, text: &str) -> Option<i64> {
        let (epoch, time) = match stamp::parse(text, self.order)? {
            Stamp::Unix(time) => (Epoch::Unix, time),
            Stamp::Local(time) => (Epoch::Local, time),
            // The day is the one that puts it nearest to the row before, and at most a decade on.
            Stamp::TimeOfDay(time) => {
                (Epoch::Midnight, time + ((self.previous - time + DAY / 2) / DAY).min(3650) * DAY)
            }
        };
        let new = StampRange { order: self.order, epoch, first: time, last: time, count: 0 };
        let range = Some(self.range.get_or_insert(new)).filter(|range| range.epoch == epoch)?;
        (range.first, range.last) = (range.first.min(time), range.last.max(time));
        (range.count, self.previous) = (range.count + 1, time);
        Some(time)
    }
}

/// The timestamps under one reading of their dates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StampRange {
    pub order: DateOrder,
    pub epoch: Epoch,
    pub first: i64,
    pub last: i64,
    count: u64,
}

#[derive(Default)]
pub struct LogSummary {
    pub locale: Locale,
    pub rows: u64,
    pub gpus: Vec<Gpu>,
    /// The rows name no GPU, and take turns among these.
    pub take_turns: bool,
    /// None without timestamps, and two if days and months could be swapped.
    pub timelines: Vec<StampRange>,
    /// The length of a tick, if the timestamps are only whole seconds or minutes.
    pub tick_ns: Option<i64>,
    pub unreadable_stamp: Option<String>,
}

fn label<'a>(row: &Row<'a>) -> Option<&'a str> {
    [Field::Index, Field::Uuid, Field::Serial].into_iter().find_map(|field| row.get(field))
}

impl LogSummary {
    pub fn of(source: &Source, layout: Layout) -> io::Result<LogSummary> {
        let mut summary = LogSummary::default();
        let mut readers = [DateOrder::MonthFirst, DateOrder::DayFirst].map(StampReader::new);
        let (mut pattern, mut whole_seconds, mut whole_minutes) = (Vec::new(), true, true);
        rows::visit(layout, source.preview(), |row| {
            summary.rows += 1;
            summary.observe(row);
            let Some(text) = row.stamp() else { return };
            let times = readers.each_mut().map(|stamps| stamps.read(&text));
            let Some(time) = times[0].or(times[1]) else {
                summary.unreadable_stamp.get_or_insert(text);
                return;
            };
            whole_seconds &= time % SECOND == 0;
            whole_minutes &= time % (60 * SECOND) == 0;
            if pattern.len() < PATTERN_ROWS {
                pattern.push(time);
            }
        })?;

        summary.timelines = readers.into_iter().filter_map(|stamps| stamps.range).collect();
        let merit = |line: &StampRange| (line.count, line.first - line.last);
        let best = summary.timelines.iter().map(merit).max();
        summary.timelines.retain(|line| Some(merit(line)) == best);
        summary.timelines.dedup_by_key(|line| line.first);
        summary.tick_ns = whole_seconds.then_some(if whole_minutes { 60 * SECOND } else { SECOND });
        if let [only @ Gpu { label: None, .. }] = &summary.gpus[..]
            && !whole_seconds
            && let Some(count) = turn_length(&pattern)
        {
            summary.gpus = (0..count as i64).map(|index| Gpu { index, ..only.clone() }).collect();
            summary.take_turns = true;
        }
        if summary.gpus.len() > 1 && !summary.take_turns {
            summary.gpus.retain(|gpu| gpu.label.is_some());
        }
        Ok(summary)
    }

    fn observe(&mut self, row: &Row) {
        for (_, cell) in
            row.fields().filter(|(field, _)| matches!(field, Field::Sensor(_) | Field::PowerLimit))
        {
            self.locale.observe(fields::without_unit(cell));
        }
        let index = match row.get(Field::Index).map(integer) {
            Some(None) => return,
            Some(Some(index)) => index,
            None => self.gpus.len() as i64,
        };
        if self.gpu_of(row).is_none() && self.gpus.len() < MAX_GPUS {
            let number = |field| row.number(field, &self.locale);
            self.gpus.push(Gpu {
                label: label(row).map(str::to_owned),
                index,
                uuid: row.get(Field::Uuid).map(str::to_owned),
                name: row.get(Field::Name).map(str::to_owned),
                power_limit_w: number(Field::PowerLimit),
                memory_bytes: number(Field::MemoryTotal).map(|bytes| bytes as i64),
            });
        }
    }

    /// The position in `gpus` of the one that a row names.
    pub fn gpu_of(&self, row: &Row) -> Option<usize> {
        let label = label(row);
        self.gpus.iter().position(|gpu| gpu.label.as_deref() == label)
    }

    /// The time between rows at which the power readings add up to what the energy counter shows.
    pub fn interval_from_counter(
        &self,
        source: &Source,
        layout: Layout,
    ) -> io::Result<Option<i64>> {
        let (mut previous, mut joules, mut watt_rows) = (None, 0.0, 0.0);
        rows::visit(layout, source.preview(), |row| {
            if self.gpu_of(row) != Some(0) {
                return;
            }
            let read = |sensor| row.number(Field::Sensor(sensor), &self.locale);
            let current = read(word::POWER_AVERAGE_W)
                .or_else(|| read(word::POWER_INSTANT_W))
                .zip(read(word::ENERGY_J));
            if let (Some((watts, counter)), Some((watts_before, counter_before))) =
                (current, previous)
                && counter >= counter_before
            {
                joules += counter - counter_before;
                watt_rows += (watts + watts_before) / 2.0;
            }
            previous = current;
        })?;
        let interval_ns = joules / watt_rows * 1e9;
        Ok((1e5..1e13).contains(&interval_ns).then_some(interval_ns.round() as i64))
    }
}

/// How many GPUs take turns, if the rows come in quick bursts of the same length.
fn turn_length(times: &[i64]) -> Option<usize> {
    let steps: Vec<i64> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    (2..=16).find(|&count| {
        let turns = steps.chunks_exact(count);
        let total = turns.len();
        let bursts = turns.filter(|turn| {
            turn[..count - 1].iter().all(|&step| (0..turn[count - 1] / 4).contains(&step))
        });
        total >= 2 && bursts.count() * 10 >= total * 8
    })
}
