//! The calls to NVML. All of them only read.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use crate::runtime::dynamic::{Library, buffer_text, fetch, functions};

const INSUFFICIENT_SIZE: c_int = 7;
const TOTAL_POWER_SAMPLES: u32 = 0;
const FIELD_POWER_INSTANT: u32 = 186;
/// The size of `Memory`, and its version in the top byte.
const MEMORY_V2: u32 = 40 | (2 << 24);
const TEMPERATURE_V1: u32 = 12 | (1 << 24);
const DEVICE_MIG_ENABLE: u32 = 1;
const TEMPERATURE_GPU: u32 = 0;
pub const CLOCK_SM: u32 = 1;
pub const CLOCK_MEMORY: u32 = 2;
const GPM_SUPPORT_VERSION: u32 = 1;
const GPM_METRICS_GET_VERSION: u32 = 1;
const GPM_METRIC_SM_UTIL: u32 = 2;
const GPM_METRIC_ANY_TENSOR_UTIL: u32 = 5;
const GPM_METRIC_DRAM_BW_UTIL: u32 = 10;
/// The array grows with each release, under the same version, so it has room to spare.
const METRIC_SLOTS: usize = 1024;
/// The driver's ring holds about 120.
const RING_SAMPLES: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Sample {
    time_us: u64,
    value: [u8; 8],
}

#[repr(C)]
#[derive(Default)]
pub struct Field {
    id: u32,
    scope: u32,
    time_us: i64,
    latency_us: i64,
    value_type: u32,
    status: c_int,
    value: [u8; 8],
}

#[repr(C)]
#[derive(Default)]
pub struct Memory {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Metric {
    id: u32,
    status: c_int,
    value: f64,
    names: [usize; 3],
}

#[repr(C)]
pub struct Metrics {
    version: u32,
    count: u32,
    samples: [usize; 2],
    metrics: [Metric; METRIC_SLOTS],
}

functions! {
    Functions {
        nvmlInit_v2();
        nvmlSystemGetDriverVersion(text: *mut u8, size: u32);
        nvmlDeviceGetCount_v2(count: *mut u32);
        nvmlDeviceGetHandleByIndex_v2(index: u32, gpu: *mut usize);
        nvmlDeviceGetUUID(gpu: usize, text: *mut u8, size: u32);
        nvmlDeviceGetName(gpu: usize, text: *mut u8, size: u32);
        nvmlDeviceGetEnforcedPowerLimit(gpu: usize, milliwatts: *mut u32);
        nvmlDeviceGetPowerUsage(gpu: usize, milliwatts: *mut u32);
        nvmlDeviceGetTotalEnergyConsumption(gpu: usize, millijoules: *mut u64);
        nvmlDeviceGetSamples(gpu: usize, kind: u32, after_us: u64, value_type: *mut u32, count: *mut u32, samples: *mut Sample);
        nvmlDeviceGetFieldValues(gpu: usize, count: c_int, fields: *mut Field);
        nvmlDeviceGetClockInfo(gpu: usize, clock: u32, mhz: *mut u32);
        nvmlDeviceGetTemperature(gpu: usize, sensor: u32, celsius: *mut u32);
        nvmlDeviceGetTemperatureV(gpu: usize, version_sensor_celsius: *mut [u32; 3]);
        nvmlDeviceGetMigMode(gpu: usize, current: *mut u32, pending: *mut u32);
        nvmlDeviceGetC2cModeInfoV(gpu: usize, enabled: *mut u32);
        nvmlDeviceGetUtilizationRates(gpu: usize, percents: *mut [u32; 2]);
        nvmlDeviceGetMemoryInfo(gpu: usize, bytes: *mut [u64; 3]);
        nvmlDeviceGetMemoryInfo_v2(gpu: usize, memory: *mut Memory);
        nvmlDeviceGetCurrentClocksEventReasons(gpu: usize, mask: *mut u64);
        nvmlDeviceGetCurrentClocksThrottleReasons(gpu: usize, mask: *mut u64);
        nvmlDeviceGetComputeRunningProcesses_v3(gpu: usize, count: *mut u32, processes: *mut c_void);
        nvmlGpmQueryDeviceSupport(gpu: usize, version_supported: *mut [u32; 2]);
        nvmlGpmSampleAlloc(sample: *mut usize);
        nvmlGpmSampleFree(sample: usize);
        nvmlGpmSampleGet(gpu: usize, sample: usize);
        nvmlGpmMetricsGet(metrics: *mut Metrics);
    }
}

pub struct Nvml(Functions);

fn read_text(call: impl FnOnce(*mut u8, u32) -> c_int) -> Option<String> {
    let mut buffer = [0; 128];
    (call(buffer.as_mut_ptr(), buffer.len() as u32) == 0).then(|| buffer_text(&buffer))?
}

/// The number in an `nvmlValue_t`.
fn number(value_type: u32, value: [u8; 8]) -> Option<f64> {
    match value_type {
        0 => Some(f64::from_ne_bytes(value)),
        1 | 5 => Some(u32::from_ne_bytes(*value.first_chunk()?).into()),
        2..=4 => Some(i64::from_ne_bytes(value) as f64),
        _ => None,
    }
}

impl Nvml {
    /// NVML stays initialised for the life of the process, as the job may be using it too.
    pub fn load() -> Result<&'static Nvml, String> {
        static NVML: OnceLock<Result<Nvml, String>> = OnceLock::new();
        let start = || {
            let library = Library::open("libnvidia-ml.so.1");
            let api =
                Functions::new(library.map_err(|_| "NVML (libnvidia-ml.so.1) was not found")?);
            // SAFETY: it takes no arguments.
            match unsafe { api.nvmlInit_v2() } {
                0 => Ok(Nvml(api)),
                status => Err(format!("NVML does not start (error {status})")),
            }
        };
        NVML.get_or_init(start).as_ref().map_err(String::clone)
    }

    pub fn driver_version(&self) -> Option<String> {
        // SAFETY: the size is that of the buffer.
        read_text(|text, size| unsafe { self.0.nvmlSystemGetDriverVersion(text, size) })
    }

    /// Every GPU that this process may open, in NVML's order, which is not CUDA's.
    pub fn gpus(&'static self) -> Vec<Gpu> {
        let api = &self.0;
        // SAFETY: the pointers are writable, and the size is that of the buffer.
        let gpu = |index| unsafe {
            let handle = fetch(|handle| api.nvmlDeviceGetHandleByIndex_v2(index, handle))?;
            let uuid = read_text(|text, size| api.nvmlDeviceGetUUID(handle, text, size))?;
            let is_superchip = fetch(|on| api.nvmlDeviceGetC2cModeInfoV(handle, on)) == Some(1);
            Some(Gpu { api, handle, is_superchip, index, uuid })
        };
        // SAFETY: the pointer is writable.
        let count = fetch(|count| unsafe { api.nvmlDeviceGetCount_v2(count) });
        (0..count.unwrap_or(0)).filter_map(gpu).collect()
    }
}

pub struct Gpu {
    api: &'static Functions,
    handle: usize,
    /// Whether it shares a module with its CPU, as on GH200.
    is_superchip: bool,
    pub index: u32,
    pub uuid: String,
}

/// Calls a function that takes the GPU first, and writes its result through its last argument.
macro_rules! read {
    ($gpu:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the handle is NVML's own, and the pointer is writable.
        fetch(|value| unsafe { $gpu.api.$function($gpu.handle, $($argument,)* value) })
    };
}

/// Each reading is `None` where the card lacks the sensor.
impl Gpu {
    pub fn name(&self) -> Option<String> {
        // SAFETY: the size is that of the buffer.
        read_text(|text, size| unsafe { self.api.nvmlDeviceGetName(self.handle, text, size) })
    }

    pub fn power_limit_w(&self) -> Option<f64> {
        read!(self.nvmlDeviceGetEnforcedPowerLimit()).map(|mw| f64::from(mw) / 1e3)
    }

    pub fn power_average_w(&self) -> Option<f64> {
        read!(self.nvmlDeviceGetPowerUsage()).map(|mw| f64::from(mw) / 1e3)
    }

    /// A superchip's counter includes the CPU, so only its power readings are the GPU's own.
    pub fn energy_j(&self) -> Option<f64> {
        if self.is_superchip {
            return None;
        }
        read!(self.nvmlDeviceGetTotalEnergyConsumption()).map(|mj| mj as f64 / 1e3)
    }

    pub fn clock_mhz(&self, clock: u32) -> Option<f64> {
        read!(self.nvmlDeviceGetClockInfo(clock)).map(f64::from)
    }

    pub fn temperature_c(&self) -> Option<f64> {
        let mut reading = [TEMPERATURE_V1, TEMPERATURE_GPU, 0];
        // SAFETY: `reading` is writable, and states its version.
        match unsafe { self.api.nvmlDeviceGetTemperatureV(self.handle, &mut reading) } {
            0 => Some((reading[2] as i32).into()),
            _ => read!(self.nvmlDeviceGetTemperature(TEMPERATURE_GPU)).map(f64::from),
        }
    }

    pub fn is_mig(&self) -> bool {
        // SAFETY: both pointers are writable.
        let mode =
            fetch(|mode| unsafe { self.api.nvmlDeviceGetMigMode(self.handle, mode, &mut 0) });
        mode == Some(DEVICE_MIG_ENABLE)
    }

    /// Of the SMs, and of memory.
    pub fn utilization_pct(&self) -> Option<[u32; 2]> {
        read!(self.nvmlDeviceGetUtilizationRates())
    }

    /// Total, free and used. Like CUDA, it leaves out what the driver keeps for itself, which
    /// only the second version of the call tells apart.
    pub fn memory_bytes(&self) -> Option<[u64; 3]> {
        let mut memory = Memory { version: MEMORY_V2, ..Default::default() };
        // SAFETY: `memory` is writable, and states its version.
        match unsafe { self.api.nvmlDeviceGetMemoryInfo_v2(self.handle, &mut memory) } {
            0 => Some([memory.total.saturating_sub(memory.reserved), memory.free, memory.used]),
            _ => read!(self.nvmlDeviceGetMemoryInfo()),
        }
    }

    pub fn throttle_reasons(&self) -> Option<f64> {
        let mask = read!(self.nvmlDeviceGetCurrentClocksEventReasons());
        mask.or_else(|| read!(self.nvmlDeviceGetCurrentClocksThrottleReasons()))
            .map(|mask| mask as f64)
    }

    pub fn process_count(&self) -> Option<f64> {
        let mut count = 0;
        // SAFETY: with a count of zero, NVML writes only the count.
        let status = unsafe {
            self.api.nvmlDeviceGetComputeRunningProcesses_v3(
                self.handle,
                &mut count,
                ptr::null_mut(),
            )
        };
        [0, INSUFFICIENT_SIZE].contains(&status).then_some(count.into())
    }

    pub fn power_instant_w(&self) -> Option<f64> {
        let mut field = Field { id: FIELD_POWER_INSTANT, ..Default::default() };
        // SAFETY: there is one field.
        let status = unsafe { self.api.nvmlDeviceGetFieldValues(self.handle, 1, &mut field) };
        number(field.value_type, field.value)
            .filter(|_| status == 0 && field.status == 0)
            .map(|mw| mw / 1e3)
    }

    /// The running totals of GPM, NVML's performance monitoring on Hopper and later.
    pub fn gpm_sample(&self) -> Option<GpmSample> {
        let mut support = [GPM_SUPPORT_VERSION, 0];
        // SAFETY: the pointers are writable, and the handles are NVML's own.
        unsafe {
            if self.api.nvmlGpmQueryDeviceSupport(self.handle, &mut support) != 0 || support[1] == 0
            {
                return None;
            }
            let handle = fetch(|handle| self.api.nvmlGpmSampleAlloc(handle))?;
            let sample = GpmSample { api: self.api, handle };
            (self.api.nvmlGpmSampleGet(self.handle, handle) == 0).then_some(sample)
        }
    }

    /// The driver's own power samples after a time, as nanoseconds and watts.
    pub fn power_samples(&self, after_ns: i64) -> Vec<(i64, f64)> {
        let mut samples = vec![Sample::default(); RING_SAMPLES];
        let (mut value_type, mut count) = (0, RING_SAMPLES as u32);
        // SAFETY: `count` is the length of `samples`.
        let status = unsafe {
            let (kind, after_us) = (TOTAL_POWER_SAMPLES, after_ns as u64 / 1000);
            self.api.nvmlDeviceGetSamples(
                self.handle,
                kind,
                after_us,
                &mut value_type,
                &mut count,
                samples.as_mut_ptr(),
            )
        };
        samples.truncate(if status == 0 { count as usize } else { 0 });
        let read = |s: &Sample| {
            Some(((s.time_us as i64).checked_mul(1000)?, number(value_type, s.value)? / 1e3))
        };
        samples.iter().filter_map(read).filter(|&(time_ns, _)| time_ns > after_ns).collect()
    }
}

pub struct GpmSample {
    api: &'static Functions,
    handle: usize,
}

impl GpmSample {
    /// How active the SMs, their tensor cores and DRAM have been since an `earlier` sample.
    pub fn active_pct(&self, earlier: &GpmSample) -> [Option<f64>; 3] {
        let ids = [GPM_METRIC_SM_UTIL, GPM_METRIC_ANY_TENSOR_UTIL, GPM_METRIC_DRAM_BW_UTIL];
        let mut asked = Metrics {
            version: GPM_METRICS_GET_VERSION,
            count: ids.len() as u32,
            samples: [earlier.handle, self.handle],
            metrics: [Metric::default(); METRIC_SLOTS],
        };
        asked.metrics.iter_mut().zip(ids).for_each(|(metric, id)| metric.id = id);
        // SAFETY: `asked` is writable, states its version, and holds two live samples.
        let status = unsafe { self.api.nvmlGpmMetricsGet(&mut asked) };
        std::array::from_fn(|index| {
            let Metric { status: own, value, .. } = asked.metrics[index];
            (status == 0 && own == 0 && value.is_finite()).then_some(value)
        })
    }
}

impl Drop for GpmSample {
    fn drop(&mut self) {
        // SAFETY: NVML allocated it, and nothing else holds it.
        unsafe { self.api.nvmlGpmSampleFree(self.handle) };
    }
}
