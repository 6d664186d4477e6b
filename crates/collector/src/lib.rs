//! The library that CUDA injects into a recorded process.

#![cfg(target_os = "linux")]
#![allow(dead_code)]

mod os;
mod output;
mod pacing;
mod pools;
mod queue;
mod window;
