//! What can go wrong in reading, sorted by what the caller should do.

use std::io;

/// Nothing can be read: give up on the file.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the file is empty")]
    Empty,
    #[error("it is not a gpuscope trace")]
    Foreign,
    #[error("the file is cut off after {0} bytes, before its first chunk ends")]
    Cut(u64),
    #[error("the file is damaged: none of its chunks is intact")]
    Ruined,
    #[error(
        "it has format version {found}, and this gpuscope reads up to version {supported}: \
         upgrade gpuscope"
    )]
    Newer { found: u32, supported: u32 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// One chunk cannot be read: skip it, say so, and go on.
#[derive(Debug, thiserror::Error)]
pub enum Corrupt {
    #[error("its checksum is {found:08x}, not {expected:08x}")]
    Checksum { expected: u32, found: u32 },
    #[error("{0}")]
    Layout(&'static str),
    #[error("a column does not decompress: {0}")]
    Codec(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}
