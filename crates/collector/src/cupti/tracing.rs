//! Turns CUPTI's records on, and leaves CUPTI as it was found.

use std::ffi::c_int;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use gpuscope_format::word;

use super::api::Cupti;
use super::buffers;
use super::callbacks::Subscription;
use super::calls::{self, DRIVER, RUNTIME};
use super::records::kind;
use crate::dynamic::{ABSENT, fetch};
use crate::gpus::driver;
use crate::options::{Mode, Options};
use crate::os::{self, SECOND_NS};
use crate::{accesses, intercept, queue, session};

const SYSTEM_THREAD_IDS: u32 = 1;
const NOT_COMPATIBLE: c_int = 14;
const MULTIPLE_SUBSCRIBERS: c_int = 39;

pub struct Tracing {
    cupti: &'static Cupti,
    subscription: Option<Subscription>,
    kinds: Vec<u32>,
    thread_ids: Option<u32>,
    work_enabled: bool,
}

/// A diagnostic's code, and the reason.
pub type Refusal = (&'static str, String);

impl Tracing {
    pub fn start(options: &Options) -> Result<Tracing, Refusal> {
        if options.mode == Mode::InProcess {
            driver::library().map_err(|why| ("no-driver", why))?;
        }
        let cupti = Cupti::load(&options.packages).map_err(|why| ("no-cupti", why))?;
        let api = &cupti.api;
        let busy =
            || ("stepped-aside", "another profiler has CUPTI, which serves only one.".into());
        if is_tracing(cupti) {
            return Err(busy());
        }
        let subscription = Subscription::new(cupti, options);
        // Inside a running program the subscriber may be a profiler that has long finished.
        if options.mode == Mode::Injected
            && subscription.as_ref().err() == Some(&MULTIPLE_SUBSCRIBERS)
        {
            return Err(busy());
        }
        if subscription.is_err() {
            accesses::lose_sight();
        }
        // SAFETY: the pointers are writable, and the callbacks have CUPTI's signatures.
        let mut tracing = unsafe {
            let thread_ids = fetch(|kind| api.cuptiGetThreadIdType(kind));
            api.cuptiSetThreadIdType(SYSTEM_THREAD_IDS);
            // PyTorch's profiler leaves a clock of its own behind, and WSL has another by default.
            let is_unix = |time: u64| (time as i64 - os::now_ns()).abs() < SECOND_NS;
            if options.mode == Mode::InProcess
                || !fetch(|time| api.cuptiGetTimestamp(time)).is_some_and(is_unix)
            {
                api.cuptiActivityRegisterTimestampCallback(unix_clock);
            }
            Tracing {
                cupti,
                subscription: subscription.ok(),
                kinds: Vec::new(),
                thread_ids,
                work_enabled: false,
            }
        };
        // SAFETY: as above.
        let status = match unsafe {
            api.cuptiActivityRegisterCallbacks(buffers::requested, buffers::completed)
        } {
            0 => tracing.enable(kind::MEMORY),
            status => status,
        };
        if status != 0 {
            let (version, error) = (cupti.version, cupti.explain(status));
            return Err((
                "no-cupti",
                format!("CUPTI {version} does not start ({error}). Try `gpuscope doctor`."),
            ));
        }
        // Memory is followed during a delay too, to know what is held when the window opens.
        tracing.enable(kind::MEMORY_POOL);
        tracing.enable(kind::CONTEXT);
        // SAFETY: it takes no pointer.
        unsafe { api.cuptiActivityEnableAllocationSource(1) };
        if os::now_ns() >= options.window.start_ns {
            tracing.enable_work_at(options.mode == Mode::Injected);
        }
        intercept::other_profilers(cupti.library);
        queue::submit(0, |out| {
            out.metadata("cupti_version", &cupti.version.to_string(), None, None)
        });
        Ok(tracing)
    }

    fn enable(&mut self, kind: u32) -> c_int {
        // SAFETY: it takes no pointer.
        let status = unsafe { self.cupti.api.cuptiActivityEnable(kind) };
        if status == 0 {
            self.kinds.push(kind);
        }
        status
    }

    /// Starts on kernels, copies and calls, unless it has already.
    pub fn enable_work(&mut self) {
        self.enable_work_at(false);
    }

    fn enable_work_at(&mut self, cuda_start: bool) {
        if std::mem::replace(&mut self.work_enabled, true) {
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
            session::complain(
                "no-cupti",
                format!("kernels are not recorded: CUPTI refuses ({error})"),
            );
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

    /// Says whether there was a subscription to give up.
    pub fn unsubscribe(&mut self) -> bool {
        self.subscription.take().is_some()
    }

    /// Collects the buffers whose work has ended.
    pub fn flush(&self) {
        self.collect(0);
        buffers::adapt();
    }

    fn collect(&self, forced: u32) {
        let api = &self.cupti.api;
        // SAFETY: this is none of CUPTI's callbacks, and the count is writable.
        let dropped = unsafe {
            api.cuptiActivityFlushAll(forced);
            fetch(|count| api.cuptiActivityGetNumDroppedRecords(ptr::null_mut(), 0, count))
        };
        if let Some(count @ 1..) = dropped {
            session::note(
                word::WARNING,
                "cupti-dropped",
                count as i64,
                "CUPTI dropped records".into(),
            );
        }
    }

    /// Waits for the work launched so far. Synchronising the device would do that too, but it
    /// breaks a graph capture, and never returns from a kernel that waits for another rank.
    pub fn settle(&self, grace: Duration) {
        let (settled, started) = (buffers::all_returned(), Instant::now());
        self.collect(0);
        while !settled() && started.elapsed() < grace {
            thread::sleep(Duration::from_millis(5));
            self.collect(0);
        }
    }
}

impl Drop for Tracing {
    fn drop(&mut self) {
        self.subscription = None;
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

/// Whether someone else records kernels. CUPTI has no call that asks, but it refuses to enable
/// the serial kind of kernel record while the concurrent kind is on.
fn is_tracing(cupti: &Cupti) -> bool {
    // SAFETY: neither takes a pointer.
    unsafe {
        let status = cupti.api.cuptiActivityEnable(kind::KERNEL);
        if status == 0 {
            cupti.api.cuptiActivityDisable(kind::KERNEL);
        }
        status == NOT_COMPATIBLE
    }
}

extern "C" fn unix_clock() -> u64 {
    os::now_ns() as u64
}
