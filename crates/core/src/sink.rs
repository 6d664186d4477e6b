//! Where importers put their rows.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpuscope_format::{Compression, Source, StrId, Writer};
use tempfile::{SpooledData, SpooledTempFile};

use crate::diagnostics::{Diagnostic, Diagnostics};
use crate::{Error, Part, Result};

/// Beyond this an import moves to an unnamed file in the temporary folder.
const IN_MEMORY_BYTES: usize = 16 << 20;

/// A [`Writer`] on scratch storage: use its `intern`, `push`, `metadata` and `set_rank`.
///
/// An import is thereby a native trace, and its size does not decide how much memory it needs.
pub struct Sink {
    writer: Writer<SpooledTempFile>,
    path: PathBuf,
    /// They are written last, for the whole input.
    pub(crate) notes: Diagnostics,
    /// The rank of the rows that were pushed without one. It may be set at any time.
    pub default_rank: Option<i64>,
    /// Added to every time. It may be set at any time.
    pub time_offset_ns: i64,
}

impl Sink {
    /// `path` names the input in messages.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Sink {
            writer: Writer::new(SpooledTempFile::new(IN_MEMORY_BYTES), Compression::Fast),
            path: path.into(),
            notes: Diagnostics::default(),
            default_rank: None,
            time_offset_ns: 0,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// An error that names the input.
    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::read(&self.path, cause)
    }

    /// Counts something lost, skipped, repaired or assumed.
    pub fn note(&mut self, severity: StrId, code: &str, count: i64, message: impl Into<String>) {
        if count > 0 {
            self.notes.add(Diagnostic::new(severity, None, code, message), count);
        }
    }

    pub fn finish(self) -> Result<Part> {
        let path = self.path.clone();
        self.seal()?.into_part(path)
    }

    pub(crate) fn seal(mut self) -> Result<Scratch> {
        self.writer.set_rank(None);
        for (note, count) in self.notes.iter() {
            self.writer.diagnostic(note.severity, &note.code, count, &note.message);
        }
        let scratch = self.writer.finish().map_err(|error| {
            let folder = std::env::temp_dir();
            Error::write(folder, format!("{}: set TMPDIR to a folder with room", error.kind()))
        })?;
        let bytes: Arc<dyn Source> = match scratch.into_inner() {
            SpooledData::InMemory(bytes) => Arc::new(bytes.into_inner()),
            SpooledData::OnDisk(file) => Arc::new(file),
        };
        Ok(Scratch { bytes, default_rank: self.default_rank, time_offset_ns: self.time_offset_ns })
    }
}

/// A finished import: a native trace, and the rank and time offset of its rows.
pub(crate) struct Scratch {
    pub bytes: Arc<dyn Source>,
    pub default_rank: Option<i64>,
    pub time_offset_ns: i64,
}

impl Scratch {
    pub fn into_part(self, path: PathBuf) -> Result<Part> {
        Part::new(path, self.bytes)?.with_defaults(self.default_rank, self.time_offset_ns)
    }
}

impl Deref for Sink {
    type Target = Writer<SpooledTempFile>;

    fn deref(&self) -> &Self::Target {
        &self.writer
    }
}

impl DerefMut for Sink {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.writer
    }
}
