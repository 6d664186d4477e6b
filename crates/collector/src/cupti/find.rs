//! Chooses a libcupti: the one that the process has or would load, and never a newer one than
//! the driver can serve.

use std::env;
use std::path::{Path, PathBuf};

use crate::dynamic::Library;
use crate::gpus::driver;

/// The major versions to try, best first. 14 is here so that it gets a clear refusal.
const MAJORS: [u32; 3] = [14, 13, 12];
/// Where NVIDIA's wheels and the toolkit keep the library.
const IN_PACKAGES: [&str; 3] = ["nvidia/cu14/lib", "nvidia/cu13/lib", "nvidia/cuda_cupti/lib"];
const IN_TOOLKIT: [&str; 3] = ["lib64", "lib", "extras/CUPTI/lib64"];
const BESIDE_RUNTIME: [&str; 3] = [".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64"];

pub fn library(packages: &[PathBuf]) -> Result<Library, String> {
    if let Some(path) = env::var_os("GPUSCOPE_CUPTI").filter(|path| !path.is_empty()) {
        return Library::open(path)
            .map_err(|why| format!("GPUSCOPE_CUPTI cannot be loaded: {why}"));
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
        let folders = within(beside, &BESIDE_RUNTIME)
            .chain(within(packages.to_vec(), &IN_PACKAGES))
            // An empty folder leaves the search to the dynamic linker.
            .chain([PathBuf::new()])
            .chain(within(toolkits(), &IN_TOOLKIT));
        if let Some(library) =
            { folders }.find_map(|folder| Library::open(folder.join(file(major))).ok())
        {
            return Ok(library);
        }
    }
    let package = if newest >= 13 { "nvidia-cuda-cupti" } else { "nvidia-cuda-cupti-cu12" };
    Err(format!(
        "libcupti was not found. Run `pip install {package}`, or set GPUSCOPE_CUPTI to its path."
    ))
}

pub fn within(
    roots: impl IntoIterator<Item = PathBuf>,
    folders: &[&str],
) -> impl Iterator<Item = PathBuf> {
    roots.into_iter().flat_map(move |root| folders.iter().map(move |folder| root.join(folder)))
}

pub fn toolkits() -> Vec<PathBuf> {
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
