//! The SQLite exports of Nsight Systems.

mod database;
mod events;
mod nccl;
mod output;
mod pages;

use std::collections::BTreeMap;
use std::io;

use gpuscope_format::schema::devices;
use gpuscope_format::word;
use jiff::civil::DateTime;

use self::database::Database;
use self::output::Output;
use super::detect::NVPROF;
use super::source::Source;
use crate::Sink;

/// Tables of GPU work that gpuscope does not read, each with the name of its interface.
const OTHER_WORK: [(&str, &str); 9] = [
    ("OPENCL_WORKLOAD", "OpenCL"),
    ("OPENGL_WORKLOAD", "OpenGL"),
    ("VULKAN_WORKLOAD", "Vulkan"),
    ("DX12_WORKLOAD", "Direct3D 12"),
    ("WDDM_DMA_PACKET_START_EVENTS", "WDDM"),
    ("GPU_VIDEO_ENGINE_WORKLOAD", "video"),
    ("NVVIDEO_ENCODER_API", "NVENC"),
    ("NVVIDEO_DECODER_API", "NVDEC"),
    ("CUDLA_API", "cuDLA"),
];

pub fn import(source: &Source, sink: &mut Sink) -> io::Result<()> {
    let file = source.unpacked()?;
    let database = Database::open((*file).as_ref(), &source.control)?;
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
    report_other_work(&database, &mut out)?;

    let (gpus, metadata) = (gpus(&database, out.sink)?, metadata(&database)?);
    // Events give a device's number in their process, which CUDA_VISIBLE_DEVICES changes.
    let mut visible: BTreeMap<i64, BTreeMap<i64, Option<i64>>> = BTreeMap::new();
    database.scan("TARGET_INFO_CUDA_DEVICE", ["pid", "cudaId", "gpuId"], |row| {
        if let [Some(pid), Some(device), board] = row.cells {
            visible.entry(pid).or_default().insert(device, board);
        }
    })?;
    out.for_each_process(|sink, pid| {
        match pid.and_then(|pid| visible.get(&pid)) {
            Some(boards) => boards.iter().for_each(|(&device, &board)| {
                let gpu = gpus.iter().find(|gpu| Some(gpu.device) == board);
                sink.push(devices::Row { device, ..gpu.copied().unwrap_or_default() });
            }),
            None => gpus.iter().for_each(|&gpu| sink.push(gpu)),
        }
        metadata.iter().for_each(|(key, value)| sink.metadata(key, value));
        if let Some(pid) = pid {
            sink.metadata("pid", &pid.to_string());
        }
    });
    out.finish();
    report_problems(database, sink)
}

/// Refuses an export whose only GPU work is of another kind than CUDA's, and warns of a mixture.
fn report_other_work(database: &Database, out: &mut Output) -> io::Result<()> {
    for (table, interface) in OTHER_WORK {
        let mut count = 0;
        database.scan(table, ["start"], |_| count += 1)?;
        if count > 0 && !out.has_gpu_work {
            return Err(super::foreign(format!(
                "its GPU work is {interface}'s ({table}), and gpuscope reads only CUDA's from Nsight Systems"
            )));
        } else if count > 0 {
            let message =
                format!("{interface} work was left out, so the GPU may seem idler than it was");
            out.sink.diagnostic(word::WARNING, "unread-work", count, &message);
        }
    }
    Ok(())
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
        let [id, name, uuid, memory_bytes, compute_major, compute_minor, rest @ ..] = row.cells;
        let [sm_count, warps, warp_threads, blocks_per_sm, registers_per_sm, rest @ ..] = rest;
        let [shared_memory_per_sm_bytes, l2_bytes, bandwidth_bytes_per_s, clock_hz] = rest;
        let Some(device) = id.filter(|_| gpus.len() < MAX_GPUS) else { return };
        let uuid = row.text(uuid).map(|uuid| format!("GPU-{}", uuid.trim_start_matches("GPU-")));
        gpus.push(devices::Row {
            device,
            name: row.text(name).map(|name| sink.intern(name)),
            uuid: uuid.map(|uuid| sink.intern(&uuid)),
            memory_bytes,
            compute_major,
            compute_minor,
            sm_count,
            threads_per_sm: warps.and_then(|warps| warps.checked_mul(warp_threads?)),
            blocks_per_sm,
            registers_per_sm,
            shared_memory_per_sm_bytes,
            l2_bytes,
            bandwidth_bytes_per_s,
            max_sm_clock_mhz: clock_hz.map(|hz| hz / 1_000_000),
            power_limit_w: None,
        });
    })?;
    Ok(gpus)
}

/// The entries of `metadata` that all processes share.
fn metadata(database: &Database) -> io::Result<BTreeMap<&'static str, String>> {
    let mut metadata =
        BTreeMap::from([("source", "nsys".to_owned()), ("clock", "relative".to_owned())]);
    for table in ["EXPORT_META_DATA", "META_DATA_EXPORT", "TARGET_INFO_SYSTEM_ENV"] {
        database.scan(table, ["$name", "$value"], |row| {
            let (key, value) = match row.cells.map(|cell| row.text(cell)) {
                [Some("EXPORT_PRODUCT_VERSION"), Some(value)] => ("version", value),
                [Some("Hostname"), Some(value)] => ("host", value),
                [Some("EXPORT_PARAM_TIME_NORMALIZE"), Some("true")] => ("clock", "unix"),
                _ => return,
            };
            metadata.insert(key, value.into());
        })?;
    }
    let columns = ["utcEpochNs", "$utcTime", "$localTime"];
    database.scan("TARGET_INFO_SESSION_START_TIME", columns, |row| {
        let [unix_ns, utc, local] = row.cells;
        metadata.extend(unix_ns.map(|unix_ns| ("unix_ns", unix_ns.to_string())));
        let civil = |cell| row.text(cell)?.parse::<DateTime>().ok();
        let offset =
            civil(local).zip(civil(utc)).map(|(local, utc)| local.duration_since(utc).as_secs());
        metadata.extend(offset.map(|seconds| ("utc_offset_s", seconds.to_string())));
    })?;
    Ok(metadata)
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
