//! CUPTI's activity records: kernels, copies, calls and the driver's allocations.

mod buffers;
mod decode;

use std::ffi::c_int;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use gpuscope_format::word;

use super::{Lifetime, Source, accesses};
use crate::nvidia::callbacks::Listener;
use crate::nvidia::calls::{self, DRIVER, RUNTIME};
use crate::nvidia::cupti::Cupti;
use crate::nvidia::records::kind;
use crate::runtime::dynamic::{ABSENT, fetch};
use crate::runtime::options::{Mode, Options};
use crate::runtime::os::{self, SECOND_NS};
use crate::runtime::writer::{Drain, Round};
use crate::runtime::{log, queue};
use crate::stacks;

const SYSTEM_THREAD_IDS: u32 = 1;
/// It is shorter at first, so that a job that is killed early still leaves a trace.
const FLUSH_EVERY: Duration = Duration::from_millis(200);
/// How the names start of the driver calls whose stacks are kept.
const ALLOCATING_CALLS: [&str; 6] = [
    "cuArray3DCreate",
    "cuArrayCreate",
    "cuMemAlloc",
    "cuMemCreate",
    "cuMemHostAlloc",
    "cuMipmappedArrayCreate",
];

/// Dropping it leaves CUPTI as it was found.
pub struct Activity {
    cupti: &'static Cupti,
    kinds: Vec<u32>,
    thread_ids: Option<u32>,
    /// When to start on kernels, copies and calls. `None` once they are on.
    work_from_ns: Option<i64>,
    started: Instant,
    flushed: Instant,
}

impl Activity {
    pub fn start(cupti: &'static Cupti, options: &Options) -> Result<Activity, String> {
        let api = &cupti.api;
        // SAFETY: the pointers are writable, and the callbacks have CUPTI's signatures.
        let mut activity = unsafe {
            let thread_ids = fetch(|kind| api.cuptiGetThreadIdType(kind));
            api.cuptiSetThreadIdType(SYSTEM_THREAD_IDS);
            // PyTorch's profiler leaves a clock of its own behind, and WSL has another by default.
            let is_unix = |time: u64| (time as i64 - os::now_ns()).abs() < SECOND_NS;
            if options.mode == Mode::InProcess
                || !fetch(|time| api.cuptiGetTimestamp(time)).is_some_and(is_unix)
            {
                api.cuptiActivityRegisterTimestampCallback(unix_clock);
            }
            Activity {
                cupti,
                kinds: Vec::new(),
                thread_ids,
                work_from_ns: Some(options.window.start_ns),
                started: Instant::now(),
                flushed: Instant::now(),
            }
        };
        // SAFETY: as above.
        let status = match unsafe {
            api.cuptiActivityRegisterCallbacks(buffers::requested, buffers::completed)
        } {
            0 => activity.enable(kind::MEMORY),
            status => status,
        };
        if status != 0 {
            let (version, error) = (cupti.version, cupti.explain(status));
            return Err(format!(
                "CUPTI {version} does not start ({error}). Try `gpuscope doctor`."
            ));
        }
        // Memory is followed during a delay too, to know what is held when the window opens.
        activity.enable(kind::MEMORY_POOL);
        activity.enable(kind::CONTEXT);
        // SAFETY: it takes no pointer.
        unsafe { api.cuptiActivityEnableAllocationSource(1) };
        activity.enable_work(options.mode == Mode::Injected);
        queue::submit(0, |out| {
            out.metadata("cupti_version", &cupti.version.to_string(), None, None)
        });
        Ok(activity)
    }

    fn enable(&mut self, kind: u32) -> c_int {
        // SAFETY: it takes no pointer.
        let status = unsafe { self.cupti.api.cuptiActivityEnable(kind) };
        if status == 0 {
            self.kinds.push(kind);
        }
        status
    }

    /// Starts on kernels, copies and calls, once the window has opened.
    fn enable_work(&mut self, cuda_start: bool) {
        if self.work_from_ns.take_if(|from_ns| os::now_ns() >= *from_ns).is_none() {
            return;
        }
        // Calls come first, so that no kernel lacks its launch. Once CUDA is running, enabling
        // them one by one has no effect, so all are enabled and the others disabled.
        if !(cuda_start && self.switch_calls(1, calls::is_recorded)) {
            self.enable(kind::RUNTIME);
            self.enable(kind::DRIVER);
            self.switch_calls(0, |name| !name.is_empty() && !calls::is_recorded(name));
        }
        for kind in [kind::MEMCPY, kind::MEMCPY_PEER, kind::MEMSET] {
            self.enable(kind);
        }
        if let status @ 1.. = self.enable(kind::CONCURRENT_KERNEL) {
            let error = self.cupti.explain(status);
            log::warn("no-cupti", format!("kernels are not recorded: CUPTI refuses ({error})"));
        }
    }

    /// Returns false before CUPTI 12.5, which records all calls or none.
    fn switch_calls(&self, on: u8, which: fn(&str) -> bool) -> bool {
        let Cupti { api, calls, .. } = self.cupti;
        let ids = |domain| calls.ids(domain, which);
        // SAFETY: neither takes a pointer.
        unsafe {
            ids(RUNTIME).all(|id| api.cuptiActivityEnableRuntimeApi(id, on) != ABSENT)
                && ids(DRIVER).all(|id| api.cuptiActivityEnableDriverApi(id, on) != ABSENT)
        }
    }

    fn collect(&self, forced: u32) {
        let api = &self.cupti.api;
        // SAFETY: this is none of CUPTI's callbacks, and the count is writable.
        let dropped = unsafe {
            api.cuptiActivityFlushAll(forced);
            fetch(|count| api.cuptiActivityGetNumDroppedRecords(ptr::null_mut(), 0, count))
        };
        if let Some(count @ 1..) = dropped {
            log::note(word::WARNING, "cupti-dropped", count as i64, "CUPTI dropped records".into());
        }
    }
}

impl Source for Activity {
    fn lifetime(&self) -> Lifetime {
        Lifetime::Activity
    }

    fn drain(&self) -> Option<Drain> {
        Some(Box::new(|out, round| {
            decode::release_calls(
                out,
                if round == Round::Routine { os::now_ns() } else { i64::MAX },
            )
        }))
    }

    /// With `--accesses`, allocations and their stacks come from that source.
    fn listener(&self) -> Option<Listener> {
        (!accesses::is_on()).then_some(Listener {
            wants: |_, name| ALLOCATING_CALLS.iter().any(|start| name.starts_with(start)),
            called: |_, _, data| {
                if data.is_entering() && queue::is_open() {
                    stacks::remember_call(data.correlation);
                }
            },
        })
    }

    fn poll(&mut self) {
        self.enable_work(false);
        if self.flushed.elapsed() >= FLUSH_EVERY.min(self.started.elapsed() / 10) {
            self.settle(Duration::ZERO);
            buffers::adapt();
            self.flushed = Instant::now();
        }
    }

    /// Synchronising the device would wait too, but it breaks a graph capture, and never returns
    /// from a kernel that waits for another rank.
    fn settle(&self, timeout: Duration) {
        let (settled, started) = (buffers::all_returned(), Instant::now());
        self.collect(0);
        while !settled() && started.elapsed() < timeout {
            thread::sleep(Duration::from_millis(5));
            self.collect(0);
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        let api = &self.cupti.api;
        for &kind in self.kinds.iter().rev() {
            // SAFETY: it takes no pointer.
            unsafe { api.cuptiActivityDisable(kind) };
        }
        self.switch_calls(0, calls::is_recorded);
        self.collect(1);
        // SAFETY: neither takes a pointer.
        unsafe {
            api.cuptiActivityEnableAllocationSource(0);
            self.thread_ids.map(|kind| api.cuptiSetThreadIdType(kind));
        }
    }
}

extern "C" fn unix_clock() -> u64 {
    os::now_ns() as u64
}
