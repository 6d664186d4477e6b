//! What the job's threads hand to the writer thread.

use gpuscope_format::{StrId, word};

use crate::stacks::StackId;

/// An index into the inbox's names.
pub type Name = u32;

/// The name of PyTorch's layer, whose events give only requested sizes.
pub const PYTORCH: Name = 0;

/// Only an action that takes memory, or tries to, has a stack.
pub fn has_stack(action: StrId) -> bool {
    matches!(action, word::ALLOC | word::SEGMENT_ALLOC | word::SEGMENT_MAP | word::OOM)
}

#[derive(Clone, Copy)]
pub struct Memory {
    pub time_ns: i64,
    pub action: StrId,
    pub layer: Name,
    pub device: i32,
    /// For PyTorch's `OOM`, the device's free bytes.
    pub address: u64,
    /// Zero where the writer thread is to work it out.
    pub size: u64,
    pub requested: u64,
    pub stream: u64,
    /// Zero in a default pool.
    pub pool: u32,
    pub stack: Option<StackId>,
    /// Zero for what is older than the recording.
    pub thread: i32,
}

pub enum Event {
    Memory(Memory),
    /// The text of the next name.
    Name(Box<str>),
    Metadata {
        key: Box<str>,
        value: Box<str>,
        device: Option<i32>,
        layer: Option<Name>,
    },
}
