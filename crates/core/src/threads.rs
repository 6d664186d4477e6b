//! The worker threads.

use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Demangling and the parsers recurse, up to their stated limits.
const STACK_BYTES: usize = 16 << 20;

/// glibc keeps up to twice the largest block that it has seen freed. Without such a block it gives
/// each chunk's columns back to the system, and a quarter of decoding is spent in page faults.
const WARM_BYTES: usize = 16 << 20;

struct Workers {
    count: usize,
    /// The pool, and the process that made it: a forked child has none of its threads.
    pool: Option<(u32, Arc<ThreadPool>)>,
}

static WORKERS: Mutex<Workers> = Mutex::new(Workers { count: 1, pool: None });

/// The rows that `work` gives for each item, in order. It runs on all threads.
pub(crate) fn par_concat<T: Send, R: Send>(
    items: impl IntoParallelIterator<Item = T>,
    work: impl Fn(T) -> crate::Result<Vec<R>> + Sync,
) -> crate::Result<Vec<R>> {
    let found: Vec<_> = items.into_par_iter().map(&work).collect::<crate::Result<_>>()?;
    Ok(found.into_iter().flatten().collect())
}

/// Sets how many threads later work uses.
pub fn set(count: usize) {
    let mut workers = WORKERS.lock().unwrap_or_else(PoisonError::into_inner);
    if workers.count != count {
        workers.count = count;
        workers.pool.take_if(|(pid, _)| *pid == std::process::id());
    }
}

/// The pool to run analyses in. Inside it, rayon's parallel iterators use its threads.
pub fn pool() -> Result<Arc<ThreadPool>, rayon::ThreadPoolBuildError> {
    let mut workers = WORKERS.lock().unwrap_or_else(PoisonError::into_inner);
    // Dropping a parent's pool would signal threads that do not exist here.
    std::mem::forget(workers.pool.take_if(|(pid, _)| *pid != std::process::id()));
    if let Some((_, pool)) = &workers.pool {
        return Ok(pool.clone());
    }
    drop(std::hint::black_box(Vec::<u8>::with_capacity(WARM_BYTES)));
    let pool = ThreadPoolBuilder::new()
        .num_threads(workers.count)
        .stack_size(STACK_BYTES)
        .thread_name(|index| format!("gpuscope-{index}"))
        .build()?;
    Ok(workers.pool.insert((std::process::id(), Arc::new(pool))).1.clone())
}
