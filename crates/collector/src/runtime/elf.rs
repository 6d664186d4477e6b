//! The shared objects of this process, and the symbols in their files.

use std::ffi::{CString, OsStr, c_int, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, ptr, slice};

use libc::Elf64_Phdr;
use memmap2::Mmap;

use super::dynamic::bytes;

/// The program or a library, as loaded.
pub struct Object {
    /// Empty for the program.
    pub name: CString,
    /// What is added to an address in the file.
    pub base: usize,
    pub headers: Vec<Elf64_Phdr>,
}

impl Object {
    pub fn path(&self) -> PathBuf {
        match self.name.to_bytes() {
            [] => env::current_exe().unwrap_or_default(),
            name => OsStr::from_bytes(name).into(),
        }
    }

    pub fn span(&self, header: &Elf64_Phdr) -> std::ops::Range<usize> {
        let start = self.base.wrapping_add(header.p_vaddr as usize);
        start..start + header.p_memsz as usize
    }

    pub fn segment(&self, address: usize) -> Option<&Elf64_Phdr> {
        self.headers.iter().find(|h| h.p_type == libc::PT_LOAD && self.span(h).contains(&address))
    }
}

/// Visits every object while the dynamic linker keeps it from being unloaded. Unlike `dladdr`,
/// this does not wait for a library that another thread is loading.
pub fn each_object(mut visit: impl FnMut(Object)) {
    unsafe extern "C" fn step(info: *mut libc::dl_phdr_info, _: usize, then: *mut c_void) -> c_int {
        // SAFETY: `info` is the linker's, and `then` is the reference passed below.
        unsafe {
            let info = &*info;
            (*then.cast::<&mut dyn FnMut(Object)>())(Object {
                name: CString::new(bytes(info.dlpi_name)).unwrap_or_default(),
                base: info.dlpi_addr as usize,
                headers: slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()).to_vec(),
            });
        }
        0
    }
    let mut visit: &mut dyn FnMut(Object) = &mut visit;
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), ptr::from_mut(&mut visit).cast()) };
}

pub fn loaded() -> Vec<Object> {
    let mut objects = Vec::new();
    each_object(|object| objects.push(object));
    objects
}

pub fn named(file: &str) -> Option<Object> {
    loaded().into_iter().find(|object| object.path().ends_with(file))
}

pub fn map(path: &Path) -> Option<Mmap> {
    let file = File::open(path).ok()?;
    // SAFETY: the process runs code from this file, so cutting it short would be fatal anyway.
    unsafe { Mmap::map(&file) }.ok()
}
