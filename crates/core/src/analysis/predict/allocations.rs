//! Plays allocations that no trace holds on PyTorch's allocator.

use gpuscope_allocator::{Allocator, Caching, Limits, Request, Settings, Ties};

use crate::{Error, Result};

/// The peaks of allocated and reserved bytes, and the request that made the first of them. It is
/// `None` if a request fails under `cap`.
///
/// `requests` are sizes, streams and pools. A request's position stands twice in `events`: where
/// it is made, and where it is freed. A null is a call of `empty_cache()`.
pub fn replay_allocations(
    requests: &[(u64, i64, i64)],
    events: &[Option<usize>],
    settings: &str,
    lenient: bool,
    cap: Option<u64>,
) -> Result<Option<(u64, u64, usize)>> {
    let settings = match lenient {
        true => Settings::parse_lenient(settings).0,
        false => Settings::parse(settings).map_err(|error| Error::Usage(error.to_string()))?,
    };
    let mut allocator = Caching::new(settings, Ties::default());
    let (mut blocks, mut peak) = (vec![None; requests.len()], (0, 0));
    for &event in events {
        let Some(at) = event else {
            allocator.empty_cache();
            continue;
        };
        if let Some(block) = blocks[at].take() {
            allocator.free(block);
            continue;
        }
        let (size, stream, pool) = requests[at];
        let request = Request { size, stream, pool, capturing: pool != 0, address: None };
        blocks[at] = allocator.alloc(&request, Limits { cap, device: None });
        if blocks[at].is_none() {
            return Ok(None);
        }
        peak = peak.max((allocator.usage().allocated, at));
    }
    Ok(Some((peak.0, allocator.usage().peak_reserved, peak.1)))
}
