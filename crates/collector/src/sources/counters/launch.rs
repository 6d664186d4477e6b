//! What the driver's calls mean for counters.

use std::borrow::Cow;
use std::ffi::{c_char, c_int};

use crate::nvidia::callbacks::{CallData, CallbackData};
use crate::nvidia::calls;
use crate::runtime::dynamic::bytes;

const CAPTURE_INVALIDATED: c_int = 901;
const CAPTURE_UNJOINED: c_int = 904;
/// Parts of the names of kernels that wait for other GPUs, in lower case.
const COMMUNICATING: [&str; 8] = [
    "nccl",
    "nvshmem",
    "userbuffers",
    "deep_ep",
    "cross_device",
    "_all_reduce",
    "allreduce",
    "multimem",
];

/// How the calls start that make a stream, or memory that the host and a kernel share.
const CHANNELS: [&str; 7] = [
    "cuStreamCreate",
    "cuGreenCtxStreamCreate",
    "cuMemAllocHost",
    "cuMemAllocManaged",
    "cuMemCreate",
    "cuMemHostAlloc",
    "cuMemHostRegister",
];

/// Why a launch is not measured.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Skip {
    Communicating,
    Captured,
    Graph,
    Busy,
}

impl Skip {
    pub fn message(self) -> &'static str {
        match self {
            Skip::Communicating => "launches have no counters: their kernels wait for other GPUs",
            Skip::Captured => "launches have no counters: a CUDA graph was being captured",
            Skip::Graph => "launches of CUDA graphs have no counters for their kernels",
            Skip::Busy => "launches have no counters: the GPU or its counters were not free",
        }
    }
}

/// The grid, the block and the dynamic shared memory.
pub type Shape = [u32; 7];

/// The run of fields that every kind of launch has.
#[repr(C)]
struct Configuration {
    shape: Shape,
    stream: usize,
}

/// It is good until the call returns.
pub struct Launch {
    pub context: usize,
    pub correlation: u32,
    pub function: usize,
    pub shape: Shape,
    pub stream: usize,
    /// Whether stream 0 is the thread's own.
    pub per_thread: bool,
    symbol: *const c_char,
}

impl Launch {
    pub fn symbol(&self) -> &[u8] {
        // SAFETY: it is null or CUPTI's string, which outlives the call.
        unsafe { bytes(self.symbol) }
    }

    pub fn name(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.symbol())
    }
}

pub enum Call {
    Kernel(Launch),
    Skipped(Skip),
    /// It gives the job a way to signal a running kernel.
    OpensChannel,
    Other,
}

fn opens_channel(name: &str) -> bool {
    CHANNELS.iter().any(|start| name.starts_with(start))
}

/// The calls that matter to counters. None may start while a kernel is measured.
pub fn is_watched(name: &str) -> bool {
    calls::launches_kernel(name)
        || opens_channel(name)
        || name.starts_with("cuStreamBeginCapture")
        || ["cuGraphLaunch", "cuStreamEndCapture"].contains(&name)
}

impl Call {
    /// # Safety
    /// `data` is CUPTI's, for a call of that name.
    pub unsafe fn of(name: &str, data: &CallbackData) -> Call {
        let words = data.call.params;
        // SAFETY: the first two take a function and then the configuration's fields. The third
        // takes a pointer to them, which the driver has yet to check, and then the function.
        let (function, configuration, called) = unsafe {
            let (function, configuration) = match name {
                "cuLaunchKernel" | "cuLaunchCooperativeKernel" => (*words, words.add(1) as usize),
                "cuLaunchKernelEx" => (*words.add(1), *words),
                "cuLaunchCooperativeKernelMultiDevice" => {
                    return Call::Skipped(Skip::Communicating);
                }
                "cuGraphLaunch" => return Call::Skipped(Skip::Graph),
                _ if opens_channel(name) => return Call::OpensChannel,
                _ => return Call::Other,
            };
            let called = bytes(data.call.function);
            (function, (configuration as *const Configuration).as_ref(), called)
        };
        let Some(&Configuration { shape, stream }) = configuration else { return Call::Other };
        let CallbackData { context, correlation, call: CallData { symbol, .. }, .. } = *data;
        let per_thread = called.ends_with(b"_ptsz");
        let launch = Launch { context, correlation, function, shape, stream, per_thread, symbol };
        match launch.name().to_ascii_lowercase() {
            name if name.is_empty() || context == 0 => Call::Other,
            name if COMMUNICATING.iter().any(|part| name.contains(part)) => {
                Call::Skipped(Skip::Communicating)
            }
            _ => Call::Kernel(launch),
        }
    }
}

/// Whether a call succeeded, and what it added to the number of captures under way.
///
/// # Safety
/// `data` is CUPTI's, for a call of that name that has returned.
pub unsafe fn outcome(name: &str, data: &CallbackData) -> (bool, isize) {
    // SAFETY: the caller's promise.
    let status = unsafe { *data.call.result };
    let captures = match (name, status) {
        ("cuStreamEndCapture", 0 | CAPTURE_INVALIDATED | CAPTURE_UNJOINED) => -1,
        (_, 0) => name.starts_with("cuStreamBeginCapture").into(),
        _ => 0,
    };
    (status == 0, captures)
}
