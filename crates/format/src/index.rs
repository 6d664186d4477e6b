//! Finds the chunks of a file by their headers, stepping over damage.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::chunk::{Content, HEADER_BYTES, Header, MAGIC, PREAMBLE_BYTES, SYNC, VERSION};
use crate::error::{Corrupt, OpenError};

/// Bytes that many threads can read at once.
pub trait Source: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
}

impl Source for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(into, offset)
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let bytes = self.get(offset as usize..).and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

/// A chunk whose header is sound. Its body is checked when it is read.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub offset: u64,
    pub header: Header,
}

impl Chunk {
    /// Reads the body and verifies its checksum.
    pub fn body(&self, source: &dyn Source) -> Result<Vec<u8>, Corrupt> {
        let mut body = vec![0; self.header.body_bytes as usize];
        source.read_at(self.offset + HEADER_BYTES as u64, &mut body)?;
        self.header.verify(&body)?;
        Ok(body)
    }

    /// The offset just after the body.
    pub fn end(&self) -> u64 {
        self.offset + HEADER_BYTES as u64 + u64::from(self.header.body_bytes)
    }
}

/// Bytes that belong to no chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Index {
    pub version: u32,
    /// The file's size when it was indexed.
    pub bytes: u64,
    pub chunks: Vec<Chunk>,
    pub gaps: Vec<Gap>,
    /// Whether the writer closed the file.
    pub finished: bool,
}

impl Index {
    /// Reads one header for each chunk, and no body unless there is damage.
    pub fn read(source: &dyn Source) -> Result<Index, OpenError> {
        let bytes = source.size()?;
        let version = read_version(source, bytes)?;
        let mut index =
            Index { version, bytes, chunks: Vec::new(), gaps: Vec::new(), finished: false };
        let mut offset = PREAMBLE_BYTES as u64;
        while offset < bytes && !index.finished {
            offset = match chunk_at(source, offset, bytes)? {
                Some(chunk) if chunk.header.content == Content::End => {
                    index.finished = true;
                    chunk.end()
                }
                Some(chunk) => {
                    index.chunks.push(chunk);
                    chunk.end()
                }
                None => index.skip_damage(source, offset)?,
            };
        }
        if offset < bytes {
            index.gaps.push(Gap { offset, bytes: bytes - offset });
        }
        let unreadable =
            index.chunks.iter().all(|c| matches!(c.header.content, Content::Unknown(_)));
        match index {
            _ if unreadable && version > VERSION => {
                Err(OpenError::Newer { found: version, supported: VERSION })
            }
            Index { finished: false, .. } if unreadable => Err(OpenError::Cut(bytes)),
            _ if unreadable && !index.gaps.is_empty() => Err(OpenError::Ruined),
            _ => Ok(index),
        }
    }

    /// Records the gap at `offset`, and returns where the next chunk starts.
    fn skip_damage(&mut self, source: &dyn Source, offset: u64) -> io::Result<u64> {
        // If bytes went missing from the last body, its length has led us past intact chunks.
        let mut from = offset + 1;
        if let Some(&last) = self.chunks.last().filter(|last| last.end() == offset)
            && last.body(source).is_err()
        {
            from = last.offset + HEADER_BYTES as u64;
        }
        let next = next_chunk(source, from, self.bytes)?;
        if next > offset {
            self.gaps.push(Gap { offset, bytes: next - offset });
        }
        Ok(next)
    }
}

fn read_version(source: &dyn Source, bytes: u64) -> Result<u32, OpenError> {
    let mut preamble = [0; PREAMBLE_BYTES];
    let present = bytes.min(PREAMBLE_BYTES as u64) as usize;
    source.read_at(0, &mut preamble[..present])?;
    let magic = present.min(MAGIC.len());
    let [.., a, b, c, d] = preamble;
    match present {
        0 => Err(OpenError::Empty),
        _ if preamble[..magic] != MAGIC[..magic] => Err(OpenError::Foreign),
        PREAMBLE_BYTES => Ok(u32::from_le_bytes([a, b, c, d])),
        _ => Err(OpenError::Cut(bytes)),
    }
}

/// The chunk at `offset`, if a sound header is there and its body lies within the file.
fn chunk_at(source: &dyn Source, offset: u64, bytes: u64) -> io::Result<Option<Chunk>> {
    if bytes - offset < HEADER_BYTES as u64 {
        return Ok(None);
    }
    let mut raw = [0; HEADER_BYTES];
    source.read_at(offset, &mut raw)?;
    let chunk = Header::parse(&raw).ok().map(|header| Chunk { offset, header });
    Ok(chunk.filter(|chunk| chunk.end() <= bytes))
}

/// The offset of the first chunk at or after `from`, or the end of the file.
fn next_chunk(source: &dyn Source, mut from: u64, bytes: u64) -> io::Result<u64> {
    let mut block = vec![0; 64 << 10];
    while from + HEADER_BYTES as u64 <= bytes {
        let size = block.len().min((bytes - from) as usize);
        source.read_at(from, &mut block[..size])?;
        for found in memchr::memmem::find_iter(&block[..size], &SYNC) {
            if let Some(chunk) = chunk_at(source, from + found as u64, bytes)? {
                return Ok(chunk.offset);
            }
        }
        // Blocks overlap, so that a marker on the boundary is seen.
        from += (size + 1 - SYNC.len()) as u64;
    }
    Ok(bytes)
}
