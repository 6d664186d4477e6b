//! The writer thread: it empties the queues, and seals chunks once a second.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpuscope_format::word;

use super::destination::Destination;
use super::options::{self, Mode, Options};
use super::output::Output;
use super::{os, queue};

const POLL: Duration = Duration::from_millis(50);
const SEAL_EVERY: Duration = Duration::from_secs(1);

/// What follows a round of the drains.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Routine,
    /// The process may be replaced, so no finished row should be held back.
    Checkpoint,
    /// The file ends.
    Last,
}

/// Turns a source's buffered events into rows. It runs many times a second.
pub type Drain = Box<dyn FnMut(&mut Output, Round) + Send>;

#[derive(Default)]
struct Requests {
    asked: AtomicU64,
    served: AtomicU64,
    finish: AtomicBool,
}

pub struct WriterThread {
    thread: JoinHandle<()>,
    requests: Arc<Requests>,
}

impl WriterThread {
    pub fn start(options: &Options, drains: Vec<Drain>) -> io::Result<WriterThread> {
        let rank = options::rank().map(|(rank, _)| rank);
        let destination = Destination::new(options, rank);
        let path = destination.path().to_owned();
        let mut out = Output::new(Box::new(destination), rank, options);
        if options.mode == Mode::InProcess {
            out.want_file();
        }
        describe_process(&mut out, options);
        let requests = Arc::new(Requests::default());
        let shared = Arc::clone(&requests);
        let thread = os::spawn("gpuscope-writer", move || {
            if let Err(error) = run(out, drains, &shared) {
                let path = path.display();
                os::warn(&format!("cannot write {path}: {error}. The job runs on unrecorded."));
            }
        })?;
        Ok(WriterThread { thread, requests })
    }

    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    /// Returns when all that was queued before is in the file.
    pub fn catch_up(&self) {
        let ticket = self.requests.asked.fetch_add(1, SeqCst) + 1;
        self.thread.thread().unpark();
        while self.requests.served.load(SeqCst) < ticket && !self.has_failed() {
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn finish(self) {
        self.requests.finish.store(true, SeqCst);
        self.thread.thread().unpark();
        let _ = self.thread.join();
    }
}

fn run(mut out: Output, mut drains: Vec<Drain>, requests: &Requests) -> io::Result<()> {
    let (mut sealed, mut warned): (Option<Instant>, bool) = (None, false);
    loop {
        let asked = requests.asked.load(SeqCst);
        let round = match requests.finish.load(SeqCst) {
            true => Round::Last,
            false if asked > requests.served.load(SeqCst) => Round::Checkpoint,
            false => Round::Routine,
        };
        queue::drain(&mut out);
        drains.iter_mut().for_each(|drain| drain(&mut out, round));
        let lost = queue::take_lost();
        if lost > 0 {
            let message = "records were dropped because the disk or the writer could not keep up";
            out.diagnostic(word::WARNING, "queue-full", lost as i64, message);
            if !std::mem::replace(&mut warned, true) {
                os::warn(&format!("{message}. The trace counts them, and the job runs on."));
            }
        }
        if round == Round::Last {
            return out.finish();
        }
        // The first seal comes at once, so that even a job that is killed early leaves a trace.
        if round == Round::Checkpoint || sealed.is_none_or(|at| at.elapsed() >= SEAL_EVERY) {
            sealed = out.has_file().then(Instant::now);
            out.seal()?;
            requests.served.store(asked, SeqCst);
        }
        thread::park_timeout(POLL);
    }
}

fn describe_process(out: &mut Output, options: &Options) {
    let arguments = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let arguments = String::from_utf8_lossy(&arguments);
    // The quotes show where a value ends, so that a secret with spaces in it is masked whole.
    let quoted = |word: &str| match word.contains(char::is_whitespace) {
        true => format!("'{}'", word.replace('\'', r#"'"'"'"#)),
        false => word.into(),
    };
    let own =
        || arguments.trim_end_matches('\0').split('\0').map(quoted).collect::<Vec<_>>().join(" ");
    let command = options.raw("command").map_or_else(own, |text| text.to_string_lossy().into());
    let world_size = options::rank().and_then(|(_, size)| size).map(|size| size.to_string());
    let of_launcher = [("run_id", options.get("run_id")), ("world_size", world_size)];
    for (key, value) in [
        ("source", "gpuscope".into()),
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("host", os::host_name()),
        ("pid", std::process::id().to_string()),
        ("command", command),
        ("clock", "unix".into()),
        ("unix_ns", os::now_ns().to_string()),
        ("monotonic_ns", os::monotonic_ns().to_string()),
    ]
    .into_iter()
    .chain(of_launcher.into_iter().filter_map(|(key, value)| Some((key, value?))))
    {
        out.metadata(key, &value, None, None);
    }
}
