//! The GPUs themselves: what they are, and what their sensors read.

mod board;
pub mod driver;
mod nvml;
mod watch;

pub use watch::{Watch, mark_used};

use gpuscope_format::schema::devices;
use gpuscope_format::word;

use crate::output::Output;

/// A row of `devices`, with its strings not yet interned.
#[derive(Clone, Default)]
pub struct Device {
    row: devices::Row,
    name: Option<String>,
    uuid: Option<String>,
}

impl Device {
    fn write(&self, out: &mut Output) {
        let [name, uuid] =
            [&self.name, &self.uuid].map(|text| text.as_ref().map(|text| out.intern(text)));
        out.push(devices::Row { name, uuid, ..self.row });
    }
}

/// What `gpuscope doctor` says of the driver, of NVML and of each GPU's sensors.
pub fn probe() -> Vec<(&'static str, Result<String, String>)> {
    let mut facts = vec![("driver", driver::probe())];
    match nvml::Nvml::load() {
        Err(why) => facts.push(("nvml", Err(why))),
        Ok(nvml) => {
            let version = nvml.driver_version().unwrap_or_default();
            facts.push(("nvml", Ok(format!("driver {version}"))));
            for gpu in nvml.gpus() {
                let name = format!("GPU {} ({})", gpu.index, gpu.name().unwrap_or_default());
                let sensors = board::Board::new(gpu, 0).sensors();
                let powers = [
                    word::POWER_SAMPLE_W,
                    word::POWER_INSTANT_W,
                    word::POWER_AVERAGE_W,
                    word::ENERGY_J,
                ];
                let found: Vec<_> = powers
                    .iter()
                    .filter(|s| sensors.contains(s))
                    .map(|s| word::ALL[s.0 as usize])
                    .collect();
                let fact = match found[..] {
                    [] => Err(format!("{name} has no power sensor")),
                    _ => Ok(format!("{name}: {}", found.join(", "))),
                };
                facts.push(("sensors", fact));
            }
        }
    }
    facts
}
