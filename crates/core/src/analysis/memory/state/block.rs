//! What a pool is made of, and what it counts.

use gpuscope_format::NULL;
use serde::{Deserialize, Serialize};

/// A live allocation. Its cells are null where the event's were.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub address: i64,
    pub size: i64,
    pub requested: i64,
    pub start_ns: i64,
    pub stream: i64,
    pub pool: i64,
    pub stack: i64,
    pub thread: i64,
    /// A small number that no other live block of the pool has.
    pub slot: u32,
    /// The program let go of it, but another stream still uses it.
    pub pending: bool,
    /// It lies in no known segment, so it counts as reserved by itself.
    pub(super) unsegmented: bool,
    /// It took the address of a block whose free had not come yet.
    pub(super) reused_address: bool,
}

impl Block {
    #[inline]
    pub fn requested_or_size(&self) -> i64 {
        if self.requested == NULL { self.size } else { self.requested }
    }
}

/// The three figures of PyTorch's `memory_stats()`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Levels {
    pub requested: i64,
    pub allocated: i64,
    pub reserved: i64,
}

impl Levels {
    pub fn max(self, other: Levels) -> Levels {
        Levels {
            requested: self.requested.max(other.requested),
            allocated: self.allocated.max(other.allocated),
            reserved: self.reserved.max(other.reserved),
        }
    }
}

/// Counts of events that could not be taken as they came.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct AnomalyCounts {
    pub unmatched_frees: i64,
    pub reused_addresses: i64,
    pub unmatched_segments: i64,
    pub no_address: i64,
    pub no_size: i64,
    pub unknown_actions: i64,
}
