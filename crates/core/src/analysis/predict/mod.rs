//! What a job would need at another size, and how long its steps would take after a fix.

mod alignment;
mod allocations;

pub use self::alignment::{Allocation, align};
pub use self::allocations::replay_allocations;
