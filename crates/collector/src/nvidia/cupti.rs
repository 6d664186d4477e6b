//! The functions of libcupti, and the versions whose records we can read.

use std::ffi::{c_char, c_int, c_void};
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use super::calls::Calls;
use super::find;
use super::records::kind;
use crate::runtime::dynamic::{Library, fetch, functions, text};
use crate::runtime::os::{self, PerProcess};

const NOT_COMPATIBLE: c_int = 14;

pub type Requested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type Completed = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
pub type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);

functions! {
    Functions {
        cuptiGetVersion(version: *mut u32);
        cuptiGetResultString(status: c_int, text: *mut *const c_char);
        cuptiGetCallbackName(domain: u32, id: u32, name: *mut *const c_char);
        cuptiGetTimestamp(time_ns: *mut u64);
        cuptiGetStreamIdEx(context: usize, stream: usize, per_thread: u8, id: *mut u32);
        cuptiGetGraphNodeId(node: usize, id: *mut u64);
        cuptiGetThreadIdType(kind: *mut u32);
        cuptiSetThreadIdType(kind: u32);
        cuptiActivityRegisterCallbacks(requested: Requested, completed: Completed);
        cuptiActivityRegisterTimestampCallback(clock: extern "C" fn() -> u64);
        cuptiActivitySetAttribute(attribute: u32, size: *mut usize, value: *mut u8);
        cuptiActivityEnable(kind: u32);
        cuptiActivityDisable(kind: u32);
        cuptiActivityEnableRuntimeApi(id: u32, enable: u8);
        cuptiActivityEnableDriverApi(id: u32, enable: u8);
        cuptiActivityEnableAllocationSource(enable: u8);
        cuptiActivityGetStructSize(kind: u32, version: u32, size: *mut usize);
        cuptiActivityFlushAll(forced: u32);
        cuptiActivityGetNextRecord(buffer: *mut u8, size: usize, record: *mut *const u8);
        cuptiActivityGetNumDroppedRecords(context: *mut c_void, stream: u32, count: *mut usize);
        cuptiFinalize();
        cuptiSubscribe(subscriber: *mut usize, callback: Callback, data: *mut c_void);
        cuptiUnsubscribe(subscriber: usize);
        cuptiEnableCallback(enable: u32, subscriber: usize, domain: u32, id: u32);
    }
}

/// A CUDA release, as major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl Version {
    /// The range whose headers `records` is tested against.
    const OLDEST: Version = Version(12, 0);
    const NEWEST: Version = Version(13, 5);

    /// From 13.0 the number spells the release. Before, it counted revisions of the interface.
    fn from_number(number: u32) -> Version {
        match number {
            ..18 => Version(11, 0),
            18..=28 => Version(12, number - 18 - u32::from(number == 28)),
            29..130_000 => Version(12, 9),
            _ => Version(number / 10_000, number / 100 % 100),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

pub struct Cupti {
    pub library: Library,
    pub api: Functions,
    pub version: Version,
    /// What `cuptiGetVersion` gives, which tells a release's updates apart.
    number: u32,
    pub calls: Calls,
}

/// Resolved once, because a later look-up would find the wrappers of `intercept`.
static CUPTI: OnceLock<Cupti> = OnceLock::new();
/// Switching a kind deadlocks if CUPTI's worker thread, which every flush and every full buffer
/// wakes, is then waiting for a thread that loads a module. So no switch runs during a flush.
static FLUSH_OR_SWITCH: PerProcess<Mutex<()>> = PerProcess::new();
static FINALISED: AtomicI64 = AtomicI64::new(0);

/// A correlation id as the trace has it. CUPTI counts from 1 again once it has been finalised.
pub fn correlation(id: u32) -> Option<i64> {
    (id != 0).then(|| FINALISED.load(Relaxed) << u32::BITS | i64::from(id))
}

impl Cupti {
    pub fn get() -> Option<&'static Cupti> {
        CUPTI.get()
    }

    pub fn load(packages: &[PathBuf]) -> Result<&'static Cupti, String> {
        if let Some(cupti) = CUPTI.get() {
            return Ok(cupti);
        }
        let library = find::cupti(packages)?;
        let api = Functions::new(library);
        // SAFETY: the pointer is writable.
        let number = fetch(|number| unsafe { api.cuptiGetVersion(number) });
        let number = number.ok_or("the library taken for libcupti tells no version")?;
        let (version, oldest, newest) =
            (Version::from_number(number), Version::OLDEST, Version::NEWEST);
        if version > newest && !records_only_grew(&api).unwrap_or(version.0 == newest.0) {
            return Err(format!(
                "CUPTI {version} has other records than {newest}, the newest that this gpuscope knows. Upgrade gpuscope."
            ));
        }
        if version < oldest {
            return Err(format!(
                "this CUPTI is older than {oldest}, the oldest that gpuscope can read."
            ));
        }
        let calls = Calls::new(&api);
        Ok(CUPTI.get_or_init(|| Cupti { library, api, version, number, calls }))
    }

    /// 13.0 before Update 1 can crash in a flush, and deadlock as kernel tracing is disabled.
    pub fn is_unstable(&self) -> bool {
        self.number == 130_000
    }

    /// Before 13.1 Update 1, graph launches have wrong correlation ids once tracing has restarted.
    pub fn confuses_graph_launches(&self) -> bool {
        self.number < 130_101
    }

    /// Returns once the worker thread is idle. It must not run in one of CUPTI's callbacks.
    pub fn flush(&self, forced: bool) {
        let _alone = os::lock(FLUSH_OR_SWITCH.get());
        // SAFETY: it takes no pointer.
        unsafe { self.api.cuptiActivityFlushAll(forced.into()) };
    }

    /// Starts or stops some kinds of record, and gives CUPTI's status for the last.
    pub fn switch(&self, on: bool, kinds: &[u32]) -> c_int {
        let (api, _alone) = (&self.api, os::lock(FLUSH_OR_SWITCH.get()));
        // SAFETY: neither takes a pointer.
        kinds.iter().fold(0, |_, &kind| unsafe {
            if on { api.cuptiActivityEnable(kind) } else { api.cuptiActivityDisable(kind) }
        })
    }

    /// # Safety
    /// Every record has been decoded, and no other thread is inside CUPTI.
    pub unsafe fn finalise(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuptiFinalize() };
        FINALISED.fetch_add(1, Relaxed);
    }

    /// The id that CUPTI's records give a stream. The handles 1 and 2 are the default streams.
    pub fn stream_id(&self, context: usize, stream: usize) -> Option<i64> {
        let (handle, per_thread) = (if stream > 2 { stream } else { 0 }, u8::from(stream == 2));
        // SAFETY: the pointer is writable, and the stream is that context's.
        fetch(|id| unsafe { self.api.cuptiGetStreamIdEx(context, handle, per_thread, id) })
            .map(i64::from)
    }

    /// Whether someone records kernels. CUPTI has no call that asks, but it refuses to enable
    /// the serial kind of kernel record while the concurrent kind is on.
    pub fn is_tracing(&self) -> bool {
        // SAFETY: neither takes a pointer.
        unsafe {
            let status = self.api.cuptiActivityEnable(kind::KERNEL);
            if status == 0 {
                self.api.cuptiActivityDisable(kind::KERNEL);
            }
            status == NOT_COMPATIBLE
        }
    }

    pub fn explain(&self, status: c_int) -> String {
        let mut name = std::ptr::null();
        // SAFETY: CUPTI leaves the pointer null, or sets it to a static string.
        let name = unsafe {
            self.api.cuptiGetResultString(status, &mut name);
            text(name)
        };
        format!("error {status} {name}").trim_end().into()
    }
}

/// Each release so far has only added fields at the end of its records. A later one is taken to
/// have done the same, unless one of them has shrunk. `None` if it does not tell their sizes.
fn records_only_grew(api: &Functions) -> Option<bool> {
    use kind::*;
    let newest = Version::NEWEST.0 * 10_000 + Version::NEWEST.1 * 100;
    // SAFETY: the pointer is writable. Version 0 is the library's own.
    let size =
        |kind, version| fetch(|it| unsafe { api.cuptiActivityGetStructSize(kind, version, it) });
    [CONCURRENT_KERNEL, MEMCPY, MEMCPY_PEER, MEMSET, RUNTIME, DRIVER, MEMORY, MEMORY_POOL]
        .into_iter()
        .try_fold(true, |grew, kind| Some(grew && size(kind, 0)? >= size(kind, newest)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_numbers_map_to_releases() {
        let releases = [17, 18, 24, 26, 28, 130_001, 130_501, 140_000].map(Version::from_number);
        let expected = ["11.0", "12.0", "12.6", "12.8", "12.9", "13.0", "13.5", "14.0"];
        assert_eq!(releases.map(|version| version.to_string()), expected);
    }
}
