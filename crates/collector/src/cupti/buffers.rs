//! The buffers that CUPTI fills. Its callbacks only lend one out, and queue it on its return.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;

use super::api::Cupti;
use super::decode;
use crate::os::{self, PerProcess};
use crate::queue;

/// CUPTI keeps a buffer until all its kernels have ended, so a kill costs about one buffer. The
/// size therefore follows the pace of the job: small for long kernels, large for a storm.
const LEAST_BYTES: usize = 4 << 10;
const MOST_BYTES: usize = 1 << 20;
/// A fresh buffer would cost the launching thread a page fault for every 16 launches.
const SPARE_BUFFERS: usize = 16;

/// Words, because CUPTI needs them aligned to eight bytes.
type Words = Box<[u64]>;

#[derive(Default)]
struct Store {
    /// By address, with the order in which they were lent.
    lent: HashMap<usize, (u64, Words)>,
    spare: Vec<Words>,
    lendings: u64,
    bytes: usize,
    returned_bytes: usize,
}

static STORE: PerProcess<Mutex<Store>> = PerProcess::new();
static DISCARDED: AtomicUsize = AtomicUsize::new(0);

fn store() -> std::sync::MutexGuard<'static, Store> {
    os::lock(STORE.get())
}

pub struct Filled {
    words: Words,
    valid: usize,
}

impl Filled {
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
        if size_of_val(&*self.words) == store.bytes && store.spare.len() < SPARE_BUFFERS {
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
        let Some((_, words)) = store().lent.remove(&(buffer as usize)) else { return };
        store().returned_bytes += valid;
        let bytes = size_of_val(&*words);
        let filled = Filled { words, valid: valid.min(bytes) };
        if queue::has_room(bytes) {
            queue::submit(bytes, move |out| decode::buffer(&filled, out));
        } else if let Some(cupti) = Cupti::get() {
            DISCARDED.fetch_add(filled.records(cupti).count(), Relaxed);
        }
    });
}

/// Sizes the next buffers at about a quarter of what came back since the last call.
pub fn adapt() {
    let mut store = store();
    let wanted = (std::mem::take(&mut store.returned_bytes) / 4).next_power_of_two();
    let bytes = wanted.clamp(LEAST_BYTES, MOST_BYTES);
    if bytes != store.bytes {
        store.bytes = bytes;
        store.spare.clear();
    }
}

/// Returns a test of whether all the buffers that are out now have come back.
pub fn all_returned() -> impl Fn() -> bool {
    let latest = store().lendings;
    move || store().lent.values().all(|(order, _)| *order > latest)
}

/// How many records were thrown away since the last call, because the queue was full.
pub fn take_discarded() -> usize {
    DISCARDED.swap(0, Relaxed)
}
