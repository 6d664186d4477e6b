//! The driver's allocations: their rows, and their place among the live objects.

use gpuscope_format::schema::memory_events;
use gpuscope_format::{StrId, word};

use super::call::{Call, Kind};
use super::objects::{AddressSpan, Layer};
use super::state;
use crate::nvidia::driver::{self, Driver};
use crate::runtime::{os, queue};
use crate::stacks;

const RESOURCE_TYPE_LINEAR: u32 = 2;
const RESOURCE_TYPE_PITCH2D: u32 = 3;

/// Where and by which call an object is allocated or freed.
#[derive(Clone, Copy)]
pub struct AllocatingCall {
    pub stream: Option<i64>,
    pub correlation: Option<i64>,
}

fn report(action: StrId, object: AddressSpan, origin: AllocatingCall) {
    let bytes = Some((object.end - object.start) as i64);
    let row = memory_events::Row {
        stack: stacks::here(action == word::ALLOC),
        time_ns: os::unique_now_ns(),
        action,
        address: Some(object.start as i64),
        size_bytes: bytes,
        requested_bytes: bytes,
        device: object.device.map(i64::from),
        layer: Some(if object.device.is_some() { word::DRIVER } else { word::HOST }),
        stream: origin.stream,
        thread: Some(os::thread_id()),
        correlation: origin.correlation,
        ..Default::default()
    };
    object.device.into_iter().for_each(|device| driver::mark_used(device as u32));
    queue::submit(0, move |out| out.memory(row));
}

/// Runs once the call has succeeded.
pub fn allocated(driver: &Driver, call: Call, origin: AllocatingCall) {
    let words = call.words;
    let result = || words.follow(0).get(0);
    let (start, bytes) = match call.known.kind {
        Kind::Map => (words.get(0), words.get(1)),
        Kind::PitchedAlloc => (result(), words.follow(1).get(0) * words.get(3)),
        _ => (result(), words.get(1)),
    };
    let device = match call.known.kind {
        Kind::HostAlloc => None,
        _ => driver.device_of(start).or_else(|| driver.device()).or(Some(0)),
    };
    if start != 0 && bytes != 0 {
        let object = AddressSpan { start, end: start + bytes, device };
        state().objects.add(Layer::Driver, object);
        report(word::ALLOC, object, origin);
    }
}

/// The objects that a call is about to free. Once it has, another thread may get their addresses.
pub fn release(call: Call) -> Vec<AddressSpan> {
    let start = call.words.get(0);
    let bytes = if matches!(call.known.kind, Kind::Unmap) { call.words.get(1) } else { 1 };
    state().objects.release(start, start.saturating_add(bytes))
}

pub fn freed(objects: Vec<AddressSpan>, origin: AllocatingCall) {
    objects.into_iter().for_each(|object| report(word::FREE, object, origin));
}

/// No patch sees a texture fetch, and no argument points to its memory.
pub fn texture_bound(call: Call) {
    let resource = call.words.follow(1);
    if [RESOURCE_TYPE_LINEAR, RESOURCE_TYPE_PITCH2D].contains(&resource.half(0)) {
        state().textures.insert(call.words.follow(0).get(0), resource.get(1));
    }
}

pub fn texture_unbound(call: Call) {
    state().textures.remove(&call.words.get(0));
}
