//! The framing: a file's preamble, and the fixed header before each chunk's body.

use crate::error::Corrupt;
use crate::limits;
use crate::table::Table;

/// The first bytes of a trace. As in PNG, the ends catch a transfer in text mode.
pub const MAGIC: [u8; 8] = *b"\x89GPUSCP\n";
/// The format version that this crate writes, and the newest that it knows.
pub const VERSION: u32 = 1;

pub(crate) const PREAMBLE_BYTES: usize = 12;
pub(crate) const SYNC: [u8; 8] = *b"\xa7gsChnk\x1e";
pub(crate) const HEADER_BYTES: usize = 48;

const STRINGS_ID: u16 = 0;
const END_ID: u16 = u16::MAX;
const NO_RANK: i32 = -1;

/// What a chunk holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    Strings,
    Rows(&'static Table),
    /// Nothing: the writer closed the file in good order.
    End,
    /// A table from a later release.
    Unknown(u16),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub content: Content,
    pub rank: Option<i64>,
    pub rows: u32,
    pub body_bytes: u32,
    pub earliest_ns: i64,
    pub latest_ns: i64,
    /// Of the body.
    pub checksum: u32,
}

impl Header {
    /// A whole chunk: the header, then `body`.
    pub(crate) fn frame(
        content: Content,
        rank: Option<i64>,
        rows: usize,
        (earliest_ns, latest_ns): (i64, i64),
        body: &[u8],
    ) -> Vec<u8> {
        let id = match content {
            Content::Strings => STRINGS_ID,
            Content::Rows(table) => table.id,
            Content::End => END_ID,
            Content::Unknown(id) => id,
        };
        let rank = rank.and_then(|rank| i32::try_from(rank).ok()).unwrap_or(NO_RANK);
        let mut chunk = Vec::with_capacity(HEADER_BYTES + body.len());
        chunk.extend(SYNC);
        chunk.extend(id.to_le_bytes());
        chunk.extend([0; 2]);
        chunk.extend(rank.to_le_bytes());
        chunk.extend((rows as u32).to_le_bytes());
        chunk.extend((body.len() as u32).to_le_bytes());
        chunk.extend(earliest_ns.to_le_bytes());
        chunk.extend(latest_ns.to_le_bytes());
        chunk.extend(crc32fast::hash(body).to_le_bytes());
        chunk.extend(crc32fast::hash(&chunk).to_le_bytes());
        chunk.extend(body);
        chunk
    }

    pub(crate) fn parse(bytes: &[u8; HEADER_BYTES]) -> Result<Header, Corrupt> {
        let mut fields = Fields(bytes);
        if fields.array()? != SYNC {
            return Err(Corrupt::Layout("no sync marker"));
        }
        let content = match fields.u16()? {
            STRINGS_ID => Content::Strings,
            END_ID => Content::End,
            id => Table::by_id(id).map_or(Content::Unknown(id), Content::Rows),
        };
        let _reserved = fields.u16()?;
        let rank = i32::from_le_bytes(fields.array()?);
        let header = Header {
            content,
            rank: (rank >= 0).then_some(rank.into()),
            rows: fields.u32()?,
            body_bytes: fields.u32()?,
            earliest_ns: fields.i64()?,
            latest_ns: fields.i64()?,
            checksum: fields.u32()?,
        };
        check(&bytes[..HEADER_BYTES - 4], fields.u32()?)?;
        let times = -limits::TIME_NS..=limits::TIME_NS;
        let fits = header.rows as usize <= limits::CHUNK_ROWS
            && header.body_bytes as usize <= limits::CHUNK_BYTES
            && times.contains(&header.earliest_ns)
            && times.contains(&header.latest_ns);
        fits.then_some(header).ok_or(Corrupt::Layout("a field is over its limit"))
    }

    pub(crate) fn verify(&self, body: &[u8]) -> Result<(), Corrupt> {
        check(body, self.checksum)
    }
}

fn check(bytes: &[u8], expected: u32) -> Result<(), Corrupt> {
    match crc32fast::hash(bytes) {
        found if found == expected => Ok(()),
        found => Err(Corrupt::Checksum { expected, found }),
    }
}

/// Takes little-endian fields off the front of a slice.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    const SHORT: Corrupt = Corrupt::Layout("a length points past its end");

    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Corrupt> {
        self.0.split_off(..count).ok_or(Self::SHORT)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Corrupt> {
        self.bytes(N)?.try_into().map_err(|_| Self::SHORT)
    }

    pub fn u8(&mut self) -> Result<u8, Corrupt> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Corrupt> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Corrupt> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn i64(&mut self) -> Result<i64, Corrupt> {
        self.array().map(i64::from_le_bytes)
    }
}
