//! The functions of `libtorch_cpu.so` that add and remove `RecordFunction` callbacks.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::runtime::dynamic::{Library, bytes};
use crate::runtime::{elf, os};

/// Returns an empty `std::unique_ptr`, in the place that its first argument gives.
pub type Start = unsafe extern "C" fn(*mut usize, *const c_void) -> *mut usize;
pub type End = unsafe extern "C" fn(*const c_void, *mut c_void);

/// `FUNCTION`, `BACKWARD_FUNCTION` and `TORCHSCRIPT_FUNCTION`.
pub const OPERATOR_SCOPES: &[usize] = &[0, 1, 2];
/// `USER_SCOPE`, which is `torch.profiler.record_function`.
pub const USER_SCOPES: &[usize] = &[7];

/// `at::RecordFunctionCallback`. The Python hook checks the layout.
#[repr(C)]
struct RecordFunctionCallback {
    start: Start,
    end: Option<End>,
    sampling: f64,
    scopes: [bool; 10],
    /// Inputs, outputs and ids.
    needs: [bool; 3],
}

pub struct Torch {
    add: unsafe extern "C" fn(RecordFunctionCallback) -> u64,
    remove: unsafe extern "C" fn(u64),
    name: unsafe extern "C" fn(*const c_void) -> *const c_char,
    /// The `TensorImpl` of every undefined tensor.
    pub undefined: Option<usize>,
}

impl Torch {
    pub fn get() -> Option<&'static Torch> {
        static TORCH: OnceLock<Option<Torch>> = OnceLock::new();
        TORCH.get_or_init(|| os::guard(None, Torch::find)).as_ref()
    }

    fn find() -> Option<Torch> {
        // Elsewhere the place for `Start`'s result does not come as its first argument.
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
                undefined: library.address("_ZN3c1019UndefinedTensorImpl10_singletonE"),
            })
        }
    }

    /// # Safety
    /// `function` is a `RecordFunction` that outlives the result.
    pub unsafe fn name<'a>(&self, function: *const c_void) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { bytes((self.name)(function)) }
    }
}

/// A global callback, which sees the autograd threads too and leaves the profiler to the job.
pub struct Callback {
    scopes: &'static [usize],
    start: Start,
    end: Option<End>,
    needs_inputs: bool,
    /// 0 while it is off.
    handle: AtomicU64,
}

impl Callback {
    pub const fn new(
        scopes: &'static [usize],
        start: Start,
        end: Option<End>,
        needs_inputs: bool,
    ) -> Callback {
        Callback { scopes, start, end, needs_inputs, handle: AtomicU64::new(0) }
    }

    pub fn is_on(&self) -> bool {
        self.handle.load(Relaxed) != 0
    }

    /// Any thread may switch it, one at a time. What has started still gets its `end`.
    pub fn switch(&self, on: bool) {
        let Some(torch) = (on != self.is_on()).then(Torch::get).flatten() else { return };
        if on {
            let callback = RecordFunctionCallback {
                start: self.start,
                end: self.end,
                sampling: 1.0,
                scopes: std::array::from_fn(|scope| self.scopes.contains(&scope)),
                needs: [self.needs_inputs, false, false],
            };
            // SAFETY: the callback is plain data, and this library is never unloaded.
            self.handle.store(unsafe { (torch.add)(callback) }, Relaxed);
        } else {
            // SAFETY: the handle came from `add`.
            unsafe { (torch.remove)(self.handle.swap(0, Relaxed)) };
        }
    }
}
