//! The library that CUDA injects into a recorded process. See `docs/internals/collector.md`.
//!
//! The job's threads only queue events. Three threads of ours do the rest: the session's drives
//! the sources, one reads the sensors, and the writer's decodes, encodes and writes.
//!
//! A folder imports only those before it in this order: runtime, nvidia, stacks, sources, session.

#![cfg(target_os = "linux")]

mod nvidia;
mod runtime;
mod session;
mod sources;
mod stacks;
