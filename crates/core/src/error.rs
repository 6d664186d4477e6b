//! Failures that a user can cause. Each becomes a subclass of `GpuscopeError` in Python.

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// An input is absent, foreign or too damaged to use.
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: String },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: String },
    /// The trace lacks what an analysis needs. The message says how to record it.
    #[error("{0}")]
    MissingData(String),
    /// An argument or a setting makes no sense.
    #[error("{0}")]
    Usage(String),
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub fn read(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Error::Read { path: path.as_ref().into(), cause: without_errno(cause) }
    }

    pub fn write(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Error::Write { path: path.as_ref().into(), cause: without_errno(cause) }
    }
}

/// `io::Error` ends its text with a number that tells a user nothing more.
fn without_errno(cause: impl Display) -> String {
    let mut text = cause.to_string();
    text.truncate(text.rfind(" (os error ").unwrap_or(text.len()));
    text
}
