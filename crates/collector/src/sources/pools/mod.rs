//! Blocks inside the memory pools of frameworks.
//!
//! The job's threads put raw events in the `inbox`, often while they hold an allocator's lock.
//! So nothing here waits for Python's lock, or for the disk. The writer thread makes the `rows`.

mod api;
mod event;
mod inbox;
mod late_hook_install;
mod rows;
mod small_blocks;
mod torch;

use super::Source;
use crate::runtime::writer::Drain;

pub struct Pools(());

impl Pools {
    pub fn start() -> Pools {
        late_hook_install::schedule();
        Pools(())
    }
}

impl Source for Pools {
    fn drain(&self) -> Option<Drain> {
        let mut rows = rows::RowBuilder::default();
        Some(Box::new(move |out, _| rows.drain(out)))
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        inbox::visit(std::mem::take);
    }
}
