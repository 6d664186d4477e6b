//! PyTorch memory snapshots.

use std::io::Read;

use crate::{Result, Sink};

/// Whether a file that starts with these bytes is a pickle.
pub fn sniff(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

pub fn import(_input: impl Read, sink: &mut Sink) -> Result<()> {
    Err(sink.error("this build cannot read memory snapshots"))
}
