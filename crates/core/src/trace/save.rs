//! Writes the selected rows of a trace as one native file.

use std::io::Write;
use std::path::Path;

use gpuscope_format::schema::{self, accesses, memory_events, operations};
use gpuscope_format::{Batch, Cell, Compression, EncodedChunk, Kind, NULL, StrId, Writer, limits};
use rayon::prelude::*;

use super::Trace;
use crate::{Error, Result, Strings, write_file};

impl Trace {
    /// Saves the selection. With a time window, the memory events and accesses before it are kept
    /// too, since they decide what is live in it, and whether that was used.
    pub fn save(&self, path: &Path) -> Result<()> {
        write_file(path, |out| {
            let ids = vec![None; self.strings().iter().len()];
            let mut saver =
                Saver { writer: Writer::new(out, Compression::Small), ids, waiting: Vec::new() };
            for &table in schema::ALL {
                for rank in self.ranks() {
                    let mut scan = self.scan_all(table).rank(rank).stored();
                    if [memory_events::TABLE, operations::TABLE, accesses::TABLE].contains(&table) {
                        scan = scan.window(self.window().with_history());
                    }
                    let mut open = Batch::new(table, Some(rank));
                    for batch in scan.batches() {
                        open.append(saver.translate(batch?, self.strings()));
                        if open.rows >= limits::CHUNK_ROWS {
                            let rest = open.split_off(limits::CHUNK_ROWS);
                            saver.push(std::mem::replace(&mut open, rest));
                        }
                        saver.writer.status().map_err(|error| Error::write(path, error))?;
                    }
                    saver.push(open);
                }
            }
            saver.encode();
            for (found, count) in self.file_diagnostics().select(self.selection()).iter() {
                saver.writer.set_rank(found.rank);
                saver.writer.diagnostic(found.severity, &found.code, count, &found.message);
            }
            saver.writer.finish().map(drop).map_err(|error| Error::write(path, error))
        })
    }
}

struct Saver<W: Write> {
    writer: Writer<W>,
    /// The file's id for each of the trace's. A string that no saved row uses is left out.
    ids: Vec<Option<StrId>>,
    waiting: Vec<Batch>,
}

impl<W: Write> Saver<W> {
    fn translate(&mut self, mut batch: Batch, strings: &Strings) -> Batch {
        for (info, cells) in batch.table.columns.iter().zip(&mut batch.columns) {
            if info.kind == Kind::Str {
                for cell in cells.iter_mut().filter(|cell| **cell != NULL) {
                    let intern = || self.writer.intern(strings.get(StrId::from_cell(*cell)));
                    *cell = self.ids[*cell as usize].get_or_insert_with(intern).to_cell();
                }
            }
        }
        batch
    }

    fn push(&mut self, batch: Batch) {
        if batch.rows > 0 {
            self.waiting.push(batch);
        }
        if self.waiting.len() >= 2 * rayon::current_num_threads() {
            self.encode();
        }
    }

    fn encode(&mut self) {
        let encode = |batch| EncodedChunk::new(&batch, Compression::Small);
        let chunks: Vec<_> = self.waiting.par_drain(..).map(encode).collect();
        chunks.iter().for_each(|chunk| self.writer.push_chunk(chunk));
    }
}
