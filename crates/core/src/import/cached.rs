//! Slow imports, kept in the cache so that the next command on the same file starts at once.
//!
//! An entry is the import as a native trace, then its rank and its time offset, then a hash of all that.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use gpuscope_format::{Cell, Source as Bytes};
use xxhash_rust::xxh3::Xxh3;

use super::source::ByteReader;
use crate::cache::{Cache, Key};
use crate::sink::Scratch;
use crate::{Control, Part};

const FIELD_BYTES: u64 = 8;

/// What an import of this file is kept under. A pipe has no key.
pub fn key(path: &Path) -> Option<Key> {
    // A file in an archive is named as in job.zip/rank0.json.
    let stored = path.ancestors().find(|path| path.exists())?;
    let file = stored.is_file().then(|| File::open(stored).ok())??;
    Some(Key::of(("import", path, Key::of_file(&file).ok()?)))
}

fn hash(content: impl Read) -> io::Result<u64> {
    let mut hasher = Xxh3::new();
    io::copy(&mut io::BufReader::with_capacity(1 << 18, content), &mut hasher)?;
    Ok(hasher.finish())
}

pub fn store(key: Key, scratch: &Scratch, control: &Control) -> Option<()> {
    let (cache, size) = (Cache::find()?, scratch.bytes.size().ok()?);
    let defaults =
        [scratch.default_rank.to_cell(), scratch.time_offset_ns].map(i64::to_le_bytes).concat();
    let entry = || ByteReader::new(scratch.bytes.clone(), size, control).chain(&defaults[..]);
    let checksum = hash(entry()).ok()?.to_le_bytes();
    cache.store(key, io::BufReader::with_capacity(1 << 20, entry().chain(&checksum[..])), size);
    Some(())
}

pub fn recall(key: Key, name: &Path, control: &Control) -> Option<Part> {
    let file: Arc<dyn Bytes> = Arc::new(Cache::find()?.open(key)?);
    let size = file.size().ok()?.checked_sub(3 * FIELD_BYTES)?;
    let mut fields = [[0; FIELD_BYTES as usize]; 3];
    file.read_at(size, fields.as_flattened_mut()).ok()?;
    let [rank, time_offset_ns, checksum] = fields.map(i64::from_le_bytes);
    if hash(ByteReader::new(file.clone(), size + 2 * FIELD_BYTES, control)).ok()? != checksum as u64
    {
        return None;
    }
    let bytes = Arc::new(ByteReader::new(file, size, control));
    Scratch { bytes, default_rank: Cell::from_cell(rank), time_offset_ns }
        .into_part(name.into())
        .ok()
}
