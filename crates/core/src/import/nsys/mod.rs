//! The SQLite exports of Nsight Systems.

mod database;
mod events;
mod output;
mod pages;

use std::io;

use gpuscope_format::schema::devices;
use gpuscope_format::word;
use jiff::civil::DateTime;

use self::database::Database;
use self::output::Output;
use super::detect::NVPROF;
use super::notes::Note;
use super::source::Source;
use crate::Sink;

const WHOLE_GRAPHS: Note = Note::warning(
    "graphs-not-traced",
    "the kernels inside these CUDA graph launches were not recorded; give nsys --cuda-graph-trace=node",
);

pub fn import(source: &Source, sink: &mut Sink) -> io::Result<()> {
    let file = source.unpacked()?;
    let database = Database::open(file.path(), &source.control)?;
    if database.has("StringTable") || database.has("CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL") {
        return Err(super::foreign(NVPROF));
    }
    if !["StringIds", "EXPORT_META_DATA", "META_DATA_EXPORT"]
        .iter()
        .chain(&events::TABLES)
        .any(|table| database.has(table))
    {
        return Err(super::foreign("it is a SQLite database, but not an export of Nsight Systems"));
    }

    let mut out = Output::new(&database, sink)?;
    events::import(&database, &mut out)?;
    let mut graphs = 0;
    database.scan("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", ["start"], |_| graphs += 1)?;
    out.notes.add_many(WHOLE_GRAPHS, graphs);

    let (gpus, facts) = (gpus(&database, out.sink)?, facts(&database)?);
    out.for_each_process(|sink, pid| {
        gpus.iter().for_each(|&gpu| sink.push(gpu));
        facts.iter().for_each(|(key, value)| sink.metadata(key, value));
        if let Some(pid) = pid {
            sink.metadata("pid", &pid.to_string());
        }
    });
    out.finish();
    report_problems(database, sink)
}

fn gpus(database: &Database, sink: &mut Sink) -> io::Result<Vec<devices::Row>> {
    const MAX_GPUS: usize = 256;
    #[rustfmt::skip]
    let columns = [
        "id", "$name", "$uuid", "totalMemory", "computeMajor", "computeMinor", "smCount", "maxWarpsPerSm", "threadsPerWarp",
        "maxBlocksPerSm", "maxRegistersPerSm", "maxShmemPerSm", "l2CacheSize", "memoryBandwidth", "clockRate",
    ];
    let mut gpus = Vec::new();
    database.scan("TARGET_INFO_GPU", columns, |row| {
        let [
            id,
            name,
            uuid,
            memory_bytes,
            compute_major,
            compute_minor,
            sm_count,
            warps,
            warp_threads,
            rest @ ..,
        ] = row.cells;
        let [
            blocks_per_sm,
            registers_per_sm,
            shared_memory_per_sm_bytes,
            l2_bytes,
            bandwidth_bytes_per_s,
            clock_hz,
        ] = rest;
        gpus.extend(id.filter(|_| gpus.len() < MAX_GPUS).map(|device| {
            devices::Row {
                device,
                name: row.text(name).map(|name| sink.intern(name)),
                uuid: row
                    .text(uuid)
                    .map(|uuid| sink.intern(&format!("GPU-{}", uuid.trim_start_matches("GPU-")))),
                memory_bytes,
                compute_major,
                compute_minor,
                sm_count,
                threads_per_sm: warps
                    .zip(warp_threads)
                    .and_then(|(warps, threads)| warps.checked_mul(threads)),
                blocks_per_sm,
                registers_per_sm,
                shared_memory_per_sm_bytes,
                l2_bytes,
                bandwidth_bytes_per_s,
                max_sm_clock_mhz: clock_hz.map(|hz| hz / 1_000_000),
                power_limit_w: None,
            }
        }));
    })?;
    Ok(gpus)
}

/// The entries of `metadata` that all processes share.
fn facts(database: &Database) -> io::Result<std::collections::BTreeMap<&'static str, String>> {
    let mut facts = std::collections::BTreeMap::from([
        ("source", "nsys".to_owned()),
        ("clock", "relative".to_owned()),
    ]);
    for table in ["EXPORT_META_DATA", "META_DATA_EXPORT", "TARGET_INFO_SYSTEM_ENV"] {
        database.scan(table, ["$name", "$value"], |row| {
            match row.cells.map(|cell| row.text(cell)) {
                [Some("EXPORT_PRODUCT_VERSION"), Some(value)] => {
                    drop(facts.insert("version", value.into()))
                }
                [Some("Hostname"), Some(value)] => drop(facts.insert("host", value.into())),
                [Some("EXPORT_PARAM_TIME_NORMALIZE"), Some("true")] => {
                    drop(facts.insert("clock", "unix".into()))
                }
                _ => {}
            }
        })?;
    }
    database.scan(
        "TARGET_INFO_SESSION_START_TIME",
        ["utcEpochNs", "$utcTime", "$localTime"],
        |row| {
            let [unix_ns, utc, local] = row.cells;
            facts.extend(unix_ns.map(|unix_ns| ("unix_ns", unix_ns.to_string())));
            let civil = |cell| row.text(cell)?.parse::<DateTime>().ok();
            let offset = civil(local)
                .zip(civil(utc))
                .map(|(local, utc)| local.duration_since(utc).as_secs());
            facts.extend(offset.map(|seconds| ("utc_offset_s", seconds.to_string())));
        },
    )?;
    Ok(facts)
}

/// Passes on what Nsight Systems said of its own recording, and what could not be read.
fn report_problems(database: Database, sink: &mut Sink) -> io::Result<()> {
    database.scan("DIAGNOSTIC_EVENT", ["severity", "$text"], |row| {
        // ENUM_DIAGNOSTIC_SEVERITY_LEVEL: its warnings are mostly of features that were not used.
        let severity = match row.cells[0] {
            Some(2) => word::INFO,
            Some(3) => word::WARNING,
            _ => return,
        };
        let text = row.text(row.cells[1]).unwrap_or_default();
        sink.diagnostic(severity, "nsys-said", 1, &format!("Nsight Systems: {text}"));
    })?;
    for (table, count) in database.damage.into_inner() {
        let message = format!("damaged pages or rows of {table} were skipped");
        sink.diagnostic(word::ERROR, "bad-table", count, &message);
    }
    Ok(())
}
