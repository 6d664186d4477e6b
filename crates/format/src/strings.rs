//! Interned strings: the writer's dictionary, and the chunks that carry it.

use foldhash::HashMap;

use crate::cell::StrId;
use crate::chunk::{Content, Fields, Header};
use crate::codec::{self, Compression};
use crate::error::Corrupt;
use crate::secrets::mask_secrets;
use crate::{limits, word};

/// The writer forgets its strings beyond this, so that endless new names cost it no memory.
/// A string seen again then gets a second id, and readers merge the two.
const REMEMBERED_BYTES: usize = 24 << 20;
/// What a remembered string costs beyond its text.
const ENTRY_BYTES: usize = 64;
/// A string chunk is sealed once it holds this much text.
const FULL_BYTES: usize = 4 << 20;

pub(crate) struct Dictionary {
    ids: HashMap<Box<str>, StrId>,
    remembered_bytes: usize,
    next_id: u32,
    /// Strings that are not yet in a chunk: each a `u32` length, then its bytes.
    pending: Vec<u8>,
    pending_count: u32,
    /// How many strings were cut short or replaced because of a limit.
    pub over_limit: u64,
}

fn vocabulary() -> HashMap<Box<str>, StrId> {
    (0..).zip(word::ALL).map(|(id, &text)| (text.into(), StrId(id))).collect()
}

impl Dictionary {
    pub fn new() -> Self {
        Dictionary {
            ids: vocabulary(),
            remembered_bytes: 0,
            next_id: word::RESERVED,
            pending: Vec::new(),
            pending_count: 0,
            over_limit: 0,
        }
    }

    #[inline]
    pub fn intern(&mut self, text: &str) -> StrId {
        match self.ids.get(text) {
            Some(&id) => id,
            None => self.add(text),
        }
    }

    fn add(&mut self, text: &str) -> StrId {
        if text.len() > limits::STRING_BYTES {
            self.over_limit += 1;
            let end = (0..=limits::STRING_BYTES).rfind(|&end| text.is_char_boundary(end));
            return self.intern(&text[..end.unwrap_or(0)]);
        }
        if self.next_id == limits::STRINGS {
            self.over_limit += 1;
            return word::UNKNOWN;
        }
        if self.remembered_bytes > REMEMBERED_BYTES {
            (self.ids, self.remembered_bytes) = (vocabulary(), 0);
        }
        let id = StrId(self.next_id);
        self.next_id += 1;
        self.ids.insert(text.into(), id);
        self.remembered_bytes += text.len() + ENTRY_BYTES;
        let masked = mask_secrets(text);
        // The mask may be longer than the secret.
        let stored = &masked.as_bytes()[..masked.len().min(limits::STRING_BYTES)];
        self.pending.extend((stored.len() as u32).to_le_bytes());
        self.pending.extend(stored);
        self.pending_count += 1;
        id
    }

    pub fn is_full(&self) -> bool {
        self.pending.len() >= FULL_BYTES || self.pending_count as usize >= limits::CHUNK_ROWS
    }

    /// A chunk of the strings added since the last call, if there are any.
    pub fn seal(&mut self, compression: Compression) -> Option<Vec<u8>> {
        let count = std::mem::take(&mut self.pending_count);
        let text = std::mem::take(&mut self.pending);
        (count > 0).then(|| {
            let mut body = (self.next_id - count).to_le_bytes().to_vec();
            body.extend((text.len() as u32).to_le_bytes());
            body.extend(codec::compress(&text, compression));
            Header::frame(Content::Strings, None, count as usize, (0, 0), &body)
        })
    }
}

/// Calls `each` with every id and string of a verified string chunk, with secrets masked.
pub fn decode_strings(
    header: &Header,
    body: &[u8],
    mut each: impl FnMut(StrId, &str),
) -> Result<(), Corrupt> {
    let mut fields = Fields(body);
    let (first, size) = (fields.u32()?, fields.u32()? as usize);
    let last = first.saturating_add(header.rows);
    if first < word::RESERVED || last > limits::STRINGS || size > limits::CHUNK_BYTES {
        return Err(Corrupt::Layout("its strings are over a limit"));
    }
    let text = codec::decompress(fields.0, size)?;
    let mut fields = Fields(&text);
    for id in first..last {
        let length = fields.u32()? as usize;
        if length > limits::STRING_BYTES {
            return Err(Corrupt::Layout("its strings are over a limit"));
        }
        each(StrId(id), &mask_secrets(&String::from_utf8_lossy(fields.bytes(length)?)));
    }
    Ok(())
}
