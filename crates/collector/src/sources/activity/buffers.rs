//! The buffers that CUPTI fills. Its callbacks only lend one out, and queue it on its return.

use std::ffi::c_void;
use std::hash::BuildHasher;
use std::sync::Mutex;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::decode;
use crate::nvidia::cupti::Cupti;
use crate::nvidia::records::kind;
use crate::runtime::os::{self, PerProcess};
use crate::runtime::queue;

/// CUPTI keeps a buffer until all its kernels have ended, so a kill costs about one buffer. The
/// size therefore follows the pace of the job: small for long kernels, large for a storm.
const LEAST_BYTES: usize = 4 << 10;
const MOST_BYTES: usize = 1 << 20;
/// A fresh buffer would cost the launching thread a page fault for every 16 launches.
const SPARE_BUFFERS: usize = 16;
/// Withheld buffers are copied once they have not changed for this long, and this many at most.
const STILL_NS: i64 = os::SECOND_NS;
const MOST_COPIES: usize = 16;

/// Words, because CUPTI needs them aligned to eight bytes.
type Words = Box<[u64]>;

#[derive(Default)]
struct Store {
    /// By address, with the order in which they were lent.
    lent: HashMap<usize, (u64, Words)>,
    spare: Vec<Words>,
    lendings: u64,
    /// Those that have come back, and wait to be decoded.
    filled: usize,
    bytes: usize,
    returned_bytes: usize,
}

impl Store {
    fn wanted_bytes(&self) -> usize {
        (self.returned_bytes / 4).next_power_of_two().clamp(LEAST_BYTES, MOST_BYTES)
    }

    fn resize(&mut self, bytes: usize) {
        if std::mem::replace(&mut self.bytes, bytes) != bytes {
            self.spare.clear();
        }
    }

    /// Each buffer costs the job about 35 µs, so they grow as soon as a burst begins.
    fn count_return(&mut self, bytes: usize) {
        (self.filled, self.returned_bytes) = (self.filled + 1, self.returned_bytes + bytes);
        self.resize(self.wanted_bytes().max(self.bytes));
    }
}

static STORE: PerProcess<Mutex<Store>> = PerProcess::new();

fn store() -> std::sync::MutexGuard<'static, Store> {
    os::lock(STORE.get())
}

pub struct Filled {
    words: Words,
    valid: usize,
    /// The buffer's place in the order in which they were lent.
    pub order: u64,
    /// Whether this is a copy of a buffer that CUPTI still holds.
    pub is_copy: bool,
}

impl Filled {
    /// Where one of its `records` starts.
    pub fn place(&self, record: &[u8]) -> usize {
        self.valid - record.len()
    }

    /// Each record, followed by the rest of the buffer. Only CUPTI knows their lengths.
    pub fn records<'a>(&'a self, cupti: &'a Cupti) -> impl Iterator<Item = &'a [u8]> {
        let start = self.words.as_ptr().cast::<u8>();
        // SAFETY: `valid` is within the words, and any bytes are valid as bytes.
        let bytes = unsafe { std::slice::from_raw_parts(start, self.valid) };
        let mut record = std::ptr::null();
        std::iter::from_fn(move || {
            // SAFETY: the buffer is one that CUPTI filled, and it only reads it.
            let status = unsafe {
                cupti.api.cuptiActivityGetNextRecord(start.cast_mut(), bytes.len(), &mut record)
            };
            if status == 0 {
                bytes.get((record as usize).checked_sub(start as usize)?..)
            } else {
                None
            }
        })
    }
}

impl Drop for Filled {
    fn drop(&mut self) {
        let mut store = store();
        store.filled = store.filled.saturating_sub((!self.is_copy).into());
        if size_of_val(&*self.words) == store.bytes && store.spare.len() < SPARE_BUFFERS {
            // A copy of a buffer must not show the records of its last use.
            self.words[..self.valid.div_ceil(8)].fill(0);
            store.spare.push(std::mem::take(&mut self.words));
        }
    }
}

/// # Safety
/// The three pointers are writable.
pub unsafe extern "C" fn requested(
    buffer: *mut *mut u8,
    size: *mut usize,
    most_records: *mut usize,
) {
    let mut store = store();
    store.bytes = store.bytes.max(LEAST_BYTES);
    let mut words = store.spare.pop().unwrap_or_else(|| vec![0; store.bytes / 8].into());
    let (start, bytes) = (words.as_mut_ptr(), size_of_val(&*words));
    store.lendings += 1;
    let order = store.lendings;
    store.lent.insert(start as usize, (order, words));
    // SAFETY: the caller's promise.
    unsafe { (*buffer, *size, *most_records) = (start.cast(), bytes, 0) };
}

pub extern "C" fn completed(
    _context: *mut c_void,
    _stream: u32,
    buffer: *mut u8,
    _size: usize,
    valid: usize,
) {
    os::guard((), || {
        // A buffer that we did not lend was left by an earlier profiler, and is not ours to free.
        let Some((order, words)) = store().lent.remove(&(buffer as usize)) else { return };
        store().count_return(valid);
        let bytes = size_of_val(&*words);
        let filled = Filled { words, valid: valid.min(bytes), order, is_copy: false };
        if queue::has_room(bytes) {
            queue::submit(bytes, move |out| decode::buffer(&filled, out));
        } else if let Some(cupti) = Cupti::get() {
            queue::count_lost(filled.records(cupti).count());
        }
    });
}

/// CUPTI withholds a buffer for as long as one of its kernels runs, and a forced flush would cost
/// that kernel its times. So once the job stands still, copies of such buffers are read instead.
#[derive(Default)]
pub struct Withheld {
    /// A hash of the buffers that are out, since when it has held, and whether they were copied.
    seen: (u64, i64, bool),
    lendings: (u64, usize),
}

/// CUPTI sets the top bit of a record's kind until its work has ended, and reads no further than
/// such a record. It alone knows where records start, so any word that looks like one is taken for it.
fn unmark(word: &mut u64) {
    use kind::*;
    const INCOMPLETE: u32 = 1 << 31;
    let kinds = [CONCURRENT_KERNEL, MEMCPY, MEMCPY_PEER, MEMSET, RUNTIME, DRIVER];
    if kinds.contains(&(*word as u32 ^ INCOMPLETE)) {
        *word ^= u64::from(INCOMPLETE);
    }
}

impl Withheld {
    /// Runs after each flush.
    pub fn look(&mut self) {
        let (now_ns, store) = (os::monotonic_ns(), store());
        let lendings = (store.lendings, store.lent.len());
        if std::mem::replace(&mut self.lendings, lendings) != lendings {
            self.seen = Default::default();
            return;
        }
        let mut oldest: Vec<_> = store.lent.values().collect();
        oldest.sort_by_key(|lent| lent.0);
        oldest.truncate(MOST_COPIES);
        let hash = FixedState::default().hash_one(&oldest);
        if hash != self.seen.0 {
            self.seen = (hash, now_ns, false);
        } else if now_ns - self.seen.1 >= STILL_NS && !std::mem::replace(&mut self.seen.2, true) {
            // They are queued under the lock, so that each comes before its buffer's return.
            for (order, words) in oldest {
                let (order, mut words) = (*order, words.clone());
                let valid = size_of_val(&*words);
                words.iter_mut().for_each(unmark);
                queue::submit(valid, move |out| {
                    decode::buffer(&Filled { words, valid, order, is_copy: true }, out)
                });
            }
        }
    }
}

/// Sizes the next buffers by what came back since the last call.
pub fn adapt() {
    let mut store = store();
    let wanted = store.wanted_bytes();
    store.resize(wanted);
    store.returned_bytes = 0;
}

/// Returns a test of whether all the buffers that are out now have come back.
pub fn all_returned() -> impl Fn() -> bool {
    let latest = store().lendings;
    move || store().lent.values().all(|(order, _)| *order > latest)
}

pub fn has_lent() -> bool {
    store().lendings > 0
}

pub fn are_decoded() -> bool {
    let store = store();
    store.lent.is_empty() && store.filled == 0
}

/// CUPTI has been finalised, and will return none.
pub fn forget() {
    store().lent.clear();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_after_a_rest_soon_has_large_buffers() {
        let mut store = Store { bytes: LEAST_BYTES, ..Store::default() };
        let sizes: Vec<_> = (0..30)
            .map(|_| {
                store.count_return(store.bytes);
                store.bytes
            })
            .collect();
        assert_eq!(sizes[..4], [LEAST_BYTES; 4]);
        assert_eq!(sizes[29], MOST_BYTES);
    }
}
