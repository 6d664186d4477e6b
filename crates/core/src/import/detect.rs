//! Knows a format by the start of its content. A file's name plays no part.

use std::io::{self, Read};

use gpuscope_format::MAGIC;

use super::text::lines::decoded;
use super::text::table::Table;
use super::{flight_recorder, foreign, has, kineto, ncu, power, snapshot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Native,
    /// The document starts after this many bytes of text.
    Kineto(usize),
    FlightRecorder(usize),
    /// Or a Flight Recorder dump: any pickle.
    Snapshot,
    Sqlite,
    NcuCsv,
    PowerLog(power::Layout),
    /// Only NVIDIA's own tools read these two.
    NsysReport,
    NcuReport,
}

const KNOWN: &str = "gpuscope reads its own traces, PyTorch profiler JSON, memory snapshots and Flight Recorder dumps, JAX's JSON, Nsight Systems \
                     and Nsight Compute reports and exports, and logs of nvidia-smi and dcgmi";

/// Other things that people hand to a profiler: where their magic is, the magic, and what to say.
const OTHERS: [(usize, &[u8], &str); 8] = [
    (
        0,
        b"PAR1",
        "it is one Parquet file; open the folder that holds kernels.parquet and the other tables",
    ),
    (
        0,
        b"PK\x03\x04",
        "it is a zip archive. One of several traces is read only if you name it, and not from inside \
         another; a checkpoint is no trace, and a workbook must be saved as CSV",
    ),
    (0, b"\xfd7zXZ\0", "it is compressed with xz; unpack it first, or use gzip, zstd or zip"),
    (4, b"1AY&SY", "it is compressed with bzip2; unpack it first, or use gzip, zstd or zip"),
    (257, b"ustar", "it is a tar archive; unpack it first, and open the folder"),
    (
        0,
        b"\x89HDF",
        "it is an HDF5 file; from Nsight Systems, export with `nsys export --type sqlite`",
    ),
    (0, b"\x7fELF", "it is a program, not a trace; record it with `gpuscope record -- PROGRAM`"),
    (
        0,
        b"version https://git-lfs",
        "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    ),
];

pub const NVPROF: &str = "it is a profile from nvprof or the Visual Profiler, which gpuscope does not read; \
                          record the job with `gpuscope record` or Nsight Systems";

/// Text that shows which other profiler wrote a file, and what to say if the file cannot be read.
const OTHER_PROFILERS: [(&[&str], &str); 4] = [
    (
        &[
            "BeginNs",
            "rocprofiler",
            "rocpd_",
            "Kernel_Name",
            "Start_Timestamp",
            "TotalDurationNs",
            "Logical_Node_Id",
        ],
        "it is from AMD's rocprof or rocprofv3, which gpuscope does not read; on AMD GPUs, \
         open what the PyTorch profiler's export_chrome_trace() writes",
    ),
    (
        &["Total Time (", "Total Time(", "StdDev (", "Duration (ns)", "CorrId"],
        "it is a table from `nsys stats`; open the .nsys-rep or .sqlite file that it came from",
    ),
    (
        &["/stream:all", "\"cat\": \"Op\""],
        "it is a timeline from TensorFlow 1, which gpuscope does not read; record the job with `gpuscope record`",
    ),
    (
        &[
            "\x12\x09/host:CPU",
            "\x12\x0d/device:GPU:",
            "\x12\x0d/device:TPU:",
            "\x12\x0e/host:metadata",
        ],
        "it is an XPlane file from JAX or TensorFlow; open the .trace.json.gz beside it, \
         or record the job with `gpuscope record`",
    ),
];

fn has_any(head: &[u8], texts: &[&str]) -> bool {
    texts.iter().any(|text| has(head, text))
}

pub fn other_profiler(head: &[u8]) -> Option<&'static str> {
    OTHER_PROFILERS.iter().find(|(texts, _)| has_any(head, texts)).map(|&(_, cause)| cause)
}

/// Whether a file starts as a record of a process does, and is not just any JSON, pickle or log.
pub fn looks_like_trace(head: &[u8]) -> bool {
    match detect(head) {
        Ok(Format::Kineto(_)) => has_any(
            head,
            &["\"traceEvents\"", "\"ph\"", "\"deviceProperties\"", "\"distributedInfo\""],
        ),
        Ok(Format::Snapshot) => {
            has_any(head, &["device_traces", "total_size", "segment_type"])
                || flight_recorder::sniff(head)
        }
        Ok(Format::Sqlite) => has_any(head, &["StringIds", "CUPTI_ACTIVITY_KIND"]),
        Ok(Format::NcuCsv) => has_any(head, &["Kernel Name"]),
        Ok(Format::PowerLog(_)) | Err(_) => false,
        Ok(_) => true,
    }
}

pub fn by_magic(head: &[u8]) -> Option<Format> {
    let magics = [
        (&MAGIC[..], Format::Native),
        (b"SQLite format 3\0", Format::Sqlite),
        (b"NVIDIA Tegra Profiler Report", Format::NsysReport),
        (b"NVR\0", Format::NcuReport),
    ];
    magics.into_iter().find(|(magic, _)| head.starts_with(magic)).map(|(_, format)| format)
}

pub fn detect(head: &[u8]) -> io::Result<Format> {
    if let Some(format) = by_magic(head) {
        return Ok(format);
    }
    // The native reader has the better words for a file whose magic is cut or mangled.
    if !head.is_empty() && (MAGIC.starts_with(head) || head[1..].starts_with(&MAGIC[1..7])) {
        return Ok(Format::Native);
    }
    if snapshot::sniff(head) {
        return Ok(Format::Snapshot);
    }
    let has_magic = |at: usize, magic| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
    if let Some((.., cause)) = OTHERS.iter().find(|(at, magic, _)| has_magic(*at, magic)) {
        return Err(foreign(*cause));
    }
    let mut text = Vec::new();
    decoded(head).read_to_end(&mut text)?;
    if let Some(start) = kineto::sniff(&text) {
        let is_dump = flight_recorder::sniff(&text);
        return Ok(if is_dump { Format::FlightRecorder(start) } else { Format::Kineto(start) });
    }
    if Table::find(&text[..], ncu::score)?.is_some() {
        return Ok(Format::NcuCsv);
    }
    if let Some(layout) = power::sniff(&text)? {
        return Ok(Format::PowerLog(layout));
    }
    // The table comes after a line for each launch and all of the program's own output.
    if has(&text, "==PROF==") {
        return Ok(Format::NcuCsv);
    }
    Err(foreign(why_not(&text)))
}

fn why_not(text: &[u8]) -> String {
    if text.trim_ascii().is_empty() {
        "it is empty".into()
    } else if has_any(text, &["NVPROF is profiling", "== Profiling result:"]) {
        NVPROF.into()
    } else if has(text, "NVIDIA-SMI") {
        format!("it is nvidia-smi's overview, not a log; record one with `{}`", power::COMMAND)
    } else {
        format!("it is not a gpuscope trace, nor in another known format. {KNOWN}")
    }
}
