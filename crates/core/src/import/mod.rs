//! Reads files of any known format into parts of a trace.

use std::path::Path;

use crate::{Control, Part, Result};

/// Opens a file, whose format is known by its content.
pub fn open(path: &Path, _control: &Control) -> Result<Part> {
    Part::open(path)
}
