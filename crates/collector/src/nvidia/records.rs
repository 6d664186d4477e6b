//! The activity records that we read.
//!
//! Each release of CUPTI renames some of these and adds fields at their end. The fields below
//! have kept their offsets from 12.0 to 13.5, which `tests/test_standin_layouts.py` checks.

pub mod kind {
    pub const MEMCPY: u32 = 1;
    pub const MEMSET: u32 = 2;
    /// It would make the GPU run one kernel at a time.
    pub const KERNEL: u32 = 3;
    pub const DRIVER: u32 = 4;
    pub const RUNTIME: u32 = 5;
    pub const CONTEXT: u32 = 9;
    pub const CONCURRENT_KERNEL: u32 = 10;
    pub const MEMCPY_PEER: u32 = 22;
    pub const MEMORY: u32 = 49;
    pub const MEMORY_POOL: u32 = 50;
}

pub mod memory_kind {
    pub const UNKNOWN: u32 = 0;
    pub const PAGEABLE: u32 = 1;
    pub const PINNED: u32 = 2;
    pub const DEVICE_STATIC: u32 = 6;
    pub const MANAGED_STATIC: u32 = 7;
}

pub mod prefer {
    pub const SHARED: u8 = 1;
    pub const L1: u8 = 2;
    pub const EQUAL: u8 = 3;
}

pub const ALLOCATION: u32 = 1;
pub const RELEASE: u32 = 2;
pub const POOL_LOCAL: u32 = 1;
pub const POOL_DESTROYED: u32 = 2;

/// Declares a view of a record, with a method that reads each field at its offset.
macro_rules! records {
    ($($record:ident { $($field:ident: $type:ty = $offset:literal,)* })*) => {$(
        #[derive(Clone, Copy)]
        pub struct $record<'a>(pub &'a [u8]);

        impl $record<'_> {$(
            /// `None` if the buffer ends before the field does.
            #[inline]
            pub fn $field(self) -> Option<$type> {
                Some(<$type>::from_ne_bytes(*self.0.get($offset..)?.first_chunk()?))
            }
        )*}
    )*};
}

records! {
    Any { kind: u32 = 0, }
    Kernel {
        cache_config: u8 = 4,
        registers: u16 = 6,
        start: i64 = 16,
        end: i64 = 24,
        device: u32 = 40,
        stream: u32 = 48,
        grid_x: i32 = 52,
        grid_y: i32 = 56,
        grid_z: i32 = 60,
        block_x: i32 = 64,
        block_y: i32 = 68,
        block_z: i32 = 72,
        static_shared: i32 = 76,
        dynamic_shared: i32 = 80,
        correlation: u32 = 92,
        name: usize = 104,
        has_carveout: u8 = 137,
        carveout: u8 = 138,
        node: i64 = 144,
        graph: u32 = 156,
    }
    // A copy and a memset have these in common, apart from the first three.
    Transfer {
        direction: u8 = 4,
        source_kind: u8 = 5,
        target_kind: u8 = 6,
        bytes: i64 = 8,
        start: i64 = 16,
        end: i64 = 24,
        device: u32 = 32,
        stream: u32 = 40,
        correlation: u32 = 44,
        node: i64 = 64,
        graph: u32 = 72,
    }
    PeerTransfer {
        correlation: u32 = 60,
        node: i64 = 72,
        graph: u32 = 80,
    }
    Call {
        id: u32 = 4,
        start: i64 = 8,
        end: i64 = 16,
        thread: u32 = 28,
        correlation: u32 = 32,
    }
    Memory {
        operation: u32 = 4,
        memory_kind: u32 = 8,
        correlation: u32 = 12,
        address: i64 = 16,
        bytes: i64 = 24,
        time: i64 = 32,
        device: u32 = 52,
        stream: u32 = 60,
        is_async: u32 = 72,
        pool_type: u32 = 80,
        pool_address: i64 = 88,
        pool_bytes: i64 = 104,
        // From 12.6.
        source: usize = 120,
    }
    Pool {
        operation: u32 = 4,
        pool_type: u32 = 8,
        correlation: u32 = 12,
        device: u32 = 20,
        address: i64 = 32,
        bytes: i64 = 40,
        time: i64 = 56,
    }
}
