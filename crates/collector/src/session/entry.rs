//! The entry points for the CUDA driver and for `gpuscope.recording`.

use std::ffi::{OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::{env, slice};

use super::requests::{self, Request};
use crate::runtime::dynamic::{bytes, text};
use crate::runtime::options::{Mode, Options};
use crate::runtime::{os, queue};
use crate::sources::nvtx::ranges::{self, Event};

/// Ranges and pools may report before CUDA starts, so the queue opens as the library loads.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        os::guard((), || {
            if env::var_os("GPUSCOPE_OUTPUT").is_some() {
                os::quiet_panics();
                queue::open();
            }
        });
    }
    on_load
};

/// The driver calls this from `cuInit`. It always reports success, so that CUDA starts.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> c_int {
    os::guard((), || {
        let options = Options::new(Mode::Injected, env::vars_os());
        if options.raw("output").is_some() && queue::is_open() {
            if os::now_ns() > options.window.end_ns {
                queue::close();
            } else if let Err(why) = super::start(options) {
                os::warn(&why);
            }
        }
    });
    1
}

/// # Safety
/// `settings` is a null-terminated array of `NAME=value` strings.
unsafe fn options(mode: Mode, settings: *const *const c_char) -> Options {
    // SAFETY: the walk stops at the terminator.
    let entries = (0..).map(|index| unsafe { bytes(*settings.add(index)) });
    let variables = entries.map_while(|entry| {
        let mut parts = entry.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        Some((parts.next()?.into(), parts.next()?.into()))
    });
    Options::new(mode, variables)
}

/// Copies as much of `text` as fits, and ends it with a zero.
///
/// # Safety
/// `reply` has room for `size` bytes, which is at least 1.
unsafe fn answer(text: &str, reply: *mut u8, size: usize) {
    // SAFETY: the caller's promise.
    let reply = unsafe { slice::from_raw_parts_mut(reply, size) };
    let length = text.len().min(size - 1);
    reply[..length].copy_from_slice(&text.as_bytes()[..length]);
    reply[length] = 0;
}

/// Starts a recording. If it cannot, it returns false and leaves the reason in `reply`.
///
/// # Safety
/// As for `options` and `answer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_start(
    settings: *const *const c_char,
    sensors_only: bool,
    reply: *mut u8,
    size: usize,
) -> bool {
    let mode = if sensors_only { Mode::SensorsOnly } else { Mode::InProcess };
    let result = os::guard(Err("internal error".into()), || {
        // SAFETY: the caller's promise.
        super::start(unsafe { options(mode, settings) })
    });
    // SAFETY: the caller's promise.
    result.map_err(|why| unsafe { answer(&why, reply, size) }).is_ok()
}

/// Ends the recording, and says whether the file was closed in time.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_stop() -> bool {
    requests::ask(Request::Stop)
}

/// Says what this machine can record.
///
/// # Safety
/// As for `options` and `answer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_probe(
    settings: *const *const c_char,
    reply: *mut u8,
    size: usize,
) {
    let report = os::guard(String::new(), || {
        // SAFETY: the caller's promise.
        super::probe::report(&unsafe { options(Mode::InProcess, settings) }.packages())
    });
    // SAFETY: the caller's promise.
    unsafe { answer(&report, reply, size) }
}

/// Opens a range on this thread.
///
/// # Safety
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_range_push(name: *const c_char) {
    // SAFETY: the caller's promise.
    ranges::report(Event::Push(0), unsafe { bytes(name) });
}

#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_range_pop() {
    ranges::report(Event::Pop(0), &[]);
}

/// Adds a range that was timed elsewhere.
///
/// # Safety
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_span(name: *const c_char, start_ns: i64, end_ns: i64) {
    // SAFETY: the caller's promise.
    ranges::report(Event::Span(start_ns, end_ns), unsafe { bytes(name) });
}

/// Adds a row to `metadata`. With only sensors, the first one says that the job has started.
///
/// # Safety
/// Both are null or C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_fact(key: *const c_char, value: *const c_char) {
    // SAFETY: the caller's promise.
    let (key, value) = unsafe { (text(key), text(value)) };
    queue::submit(key.len() + value.len(), move |out| {
        out.want_file();
        out.metadata(&key, &value, None, None);
    });
}
