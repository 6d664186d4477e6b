//! Bindings to CUPTI, NVML and the CUDA driver, which are all loaded at run time.

pub mod callbacks;
pub mod calls;
pub mod cupti;
pub mod driver;
pub mod find;
pub mod nvml;
pub mod profiler;
pub mod records;
