//! CUPTI: finding it, turning it on and off, and decoding what it delivers.

mod api;
mod buffers;
mod callbacks;
mod calls;
mod counters;
mod decode;
pub mod find;
mod records;
mod tracing;

pub use buffers::take_discarded;
pub use decode::release_calls;
pub use tracing::Tracing;

/// The id that CUPTI's records give a stream. The handles 1 and 2 are the default streams.
pub fn stream_id(context: impl FnOnce() -> Option<usize>, stream: usize) -> Option<i64> {
    let (api, context) = (&api::Cupti::get()?.api, context()?);
    let (handle, per_thread) = (if stream > 2 { stream } else { 0 }, u8::from(stream == 2));
    // SAFETY: the pointer is writable, and the stream is that context's.
    crate::dynamic::fetch(|id| unsafe { api.cuptiGetStreamIdEx(context, handle, per_thread, id) })
        .map(i64::from)
}

/// The version and the path of the libcupti that a recording would use.
pub fn probe(packages: &[std::path::PathBuf]) -> Result<String, String> {
    // With no driver, CUPTI 13.2 crashes when asked for its version.
    crate::gpus::driver::library().map_err(|_| "it cannot be checked without a driver")?;
    let cupti = api::Cupti::load(packages)?;
    let path = cupti.library.path("cuptiGetVersion").unwrap_or_default();
    Ok(format!("{} at {}", cupti.version, path.display()))
}

/// Whether that libcupti can read counters. `None` if `probe` found none.
pub fn probe_counters() -> Option<Result<String, String>> {
    api::Cupti::get().map(counters::probe)
}
