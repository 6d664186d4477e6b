//! Starts the Python hooks in a job that kept them from starting with the interpreter, because it
//! replaced `PYTHONPATH` or ran Python with `-E`, `-I` or `-S`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{env, mem, ptr};

use super::elf;

type Object = *mut c_void;

const PY_EVAL_INPUT: c_int = 258;
const START: &CStr = c"'_gpuscope_hooks' in __import__('sys').modules \
    or __import__('runpy').run_path(__import__('os').environ['GPUSCOPE_HOOKS'])";

/// # Safety
/// `T` is the type of a pointer to the function of that name.
unsafe fn function<T: Copy>(name: &CStr) -> Option<T> {
    // SAFETY: the caller's promise.
    elf::exported(None, name).map(|address| unsafe { mem::transmute_copy(&address) })
}

/// Asks Python's main thread to look when it can. As a rule that is on its return from the call
/// that started CUDA, and so before the first tensor.
pub fn schedule() -> Option<()> {
    type Add = unsafe extern "C" fn(extern "C" fn(Object) -> c_int, Object) -> c_int;
    env::var_os("GPUSCOPE_HOOKS")?;
    // SAFETY: these are the signatures of Python's stable interface, and neither needs its lock.
    unsafe {
        if function::<unsafe extern "C" fn() -> c_int>(c"Py_IsInitialized")?() != 0 {
            function::<Add>(c"Py_AddPendingCall")?(on_main_thread, ptr::null_mut());
        }
    }
    Some(())
}

extern "C" fn on_main_thread(_: Object) -> c_int {
    start();
    0
}

fn start() -> Option<()> {
    type Run = unsafe extern "C" fn(*const c_char, c_int, Object, Object, Object) -> Object;
    // SAFETY: these are Python's signatures, and a pending call holds its lock.
    unsafe {
        let run = function::<Run>(c"PyRun_StringFlags")?;
        let release = function::<unsafe extern "C" fn(Object)>(c"Py_DecRef")?;
        let clear_error = function::<unsafe extern "C" fn()>(c"PyErr_Clear")?;
        let names = function::<unsafe extern "C" fn() -> Object>(c"PyDict_New")?();
        if !names.is_null() {
            release(run(START.as_ptr(), PY_EVAL_INPUT, names, names, ptr::null_mut()));
            release(names);
        }
        clear_error();
    }
    Some(())
}
