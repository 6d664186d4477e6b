//! The file of this process, made when there is first something to put in it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::keep::Keep;
use super::options::Options;
use super::os::{self, PerProcess};

/// Bytes held back before they are written without a `flush`.
const PENDING_BYTES: usize = 1 << 20;

static CLAIMED: PerProcess<Mutex<Option<PathBuf>>> = PerProcess::new();

/// The file that this recording writes, once it has one.
pub fn claimed() -> Option<PathBuf> {
    os::lock(CLAIMED.get()).clone()
}

/// A hidden file beside a trace: `.trace.bin.SUFFIX`.
pub fn beside(trace: &Path, suffix: &str) -> PathBuf {
    let name = trace.file_name().unwrap_or_default().as_bytes();
    trace.with_file_name(OsStr::from_bytes(&[b".", name, b".", suffix.as_bytes()].concat()))
}

/// Makes a file anew, for those who may use the file that `like` describes.
pub fn create_like(path: &Path, like: &fs::Metadata) -> io::Result<File> {
    fs::remove_file(path).ok();
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    copy_access(&file, like);
    file.try_clone()
}

/// If the group cannot be given, the file stays its owner's alone.
pub fn copy_access(file: &File, like: &fs::Metadata) {
    let has_group = fchown(file, None, Some(like.gid())).is_ok();
    let mode = like.mode() & if has_group { 0o666 } else { 0o600 };
    file.set_permissions(fs::Permissions::from_mode(mode)).ok();
}

pub struct Destination {
    path: PathBuf,
    /// The launcher's list of the earlier trace's files, where it was told to replace them.
    replace: Option<PathBuf>,
    permissions: u32,
    /// With its device and inode.
    file: Option<(File, (u64, u64))>,
    pending: Vec<u8>,
    keep: Option<Keep>,
}

impl Destination {
    pub fn new(options: &Options, rank: Option<i64>) -> Self {
        *os::lock(CLAIMED.get()) = None;
        let pattern = options.raw("output").unwrap_or_default();
        Destination {
            path: expand(pattern, &os::host_name(), std::process::id(), rank.unwrap_or(0)),
            replace: options.raw("replace").map(PathBuf::from),
            permissions: options.get("permissions").unwrap_or(0o666),
            file: None,
            pending: Vec::new(),
            keep: Keep::new(options),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Write for Destination {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend(bytes);
        if self.pending.len() > PENDING_BYTES {
            self.flush()?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let (file, opened) = match &mut self.file {
            Some(open) => open,
            None => {
                self.replace.as_deref().map_or(Ok(()), remove_listed)?;
                // The copy's number is at least 3, so a job with no stdout cannot print into it.
                let (file, path) = claim(&self.path, self.permissions)?;
                let file = file.try_clone()?;
                *os::lock(CLAIMED.get()) = Some(path);
                let opened = identity(&file)?;
                self.file.insert((file, opened))
            }
        };
        // A job that closes every descriptor may since have opened a file of its own as ours.
        if identity(file).ok() != Some(*opened) {
            std::mem::forget(self.file.take());
            return Err(io::Error::other("the job closed it"));
        }
        let pending = std::mem::take(&mut self.pending);
        if let Some(keep) = &mut self.keep
            && let Some(smaller) = keep.make_room(file, &pending, &self.path)?
        {
            (*opened, *file) = (identity(&smaller)?, smaller);
            return Ok(());
        }
        file.write_all(&pending)
    }
}

pub fn identity(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|found| (found.dev(), found.ino()))
}

/// Removes the files in a list, each ended by a zero. The first process of the run to get here
/// empties the list, so that no later one removes the new trace.
fn remove_listed(list: &Path) -> io::Result<()> {
    let unless_absent = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    };
    let mut file = match File::options().read(true).write(true).open(list) {
        Ok(file) => file,
        Err(error) => return unless_absent(error),
    };
    // Some cluster file systems have no locks.
    file.lock().ok();
    let mut names = Vec::new();
    file.read_to_end(&mut names)?;
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let path = Path::new(OsStr::from_bytes(name));
        fs::remove_file(path).or_else(unless_absent)?;
        let parts = path.parent().filter(|folder| folder.extension() == Some("parts".as_ref()));
        parts.map(fs::remove_dir);
    }
    file.set_len(0)?;
    // A child that the job forked meanwhile would keep the lock past the close.
    file.unlock().ok();
    fs::remove_file(list).or_else(unless_absent)
}

/// The first process takes `path`, and the others write into `path.parts/`.
fn claim(path: &Path, permissions: u32) -> io::Result<(File, PathBuf)> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Ok((File::options().write(true).open(path)?, path.into()));
    }
    let mut parts = path.as_os_str().to_owned();
    parts.push(".parts");
    let stem = format!("{}-{}", os::host_name(), std::process::id());
    // An id recurs after `exec`, and across containers with one host name.
    let names = (0..).map(|turn| match turn {
        0 => format!("{stem}.bin"),
        _ => format!("{stem}-{turn}.bin"),
    });
    let mut candidates = names.map(|name| Path::new(&parts).join(name));
    let mut candidate = path.to_owned();
    loop {
        fs::create_dir_all(candidate.parent().unwrap_or(Path::new("")))?;
        match File::options().write(true).create_new(true).mode(permissions).open(&candidate) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                candidate = candidates.next().ok_or(error)?;
            }
            result => return Ok((result?, candidate)),
        }
    }
}

fn expand(pattern: &OsStr, host: &str, pid: u32, rank: i64) -> PathBuf {
    let (mut path, mut rest) = (Vec::new(), pattern.as_bytes());
    while let [first, ..] = rest {
        let (text, length) = match rest {
            [b'%', b'h', ..] => (host.as_bytes().to_vec(), 2),
            [b'%', b'p', ..] => (pid.to_string().into_bytes(), 2),
            [b'%', b'r', ..] => (rank.to_string().into_bytes(), 2),
            [b'%', b'%', ..] => (vec![b'%'], 2),
            _ => (vec![*first], 1),
        };
        path.extend(text);
        rest = &rest[length..];
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_expand_once() {
        let path = expand("%h/%r-%p %%p 5%.bin%".as_ref(), "%r", 12, 3);
        assert_eq!(path, Path::new("%r/3-12 %p 5%.bin%"));
    }
}
