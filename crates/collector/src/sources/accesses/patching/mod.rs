//! The levels `objects` and `addresses`: patched kernels note what they touch, on the GPU.

mod build;
mod code;
mod context;
mod modules;
mod sanitizer;
mod slot;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use foldhash::HashMap;

use super::driver::Stream;
use super::objects::{AddressSpan, Snapshot};
use super::operation::Operation;
use super::settings::{Level, Settings};
use crate::nvidia::driver::Driver;
use crate::runtime::os::{self, PerProcess};
use context::Context;
use modules::PatchCoverage;
use slot::Slot;

struct Patching {
    settings: Settings,
    packages: Vec<PathBuf>,
}

static PATCHING: OnceLock<Patching> = OnceLock::new();
/// Taken only where the driver holds no lock of its own, since we call the driver under it.
static CONTEXTS: PerProcess<Mutex<HashMap<usize, Context>>> = PerProcess::new();

/// How to observe a launch.
pub struct PatchRequest {
    pub snapshot: Arc<Snapshot>,
    /// 0 if only objects are wanted.
    pub every_block: u32,
    pub blocks: u64,
    pub by_tensor_map: bool,
    pub textures: Vec<AddressSpan>,
}

/// A kernel or a copy between two events of ours, which time it and tell when it has ended.
pub struct InFlightLaunch {
    context: usize,
    stream: usize,
    events: [usize; 2],
    issued_ns: i64,
    watch: Option<(Slot, PatchRequest)>,
    coverage: PatchCoverage,
}

pub fn start(settings: &Settings, packages: &[PathBuf]) -> Result<(), String> {
    sanitizer::subscribe(packages)?;
    PATCHING.get_or_init(|| Patching { settings: settings.clone(), packages: packages.into() });
    Ok(())
}

pub fn is_on() -> bool {
    PATCHING.get().is_some()
}

/// Where the Sanitizer API and NVRTC were found.
pub fn probe(packages: &[PathBuf]) -> Result<String, String> {
    let api = sanitizer::library(packages)?.path("sanitizerSubscribe").unwrap_or_default();
    let compiler = build::compiler(packages)?.path("nvrtcCreateProgram").unwrap_or_default();
    Ok(format!("{}, with {}", api.display(), compiler.display()))
}

/// Runs just before work goes into a stream.
pub fn prepare(stream: Stream, request: Option<PatchRequest>) -> Option<InFlightLaunch> {
    let (patching, driver, stream) = (PATCHING.get()?, Driver::get()?, stream.handle);
    let handle = driver.context_of(stream)?;
    let mut contexts = os::lock(CONTEXTS.get());
    let context = contexts.entry(handle).or_default();
    driver.within(handle, || {
        context.collect(driver);
        let events = [context.event(driver)?, context.event(driver)?];
        let mut watch = request.and_then(|request| {
            Some((
                context.slot(driver, &request, patching.settings.level == Level::Addresses)?,
                request,
            ))
        });
        if let Some((slot, request)) = &mut watch
            && slot.arm(driver, stream, &request.snapshot, request.every_block)
        {
            sanitizer::expect(slot.launch());
        }
        // SAFETY: the event is ours.
        unsafe { driver.cuEventRecord(events[0], stream) };
        let (issued_ns, coverage) = (os::now_ns(), PatchCoverage::Unpatched);
        Some(InFlightLaunch { context: handle, stream, events, issued_ns, watch, coverage })
    })?
}

/// Runs just after. `operation` is `None` if the call failed.
pub fn issued(mut launch: InFlightLaunch, operation: Option<Operation>) {
    launch.coverage = sanitizer::outcome();
    let Some(driver) = Driver::get() else { return };
    // SAFETY: the event is ours.
    driver.within(launch.context, || unsafe {
        driver.cuEventRecord(launch.events[1], launch.stream)
    });
    os::lock(CONTEXTS.get()).entry(launch.context).or_default().add(launch, operation);
}

/// Writes the work that has ended, and says whether that was all.
pub fn collect() -> bool {
    let Some(driver) = Driver::get().filter(|_| is_on()) else { return true };
    let mut contexts = os::lock(CONTEXTS.get());
    for (&handle, context) in contexts.iter_mut().filter(|(_, context)| !context.is_idle()) {
        driver.within(handle, || context.collect_all(driver));
    }
    contexts.values().all(Context::is_idle)
}

/// Waits for the work in flight, and writes what is known of any that outlasts `grace`.
pub fn settle(grace: Duration) {
    if !os::wait_until(grace, collect) {
        os::lock(CONTEXTS.get()).values_mut().for_each(Context::give_up);
    }
}

/// A context is about to end, and the call need not say which. The others start afresh.
pub fn leave_contexts(grace: Duration) {
    let Some(driver) = Driver::get().filter(|_| is_on()) else { return };
    settle(grace);
    for (handle, mut context) in os::lock(CONTEXTS.get()).drain() {
        if context.is_idle() {
            driver.within(handle, || context.free(driver));
        }
    }
}
