//! Buffers rows, and appends them to a stream as chunks.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::batch::Batch;
use crate::cell::StrId;
use crate::chunk::{Content, Header, MAGIC, VERSION};
use crate::codec::Compression;
use crate::columns::EncodedChunk;
use crate::schema::{self, diagnostics, metadata, stacks};
use crate::strings::Dictionary;
use crate::table::{Record, Table};
use crate::{limits, word};

/// With many ranks in one file, everything is sealed once this many rows wait.
const BUFFERED_ROWS: usize = 8 * limits::CHUNK_ROWS;

/// Adding rows never fails. The first I/O error stops all writing, and `flush` and `finish`
/// return it, so that hot loops need no error handling.
pub struct Writer<W: Write> {
    out: W,
    compression: Compression,
    sorted: bool,
    dictionary: Dictionary,
    /// The last string chunk. It is written a second time, further on, because every later
    /// chunk depends on it.
    echo: Option<Vec<u8>>,
    /// The open batches of the current rank, by table.
    batches: Vec<Batch>,
    parked: BTreeMap<Option<i64>, Vec<Batch>>,
    buffered_rows: usize,
    bad_times: i64,
    /// The first and last time that each rank's sealed rows hold.
    spans: BTreeMap<Option<i64>, (i64, i64)>,
    error: Option<io::Error>,
}

fn empty_batches(rank: Option<i64>) -> Vec<Batch> {
    schema::ALL.iter().map(|table| Batch::new(table, rank)).collect()
}

fn slot(table: &Table) -> usize {
    usize::from(table.id) - 1
}

impl<W: Write> Writer<W> {
    pub fn new(out: W, compression: Compression) -> Self {
        let mut writer = Writer {
            out,
            compression,
            sorted: false,
            dictionary: Dictionary::new(),
            echo: None,
            batches: empty_batches(None),
            parked: BTreeMap::new(),
            buffered_rows: 0,
            bad_times: 0,
            spans: BTreeMap::new(),
            error: None,
        };
        writer.write(&[&MAGIC[..], &VERSION.to_le_bytes()].concat());
        writer
    }

    /// Orders each chunk's rows by time before sealing it, which makes a jumbled stream smaller.
    pub fn sorted(self) -> Self {
        Writer { sorted: true, ..self }
    }

    /// Sets the rank of the rows that follow, from 0 to `i32::MAX`. With none, a reader picks one.
    pub fn set_rank(&mut self, rank: Option<i64>) {
        let current = self.batches[0].rank;
        if rank != current {
            let next = self.parked.remove(&rank).unwrap_or_else(|| empty_batches(rank));
            self.parked.insert(current, std::mem::replace(&mut self.batches, next));
        }
    }

    /// The id of a string, good for the life of this writer. A word gets its fixed id.
    #[inline]
    pub fn intern(&mut self, text: &str) -> StrId {
        let id = self.dictionary.intern(text);
        if self.dictionary.is_full() {
            self.seal_strings();
        }
        id
    }

    /// Adds a row. One that ends before it starts, or whose time is over the limit, is
    /// left out and counted in `diagnostics`.
    #[inline]
    pub fn push<R: Record>(&mut self, row: R) {
        let batch = &mut self.batches[slot(R::TABLE)];
        batch.push(&row);
        self.buffered_rows += 1;
        if batch.rows == limits::CHUNK_ROWS {
            self.seal(slot(R::TABLE));
        } else if self.buffered_rows >= BUFFERED_ROWS {
            self.seal_all();
        }
    }

    /// Adds the rows of a batch under its own rank. Columns that it lacks are null.
    pub fn push_batch(&mut self, mut batch: Batch) {
        self.set_rank(batch.rank);
        let slot = slot(batch.table);
        for cells in &mut batch.columns {
            cells.resize(batch.rows, crate::NULL);
        }
        let mut done = 0;
        while done < batch.rows {
            let open = &mut self.batches[slot];
            let count = (limits::CHUNK_ROWS - open.rows).min(batch.rows - done);
            for (cells, more) in open.columns.iter_mut().zip(&batch.columns) {
                cells.extend_from_slice(&more[done..done + count]);
            }
            open.rows += count;
            self.buffered_rows += count;
            done += count;
            if open.rows == limits::CHUNK_ROWS {
                self.seal(slot);
            }
        }
        if self.buffered_rows >= BUFFERED_ROWS {
            self.seal_all();
        }
    }

    /// Appends a chunk that was encoded elsewhere, with ids from this writer's `intern`.
    pub fn push_chunk(&mut self, chunk: &EncodedChunk) {
        self.seal_strings();
        self.write(&chunk.0);
    }

    /// Adds a fact about the whole process to `metadata`.
    pub fn metadata(&mut self, key: &str, value: &str) {
        let (key, value) = (self.intern(key), Some(self.intern(value)));
        self.push(metadata::Row { key, value, ..Default::default() });
    }

    /// Adds a row to `diagnostics`. Readers add up the counts of equal rows.
    pub fn diagnostic(&mut self, severity: StrId, code: &str, count: i64, message: &str) {
        let (code, message) = (self.intern(code), self.intern(message));
        self.push(diagnostics::Row { severity, code, count, message });
    }

    /// Adds a row to `coverage` for each rank, from its first event so far to its last.
    pub fn add_coverage(&mut self) {
        self.seal_all();
        for (rank, (start_ns, end_ns)) in std::mem::take(&mut self.spans) {
            self.set_rank(rank);
            self.push(schema::coverage::Row { start_ns, end_ns });
        }
    }

    /// The error that stopped the writing, if there was one.
    pub fn status(&self) -> io::Result<()> {
        match &self.error {
            Some(error) => Err(io::Error::new(error.kind(), error.to_string())),
            None => Ok(()),
        }
    }

    /// Seals every open chunk, so that all rows so far survive a kill.
    pub fn flush(&mut self) -> io::Result<()> {
        self.seal_all();
        self.report_losses();
        self.seal_all();
        self.write_echo();
        self.status()?;
        self.out.flush()
    }

    /// Flushes, and marks the file as complete.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        self.out.write_all(&Header::frame(Content::End, None, 0, (0, 0), &[]))?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn report_losses(&mut self) {
        if let count @ 1.. = std::mem::take(&mut self.bad_times) {
            let message = "events that end before they start, or whose time is missing or \
                           beyond 2^62 ns, were skipped";
            self.diagnostic(word::WARNING, "bad-time", count, message);
        }
        if let count @ 1.. = std::mem::take(&mut self.dictionary.over_limit) {
            let message = "strings over 1 MiB were cut, or those beyond 33 million left unnamed";
            self.diagnostic(word::WARNING, "string-limit", count as i64, message);
        }
    }

    fn seal_all(&mut self) {
        let current = self.batches[0].rank;
        let others: Vec<_> = self.parked.keys().copied().collect();
        for rank in others.into_iter().chain([current]) {
            self.set_rank(rank);
            (0..self.batches.len()).for_each(|slot| self.seal(slot));
        }
        self.parked.clear();
    }

    fn seal(&mut self, index: usize) {
        if self.batches[index].rows == 0 {
            return;
        }
        let Batch { table, rank, rows, .. } = self.batches[index];
        if table.column("stack").is_some() && table != stacks::TABLE {
            self.seal(slot(stacks::TABLE));
        }
        let mut batch = std::mem::replace(&mut self.batches[index], Batch::new(table, rank));
        self.buffered_rows -= rows;
        if let Some((start, end)) = table.time_columns() {
            batch.retain(|batch, row| {
                let (start, end) = (batch.columns[start][row], batch.columns[end][row]);
                -limits::TIME_NS <= start && start <= end && end <= limits::TIME_NS
            });
            self.bad_times += (rows - batch.rows) as i64;
        }
        if let Some((start, end)) = batch.span() {
            let span = self.spans.entry(rank).or_insert((start, end));
            *span = (span.0.min(start), span.1.max(end));
        }
        if self.sorted {
            batch.sort_by_time();
        }
        if batch.rows > 0 && self.error.is_none() {
            self.push_chunk(&EncodedChunk::new(&batch, self.compression));
        }
        // Keep the allocations: the next chunk will be about as large.
        batch.columns.iter_mut().for_each(Vec::clear);
        self.batches[index].columns = batch.columns;
    }

    fn seal_strings(&mut self) {
        if let Some(chunk) = self.dictionary.seal(self.compression) {
            self.write(&chunk);
            self.write_echo();
            self.echo = (self.compression == Compression::Small).then_some(chunk);
        }
    }

    fn write_echo(&mut self) {
        if let Some(chunk) = self.echo.take() {
            self.write(&chunk);
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        if self.error.is_none() {
            self.error = self.out.write_all(bytes).err();
        }
    }
}
