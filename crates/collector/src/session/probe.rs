//! What `gpuscope doctor` says of this machine. It starts CUDA, so it needs a process of its own.

use std::path::PathBuf;

use gpuscope_format::word;

use crate::nvidia::cupti::Cupti;
use crate::nvidia::driver::{self, Driver};
use crate::nvidia::nvml::{Gpu, Nvml};
use crate::sources::sensors::Board;
use crate::sources::{accesses, counters};

type Check = Result<String, String>;

/// Lines of a subject, `ok` or `no`, and a text, separated by tabs.
pub fn report(packages: &[PathBuf]) -> String {
    let (driver, nvml) = (driver(), Nvml::load());
    let has_driver = driver.is_ok();
    let version = |nvml: &Nvml| format!("driver {}", nvml.driver_version().unwrap_or_default());
    let mut checks = vec![("driver", driver), ("nvml", nvml.clone().map(version))];
    checks.extend(nvml.into_iter().flat_map(Nvml::gpus).map(|gpu| ("sensors", sensors(gpu))));
    checks.push(("cupti", cupti(packages)));
    checks.extend(Cupti::get().filter(|_| has_driver).map(|it| ("counters", counters::probe(it))));
    checks.push(("sanitizer", accesses::probe(packages)));
    let line = |(subject, check): (&str, Check)| match check {
        Ok(text) => format!("{subject}\tok\t{}\n", text.replace('\n', " ")),
        Err(text) => format!("{subject}\tno\t{}\n", text.replace('\n', " ")),
    };
    checks.into_iter().map(line).collect()
}

fn driver() -> Check {
    let driver = Driver::load()?;
    let (major, minor) = driver::cuda_version().unwrap_or_default();
    let count = || driver.devices().map_or(0, |all| all.len());
    // SAFETY: it takes no pointer.
    match unsafe { driver.cuInit(0) } {
        0 => Ok(format!("CUDA {major}.{minor}, {} visible GPU(s)", count())),
        100 => Err("the driver sees no GPU".into()),
        status => Err(format!("the driver does not start (cuInit gave error {status})")),
    }
}

fn sensors(gpu: Gpu) -> Check {
    let name = format!("GPU {} ({})", gpu.index, gpu.name().unwrap_or_default());
    let sensors = Board::new(gpu, 0).sensors();
    let powers =
        [word::POWER_SAMPLE_W, word::POWER_INSTANT_W, word::POWER_AVERAGE_W, word::ENERGY_J];
    let found = powers.iter().filter(|power| sensors.contains(power));
    match found.map(|power| word::ALL[power.0 as usize]).collect::<Vec<_>>().join(", ") {
        list if list.is_empty() => Err(format!("{name} has no power sensor")),
        list => Ok(format!("{name}: {list}")),
    }
}

fn cupti(packages: &[PathBuf]) -> Check {
    // With no driver, CUPTI 13.2 crashes when asked for its version.
    Driver::get().ok_or("it cannot be checked without a driver")?;
    let cupti = Cupti::load(packages)?;
    let path = cupti.library.path("cuptiGetVersion").unwrap_or_default();
    Ok(format!("{} at {}", cupti.version, path.display()))
}
