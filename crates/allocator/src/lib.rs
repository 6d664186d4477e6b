//! The rules of caching GPU allocators, with no I/O.
//!
//! [`Sizer`] recovers block sizes from PyTorch's history. An [`Allocator`] replays requests
//! under the rules of PyTorch, cub or CMSSW, as a [`Config`] chooses.

#![forbid(unsafe_code)]

mod binned;
mod config;
mod model;
mod options;
mod pytorch;
mod segments;
mod settings;
mod sizer;

pub use binned::{Binned, Bins};
pub use config::Config;
pub use model::{Allocator, BlockId, Change, Limits, Request, SegmentEvent, Usage};
pub use options::SettingsError;
pub use pytorch::{Caching, Ties};
pub use segments::{Segment, Segments};
pub use settings::{MIB, SMALL_SEGMENT, Settings};
pub use sizer::Sizer;
