//! What we ask of the driver from inside the job's own calls to it.

use std::ffi::c_int;

use gpuscope_format::{StrId, word};

use crate::nvidia::cupti::Cupti;
use crate::nvidia::driver::Driver;
use crate::nvidia::driver::attribute::{COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR};
use crate::runtime::dynamic::fetch;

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
        Cupti::get()
            .and_then(|cupti| cupti.stream_id(self.context_of(stream)?, stream))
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
            let result = crate::runtime::os::guard(None, || Some(work()));
            self.cuThreadExchangeStreamCaptureMode(&mut mode);
            self.cuCtxPopCurrent_v2(&mut 0);
            result
        }
    }
}
