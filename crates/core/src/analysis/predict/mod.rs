//! What a job would need at another size, and how long its steps would take after a fix.

mod alignment;
mod allocations;
mod dependencies;
mod edits;
mod events;
mod graph;
mod sample;

pub use self::alignment::{Allocation, align};
pub use self::allocations::replay_allocations;
pub use self::edits::Edit;
pub use self::sample::{critical_path, what_if};
