//! The keys that stand beside `traceEvents`, before it or after it.

use gpuscope_format::schema::devices;

use super::collectives::{self, Config};
use super::event::integer;
use super::json::{Scan, Scanner, Stop};

/// The keys worth finding again after damage.
pub const KEYS: [&str; 4] =
    ["\"traceEvents\"", "\"baseTimeNanoseconds\"", "\"distributedInfo\"", "\"deviceProperties\""];

pub enum Member {
    /// `traceEvents`, whose bracket has been taken.
    Events,
    /// The brace that ends the file.
    End,
    BaseTime(Option<i64>),
    Distributed {
        rank: Option<i64>,
        world_size: Option<i64>,
        groups: Config,
    },
    Devices(Vec<(devices::Row, String)>),
    /// A key and a value for `metadata`.
    Metadata(&'static str, String),
    Other,
}

impl Member {
    pub fn scan(scanner: &mut Scanner) -> Scan<Member> {
        if scanner.take(b'}')? {
            return Ok(Member::End);
        }
        let member = match scanner.key()? {
            b"traceEvents" if scanner.take(b'[')? => return Ok(Member::Events),
            b"baseTimeNanoseconds" => Member::BaseTime(integer(scanner)?),
            b"distributedInfo" => distributed(scanner)?,
            b"deviceProperties" | b"computeProperties" => Member::Devices(device_list(scanner)?),
            b"host_name" => Member::Metadata("host", text(scanner)?),
            b"cuda_driver_version" => Member::Metadata("cuda_driver_api_version", text(scanner)?),
            b"cupti_version" => Member::Metadata("cupti_version", text(scanner)?),
            _ => scanner.skip().map(|()| Member::Other)?,
        };
        if matches!(scanner.peek()?, b',' | b'}') { Ok(member) } else { Err(Stop::Malformed) }
    }
}

fn text(scanner: &mut Scanner) -> Scan<String> {
    Ok(scanner.scalar()?.text().0.into_owned())
}

fn distributed(scanner: &mut Scanner) -> Scan<Member> {
    let (mut rank, mut world_size, mut groups) = (None, None, Config::new());
    scanner.object(|scanner, key| match key {
        b"rank" => integer(scanner).map(|value| rank = value),
        b"pg_config" => collectives::config(scanner, &mut groups),
        b"world_size" => integer(scanner).map(|value| world_size = value),
        _ => scanner.skip(),
    })?;
    Ok(Member::Distributed { rank, world_size, groups })
}

fn device_list(scanner: &mut Scanner) -> Scan<Vec<(devices::Row, String)>> {
    const MAX_DEVICES: usize = 4096;
    let mut list = Vec::new();
    scanner.array(|scanner| {
        let (mut row, mut id, mut name) = (devices::Row::default(), None, String::new());
        scanner.object(|scanner, key| {
            let field = match key {
                b"name" => return text(scanner).map(|text| name = text),
                b"id" => &mut id,
                b"totalGlobalMem" | b"total_memory" => &mut row.memory_bytes,
                b"computeMajor" | b"major" => &mut row.compute_major,
                b"computeMinor" | b"minor" => &mut row.compute_minor,
                b"numSms" | b"multi_processor_count" => &mut row.sm_count,
                b"maxThreadsPerMultiprocessor" => &mut row.threads_per_sm,
                b"regsPerMultiprocessor" => &mut row.registers_per_sm,
                b"sharedMemPerMultiprocessor" | b"maxSharedMemoryPerMultiProcessor" => {
                    &mut row.shared_memory_per_sm_bytes
                }
                _ => return scanner.skip(),
            };
            integer(scanner).map(|value| *field = value)
        })?;
        if list.len() < MAX_DEVICES {
            list.push((devices::Row { device: id.unwrap_or(list.len() as i64), ..row }, name));
        }
        Ok(())
    })?;
    Ok(list)
}
