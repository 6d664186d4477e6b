//! Collectives and communicators, from the payloads that NCCL 2.25 and later gives its ranges.

use std::sync::Mutex;

use foldhash::{HashMap, HashSet};
use gpuscope_format::schema::{collective_calls, communicators};

use crate::runtime::os::{self, PerProcess};
use crate::runtime::queue;
use crate::sources::windows;
use crate::stacks;

pub const DOMAIN: &[u8] = b"NCCL";
/// The name of the first field of every payload.
pub const HASH: &[u8] = b"NCCL communicator ID";

/// The schemas that hold a communicator's own size and rank, counted from NVTX's first static id:
/// three of `ncclCommInitRank`, `ncclCommDestroy` and `ncclCommAbort`. A split's are its parent's.
const INITIALISING: [u64; 3] = [0, 11, 12];
const ENDING: [u64; 2] = [2, 3];
/// A job that never stops making communicators must not grow us without end.
const MAX_COMMUNICATORS: usize = 1 << 16;

/// How the names of NCCL's functions start. The first match decides.
const KINDS: [(&str, &str); 10] = [
    ("ncclAllReduce", "all_reduce"),
    ("ncclAllGather", "all_gather"),
    ("ncclReduceScatter", "reduce_scatter"),
    ("ncclAlltoAll", "all_to_all"),
    ("ncclBroadcast", "broadcast"),
    ("ncclReduce", "reduce"),
    ("ncclGather", "gather"),
    ("ncclScatter", "scatter"),
    ("ncclSend", "send"),
    ("ncclRecv", "recv"),
];

#[derive(Default)]
struct Known {
    /// The collectives called so far on each communicator, whether or not they were recorded.
    counts: HashMap<i64, i64>,
    /// The size and the position that each was made with.
    places: HashMap<i64, (i64, i64)>,
    /// Those that the present recording has a row for, and whether that has their size.
    written: HashSet<(i64, bool)>,
    device: Option<i64>,
    /// Each GPU of the process calls each collective, so a count of the calls is no sequence.
    has_several_gpus: bool,
}

static KNOWN: PerProcess<Mutex<Known>> = PerProcess::new();

/// NCCL does not know the hash yet if it initialises in a group, or without blocking.
fn name(hash: i64) -> Option<String> {
    (hash != 0).then(|| format!("{hash:016x}"))
}

impl Known {
    fn describe(&mut self, hash: i64) {
        let place = self.places.get(&hash).copied();
        if queue::is_open() && (self.written.insert((hash, place.is_some())) || hash == 0) {
            queue::submit(0, move |out| {
                let communicator = name(hash).map(|name| out.intern(&name));
                let (size, position) = place.unzip();
                out.push(communicators::Row { communicator, size, position, ..Default::default() });
            });
        }
    }
}

/// A range of `function` begins with a payload. `field` gives its numbers by their names.
pub fn called(function: &[u8], field: impl Fn(&[u8]) -> Option<i64>) -> Option<()> {
    let kind = KINDS.iter().find(|kind| function.starts_with(kind.0.as_bytes()))?.1;
    let (hash, peer_position) = (field(HASH).filter(|&hash| hash != 0)?, field(b"Peer rank"));
    let mut known = os::lock(KNOWN.get());
    if known.counts.len() == MAX_COMMUNICATORS && !known.counts.contains_key(&hash) {
        queue::count_lost(1);
        return None;
    }
    known.describe(hash);
    let is_numbered = peer_position.is_none() && !known.has_several_gpus;
    let count = known.counts.entry(hash).or_default();
    *count += i64::from(is_numbered);
    let sequence = is_numbered.then_some(*count);
    drop(known);
    let row = queue::is_open().then(|| collective_calls::Row {
        time_ns: os::now_ns(),
        sequence,
        size_bytes: field(b"Message size [bytes]"),
        peer_position,
        thread: Some(os::thread_id()),
        stack: stacks::here(false),
        ..Default::default()
    })?;
    let is_captured = windows::is_capturing();
    queue::submit(0, move |out| {
        if out.window().contains(row.time_ns) {
            let (kind, communicator) = (out.intern(kind), name(hash).map(|name| out.intern(&name)));
            out.collective(collective_calls::Row { kind, communicator, ..row }, is_captured);
        }
    });
    Some(())
}

/// A payload that may describe a communicator. A split has none in NCCL 2.28, so its members are
/// known by their calls.
pub fn described(schema: u64, field: impl Fn(&[u8]) -> Option<i64>) -> Option<()> {
    let mut known = os::lock(KNOWN.get());
    known.has_several_gpus |= field(b"No. of devices").is_some_and(|count| count > 1);
    if (INITIALISING.contains(&schema) || ENDING.contains(&schema))
        && known.places.len() < MAX_COMMUNICATORS
    {
        let (hash, device) = (field(HASH)?, field(b"CUDA device")?);
        let place = (field(b"No. of ranks").filter(|&size| size > 0)?, field(b"Rank")?);
        known.has_several_gpus |= *known.device.get_or_insert(device) != device;
        if known.places.insert(hash, place) != Some(place) {
            known.written.remove(&(hash, true));
        }
        known.describe(hash);
    }
    Some(())
}

/// A new recording starts.
pub fn clear() {
    os::lock(KNOWN.get()).written.clear();
}
