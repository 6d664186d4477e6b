//! Reads files of any known format into a trace.
//!
//! An importer reads a [`Source`] into a [`Sink`]. It fails with an `io::Error` that gives only the
//! cause, and the file's name is added here.

mod cached;
mod decimal;
mod detect;
mod flight_recorder;
mod kineto;
mod ncu;
mod nsys;
mod power;
mod snapshot;
mod source;
mod text;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use gpuscope_format::schema::kernels;
use gpuscope_format::word;
use rayon::prelude::*;

use self::detect::{Format, detect};
pub use self::power::Options;
use self::source::Source;
pub use self::source::check_expansion;
use crate::cache::{Key, worth_keeping};
use crate::sink::Scratch;
use crate::{Control, Error, Part, Result, Sink, Trace};

pub enum Input {
    /// `name` is for messages. A file that is `optional` is skipped if it is no trace.
    File {
        path: PathBuf,
        name: PathBuf,
        optional: bool,
    },
    Bytes {
        bytes: Vec<u8>,
        name: PathBuf,
    },
    Part(Box<Part>),
}

enum Opened {
    Part(Part),
    /// A log waits for the trace whose clock it will take.
    Log(power::Log),
    Skipped {
        name: PathBuf,
        cause: String,
        holds_work: bool,
    },
}

/// Opens the inputs as one trace.
pub fn load(mut inputs: Vec<Input>, options: &Options, control: &Control) -> Result<Trace> {
    control.expect(inputs.iter().map(Input::size).sum());
    let (mut parts, mut logs, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
    while !inputs.is_empty() {
        // A few at a time: a thread that waits inside one import would otherwise start another.
        let wave = inputs.par_drain(..inputs.len().min(rayon::current_num_threads()));
        for opened in wave.map(|input| input.open(control)).collect::<Vec<_>>() {
            match opened? {
                Opened::Part(part) => parts.push(part),
                Opened::Log(log) => logs.push(log),
                Opened::Skipped { name, cause, holds_work } => {
                    skipped.push((!holds_work, name, cause))
                }
            }
        }
    }
    let only_logs = parts.is_empty();
    // Of several that are refused, the error names one that holds GPU work.
    skipped.sort();
    if let Some((_, path, why)) = skipped.first() {
        if only_logs && logs.is_empty() {
            return Err(Error::read(path, why));
        }
        let mut sink = Sink::new(path.parent().unwrap_or(path));
        for (_, path, why) in &skipped {
            let message = format!("{} was skipped: {why}", path.display());
            sink.diagnostic(word::WARNING, "file-skipped", 1, &message);
        }
        parts.push(sink.finish()?);
    }
    if only_logs {
        parts.splice(..0, power::import(logs, None, options)?);
        return Trace::new(parts);
    }
    let trace = Trace::new(parts)?;
    if logs.is_empty() {
        return Ok(trace);
    }
    let logs = power::import(logs, Some(&trace), options)?;
    trace.with(logs)
}

impl Input {
    fn size(&self) -> u64 {
        match self {
            Input::File { path, .. } => path.metadata().map_or(0, |found| found.len()),
            Input::Bytes { bytes, .. } => bytes.len() as u64,
            Input::Part(_) => 0,
        }
    }

    fn open(self, control: &Control) -> Result<Opened> {
        let size = self.size();
        let (source, key, name, optional) = match self {
            Input::Part(part) => return Ok(Opened::Part(*part)),
            Input::Bytes { bytes, name } => {
                (Source::new(Arc::new(bytes), name.clone(), control), None, name, false)
            }
            Input::File { path, name, optional } => {
                if let Some(part) = recall(&name, control) {
                    return control.advance(size).map(|()| Opened::Part(part));
                }
                (Source::open(&path, name.clone(), control), cached::key(&name), name, optional)
            }
        };
        let head = source.as_ref().map(|source| source.head.clone()).unwrap_or_default();
        source.and_then(|source| import(source, key)).or_else(|error| {
            let is_foreign = error.kind() == io::ErrorKind::Unsupported;
            // A damaged trace stops the load, since the job would be judged without that rank.
            let is_stray = is_foreign || !detect::looks_like_trace(&head);
            let profiler = detect::other_profiler(&head).filter(|_| is_foreign);
            match named(&name, control, profiler.map_or(error, foreign)) {
                Error::Read { cause, .. } if optional && is_stray => {
                    let holds_work = profiler.is_some() || detect::looks_like_trace(&head);
                    Ok(Opened::Skipped { name, cause, holds_work })
                }
                error => Err(error),
            }
        })
    }
}

/// The error for "not a trace", as opposed to "a trace that cannot be read".
fn foreign(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, cause.into())
}

fn has(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// A kernel of which only the dimensions of its grid and of its blocks are known.
fn with_dimensions(grid: [Option<i64>; 3], block: [Option<i64>; 3]) -> kernels::Row {
    let ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]) = (grid, block);
    kernels::Row { grid_x, grid_y, grid_z, block_x, block_y, block_z, ..Default::default() }
}

/// The size of one of PyTorch's scalar types, by its name in C++.
fn dtype_bytes(name: &str) -> Option<i64> {
    Some(match name {
        "Byte" | "Char" | "Bool" => 1,
        "Half" | "BFloat16" | "Short" | "UInt16" => 2,
        "Float" | "Int" | "UInt32" | "ComplexHalf" => 4,
        "Double" | "Long" | "UInt64" | "ComplexFloat" => 8,
        "ComplexDouble" => 16,
        _ => return name.starts_with("Float8").then_some(1),
    })
}

fn named(name: &Path, control: &Control, error: io::Error) -> Error {
    match (control.check(), error.downcast::<Error>()) {
        (Err(error), _) | (_, Ok(error)) => error,
        (_, Err(error)) => Error::read(name, error),
    }
}

fn import(source: Source, key: Option<Key>) -> io::Result<Opened> {
    let started = Instant::now();
    let format = detect(&source.head).map_err(|error| match source.broken() {
        Some((codec, cause)) => io::Error::other(format!(
            "its {codec} stream is cut or corrupt ({cause}), and what comes before the break is not a trace"
        )),
        None => error,
    })?;
    if matches!(format, Format::PowerLog(_) | Format::NcuCsv) {
        source.check_expansion()?;
    }
    let json = |start: usize| {
        let mut text = source.text();
        io::copy(&mut text.by_ref().take(start as u64), &mut io::sink()).map(|_| text)
    };
    let mut sink = Sink::new(&source.name);
    match format {
        Format::Native => return source.native().map(Opened::Part),
        Format::PowerLog(layout) => return power::Log::open(source, layout).map(Opened::Log),
        Format::Kineto(start) => kineto::import(json(start)?, &mut sink, kineto::SLICE_BYTES)?,
        Format::FlightRecorder(start) => flight_recorder::import_json(json(start)?, &mut sink)?,
        Format::Snapshot => {
            snapshot::import(source.binary(), &mut sink).map_err(io::Error::other)?
        }
        Format::Sqlite => nsys::import(&source, &mut sink)?,
        Format::NcuCsv => ncu::import(&source, &mut sink)?,
        Format::NsysReport | Format::NcuReport => {
            return Err(io::Error::other(
                "only NVIDIA's tools read such a report; export it first",
            ));
        }
    }
    let scratch = seal(&source, sink)?;
    // The time that one of NVIDIA's tools took to make this file is not on our clock.
    let converted = source.is_converted();
    if let Some(key) = key.filter(|_| converted || worth_keeping(started.elapsed())) {
        cached::store(key, &scratch, &source.control);
    }
    scratch.into_part(source.name).map(Opened::Part).map_err(io::Error::other)
}

fn seal(source: &Source, mut sink: Sink) -> io::Result<Scratch> {
    if let Some((codec, _)) = source.broken() {
        let message =
            format!("the {codec} stream is cut or corrupt; everything before the break was read");
        sink.diagnostic(word::WARNING, &format!("bad-{codec}"), 1, &message);
    }
    sink.seal().map_err(io::Error::other)
}

/// The import of a file that has not changed since, if the cache has it.
pub fn recall(path: &Path, control: &Control) -> Option<Part> {
    cached::recall(cached::key(path)?, path, control)
}

/// Whether a file is a report that only NVIDIA's tools read. [`load`] says why one is unreadable.
pub fn is_report(path: &Path) -> bool {
    let source = Source::open(path, path.into(), &Control::default());
    let format = source.ok().and_then(|source| detect::by_magic(&source.head));
    matches!(format, Some(Format::NsysReport | Format::NcuReport))
}

/// Whether a file starts as a record of a process does. Logs of sensors do not.
pub fn is_trace(path: &Path) -> bool {
    let source = Source::open(path, path.into(), &Control::default());
    source.is_ok_and(|source| detect::looks_like_trace(&source.head))
}

/// Puts a report in `folder` as its tool wants it: unzipped, and with the right extension.
pub fn stage_report(path: &Path, name: &Path, folder: &Path, control: &Control) -> Result<PathBuf> {
    let stage = || {
        let source = Source::open(path, name.into(), control)?;
        let staged = folder.join(match detect::by_magic(&source.head) {
            Some(Format::NcuReport) => "report.ncu-rep",
            _ => "report.nsys-rep",
        });
        match source.is_zipped() {
            true => source.unzip_into(&mut std::fs::File::create(&staged)?)?,
            false => std::os::unix::fs::symlink(std::path::absolute(path)?, &staged)?,
        }
        Ok(staged)
    };
    stage().map_err(|error| named(name, control, error))
}

/// Reads Kineto JSON in slices of any size, so that small inputs cross many of their borders.
#[doc(hidden)]
pub fn kineto_in_slices(json: &[u8], slice_bytes: usize) -> Result<Trace> {
    let mut sink = Sink::new("json");
    kineto::import(json, &mut sink, slice_bytes).map_err(|error| sink.error(error))?;
    Trace::new(vec![sink.finish()?])
}
