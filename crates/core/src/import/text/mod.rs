//! What the importers of text tables share.

pub mod lines;
pub mod number;
pub mod table;
