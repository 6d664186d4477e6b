//! An NVTX back end. CUPTI has one too, but it sees nothing before CUDA starts, and
//! CUPTI 13.0.0 crashes when a job names a thread.

pub mod nccl;
mod payloads;
pub mod ranges;

use std::borrow::Cow;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use foldhash::HashSet;
use libc::wchar_t;

use super::Source;
use crate::runtime::dynamic::bytes;
use crate::runtime::os::{self, PerProcess};
use crate::runtime::writer::{Drain, Round};
use ranges::{Event, Pairing};

const EXPORT_CALLBACKS: u32 = 1;
const MODULE_CORE: c_int = 1;
const MODULE_DOMAINS: c_int = 5;
/// What a push or a pop returns when the tool does not tell the depth.
const DEPTH_UNTRACKED: c_int = -2;
/// The type of a payload that is the address of the extension's own.
const EXTENDED_PAYLOAD: u32 = 0xdfbd_0009;

/// Writes the ranges of NVTX and of `gpuscope.range()`.
pub struct Ranges;

impl Source for Ranges {
    fn drain(&self) -> Option<Drain> {
        let mut pairing = Pairing::default();
        Some(Box::new(move |out, round| {
            pairing.drain(out);
            if round == Round::Last {
                std::mem::take(&mut pairing).finish(out);
            }
        }))
    }
}

#[repr(C)]
struct Callbacks {
    size: usize,
    table_of: unsafe extern "C" fn(c_int, *mut *const *mut *const (), *mut c_uint) -> c_int,
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    appearance: [u32; 3],
    payload_type: u32,
    payload_count: u32,
    payload: usize,
    message_type: i32,
    message: *const c_void,
}

/// A registered string or a domain. Its address is the handle that the job holds.
type Registered = Box<[u8]>;

/// The three ways in which NVTX passes a name.
trait Name {
    /// # Safety
    /// The pointer is null, or valid as NVTX requires.
    unsafe fn read<'a>(pointer: *const Self) -> Cow<'a, [u8]>;
}

impl Name for c_char {
    unsafe fn read<'a>(pointer: *const Self) -> Cow<'a, [u8]> {
        // SAFETY: the caller's promise.
        unsafe { bytes(pointer) }.into()
    }
}

impl Name for wchar_t {
    unsafe fn read<'a>(pointer: *const Self) -> Cow<'a, [u8]> {
        if pointer.is_null() {
            return Cow::default();
        }
        // SAFETY: it is a wide C string, and a wide character has 32 bits on Linux.
        let codes = unsafe { slice::from_raw_parts(pointer.cast::<u32>(), libc::wcslen(pointer)) };
        let letters =
            codes.iter().map(|&code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
        letters.collect::<String>().into_bytes().into()
    }
}

impl Name for Attributes {
    unsafe fn read<'a>(pointer: *const Self) -> Cow<'a, [u8]> {
        // SAFETY: every version of the structure starts with its size, which is checked before
        // the rest is read. `message_type` says what `message` is.
        unsafe {
            if pointer.is_null() || usize::from((*pointer).size) < size_of::<Self>() {
                return Cow::default();
            }
            let message = (*pointer).message;
            match (*pointer).message_type {
                1 => c_char::read(message.cast()),
                2 => wchar_t::read(message.cast()),
                3 => message
                    .cast::<Registered>()
                    .as_ref()
                    .map(|text| text[..].into())
                    .unwrap_or_default(),
                _ => Cow::default(),
            }
        }
    }
}

/// # Safety
/// As for `Name::read`. The same holds for each function below that takes a name.
unsafe fn report<N: Name>(event: Event, name: *const N) {
    // SAFETY: the caller's promise.
    os::guard((), || ranges::report(event, &unsafe { N::read(name) }));
}

unsafe extern "C" fn mark_in<N: Name>(_domain: usize, name: *const N) {
    // SAFETY: NVTX's promise.
    unsafe { report(Event::Mark, name) }
}

unsafe extern "C" fn start_in<N: Name>(_domain: usize, name: *const N) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let id = NEXT.fetch_add(1, Ordering::Relaxed);
    // SAFETY: NVTX's promise.
    unsafe { report(Event::Start(id), name) };
    id
}

extern "C" fn end_in(_domain: usize, id: u64) {
    ranges::report(Event::End(id), &[]);
}

unsafe extern "C" fn push_in<N: Name>(domain: usize, name: *const N) -> c_int {
    // SAFETY: NVTX's promise.
    unsafe { report(Event::Push(domain), name) };
    DEPTH_UNTRACKED
}

extern "C" fn pop_in(domain: usize) -> c_int {
    ranges::report(Event::Pop(domain), &[]);
    DEPTH_UNTRACKED
}

unsafe extern "C" fn push_with_payload(domain: usize, range: *const Attributes) -> c_int {
    // SAFETY: NVTX's promise. A structure that has a name is whole.
    os::guard((), || unsafe {
        let name = Attributes::read(range);
        ranges::report(Event::Push(domain), &name);
        if !name.is_empty()
            && (*range).payload_type == EXTENDED_PAYLOAD
            && (*range).payload_count > 0
        {
            payloads::read(domain, &name, (*range).payload as _);
        }
    });
    DEPTH_UNTRACKED
}

/// Equal names get one handle, as NVTX requires of domains. Handles live as long as the process.
unsafe extern "C" fn register_in<N: Name>(_domain: usize, name: *const N) -> *const Registered {
    static KNOWN: PerProcess<Mutex<HashSet<&'static Registered>>> = PerProcess::new();
    // SAFETY: NVTX's promise.
    let name: Registered = unsafe { N::read(name) }.into();
    let mut known = os::lock(KNOWN.get());
    let handle = known.get(&name).copied().unwrap_or_else(|| Box::leak(Box::new(name)));
    known.insert(handle);
    handle
}

/// Makes the form of a function that has no domain.
macro_rules! without_domain {
    ($($name:ident = $inner:ident -> $result:ty;)*) => {$(
        unsafe extern "C" fn $name<N: Name>(name: *const N) -> $result {
            // SAFETY: NVTX's promise.
            unsafe { $inner(0, name) }
        }
    )*};
}

without_domain! {
    mark = mark_in -> ();
    start = start_in -> u64;
    push = push_in -> c_int;
    register = register_in -> *const Registered;
}

extern "C" fn end(id: u64) {
    end_in(0, id);
}

extern "C" fn pop() -> c_int {
    pop_in(0)
}

/// Each library that contains NVTX calls this before its first range.
///
/// # Safety
/// `export` is NVTX's `nvtxGetExportTable`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtx2(
    export: unsafe extern "C" fn(u32) -> *const c_void,
) -> c_int {
    let core = [
        (1, mark::<Attributes> as *const ()),
        (2, mark::<c_char> as _),
        (3, mark::<wchar_t> as _),
        (4, start::<Attributes> as _),
        (5, start::<c_char> as _),
        (6, start::<wchar_t> as _),
        (7, end as _),
        (8, push::<Attributes> as _),
        (9, push::<c_char> as _),
        (10, push::<wchar_t> as _),
        (11, pop as _),
    ];
    let domains = [
        (1, mark_in::<Attributes> as *const ()),
        (2, start_in::<Attributes> as _),
        (3, end_in as _),
        (4, push_with_payload as _),
        (5, pop_in as _),
        (10, register_in::<c_char> as _),
        (11, register_in::<wchar_t> as _),
        (12, register::<c_char> as _),
        (13, register::<wchar_t> as _),
    ];
    // SAFETY: a table holds `size` pointers, each null or the address of a function pointer
    // whose signature is that of the function given here under the same id.
    unsafe {
        let Some(callbacks) = export(EXPORT_CALLBACKS).cast::<Callbacks>().as_ref() else {
            return 0;
        };
        for (module, functions) in [(MODULE_CORE, &core[..]), (MODULE_DOMAINS, &domains[..])] {
            let (mut table, mut size) = (ptr::null(), 0);
            if (callbacks.table_of)(module, &mut table, &mut size) == 0 {
                continue;
            }
            for &(id, function) in functions.iter().filter(|(id, _)| *id < size as usize) {
                if let Some(slot) = (*table.add(id)).as_mut() {
                    *slot = function;
                }
            }
        }
    }
    1
}
