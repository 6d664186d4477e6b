//! Finds NVIDIA's libraries, in Python packages and in toolkits.

use std::env;
use std::path::{Path, PathBuf};

use super::driver;
use crate::runtime::dynamic::Library;

/// The major versions to try, best first.
const MAJORS: [u32; 3] = [14, 13, 12];
/// Where NVIDIA's wheels and the toolkit keep the library.
const IN_PACKAGES: [&str; 3] = ["nvidia/cu14/lib", "nvidia/cu13/lib", "nvidia/cuda_cupti/lib"];
const IN_TOOLKIT: [&str; 3] = ["lib64", "lib", "extras/CUPTI/lib64"];
const BESIDE_RUNTIME: [&str; 3] = [".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64"];

/// The libcupti that the process has or would load, and never one too new for the driver.
pub fn cupti(packages: &[PathBuf]) -> Result<Library, String> {
    if let Some(library) = named_by("GPUSCOPE_CUPTI") {
        return library;
    }
    let file = |major| format!("libcupti.so.{major}");
    if let Some(library) = MAJORS.into_iter().find_map(|major| Library::loaded(file(major))) {
        return Ok(library);
    }
    let newest = driver::cuda_version().map_or(13, |(major, _)| major);
    let mut majors: Vec<_> = MAJORS.into_iter().filter(|&major| major <= newest).collect();
    // A job that has a CUDA runtime will want the CUPTI of the same release, if it wants one.
    let runtime = |major| Library::loaded(format!("libcudart.so.{major}"))?.path("cudaFree");
    majors.sort_by_key(|&major| (runtime(major).is_none(), major > 13));
    for major in majors {
        let beside = runtime(major).and_then(|path| path.parent().map(Path::to_owned));
        let folders = within(beside, &BESIDE_RUNTIME).chain(within(packages, &IN_PACKAGES));
        if let Some(library) = search(&file(major), folders, &IN_TOOLKIT) {
            return Ok(library);
        }
    }
    let package = if newest >= 13 { "nvidia-cuda-cupti" } else { "nvidia-cuda-cupti-cu12" };
    Err(format!(
        "libcupti was not found. Run `pip install {package}`, or set GPUSCOPE_CUPTI to its path."
    ))
}

/// The library whose path is in an environment variable, if that is set.
pub fn named_by(variable: &str) -> Option<Result<Library, String>> {
    let path = env::var_os(variable).filter(|path| !path.is_empty())?;
    Some(Library::open(path).map_err(|why| format!("{variable} cannot be loaded: {why}")))
}

/// Tries `folders`, then the dynamic linker's path, and then each toolkit.
pub fn search(
    file: &str,
    folders: impl Iterator<Item = PathBuf>,
    in_toolkit: &[&str],
) -> Option<Library> {
    let mut folders = folders.chain([PathBuf::new()]).chain(within(toolkits(), in_toolkit));
    folders.find_map(|folder| Library::open(folder.join(file)).ok())
}

pub fn within(
    roots: impl IntoIterator<Item = impl AsRef<Path>>,
    folders: &[&str],
) -> impl Iterator<Item = PathBuf> {
    roots
        .into_iter()
        .flat_map(move |root| folders.iter().map(move |folder| root.as_ref().join(folder)))
}

fn toolkits() -> Vec<PathBuf> {
    let named =
        ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let path = env::var_os("PATH").unwrap_or_default();
    let with_nvcc = env::split_paths(&path).filter(|folder| folder.join("nvcc").exists());
    let all = named.map(PathBuf::from).chain(with_nvcc.map(|folder| folder.join("..")));
    // A relative path would load code from wherever the job happens to run.
    all.chain(["/usr/local/cuda".into(), "/opt/cuda".into()])
        .filter(|root| root.is_absolute())
        .collect()
}
