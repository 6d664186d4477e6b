//! Unwinds the calling thread, within a budget of time.

use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::runtime::elf;
use crate::runtime::os::{self, SECOND_NS};

pub const MAX_FRAMES: usize = 64;
/// Unwinding may take one part in this many of the time.
const SHARE: i64 = 50;
/// It may borrow from this far ahead, so a burst of 0.2 s is never cut.
const CREDIT_NS: i64 = 20 * SECOND_NS;
/// Smaller requests get half of that credit, so that they cannot crowd out the ones that matter.
const LARGE_BYTES: u64 = 1 << 20;

/// When the unwinding done so far will have been paid for.
static PAID_NS: AtomicI64 = AtomicI64::new(0);

#[derive(Clone, Hash, PartialEq, Eq)]
pub struct Frame {
    /// Empty for code that was generated as the job ran.
    pub library: PathBuf,
    /// An address within the call instruction, as the library's file counts them.
    pub offset: u64,
}

fn return_addresses() -> Vec<usize> {
    let mut addresses = vec![0usize; MAX_FRAMES];
    // SAFETY: the buffer has room for that many pointers.
    let count = unsafe { libc::backtrace(addresses.as_mut_ptr().cast(), MAX_FRAMES as i32) };
    addresses.truncate(count as usize);
    addresses
}

/// The first unwinding loads a library.
pub fn prepare() {
    return_addresses();
}

/// `None` when the budget is spent.
pub fn unwind(bytes: u64) -> Option<Vec<usize>> {
    let start_ns = os::monotonic_ns();
    let credit_ns = if bytes < LARGE_BYTES { CREDIT_NS / 2 } else { CREDIT_NS };
    if PAID_NS.fetch_max(start_ns, Relaxed) > start_ns + credit_ns {
        return None;
    }
    let addresses = return_addresses();
    // A thread that was put off the processor meanwhile is not charged for that.
    let spent_ns = (os::monotonic_ns() - start_ns).min(1_000_000);
    PAID_NS.fetch_add(spent_ns * SHARE, Relaxed);
    Some(addresses)
}

/// Runs while the libraries are sure to be loaded. The collector's own frames are left out.
pub fn locate(addresses: &[usize]) -> Vec<Frame> {
    let libraries = elf::loaded();
    let locate = |&address: &usize| {
        let address = address.wrapping_sub(1);
        match libraries.iter().find(|library| library.segment(address).is_some()) {
            Some(library) if library.segment(prepare as fn() as usize).is_some() => None,
            Some(library) => {
                Some(Frame { library: library.path(), offset: (address - library.base) as u64 })
            }
            None => Some(Frame { library: PathBuf::new(), offset: address as u64 }),
        }
    };
    addresses.iter().filter_map(locate).collect()
}
