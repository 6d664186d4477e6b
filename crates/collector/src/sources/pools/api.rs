//! The entry points of `gpuscope.h`, `gpuscope.pool` and the Python hooks.

use std::ffi::{c_char, c_int};

use gpuscope_format::word;

use super::event::{Event, Memory, has_stack};
use super::inbox::{self, Inbox};
use crate::runtime::dynamic::{bytes, text};
use crate::runtime::{os, queue};
use crate::stacks;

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
    let actions = [word::ALLOC, word::FREE, word::SEGMENT_ALLOC, word::SEGMENT_FREE, word::OOM];
    let Some(&action) = actions.get(action as usize) else { return };
    // A pool may answer a request for no bytes with a null pointer, and be given it back.
    if !queue::is_open() || (address == 0 && action != word::OOM) {
        return;
    }
    // SAFETY: the caller's promise.
    let name: &[u8] = match unsafe { bytes(pool) } {
        b"" => b"pool",
        // The analyses give these layers a meaning of their own.
        b"driver" => b"driver pool",
        b"pytorch" => b"pytorch pool",
        name => name,
    };
    os::guard((), || {
        let stack = has_stack(action).then(|| stacks::capture(size));
        inbox::with(|inbox| {
            let Some(layer) = inbox.name(name) else { return };
            let event = Memory {
                time_ns: os::unique_now_ns(),
                action,
                layer,
                device,
                address,
                size: size.min(i64::MAX as u64),
                requested: requested.min(i64::MAX as u64),
                stream,
                pool: 0,
                stack: stack.and_then(stacks::intern),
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
    let (key, value, layer) = unsafe { (text(key), text(value), bytes(layer)) };
    enter(|inbox| {
        let layer = (!layer.is_empty()).then(|| inbox.name(layer)).flatten();
        let device = (device >= 0).then_some(device);
        inbox.push(Event::Metadata { key: key.into(), value: value.into(), device, layer });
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
    let (code, message) = unsafe { (text(code), text(message)) };
    let severity = if is_warning { word::WARNING } else { word::INFO };
    queue::submit(message.len(), move |out| out.diagnostic(severity, &code, 1, &message));
}

/// Python is about to free the frames of threads that may still be allocating.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_hook_python_exits() {
    stacks::leave_python();
}
