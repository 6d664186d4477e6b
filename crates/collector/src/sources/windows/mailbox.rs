//! The file through which `gpuscope capture` reaches this process: `.TRACE.capture`.
//!
//! It has the trace's group and permissions. The two sides take turns to write its one line:
//! `where` gets `at STEP PACE_NS`, and `open STEP COUNT DURATION_NS` gets `on` and later `done`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use super::schedule::Capture;
use crate::runtime::destination::{beside, copy_access, create_like};

const LINE_BYTES: usize = 80;
const LONGEST_NS: i64 = 3_600_000_000_000;

pub enum Message {
    Where,
    Open(Capture),
}

pub struct Mailbox {
    trace: PathBuf,
    path: PathBuf,
    inode: u64,
}

impl Mailbox {
    pub fn create(trace: PathBuf) -> io::Result<Mailbox> {
        let path = beside(&trace, "capture");
        let inode = create_like(&path, &fs::metadata(&trace)?)?.metadata()?.ino();
        Ok(Mailbox { trace, path, inode })
    }

    /// Opened each time, since NFS shows another host's writes only then.
    fn open(&self) -> Option<File> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file =
            File::options().read(true).write(true).custom_flags(flags).open(&self.path).ok()?;
        let (own, trace) = (file.metadata().ok()?, fs::metadata(&self.trace).ok()?);
        let is_ours = own.ino() == self.inode && own.uid() == trace.uid();
        if is_ours && (own.mode() & 0o666, own.gid()) != (trace.mode() & 0o666, trace.gid()) {
            copy_access(&file, &trace);
        }
        is_ours.then_some(file)
    }

    pub fn read(&self) -> Option<Message> {
        let mut line = [0; LINE_BYTES];
        let length = self.open()?.read_at(&mut line, 0).ok()?;
        let words: Vec<_> = str::from_utf8(&line[..length]).ok()?.split_whitespace().collect();
        let number = |text: &str| text.parse().ok().filter(|it| (0..=LONGEST_NS).contains(it));
        match words[..] {
            ["where"] => Some(Message::Where),
            ["open", step, count, duration] => Some(Message::Open(Capture {
                step: number(step)?,
                count: number(count)?,
                duration_ns: number(duration)?,
            })),
            _ => None,
        }
    }

    pub fn write(&self, line: &str) {
        self.open().map(|file| file.write_all_at(format!("{line:LINE_BYTES$}").as_bytes(), 0));
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.open().map(|_| fs::remove_file(&self.path));
    }
}
