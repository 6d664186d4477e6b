//! Puts what is wrong with a file into words.

use gpuscope_format::{Chunk, Content, Corrupt, VERSION, word};

use super::part::Part;
use crate::diagnostics::{Diagnostic, Diagnostics};

impl Part {
    /// The file's name without its folder: messages are saved with a trace, and then shared.
    pub(super) fn name(&self) -> String {
        self.path.file_name().unwrap_or(self.path.as_os_str()).to_string_lossy().into()
    }

    fn first_rank(&self) -> Option<i64> {
        self.assignments.values().map(|assigned| assigned.rank).min()
    }

    /// What the chunk headers alone show.
    pub(super) fn add_damage(&self, to: &mut Diagnostics) {
        let (index, name) = (&self.index, self.name());
        let mut add = |severity, code, count: u64, message: String| {
            let message = format!("{name} {message}");
            to.add(Diagnostic::new(severity, self.first_rank(), code, message), count as i64);
        };
        if index.version > VERSION {
            let message = format!(
                "has format version {}, and this gpuscope knows up to version {VERSION}. \
                 What it could understand was read: upgrade gpuscope to read it all",
                index.version
            );
            add(word::WARNING, "newer-version", 1, message);
        }
        let mut gaps = &index.gaps[..];
        if !index.finished {
            match gaps.split_last().filter(|(gap, _)| gap.offset + gap.bytes == index.bytes) {
                Some((tail, rest)) => {
                    gaps = rest;
                    let message = format!(
                        "is cut off: its last {} bytes are not a whole chunk. \
                         Everything before them was read",
                        tail.bytes
                    );
                    add(word::WARNING, "torn-tail", 1, message);
                }
                None => {
                    let message = "was not closed: its job was killed or still runs, \
                                   or the file is cut off. Everything in it was read";
                    add(word::WARNING, "unfinished", 1, message.into());
                }
            }
        }
        if let Some(first) = gaps.first() {
            let message = format!(
                "is corrupt: {} bytes that belong to no chunk were skipped, the first at offset {}",
                gaps.iter().map(|gap| gap.bytes).sum::<u64>(),
                first.offset
            );
            add(word::ERROR, "corrupt-bytes", gaps.len() as u64, message);
        }
        let unknown =
            index.chunks.iter().filter(|c| matches!(c.header.content, Content::Unknown(_)));
        if let rows @ 1.. = unknown.map(|chunk| u64::from(chunk.header.rows)).sum() {
            let message =
                "has rows in tables that this gpuscope does not know: upgrade to see them";
            add(word::WARNING, "unknown-table", rows, message.into());
        }
    }

    pub(super) fn bad_chunk(&self, chunk: &Chunk, cause: &Corrupt) -> Diagnostic {
        let Chunk { offset, header } = chunk;
        let loss = match header.content {
            Content::Rows(table) => format!("Its {} rows of {} are lost", header.rows, table.name),
            _ => "Any of its names that has no second copy shows as (unknown)".into(),
        };
        let message = format!(
            "{} is corrupt: the chunk at offset {offset} was skipped, because {cause}. {loss}",
            self.name()
        );
        let rank =
            self.assignments.get(&header.rank).map(|assigned| assigned.rank).or(self.first_rank());
        Diagnostic::new(word::ERROR, rank, "corrupt-chunk", message)
    }
}
