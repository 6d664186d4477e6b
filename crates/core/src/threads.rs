//! The worker threads.

use std::sync::{Arc, Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// A login node has many cores and many users, so take only a few unless asked.
const POLITE_THREADS: usize = 8;
/// Demangling and the parsers recurse, up to their stated limits.
const STACK_BYTES: usize = 16 << 20;

struct Workers {
    wanted: Option<usize>,
    /// The pool, and the process that made it: a forked child has none of its threads.
    pool: Option<(u32, Arc<ThreadPool>)>,
}

static WORKERS: Mutex<Workers> = Mutex::new(Workers { wanted: None, pool: None });

/// Sets how many threads later work uses. `None` follows CPU affinity and cgroup quotas.
pub fn set(count: Option<usize>) {
    let mut workers = WORKERS.lock().unwrap_or_else(PoisonError::into_inner);
    if workers.wanted != count {
        workers.wanted = count;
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
    let available = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = ThreadPoolBuilder::new()
        .num_threads(workers.wanted.unwrap_or(available.min(POLITE_THREADS)))
        .stack_size(STACK_BYTES)
        .thread_name(|index| format!("gpuscope-{index}"))
        .build()?;
    Ok(workers.pool.insert((std::process::id(), Arc::new(pool))).1.clone())
}
