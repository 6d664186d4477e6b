//! The shared objects of this process, and the symbols in their files.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::slice;

use memmap2::Mmap;

/// The program or a library, as loaded.
#[derive(Clone)]
pub struct Loaded {
    pub path: PathBuf,
    /// What is added to an address in the file.
    pub bias: usize,
    start: usize,
    end: usize,
}

impl Loaded {
    pub fn holds(&self, address: usize) -> bool {
        (self.start..self.end).contains(&address)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.path.file_name().is_some_and(|own| own == name)
    }
}

/// Unlike `dladdr`, this does not wait for a library that another thread is loading.
pub fn loaded() -> Vec<Loaded> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader describes a live object, and `all` is the vector below.
        let (all, info, name, headers) = unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let name = if info.dlpi_name.is_null() { c"" } else { CStr::from_ptr(info.dlpi_name) };
            (&mut *all.cast::<Vec<Loaded>>(), info, name, headers)
        };
        let bias = info.dlpi_addr as usize;
        let parts = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let start = parts.clone().map(|part| part.p_vaddr).min().unwrap_or(0);
        let end = parts.map(|part| part.p_vaddr + part.p_memsz).max().unwrap_or(0);
        all.push(Loaded {
            path: OsStr::from_bytes(name.to_bytes()).into(),
            bias,
            start: bias.wrapping_add(start as usize),
            end: bias.wrapping_add(end as usize),
        });
        0
    }
    let mut all: Vec<Loaded> = Vec::new();
    // SAFETY: `visit` is given the vector that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut all).cast()) };
    if let Some(program) = all.first_mut().filter(|first| first.path.as_os_str().is_empty()) {
        program.path = std::env::current_exe().unwrap_or_default();
    }
    all
}

pub fn map(path: &Path) -> Option<Mmap> {
    let file = File::open(path).ok()?;
    // SAFETY: the process runs code from this file, so cutting it short would be fatal anyway.
    unsafe { Mmap::map(&file) }.ok()
}
