//! The entry points for the CUDA driver and for `gpuscope.recording`.

use std::ffi::{OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::{env, slice};

use gpuscope_format::word;

use crate::dynamic::{bytes, text};
use crate::options::{self, Mode, Options};
use crate::ranges::{self, Event};
use crate::session::{self, Request};
use crate::{accesses, cupti, gpus, os, pools, queue};

/// Ranges and pools may report before CUDA starts, so the queue opens as the library loads.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        os::guard((), || {
            if env::var_os(options::OUTPUT).is_some() {
                os::quiet_panics();
                queue::open();
                pools::arm();
            }
        });
    }
    on_load
};

/// The driver calls this from `cuInit`. It always reports success, so that CUDA starts.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> c_int {
    os::guard((), || {
        let options = Options::read(Mode::Injected, |name| env::var_os(name));
        if let Some(options) = options.filter(|_| queue::is_open()) {
            if os::now_ns() > options.window.end_ns {
                queue::close();
            } else if let Err(why) = session::start(options) {
                os::warn(&why);
            }
        }
    });
    1
}

/// Looks a name up in a null-terminated array of `NAME=value` strings.
///
/// # Safety
/// `settings` is such an array.
unsafe fn setting(mut settings: *const *const c_char, name: &str) -> Option<OsString> {
    // SAFETY: the walk stops at the terminator.
    unsafe {
        while !(*settings).is_null() {
            if let Some([b'=', value @ ..]) = bytes(*settings).strip_prefix(name.as_bytes()) {
                return Some(OsStr::from_bytes(value).into());
            }
            settings = settings.add(1);
        }
    }
    None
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
/// As for `setting` and `answer`.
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
        let options = Options::read(mode, |name| unsafe { setting(settings, name) });
        session::start(options.ok_or("no output path was given")?)
    });
    // SAFETY: the caller's promise.
    result.map_err(|why| unsafe { answer(&why, reply, size) }).is_ok()
}

/// Ends the recording, and says whether the file was closed in time.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_stop() -> bool {
    session::ask(Request::Stop)
}

/// Says what this machine can record, in lines of `subject`, `ok` or `no`, and a text, parted by tabs.
///
/// # Safety
/// As for `setting` and `answer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_probe(
    settings: *const *const c_char,
    reply: *mut u8,
    size: usize,
) {
    let report = os::guard(String::new(), || {
        // SAFETY: the caller's promise.
        let packages = options::packages(|name| unsafe { setting(settings, name) });
        let mut facts = gpus::probe();
        facts.push(("cupti", cupti::probe(&packages)));
        if facts.iter().any(|(subject, fact)| *subject == "driver" && fact.is_ok()) {
            facts.extend(cupti::probe_counters().map(|fact| ("counters", fact)));
        }
        facts.push(("sanitizer", accesses::probe(&packages)));
        let line = |(subject, fact): (&str, Result<String, String>)| match fact {
            Ok(text) => format!("{subject}\tok\t{}\n", text.replace('\n', " ")),
            Err(text) => format!("{subject}\tno\t{}\n", text.replace('\n', " ")),
        };
        facts.into_iter().map(line).collect()
    });
    // SAFETY: the caller's promise.
    unsafe { answer(&report, reply, size) }
}

/// Opens a range on this thread. `kind` is 0 for an annotation, 1 for an operator, 2 for a module.
///
/// # Safety
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_range_push(name: *const c_char, kind: c_int) {
    let kind = match kind {
        1 => word::OPERATOR,
        2 => word::MODULE,
        _ => word::ANNOTATION,
    };
    // SAFETY: the caller's promise.
    ranges::report(Event::Push { domain: 0, kind }, unsafe { bytes(name) });
}

#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_range_pop() {
    ranges::report(Event::Pop { domain: 0 }, &[]);
}

/// Adds a range that was timed elsewhere.
///
/// # Safety
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_span(name: *const c_char, start_ns: i64, end_ns: i64) {
    // SAFETY: the caller's promise.
    ranges::report(Event::Span { start_ns, end_ns }, unsafe { bytes(name) });
}

/// Adds a fact about the process to `metadata`.
///
/// # Safety
/// Both are null or C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_fact(key: *const c_char, value: *const c_char) {
    // SAFETY: the caller's promise.
    let (key, value) = unsafe { (text(key), text(value)) };
    queue::submit(key.len() + value.len(), move |out| out.metadata(&key, &value, None, None));
}
