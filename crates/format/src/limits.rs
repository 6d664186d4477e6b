//! The largest things that a file may hold. Readers check each before they allocate.

/// Rows in a chunk.
pub const CHUNK_ROWS: usize = 1 << 16;
/// Bytes in the body of a chunk, and in the text of a string chunk.
pub const CHUNK_BYTES: usize = 64 << 20;
/// Bytes in one string.
pub const STRING_BYTES: usize = 1 << 20;
/// Strings in a file.
pub const STRINGS: u32 = 1 << 25;
/// Bytes in all the distinct strings of a trace.
pub const TEXT_BYTES: usize = 1 << 30;
/// The size of a time, so that the difference of any two fits an `i64`. It is the year 2116.
pub const TIME_NS: i64 = (1 << 62) - 1;
