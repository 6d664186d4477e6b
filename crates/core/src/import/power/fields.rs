//! What the columns of nvidia-smi and dcgmi mean.

use gpuscope_format::{StrId, word};

use crate::import::text::number::{Locale, Number};
use crate::import::text::table::simplified;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Date,
    Time,
    Index,
    Uuid,
    /// Something else that tells one GPU from another.
    Serial,
    Name,
    PowerLimit,
    MemoryTotal,
    Sensor(StrId),
}

/// The meaning of a column of `nvidia-smi --query-gpu`, whose unit may follow in brackets.
pub fn query(header: &str) -> Option<Field> {
    let name = simplified(header.split(['[', '(']).next()?);
    let lookup = |name: &str| {
        Some(match name {
            "timestamp" | "time" | "datetime" => Field::Time,
            "date" => Field::Date,
            "index" => Field::Index,
            "uuid" | "gpuuuid" => Field::Uuid,
            "pcibusid" | "gpubusid" | "pcibus" | "serial" | "gpuserial" => Field::Serial,
            "name" | "gpuname" => Field::Name,
            "powerlimit" | "enforcedpowerlimit" => Field::PowerLimit,
            "memorytotal" => Field::MemoryTotal,
            _ => Field::Sensor(match name {
                "powerdraw" | "powerdrawaverage" => word::POWER_AVERAGE_W,
                "powerdrawinstant" => word::POWER_INSTANT_W,
                "clockscurrentsm" | "clockssm" | "clockscurrentgraphics" | "clocksgr" => {
                    word::SM_CLOCK_MHZ
                }
                "clockscurrentmemory" | "clocksmem" => word::MEMORY_CLOCK_MHZ,
                "temperaturegpu" => word::TEMPERATURE_C,
                "utilizationgpu" => word::SM_UTILIZATION_PCT,
                "utilizationmemory" => word::MEMORY_UTILIZATION_PCT,
                "memoryused" => word::MEMORY_USED_BYTES,
                "clocksthrottlereasonsactive" | "clockseventreasonsactive" => {
                    word::THROTTLE_REASONS
                }
                _ => return None,
            }),
        })
    };
    // A header that was retyped as words has lost the brackets around its unit.
    ["", "w", "mhz", "mib"].into_iter().find_map(|unit| lookup(name.strip_suffix(unit)?))
}

/// The meaning of a column of `nvidia-smi dmon` or `dcgmi dmon`.
pub fn dmon(header: &str) -> Option<Field> {
    Some(match simplified(header).as_str() {
        "date" => Field::Date,
        "time" | "timestamp" => Field::Time,
        "gpu" | "entity" => Field::Index,
        "uuid" => Field::Uuid,
        "pmlmt" | "eplmt" => Field::PowerLimit,
        "fbttl" => Field::MemoryTotal,
        name => Field::Sensor(match name {
            "pwr" | "power" => word::POWER_AVERAGE_W,
            "powinst" => word::POWER_INSTANT_W,
            "totec" => word::ENERGY_J,
            "pclk" | "smclk" => word::SM_CLOCK_MHZ,
            "mclk" | "mmclk" => word::MEMORY_CLOCK_MHZ,
            "gtemp" | "temp" | "tmptr" => word::TEMPERATURE_C,
            "sm" | "gputl" => word::SM_UTILIZATION_PCT,
            "mem" | "mcutl" => word::MEMORY_UTILIZATION_PCT,
            "fb" | "fbusd" => word::MEMORY_USED_BYTES,
            "dvcctr" => word::THROTTLE_REASONS,
            _ => return None,
        }),
    })
}

/// Whether a cell is how these tools say that they have no value.
pub fn is_absent(cell: &str) -> bool {
    cell.starts_with('[') || matches!(cell, "" | "-" | "ERR!") || cell.eq_ignore_ascii_case("N/A")
}

/// A cell without the unit that may follow its number.
pub fn without_unit(cell: &str) -> &str {
    let mut units = ["W", "MHz", "MiB", "MB", "%", "°C", "C"].into_iter();
    units.find_map(|unit| cell.strip_suffix(unit)).unwrap_or(cell).trim_end()
}

/// A cell's value in the unit of its field. Nothing that these tools measure is negative.
pub fn value(field: Field, cell: &str, locale: &Locale) -> Option<Number> {
    const MEBIBYTE: f64 = (1 << 20) as f64;
    let cell = without_unit(cell);
    let number = match field {
        Field::Sensor(word::THROTTLE_REASONS) if cell.starts_with("0x") => {
            Some(Number { value: u32::from_str_radix(&cell[2..], 16).ok()?.into(), guessed: false })
        }
        Field::Sensor(word::ENERGY_J) => locale.read(cell, -3, true),
        Field::Sensor(word::MEMORY_USED_BYTES) | Field::MemoryTotal => locale
            .read(cell, 0, true)
            .map(|number| Number { value: number.value * MEBIBYTE, ..number }),
        Field::Sensor(word::SM_CLOCK_MHZ | word::MEMORY_CLOCK_MHZ) => locale.read(cell, 0, true),
        _ => locale.read(cell, 0, false),
    };
    number.filter(|number| (0.0..1e18).contains(&number.value))
}
