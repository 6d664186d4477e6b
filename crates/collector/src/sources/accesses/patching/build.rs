//! Compiles `patch.cu` with NVRTC at its first use on a kind of GPU, and keeps the result.

use std::ffi::{CString, c_char};
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::{env, fs, ptr};

use foldhash::quality::FixedState;

use crate::nvidia::driver;
use crate::nvidia::find::{named_by, search, within};
use crate::runtime::dynamic::{Library, buffer_text, fetch, functions};

const SOURCE: &str = concat!(include_str!("patch.cu"), "\0");
const IN_PACKAGES: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];
const IN_TOOLKIT: [&str; 2] = ["lib64", "lib"];

functions! {
    Nvrtc {
        nvrtcCreateProgram(
            program: *mut usize, source: *const u8, name: *const c_char, header_count: i32,
            headers: *const usize, header_names: *const usize
        );
        nvrtcVersion(major: *mut i32, minor: *mut i32);
        nvrtcCompileProgram(program: usize, count: i32, options: *const *const c_char);
        nvrtcGetProgramLogSize(program: usize, size: *mut usize);
        nvrtcGetProgramLog(program: usize, log: *mut u8);
        nvrtcGetCUBINSize(program: usize, size: *mut usize);
        nvrtcGetCUBIN(program: usize, cubin: *mut u8);
        nvrtcDestroyProgram(program: *mut usize);
    }
}

/// The newest major release whose code the driver runs, and the one before.
fn majors() -> [u32; 2] {
    let newest = driver::cuda_version().map_or(13, |(major, _)| major);
    [newest, newest - 1]
}

pub fn compiler(packages: &[PathBuf]) -> Result<Library, String> {
    let library = match named_by("GPUSCOPE_NVRTC") {
        Some(library) => library?,
        None => {
            let files = majors().map(|major| format!("libnvrtc.so.{major}"));
            let open = |file: &String| search(file, within(packages, &IN_PACKAGES), &IN_TOOLKIT);
            let found =
                files.iter().find_map(Library::loaded).or_else(|| files.iter().find_map(open));
            found.ok_or("NVRTC was not found. Run `pip install 'gpuscope[sanitizer]'`, or set GPUSCOPE_NVRTC to its path.")?
        }
    };
    // NVRTC asks for its other half by name, which is not found in a wheel's folder.
    let path = library.path("nvrtcCreateProgram").unwrap_or_default();
    for entry in
        path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten()
    {
        if entry.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so.") {
            let _ = Library::open(entry.path());
        }
    }
    Ok(library)
}

fn compile(compiler: Library, options: &[String]) -> Result<Vec<u8>, String> {
    let api = Nvrtc::new(compiler);
    let options: Vec<_> = options.iter().filter_map(|text| CString::new(&**text).ok()).collect();
    let mut pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let mut version = (0, 0);
    // SAFETY: the pointers are writable.
    unsafe { api.nvrtcVersion(&mut version.0, &mut version.1) };
    // For its own cache NVRTC would call the driver, which is in the middle of making a context.
    pointers.extend((version >= (12, 9)).then_some(c"--no-cache".as_ptr()));
    // SAFETY: all texts end with a zero, and each buffer has the size that NVRTC asked for.
    unsafe {
        let (source, name, none) = (SOURCE.as_ptr(), c"patch.cu".as_ptr(), ptr::null());
        let mut program = fetch(|made| api.nvrtcCreateProgram(made, source, name, 0, none, none))
            .ok_or("NVRTC does not start")?;
        let status = api.nvrtcCompileProgram(program, pointers.len() as i32, pointers.as_ptr());
        let mut log =
            vec![0; fetch(|size| api.nvrtcGetProgramLogSize(program, size)).unwrap_or(0) + 1];
        api.nvrtcGetProgramLog(program, log.as_mut_ptr());
        let mut cubin = vec![0; fetch(|size| api.nvrtcGetCUBINSize(program, size)).unwrap_or(0)];
        let built =
            status == 0 && !cubin.is_empty() && api.nvrtcGetCUBIN(program, cubin.as_mut_ptr()) == 0;
        api.nvrtcDestroyProgram(&mut program);
        let log = buffer_text(&log).unwrap_or_default();
        let cause = log.lines().next().unwrap_or_default();
        built
            .then_some(cubin)
            .ok_or(format!("NVRTC cannot build the patch (error {status}) {cause}"))
    }
}

fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = || variable("HOME").map(|home| home.join(".cache"));
    let usual = || Some(variable("XDG_CACHE_HOME").or_else(home)?.join("gpuscope"));
    let folder = variable("GPUSCOPE_CACHE_DIR").or_else(usual)?;
    variable("GPUSCOPE_NO_CACHE")
        .is_none_or(|value| value.as_os_str() == "0")
        .then(|| folder.join("patches"))
}

fn digest(bytes: &[u8]) -> [u8; 8] {
    FixedState::default().hash_one(bytes).to_le_bytes()
}

/// A kept patch ends with its digest, since the driver would trust a damaged one.
fn recall(path: &Path) -> Option<Vec<u8>> {
    let kept = fs::read(path).ok()?;
    let (cubin, expected) = kept.split_last_chunk()?;
    (digest(cubin) == *expected).then(|| cubin.into())
}

fn keep(path: &Path, cubin: &[u8]) -> Option<()> {
    let draft =
        path.with_extension(format!("{}-{}", crate::runtime::os::host_name(), std::process::id()));
    fs::create_dir_all(path.parent()?).ok()?;
    let kept =
        fs::write(&draft, [cubin, &digest(cubin)].concat()).and_then(|()| fs::rename(&draft, path));
    kept.or_else(|_| fs::remove_file(&draft)).ok()
}

/// The patch for an architecture such as 90. With `counting`, it counts the bytes in each bin.
pub fn patch(architecture: i32, counting: bool, packages: &[PathBuf]) -> Result<Vec<u8>, String> {
    let options = [
        format!("--gpu-architecture=sm_{architecture}"),
        format!("-DCOUNTING={}", u8::from(counting)),
        "--ptxas-options=--compile-as-tools-patch".into(),
    ];
    let key = FixedState::default().hash_one((SOURCE, &options, driver::cuda_version()));
    let path = cache_folder().map(|folder| folder.join(format!("sm_{architecture}-{key:016x}")));
    if let Some(cubin) = path.as_deref().and_then(recall) {
        return Ok(cubin);
    }
    let cubin = compile(compiler(packages)?, &options)?;
    path.and_then(|path| keep(&path, &cubin));
    Ok(cubin)
}
