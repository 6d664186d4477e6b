//! What to record. `gpuscope record` passes these in the environment, and
//! `gpuscope.record()` passes the same names as arguments.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

use crate::accesses;
use crate::window::Window;

pub const OUTPUT: &str = "GPUSCOPE_OUTPUT";

/// Innermost launcher first: `torchrun` may run under `mpirun`, and that under `srun`.
const RANK_VARIABLES: [&str; 8] = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "PALS_RANKID",
    "FLUX_TASK_RANK",
    "SLURM_PROCID",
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

#[derive(Clone)]
pub struct Options {
    pub mode: Mode,
    /// A path in which `%h`, `%p` and `%r` stand for the host, the process id and the rank.
    pub output: OsString,
    pub rank: Option<i64>,
    /// The job's command line, where the job is another process.
    pub command: Option<String>,
    pub window: Window,
    pub separate_energy_s: Option<f64>,
    pub counters: bool,
    pub accesses: Option<accesses::Settings>,
    /// Folders in which Python packages are installed, which may include a libcupti.
    pub packages: Vec<PathBuf>,
}

impl Options {
    pub fn read(mode: Mode, get: impl Fn(&str) -> Option<OsString>) -> Option<Options> {
        let rank = |name| parse(env::var_os(name)).filter(|&rank: &i32| rank >= 0);
        Some(Options {
            mode,
            output: get(OUTPUT)?,
            rank: RANK_VARIABLES.into_iter().find_map(rank).map(i64::from),
            command: get("GPUSCOPE_COMMAND").map(|text| text.to_string_lossy().into_owned()),
            window: Window {
                start_ns: parse(get("GPUSCOPE_START_NS")).unwrap_or(0),
                end_ns: parse(get("GPUSCOPE_END_NS")).unwrap_or(i64::MAX),
            },
            separate_energy_s: parse(get("GPUSCOPE_SEPARATE_ENERGY")),
            counters: get("GPUSCOPE_COUNTERS").is_some(),
            accesses: accesses::Settings::read(&get),
            packages: packages(&get),
        })
    }
}

pub fn packages(get: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    get("GPUSCOPE_PACKAGES").map(|paths| env::split_paths(&paths).collect()).unwrap_or_default()
}

pub fn parse<T: FromStr>(value: Option<OsString>) -> Option<T> {
    value?.to_str()?.trim().parse().ok()
}
