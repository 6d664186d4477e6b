//! The state of a process's memory, as its events change it. Every memory analysis walks it.

mod block;
mod checkpoint_blocks;
mod device_usage;
mod event;
mod history;
mod layout;
mod pool_state;
mod walk;

pub use self::block::{Block, Levels};
pub use self::device_usage::{DeviceUsage, Ledger};
pub use self::event::Event;
pub use self::history::{BLOCK_COLUMNS, History};
pub use self::layout::{AddressSpan, Region};
pub use self::pool_state::PoolState;
pub use self::walk::{Moment, Observer, Walk, main_pools};
