//! Results kept between runs, in a folder of the user's own.
//!
//! Nothing here can fail the work: an entry that is absent, damaged or cannot be written is a
//! miss. Entries appear by renaming, so any number of processes can share the folder.

use std::fs::{self, DirBuilder, File};
use std::hash::Hash;
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

/// Home folders on clusters have small quotas. The entries used longest ago make room.
const FOLDER_BYTES: u64 = 1 << 30;
/// An entry counts as at least this large, which also limits how many there are.
const LEAST_ENTRY_BYTES: u64 = 64 << 10;
const SUFFIX: &str = ".gpuscope-cache";

static BUILD: OnceLock<Key> = OnceLock::new();
static LEAST_MS: AtomicU64 = AtomicU64::new(0);
/// Bytes written since the folder was last trimmed. The first write of a process trims it.
static WRITTEN: AtomicU64 = AtomicU64::new(FOLDER_BYTES);

/// Turns the cache on. `build` must differ between any two builds that may give other results.
pub fn enable(build: &str, least_ms: u64) {
    BUILD.get_or_init(|| Key::of(build));
    LEAST_MS.store(least_ms, Relaxed);
}

/// Quick work is not worth a file.
pub fn worth_keeping(took: Duration) -> bool {
    took >= Duration::from_millis(LEAST_MS.load(Relaxed))
}

/// A hash of everything that a result depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u128);

impl Key {
    pub fn of(value: impl Hash) -> Key {
        let mut hasher = Xxh3::new();
        value.hash(&mut hasher);
        Key(hasher.digest128())
    }

    /// Changes when the file does: unlike its mtime, its ctime cannot be set back.
    pub fn of_file(file: &File) -> io::Result<Key> {
        let m = file.metadata()?;
        Ok(Key::of((m.ino(), m.len(), m.mtime(), m.mtime_nsec(), m.ctime(), m.ctime_nsec())))
    }
}

pub struct Cache {
    folder: PathBuf,
    build: Key,
}

impl Cache {
    /// The cache, unless it is off.
    pub fn find() -> Option<Cache> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        if variable("GPUSCOPE_NO_CACHE").is_some_and(|value| value != "0") {
            return None;
        }
        let home = || Some(PathBuf::from(variable("HOME")?).join(".cache"));
        let usual =
            || Some(variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(home)?.join("gpuscope"));
        let folder = variable("GPUSCOPE_CACHE_DIR").map(PathBuf::from).or_else(usual)?;
        Some(Cache { folder, build: *BUILD.get()? })
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(format!("{:032x}{SUFFIX}", Key::of((self.build, key)).0))
    }

    /// An entry that checks itself, as a trace file does.
    pub fn open(&self, key: Key) -> Option<File> {
        let file = File::open(self.path(key)).ok()?;
        // Only for the order of eviction: a read-only cache still serves.
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    /// Keeps `bytes` bytes from `content`, unless they would crowd out everything else.
    pub fn store(&self, key: Key, mut content: impl Read, bytes: u64) {
        let mut write = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            // With the same suffix, a file that a killed process left is evicted in its turn.
            let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.folder)?;
            io::copy(&mut content, &mut file)?;
            file.flush()?;
            file.persist(self.path(key))?;
            let bytes = bytes.max(LEAST_ENTRY_BYTES);
            if WRITTEN.fetch_add(bytes, Relaxed) + bytes > FOLDER_BYTES / 16 {
                WRITTEN.store(0, Relaxed);
                self.trim(FOLDER_BYTES)?;
            }
            Ok(())
        };
        if bytes <= FOLDER_BYTES / 2 {
            let _ = write();
        }
    }

    pub fn get(&self, key: Key) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(key)?.take(FOLDER_BYTES).read_to_end(&mut bytes).ok()?;
        let checksum = bytes.split_off(bytes.len().checked_sub(8)?);
        (checksum == xxh3_64(&bytes).to_le_bytes()).then_some(bytes)
    }

    pub fn put(&self, key: Key, bytes: &[u8]) {
        let checksum = xxh3_64(bytes).to_le_bytes();
        self.store(key, bytes.chain(&checksum[..]), bytes.len() as u64);
    }

    fn trim(&self, most_bytes: u64) -> io::Result<()> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(&self.folder)?.flatten() {
            if entry.file_name().to_string_lossy().ends_with(SUFFIX)
                && let Ok(found) = entry.metadata()
            {
                entries.push((found.modified()?, found.len().max(LEAST_ENTRY_BYTES), entry.path()));
            }
        }
        entries.sort();
        let mut kept = 0;
        for (_, bytes, path) in entries.into_iter().rev() {
            kept += bytes;
            if kept > most_bytes {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trimming_drops_the_entries_used_longest_ago_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into(), build: Key(0) };
        fs::write(folder.path().join("notes.txt"), "mine").unwrap();
        for n in 0..4 {
            cache.put(Key(n), b"value");
            let then = SystemTime::UNIX_EPOCH + Duration::from_secs(n as u64);
            File::open(cache.path(Key(n))).unwrap().set_modified(then).unwrap();
        }
        assert_eq!(cache.get(Key(0)).unwrap(), b"value");
        cache.trim(2 * LEAST_ENTRY_BYTES).unwrap();
        assert_eq!([0, 1, 2, 3].map(|n| cache.get(Key(n)).is_some()), [true, false, false, true]);
        assert!(folder.path().join("notes.txt").exists());
    }
}
