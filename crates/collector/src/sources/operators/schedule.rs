//! When a default recording describes operators: in short windows, and while graphs are captured.

use std::mem;

use foldhash::HashSet;
use gpuscope_format::word;

use crate::runtime::os::SECOND_NS;
use crate::runtime::{log, traced};

/// The budget, in operators: so many at the start, and so many more each second. One costs about
/// 2 µs, so the second figure is 0.3% of the time.
const FIRST_BUDGET: i64 = 50_000;
const BUDGET_PER_SECOND: i64 = 1_500;
/// A window ends here even if its step has not.
const MAX_WINDOW: i64 = 250_000;
/// Operators inside captures count against the budget only beyond this.
const CAPTURE_BUDGET: i64 = 4_000_000;
/// The pause between windows grows fourfold each time, from the first of these to the second.
const INTERVALS_NS: (i64, i64) = (SECOND_NS / 4, 600 * SECOND_NS);
/// A loop with no optimizer is described until it is this many times as long as its new part.
const REPEATS: i64 = 3;
/// Without modules, one layer looks like the next, so a window has at least so many calls.
const CALLS_WITHOUT_MODULES: i64 = 2_000;
/// Ends a window in which optimizers step with no backward pass between them.
const MAX_MARKS: u32 = 16;

#[derive(Default)]
struct Window {
    operators: i64,
    /// Calls of operators from Python, and their count at the latest one from a new site.
    calls: i64,
    calls_until_new: i64,
    sites: HashSet<u64>,
    has_modules: bool,
    has_backward: bool,
    marks: u32,
    steps: u32,
}

#[derive(Default)]
pub struct Schedule {
    start_ns: i64,
    window: Option<Window>,
    closed_ns: i64,
    due_ns: i64,
    interval_ns: i64,
    spent: i64,
    /// The ends of the latest optimizer steps, the newest last.
    marks_ns: Vec<i64>,
    /// Whether one of them has been recorded.
    has_marks: bool,
    captures: u32,
    captured: i64,
}

impl Schedule {
    pub fn new(start_ns: i64) -> Schedule {
        Schedule { start_ns, due_ns: start_ns, interval_ns: INTERVALS_NS.0, ..Schedule::default() }
    }

    pub fn is_describing(&self) -> bool {
        self.window.is_some() || self.captures > 0
    }

    fn has_budget(&self, now_ns: i64) -> bool {
        self.spent < FIRST_BUDGET + (now_ns - self.start_ns) / (SECOND_NS / BUDGET_PER_SECOND)
    }

    /// Whether another optimizer step is to be expected.
    fn is_training(&self, now_ns: i64) -> bool {
        let longest_ns = self.marks_ns.windows(2).map(|pair| pair[1] - pair[0]).max();
        longest_ns.zip(self.marks_ns.last()).is_some_and(|(gap, last)| now_ns - last < 3 * gap)
    }

    fn open_if_due(&mut self, now_ns: i64) {
        let is_due = now_ns >= self.due_ns && !traced::is_between();
        if self.window.is_none() && is_due && self.has_budget(now_ns) {
            self.window = Some(Window::default());
        }
    }

    fn close(&mut self, now_ns: i64) {
        (self.window, self.closed_ns, self.due_ns) = (None, now_ns, now_ns + self.interval_ns);
        self.interval_ns = (4 * self.interval_ns).min(INTERVALS_NS.1);
    }

    /// `new_work_ns` is the latest start of a kernel unlike all before it.
    pub fn poll(&mut self, now_ns: i64, new_work_ns: i64) {
        if self.window.is_some() && traced::is_between() {
            self.close(now_ns);
        }
        if new_work_ns > self.closed_ns {
            self.due_ns = self.due_ns.min(now_ns.max(self.start_ns));
        }
        if !self.is_training(now_ns) {
            self.open_if_due(now_ns);
        }
    }

    /// An optimizer has finished a step. A window has two, since a job may train two models in
    /// turn, and since the first may have begun before the window did.
    pub fn mark(&mut self, now_ns: i64) {
        if self.marks_ns.is_empty() {
            self.marks_ns.push(self.start_ns);
        }
        self.marks_ns.push(now_ns);
        self.marks_ns.drain(..self.marks_ns.len().saturating_sub(5));
        let is_recorded = now_ns >= self.start_ns && !traced::is_between();
        let is_first = is_recorded && !mem::replace(&mut self.has_marks, true);
        let Some(window) = &mut self.window else {
            // Start-up may have spent the budget, with no whole step to show for it.
            self.window = is_first.then(Window::default);
            return self.open_if_due(now_ns);
        };
        window.marks += 1;
        window.steps += u32::from(mem::take(&mut window.has_backward));
        if window.steps == 2 || window.marks == MAX_MARKS || traced::is_between() {
            self.close(now_ns);
        }
    }

    /// Python calls an operator, from outside any other.
    pub fn call(&mut self, now_ns: i64, site: u64, is_in_module: bool) {
        let Some(window) = &mut self.window else { return };
        window.calls += 1;
        window.has_modules |= is_in_module;
        if window.sites.insert(site) {
            window.calls_until_new = window.calls;
        }
        let repeats = window.calls > REPEATS * window.calls_until_new
            && (window.has_modules || window.calls > CALLS_WITHOUT_MODULES);
        if window.operators > MAX_WINDOW || (repeats && !self.is_training(now_ns)) {
            self.close(now_ns);
        }
    }

    pub fn count_operator(&mut self, is_backward: bool) {
        self.captured += i64::from(self.captures > 0);
        self.spent += i64::from(self.captures == 0 || self.captured > CAPTURE_BUDGET);
        if let Some(window) = &mut self.window {
            window.operators += 1;
            window.has_backward |= is_backward;
        }
    }

    pub fn begin_capture(&mut self, now_ns: i64) {
        if self.captured > CAPTURE_BUDGET && !self.has_budget(now_ns) {
            let message = "Graphs have no operators, because the job captures so many that \
                           describing them all would slow it. --operators describes them.";
            log::note(word::INFO, "captures-skipped", 1, message.into());
        } else if now_ns >= self.start_ns {
            self.captures += 1;
        }
    }

    pub fn end_capture(&mut self) {
        self.captures = self.captures.saturating_sub(1);
    }
}
