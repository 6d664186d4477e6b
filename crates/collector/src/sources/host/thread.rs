//! What the kernel knows of one thread, and the rows that its samples make.

use gpuscope_format::schema::host_samples;

use super::perf::Ring;
use super::{PERIOD_NS, State};
use crate::runtime::os::{self, SECOND_NS};
use crate::runtime::peek::SharedFile;
use crate::stacks::StackId;

/// A run of samples is cut at this length, so that a kill loses little.
const LONGEST_ROW_NS: i64 = SECOND_NS / 2;
/// A sample stands for no longer than this. The process may have been stopped.
const LONGEST_SAMPLE_NS: i64 = SECOND_NS / 5;
/// Running in the kernel counts as I/O if it moved this much.
const IO_BYTES: i64 = 64 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Sample {
    pub state: Option<State>,
    pub stack: Option<StackId>,
    /// The thread that holds the GIL, and its stack.
    pub gil: Option<(i64, Option<StackId>)>,
}

/// A line of `/proc/PID/task/TID/syscall`.
pub struct SystemCall {
    number: i64,
    pub first_argument: usize,
    pub stack_pointer: usize,
    pub instruction: usize,
}

impl SystemCall {
    fn parse(text: &str) -> Option<SystemCall> {
        let mut fields = text.split_whitespace();
        let number = fields.next()?.parse().ok()?;
        let mut words = fields.map(|field| usize::from_str_radix(field.get(2..)?, 16).ok());
        let (instruction, stack_pointer) = (words.next_back()??, words.next_back()??);
        let first_argument = words.next().flatten().unwrap_or(0);
        Some(SystemCall { number, first_argument, stack_pointer, instruction })
    }

    pub fn is_futex(&self) -> bool {
        self.number == libc::SYS_futex
    }

    pub fn state(&self) -> State {
        use libc::*;
        #[allow(non_upper_case_globals)]
        match self.number {
            SYS_nanosleep | SYS_clock_nanosleep => State::Sleep,
            // That is how Python 3.10 sleeps.
            SYS_pselect6 if self.first_argument == 0 => State::Sleep,
            #[cfg(target_arch = "x86_64")]
            SYS_select if self.first_argument == 0 => State::Sleep,
            #[cfg(target_arch = "x86_64")]
            SYS_select | SYS_poll | SYS_epoll_wait | SYS_open | SYS_stat | SYS_rename
            | SYS_unlink | SYS_mkdir => State::Io,
            SYS_read | SYS_write | SYS_pread64 | SYS_pwrite64 | SYS_readv | SYS_writev
            | SYS_fsync | SYS_fdatasync | SYS_msync | SYS_openat | SYS_close | SYS_newfstatat
            | SYS_statx | SYS_getdents64 | SYS_flock | SYS_connect | SYS_accept | SYS_accept4
            | SYS_recvfrom | SYS_recvmsg | SYS_sendto | SYS_sendmsg | SYS_pselect6 | SYS_ppoll
            | SYS_epoll_pwait => State::Io,
            _ => State::Blocked,
        }
    }
}

/// Totals since the thread began.
#[derive(Clone, Copy, Default, PartialEq)]
struct Usage {
    ran_ns: i64,
    /// The time spent waiting for a core.
    waited_ns: i64,
    slices: i64,
    kernel_ns: i64,
    io_bytes: i64,
}

struct Run {
    start_ns: i64,
    end_ns: i64,
    sample: Sample,
    /// At its start and its end.
    usage: [Usage; 2],
}

pub struct Thread {
    pub id: i64,
    /// When it was last seen to call CUDA.
    pub active_ns: i64,
    pub ring: Option<Ring>,
    /// `syscall`, `schedstat` and `io`.
    files: [Option<SharedFile>; 3],
    last: Option<(i64, Sample, Usage)>,
    /// Time that it waited for a core, and that no sample has been charged for.
    waited_ns: i64,
    run: Option<Run>,
}

fn numbers(text: &str) -> impl Iterator<Item = i64> {
    text.split_whitespace().filter_map(|field| field.parse().ok())
}

impl Thread {
    pub fn open(id: i64) -> Thread {
        let open = |name| SharedFile::open(&format!("/proc/self/task/{id}/{name}"));
        let files = ["syscall", "schedstat", "io"].map(open);
        Thread { id, active_ns: 0, ring: None, files, last: None, waited_ns: 0, run: None }
    }

    /// One of its clocks: 0 counts all its time on a core, and 1 that in user code.
    fn clock_ns(&self, which: i32) -> i64 {
        os::clock_ns((!(self.id as i32) << 3) | 4 | which)
    }

    pub fn is_alive(&self) -> bool {
        // SAFETY: signal 0 is never sent. It only asks whether the thread exists.
        unsafe { libc::syscall(libc::SYS_tgkill, i64::from(std::process::id()), self.id, 0) == 0 }
    }

    fn text<'a>(&self, file: usize, buffer: &'a mut [u8]) -> &'a str {
        self.files[file].as_ref().and_then(|file| file.text(buffer)).unwrap_or_default()
    }

    /// Takes a sample. `look` is given the thread's state, and its system call if it is blocked.
    pub fn sample(
        &mut self,
        now_ns: i64,
        rows: &mut Vec<(host_samples::Row, Option<State>)>,
        look: impl FnOnce(&mut Thread, Option<State>, Option<SystemCall>) -> Sample,
    ) {
        let mut buffer = [0; 256];
        let mut usage = self.last.map(|last| last.2).unwrap_or_default();
        let fields = [&mut usage.ran_ns, &mut usage.waited_ns, &mut usage.slices];
        fields.into_iter().zip(numbers(self.text(1, &mut buffer))).for_each(|(to, n)| *to = n);
        let asleep = self.last.filter(|(_, sample, before)| {
            let blocked = matches!(sample.state, Some(State::Sleep | State::Io | State::Blocked));
            blocked && *before == usage && usage.slices > 0
        });
        let sample = match asleep {
            Some((_, sample, _)) => sample,
            None => {
                let text = self.text(0, &mut buffer);
                let call = SystemCall::parse(text);
                let running = text.starts_with("running").then_some(State::Running);
                let sample = look(self, call.as_ref().map(SystemCall::state).or(running), call);
                usage.io_bytes = numbers(self.text(2, &mut buffer)).take(2).sum();
                usage.kernel_ns = self.clock_ns(0) - self.clock_ns(1);
                sample
            }
        };
        let Some((start_ns, mut earlier, before)) = self.last.replace((now_ns, sample, usage))
        else {
            return;
        };
        let end_ns = now_ns.min(start_ns + LONGEST_SAMPLE_NS);
        let (length_ns, mut waited_ns) = (end_ns - start_ns, usage.waited_ns - before.waited_ns);
        // A container's CPU quota stops this thread too, and the kernel does not count it as waiting.
        let ran = [earlier.state, sample.state] == [Some(State::Running); 2] && usage.slices > 0;
        if ran && length_ns > 4 * PERIOD_NS {
            waited_ns = waited_ns.max(length_ns - (usage.ran_ns - before.ran_ns));
        }
        // The kernel counts a wait once it is over, so it is charged to the samples that follow.
        self.waited_ns = (self.waited_ns + waited_ns).min(LONGEST_SAMPLE_NS);
        if earlier.state == Some(State::Running) && 2 * self.waited_ns > length_ns {
            (earlier.state, self.waited_ns) = (Some(State::Runnable), self.waited_ns - length_ns);
        } else if earlier.state != Some(State::Running) && earlier.state == sample.state {
            self.waited_ns = 0;
        }
        let continues = |run: &&mut Run| {
            (run.sample, run.end_ns) == (earlier, start_ns)
                && end_ns - run.start_ns < LONGEST_ROW_NS
        };
        match self.run.as_mut().filter(continues) {
            Some(run) => (run.end_ns, run.usage[1]) = (end_ns, usage),
            None => {
                self.end_run(rows);
                self.run = Some(Run { start_ns, end_ns, sample: earlier, usage: [before, usage] });
            }
        }
    }

    pub fn end_run(&mut self, rows: &mut Vec<(host_samples::Row, Option<State>)>) {
        let Some(Run { start_ns, end_ns, sample, usage: [from, to] }) = self.run.take() else {
            return;
        };
        // A thread that reads or writes the page cache never blocks.
        let copied = sample.state == Some(State::Running)
            && to.io_bytes - from.io_bytes >= IO_BYTES
            && 2 * (to.kernel_ns - from.kernel_ns) >= end_ns - start_ns;
        let row = host_samples::Row {
            start_ns,
            end_ns,
            thread: self.id,
            state: None,
            stack: sample.stack.map(i64::from),
            gil_thread: sample.gil.map(|holder| holder.0),
            gil_stack: sample.gil.and_then(|holder| holder.1).map(i64::from),
        };
        rows.push((row, if copied { Some(State::Io) } else { sample.state }));
    }
}
