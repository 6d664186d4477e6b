//! The rules of caching GPU allocators, with no I/O.

#![forbid(unsafe_code)]

mod options;
mod settings;
mod sizer;

pub use options::SettingsError;
pub use settings::{MIB, Settings};
pub use sizer::Sizer;
