//! NVTX's extension for payloads. Ranges may end through it, and NCCL describes its calls in it.

use std::ffi::{c_char, c_int, c_void};
use std::slice;
use std::sync::Mutex;

use foldhash::HashMap;

use super::ranges::{self, Event};
use super::{DEPTH_UNTRACKED, Registered, end_in, nccl, pop_in};
use crate::runtime::dynamic::bytes;
use crate::runtime::os::{self, PerProcess};

const MODULE_PAYLOAD: u16 = 2;
/// The versions of the extension whose structures are those below.
const COMPATIBLE: [u16; 2] = [0x0103, 0x0104];
const FIRST_STATIC_SCHEMA: u64 = 1 << 24;
/// What NVTX itself returns when no tool registers a schema.
const NO_SCHEMA: u64 = u64::MAX;
const INT: u64 = 5;
const UINT64: u64 = 18;
const SIZE: u64 = 22;

/// How `nvtxExtModuleInfo_t` starts.
#[repr(C)]
pub struct Module {
    version_and_size: [u16; 2],
    id: u16,
    compatibility: u16,
    segment_count: usize,
    segments: *const Segment,
}

/// `nvtxExtModuleSegment_t`.
#[repr(C)]
struct Segment {
    id: usize,
    slot_count: usize,
    slots: *mut *const (),
}

/// How `nvtxPayloadSchemaAttr_t` starts.
#[repr(C)]
struct Schema {
    mask_name_type_and_flags: [u64; 4],
    entries: *const Entry,
    entry_count: usize,
    size_and_alignment: [usize; 2],
    id: u64,
}

/// `nvtxPayloadSchemaEntry_t`.
#[repr(C)]
struct Entry {
    flags: u64,
    kind: u64,
    name: *const c_char,
    description_and_detail: [u64; 2],
    offset: usize,
    reserved: [*const c_void; 2],
}

/// `nvtxPayloadData_t`.
#[repr(C)]
pub struct Payload {
    schema: u64,
    size: usize,
    bytes: *const u8,
}

/// The name, type and offset of each field.
type Fields = &'static [(Box<[u8]>, u64, usize)];

/// NCCL's schemas, by id.
static SCHEMAS: PerProcess<Mutex<HashMap<u64, Fields>>> = PerProcess::new();

/// # Safety
/// `domain` is null, or a handle of ours.
unsafe fn name_of<'a>(domain: usize) -> &'a [u8] {
    // SAFETY: the caller's promise. Handles live as long as the process.
    unsafe { (domain as *const Registered).as_ref() }.map_or(&[], |name| name)
}

unsafe extern "C" fn register(domain: usize, schema: *const Schema) -> u64 {
    // SAFETY: NVTX's promise. NCCL always gives the entries, their number and an id.
    let read = || unsafe {
        let schema = schema.as_ref().filter(|_| name_of(domain) == nccl::DOMAIN)?;
        schema.entries.as_ref().filter(|first| bytes(first.name) == nccl::HASH)?;
        let entries = slice::from_raw_parts(schema.entries, schema.entry_count).iter();
        let fields = entries.map(|entry| (bytes(entry.name).into(), entry.kind, entry.offset));
        os::lock(SCHEMAS.get()).insert(schema.id, fields.collect::<Vec<_>>().leak());
        Some(schema.id)
    };
    os::guard(None, read).unwrap_or(NO_SCHEMA)
}

/// Reads the payload of a range of NCCL's. `function` is empty where the range ends.
///
/// # Safety
/// `domain` is null or a handle of ours, and `payload` is null or valid as NVTX requires.
pub unsafe fn read(domain: usize, function: &[u8], payload: *const Payload) -> Option<()> {
    // SAFETY: the caller's promise.
    let payload = unsafe {
        if name_of(domain) != nccl::DOMAIN {
            return None;
        }
        payload.as_ref()?
    };
    let fields = *os::lock(SCHEMAS.get()).get(&payload.schema)?;
    // SAFETY: the payloads of these schemas have a fixed size, which is the one given.
    let data = unsafe {
        slice::from_raw_parts(payload.bytes.as_ref().map(|_| payload.bytes)?, payload.size)
    };
    let field = |name: &[u8]| {
        let &(_, kind, offset) = fields.iter().find(|field| *field.0 == *name)?;
        match (kind, data.get(offset..)?) {
            (INT, rest) => Some(i32::from_ne_bytes(*rest.first_chunk()?).into()),
            (UINT64 | SIZE, rest) => Some(i64::from_ne_bytes(*rest.first_chunk()?)),
            _ => None,
        }
    };
    nccl::called(function, field)
        .or_else(|| nccl::described(payload.schema.checked_sub(FIRST_STATIC_SCHEMA)?, field))
}

/// The name of such a range is somewhere in its payload, so it gets that of its domain.
unsafe extern "C" fn push(domain: usize, _payloads: *const Payload, _count: usize) -> c_int {
    // SAFETY: NVTX's promise.
    ranges::report(Event::Push(domain), unsafe { name_of(domain) });
    DEPTH_UNTRACKED
}

unsafe extern "C" fn pop(domain: usize, payloads: *const Payload, count: usize) -> c_int {
    if count > 0 {
        // SAFETY: NVTX's promise.
        os::guard(None, || unsafe { read(domain, &[], payloads) });
    }
    pop_in(domain)
}

extern "C" fn end(domain: usize, id: u64, _payloads: *const Payload, _count: usize) {
    end_in(domain, id);
}

/// Each library calls this before it first uses one of NVTX's extensions. NVTX turns the functions
/// that are left unset into ones that do nothing.
///
/// # Safety
/// `module` is valid as NVTX requires.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtxExtension(module: *const Module) -> c_int {
    let functions = [(0, register as *const ()), (3, push as _), (4, pop as _), (6, end as _)];
    // SAFETY: the caller's promise. Each slot takes a function of the signature given for it here.
    unsafe {
        if let Some(module) = module.as_ref()
            && module.id == MODULE_PAYLOAD
            && COMPATIBLE.contains(&module.compatibility)
            && module.segment_count > 0
        {
            let segment = &*module.segments;
            for (slot, function) in functions.into_iter().filter(|it| it.0 < segment.slot_count) {
                *segment.slots.add(slot) = function;
            }
        }
    }
    1
}
