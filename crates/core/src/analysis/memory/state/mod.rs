//! The state of a process's memory, as its events change it. Every memory analysis walks it.

mod event;
mod gauge;
mod history;
mod layout;
mod parts;
mod slots;
mod space;
mod stays;
mod stored;
mod walk;

pub use self::event::Event;
pub use self::gauge::{Gauge, Ledger};
pub use self::history::{BLOCK_COLUMNS, History};
pub use self::layout::{Region, Span};
pub use self::parts::{Block, Levels};
pub use self::space::Space;
pub use self::walk::{Moment, Observer, Walk, main_spaces};
