//! Starts the Python hooks in a job that kept them from starting with the interpreter, because it
//! replaced `PYTHONPATH` or ran Python with `-E`, `-I` or `-S`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{env, ptr};

use crate::runtime::dynamic::Library;

type Object = *mut c_void;

const PY_EVAL_INPUT: c_int = 258;
const START: &CStr = c"'_gpuscope_hooks' in __import__('sys').modules \
    or __import__('runpy').run_path(__import__('os').environ['GPUSCOPE_HOOKS'])";

/// Asks Python's main thread to look when it can. As a rule that is on its return from the call
/// that started CUDA, and so before the first tensor.
pub fn schedule() -> Option<()> {
    type Add = unsafe extern "C" fn(extern "C" fn(Object) -> c_int, Object) -> c_int;
    env::var_os("GPUSCOPE_HOOKS")?;
    let python = Library::program()?;
    // SAFETY: these are the signatures of Python's stable interface, and neither needs its lock.
    unsafe {
        if python.get::<unsafe extern "C" fn() -> c_int>("Py_IsInitialized")?() != 0 {
            python.get::<Add>("Py_AddPendingCall")?(on_main_thread, ptr::null_mut());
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
    let python = Library::program()?;
    // SAFETY: these are Python's signatures, and a pending call holds its lock.
    unsafe {
        let run = python.get::<Run>("PyRun_StringFlags")?;
        let release = python.get::<unsafe extern "C" fn(Object)>("Py_DecRef")?;
        let clear_error = python.get::<unsafe extern "C" fn()>("PyErr_Clear")?;
        let names = python.get::<unsafe extern "C" fn() -> Object>("PyDict_New")?();
        if !names.is_null() {
            release(run(START.as_ptr(), PY_EVAL_INPUT, names, names, ptr::null_mut()));
            release(names);
        }
        clear_error();
    }
    Some(())
}
