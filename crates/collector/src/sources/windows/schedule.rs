//! When a continuous recording traces.
//!
//! Ranks do not talk to each other. They agree because each rule rests on the number of a step,
//! on the pace of several steps, or on the time of day.

use std::collections::VecDeque;

use gpuscope_format::schema::progress;

use crate::runtime::os::SECOND_NS;

const WINDOW_STEPS: i64 = 4;
/// Windows open after these steps, and then after each multiple of `EVERY`.
const FIRST: [i64; 3] = [4, 16, 64];
const EVERY: i64 = 512;
/// A window ends with a restart of CUPTI, which takes time and leaks memory. So each such part of
/// the day has at most one routine window, or one at slow steps.
const ROUTINE_SLOT_NS: i64 = 600 * SECOND_NS;
const SLOW_SLOT_NS: i64 = 30 * SECOND_NS;
/// Steps have turned slow if the median of so many is this much over the usual one.
const BLOCK: usize = 8;
const SLOW_RATIO: f64 = 1.25;
const STEPS_BETWEEN_SLOW: i64 = 256;
/// With no step for this long, and for this many usual steps, windows go by the clock.
const SILENCE: (i64, i64) = (2 * SECOND_NS, 5);
const TIMED_NS: i64 = SECOND_NS;
/// The pause between those doubles each time, from the first of these to the second.
const INTERVALS_NS: (i64, i64) = (4 * SECOND_NS, 128 * SECOND_NS);
/// A window whose steps do not come is closed this long after they should have.
const PATIENCE_NS: i64 = 10 * SECOND_NS;
/// A capture whose first step has not come by then begins in the middle of one.
const CAPTURE_DELAY_NS: i64 = SECOND_NS;

/// What `gpuscope capture` asks for: `count` steps after `step`, or if that is 0, a length of time.
#[derive(Clone, Copy)]
pub struct Capture {
    pub step: i64,
    pub count: i64,
    pub duration_ns: i64,
}

#[derive(Clone, Copy)]
struct Plan {
    last_step: Option<i64>,
    until_ns: i64,
    is_capture: bool,
}

#[derive(Default)]
pub struct Schedule {
    every: Option<i64>,
    /// The marks so far, the time of the latest, and since when there has been none.
    pub step: i64,
    marked_ns: i64,
    quiet_ns: i64,
    /// The lengths of the latest steps, and the last step that was traced.
    lengths_ns: VecDeque<i64>,
    traced_step: i64,
    usual_ns: Option<f64>,
    slot: Option<i64>,
    /// The step and the slot of the last window at slow steps.
    slow: Option<(i64, i64)>,
    timed_due_ns: i64,
    interval_ns: i64,
    /// With the time by which it begins.
    capture: Option<(Capture, i64)>,
    plan: Option<Plan>,
    row: progress::Row,
}

impl Schedule {
    pub fn new(now_ns: i64, every: Option<i64>) -> Schedule {
        let row = progress::Row { start_ns: now_ns, ..Default::default() };
        let every = every.map(|steps| steps.max(1));
        Schedule { every, quiet_ns: now_ns, interval_ns: INTERVALS_NS.0, row, ..Default::default() }
    }

    pub fn is_tracing(&self) -> bool {
        self.plan.is_some()
    }

    pub fn is_steady(&self) -> bool {
        self.step >= FIRST[2] + WINDOW_STEPS
    }

    /// Whether a capture is yet to begin, and whether one is under way.
    pub fn capture_state(&self) -> (bool, bool) {
        (self.capture.is_some(), self.plan.is_some_and(|plan| plan.is_capture))
    }

    /// The median of the latest steps, or 0.
    pub fn pace_ns(&self) -> i64 {
        let mut lengths_ns = Vec::from(self.lengths_ns.clone());
        lengths_ns.sort_unstable();
        lengths_ns.get(lengths_ns.len() / 2).copied().unwrap_or(0)
    }

    pub fn is_silent(&self, now_ns: i64) -> bool {
        now_ns - self.quiet_ns > SILENCE.0 && now_ns - self.quiet_ns > SILENCE.1 * self.pace_ns()
    }

    fn plan_steps(&mut self, now_ns: i64, last_step: i64, is_capture: bool) {
        let expected_ns = self.pace_ns().saturating_mul(last_step - self.step);
        let until_ns = expected_ns.saturating_mul(3).saturating_add(now_ns + PATIENCE_NS);
        self.plan = Some(Plan { last_step: Some(last_step), until_ns, is_capture });
    }

    /// A step is about to end. A window that went by the clock does not hold all of it.
    pub fn steps_resume(&mut self) {
        self.plan.take_if(|plan| plan.last_step.is_none() && !plan.is_capture);
    }

    /// One step has ended, and the next begins.
    pub fn mark(&mut self, now_ns: i64) {
        if self.step > 0 {
            let length_ns = (now_ns - self.marked_ns).max(0);
            self.row.count += 1;
            self.row.total_ns += length_ns;
            self.row.max_ns = self.row.max_ns.max(Some(length_ns));
            if self.lengths_ns.len() == BLOCK {
                self.lengths_ns.pop_front();
            }
            self.lengths_ns.push_back(length_ns);
        }
        (self.step, self.marked_ns, self.quiet_ns) = (self.step + 1, now_ns, now_ns);
        let (step, slot) = (self.step, now_ns / ROUTINE_SLOT_NS);
        if self.plan.is_some() {
            self.traced_step = step;
        }
        self.steps_resume();
        self.plan.take_if(|plan| plan.last_step.is_some_and(|last| step >= last));
        let is_routine = match self.every {
            Some(every) => step % every == 0,
            None if step % EVERY == 0 => self.slot.replace(slot) != Some(slot),
            None => FIRST.contains(&step),
        };
        if (self.has_turned_slow(now_ns / SLOW_SLOT_NS) || is_routine) && self.plan.is_none() {
            self.plan_steps(now_ns, step + WINDOW_STEPS, false);
        }
        if self.capture.is_some_and(|(capture, _)| step >= capture.step) {
            self.begin_capture(now_ns);
        }
    }

    /// The collector has held the job up, which is no part of its step.
    pub fn leave_out(&mut self, stalled_ns: i64) {
        self.marked_ns += stalled_ns;
    }

    fn has_turned_slow(&mut self, slot: i64) -> bool {
        if self.step % BLOCK as i64 != 0 || self.step - self.traced_step.max(1) < BLOCK as i64 {
            return false;
        }
        let pace_ns = self.pace_ns() as f64;
        let usual_ns = self.usual_ns.get_or_insert(pace_ns);
        if pace_ns <= SLOW_RATIO * *usual_ns {
            *usual_ns += (pace_ns - *usual_ns) / 4.0;
            return false;
        }
        let has_budget =
            self.slow.is_none_or(|last| self.step - last.0 >= STEPS_BETWEEN_SLOW && last.1 != slot);
        if has_budget {
            (*usual_ns, self.slow) = (pace_ns, Some((self.step, slot)));
        }
        has_budget
    }

    pub fn ask(&mut self, now_ns: i64, capture: Capture) {
        self.capture = Some((capture, now_ns + CAPTURE_DELAY_NS * capture.count.min(1)));
    }

    fn begin_capture(&mut self, now_ns: i64) {
        let Some((Capture { step, count, duration_ns }, _)) = self.capture.take() else { return };
        let until_ns = now_ns + duration_ns;
        match count {
            0 => self.plan = Some(Plan { last_step: None, until_ns, is_capture: true }),
            _ => self.plan_steps(now_ns, (step + count).max(self.step + 1), true),
        }
        if let Some(plan) = &mut self.plan {
            plan.until_ns = plan.until_ns.min(until_ns + 2 * duration_ns + PATIENCE_NS);
        }
    }

    /// `was_stopped` says that the whole process has stood still, which is no stall of the job's.
    pub fn poll(&mut self, now_ns: i64, was_stopped: bool) {
        if was_stopped {
            self.quiet_ns = now_ns;
        }
        self.plan.take_if(|plan| now_ns >= plan.until_ns);
        if self.capture.is_some_and(|(_, latest_ns)| now_ns >= latest_ns) {
            self.begin_capture(now_ns);
        }
        if self.plan.is_none() && now_ns >= self.timed_due_ns && self.is_silent(now_ns) {
            let until_ns = now_ns + TIMED_NS;
            self.plan = Some(Plan { last_step: None, until_ns, is_capture: false });
            self.timed_due_ns = (until_ns / self.interval_ns + 1) * self.interval_ns;
            self.interval_ns = (2 * self.interval_ns).min(INTERVALS_NS.1);
        }
    }

    /// The steps that have ended since the last row, if that is at least `period_ns` old.
    pub fn take_row(&mut self, now_ns: i64, period_ns: i64) -> Option<progress::Row> {
        let next = progress::Row { start_ns: now_ns, ..Default::default() };
        (now_ns - self.row.start_ns >= period_ns).then(|| progress::Row {
            end_ns: now_ns,
            step: self.step,
            ..std::mem::replace(&mut self.row, next)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps after which windows open, and the share of all steps that they hold.
    fn windows(start_ns: i64, steps: i64, length_ns: impl Fn(i64) -> i64) -> (Vec<i64>, f64) {
        let (mut schedule, mut now_ns) = (Schedule::new(start_ns, None), start_ns);
        let (mut opened, mut traced) = (Vec::new(), 0);
        for step in 1..=steps {
            now_ns += length_ns(step);
            let was_tracing = schedule.is_tracing();
            schedule.mark(now_ns);
            traced += i64::from(was_tracing);
            opened.extend((schedule.is_tracing() && !was_tracing).then_some(step));
        }
        (opened, traced as f64 / steps as f64)
    }

    #[test]
    fn ranks_agree_and_keep_to_the_budget_at_any_pace() {
        for pace_ns in [100_000, 30_000_000, 5 * SECOND_NS] {
            let noisy = |seed: i64| move |step: i64| pace_ns + pace_ns / 50 * ((step + seed) % 5);
            let (first, share) = windows(SECOND_NS, 100_000, noisy(0));
            assert_eq!(first, windows(SECOND_NS + 1000, 100_000, noisy(2)).0);
            assert!(first.starts_with(&[4, 16, 64, 512]) && share < 0.01, "{share}");
        }
    }

    #[test]
    fn a_lasting_slowdown_opens_one_window_and_a_slow_step_opens_none() {
        let slower = |step| if step > 300 { 15_000_000 } else { 10_000_000 };
        assert_eq!(windows(0, 500, slower).0, [4, 16, 64, 304]);
        let spiky = |step| if step % 10 == 0 { SECOND_NS } else { 10_000_000 };
        assert_eq!(windows(0, 500, spiky).0, FIRST);
    }

    #[test]
    fn a_job_with_no_steps_is_traced_by_the_clock() {
        let mut schedule = Schedule::new(0, None);
        let is_traced = |tick: &i64| {
            schedule.poll(tick * SECOND_NS / 10, false);
            schedule.is_tracing()
        };
        let traced: Vec<i64> = (0..360_000).filter(is_traced).collect();
        assert!(traced[0] < 30 && (2_000..3_600).contains(&traced.len()), "{}", traced.len());
    }
}
