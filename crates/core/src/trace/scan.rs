//! A pass over one table: which chunks to read, and which of their rows and columns to keep.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpuscope_format::{Batch, Column, Projection, Table, Timing};
use rayon::prelude::*;

use super::{Batches, Ordered, Trace, Window, lock};
use crate::Result;

/// Narrow it, then finish with `fold`, `batches`, `map` or `ordered`.
///
/// A bad chunk is skipped and becomes a diagnostic. Batches may have more columns than were
/// asked for. Their rank is always set, and their strings are ids in [`Trace::strings`].
#[derive(Clone)]
pub struct Scan {
    pub(super) trace: Trace,
    pub(super) table: &'static Table,
    wanted: Projection,
    window: Window,
    rank: Option<i64>,
    demangle: bool,
    /// Only one chunk in this many is read.
    stride: usize,
    /// A column in which true leaves a row out.
    unless: Option<Column>,
    filter: Option<Arc<Filter>>,
}

type Filter = dyn Fn(&Batch, usize) -> bool + Send + Sync;

/// A chunk that a scan will read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Planned {
    pub part: usize,
    pub position: usize,
    rank: i64,
    pub earliest_ns: i64,
    pub latest_ns: i64,
    pub rows: u32,
    bytes: u32,
}

impl Scan {
    pub(super) fn new(trace: Trace, table: &'static Table, wanted: Projection) -> Scan {
        Scan {
            window: trace.window(),
            trace,
            table,
            wanted,
            rank: None,
            demangle: true,
            stride: 1,
            unless: None,
            filter: None,
        }
    }

    /// Only this rank.
    pub fn rank(self, rank: i64) -> Scan {
        Scan { rank: Some(rank), ..self }
    }

    /// This window in place of the trace's own. It may be wider.
    pub fn window(self, window: Window) -> Scan {
        Scan { window, ..self }
    }

    /// Only one chunk in every `stride`.
    pub fn sample(self, stride: usize) -> Scan {
        Scan { stride, ..self }
    }

    /// Only the rows for which `keep(batch, row)` holds. It runs on the thread that decodes them.
    pub fn filter(self, keep: impl Fn(&Batch, usize) -> bool + Send + Sync + 'static) -> Scan {
        Scan { filter: Some(Arc::new(keep)), ..self }
    }

    /// Without the ranges that only a few steps have, which would make a total wrong. It is `sparse`.
    pub fn unsampled(self) -> Scan {
        Scan { unless: self.table.column("sampled"), ..self }.sparse()
    }

    /// Gives each interval's length in the place of `end_ns`. That is cheaper than both ends.
    pub fn durations(self) -> Scan {
        Scan { wanted: self.wanted.with(1).with_durations(), ..self }
    }

    /// Leaves an optional column empty in the batches whose chunk lacks it.
    pub fn sparse(self) -> Scan {
        Scan { wanted: self.wanted.sparse(), ..self }
    }

    /// Leaves names as they are stored.
    pub(super) fn stored(self) -> Scan {
        Scan { demangle: false, ..self }
    }

    /// The chunks to read: by rank, then in the order of the files.
    pub(super) fn plan(&self) -> Vec<Planned> {
        let mut plan = Vec::new();
        let timeless = self.table.timing() == Timing::Timeless;
        let files = &self.trace.files;
        let indices = match self.rank {
            Some(rank) => files.by_rank.get(&rank).cloned().unwrap_or_default(),
            None => (0..files.parts.len()).collect(),
        };
        for (index, part) in indices.into_iter().map(|index| (index, &files.parts[index])) {
            for (position, _, chunk) in part.row_chunks().filter(|found| found.1 == self.table) {
                let rank = part.assignments[&chunk.header.rank].rank;
                let (earliest_ns, latest_ns) = part.span(chunk);
                if self.rank.is_none_or(|only| only == rank)
                    && self.trace.selection().has_rank(rank)
                    && (timeless || self.window.overlaps(earliest_ns, latest_ns + 1))
                {
                    let (rows, bytes) = (chunk.header.rows, chunk.header.body_bytes);
                    plan.push(Planned {
                        part: index,
                        position,
                        rank,
                        earliest_ns,
                        latest_ns,
                        rows,
                        bytes,
                    });
                }
            }
        }
        plan.sort_by_key(|chunk| chunk.rank);
        plan.into_iter().step_by(self.stride).collect()
    }

    /// The plan, with its size announced to whoever watches the progress.
    pub(super) fn start(&self) -> Vec<Planned> {
        let plan = self.plan();
        self.trace.control.expect(plan.iter().map(|chunk| u64::from(chunk.bytes)).sum());
        plan
    }

    /// At least as many rows as the scan will give. It reads none of them.
    pub fn most_rows(&self) -> u64 {
        self.plan().iter().map(|chunk| u64::from(chunk.rows)).sum()
    }

    /// The first and last time in the scan's chunks, cut to its window. It reads no rows.
    pub fn span(&self) -> Option<(i64, i64)> {
        self.table.time_columns()?;
        let plan = self.plan();
        let start = plan.iter().map(|chunk| chunk.earliest_ns).min()?.max(self.window.start_ns);
        let end = plan.iter().map(|chunk| chunk.latest_ns).max()?.min(self.window.end_ns);
        (start <= end).then_some((start, end))
    }

    /// The file, the earliest start and the latest end of each chunk. It reads no rows.
    pub fn chunk_spans(&self) -> impl Iterator<Item = (usize, i64, i64)> + use<> {
        self.plan().into_iter().map(|chunk| (chunk.part, chunk.earliest_ns, chunk.latest_ns))
    }

    /// Reads one chunk, and keeps its selected rows. Gives `None` if none is left.
    pub(super) fn read(&self, planned: &Planned) -> Result<Option<Batch>> {
        self.trace.control.advance(planned.bytes.into())?;
        let whole =
            self.window.start_ns <= planned.earliest_ns && planned.latest_ns < self.window.end_ns;
        let times = self.table.time_columns().filter(|_| !whole);
        let selection = self.trace.selection();
        let device = self.table.column("device").filter(|_| selection.devices.is_some());
        let tested = [times.map(|it| it.0), times.map(|it| it.1), device, self.unless];
        let wanted = tested.into_iter().flatten().fold(self.wanted, Projection::with);

        let files = &self.trace.files;
        let part = &files.parts[planned.part];
        let chunk = &part.index.chunks[planned.position];
        let strings = self.demangle.then_some(&files.strings);
        let mut batch = match part.decode(self.table, chunk, wanted, strings) {
            Ok(batch) => batch,
            Err(cause) => {
                let found = (part.bad_chunk(chunk, &cause), planned.rows.into());
                lock(&files.bad_chunks).insert((planned.part, planned.position), found);
                return Ok(None);
            }
        };

        if let Some((start, end)) = times {
            batch.retain(|batch, row| {
                let (start, end) = (batch.columns[start][row], batch.columns[end][row]);
                self.window
                    .overlaps(start, if wanted.wants_durations() { start + end } else { end })
            });
        }
        if let Some(column) = device {
            batch.retain(|batch, row| selection.has_device(batch.get(column, row)));
        }
        if let Some(column) = self.unless {
            let flags = std::mem::take(&mut batch.columns[column]);
            if flags.contains(&1) {
                batch.retain(|_, row| flags[row] != 1);
            }
        }
        if let Some(keep) = &self.filter {
            batch.retain(&**keep);
        }
        Ok((batch.rows > 0).then_some(batch))
    }

    /// Visits the batches on all threads, in no order. Each thread has its own accumulator.
    pub fn fold<A: Send>(
        &self,
        new: impl Fn() -> A + Sync,
        add: impl Fn(&mut A, &Batch) + Sync,
        merge: impl Fn(&mut A, A),
    ) -> Result<A> {
        let plan = self.start();
        let next = AtomicUsize::new(0);
        let work = |_| {
            let mut total = new();
            while let Some(planned) = plan.get(next.fetch_add(1, Relaxed)) {
                if let Some(batch) = self.read(planned)? {
                    add(&mut total, &batch);
                }
                while self.trace.files.read_ahead.run_one() {
                    self.trace.control.check()?;
                }
            }
            Ok(total)
        };
        let threads = rayon::current_num_threads().min(plan.len());
        let totals: Vec<A> = (0..threads).into_par_iter().map(work).collect::<Result<_>>()?;
        let merged = totals.into_iter().reduce(|mut total, other| {
            merge(&mut total, other);
            total
        });
        Ok(merged.unwrap_or_else(new))
    }

    /// The exact number of rows. It verifies every chunk, but decodes next to nothing.
    pub fn count(&self) -> Result<u64> {
        self.fold(|| 0, |total, batch| *total += batch.rows as u64, |total, other| *total += other)
    }

    /// The batches by rank, then in the order of the files, decoded ahead on other threads.
    pub fn batches(self) -> Batches<Batch> {
        self.map(|batch| batch)
    }

    /// Like `batches`, with `work` done on each by the thread that decoded it.
    pub fn map<T: Send + 'static>(
        self,
        work: impl Fn(Batch) -> T + Send + Sync + 'static,
    ) -> Batches<T> {
        let (plan, jobs) = (self.start(), self.trace.files.read_ahead.clone());
        Batches::new(plan, jobs, move |planned| Ok(self.read(planned)?.map(&work)))
    }

    /// One rank's rows in the order of their start, with ties in the order of the files.
    /// It holds only the chunks that overlap in time.
    pub fn ordered(self, rank: i64) -> Ordered {
        Ordered::new(Scan { wanted: self.wanted.with(0), ..self }.rank(rank))
    }
}
