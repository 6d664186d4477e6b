//! Merges the chunks of one rank into a stream that is ordered by time.

use std::marker::PhantomData;

use gpuscope_format::{Batch, Record};

use super::scan::Planned;
use super::{Batches, Scan};
use crate::Result;

/// A chunk's place in the files. It settles ties in time.
type Origin = (usize, usize);

/// A sorted chunk, of which the rows before `given` are already handed out.
struct Run {
    origin: Origin,
    batch: Batch,
    given: usize,
}

/// Batches whose rows, taken end to end, never go back in time.
pub struct Ordered {
    chunks: Batches<Batch>,
    /// The chunks still to come, by their earliest start.
    coming: std::iter::Peekable<std::vec::IntoIter<Planned>>,
    open: Vec<Run>,
}

impl Ordered {
    pub(super) fn new(scan: Scan) -> Ordered {
        assert!(scan.table.time_columns().is_some(), "{} has no times", scan.table.name);
        let (mut plan, jobs) = (scan.start(), scan.trace.files.read_ahead.clone());
        plan.sort_by_key(|chunk| chunk.earliest_ns);
        let read = move |planned: &Planned| {
            let mut batch = scan.read(planned)?;
            batch.iter_mut().for_each(Batch::sort_by_time);
            Ok(batch)
        };
        let coming = plan.clone().into_iter().peekable();
        Ordered { chunks: Batches::new(plan, jobs, read), coming, open: Vec::new() }
    }

    /// The same rows, one at a time, for merging several tables.
    pub fn rows<R: Record>(self) -> Rows<R> {
        let batch = Batch::new(R::TABLE, None);
        Rows { batches: self, batch, row: 0, record: PhantomData }
    }

    /// Takes out the rows that no chunk still to come can precede.
    fn release(&mut self) -> Option<Batch> {
        let horizon = self.coming.peek().map(|next| (next.earliest_ns, (next.part, next.position)));
        // Going no further than the first run to end leaves the others' bulk with nothing to merge.
        let last = |run: &Run| (run.batch.columns[0][run.batch.rows - 1], run.origin);
        let first_end = self.open.iter().map(last).min()?;
        let (mut out, mut mixed) = (None::<Batch>, false);
        for run in &mut self.open {
            let starts = &run.batch.columns[0][run.given..];
            let is_safe = |key| key <= first_end && horizon.is_none_or(|horizon| key < horizon);
            let safe = |&start: &i64| is_safe((start, run.origin));
            let (from, to) = (run.given, run.given + starts.partition_point(safe));
            let piece = match (from, to) {
                _ if from == to => continue,
                (0, _) if to * 2 >= run.batch.rows => {
                    let rest = run.batch.split_off(to);
                    std::mem::replace(&mut run.batch, rest)
                }
                _ => {
                    run.given = to;
                    run.batch.slice(from..to)
                }
            };
            mixed = out.is_some();
            match &mut out {
                Some(out) => out.append(piece),
                None => out = Some(piece),
            }
        }
        self.open.retain(|run| run.given < run.batch.rows);
        out.iter_mut().filter(|_| mixed).for_each(Batch::sort_by_time);
        out
    }
}

impl Iterator for Ordered {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        loop {
            if let Some(batch) = self.release() {
                return Some(Ok(batch));
            }
            let planned = self.coming.next()?;
            match self.chunks.next_chunk()? {
                Ok(Some(batch)) => {
                    let origin = (planned.part, planned.position);
                    let at = self.open.partition_point(|run| run.origin < origin);
                    self.open.insert(at, Run { origin, batch, given: 0 });
                }
                Ok(None) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

/// A cursor over ordered rows.
pub struct Rows<R> {
    batches: Ordered,
    batch: Batch,
    row: usize,
    record: PhantomData<R>,
}

// Inlined into its caller, a row costs only the fields that the caller uses.
impl<R: Record> Rows<R> {
    #[cold]
    fn refill(&mut self) -> Result<()> {
        if let Some(next) = self.batches.next() {
            (self.batch, self.row) = (next?, 0);
        }
        Ok(())
    }

    /// When the next row starts, or `None` at the end.
    #[inline(always)]
    pub fn next_start(&mut self) -> Result<Option<i64>> {
        if let Some(&start_ns) = self.batch.columns[0].get(self.row) {
            return Ok(Some(start_ns));
        }
        if self.batches.coming.len() + self.batches.open.len() > 0 {
            self.refill()?;
        }
        Ok(self.batch.columns[0].get(self.row).copied())
    }

    /// Up to `most` of the next rows that start at or before `time_ns`, as far as one batch goes.
    #[inline(always)]
    pub fn take_until(&mut self, time_ns: i64, most: usize) -> Result<impl Iterator<Item = R>> {
        self.next_start()?;
        let (batch, first) = (&self.batch, self.row);
        let starts = &batch.columns[0][first..batch.rows.min(first + most)];
        self.row += starts.partition_point(|&start| start <= time_ns);
        Ok(R::read_all(batch, first..self.row))
    }

    /// The next row, if it starts at or before `time_ns`.
    #[inline(always)]
    pub fn next_until(&mut self, time_ns: i64) -> Result<Option<R>> {
        if self.next_start()?.is_none_or(|start| start > time_ns) {
            return Ok(None);
        }
        self.row += 1;
        Ok(Some(R::read(&self.batch, self.row - 1)))
    }
}
