//! Reads of this process's memory and `/proc` files that cannot fault, whatever the job does.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};

pub const PAGE: usize = 4096;

/// An open file whose descriptor the job may close and use again. It is then no longer ours to close.
pub struct SharedFile {
    file: ManuallyDrop<File>,
    identity: Option<(u64, u64)>,
}

fn identity(file: &File) -> Option<(u64, u64)> {
    file.metadata().ok().map(|found| (found.dev(), found.ino()))
}

impl SharedFile {
    pub fn open(path: &str) -> Option<SharedFile> {
        let file = File::open(path).ok()?;
        Some(SharedFile { identity: identity(&file), file: ManuallyDrop::new(file) })
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// As much of its text as fits.
    pub fn text<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a str> {
        let length = self.file.read_at(buffer, 0).ok()?;
        str::from_utf8(&buffer[..length]).ok()
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        if identity(&self.file) == self.identity {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// The kernel does the copying, and reports a bad address as an error.
pub struct Memory {
    process: libc::pid_t,
    /// For a container that forbids `process_vm_readv` along with `ptrace`.
    file: Option<SharedFile>,
}

impl Memory {
    pub fn open() -> Memory {
        let mut memory = Memory { process: std::process::id() as libc::pid_t, file: None };
        if memory.word(&raw const memory as usize).is_none() {
            memory.file = SharedFile::open("/proc/self/mem");
        }
        memory
    }

    pub fn read(&self, address: usize, into: &mut [u8]) -> Option<()> {
        let (to, length) = (into.as_mut_ptr().cast(), into.len());
        let local = libc::iovec { iov_base: to, iov_len: length };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: length };
        // SAFETY: only `into` is written, and the kernel checks the address.
        let copied = unsafe {
            match &self.file {
                Some(file) => libc::pread(file.descriptor(), to, length, address as i64),
                None => libc::process_vm_readv(self.process, &local, 1, &remote, 1, 0),
            }
        };
        (copied == length as isize).then_some(())
    }

    pub fn array<const N: usize>(&self, address: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    pub fn bytes(&self, address: usize, length: usize, most: usize) -> Option<Vec<u8>> {
        let mut bytes = (length <= most).then(|| vec![0; length])?;
        self.read(address, &mut bytes).map(|()| bytes)
    }

    pub fn word(&self, address: usize) -> Option<usize> {
        self.array(address).map(usize::from_ne_bytes)
    }
}

/// The word at an offset of some bytes.
pub fn word(bytes: &[u8], at: usize) -> Option<usize> {
    bytes.get(at..)?.first_chunk().copied().map(usize::from_ne_bytes)
}

pub fn int(bytes: &[u8], at: usize) -> Option<i32> {
    bytes.get(at..)?.first_chunk().copied().map(i32::from_ne_bytes)
}

/// Copies of the pages that one sample has touched. Frames lie side by side, so a few reads
/// take a whole stack, nearly at one instant.
#[derive(Default)]
pub struct Pages(Vec<(usize, [u8; PAGE])>);

impl Pages {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// An aligned word.
    pub fn word(&mut self, memory: &Memory, address: usize) -> Option<usize> {
        let start = address & !(PAGE - 1);
        if self.0.iter().rev().all(|page| page.0 != start) {
            self.0.push((start, memory.array(start)?));
        }
        word(&self.0.iter().rev().find(|page| page.0 == start)?.1, address - start)
    }
}
