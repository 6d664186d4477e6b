//! The allocator crate.
