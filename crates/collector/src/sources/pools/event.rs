//! What the job's threads hand to the writer thread.

use gpuscope_format::StrId;

use crate::stacks::StackId;

/// An index into the inbox's names.
pub type Name = u32;

/// The name of PyTorch's layer, whose events give only requested sizes.
pub const PYTORCH: Name = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Alloc,
    Free,
    FreeRequested,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Oom,
}

impl Action {
    /// Whether it takes memory, or tries to. Only these have stacks.
    pub fn takes(self) -> bool {
        matches!(self, Self::Alloc | Self::SegmentAlloc | Self::SegmentMap | Self::Oom)
    }
}

#[derive(Clone, Copy)]
pub struct Memory {
    pub time_ns: i64,
    pub action: Action,
    pub layer: Name,
    pub device: i32,
    /// For PyTorch's `Oom`, the device's free bytes.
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
    Diagnostic {
        severity: StrId,
        code: Box<str>,
        message: Box<str>,
    },
}
