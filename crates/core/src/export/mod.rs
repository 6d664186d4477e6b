//! Writes traces in other tools' formats.

mod folded;
mod perfetto;

pub use self::folded::time_stacks;
pub use self::perfetto::write_perfetto;
