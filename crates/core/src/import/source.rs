//! The bytes of an input: unzipped, watched for bombs, and readable more than once.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use flate2::bufread::MultiGzDecoder;
use gpuscope_format::Source as Bytes;
use tempfile::NamedTempFile;

use super::text::lines::decoded;
use crate::{Control, Part};

/// Real traces shrink 10 to 40 times, and gzip can reach a thousand and zstd far more.
const MAX_EXPANSION: u64 = 250;
/// Output up to this size is never called a bomb.
const HARMLESS_BYTES: u64 = 128 << 20;
/// A browser may zip a download that was zipped already.
const MAX_LAYERS: usize = 2;
const HEAD_BYTES: u64 = 1 << 20;

pub type Stream = Box<dyn Read + Send>;

#[derive(Clone, Copy)]
struct Codec {
    name: &'static str,
    magics: &'static [&'static [u8]],
    decoder: fn(BufReader<Stored>) -> io::Result<Stream>,
}

const CODECS: [Codec; 2] = [
    Codec {
        name: "gzip",
        magics: &[b"\x1f\x8b"],
        decoder: |stored| Ok(Box::new(MultiGzDecoder::new(stored))),
    },
    Codec {
        name: "zstd",
        // pzstd starts with a frame that is skipped.
        magics: &[b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"],
        decoder: |stored| Ok(Box::new(zstd::Decoder::with_buffer(stored)?)),
    },
];

/// The codec whose stream is cut or corrupt, and its own words for the fault.
type Break = (&'static str, String);

pub struct Source {
    /// How messages name it.
    pub name: PathBuf,
    pub control: Control,
    /// The start of the content, once unzipped.
    pub head: Vec<u8>,
    /// Where the stored bytes can be opened again, if they are those of a regular file.
    path: Option<PathBuf>,
    bytes: Arc<dyn Bytes>,
    size: u64,
    layers: Vec<Codec>,
    broken: Arc<OnceLock<Break>>,
}

impl Source {
    pub fn open(path: &Path, name: PathBuf, control: &Control) -> io::Result<Self> {
        let source = Source::new(Arc::new(File::open(path)?), name, control)?;
        Ok(Source { path: Some(path.into()), ..source })
    }

    pub fn new(bytes: Arc<dyn Bytes>, name: PathBuf, control: &Control) -> io::Result<Self> {
        let (size, control) = (bytes.size()?, control.clone());
        let (head, layers, broken) = Default::default();
        let mut source = Source { name, control, head, path: None, bytes, size, layers, broken };
        loop {
            source.head.clear();
            source.stream(false).take(HEAD_BYTES).read_to_end(&mut source.head)?;
            let fits = |codec: &Codec| codec.magics.iter().any(|it| source.head.starts_with(it));
            let Some(codec) = CODECS.into_iter().find(fits) else { return Ok(source) };
            if source.layers.len() == MAX_LAYERS {
                return Err(io::Error::other(format!(
                    "it has more layers of gzip or zstd than the limit of {MAX_LAYERS}"
                )));
            }
            source.layers.push(codec);
        }
    }

    /// Whether it was made from the file that it is named after, and is not that file.
    pub fn is_converted(&self) -> bool {
        self.path.as_ref().is_some_and(|path| *path != self.name)
    }

    pub fn is_zipped(&self) -> bool {
        !self.layers.is_empty()
    }

    pub fn broken(&self) -> Option<&Break> {
        self.broken.get()
    }

    /// The content. Reading it moves the progress bar by the stored size.
    pub fn binary(&self) -> Stream {
        self.stream(true)
    }

    /// The content as text, which moves the progress bar too.
    pub fn text(&self) -> Stream {
        decoded(self.stream(true))
    }

    /// The content as text, for a first look.
    pub fn preview(&self) -> Stream {
        decoded(self.stream(false))
    }

    /// Unzips the content and drops it. Before a slow reader, that makes the refusal of a bomb quick.
    pub fn check_expansion(&self) -> io::Result<()> {
        if self.is_zipped() {
            io::copy(&mut BufReader::with_capacity(1 << 16, self.stream(false)), &mut io::sink())?;
        }
        Ok(())
    }

    /// The content as a file, for readers that seek. A temporary one goes with the result.
    pub fn unpacked(&self) -> io::Result<Box<dyn AsRef<Path>>> {
        if let Some(path) = self.path.as_ref().filter(|_| !self.is_zipped()) {
            return Ok(Box::new(path.clone()));
        }
        let mut file = NamedTempFile::with_prefix("gpuscope-").map_err(no_room)?;
        self.unzip_into(file.as_file_mut())?;
        Ok(Box::new(file))
    }

    /// The content as a part, if it is a native trace.
    pub fn native(&self) -> io::Result<Part> {
        self.control.advance(self.size).map_err(io::Error::other)?;
        let name = self.name.clone();
        let stored = || ByteReader::new(self.bytes.clone(), self.size, &self.control);
        let part = match &self.path {
            _ if self.is_zipped() => Part::new(name, Arc::new(File::open(&*self.unpacked()?)?)),
            Some(path) if *path == name => Part::open(path),
            _ => Part::new(name, Arc::new(stored())),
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

    fn stream(&self, counted: bool) -> Stream {
        let stored =
            ByteReader { counted, ..ByteReader::new(self.bytes.clone(), self.size, &self.control) };
        let position = stored.position.clone();
        let mut stream: Stream = Box::new(stored);
        for codec in &self.layers {
            let decoder = (codec.decoder)(BufReader::with_capacity(1 << 17, Stored(stream)));
            let fail = |error: io::Error| self.broken.set((codec.name, error.to_string()));
            stream = Box::new(Unzipped {
                codec: codec.name,
                decoder: decoder.map_err(fail).ok(),
                stored_bytes: position.clone(),
                produced_bytes: 0,
                broken: self.broken.clone(),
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
        let (position, counted) = Default::default();
        ByteReader { bytes, size, position, control: control.clone(), counted }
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

/// What a decoder reads. Its errors are wrapped, which tells them from the decoder's own.
struct Stored(Stream);

impl Read for Stored {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).map_err(io::Error::other)
    }
}

/// Ends early, and sets `broken`, where the stream is cut or corrupt.
struct Unzipped {
    codec: &'static str,
    decoder: Option<Stream>,
    stored_bytes: Arc<AtomicU64>,
    produced_bytes: u64,
    broken: Arc<OnceLock<Break>>,
}

impl Read for Unzipped {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(decoder) = &mut self.decoder else { return Ok(0) };
        // Whatever a failing call had decoded is lost with it, so each takes only a little.
        let length = into.len().min(1 << 16);
        let count = match decoder.read(&mut into[..length]).map_err(io::Error::downcast) {
            Ok(count) => count,
            Err(Ok(stored)) => return Err(stored),
            Err(Err(error)) => {
                self.broken.get_or_init(|| (self.codec, error.to_string()));
                self.decoder = None;
                0
            }
        };
        self.produced_bytes += count as u64;
        check_expansion(self.stored_bytes.load(Relaxed), self.produced_bytes).map(|()| count)
    }
}

/// Refuses a decompression bomb.
pub fn check_expansion(stored_bytes: u64, content_bytes: u64) -> io::Result<()> {
    if content_bytes > HARMLESS_BYTES.max(stored_bytes.saturating_mul(MAX_EXPANSION)) {
        return Err(io::Error::other(format!(
            "it expands more than the limit of {MAX_EXPANSION} times, as a decompression bomb does; \
             if you trust it, unzip it first"
        )));
    }
    Ok(())
}
