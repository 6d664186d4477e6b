//! The entry points of `gpuscope.h`, `gpuscope.pool` and the Python hooks.

use std::ffi::{CStr, c_char, c_int};

use gpuscope_format::word;

use super::event::{Action, Event, Memory};
use super::inbox::{self, Inbox};
use super::stacks;
use crate::{os, queue};

/// # Safety
/// `text` is null or a C string that outlives the result.
pub unsafe fn bytes<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

fn text(bytes: Option<&[u8]>) -> Box<str> {
    String::from_utf8_lossy(bytes.unwrap_or_default()).into()
}

/// Runs `work` if something is being recorded, and lets no panic out.
pub fn enter(work: impl FnOnce(&mut Inbox)) {
    os::guard(None, || inbox::with(work));
}

/// One event of any pool. Programs built against `gpuscope.h` look this name up, so neither its
/// arguments nor the numbers of the actions may change.
///
/// # Safety
/// `pool` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_pool_event_v1(
    action: c_int,
    pool: *const c_char,
    device: c_int,
    address: u64,
    size: u64,
    requested: u64,
    stream: u64,
) {
    let action = match action {
        0 => Action::Alloc,
        1 => Action::Free,
        2 => Action::SegmentAlloc,
        3 => Action::SegmentFree,
        4 => Action::Oom,
        _ => return,
    };
    // A pool may answer a request for no bytes with a null pointer, and be given it back.
    if !queue::is_open() || (address == 0 && action != Action::Oom) {
        return;
    }
    // SAFETY: the caller's promise.
    let name: &[u8] = match unsafe { bytes(pool) } {
        None | Some(b"") => b"pool",
        // The analyses give these layers a meaning of their own.
        Some(b"driver") => b"driver pool",
        Some(b"pytorch") => b"pytorch pool",
        Some(name) => name,
    };
    os::guard((), || {
        let seen = action.takes().then(|| stacks::look(size));
        inbox::with(|inbox| {
            let Some(layer) = inbox.name(name) else { return };
            let event = Memory {
                time_ns: inbox.now_ns(),
                action,
                layer,
                device,
                address,
                size: size.min(i64::MAX as u64),
                requested: requested.min(i64::MAX as u64),
                stream,
                pool: 0,
                stack: seen.and_then(|seen| inbox.stacks.intern(seen)),
                thread: os::thread_id() as i32,
            };
            inbox.push_memory(event);
        });
    });
}

/// A row of `metadata`. A negative device, or a null layer, is none.
///
/// # Safety
/// Each pointer is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_hook_metadata(
    key: *const c_char,
    value: *const c_char,
    device: c_int,
    layer: *const c_char,
) {
    // SAFETY: the caller's promise.
    let (key, value, layer) = unsafe { (bytes(key), bytes(value), bytes(layer)) };
    enter(|inbox| {
        let layer = layer.and_then(|layer| inbox.name(layer));
        let device = (device >= 0).then_some(device);
        inbox.push(Event::Metadata { key: text(key), value: text(value), device, layer });
    });
}

/// A row of `diagnostics`.
///
/// # Safety
/// Each pointer is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_hook_diagnostic(
    is_warning: bool,
    code: *const c_char,
    message: *const c_char,
) {
    // SAFETY: the caller's promise.
    let (code, message) = unsafe { (bytes(code), bytes(message)) };
    let severity = if is_warning { word::WARNING } else { word::INFO };
    enter(|inbox| {
        inbox.push(Event::Diagnostic { severity, code: text(code), message: text(message) });
    });
}

/// Python is about to free the frames of threads that may still be allocating.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_hook_python_exits() {
    stacks::leave_python();
}
