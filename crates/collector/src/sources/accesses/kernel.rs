//! What is known of a kernel, and the objects that a launch's arguments name.

use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::call::Launch;
use super::objects::{AddressSpan, Objects};
use super::settings::{Level, Settings};
use crate::nvidia::driver::Driver;
use crate::runtime::dynamic::text;

const ERROR_INVALID_VALUE: c_int = 1;
/// A tensor map starts with its tensor's address, and then a word of flags. cuBLAS packs them
/// into half of their documented size.
const TENSOR_MAP_WORDS: usize = 8;
const TENSOR_MAP_FLAGS: Range<u32> = 1..1 << 24;

pub struct Kernel {
    pub name: Arc<str>,
    /// `None` under drivers before 12.4, which do not tell.
    argument_bytes: Option<Vec<usize>>,
    wanted: bool,
    launches: AtomicU64,
}

#[derive(Default)]
pub struct NamedObjects {
    pub spans: Vec<AddressSpan>,
    /// Whether one of them is named as a tensor map would name it.
    pub by_tensor_map: bool,
}

/// The sizes that `ask` gives until it runs out of arguments, if it knows the handle.
fn sizes(ask: impl Fn(usize, *mut usize, *mut usize) -> c_int) -> Option<Vec<usize>> {
    let mut sizes = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        match ask(sizes.len(), &mut offset, &mut size) {
            0 => sizes.push(size),
            status => return (status == ERROR_INVALID_VALUE).then_some(sizes),
        }
    }
}

impl Kernel {
    /// A launch takes a function or a kernel of a library, and only the driver can tell which.
    ///
    /// # Safety
    /// `name` is null or a C string.
    pub unsafe fn new(
        driver: &Driver,
        handle: usize,
        mut name: *const c_char,
        settings: &Settings,
    ) -> Kernel {
        // SAFETY: the pointers are writable, and the driver sets `name` to a C string or not at all.
        let (name, argument_bytes) = unsafe {
            if name.is_null() && driver.cuFuncGetName(&mut name, handle) != 0 {
                driver.cuKernelGetName(&mut name, handle);
            }
            let found = match sizes(|i, at, size| driver.cuFuncGetParamInfo(handle, i, at, size)) {
                Some(sizes) if !sizes.is_empty() => Some(sizes),
                other => {
                    sizes(|i, at, size| driver.cuKernelGetParamInfo(handle, i, at, size)).or(other)
                }
            };
            (text(name), found)
        };
        let wanted = settings.wants(&name);
        Kernel { name: name.into(), argument_bytes, wanted, launches: AtomicU64::new(0) }
    }

    /// The level at which to observe its next launch.
    pub fn next_level(&self, settings: &Settings) -> Level {
        if self.wanted {
            settings.level_of(self.launches.fetch_add(1, Relaxed))
        } else {
            Level::Args
        }
    }

    /// Takes every aligned word for a pointer, inside structs too.
    pub fn named(&self, launch: &Launch, objects: &Objects) -> Option<NamedObjects> {
        let mut named = NamedObjects::default();
        let mut scan = |argument: &[u8]| {
            let words = argument.as_chunks().0;
            for (at, word) in words.iter().enumerate() {
                if let Some(span) = objects.at(u64::from_ne_bytes(*word)) {
                    named.spans.push(span);
                    named.by_tensor_map |= at % 2 == 0
                        && at + TENSOR_MAP_WORDS <= words.len()
                        && TENSOR_MAP_FLAGS.contains(&(u64::from_ne_bytes(words[at + 1]) as u32));
                }
            }
        };
        match launch.packed {
            Some(all) => scan(all),
            None => {
                for (place, &bytes) in self.argument_bytes.as_ref()?.iter().enumerate() {
                    scan(launch.arguments.follow(place).bytes(bytes));
                }
            }
        }
        named.spans.sort_unstable();
        named.spans.dedup();
        Some(named)
    }
}
