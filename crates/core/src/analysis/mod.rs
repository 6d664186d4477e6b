//! Analyses. Each sees only tables, and streams over them in bounded memory.

pub mod energy;
pub mod host;
pub mod memory;
pub mod operators;
mod pass;
pub mod predict;
pub mod ranks;
pub mod time;
pub mod waste;

use gpuscope_format::schema;

use crate::{Frame, Result, Trace};

/// All diagnostics, whichever analyses have run: it verifies every selected chunk,
/// and has the analyses look for what they would have to skip or assume.
pub fn diagnostics(trace: &Trace) -> Result<Frame> {
    trace.cached("audit", || {
        schema::ALL.iter().try_for_each(|table| trace.scan(table, &[]).count().map(drop))?;
        pass::ranks(trace)?;
        memory::audit(trace)?;
        energy::audit(trace)
    })?;
    trace.diagnostics_so_far()
}
