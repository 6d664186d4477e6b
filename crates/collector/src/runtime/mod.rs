//! What every source needs: the clock, the options, the log, the queue and the writer.

pub mod between;
pub mod destination;
pub mod dynamic;
pub mod elf;
pub mod keep;
pub mod log;
pub mod options;
pub mod os;
pub mod output;
pub mod peek;
pub mod queue;
pub mod redirect;
pub mod traced;
pub mod window;
pub mod writer;
