//! What to record. The table in `recording/_options.py` defines the options. Each arrives as
//! `GPUSCOPE_<NAME>`: in the environment under `gpuscope record`, and otherwise as an argument.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::str::FromStr;

use foldhash::HashMap;

use super::window::Window;

/// The variables for the rank and the number of ranks. The innermost launcher comes first:
/// `torchrun` may run under `mpirun`, and that under `srun`.
const LAUNCHERS: [(&str, &str); 8] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ("PALS_RANKID", "PMI_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The driver loaded this library as it started.
    Injected,
    /// The program asked to be recorded, and CUDA may be running already.
    InProcess,
    /// The launcher reads the sensors around another process.
    SensorsOnly,
}

pub struct Options {
    pub mode: Mode,
    pub window: Window,
    values: HashMap<String, OsString>,
}

impl Options {
    pub fn new(mode: Mode, variables: impl Iterator<Item = (OsString, OsString)>) -> Options {
        let name = |variable: OsString| {
            Some(variable.to_str()?.strip_prefix("GPUSCOPE_")?.to_ascii_lowercase())
        };
        let values = variables.filter_map(|(key, value)| Some((name(key)?, value))).collect();
        let mut options = Options { mode, window: Window { start_ns: 0, end_ns: 0 }, values };
        options.window.start_ns = options.get("start_ns").unwrap_or(0);
        options.window.end_ns = options.get("end_ns").unwrap_or(i64::MAX);
        options
    }

    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.values.get(name).map(OsString::as_os_str)
    }

    pub fn get<T: FromStr>(&self, name: &str) -> Option<T> {
        self.raw(name)?.to_str()?.parse().ok()
    }

    /// Folders in which Python packages are installed, which may include NVIDIA's libraries.
    pub fn packages(&self) -> Vec<PathBuf> {
        self.raw("packages").map(|paths| env::split_paths(paths).collect()).unwrap_or_default()
    }
}

/// This process's rank, and the number of ranks if its launcher gives that.
pub fn rank() -> Option<(i64, Option<i64>)> {
    let number = |name| env::var(name).ok()?.trim().parse::<i32>().ok().filter(|&n| n >= 0);
    let read = |(rank, size)| Some((number(rank)?.into(), number(size).map(i64::from)));
    LAUNCHERS.into_iter().find_map(read)
}
