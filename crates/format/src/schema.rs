//! The tables and their columns. `docs/reference/tables.md` says what each means.
//!
//! A table's id is the number before its name, and a column's id is its position.
//! Both are on disk: add at the end, and never reorder or remove.

use crate::cell::StrId;
use crate::table::tables;

tables! {
    /// Facts about a recorded process, one of its devices or one of its pools.
    1 metadata {
        key: StrId,
        value: Option<StrId>,
        device: Option<i64>,
        layer: Option<StrId>,
    }

    /// Everything that was lost, skipped, repaired or assumed.
    2 diagnostics {
        severity: StrId,
        code: StrId,
        count: i64,
        message: StrId,
    }

    /// The GPUs, numbered as the process saw them.
    3 devices {
        device: i64,
        name: Option<StrId>,
        uuid: Option<StrId>,
        memory_bytes: Option<i64>,
        compute_major: Option<i64>,
        compute_minor: Option<i64>,
        sm_count: Option<i64>,
        threads_per_sm: Option<i64>,
        blocks_per_sm: Option<i64>,
        registers_per_sm: Option<i64>,
        shared_memory_per_sm_bytes: Option<i64>,
        l2_bytes: Option<i64>,
        bandwidth_bytes_per_s: Option<i64>,
        max_sm_clock_mhz: Option<i64>,
        power_limit_w: Option<f64>,
    }

    /// Kernel runs. `name` is stored as the source gave it, and demangled on reading;
    /// `raw_name` is stored only where the source gives both spellings.
    4 kernels {
        start_ns: i64,
        end_ns: i64,
        name: StrId,
        raw_name: Option<StrId>,
        device: Option<i64>,
        stream: Option<i64>,
        correlation: Option<i64>,
        grid_x: Option<i64>,
        grid_y: Option<i64>,
        grid_z: Option<i64>,
        block_x: Option<i64>,
        block_y: Option<i64>,
        block_z: Option<i64>,
        registers: Option<i64>,
        shared_memory_bytes: Option<i64>,
        graph: Option<i64>,
        carveout_pct: Option<i64>,
        node: Option<i64>,
    }

    /// Copies and memsets.
    5 copies {
        start_ns: i64,
        end_ns: i64,
        kind: StrId,
        size_bytes: Option<i64>,
        device: Option<i64>,
        stream: Option<i64>,
        correlation: Option<i64>,
        pageable: Option<bool>,
        graph: Option<i64>,
        node: Option<i64>,
    }

    /// Calls to the CUDA runtime and driver.
    6 api_calls {
        start_ns: i64,
        end_ns: i64,
        name: StrId,
        thread: Option<i64>,
        correlation: Option<i64>,
    }

    /// Named spans of host time. A mark is a span of no length.
    7 ranges {
        start_ns: i64,
        end_ns: i64,
        name: StrId,
        thread: Option<i64>,
        depth: Option<i64>,
        kind: Option<StrId>,
        shapes: Option<StrId>,
        dtypes: Option<StrId>,
        arguments: Option<StrId>,
        sequence: Option<i64>,
        stack: Option<i64>,
        sampled: Option<bool>,
    }

    /// Allocations, frees and failures, in the driver and in the pools above it.
    8 memory_events {
        time_ns: i64,
        action: StrId,
        address: Option<i64>,
        size_bytes: Option<i64>,
        device: Option<i64>,
        layer: Option<StrId>,
        requested_bytes: Option<i64>,
        stream: Option<i64>,
        pool: Option<i64>,
        stack: Option<i64>,
        library: Option<StrId>,
        thread: Option<i64>,
        correlation: Option<i64>,
        total_allocated_bytes: Option<i64>,
        total_reserved_bytes: Option<i64>,
        device_free_bytes: Option<i64>,
    }

    /// Readings of the board's sensors.
    9 sensors {
        time_ns: i64,
        sensor: StrId,
        value: f64,
        device: Option<i64>,
    }

    /// Frames of call stacks. Depth 0 is the innermost frame.
    10 stacks {
        stack: i64,
        depth: i64,
        function: Option<StrId>,
        file: Option<StrId>,
        line: Option<i64>,
        library: Option<StrId>,
        offset: Option<i64>,
    }

    /// Hardware counters: a row per launch and metric, in base units.
    11 counters {
        launch: i64,
        name: StrId,
        metric: StrId,
        value: Option<f64>,
        section: Option<StrId>,
        unit: Option<StrId>,
        text: Option<StrId>,
        device: Option<i64>,
        correlation: Option<i64>,
    }

    /// Spans of memory that a GPU operation touched. `time_ns` is that of its row in `operations`.
    12 accesses {
        time_ns: i64,
        address: i64,
        size_bytes: Option<i64>,
        device: Option<i64>,
        correlation: Option<i64>,
        mode: Option<StrId>,
        exact: Option<bool>,
        traffic_bytes: Option<i64>,
    }

    /// The work that the host gave the GPU, and the calls that order it. No two share a time.
    13 operations {
        time_ns: i64,
        kind: StrId,
        name: Option<StrId>,
        device: Option<i64>,
        stream: Option<i64>,
        stream_kind: Option<StrId>,
        event: Option<i64>,
        correlation: Option<i64>,
        stack: Option<i64>,
        observed: Option<StrId>,
        sampled_share: Option<f64>,
    }

    /// The windows in which a process was recorded. Time outside them is unknown, and never idle.
    14 coverage {
        start_ns: i64,
        end_ns: i64,
    }

    /// When, and on which thread, each node of a CUDA graph was captured.
    15 graph_nodes {
        time_ns: i64,
        node: i64,
        thread: Option<i64>,
    }

    /// What the threads that feed the GPU were doing: runs of equal samples, and calls that held them.
    16 host_samples {
        start_ns: i64,
        end_ns: i64,
        thread: i64,
        state: Option<StrId>,
        stack: Option<i64>,
        gil_thread: Option<i64>,
        gil_stack: Option<i64>,
    }

    /// The collectives, sends and receives that a process asked for.
    17 collective_calls {
        time_ns: i64,
        kind: StrId,
        communicator: Option<StrId>,
        sequence: Option<i64>,
        size_bytes: Option<i64>,
        peer_rank: Option<i64>,
        peer_position: Option<i64>,
        thread: Option<i64>,
        correlation: Option<i64>,
        started: Option<bool>,
        finished: Option<bool>,
        stack: Option<i64>,
    }

    /// The communicators, or process groups, that a process belongs to.
    18 communicators {
        communicator: Option<StrId>,
        description: Option<StrId>,
        size: Option<i64>,
        members: Option<StrId>,
        position: Option<i64>,
        local_id: Option<i64>,
        last_finished: Option<i64>,
    }

    /// Kernels that had been launched and had not ended. One that ended later is in `kernels` too.
    19 unfinished_kernels {
        time_ns: i64,
        name: StrId,
        device: Option<i64>,
        stream: Option<i64>,
        correlation: Option<i64>,
        node: Option<i64>,
    }

    /// A continuous recording's whole run: the steps that ended in each span, and its peak memory.
    20 progress {
        start_ns: i64,
        end_ns: i64,
        step: i64,
        count: i64,
        total_ns: i64,
        max_ns: Option<i64>,
        peak_allocated_bytes: Option<i64>,
        peak_reserved_bytes: Option<i64>,
    }
}
