//! The library that CUDA injects into a recorded process. `docs/recording.md` describes it.
//!
//! The job's threads only queue what happened. Three threads of ours do the rest: `session`
//! drives CUPTI, `gpus` reads the sensors, and `writing` decodes, encodes and writes.

#![cfg(target_os = "linux")]

mod accesses;
mod cupti;
mod destination;
mod dynamic;
mod entry;
mod gpus;
mod intercept;
mod nvtx;
mod options;
mod os;
mod output;
mod pacing;
mod pools;
mod queue;
mod ranges;
mod redirect;
mod session;
mod window;
mod writing;
