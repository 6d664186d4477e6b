//! What a job would need at another size, and how long its steps would take after a fix.

mod alignment;
mod allocations;
mod critical_path;
mod dependencies;
mod edits;
mod events;
mod graph;
mod what_if;

pub use self::alignment::{Allocation, align};
pub use self::allocations::replay_allocations;
pub use self::critical_path::critical_path;
pub use self::edits::Edit;
pub use self::what_if::what_if;
