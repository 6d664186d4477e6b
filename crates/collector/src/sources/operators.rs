//! PyTorch's operators and modules as ranges, on the thread that runs them.
//!
//! Operators come from a global `RecordFunction` callback, which sees the autograd threads too and
//! leaves the profiler free for the job. Modules come from the Python hook.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::sync::Mutex;

use gpuscope_format::{StrId, word};

use super::nvtx::ranges::{self, Event};
use crate::runtime::dynamic::{Library, bytes};
use crate::runtime::{elf, os, queue};

/// An asynchronous operator ends on another thread, so its entry stays until it is pushed out.
const MAX_OPEN: usize = 512;

struct Open {
    /// The address of the `RecordFunction` or the module.
    key: usize,
    start_ns: i64,
}

thread_local!(static OPEN: RefCell<Vec<Open>> = const { RefCell::new(Vec::new()) });

fn open(key: usize) {
    if !queue::is_open() {
        return;
    }
    // The thread may be ending, and then has no list.
    let _ = OPEN.try_with(|open| {
        let mut open = open.borrow_mut();
        if open.len() == MAX_OPEN {
            open.remove(0);
        }
        open.push(Open { key, start_ns: os::now_ns() });
    });
}

/// Ranges need not end in order: a program can call `record_function`'s methods by hand.
fn close(key: usize, name: &[u8], kind: StrId) {
    let found = OPEN.try_with(|open| {
        let mut open = open.borrow_mut();
        let depth = open.iter().rposition(|entry| entry.key == key)?;
        Some((depth as u32, open.remove(depth).start_ns))
    });
    if let Ok(Some((depth, start_ns))) = found {
        ranges::report(Event::Ended { start_ns, kind, depth }, name);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_module_enter(module: usize) {
    os::guard((), || open(module));
}

/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuscope_module_leave(module: usize, name: *const c_char) {
    // SAFETY: the caller's promise.
    let name = unsafe { bytes(name) };
    os::guard((), || close(module, name, word::MODULE));
}

/// `at::RecordFunctionCallback`. The Python hook checks the layout.
#[repr(C)]
struct Callback {
    start: unsafe extern "C" fn(*mut usize, *const c_void) -> *mut usize,
    end: unsafe extern "C" fn(*const c_void, *mut c_void),
    sampling: f64,
    scopes: [bool; 10],
    needs: [bool; 3],
}

/// `FUNCTION`, `BACKWARD_FUNCTION` and `TORCHSCRIPT_FUNCTION`.
const OPERATOR_SCOPES: [usize; 3] = [0, 1, 2];
/// `USER_SCOPE`, which is `torch.profiler.record_function`.
const USER_SCOPES: [usize; 1] = [7];

struct Torch {
    add: unsafe extern "C" fn(Callback) -> u64,
    remove: unsafe extern "C" fn(u64),
    name: unsafe extern "C" fn(*const c_void) -> *const c_char,
}

static TORCH: std::sync::OnceLock<Option<Torch>> = std::sync::OnceLock::new();
static HANDLES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

fn find() -> Option<Torch> {
    // Elsewhere the place for `start`'s result does not come as its first argument.
    if !cfg!(target_arch = "x86_64") {
        return None;
    }
    let library = Library::loaded(elf::named("libtorch_cpu.so")?.path())?;
    // SAFETY: the mangled names give the signatures.
    unsafe {
        Some(Torch {
            add: library.get("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE")?,
            remove: library.get("_ZN2at14removeCallbackEm")?,
            name: library.get("_ZNK2at14RecordFunction4nameEv")?,
        })
    }
}

/// Returns an empty `std::unique_ptr`.
unsafe extern "C" fn start(result: *mut usize, function: *const c_void) -> *mut usize {
    os::guard((), || open(function as usize));
    // SAFETY: C++ passes room for the result.
    unsafe { result.write(0) };
    result
}

unsafe extern "C" fn end<const USER: bool>(function: *const c_void, _context: *mut c_void) {
    let Some(Some(torch)) = TORCH.get() else { return };
    // SAFETY: PyTorch passes a live `RecordFunction`, whose name lives as long as it does.
    let name = unsafe { bytes((torch.name)(function)) };
    let kind = if USER { word::ANNOTATION } else { word::OPERATOR };
    os::guard((), || close(function as usize, name, kind));
}

/// Turns operator ranges on or off, and says whether this PyTorch allows them.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_torch_operators(on: bool) -> bool {
    let Some(torch) = TORCH.get_or_init(|| os::guard(None, find)) else { return false };
    let mut handles = os::lock(&HANDLES);
    for handle in handles.drain(..) {
        // SAFETY: the handle came from `add`.
        unsafe { (torch.remove)(handle) };
    }
    if on {
        let mut add = |wanted: &[usize], end| {
            let scopes = std::array::from_fn(|scope| wanted.contains(&scope));
            let callback = Callback { start, end, sampling: 1.0, scopes, needs: [false; 3] };
            // SAFETY: the callback is plain data, and this library is never unloaded.
            handles.push(unsafe { (torch.add)(callback) });
        };
        add(&OPERATOR_SCOPES, end::<false>);
        add(&USER_SCOPES, end::<true>);
    }
    true
}
