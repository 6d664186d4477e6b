//! Clocks, threads and locks that are safe to use inside the job's process.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, TryLockError};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

pub const SECOND_NS: i64 = 1_000_000_000;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// Zero if there is no such clock.
pub fn clock_ns(clock: libc::clockid_t) -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec * SECOND_NS + time.tv_nsec
}

/// Unix time, which is the clock of CUPTI and of NVML's samples.
pub fn now_ns() -> i64 {
    clock_ns(libc::CLOCK_REALTIME)
}

/// Unix time that is never the same twice, so that sorting by time keeps the order of events.
pub fn unique_now_ns() -> i64 {
    static LATEST: AtomicI64 = AtomicI64::new(0);
    let now_ns = now_ns();
    let next = |latest: i64| now_ns.max(latest + 1);
    let before = LATEST.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |at| Some(next(at)));
    before.map_or(now_ns, next)
}

pub fn monotonic_ns() -> i64 {
    clock_ns(libc::CLOCK_MONOTONIC)
}

/// The kernel's id of the calling thread.
pub fn thread_id() -> i64 {
    thread_local!(static CACHED: Cell<(u32, i64)> = const { Cell::new((0, 0)) });
    let (forks, id) = CACHED.get();
    if id != 0 && forks == fork_count() {
        return id;
    }
    watch_forks();
    // SAFETY: the call has no arguments. glibc has had a wrapper only since 2.30.
    let id = unsafe { libc::syscall(libc::SYS_gettid) };
    CACHED.set((fork_count(), id));
    id
}

pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the length leaves the last byte as a terminator.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// Prints a line on stderr. Unlike `eprintln!`, it takes no lock and cannot panic.
pub fn warn(message: &str) {
    let line = format!("gpuscope: {message}\n");
    // SAFETY: the pointer and the length are those of `line`.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// Runs `work` where a panic would reach the job's own code, and so abort it.
pub fn guard<T>(fallback: T, work: impl FnOnce() -> T) -> T {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or(fallback)
}

/// Reports the first panic as a warning, and no others. The hook is this library's own.
pub fn quiet_panics() {
    static SAID: AtomicBool = AtomicBool::new(false);
    panic::set_hook(Box::new(|info| {
        if !SAID.swap(true, Ordering::Relaxed) {
            warn(&format!("internal error, so the trace may be incomplete: {info}"));
        }
    }));
}

/// A panic is contained where it happens, so poisoning has nothing to add.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives up after a while, since a fatal signal may have stopped the thread that holds the lock.
pub fn lock_or_give_up<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    let mut guard = None;
    wait_until(Duration::from_millis(250), || {
        guard = (0..10_000).find_map(|_| match mutex.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        });
        guard.is_some()
    });
    guard
}

/// Starts a thread that takes none of the job's signals. That also turns SIGXFSZ and SIGPIPE
/// from a failed write into plain errors.
pub fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    // SAFETY: both sets are plain data, and the caller's mask is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let handle = thread::Builder::new().name(name.into()).spawn(|| guard((), work));
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        handle
    }
}

/// Polls until `done` holds, and says whether it did. It neither locks nor allocates, so it
/// may run in a signal handler.
pub fn wait_until(patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !done() {
        if started.elapsed() >= patience {
            return false;
        }
        thread::sleep((Duration::from_micros(20) + started.elapsed() / 4).min(LONGEST_SLEEP));
    }
    true
}

static FORKS: AtomicU32 = AtomicU32::new(0);

fn watch_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        // SAFETY: the handler only touches an atomic, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

/// Differs between a process and any child that it forks after first using a `PerProcess`.
pub fn fork_count() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// A global that starts afresh in a forked child, where the parent's may be locked for ever.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        PerProcess(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub fn get(&self) -> &T {
        let current = self.0.load(Ordering::Acquire);
        // SAFETY: a published pointer comes from a box that is never freed.
        match unsafe { current.as_ref() } {
            Some((forks, value)) if *forks == fork_count() => value,
            _ => self.replace(current),
        }
    }

    #[cold]
    fn replace(&self, current: *mut (u32, T)) -> &T {
        watch_forks();
        let fresh = Box::into_raw(Box::new((fork_count(), T::default())));
        if self.0.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: `fresh` was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
        self.get()
    }
}
