//! Patches modules as they load. Later would be too late: a kernel of theirs may be running by
//! then, or be part of a graph.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::Mutex;

use foldhash::HashMap;

use super::code::{Code, MemoryPath};
use super::sanitizer::{Functions, id};
use super::{PATCHING, Patching, build};
use crate::nvidia::driver::Driver;
use crate::runtime::log;
use crate::runtime::os::{self, PerProcess};
use crate::sources::accesses::settings::Level;

const PLAIN: [(u32, &CStr); 2] = [
    (id::INSTRUCTION_GLOBAL_MEMORY_ACCESS, c"gpuscope_access"),
    (id::INSTRUCTION_MEMCPY_ASYNC, c"gpuscope_async_copy"),
];
const BULK: [(u32, &CStr); 3] = [
    (id::INSTRUCTION_BULK_COPY_GLOBAL_TO_SHARED, c"gpuscope_bulk_load"),
    (id::INSTRUCTION_BULK_COPY_SHARED_TO_GLOBAL, c"gpuscope_bulk_store"),
    (id::INSTRUCTION_BULK_REDUCTION_SHARED_TO_GLOBAL, c"gpuscope_bulk_reduce"),
];

/// How much of a kernel the patches see.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PatchCoverage {
    Unpatched,
    /// It has instructions that no patch sees.
    Partial,
    /// And it takes tensor maps from memory, where they may name anything.
    Indirect,
    Full,
}

struct Patched {
    context: usize,
    code: Option<Code>,
    sees: MemoryPath,
}

static MODULES: PerProcess<Mutex<HashMap<usize, Patched>>> = PerProcess::new();
/// The contexts that have the patch.
static CONTEXTS: PerProcess<Mutex<Vec<usize>>> = PerProcess::new();
/// Only one thread may patch at once. The API calls back meanwhile, so this guards nothing else.
static PATCHER: PerProcess<Mutex<()>> = PerProcess::new();

thread_local! {
    /// The patch is itself a module, which must not be patched.
    static ADDING: Cell<bool> = const { Cell::new(false) };
}

fn wanted() -> Option<&'static Patching> {
    PATCHING.get().filter(|_| crate::sources::accesses::is_on())
}

/// Gives a new context the patch.
pub fn context_made(api: &Functions, context: usize, device: i32) {
    let Some((patching, driver)) = wanted().zip(Driver::get()) else { return };
    let add = || {
        let architecture = driver.architecture(device).ok_or("the kind of GPU is not known.")?;
        let counting = patching.settings.level == Level::Addresses;
        let cubin = build::patch(architecture, counting, &patching.packages)?.leak();
        let _patching = os::lock(PATCHER.get());
        // SAFETY: the image is a whole module, and is never freed.
        match unsafe { api.sanitizerAddPatches(cubin.as_ptr(), context) } {
            0 => os::lock(CONTEXTS.get()).push(context),
            status => return Err(format!("the Sanitizer API refuses the patch (error {status}).")),
        }
        Ok(())
    };
    ADDING.set(true);
    if let Err(why) = os::guard(Ok(()), add) {
        log::warn("no-patch", format!("only kernels' arguments are recorded: {why}"));
    }
    ADDING.set(false);
}

pub fn context_ends(context: usize) {
    os::lock(MODULES.get()).retain(|_, module| module.context != context);
    os::lock(CONTEXTS.get()).retain(|&other| other != context);
}

/// The most that the module's patches see, if it could be patched.
fn patch(api: &Functions, context: usize, module: usize) -> Option<MemoryPath> {
    let has_patch = os::lock(CONTEXTS.get()).contains(&context);
    let _patching = os::lock(PATCHER.get());
    let apply = |&(instruction, name): &(u32, &CStr)| {
        // SAFETY: the module is loaded, and the name is a C string.
        unsafe { api.sanitizerPatchInstructions(instruction, module, name.as_ptr()) == 0 }
    };
    if !has_patch || !PLAIN.iter().all(apply) {
        return None;
    }
    let sees = if BULK.iter().all(apply) { MemoryPath::Bulk } else { MemoryPath::Plain };
    // SAFETY: the module is loaded.
    (unsafe { api.sanitizerPatchModule(module) } == 0).then_some(sees)
}

pub fn loaded(api: &Functions, context: usize, module: usize, cubin: &[u8]) {
    let Some(patching) = wanted().filter(|_| !ADDING.get()) else { return };
    let code = Code::read(cubin, |name| patching.settings.wants(&String::from_utf8_lossy(name)));
    if code.as_ref().is_none_or(|code| code.is_wanted)
        && let Some(sees) = patch(api, context, module)
    {
        os::lock(MODULES.get()).insert(module, Patched { context, code, sees });
    }
}

pub fn unloading(module: usize) {
    os::lock(MODULES.get()).remove(&module);
}

pub fn coverage(module: usize, kernel: &[u8]) -> PatchCoverage {
    let modules = os::lock(MODULES.get());
    let Some(Patched { code, sees, .. }) = modules.get(&module) else {
        return PatchCoverage::Unpatched;
    };
    match code.as_ref().map_or(MemoryPath::StoredTensorMap, |code| code.path_of(kernel)) {
        MemoryPath::StoredTensorMap => PatchCoverage::Indirect,
        path if path > *sees => PatchCoverage::Partial,
        _ => PatchCoverage::Full,
    }
}
