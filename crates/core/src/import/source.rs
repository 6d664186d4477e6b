//! The bytes of an input: unzipped, watched for bombs, and readable more than once.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use flate2::bufread::MultiGzDecoder;
use gpuscope_format::Source as Bytes;
use tempfile::NamedTempFile;

use super::text::lines::decoded;
use crate::{Control, Part, Sink};

/// Real traces shrink 10 to 40 times, and gzip can reach a thousand.
const MAX_EXPANSION: u64 = 250;
/// Output up to this size is never called a bomb.
const HARMLESS_BYTES: u64 = 128 << 20;
/// A browser may zip a download that was zipped already.
const MAX_GZIP_LAYERS: usize = 2;
const HEAD_BYTES: u64 = 1 << 20;

pub type Stream = Box<dyn Read + Send>;

pub struct Source {
    /// How messages name it.
    pub name: PathBuf,
    pub control: Control,
    /// The start of the content, after gzip.
    pub head: Vec<u8>,
    /// Where the stored bytes can be opened again, if they are those of a regular file.
    path: Option<PathBuf>,
    bytes: Arc<dyn Bytes>,
    size: u64,
    gzip_layers: usize,
    broken_gzip: Arc<AtomicBool>,
}

/// The content as a file, for readers that seek.
pub enum Unpacked {
    InPlace(PathBuf),
    Scratch(NamedTempFile),
}

impl Unpacked {
    pub fn path(&self) -> &Path {
        match self {
            Unpacked::InPlace(path) => path,
            Unpacked::Scratch(file) => file.path(),
        }
    }
}

impl Source {
    pub fn open(path: &Path, name: PathBuf, control: &Control) -> io::Result<Self> {
        let source = Source::new(Arc::new(File::open(path)?), name, control)?;
        Ok(Source { path: Some(path.into()), ..source })
    }

    pub fn new(bytes: Arc<dyn Bytes>, name: PathBuf, control: &Control) -> io::Result<Self> {
        let (size, control) = (bytes.size()?, control.clone());
        let (head, broken_gzip) = Default::default();
        let mut source =
            Source { name, control, head, path: None, bytes, size, gzip_layers: 0, broken_gzip };
        loop {
            source.head.clear();
            source.stream(false).take(HEAD_BYTES).read_to_end(&mut source.head)?;
            if !source.head.starts_with(b"\x1f\x8b") {
                return Ok(source);
            }
            if source.gzip_layers == MAX_GZIP_LAYERS {
                return Err(io::Error::other(format!(
                    "it has more layers of gzip than the limit of {MAX_GZIP_LAYERS}"
                )));
            }
            source.gzip_layers += 1;
        }
    }

    /// Whether it was made from the file that it is named after, and is not that file.
    pub fn is_converted(&self) -> bool {
        self.path.as_ref().is_some_and(|path| *path != self.name)
    }

    pub fn is_zipped(&self) -> bool {
        self.gzip_layers > 0
    }

    pub fn has_broken_gzip(&self) -> bool {
        self.broken_gzip.load(Relaxed)
    }

    /// The content. Reading it moves the progress bar by the stored size.
    pub fn binary(&self) -> Stream {
        self.stream(true)
    }

    /// The content as text, which moves the progress bar too.
    pub fn text(&self) -> io::Result<Stream> {
        decoded(self.stream(true))
    }

    /// The content as text, for a first look.
    pub fn preview(&self) -> io::Result<Stream> {
        decoded(self.stream(false))
    }

    /// Unzips the content and drops it. Before a slow reader, that makes the refusal of a bomb quick.
    pub fn check_expansion(&self) -> io::Result<()> {
        if self.is_zipped() {
            io::copy(&mut BufReader::with_capacity(1 << 16, self.stream(false)), &mut io::sink())?;
        }
        Ok(())
    }

    pub fn unpacked(&self) -> io::Result<Unpacked> {
        if let Some(path) = self.path.as_ref().filter(|_| !self.is_zipped()) {
            return Ok(Unpacked::InPlace(path.clone()));
        }
        let mut file = NamedTempFile::with_prefix("gpuscope-").map_err(no_room)?;
        self.unzip_into(file.as_file_mut())?;
        Ok(Unpacked::Scratch(file))
    }

    /// The content as a part, if it is a native trace.
    pub fn native(&self) -> io::Result<Part> {
        self.control.advance(self.size).map_err(io::Error::other)?;
        let name = self.name.clone();
        let part = match &self.path {
            _ if self.is_zipped() => {
                Part::new(name, Box::new(File::open(self.unpacked()?.path())?))
            }
            Some(path) if *path == name => Part::open(path),
            _ => Part::new(
                name,
                Box::new(ByteReader::new(self.bytes.clone(), self.size, &self.control)),
            ),
        };
        part.map_err(io::Error::other)
    }

    pub fn unzip_into(&self, file: &mut File) -> io::Result<()> {
        self.control.expect(self.size);
        let mut content = BufReader::with_capacity(1 << 20, self.binary());
        // Every error of the stream itself is of the kind `Other`.
        let blame = |error: io::Error| {
            if error.kind() == io::ErrorKind::Other { error } else { no_room(error) }
        };
        io::copy(&mut content, file).map(drop).map_err(blame)
    }

    pub fn sink(&self) -> Sink {
        Sink::new(&self.name, &self.control)
    }

    fn stream(&self, counted: bool) -> Stream {
        let stored =
            ByteReader { counted, ..ByteReader::new(self.bytes.clone(), self.size, &self.control) };
        let position = stored.position.clone();
        let mut stream: Stream = Box::new(stored);
        for _ in 0..self.gzip_layers {
            stream = Box::new(Unzipped {
                decoder: Some(MultiGzDecoder::new(BufReader::with_capacity(1 << 17, stream))),
                stored_bytes: position.clone(),
                produced_bytes: 0,
                broken: self.broken_gzip.clone(),
            });
        }
        stream
    }
}

fn no_room(error: io::Error) -> io::Error {
    io::Error::other(format!(
        "it could not be unzipped ({}): set TMPDIR to a folder with room",
        error.kind()
    ))
}

/// The first `size` of some bytes, as a stream or at any offset.
pub struct ByteReader {
    bytes: Arc<dyn Bytes>,
    size: u64,
    position: Arc<AtomicU64>,
    control: Control,
    /// Reading it moves the progress bar.
    counted: bool,
}

impl ByteReader {
    pub fn new(bytes: Arc<dyn Bytes>, size: u64, control: &Control) -> Self {
        ByteReader {
            bytes,
            size,
            position: Arc::default(),
            control: control.clone(),
            counted: false,
        }
    }
}

impl Bytes for ByteReader {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.bytes.read_at(offset, into)
    }
}

impl Read for ByteReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let position = self.position.load(Relaxed);
        let count = (self.size - position).min(into.len() as u64);
        self.bytes.read_at(position, &mut into[..count as usize]).map_err(io::Error::other)?;
        self.position.store(position + count, Relaxed);
        self.control.advance(if self.counted { count } else { 0 }).map_err(io::Error::other)?;
        Ok(count as usize)
    }
}

/// Ends early, and raises `broken`, where the gzip stream is cut or corrupt.
struct Unzipped {
    decoder: Option<MultiGzDecoder<BufReader<Stream>>>,
    stored_bytes: Arc<AtomicU64>,
    produced_bytes: u64,
    broken: Arc<AtomicBool>,
}

impl Read for Unzipped {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(decoder) = &mut self.decoder else { return Ok(0) };
        // Whatever a failing call had decoded is lost with it, so each takes only a little.
        let length = into.len().min(1 << 16);
        let count = match decoder.read(&mut into[..length]) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::Other => return Err(error),
            Err(_) => {
                self.broken.store(true, Relaxed);
                self.decoder = None;
                0
            }
        };
        self.produced_bytes += count as u64;
        if self.produced_bytes > HARMLESS_BYTES.max(self.stored_bytes.load(Relaxed) * MAX_EXPANSION)
        {
            return Err(io::Error::other(format!(
                "it expands more than the limit of {MAX_EXPANSION} times, as a decompression bomb does; \
                 if you trust it, unzip it first"
            )));
        }
        Ok(count)
    }
}
