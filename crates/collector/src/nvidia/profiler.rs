//! CUPTI's range profiler and its host side.
//!
//! None of these sets a clock. CUPTI does that only when asked through its clock control calls.

use std::ffi::c_int;
use std::mem::offset_of;

use super::cupti::{Cupti, Version};
use super::driver::{self, Driver};
use crate::runtime::dynamic::{ABSENT, Library, functions};

pub const AUTO_RANGE: u32 = 1;
/// The caller repeats work as it sees fit, so CUPTI neither replays a kernel nor restores memory.
pub const USER_REPLAY: u32 = 3;
pub const HARDWARE_BUSY: c_int = 26;
pub const NOT_SUPPORTED: c_int = 27;
pub const INSUFFICIENT_PRIVILEGES: c_int = 35;

/// Declares each function with the structure that it takes, under NVIDIA's names, which
/// `tests/test_standin_layouts.py` checks. A pointer is a `usize`.
macro_rules! profiler {
    ($($function:ident($params:ident { $($field:ident: $type:ty),* $(,)? });)*) => {
        functions! { Functions { $($function(params: *mut $params);)* } }
        $(
            #[repr(C)]
            #[allow(non_snake_case)]
            pub struct $params {
                pub structSize: usize,
                pub pPriv: usize,
                $(pub $field: $type,)*
            }

            impl Default for $params {
                fn default() -> Self {
                    // The size tells versions apart, and leaves out the padding at the end.
                    let ends = [16, $(offset_of!($params, $field) + size_of::<$type>()),*];
                    $params { structSize: ends[ends.len() - 1], pPriv: 0, $($field: 0,)* }
                }
            }

            impl Params for $params {
                const FUNCTION: &str = stringify!($function);

                unsafe fn pass(&mut self, api: &Functions) -> c_int {
                    // SAFETY: the caller's promise.
                    unsafe { api.$function(self) }
                }
            }
        )*
    };
}

pub trait Params {
    const FUNCTION: &str;

    /// # Safety
    /// As for the C function.
    unsafe fn pass(&mut self, api: &Functions) -> c_int;
}

profiler! {
    cuptiProfilerInitialize(Initialize {});
    cuptiDeviceGetChipName(GetChipName { deviceIndex: usize, pChipName: usize });
    cuptiProfilerGetCounterAvailability(GetCounterAvailability {
        ctx: usize, counterAvailabilityImageSize: usize, pCounterAvailabilityImage: usize,
    });
    cuptiProfilerHostInitialize(HostInitialize {
        profilerType: u32, pChipName: usize, pCounterAvailabilityImage: usize, pHostObject: usize,
    });
    cuptiProfilerHostDeinitialize(HostDeinitialize { pHostObject: usize });
    cuptiProfilerHostConfigAddMetrics(AddMetrics {
        pHostObject: usize, ppMetricNames: usize, numMetrics: usize,
    });
    cuptiProfilerHostGetConfigImageSize(GetConfigSize {
        pHostObject: usize, configImageSize: usize,
    });
    cuptiProfilerHostGetConfigImage(GetConfig {
        pHostObject: usize, configImageSize: usize, pConfigImage: usize,
    });
    cuptiProfilerHostGetNumOfPasses(GetPasses {
        configImageSize: usize, pConfigImage: usize, numOfPasses: usize,
    });
    cuptiProfilerHostEvaluateToGpuValues(Evaluate {
        pHostObject: usize, pCounterDataImage: usize, counterDataImageSize: usize,
        rangeIndex: usize, ppMetricNames: usize, numMetrics: usize, pMetricValues: usize,
    });
    cuptiRangeProfilerEnable(Enable { ctx: usize, pRangeProfilerObject: usize });
    cuptiRangeProfilerDisable(Disable { pRangeProfilerObject: usize });
    cuptiRangeProfilerGetCounterDataSize(GetDataSize {
        pRangeProfilerObject: usize, pMetricNames: usize, numMetrics: usize,
        maxNumOfRanges: usize, maxNumRangeTreeNodes: u32, counterDataSize: usize,
    });
    cuptiRangeProfilerCounterDataImageInitialize(InitializeData {
        pRangeProfilerObject: usize, counterDataSize: usize, pCounterData: usize,
    });
    cuptiRangeProfilerSetConfig(SetConfig {
        pRangeProfilerObject: usize, configSize: usize, pConfig: usize,
        counterDataImageSize: usize, pCounterDataImage: usize, range: u32, replayMode: u32,
        maxRangesPerPass: usize, numNestingLevels: u16, minNestingLevel: u16, passIndex: usize,
        targetNestingLevel: u16,
    });
    cuptiRangeProfilerStart(Start { pRangeProfilerObject: usize });
    cuptiRangeProfilerStop(Stop {
        pRangeProfilerObject: usize, passIndex: usize, targetNestingLevel: usize,
        isAllPassSubmitted: u8,
    });
    cuptiRangeProfilerDecodeData(Decode { pRangeProfilerObject: usize, numOfRangeDropped: usize });
    cuptiRangeProfilerGetCounterDataInfo(GetDataInfo {
        pCounterDataImage: usize, counterDataImageSize: usize, numTotalRanges: usize,
    });
}

/// A call that failed, and its status.
#[derive(Clone, Copy)]
pub struct Failure(pub &'static str, pub c_int);

pub struct Profiler {
    pub cupti: &'static Cupti,
    api: Functions,
    pub driver: &'static Driver,
}

impl Profiler {
    /// It calls nothing, so it may run while CUDA starts.
    pub fn load(cupti: &'static Cupti) -> Result<&'static Profiler, String> {
        let version = cupti.version;
        if cupti.library.address(Enable::FUNCTION).is_none() {
            return Err(format!(
                "CUPTI {version} has no range profiler. Set GPUSCOPE_CUPTI to a libcupti of 12.6 Update 2 or later."
            ));
        }
        if cupti.is_unstable() {
            return Err("CUPTI 13.0 before Update 1 can deadlock as tracing pauses for them. \
                        Install nvidia-cuda-cupti 13.0.85 or later."
                .into());
        }
        // Such a pair can trace, but 13.4 over a driver for 13.0 crashes as the profiler starts.
        let (major, minor) = driver::cuda_version().unwrap_or_default();
        if version > Version(major, minor) {
            return Err(format!(
                "CUPTI {version} is newer than the driver, which is for CUDA {major}.{minor}. \
                 Set GPUSCOPE_CUPTI to a libcupti that is not."
            ));
        }
        // CUPTI asks for these by name, and NVIDIA's wheels are not on the linker's path.
        if let Some(path) = cupti.library.path(Enable::FUNCTION) {
            for file in ["libnvperf_host.so", "libnvperf_target.so"] {
                Library::open(path.with_file_name(file)).ok();
            }
        }
        let driver = Driver::load()?;
        Ok(Box::leak(Box::new(Profiler { cupti, api: Functions::new(cupti.library), driver })))
    }

    /// Calls the function that takes `params`, and gives them back with its answers.
    ///
    /// # Safety
    /// As for the C function.
    pub unsafe fn call<P: Params>(&self, mut params: P) -> Result<P, Failure> {
        // SAFETY: the caller's promise.
        let status = unsafe { params.pass(&self.api) };
        if status == 0 { Ok(params) } else { Err(Failure(P::FUNCTION, status)) }
    }

    pub fn explain(&self, Failure(function, status): Failure) -> String {
        match status {
            ABSENT => format!("this driver or CUPTI is too old to have {function}."),
            _ if !function.starts_with("cupti") => format!("{function} gave error {status}."),
            INSUFFICIENT_PRIVILEGES => {
                "this user has no permission to read them. An administrator \
                 can give it: load the driver with NVreg_RestrictProfilingToAdminUsers=0, and \
                 in a container add the capability SYS_ADMIN."
                    .into()
            }
            _ => format!(
                "{function} failed ({}). Another profiler or DCGM may hold the counters.",
                self.cupti.explain(status)
            ),
        }
    }
}
