//! The CUDA driver's account of the devices, numbered as the process sees them.

use std::ffi::c_int;

use gpuscope_format::schema::devices;

use super::Device;
use crate::dynamic::{Library, buffer_text, fetch, functions};

const FILE: &str = "libcuda.so.1";

functions! {
    Functions {
        cuInit(flags: u32);
        cuDriverGetVersion(version: *mut u32);
        cuDeviceGetCount(count: *mut c_int);
        cuDeviceGet(device: *mut c_int, ordinal: c_int);
        cuDeviceGetName(name: *mut u8, size: c_int, device: c_int);
        cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
        cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
        cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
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

pub fn library() -> Result<Library, String> {
    Library::open(FILE)
        .map_err(|_| format!("this machine has no NVIDIA driver ({FILE} was not found)."))
}

/// The newest CUDA release that the driver serves, as major and minor.
pub fn cuda_version() -> Option<(u32, u32)> {
    let api = Functions::new(Library::loaded(FILE)?);
    // SAFETY: the pointer is writable, and this one call needs no `cuInit`.
    let version = fetch(|version| unsafe { api.cuDriverGetVersion(version) })?;
    Some((version / 1000, version % 1000 / 10))
}

pub fn probe() -> Result<String, String> {
    let api = Functions::new(library()?);
    let (major, minor) = cuda_version().unwrap_or_default();
    // SAFETY: it takes no pointer.
    match unsafe { api.cuInit(0) } {
        0 => Ok(format!(
            "CUDA {major}.{minor}, {} visible GPU(s)",
            Driver(api).devices().map_or(0, |all| all.len())
        )),
        100 => Err("the driver sees no GPU".into()),
        status => Err(format!("the driver does not start (cuInit gave error {status})")),
    }
}

pub struct Driver(Functions);

impl Driver {
    pub fn loaded() -> Option<Driver> {
        Library::loaded(FILE).map(Functions::new).map(Driver)
    }

    /// `None` until the job has started CUDA, which is never ours to do.
    pub fn devices(&self) -> Option<Vec<Device>> {
        // SAFETY: the pointer is writable.
        let count = fetch(|count| unsafe { self.0.cuDeviceGetCount(count) })?;
        (0..count).map(|ordinal| self.device(ordinal)).collect()
    }

    fn device(&self, ordinal: c_int) -> Option<Device> {
        let api = &self.0;
        // SAFETY: every pointer is writable, and the name's size is that of its buffer.
        unsafe {
            let device = fetch(|device| api.cuDeviceGet(device, ordinal))?;
            let get = |attribute| {
                fetch(|value| api.cuDeviceGetAttribute(value, attribute, device)).map(i64::from)
            };
            let mut name = [0; 256];
            let named = api.cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int, device) == 0;
            // Memory moves data on both edges of its clock, which is given in kHz.
            let bandwidth = get(attribute::MEMORY_CLOCK_RATE)
                .zip(get(attribute::GLOBAL_MEMORY_BUS_WIDTH))
                .map(|(khz, bits)| khz * 1000 * 2 * bits / 8);
            Some(Device {
                name: buffer_text(&name).filter(|_| named),
                // The first version of this call names the board even for a MIG instance.
                uuid: fetch(|uuid| api.cuDeviceGetUuid(uuid, device)).map(spell),
                row: devices::Row {
                    device: ordinal.into(),
                    memory_bytes: fetch(|bytes| api.cuDeviceTotalMem_v2(bytes, device))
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

/// A UUID as NVML spells it.
fn spell(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
