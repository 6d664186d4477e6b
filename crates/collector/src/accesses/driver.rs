//! What we ask of the driver from inside the job's own calls to it.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use gpuscope_format::{StrId, word};

use crate::dynamic::{fetch, functions};
use crate::gpus::driver::attribute::{COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR};
use crate::{cupti, gpus};

functions! {
    Driver {
        cuCtxGetDevice(device: *mut c_int);
        cuCtxPushCurrent_v2(context: usize);
        cuCtxPopCurrent_v2(context: *mut usize);
        cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
        cuPointerGetAttribute(value: *mut c_int, attribute: c_int, address: u64);
        cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
        cuStreamIsCapturing(stream: usize, status: *mut c_int);
        cuStreamGetId(stream: usize, id: *mut i64);
        cuStreamGetFlags(stream: usize, flags: *mut u32);
        cuStreamGetCtx(stream: usize, context: *mut usize);
        cuStreamCreate(stream: *mut usize, flags: u32);
        cuStreamDestroy_v2(stream: usize);
        cuStreamSynchronize(stream: usize);
        cuFuncGetParamInfo(function: usize, index: usize, offset: *mut usize, size: *mut usize);
        cuKernelGetParamInfo(kernel: usize, index: usize, offset: *mut usize, size: *mut usize);
        cuFuncGetName(name: *mut *const c_char, function: usize);
        cuKernelGetName(name: *mut *const c_char, kernel: usize);
        cuEventCreate(event: *mut usize, flags: u32);
        cuEventDestroy_v2(event: usize);
        cuEventRecord(event: usize, stream: usize);
        cuEventQuery(event: usize);
        cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize);
        cuMemAlloc_v2(address: *mut u64, bytes: usize);
        cuMemFree_v2(address: u64);
        cuMemHostAlloc(address: *mut u64, bytes: usize, flags: u32);
        cuMemFreeHost(address: u64);
        cuMemsetD32Async(address: u64, value: u32, count: usize, stream: usize);
        cuMemcpyHtoDAsync_v2(target: u64, source: u64, bytes: usize, stream: usize);
        cuMemcpyDtoHAsync_v2(target: u64, source: u64, bytes: usize, stream: usize);
    }
}

pub const STREAM_NON_BLOCKING: u32 = 1;
const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
const MEMORYTYPE_DEVICE: c_int = 2;
const POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
/// Handles up to this one are the legacy default stream.
const LEGACY_STREAM: usize = 1;

#[derive(Clone, Copy)]
pub struct Stream {
    pub handle: usize,
    pub id: Option<i64>,
    pub kind: Option<StrId>,
}

impl Driver {
    pub fn get() -> Option<&'static Driver> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        DRIVER.get_or_init(|| gpus::driver::library().ok().map(Driver::new)).as_ref()
    }

    pub fn device(&self) -> Option<i32> {
        // SAFETY: the pointer is writable.
        fetch(|device| unsafe { self.cuCtxGetDevice(device) })
    }

    /// Such as 90 for sm_90.
    pub fn architecture(&self, device: i32) -> Option<i32> {
        // SAFETY: the pointer is writable.
        let get = |which| fetch(|value| unsafe { self.cuDeviceGetAttribute(value, which, device) });
        Some(get(COMPUTE_CAPABILITY_MAJOR)? * 10 + get(COMPUTE_CAPABILITY_MINOR)?)
    }

    /// The device whose own memory holds an address.
    pub fn device_of(&self, address: u64) -> Option<i32> {
        // SAFETY: the pointer is writable, and both attributes are ints.
        let get =
            |which| fetch(|value| unsafe { self.cuPointerGetAttribute(value, which, address) });
        get(POINTER_ATTRIBUTE_MEMORY_TYPE).filter(|&kind| kind == MEMORYTYPE_DEVICE)?;
        get(POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    }

    pub fn context_of(&self, stream: usize) -> Option<usize> {
        // SAFETY: the pointer is writable, and the job is passing the same handle.
        fetch(|context| unsafe { self.cuStreamGetCtx(stream, context) })
    }

    /// CUPTI numbers streams in a way of its own, which `kernels` and `copies` have if it is on.
    fn stream_id(&self, stream: usize) -> Option<i64> {
        cupti::stream_id(|| self.context_of(stream), stream)
            // SAFETY: as above.
            .or_else(|| fetch(|id| unsafe { self.cuStreamGetId(stream, id) }))
    }

    /// `None` while it is being captured into a graph, when its work does not run.
    pub fn stream(&self, handle: usize) -> Option<Stream> {
        // SAFETY: the pointers are writable, and the job is passing the same handle.
        unsafe {
            let kind = if handle <= LEGACY_STREAM {
                Some(word::LEGACY)
            } else if fetch(|status| self.cuStreamIsCapturing(handle, status))? != 0 {
                return None;
            } else {
                fetch(|flags| self.cuStreamGetFlags(handle, flags)).map(|flags| {
                    if flags & STREAM_NON_BLOCKING == 0 {
                        word::BLOCKING
                    } else {
                        word::NON_BLOCKING
                    }
                })
            };
            Some(Stream { handle, id: self.stream_id(handle), kind })
        }
    }

    /// Runs `work` in a context, and so that it cannot spoil a graph that is being captured.
    pub fn within<T>(&self, context: usize, work: impl FnOnce() -> T) -> Option<T> {
        let mut mode = STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointers are writable, and both changes are undone.
        unsafe {
            if self.cuCtxPushCurrent_v2(context) != 0 {
                return None;
            }
            self.cuThreadExchangeStreamCaptureMode(&mut mode);
            let result = crate::os::guard(None, || Some(work()));
            self.cuThreadExchangeStreamCaptureMode(&mut mode);
            self.cuCtxPopCurrent_v2(&mut 0);
            result
        }
    }
}
