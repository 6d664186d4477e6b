//! Where the memory went.

use crate::{Result, Trace};

/// Notes on the trace whatever the memory analyses have to skip or assume.
pub(super) fn audit(_trace: &Trace) -> Result<()> {
    Ok(())
}
