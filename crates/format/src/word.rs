//! The fixed vocabulary: strings whose ids are the same in every file, and are never written.
//!
//! A word's id is its position. Add at the end, and never reorder or remove.

use crate::cell::StrId;

/// Ids below this belong to the vocabulary. A file's own strings start here.
pub const RESERVED: u32 = 256;

macro_rules! words {
    ($($(#[$doc:meta])* $name:ident = $text:literal,)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Position { $($name,)* }
        $($(#[$doc])* pub const $name: StrId = StrId(Position::$name as u32);)*
        /// The text of every word, by id.
        pub const ALL: &[&str] = &[$($text,)*];
    };
}

words! {
    /// Stands for a string that a damaged file lost, or that was over a limit.
    UNKNOWN = "(unknown)",

    // diagnostics.severity
    INFO = "info",
    WARNING = "warning",
    ERROR = "error",

    // copies.kind
    H2D = "h2d",
    D2H = "d2h",
    D2D = "d2d",
    P2P = "p2p",
    H2H = "h2h",
    SET = "set",

    // ranges.kind
    /// An NVTX range, or a framework's equivalent that the user named.
    ANNOTATION = "annotation",
    OPERATOR = "operator",
    MODULE = "module",
    PYTHON = "python",

    // memory_events.action
    ALLOC = "alloc",
    /// The block can be used again.
    FREE = "free",
    /// The program let go of a block that another stream still uses. A `free` follows later.
    FREE_REQUESTED = "free_requested",
    SEGMENT_ALLOC = "segment_alloc",
    SEGMENT_FREE = "segment_free",
    /// Pages joined an expandable segment.
    SEGMENT_MAP = "segment_map",
    SEGMENT_UNMAP = "segment_unmap",
    /// A pool that hides its segments changed size: see `total_reserved_bytes`.
    POOL_RESIZE = "pool_resize",
    /// A request failed.
    OOM = "oom",

    // memory_events.layer
    DRIVER = "driver",
    PYTORCH = "pytorch",
    CUPY = "cupy",
    /// Host memory, pinned or not. It never counts towards a device.
    HOST = "host",

    // sensors.sensor
    POWER_SAMPLE_W = "power_sample_w",
    POWER_INSTANT_W = "power_instant_w",
    POWER_AVERAGE_W = "power_average_w",
    ENERGY_J = "energy_j",
    SM_CLOCK_MHZ = "sm_clock_mhz",
    MEMORY_CLOCK_MHZ = "memory_clock_mhz",
    TEMPERATURE_C = "temperature_c",
    SM_UTILIZATION_PCT = "sm_utilization_pct",
    MEMORY_UTILIZATION_PCT = "memory_utilization_pct",
    MEMORY_USED_BYTES = "memory_used_bytes",
    /// NVML's bit mask of the reasons for a lowered clock.
    THROTTLE_REASONS = "throttle_reasons",
    /// How many processes have a context on the GPU.
    PROCESS_COUNT = "process_count",

    // accesses.mode
    READ = "read",
    WRITE = "write",
    /// A kernel's arguments point into the span, so it may have been read or written.
    ARGUMENT = "argument",

    // operations.kind, with `SET`
    KERNEL = "kernel",
    COPY = "copy",
    GRAPH = "graph",
    /// An event is recorded in a stream.
    RECORD = "record",
    /// A stream waits for an event.
    WAIT = "wait",
    /// The host has waited for an event, a stream or a device.
    SYNC = "sync",

    // operations.stream_kind
    LEGACY = "legacy",
    /// It waits for the legacy default stream, and that for it.
    BLOCKING = "blocking",
    NON_BLOCKING = "non_blocking",

    // operations.observed
    NONE = "none",
    ARGS = "args",
    OBJECTS = "objects",
    ADDRESSES = "addresses",

    // sensors.sensor, each a mean since the reading before it
    SM_ACTIVE_PCT = "sm_active_pct",
    TENSOR_ACTIVE_PCT = "tensor_active_pct",
    DRAM_ACTIVE_PCT = "dram_active_pct",
}
