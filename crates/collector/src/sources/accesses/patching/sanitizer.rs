//! NVIDIA's Sanitizer API: finding it, and its callbacks.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::path::PathBuf;
use std::slice;
use std::sync::OnceLock;

use super::modules::{self, PatchCoverage};
use crate::nvidia::find::{named_by, search, within};
use crate::runtime::dynamic::{Library, bytes, functions};
use crate::runtime::os;
use crate::sources::accesses;

const FILE: &str = "libsanitizer-public.so";
const IN_PACKAGES: [&str; 3] =
    ["nvidia/cu13/compute-sanitizer", "nvidia/cu13/lib", "nvidia/cuda_sanitizer_api/lib"];
const IN_TOOLKIT: [&str; 2] = ["compute-sanitizer", "lib"];

pub mod id {
    pub const CB_DOMAIN_DRIVER_API: u32 = 1;
    pub const CB_DOMAIN_RESOURCE: u32 = 3;
    pub const CB_DOMAIN_LAUNCH: u32 = 5;
    pub const CB_DOMAIN_GRAPHS: u32 = 10;
    pub const CBID_RESOURCE_CONTEXT_CREATION_FINISHED: u32 = 3;
    pub const CBID_RESOURCE_CONTEXT_DESTROY_STARTING: u32 = 4;
    pub const CBID_RESOURCE_MODULE_LOADED: u32 = 9;
    pub const CBID_RESOURCE_MODULE_UNLOAD_STARTING: u32 = 10;
    pub const CBID_LAUNCH_BEGIN: u32 = 1;
    pub const CBID_GRAPHS_NODE_LAUNCH_BEGIN: u32 = 4;
    pub const INSTRUCTION_GLOBAL_MEMORY_ACCESS: u32 = 3;
    pub const INSTRUCTION_MEMCPY_ASYNC: u32 = 14;
    pub const INSTRUCTION_BULK_COPY_GLOBAL_TO_SHARED: u32 = 30;
    pub const INSTRUCTION_BULK_COPY_SHARED_TO_GLOBAL: u32 = 35;
    pub const INSTRUCTION_BULK_REDUCTION_SHARED_TO_GLOBAL: u32 = 37;
}

const GRAPH_NODE_TYPE_KERNEL: u32 = 0;
/// What `patch.cu` is given for a launch that is not observed. Left unset, it is junk.
const UNOBSERVED: u64 = 1;

type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);

functions! {
    Functions {
        sanitizerSubscribe(subscriber: *mut usize, callback: Callback, data: usize);
        sanitizerEnableCallback(enable: u32, subscriber: usize, domain: u32, id: u32);
        sanitizerAddPatches(image: *const u8, context: usize);
        sanitizerPatchInstructions(instruction: u32, module: usize, callback: *const c_char);
        sanitizerPatchModule(module: usize);
        sanitizerSetLaunchCallbackData(launch: usize, function: usize, stream: usize, data: u64);
    }
}

/// `Sanitizer_ResourceContextData` of 13.0. In 13.5 a green context has the place of `device`. It
/// is null for an ordinary context, so the patch is then built for the first GPU.
#[repr(C)]
struct ContextData {
    context: usize,
    device: i32,
}

/// How `Sanitizer_ResourceModuleData` starts.
#[repr(C)]
struct ModuleData {
    context: usize,
    module: usize,
    cubin_size: usize,
    cubin: *const u8,
}

/// How `Sanitizer_LaunchData` starts.
#[repr(C)]
struct LaunchData {
    context: usize,
    stream: usize,
    stream_handle: usize,
    module: usize,
    function: usize,
    function_name: *const c_char,
    sizes: [u32; 9],
    grid_id: u64,
    launch: usize,
}

/// How `Sanitizer_GraphNodeLaunchData` starts.
#[repr(C)]
struct NodeData {
    graph: usize,
    launch_id: u32,
    node: usize,
    node_type: u32,
    kernel: LaunchData,
}

static API: OnceLock<Functions> = OnceLock::new();

thread_local! {
    /// The patch's data for the launch that this thread is making, and how that went.
    static NEXT: Cell<(u64, PatchCoverage)> = const { Cell::new((0, PatchCoverage::Unpatched)) };
}

pub fn library(packages: &[PathBuf]) -> Result<Library, String> {
    if let Some(library) = named_by("GPUSCOPE_SANITIZER") {
        return library;
    }
    search(FILE, within(packages, &IN_PACKAGES), &IN_TOOLKIT).ok_or_else(|| {
        "the Sanitizer API was not found. Run `pip install 'gpuscope[sanitizer]'`, or set \
         GPUSCOPE_SANITIZER to the path of libsanitizer-public.so."
            .into()
    })
}

pub fn subscribe(packages: &[PathBuf]) -> Result<(), String> {
    let library = library(packages)?;
    let api = API.get_or_init(|| Functions::new(library));
    let mut handle = 0;
    // SAFETY: `handle` is writable, and `called` has the signature of a callback.
    unsafe {
        let status = api.sanitizerSubscribe(&mut handle, called, 0);
        if status != 0 {
            return Err(format!("the Sanitizer API does not start (error {status})."));
        }
        let calls = accesses::call::ids().map(|call| (id::CB_DOMAIN_DRIVER_API, call));
        for (domain, id) in calls.chain([
            (id::CB_DOMAIN_RESOURCE, id::CBID_RESOURCE_CONTEXT_DESTROY_STARTING),
            (id::CB_DOMAIN_RESOURCE, id::CBID_RESOURCE_MODULE_LOADED),
            (id::CB_DOMAIN_RESOURCE, id::CBID_RESOURCE_MODULE_UNLOAD_STARTING),
            (id::CB_DOMAIN_RESOURCE, id::CBID_RESOURCE_CONTEXT_CREATION_FINISHED),
            (id::CB_DOMAIN_LAUNCH, id::CBID_LAUNCH_BEGIN),
            (id::CB_DOMAIN_GRAPHS, id::CBID_GRAPHS_NODE_LAUNCH_BEGIN),
        ]) {
            api.sanitizerEnableCallback(1, handle, domain, id);
        }
    }
    Ok(())
}

/// This thread's next launch is to be given `data`.
pub fn expect(data: u64) {
    NEXT.set((data, PatchCoverage::Unpatched));
}

pub fn outcome() -> PatchCoverage {
    NEXT.replace((0, PatchCoverage::Unpatched)).1
}

/// Gives a launch `data`, or with 0 tells its patches to do nothing.
fn launching(api: &Functions, launch: &LaunchData, data: u64) {
    // SAFETY: the name is a C string for as long as the callback runs.
    let coverage = modules::coverage(launch.module, unsafe { bytes(launch.function_name) });
    if coverage == PatchCoverage::Unpatched {
        return;
    }
    let LaunchData { launch, function, stream_handle, .. } = *launch;
    let given = data.max(UNOBSERVED);
    // SAFETY: the handles are this launch's, and `data` outlives it.
    let status =
        unsafe { api.sanitizerSetLaunchCallbackData(launch, function, stream_handle, given) };
    if status == 0 && data != 0 {
        NEXT.set((data, coverage));
    }
}

unsafe extern "C" fn called(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    let Some(api) = API.get() else { return };
    // SAFETY: the domain and the id say what `data` is.
    os::guard((), || unsafe {
        match (domain, id) {
            (id::CB_DOMAIN_DRIVER_API, _) => accesses::called(id, &*data.cast(), None),
            (id::CB_DOMAIN_LAUNCH, id::CBID_LAUNCH_BEGIN) => {
                launching(api, &*data.cast(), NEXT.get().0)
            }
            (id::CB_DOMAIN_GRAPHS, id::CBID_GRAPHS_NODE_LAUNCH_BEGIN) => {
                let node = &*data.cast::<NodeData>();
                if node.node_type == GRAPH_NODE_TYPE_KERNEL {
                    launching(api, &node.kernel, 0);
                }
            }
            (id::CB_DOMAIN_RESOURCE, id::CBID_RESOURCE_MODULE_LOADED) => {
                let ModuleData { context, module, cubin_size, cubin } = *data.cast();
                let cubin = (!cubin.is_null()).then(|| slice::from_raw_parts(cubin, cubin_size));
                modules::loaded(api, context, module, cubin.unwrap_or_default());
            }
            (id::CB_DOMAIN_RESOURCE, id::CBID_RESOURCE_MODULE_UNLOAD_STARTING) => {
                modules::unloading((*data.cast::<ModuleData>()).module);
            }
            (id::CB_DOMAIN_RESOURCE, id::CBID_RESOURCE_CONTEXT_CREATION_FINISHED) => {
                let ContextData { context, device } = *data.cast();
                modules::context_made(api, context, device);
            }
            (id::CB_DOMAIN_RESOURCE, id::CBID_RESOURCE_CONTEXT_DESTROY_STARTING) => {
                modules::context_ends(*data.cast());
            }
            // The API also delivers some that were never enabled.
            _ => {}
        }
    });
}
