//! Writes a new file. The Python package decides what it may replace, and moves it into place.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use crate::{Error, Result};

/// Runs `write` on a file that it creates at `path`, where there must be none.
pub fn write_file(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
) -> Result<()> {
    let file = File::create_new(path).map_err(|error| Error::write(path, error))?;
    let mut out = BufWriter::with_capacity(1 << 20, &file);
    write(&mut out)?;
    out.flush().map_err(|error| Error::write(path, error))
}
