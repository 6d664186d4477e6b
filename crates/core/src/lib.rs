//! Importers and analyses. Importers fill the tables of `gpuscope_format::schema`,
//! and analyses see only those tables, through [`Trace::scan`].

#![forbid(unsafe_code)]

pub mod analysis;
pub mod cache;
mod control;
mod demangle;
mod diagnostics;
mod error;
pub mod export;
mod frame;
pub mod import;
pub mod model;
mod output;
mod sink;
mod strings;
pub mod threads;
mod trace;
pub mod view;

pub use control::Control;
pub use error::{Error, Result};
pub use frame::{Frame, Values};
pub use output::write_file;
pub use sink::Sink;
use strings::grown;
pub use strings::{ByName, Strings};
pub use trace::{Batches, Ordered, Part, Rows, Scan, Selection, Trace, Window};
