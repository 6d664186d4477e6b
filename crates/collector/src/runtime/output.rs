//! Where every row goes. It lives on the writer thread.

use std::io::{self, Write};

use gpuscope_format::schema::{
    collective_calls, coverage, memory_events, metadata, progress, ranges,
};
use gpuscope_format::{Compression, Record, StrId, Writer};

use super::between::Between;
use super::options::Options;
use super::os::{self, SECOND_NS};
use super::traced;
use super::window::{LiveBlocks, Window};

/// How long after its time an event may still arrive.
const LATENESS_NS: i64 = SECOND_NS;

pub struct Output {
    writer: Writer<Box<dyn Write + Send>>,
    window: Window,
    /// `None` once the blocks from before the window have been written.
    carried: Option<LiveBlocks>,
    wanted: bool,
    /// Whether an earlier trace is in the way, and there is no row yet that is worth its loss.
    spares_earlier: bool,
    /// The part of the traced time that has no row in `coverage` yet.
    covered: Option<coverage::Row>,
    /// When the GPU's work began to be traced, unless the recording is continuous.
    traced_from_ns: i64,
    /// Only a continuous recording has it.
    between: Option<Between>,
}

impl Output {
    pub fn new(file: Box<dyn Write + Send>, rank: Option<i64>, options: &Options) -> Self {
        let (window, spares_earlier) = (options.window, options.raw("replace").is_some());
        let mut writer = Writer::new(file, Compression::Small).sorted();
        writer.set_rank(rank);
        Output {
            writer,
            window,
            carried: Some(LiveBlocks::default()),
            wanted: false,
            spares_earlier,
            covered: None,
            traced_from_ns: i64::MAX,
            between: traced::is_continuous().then(Between::default),
        }
    }

    /// The id of a string, good until this recording ends.
    pub fn intern(&mut self, text: &str) -> StrId {
        self.writer.intern(text)
    }

    pub fn window(&self) -> Window {
        self.window
    }

    /// Says that this process is to have a file. One that only starts CUDA, such as a launcher
    /// that counts the GPUs, has none.
    pub fn want_file(&mut self) {
        self.wanted = true;
    }

    /// Adds a row whatever its time.
    pub fn push(&mut self, row: impl Record) {
        self.spares_earlier = false;
        self.writer.push(row);
    }

    pub fn collective(&mut self, row: collective_calls::Row, is_captured: bool) {
        match &mut self.between {
            Some(between) if !is_captured && !traced::holds(row.time_ns, row.time_ns) => {
                between.add_call(row)
            }
            _ => self.push(row),
        }
    }

    /// Adds a row to `progress`, with the peaks since the last one.
    pub fn progress(&mut self, row: progress::Row) {
        let [peak_allocated_bytes, peak_reserved_bytes] =
            self.between.as_mut().map(Between::take_peaks).unwrap_or_default();
        if self.wanted {
            self.push(progress::Row { peak_allocated_bytes, peak_reserved_bytes, ..row });
        }
    }

    /// The GPU's work is traced from this time on.
    pub fn cover_from(&mut self, time_ns: i64) {
        let start_ns = time_ns.max(self.window.start_ns);
        self.covered = Some(coverage::Row { start_ns, end_ns: start_ns });
        self.traced_from_ns = self.traced_from_ns.min(start_ns);
    }

    /// Whether the work of a call that began at this time is traced.
    pub fn is_traced(&self, time_ns: i64) -> bool {
        match self.between {
            Some(_) => traced::holds(time_ns, time_ns),
            None => time_ns >= self.traced_from_ns,
        }
    }

    /// The GPU's work up to this time has been added.
    pub fn cover_to(&mut self, time_ns: i64) {
        if self.between.is_some() {
            traced::cover_to(time_ns);
        }
        self.extend_coverage(time_ns);
    }

    /// Work that ended at this time has been added.
    pub fn cover_work(&mut self, end_ns: i64) {
        if self.between.is_some() {
            traced::cover_work(end_ns);
        }
        self.extend_coverage(end_ns);
    }

    fn extend_coverage(&mut self, time_ns: i64) {
        if let Some(row) = &mut self.covered {
            row.end_ns = row.end_ns.max(time_ns.min(self.window.end_ns));
        }
    }

    /// Each seal adds a row that starts where the last one ended, so a kill loses only the newest.
    fn write_coverage(&mut self) {
        if self.between.is_some() && self.wanted {
            traced::take_coverage().into_iter().for_each(|row| self.push(row));
        }
        if let Some(row) = self.covered.filter(|row| self.wanted && row.end_ns > row.start_ns) {
            self.push(row);
            self.cover_from(row.end_ns);
        }
    }

    /// Adds a memory event. What is still held from before the window appears at its start.
    pub fn memory(&mut self, row: memory_events::Row) {
        self.wanted = true;
        if let Some(between) = &mut self.between {
            return between.add_memory(row, &mut self.writer);
        }
        match &mut self.carried {
            Some(carried) if row.time_ns < self.window.start_ns => carried.push(row),
            _ if row.time_ns > self.window.end_ns => {}
            _ => self
                .writer
                .push(memory_events::Row { time_ns: row.time_ns.max(self.window.start_ns), ..row }),
        }
    }

    /// Adds a range, cut to the window.
    pub fn range(&mut self, row: ranges::Row) {
        let (start_ns, end_ns) =
            (row.start_ns.max(self.window.start_ns), row.end_ns.min(self.window.end_ns));
        if start_ns <= end_ns && traced::keeps_range(&row) {
            self.writer.push(ranges::Row { start_ns, end_ns, ..row });
        }
    }

    pub fn metadata(&mut self, key: &str, value: &str, device: Option<i64>, layer: Option<StrId>) {
        let (key, value) = (self.intern(key), Some(self.intern(value)));
        self.writer.push(metadata::Row { key, value, device, layer });
    }

    /// Readers add up the counts of rows with the same code and message.
    pub fn diagnostic(&mut self, severity: StrId, code: &str, count: i64, message: &str) {
        self.writer.diagnostic(severity, code, count, message);
    }

    pub fn has_file(&self) -> bool {
        self.wanted && !self.spares_earlier && os::now_ns() >= self.window.start_ns
    }

    /// Puts all rows so far where a kill cannot lose them.
    pub fn seal(&mut self) -> io::Result<()> {
        if os::now_ns() - LATENESS_NS > self.window.start_ns {
            self.write_carried();
        }
        self.write_coverage();
        self.between.iter_mut().for_each(|between| between.seal(&mut self.writer, false));
        if self.has_file() { self.writer.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.write_carried();
        self.write_coverage();
        self.between.iter_mut().for_each(|between| between.seal(&mut self.writer, true));
        if self.has_file() { self.writer.finish().map(drop) } else { Ok(()) }
    }

    fn write_carried(&mut self) {
        for row in self.carried.take().unwrap_or_default().take() {
            self.memory(row);
        }
    }
}
