//! CUPTI: finding it, turning it on and off, and decoding what it delivers.

mod api;
mod buffers;
mod callbacks;
mod calls;
mod decode;
mod find;
mod records;
mod tracing;

pub use buffers::take_discarded;
pub use decode::release_calls;
pub use tracing::Tracing;

/// The version and the path of the libcupti that a recording would use.
pub fn probe(packages: &[std::path::PathBuf]) -> Result<String, String> {
    // With no driver, CUPTI 13.2 crashes when asked for its version.
    crate::gpus::driver::library().map_err(|_| "it cannot be checked without a driver")?;
    let cupti = api::Cupti::load(packages)?;
    let path = cupti.library.path("cuptiGetVersion").unwrap_or_default();
    Ok(format!("{} at {}", cupti.version, path.display()))
}
