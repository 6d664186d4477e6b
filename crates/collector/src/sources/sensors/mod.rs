//! The thread that reads the sensors, from before the first kernel until after the last.

mod board;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpuscope_format::schema::devices;

use super::{Lifetime, Source};
use crate::nvidia::driver::{Device, Driver, USED, is_used, mark_used};
use crate::nvidia::nvml::Nvml;
use crate::runtime::between::is_near_window;
use crate::runtime::options::{Mode, Options};
use crate::runtime::os::{self, SECOND_NS};
use crate::runtime::window::Window;
use crate::runtime::{log, queue};
pub use board::Board;

/// NVML's values change this often.
const PERIOD: Duration = Duration::from_millis(100);
const PERIOD_NS: i64 = PERIOD.as_nanos() as i64;
/// In periods: how often to read the slow sensors, a GPU that the job has not used so far, and
/// anything between the windows of a continuous recording.
const SLOW_EVERY: u64 = 5;
const STANDBY_EVERY: u64 = 10;
const BETWEEN_EVERY: u64 = 20;

/// Dropping it takes the last readings.
pub struct Sensors {
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
}

impl Sensors {
    /// Returns after the first readings, so that they precede the job's first kernel. Unless
    /// kernels are `traced`, a GPU counts as used once the job has a context on it.
    pub fn start(options: &Options, traced: bool) -> io::Result<Sensors> {
        let mut sampler = Sampler::new(options, traced);
        sampler.read(0);
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = os::spawn("gpuscope-sensor", move || sampler.run(&stopped))?;
        Ok(Sensors { thread: Some(thread), stop })
    }
}

impl Source for Sensors {
    /// The last records may be the first sign that a GPU was used.
    fn lifetime(&self) -> Lifetime {
        Lifetime::LastRecord
    }
}

impl Drop for Sensors {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

struct Sampler {
    window: Window,
    /// The driver to ask which GPUs are used, where no other source tells.
    driver: Option<&'static Driver>,
    /// The devices that the job can see, once that is known, and whether each is in the trace yet.
    devices: Option<Vec<(Device, bool)>>,
    boards: Vec<Board>,
    activity: bool,
    /// What to say, once, if the job uses a GPU that has no board.
    warning: Option<String>,
}

impl Sampler {
    fn new(options: &Options, traced: bool) -> Sampler {
        let sensors_only = options.mode == Mode::SensorsOnly;
        USED.store(if sensors_only { u64::MAX } else { 0 }, Relaxed);
        // With no kernels to show when the GPU rests, the second before the job has to.
        let lead_ns = if sensors_only { SECOND_NS } else { 0 };
        let since_ns = (os::now_ns() - lead_ns).max(options.window.start_ns);
        let nvml = Nvml::load();
        if let Some(version) = nvml.as_ref().ok().and_then(|nvml| nvml.driver_version()) {
            queue::submit(0, move |out| out.metadata("driver_version", &version, None, None));
        }
        let gpus = nvml.as_ref().map(|nvml| nvml.gpus()).unwrap_or_default();
        let boards: Vec<_> = gpus.into_iter().map(|gpu| Board::new(gpu, since_ns)).collect();
        let devices = sensors_only.then(|| visible(&boards, options.get("devices")));
        let mut warning = nvml.err().or(Some("NVML does not show the job's GPU".into()));
        if let Some(why) = warning.take_if(|_| devices.as_ref().is_some_and(Vec::is_empty)) {
            warn(&why);
        }
        let driver = (!traced && !sensors_only).then(Driver::get).flatten();
        let activity = options.raw("activity").is_some();
        Sampler { window: options.window, driver, devices, boards, activity, warning }
    }

    fn run(mut self, stop: &AtomicBool) {
        let mut next = Instant::now();
        for turn in 1.. {
            next = (next + PERIOD).max(Instant::now());
            while !stop.load(Relaxed) && Instant::now() < next {
                thread::park_timeout(next.saturating_duration_since(Instant::now()));
            }
            if self.devices.is_none() {
                let devices = Driver::get().and_then(Driver::devices);
                self.devices =
                    devices.map(|all| all.into_iter().map(|device| (device, false)).collect());
            }
            for (Device { row, .. }, _) in self.devices.iter().flatten() {
                if self.driver.is_some_and(|driver| driver.is_active(row.device)) {
                    mark_used(row.device as u32);
                }
            }
            if stop.load(Relaxed) || os::now_ns() > self.window.end_ns {
                break;
            }
            self.read(turn);
            self.send();
        }
        self.read_last();
        // Past `--duration`, the first sign that a GPU was used may be yet to come.
        while !stop.load(Relaxed) {
            thread::park();
        }
        self.send();
    }

    /// Whether the job uses a board, or has no other to use. `None` if it cannot see it.
    fn status(&self, board: &Board) -> Option<bool> {
        let Some(devices) = &self.devices else { return Some(false) };
        let on_board =
            devices.iter().filter(|(device, _)| device.uuid.as_ref() == Some(&board.gpu.uuid));
        on_board.map(|(device, _)| is_used(device.row.device) || devices.len() == 1).max()
    }

    fn read(&mut self, turn: u64) {
        let lead_ns = self.window.start_ns - os::now_ns();
        let is_due = is_near_window(os::now_ns()) || turn.is_multiple_of(BETWEEN_EVERY);
        if lead_ns > 2 * PERIOD_NS || !is_due {
            return;
        }
        for index in 0..self.boards.len() {
            let Some(in_use) = self.status(&self.boards[index]) else { continue };
            if in_use || lead_ns > 0 || turn.is_multiple_of(STANDBY_EVERY) {
                self.boards[index].read_fast();
                if self.activity {
                    self.boards[index].read_activity();
                }
                if turn.is_multiple_of(SLOW_EVERY) {
                    self.boards[index].read_slow();
                }
            }
        }
    }

    /// The counter and the samples trail the load by up to a period.
    fn read_last(&mut self) {
        let ended = os::now_ns() > self.window.end_ns;
        let boards = std::mem::take(&mut self.boards).into_iter();
        self.boards =
            boards.filter(|board| self.status(board).is_some_and(|used| used || ended)).collect();
        if !self.boards.is_empty() && (ended || USED.load(Relaxed) != 0) {
            if !ended {
                thread::sleep(PERIOD + PERIOD / 10);
            }
            for board in &mut self.boards {
                board.read_fast();
                board.read_slow();
            }
        }
    }

    fn send(&mut self) {
        for (device, listed) in
            self.devices.iter_mut().flatten().filter(|(d, _)| is_used(d.row.device))
        {
            let board =
                self.boards.iter_mut().find(|board| device.uuid.as_ref() == Some(&board.gpu.uuid));
            if !std::mem::replace(listed, true) {
                let mut device = device.clone();
                device.row.power_limit_w =
                    board.as_ref().and_then(|board| board.gpu.power_limit_w());
                let is_mig = board.as_ref().is_some_and(|board| board.gpu.is_mig());
                queue::submit(0, move |out| {
                    if is_mig {
                        out.metadata("mig", "1", Some(device.row.device), None);
                    }
                    let [name, uuid] = [device.name, device.uuid].map(|it| Some(out.intern(&it?)));
                    out.push(devices::Row { name, uuid, ..device.row });
                });
                if let Some(why) = self.warning.take_if(|_| board.is_none()) {
                    warn(&why);
                }
            }
            if let Some(board) = board {
                board.send(device.row.device);
            }
        }
    }
}

fn warn(why: &str) {
    log::warn("no-sensors", format!("power and energy are not recorded: {why}"));
}

/// The GPUs that the launcher lists by NVML's numbers or by UUID, or else all of them.
fn visible(boards: &[Board], list: Option<String>) -> Vec<(Device, bool)> {
    let named = |name: &str| {
        let is_it = |board: &&Board| {
            name.parse() == Ok(board.gpu.index)
                || name.len() > 4 && board.gpu.uuid.starts_with(name)
        };
        boards.iter().find(is_it)
    };
    let chosen: Vec<_> = match list {
        // As in CUDA, a name that is not known ends the list.
        Some(list) => list.split(',').map(str::trim).map_while(named).collect(),
        None => boards.iter().collect(),
    };
    let describe = |(board, device): (&Board, i64)| {
        let memory_bytes = board.gpu.memory_bytes().map(|[total, ..]| total as i64);
        let row = devices::Row { device, memory_bytes, ..Default::default() };
        (Device { row, name: board.gpu.name(), uuid: Some(board.gpu.uuid.clone()) }, false)
    };
    chosen.into_iter().zip(0..).map(describe).collect()
}
