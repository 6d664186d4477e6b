//! The format crate.
