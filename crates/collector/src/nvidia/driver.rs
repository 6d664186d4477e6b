//! The CUDA driver. Devices are numbered as the process sees them.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use gpuscope_format::schema::devices;

use crate::runtime::dynamic::{Library, buffer_text, fetch, functions};

const FILE: &str = "libcuda.so.1";
const EVENT_DISABLE_TIMING: u32 = 2;
const NOT_READY: c_int = 600;

functions! {
    Driver {
        cuCtxGetCurrent(context: *mut usize);
        cuCtxGetDevice(device: *mut c_int);
        cuCtxPopCurrent_v2(context: *mut usize);
        cuCtxPushCurrent_v2(context: usize);
        cuCtxRecordEvent(context: usize, event: usize);
        cuCtxSetCurrent(context: usize);
        cuDeviceGet(device: *mut c_int, ordinal: c_int);
        cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
        cuDeviceGetCount(count: *mut c_int);
        cuDeviceGetName(name: *mut u8, size: c_int, device: c_int);
        cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
        cuDevicePrimaryCtxGetState(device: c_int, flags: *mut u32, active: *mut c_int);
        cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int);
        cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
        cuDriverGetVersion(version: *mut u32);
        cuEventCreate(event: *mut usize, flags: u32);
        cuEventDestroy_v2(event: usize);
        cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize);
        cuEventQuery(event: usize);
        cuEventRecord(event: usize, stream: usize);
        cuFuncGetAttribute(value: *mut c_int, attribute: c_int, function: usize);
        cuFuncGetName(name: *mut *const c_char, function: usize);
        cuFuncGetParamInfo(function: usize, index: usize, offset: *mut usize, size: *mut usize);
        cuInit(flags: u32);
        cuKernelGetAttribute(value: *mut c_int, attribute: c_int, kernel: usize, device: c_int);
        cuKernelGetName(name: *mut *const c_char, kernel: usize);
        cuKernelGetParamInfo(kernel: usize, index: usize, offset: *mut usize, size: *mut usize);
        cuMemAlloc_v2(address: *mut u64, bytes: usize);
        cuMemFreeHost(address: u64);
        cuMemFree_v2(address: u64);
        cuMemHostAlloc(address: *mut u64, bytes: usize, flags: u32);
        cuMemcpyDtoHAsync_v2(target: u64, source: u64, bytes: usize, stream: usize);
        cuMemcpyHtoDAsync_v2(target: u64, source: u64, bytes: usize, stream: usize);
        cuMemsetD32Async(address: u64, value: u32, count: usize, stream: usize);
        cuPointerGetAttribute(value: *mut c_int, attribute: c_int, address: u64);
        cuStreamCreate(stream: *mut usize, flags: u32);
        cuStreamDestroy_v2(stream: usize);
        cuStreamGetCtx(stream: usize, context: *mut usize);
        cuStreamGetFlags(stream: usize, flags: *mut u32);
        cuStreamGetId(stream: usize, id: *mut i64);
        cuStreamIsCapturing(stream: usize, status: *mut c_int);
        cuStreamSynchronize(stream: usize);
        cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    }
}

pub mod attribute {
    pub const CLOCK_RATE: i32 = 13;
    pub const MULTIPROCESSOR_COUNT: i32 = 16;
    pub const MEMORY_CLOCK_RATE: i32 = 36;
    pub const GLOBAL_MEMORY_BUS_WIDTH: i32 = 37;
    pub const L2_CACHE_SIZE: i32 = 38;
    pub const MAX_THREADS_PER_MULTIPROCESSOR: i32 = 39;
    pub const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
    pub const COMPUTE_CAPABILITY_MINOR: i32 = 76;
    pub const MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: i32 = 81;
    pub const MAX_REGISTERS_PER_MULTIPROCESSOR: i32 = 82;
    pub const MAX_BLOCKS_PER_MULTIPROCESSOR: i32 = 106;
}

/// A bit for each device that has run or held something in this recording.
pub static USED: AtomicU64 = AtomicU64::new(0);

pub fn mark_used(device: u32) {
    if device < u64::BITS && !is_used(device.into()) {
        USED.fetch_or(1 << device, Relaxed);
    }
}

pub fn is_used(device: i64) -> bool {
    device < 64 && USED.load(Relaxed) >> device & 1 != 0
}

/// The newest CUDA release that the driver serves, as major and minor.
pub fn cuda_version() -> Option<(u32, u32)> {
    let driver = Driver::get()?;
    // SAFETY: the pointer is writable, and this one call needs no `cuInit`.
    let version = fetch(|version| unsafe { driver.cuDriverGetVersion(version) })?;
    Some((version / 1000, version % 1000 / 10))
}

/// A row of `devices`, with its strings not yet interned.
#[derive(Clone, Default)]
pub struct Device {
    pub row: devices::Row,
    pub name: Option<String>,
    pub uuid: Option<String>,
}

impl Driver {
    pub fn get() -> Option<&'static Driver> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        DRIVER.get_or_init(|| Library::open(FILE).ok().map(Driver::new)).as_ref()
    }

    pub fn load() -> Result<&'static Driver, String> {
        Driver::get().ok_or(format!("this machine has no NVIDIA driver ({FILE} was not found)."))
    }

    /// `None` until the job has started CUDA, which is never ours to do.
    pub fn devices(&self) -> Option<Vec<Device>> {
        // SAFETY: the pointer is writable.
        let count = fetch(|count| unsafe { self.cuDeviceGetCount(count) })?;
        (0..count).map(|ordinal| self.describe(ordinal)).collect()
    }

    /// Whether the job has a primary context on a device.
    pub fn is_active(&self, device: i64) -> bool {
        // SAFETY: the pointers are writable.
        let get =
            |active| unsafe { self.cuDevicePrimaryCtxGetState(device as c_int, &mut 0, active) };
        fetch(get) == Some(1)
    }

    /// Waits for the work that the current context has so far, and says whether it ended in time.
    /// A synchronisation would never return from a kernel that waits for this thread's next step.
    pub fn wait_for(&self, context: usize, patience: Duration) -> Result<bool, c_int> {
        let (started, mut event) = (Instant::now(), 0);
        // SAFETY: the event is ours.
        unsafe {
            let status = self.cuEventCreate(&mut event, EVENT_DISABLE_TIMING);
            if status != 0 {
                return Err(status);
            }
            let mut status = self.cuCtxRecordEvent(context, event);
            if status == 0 {
                status = self.cuEventQuery(event);
            }
            while status == NOT_READY && started.elapsed() < patience {
                thread::sleep(Duration::from_micros(100));
                status = self.cuEventQuery(event);
            }
            self.cuEventDestroy_v2(event);
            if [0, NOT_READY].contains(&status) { Ok(status == 0) } else { Err(status) }
        }
    }

    fn describe(&self, ordinal: c_int) -> Option<Device> {
        // SAFETY: every pointer is writable, and the name's size is that of its buffer.
        unsafe {
            let device = fetch(|device| self.cuDeviceGet(device, ordinal))?;
            let get = |attribute| {
                fetch(|value| self.cuDeviceGetAttribute(value, attribute, device)).map(i64::from)
            };
            let mut name = [0; 256];
            let named = self.cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int, device) == 0;
            // Memory moves data on both edges of its clock, which is given in kHz.
            let bandwidth = get(attribute::MEMORY_CLOCK_RATE)
                .zip(get(attribute::GLOBAL_MEMORY_BUS_WIDTH))
                .map(|(khz, bits)| khz * 1000 * 2 * bits / 8);
            Some(Device {
                name: buffer_text(&name).filter(|_| named),
                // The first version of this call names the board even for a MIG instance.
                uuid: fetch(|uuid| self.cuDeviceGetUuid(uuid, device)).map(format_uuid),
                row: devices::Row {
                    device: ordinal.into(),
                    memory_bytes: fetch(|bytes| self.cuDeviceTotalMem_v2(bytes, device))
                        .map(|bytes| bytes as i64),
                    compute_major: get(attribute::COMPUTE_CAPABILITY_MAJOR),
                    compute_minor: get(attribute::COMPUTE_CAPABILITY_MINOR),
                    sm_count: get(attribute::MULTIPROCESSOR_COUNT),
                    threads_per_sm: get(attribute::MAX_THREADS_PER_MULTIPROCESSOR),
                    blocks_per_sm: get(attribute::MAX_BLOCKS_PER_MULTIPROCESSOR),
                    registers_per_sm: get(attribute::MAX_REGISTERS_PER_MULTIPROCESSOR),
                    shared_memory_per_sm_bytes: get(
                        attribute::MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
                    ),
                    l2_bytes: get(attribute::L2_CACHE_SIZE),
                    bandwidth_bytes_per_s: bandwidth,
                    max_sm_clock_mhz: get(attribute::CLOCK_RATE).map(|khz| khz / 1000),
                    ..Default::default()
                },
            })
        }
    }
}

/// A UUID in NVML's form.
fn format_uuid(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
