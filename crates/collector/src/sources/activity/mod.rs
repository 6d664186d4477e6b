//! CUPTI's activity records: kernels, copies, calls and the driver's allocations.

mod buffers;
mod decode;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use gpuscope_format::word;

use super::{Lifetime, Source, accesses};
use crate::nvidia::callbacks::{CallbackData, Listener};
use crate::nvidia::calls::{self, DRIVER, RUNTIME};
use crate::nvidia::cupti::Cupti;
use crate::nvidia::records::kind;
use crate::runtime::dynamic::{ABSENT, fetch};
use crate::runtime::options::{Mode, Options};
use crate::runtime::os::{self, SECOND_NS};
use crate::runtime::writer::{Drain, Round};
use crate::runtime::{log, queue, traced};
use crate::stacks;

const SYSTEM_THREAD_IDS: u32 = 1;
const PER_THREAD_BUFFERS: u32 = 9;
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

const CALL_KINDS: [u32; 2] = [kind::RUNTIME, kind::DRIVER];
/// They are followed during a delay too, to know what is held when the window opens.
const MEMORY_KINDS: [u32; 3] = [kind::CONTEXT, kind::MEMORY_POOL, kind::MEMORY];
/// How long a restart waits for the writer, which looks at its queue twice in this time.
const DECODING: Duration = Duration::from_millis(100);

const GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH: usize = 4;

/// Dropping it leaves CUPTI as it was found.
pub struct Activity {
    cupti: &'static Cupti,
    has_all_calls: bool,
    thread_ids: Option<u32>,
    /// When to start on kernels and copies. `None` once they are on.
    work_from_ns: Option<i64>,
    started: Instant,
    flushed: Instant,
    withheld: buffers::Withheld,
}

impl Activity {
    pub fn start(cupti: &'static Cupti, options: &Options) -> Result<Activity, String> {
        let mut activity = Activity {
            cupti,
            has_all_calls: false,
            // SAFETY: the pointer is writable.
            thread_ids: fetch(|kind| unsafe { cupti.api.cuptiGetThreadIdType(kind) }),
            work_from_ns: (!traced::is_continuous()).then_some(options.window.start_ns),
            started: Instant::now(),
            flushed: Instant::now(),
            withheld: buffers::Withheld::default(),
        };
        attach(cupti, options.mode)?;
        // A continuous recording has its calls from callbacks.
        if !traced::is_continuous() {
            activity.enable_calls(options.mode == Mode::Injected);
        }
        activity.enable_work();
        static TRACED_BEFORE: AtomicBool = AtomicBool::new(false);
        let restarted = TRACED_BEFORE.swap(true, Relaxed);
        decode::DOUBTFUL_GRAPHS.store(restarted && cupti.confuses_graph_launches(), Relaxed);
        if cupti.is_unstable() {
            let message = "CUPTI 13.0 before Update 1 can crash or hang a job, so it is flushed only \
                           at the end, and a kill loses more. Install nvidia-cuda-cupti 13.0.85 or later.";
            os::warn(message);
            log::note(word::WARNING, "cupti-unstable", 1, message.into());
        }
        queue::submit(0, |out| {
            out.metadata("cupti_version", &cupti.version.to_string(), None, None)
        });
        Ok(activity)
    }

    /// Once CUDA is running, enabling calls one by one has no effect, so all are enabled and the
    /// others disabled. CUPTI then slows every call, even after the recording.
    fn enable_calls(&mut self, cuda_start: bool) {
        if !(cuda_start && switch_calls(self.cupti, 1, calls::is_recorded)) {
            self.has_all_calls = true;
            switch(self.cupti, true, &CALL_KINDS);
            switch_calls(self.cupti, 0, |call| !call.is_empty() && !calls::is_recorded(call));
        }
    }

    /// Starts on kernels and copies, once the window has opened.
    fn enable_work(&mut self) {
        if self.work_from_ns.take_if(|from_ns| os::now_ns() >= *from_ns).is_none() {
            return;
        }
        let now_ns = os::now_ns();
        // Queued first, so that it precedes every buffer with kernels.
        queue::submit(0, move |out| out.cover_from(now_ns));
        if let status @ 1.. = switch_work(self.cupti, true) {
            queue::submit(0, |out| out.cover_from(i64::MAX));
            let error = self.cupti.explain(status);
            log::warn("no-cupti", format!("kernels are not recorded: CUPTI refuses ({error})"));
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

    fn listener(&self) -> Option<Listener> {
        Some(Listener {
            wants: |_, name| allocates(name) || name.starts_with("cuGraphInstantiateWith"),
            called: |_, name, data| match data.call.is_entering() && queue::is_open() {
                true if allocates(name) => stacks::remember_call(data.correlation),
                true => note_device_graph(name, data),
                false => {}
            },
        })
    }

    fn poll(&mut self) {
        self.enable_work();
        if self.flushed.elapsed() >= FLUSH_EVERY.min(self.started.elapsed() / 10) {
            if !self.cupti.is_unstable() {
                self.settle(Duration::ZERO);
                self.withheld.look();
            }
            buffers::adapt();
            self.flushed = Instant::now();
        }
    }

    fn replace_callbacks(&mut self) {
        if traced::is_continuous() {
            self.enable_calls(false);
        }
    }

    /// Synchronising the device would wait too, but it breaks a graph capture, and never returns
    /// from a kernel that waits for another rank.
    fn settle(&self, timeout: Duration) {
        let (now_ns, started) = (os::now_ns(), Instant::now());
        let settled = buffers::all_returned();
        collect(self.cupti, false);
        while !settled() && started.elapsed() < timeout {
            thread::sleep(Duration::from_millis(5));
            collect(self.cupti, false);
        }
        if settled() {
            queue::submit(0, move |out| out.cover_to(now_ns));
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        let api = &self.cupti.api;
        switch_work(self.cupti, false);
        if self.has_all_calls {
            self.cupti.switch(false, &CALL_KINDS);
        }
        self.cupti.switch(false, &MEMORY_KINDS);
        switch_calls(self.cupti, 0, calls::is_recorded);
        collect(self.cupti, true);
        // SAFETY: neither takes a pointer.
        unsafe {
            api.cuptiActivityEnableAllocationSource(0);
            self.thread_ids.map(|kind| api.cuptiSetThreadIdType(kind));
        }
    }
}

/// Starts CUPTI, on memory alone.
pub fn attach(cupti: &Cupti, mode: Mode) -> Result<(), String> {
    let api = &cupti.api;
    // SAFETY: the pointers are writable, and the callbacks have CUPTI's signatures.
    let status = unsafe {
        // With a buffer for each thread, a flush can send that thread's next record to a wild address.
        api.cuptiActivitySetAttribute(PER_THREAD_BUFFERS, &mut 1, &mut 0);
        api.cuptiSetThreadIdType(SYSTEM_THREAD_IDS);
        // PyTorch's profiler leaves a clock of its own behind, and WSL has another by default.
        let is_unix = |time: u64| (time as i64 - os::now_ns()).abs() < SECOND_NS;
        if mode == Mode::InProcess
            || !fetch(|time| api.cuptiGetTimestamp(time)).is_some_and(is_unix)
        {
            api.cuptiActivityRegisterTimestampCallback(unix_clock);
        }
        api.cuptiActivityRegisterCallbacks(buffers::requested, buffers::completed)
    };
    let status = if status == 0 { cupti.switch(true, &MEMORY_KINDS) } else { status };
    if status != 0 {
        let (version, error) = (cupti.version, cupti.explain(status));
        return Err(format!("CUPTI {version} does not start ({error}). Try `gpuscope doctor`."));
    }
    // SAFETY: it takes no pointer.
    unsafe { api.cuptiActivityEnableAllocationSource(1) };
    Ok(())
}

/// Takes all of CUPTI's records, and says whether they were decoded in time. The GPU must be idle.
pub fn take_all(cupti: &Cupti) -> bool {
    collect(cupti, true);
    os::wait_until(DECODING, buffers::are_decoded)
}

/// # Safety
/// As for `Cupti::finalise`.
pub unsafe fn detach(cupti: &Cupti) {
    cupti.switch(false, &MEMORY_KINDS);
    // SAFETY: the caller's promise.
    unsafe { cupti.finalise() };
    buffers::forget();
}

fn collect(cupti: &Cupti, forced: bool) {
    cupti.flush(forced);
    // SAFETY: the count is writable.
    let count = |it| unsafe { cupti.api.cuptiActivityGetNumDroppedRecords(ptr::null_mut(), 0, it) };
    let dropped = fetch(count);
    if let Some(count @ 1..) = dropped {
        log::note(word::WARNING, "cupti-dropped", count as i64, "CUPTI dropped records".into());
    }
}

/// Returns false before CUPTI 12.5, which records all calls or none.
fn switch_calls(cupti: &Cupti, on: u8, which: fn(&str) -> bool) -> bool {
    let Cupti { api, calls, .. } = cupti;
    let ids = |domain| calls.ids(domain, which);
    // SAFETY: neither takes a pointer.
    unsafe {
        ids(RUNTIME).all(|id| api.cuptiActivityEnableRuntimeApi(id, on) != ABSENT)
            && ids(DRIVER).all(|id| api.cuptiActivityEnableDriverApi(id, on) != ABSENT)
    }
}

/// Starts or stops the records of kernels and copies, and gives CUPTI's status for the kernels.
///
/// Calls stay enabled: a thread that is inside one as it is disabled gives all its later kernels
/// that call's correlation id.
pub fn switch_work(cupti: &Cupti, on: bool) -> c_int {
    switch(cupti, on, &[kind::MEMCPY, kind::MEMCPY_PEER, kind::MEMSET, kind::CONCURRENT_KERNEL])
}

fn switch(cupti: &Cupti, on: bool, kinds: &[u32]) -> c_int {
    if buffers::has_lent() && !cupti.is_unstable() {
        // A full buffer may have woken the worker thread.
        cupti.flush(false);
    }
    cupti.switch(on, kinds)
}

/// With `--accesses`, allocations and their stacks come from that source.
fn allocates(call: &str) -> bool {
    !accesses::is_on() && ALLOCATING_CALLS.iter().any(|start| call.starts_with(start))
}

/// CUPTI has records for the kernels of such a graph only in its hardware event mode.
fn note_device_graph(call: &str, data: &CallbackData) {
    // SAFETY: the third argument is the flags, or null, or points to a struct that starts with them.
    let flags = unsafe {
        match (call, *data.call.params.add(2)) {
            ("cuGraphInstantiateWithFlags", flags) => Some(flags),
            ("cuGraphInstantiateWithParams", params) => (params as *const usize).as_ref().copied(),
            _ => None,
        }
    };
    if flags.is_some_and(|flags| flags & GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH != 0) {
        let message = "graphs can be launched by the GPU itself. The kernels of such launches are \
                       not recorded, so the GPU may have been busy where the trace shows none.";
        log::note(word::WARNING, "device-graphs", 1, message.into());
    }
}

extern "C" fn unix_clock() -> u64 {
    os::now_ns() as u64
}
