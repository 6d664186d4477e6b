//! Varies the schedule of launches, so that the energy of kernels can be told apart.
//!
//! In a steady loop the power sensor sees the same mix of kernels in every reading. Random pauses
//! before launches change which kernels it happens to catch. The launching thread only waits:
//! the job's work and its order stay as they were.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpuscope_format::word;

use super::Source;
use crate::nvidia::callbacks::{CallbackData, Listener};
use crate::nvidia::calls;
use crate::runtime::os::{self, PerProcess, SECOND_NS};
use crate::runtime::output::Output;
use crate::runtime::queue;
use crate::runtime::writer::Drain;

/// A longer wait between launches is the job doing something else, and counts only as this.
const LONGEST_STEP_NS: i64 = 100_000_000;
/// Pacing starts after this much launching and this many launches, when the driver's queue has
/// filled and the host launches as fast as the GPU runs. A slow job starts after the longer time.
const WARM_UP_NS: (i64, i64) = (SECOND_NS, 5 * SECOND_NS);
const WARM_UP_LAUNCHES: i64 = 3000;
/// The job's own pace is averaged over about this many launches.
const PACE_LAUNCHES: i64 = 512;
/// The job is slowed by a new factor this often, so that the idle power shows too.
const SLICE_NS: i64 = 200_000_000;
const SLOWDOWN: (f64, f64) = (1.2, 4.0);
/// The chance of a pause before a launch.
const CHANCE: f64 = 0.4;
const LONGEST_PAUSE_NS: i64 = 50_000_000;
/// Sleeping is too coarse for pauses below this.
const SHORTEST_SLEEP_NS: i64 = 2_000_000;

static WANTED: AtomicBool = AtomicBool::new(false);
static SCHEDULE: PerProcess<Mutex<Schedule>> = PerProcess::new();

#[derive(Default)]
struct Schedule {
    budget_ns: i64,
    last_launch_ns: Option<i64>,
    launches: i64,
    /// Time spent launching: before pacing starts, and then since it started.
    spent_ns: i64,
    pace_ns: f64,
    /// When pacing started, in Unix time.
    started_ns: Option<i64>,
    reported: bool,
    next_slice_ns: i64,
    mean_pause_ns: f64,
    random: u64,
}

impl Schedule {
    /// A number between 0 and 1, from a linear congruential generator's high bits.
    fn uniform(&mut self) -> f64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((self.random >> 11) as f64 + 0.5) / (1u64 << 53) as f64
    }

    /// How long to wait before a launch at `now_ns`, or `None` once pacing is over.
    fn pause_ns(&mut self, now_ns: i64) -> Option<i64> {
        let since = self.last_launch_ns.replace(now_ns).map_or(0, |last| now_ns - last);
        let step = since.clamp(0, LONGEST_STEP_NS);
        self.spent_ns += step;
        if self.started_ns.is_none() {
            self.launches += 1;
            self.pace_ns += (step as f64 - self.pace_ns) / self.launches.min(PACE_LAUNCHES) as f64;
            let needed =
                if self.launches >= WARM_UP_LAUNCHES { WARM_UP_NS.0 } else { WARM_UP_NS.1 };
            if self.spent_ns >= needed {
                (self.started_ns, self.spent_ns) = (Some(now_ns), 0);
            }
            return Some(0);
        }
        if self.spent_ns >= self.budget_ns {
            return None;
        }
        if self.spent_ns >= self.next_slice_ns {
            self.next_slice_ns = self.spent_ns + SLICE_NS;
            let slowdown = SLOWDOWN.0 * (SLOWDOWN.1 / SLOWDOWN.0).powf(self.uniform());
            self.mean_pause_ns = self.pace_ns * slowdown / CHANCE;
        }
        let pause = if self.uniform() < CHANCE { -self.uniform().ln() } else { 0.0 };
        Some(((pause * self.mean_pause_ns) as i64).min(LONGEST_PAUSE_NS))
    }
}

pub struct Pacing(());

impl Pacing {
    pub fn start(seconds: f64) -> Pacing {
        let budget_ns = (seconds * SECOND_NS as f64) as i64;
        *os::lock(SCHEDULE.get()) = Schedule { budget_ns, random: 1, ..Schedule::default() };
        WANTED.store(true, Relaxed);
        Pacing(())
    }
}

impl Source for Pacing {
    fn drain(&self) -> Option<Drain> {
        Some(Box::new(|out, _| report(out)))
    }

    fn listener(&self) -> Option<Listener> {
        Some(Listener { wants: |_, name| calls::launches_kernel(name), called: delay_launch })
    }
}

fn delay_launch(_: u32, _: &str, data: &CallbackData) {
    if !data.call.is_entering() || !WANTED.load(Relaxed) || !queue::is_open() {
        return;
    }
    let pause_ns = os::lock(SCHEDULE.get()).pause_ns(os::now_ns());
    match pause_ns {
        None => WANTED.store(false, Relaxed),
        Some(ns @ SHORTEST_SLEEP_NS..) => std::thread::sleep(Duration::from_nanos(ns as u64)),
        Some(ns) => {
            let until_ns = os::monotonic_ns() + ns;
            while os::monotonic_ns() < until_ns {
                std::hint::spin_loop();
            }
        }
    }
}

fn report(out: &mut Output) {
    let mut schedule = os::lock(SCHEDULE.get());
    let Some(started_ns) = schedule.started_ns.filter(|_| !schedule.reported) else { return };
    schedule.reported = true;
    let seconds = schedule.budget_ns as f64 / SECOND_NS as f64;
    drop(schedule);
    out.metadata("paced_from_ns", &started_ns.to_string(), None, None);
    let message = format!(
        "--separate-energy delayed launches for up to {seconds} s, so the job ran slower then"
    );
    out.diagnostic(word::INFO, "paced", 1, &message);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time of each launch and the pause before it, for a job that launches every `step_ns`.
    fn run(step_ns: i64) -> Vec<(i64, i64)> {
        let mut schedule = Schedule { budget_ns: 4 * SECOND_NS, random: 1, ..Schedule::default() };
        let mut now_ns = 0;
        let launch = || {
            let pause_ns = schedule.pause_ns(now_ns)?;
            let launched = (now_ns, pause_ns);
            now_ns += step_ns + pause_ns;
            Some(launched)
        };
        std::iter::from_fn(launch).collect()
    }

    #[test]
    fn waits_for_the_job_to_settle_and_stops_at_its_budget() {
        for (step_ns, start_s) in [(80_000, 1.0), (5_000_000, 5.0)] {
            let launches = run(step_ns);
            let first = launches.iter().find(|launch| launch.1 > 0).unwrap().0 as f64 / 1e9;
            let last = launches.last().unwrap().0 as f64 / 1e9;
            assert!((first - start_s).abs() < 0.1, "{first}");
            assert!((last - start_s - 4.0).abs() < 0.1, "{last}");
            assert!(launches.iter().all(|launch| launch.1 <= LONGEST_PAUSE_NS));
        }
    }

    #[test]
    fn pauses_outlast_the_kernels_so_that_the_queue_drains() {
        let paced: Vec<_> = run(80_000).into_iter().filter(|l| l.0 > SECOND_NS).collect();
        let mean_ns = paced.iter().map(|launch| launch.1).sum::<i64>() / paced.len() as i64;
        assert!((120_000..240_000).contains(&mean_ns), "{mean_ns}");
    }
}
