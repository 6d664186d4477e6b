//! Where the energy went.

use crate::{Result, Trace};

/// Notes on the trace whatever the energy analyses have to skip or assume.
pub(super) fn audit(_trace: &Trace) -> Result<()> {
    Ok(())
}
