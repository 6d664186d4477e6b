//! Turns an abort, which is how Rust answers a failed allocation, into a message and status 2.

use std::sync::OnceLock;

use pyo3::prelude::*;

static MESSAGE: OnceLock<String> = OnceLock::new();

extern "C" fn exit(_signal: libc::c_int) {
    let message = MESSAGE.get().map_or("", String::as_str);
    // SAFETY: both calls are allowed in a signal handler, and the message is never freed.
    unsafe {
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(2);
    }
}

#[pyfunction]
pub fn exit_on_abort(message: String) {
    MESSAGE.get_or_init(|| message);
    // SAFETY: `exit` has a handler's signature, and Python never unloads an extension.
    unsafe { libc::signal(libc::SIGABRT, exit as *const () as libc::sighandler_t) };
}
