//! Points the process's calls to a shared library's function at one of ours.
//!
//! It changes the dynamic linker's tables and never any code. `LD_PRELOAD` could do the same,
//! but it would load us into every process of the job, and cannot be set from inside one.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use libc::Elf64_Sym;

use super::dynamic::bytes;
use super::elf::{self, Object, each_object};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const RTLD_DL_SYMENT: c_int = 1;

/// The relocations that fill a slot with a function's address: `GLOB_DAT` and `JUMP_SLOT`.
const SLOT_KINDS: [u64; 2] = if cfg!(target_arch = "aarch64") { [1025, 1026] } else { [6, 7] };

#[repr(C)]
struct Relocation {
    offset: u64,
    info: u64,
    addend: i64,
}

pub struct Redirect {
    pub name: &'static CStr,
    pub real: usize,
    pub replacement: usize,
}

impl Object {
    /// The slots through which this object calls any of `redirects`.
    ///
    /// # Safety
    /// The object is mapped.
    unsafe fn slots<'a>(&self, redirects: &'a [Redirect]) -> Option<Vec<(usize, &'a Redirect)>> {
        let dynamic = self.span(self.headers.iter().find(|h| h.p_type == libc::PT_DYNAMIC)?);
        // SAFETY: the segment is an array of tags and values.
        let entries = unsafe {
            slice::from_raw_parts(dynamic.start as *const [usize; 2], dynamic.len() / 16)
        };
        let value =
            |tag| entries.iter().take_while(|e| e[0] != 0).find(|e| e[0] == tag).map(|e| e[1]);
        // glibc adds the base to these in place, unless the segment is read-only.
        let table = |tag| {
            let raw = value(tag)?;
            [raw, self.base.wrapping_add(raw)].into_iter().find(|&at| self.segment(at).is_some())
        };
        let (symbols, names) = (table(DT_SYMTAB)? as *const Elf64_Sym, table(DT_STRTAB)?);
        let mut found = Vec::new();
        for (tag, size, skip) in
            [(DT_JMPREL, DT_PLTRELSZ, None), (DT_RELA, DT_RELASZ, value(DT_RELACOUNT))]
        {
            let (Some(start), Some(size)) = (table(tag), value(size)) else { continue };
            // SAFETY: the dynamic linker reads the same tables in the same way.
            unsafe {
                let all = slice::from_raw_parts(
                    start as *const Relocation,
                    size / size_of::<Relocation>(),
                );
                for relocation in all.iter().skip(skip.unwrap_or(0)) {
                    if !SLOT_KINDS.contains(&(relocation.info & 0xffff_ffff)) {
                        continue;
                    }
                    let symbol = &*symbols.add((relocation.info >> 32) as usize);
                    // With a value, the object defines the function, or lends its own stub as
                    // the function's address. Our call to that stub would then come back to us.
                    if symbol.st_value == 0 {
                        let name = CStr::from_ptr((names + symbol.st_name as usize) as *const _);
                        let slot = self.base.wrapping_add(relocation.offset as usize);
                        found.extend(redirects.iter().find(|r| r.name == name).map(|r| (slot, r)));
                    }
                }
            }
        }
        Some(found)
    }

    /// Writes a word, and leaves its page's protection as it was.
    ///
    /// # Safety
    /// The object is fully loaded, and `value` is a sound value for that word.
    unsafe fn store(&self, address: usize, value: usize) {
        let Some(segment) = self.segment(address) else { return };
        // SAFETY: it has no preconditions.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = |address: usize| address & !(page_size - 1);
        let mut frozen =
            self.headers.iter().filter(|h| h.p_type == libc::PT_GNU_RELRO).map(|h| self.span(h));
        let writable = segment.p_flags & libc::PF_W != 0
            && !frozen.any(|span| (page(span.start)..page(span.end)).contains(&address));
        let resting =
            libc::PROT_READ | if segment.p_flags & libc::PF_X != 0 { libc::PROT_EXEC } else { 0 };
        // SAFETY: the word is aligned and mapped, and the page never loses a right that it had.
        unsafe {
            let protect =
                |rights| libc::mprotect(page(address) as *mut c_void, page_size, rights) == 0;
            if writable || protect(resting | libc::PROT_WRITE) {
                AtomicUsize::from_ptr(address as *mut usize).store(value, Ordering::SeqCst);
                if !writable {
                    protect(resting);
                }
            }
        }
    }
}

/// Redirects the calls of the objects that are loaded now. A slot that is bound to some other
/// definition is left alone, and so is one that is still unbound, unless `unbound_too`.
///
/// # Safety
/// Each replacement has the signature of the function that it replaces.
pub unsafe fn callers(redirects: &[Redirect], unbound_too: bool) {
    let mut work = Vec::new();
    each_object(|object| {
        // SAFETY: `each_object` keeps it mapped.
        let slots = unsafe { object.slots(redirects) }.unwrap_or_default();
        if !slots.is_empty() && object.segment(callers as *const () as usize).is_none() {
            work.push((object, slots));
        }
    });
    for (object, slots) in work {
        let name = if object.name.is_empty() { ptr::null() } else { object.name.as_ptr() };
        // SAFETY: opening an object waits for another thread that is still relocating it, and
        // keeps it mapped. A link map starts with its base, which shows that it is the same one.
        unsafe {
            let handle = libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                continue;
            }
            let mut map: *const usize = ptr::null();
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, ptr::from_mut(&mut map).cast());
            if map.as_ref() == Some(&object.base) {
                for (slot, redirect) in slots {
                    let target = AtomicUsize::from_ptr(slot as *mut usize).load(Ordering::Relaxed);
                    if target == redirect.real || unbound_too && object.segment(target).is_some() {
                        object.store(slot, redirect.replacement);
                    }
                }
            }
            libc::dlclose(handle);
        }
    }
}

/// Redirects every later look-up: `dlsym`, lazy binding, and libraries yet to be loaded.
///
/// # Safety
/// As for `callers`, and the library that defines the functions stays loaded.
pub unsafe fn lookups(redirects: &[Redirect]) {
    let objects = elf::loaded();
    for redirect in redirects {
        let Some(object) = objects.iter().find(|o| o.segment(redirect.real).is_some()) else {
            continue;
        };
        // SAFETY: `dladdr1` gives the function's entry in that library's own symbol table, whose
        // value the linker adds to the library's base.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            let mut symbol = ptr::null_mut();
            if libc::dladdr1(redirect.real as *const c_void, &mut info, &mut symbol, RTLD_DL_SYMENT)
                != 0
                && bytes(info.dli_sname) == redirect.name.to_bytes()
            {
                let value = &raw const (*symbol.cast::<Elf64_Sym>()).st_value;
                object.store(value as usize, redirect.replacement.wrapping_sub(object.base));
            }
        }
    }
}
