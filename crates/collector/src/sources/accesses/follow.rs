//! Turns the job's driver calls into operations.
//!
//! Work is described as its call starts, while its objects are sure to be live, and is kept if
//! the call succeeds.

use std::cell::Cell;
use std::ffi::c_char;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use gpuscope_format::schema::operations;
use gpuscope_format::{StrId, word};

use super::call::{Call, Kind};
use super::driver::Stream;
use super::kernel::Kernel;
use super::memory::{self, AllocatingCall};
use super::objects::AddressSpan;
use super::operation::{Access, Operation, Work};
use super::patching::{self, InFlightLaunch, PatchRequest};
use super::settings::Level;
use super::state;
use super::transfer::{Extent, Shape};
use crate::nvidia::driver::Driver;
use crate::runtime::os;
use crate::stacks;

/// How long the end of a context waits for its kernels, as the driver is about to anyway.
const CONTEXT_GRACE: Duration = Duration::from_secs(30);

struct Started {
    operation: Operation,
    in_flight: Option<InFlightLaunch>,
    /// Whether the host will have waited for its stream by the end of the call.
    blocks: bool,
}

thread_local! {
    // With no destructor, it is still there for the calls that a job makes as it exits.
    static STARTED: Cell<ManuallyDrop<Option<Started>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

fn exchange(started: Option<Started>) -> Option<Started> {
    ManuallyDrop::into_inner(STARTED.replace(ManuallyDrop::new(started)))
}

/// Ids for rows that have none from CUPTI.
static CORRELATIONS: AtomicI64 = AtomicI64::new(0);

fn operation(
    kind: StrId,
    name: Arc<str>,
    device: Option<i32>,
    stream: Option<Stream>,
) -> Operation {
    let row = operations::Row {
        time_ns: os::unique_now_ns(),
        kind,
        device: device.map(i64::from),
        stream: stream.and_then(|stream| stream.id),
        stream_kind: stream.and_then(|stream| stream.kind),
        ..Default::default()
    };
    Operation { row, name, ..Operation::default() }
}

/// Adds an operation that stands for unrecorded work, which may have touched anything.
pub fn mark_unrecorded() {
    let unseen = operation(word::KERNEL, "(unrecorded)".into(), None, None);
    Operation { observed: Some(Level::None), ..unseen }.submit();
}

/// Whether operations are wanted now. If earlier ones were missed, it marks that first.
fn is_wanted() -> bool {
    let mut state = state();
    let wanted = state.window.is_some_and(|window| window.contains(os::now_ns()));
    let missed = std::mem::replace(&mut state.missed, !wanted);
    drop(state);
    if wanted && missed {
        mark_unrecorded();
    }
    wanted
}

/// An operation that finds the queue full counts as missed.
pub fn submit(operation: Operation) {
    if !operation.submit() {
        state().missed = true;
    }
}

/// # Safety
/// `kernel_name` is null or a C string.
pub unsafe fn enter(call: Call, kernel_name: *const c_char, correlation: Option<u32>) {
    let Some(driver) = Driver::get() else { return };
    exchange(None);
    let started = match call.known.kind {
        Kind::Launch | Kind::CooperativeLaunch | Kind::ExtendedLaunch => {
            // SAFETY: the caller's promise.
            stream_of(driver, call)
                .map(|stream| unsafe { launch(driver, call, stream, kernel_name) })
        }
        Kind::Transfer(shape) => {
            stream_of(driver, call).map(|it| transfer(driver, call, it, shape))
        }
        Kind::Graph | Kind::Record | Kind::Wait => {
            stream_of(driver, call).map(|stream| plain(driver, call, stream))
        }
        Kind::Free | Kind::Unmap => return free(driver, call, correlation),
        Kind::UnbindTexture => return memory::texture_unbound(call),
        Kind::UnloadCode => return state().kernels.clear(),
        Kind::EndContext => {
            state().kernels.clear();
            return patching::leave_contexts(CONTEXT_GRACE);
        }
        _ => return,
    };
    exchange(started);
}

pub fn exit(call: Call, succeeded: bool, correlation: Option<u32>) {
    let Some(driver) = Driver::get() else { return };
    if let Some(Started { mut operation, in_flight, blocks }) = exchange(None) {
        let row = &mut operation.row;
        let own = || CORRELATIONS.fetch_add(1, Relaxed) + 1;
        row.correlation = Some(correlation.map_or_else(own, i64::from));
        match in_flight {
            Some(in_flight) => patching::issued(in_flight, succeeded.then_some(operation)),
            None if succeeded => submit(operation),
            None => {}
        }
        if succeeded && blocks {
            synced(driver, call, driver.stream(call.stream()), None);
        }
        return;
    }
    if !succeeded {
        return;
    }
    match call.known.kind {
        Kind::EventSync => synced(driver, call, None, Some(call.words.get(0))),
        Kind::DeviceSync => synced(driver, call, None, None),
        Kind::StreamSync => {
            if let stream @ Some(_) = driver.stream(call.stream()) {
                synced(driver, call, stream, None);
            }
        }
        Kind::Alloc | Kind::HostAlloc | Kind::PitchedAlloc | Kind::Map => {
            if let Some(origin) = origin(driver, call, correlation) {
                memory::allocated(driver, call, origin);
            }
        }
        Kind::BindTexture => memory::texture_bound(call),
        _ => {}
    }
}

fn stream_of(driver: &Driver, call: Call) -> Option<Stream> {
    is_wanted().then(|| driver.stream(call.stream()))?
}

/// `None` for memory that is a node of a graph.
fn origin(driver: &Driver, call: Call, correlation: Option<u32>) -> Option<AllocatingCall> {
    let stream = if call.names_stream() { driver.stream(call.stream())?.id } else { None };
    Some(AllocatingCall { stream, correlation: correlation.map(i64::from) })
}

fn synced(driver: &Driver, call: Call, stream: Option<Stream>, event: Option<u64>) {
    if is_wanted() {
        let mut sync = operation(word::SYNC, call.known.name.into(), driver.device(), stream);
        sync.row.event = event.map(|event| event as i64);
        submit(sync);
    }
    patching::collect();
}

fn free(driver: &Driver, call: Call, correlation: Option<u32>) {
    let Some(origin) = origin(driver, call, correlation) else { return };
    let objects = memory::release(call);
    // The driver waits for the whole device before it frees.
    if matches!(call.known.kind, Kind::Free) && !call.names_stream() && !objects.is_empty() {
        synced(driver, call, None, None);
    }
    memory::freed(objects, origin);
}

fn plain(driver: &Driver, call: Call, stream: Stream) -> Started {
    let (kind, event, observed) = match call.known.kind {
        Kind::Record => (word::RECORD, Some(call.words.get(0)), None),
        Kind::Wait => (word::WAIT, Some(call.words.get(1)), None),
        _ => (word::GRAPH, None, Some(Level::None)),
    };
    let mut operation = operation(kind, call.known.name.into(), driver.device(), Some(stream));
    (operation.row.event, operation.observed) = (event.map(|event| event as i64), observed);
    operation.asked = Level::Args;
    Started { operation, in_flight: None, blocks: false }
}

/// # Safety
/// `name` is null or a C string.
unsafe fn launch(driver: &Driver, call: Call, stream: Stream, name: *const c_char) -> Started {
    let launch = call.launch();
    // For this call, the Sanitizer API takes the configuration for the name.
    let name = if matches!(call.known.kind, Kind::ExtendedLaunch) && patching::is_on() {
        std::ptr::null()
    } else {
        name
    };
    let (settings, known) = {
        let state = state();
        (Arc::clone(&state.settings), state.kernels.get(&launch.function).cloned())
    };
    let kernel = known.unwrap_or_else(|| {
        // SAFETY: the caller's promise.
        let kernel = Arc::new(unsafe { Kernel::new(driver, launch.function, name, &settings) });
        state().kernels.insert(launch.function, Arc::clone(&kernel));
        kernel
    });
    let level = kernel.next_level(&settings);
    let mut operation =
        operation(word::KERNEL, Arc::clone(&kernel.name), driver.device(), Some(stream));
    let mut state = state();
    let named = kernel.named(&launch, &state.objects);
    let textures = state.textures.values().filter_map(|&address| state.objects.at(address));
    let textures: Vec<AddressSpan> = textures.collect();
    let spans = named.iter().flat_map(|named| &named.spans).chain(&textures);
    operation.accesses = spans.copied().map(Access::argument).collect();
    operation.observed = Some(if named.is_some() { Level::Args } else { Level::None });
    operation.asked = level;
    operation.work = Some(Work::Kernel { grid: launch.grid, block: launch.block });
    let request = (level > Level::Args).then(|| PatchRequest {
        snapshot: state.objects.snapshot(),
        every_block: if level == Level::Addresses { settings.every_block } else { 0 },
        blocks: launch.grid.into_iter().map(u64::from).fold(1, u64::saturating_mul),
        by_tensor_map: named.is_some_and(|named| named.by_tensor_map),
        textures,
    });
    drop(state);
    Started { operation, in_flight: patching::prepare(stream, request), blocks: false }
}

fn transfer(driver: &Driver, call: Call, stream: Stream, shape: Shape) -> Started {
    let kind = if shape.is_set() { word::SET } else { word::COPY };
    let mut operation = operation(kind, call.known.name.into(), driver.device(), Some(stream));
    operation.row.stack = stacks::here(false);
    let transfers = call.transfers(shape);
    operation.observed = Some(if transfers.is_some() { Level::Addresses } else { Level::None });
    let (mut direction, mut pageable) = (word::UNKNOWN, None);
    for transfer in transfers.iter().flatten().filter(|transfer| transfer.bytes > 0) {
        // A side is on a device, in pinned memory, or in memory that the driver does not know.
        let mut side = |extent: Option<Extent>, mode| {
            let Some(Extent { start, bytes }) = extent else { return Some(Some(-1)) };
            let object = state().objects.at(start);
            let Some(AddressSpan { device, .. }) = object else {
                return driver.device_of(start).map(Some);
            };
            let span = AddressSpan { start, end: start.saturating_add(bytes), device };
            let traffic_bytes = (bytes == transfer.bytes).then_some(bytes);
            operation.accesses.push(Access { span, mode, traffic_bytes });
            Some(device)
        };
        let (source, target) =
            (side(transfer.source, word::READ), side(transfer.target, word::WRITE));
        pageable = Some(source.is_none() || target.is_none());
        direction = match (source.flatten(), target.flatten()) {
            (Some(from @ 0..), Some(to @ 0..)) if from != to => word::P2P,
            (Some(_), Some(_)) => word::D2D,
            (Some(_), None) => word::D2H,
            (None, Some(_)) => word::H2D,
            (None, None) => word::H2H,
        };
    }
    let bytes = transfers.map(|all| all.iter().map(|one| one.bytes).fold(0, u64::saturating_add));
    let (kind, pageable) = if shape.is_set() { (word::SET, None) } else { (direction, pageable) };
    operation.work = Some(Work::Copy { kind, bytes, pageable });
    let blocks = !call.names_stream() && [word::H2D, word::D2H, word::H2H].contains(&kind);
    Started { operation, in_flight: patching::prepare(stream, None), blocks }
}
