//! Shared libraries found at run time, so that this one links to nothing of NVIDIA's.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libloading::os::unix;

/// An open library. It is never closed, so its functions stay valid.
#[derive(Clone, Copy)]
pub struct Library(&'static unix::Library);

impl Library {
    pub fn open(name: impl AsRef<OsStr>) -> Result<Library, String> {
        Library::with_flags(Some(name.as_ref()), 0)
    }

    /// The library, if the process has it already.
    pub fn loaded(name: impl AsRef<OsStr>) -> Option<Library> {
        Library::with_flags(Some(name.as_ref()), libc::RTLD_NOLOAD).ok()
    }

    /// The program, with the libraries whose symbols are global.
    pub fn program() -> Option<Library> {
        Library::with_flags(None, 0).ok()
    }

    fn with_flags(name: Option<&OsStr>, flags: c_int) -> Result<Library, String> {
        // SAFETY: only NVIDIA's libraries are loaded, and their initialisers need nothing of us.
        match unsafe { unix::Library::open(name, unix::RTLD_LAZY | flags) } {
            Ok(library) => Ok(Library(Box::leak(Box::new(library)))),
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// # Safety
    /// `T` is a pointer to the symbol's type.
    pub unsafe fn get<T: Copy>(self, symbol: &str) -> Option<T> {
        // SAFETY: the caller's promise.
        unsafe { self.0.get(symbol) }.ok().map(|found| *found)
    }

    pub fn address(self, symbol: &str) -> Option<usize> {
        // SAFETY: any address is a valid number.
        unsafe { self.get(symbol) }
    }

    /// The file that provides `symbol`.
    pub fn path(self, symbol: &str) -> Option<PathBuf> {
        let address = self.address(symbol)?;
        // SAFETY: `info` is plain data, and holds a C string after a successful call.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address as *const c_void, &mut info) != 0)
                .then(|| OsStr::from_bytes(bytes(info.dli_fname)).into())
        }
    }
}

/// The bytes of a C string. Null is empty.
///
/// # Safety
/// `pointer` is null, or a C string that outlives the result.
pub unsafe fn bytes<'a>(pointer: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if pointer.is_null() { &[] } else { unsafe { CStr::from_ptr(pointer) }.to_bytes() }
}

/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { bytes(pointer) }).into_owned()
}

/// The text that a C function left in a buffer.
pub fn buffer_text(buffer: &[u8]) -> Option<String> {
    Some(CStr::from_bytes_until_nul(buffer).ok()?.to_string_lossy().into_owned())
}

/// The status of a call to a function that this version of a library lacks.
pub const ABSENT: c_int = -1;

/// Declares a table of C functions that return a status, with a method for each. A method
/// returns `ABSENT` where the library lacks its function.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($arg:ident: $type:ty),*);)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub struct $table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> std::ffi::c_int>,)*
        }

        #[allow(non_snake_case)]
        impl $table {
            pub fn new(library: $crate::runtime::dynamic::Library) -> Self {
                // SAFETY: the signatures are those of the vendor's header.
                unsafe { $table { $($name: library.get(stringify!($name)),)* } }
            }

            $(
                /// # Safety
                /// As for the C function.
                pub unsafe fn $name(&self, $($arg: $type),*) -> std::ffi::c_int {
                    // SAFETY: the caller's promise.
                    self.$name.map_or($crate::runtime::dynamic::ABSENT, |call| unsafe { call($($arg),*) })
                }
            )*
        }
    };
}
pub(crate) use functions;

/// The value that a C function writes through its pointer, if it succeeds.
pub fn fetch<T: Default>(call: impl FnOnce(*mut T) -> c_int) -> Option<T> {
    let mut value = T::default();
    (call(&mut value) == 0).then_some(value)
}
