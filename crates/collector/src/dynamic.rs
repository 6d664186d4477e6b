//! Shared libraries found at run time, so that this one links to nothing of NVIDIA's.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// An open library. It is never closed.
#[derive(Clone, Copy)]
pub struct Library(usize);

impl Library {
    pub fn open(name: impl AsRef<OsStr>) -> Result<Library, String> {
        Library::with_flags(name.as_ref(), 0)
    }

    /// The library, if the process has it already.
    pub fn loaded(name: impl AsRef<OsStr>) -> Option<Library> {
        Library::with_flags(name.as_ref(), libc::RTLD_NOLOAD).ok()
    }

    fn with_flags(name: &OsStr, flags: c_int) -> Result<Library, String> {
        let name = CString::new(name.as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: `name` is a C string, and `dlerror` gives one or null.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags);
            if handle.is_null() { Err(text(libc::dlerror())) } else { Ok(Library(handle as usize)) }
        }
    }

    pub fn address(self, symbol: &str) -> Option<usize> {
        let symbol = CString::new(symbol).ok()?;
        // SAFETY: the handle is open, and `symbol` is a C string.
        let address = unsafe { libc::dlsym(self.0 as *mut c_void, symbol.as_ptr()) };
        (!address.is_null()).then_some(address as usize)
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
            pub fn new(library: $crate::dynamic::Library) -> Self {
                $table {
                    $($name: library.address(stringify!($name)).map(|address| {
                        type Function = unsafe extern "C" fn($($type),*) -> std::ffi::c_int;
                        // SAFETY: the signature is that of the vendor's header.
                        unsafe { std::mem::transmute::<usize, Function>(address) }
                    }),)*
                }
            }

            $(
                /// # Safety
                /// As for the C function.
                pub unsafe fn $name(&self, $($arg: $type),*) -> std::ffi::c_int {
                    // SAFETY: the caller's promise.
                    self.$name.map_or($crate::dynamic::ABSENT, |call| unsafe { call($($arg),*) })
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
