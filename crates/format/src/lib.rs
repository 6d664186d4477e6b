//! The gpuscope trace file: append-only chunks of columns, readable after a kill.
//!
//! `docs/internals/format.md` is the specification. This crate knows no CUDA and no analysis.

#![forbid(unsafe_code)]

mod batch;
mod cell;
mod chunk;
mod codec;
mod columns;
mod error;
mod index;
pub mod limits;
pub mod marks;
pub mod schema;
mod secrets;
mod strings;
mod table;
pub mod word;
mod writer;

pub use batch::Batch;
pub use cell::{Cell, Kind, NULL, StrId};
pub use chunk::{Content, Header, MAGIC, VERSION};
pub use codec::Compression;
pub use columns::{EncodedChunk, Projection, decode_rows};
pub use error::{Corrupt, OpenError};
pub use index::{Chunk, Gap, Index, Source};
pub use secrets::{MASKED, is_secret, mask_secrets};
pub use strings::decode_strings;
pub use table::{Column, ColumnInfo, Record, Table, Timing};
pub use writer::Writer;
