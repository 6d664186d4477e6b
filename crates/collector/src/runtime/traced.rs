//! The windows in which a continuous recording traces. Any other recording traces all the time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use gpuscope_format::schema::{coverage, ranges};

use super::os::{self, PerProcess};
use super::window::Window;

/// No row arrives so late that its window has been forgotten.
const REMEMBERED: usize = 1 << 10;

struct Traced {
    /// When launches began to be traced, and when they ceased to be.
    start_ns: i64,
    end_ns: i64,
    /// The part whose work has been added, and that has no row in `coverage` yet.
    covered: coverage::Row,
}

static IS_CONTINUOUS: AtomicBool = AtomicBool::new(false);
static IS_OPEN: AtomicBool = AtomicBool::new(false);
static IS_STEADY: AtomicBool = AtomicBool::new(false);
static WINDOWS: PerProcess<Mutex<VecDeque<Traced>>> = PerProcess::new();

fn windows() -> MutexGuard<'static, VecDeque<Traced>> {
    os::lock(WINDOWS.get())
}

/// A recording starts.
pub fn reset(is_continuous: bool) {
    windows().clear();
    IS_OPEN.store(false, Relaxed);
    IS_STEADY.store(false, Relaxed);
    IS_CONTINUOUS.store(is_continuous, Relaxed);
}

#[inline]
pub fn is_continuous() -> bool {
    IS_CONTINUOUS.load(Relaxed)
}

pub fn is_between() -> bool {
    is_continuous() && !IS_OPEN.load(Relaxed)
}

/// Whether the first windows are over, and the next ones far apart.
pub fn is_steady() -> bool {
    IS_STEADY.load(Relaxed)
}

pub fn set_steady(is_steady: bool) {
    IS_STEADY.store(is_steady, Relaxed);
}

pub fn open() {
    let (mut windows, start_ns) = (windows(), os::now_ns());
    if windows.len() == REMEMBERED {
        windows.pop_front();
    }
    let covered = coverage::Row { start_ns, end_ns: start_ns };
    windows.push_back(Traced { start_ns, end_ns: i64::MAX, covered });
    IS_OPEN.store(true, Relaxed);
}

pub fn close() {
    windows().back_mut().into_iter().for_each(|window| window.end_ns = os::now_ns());
    IS_OPEN.store(false, Relaxed);
}

/// The last window that had opened by this time.
pub fn latest(time_ns: i64) -> Option<Window> {
    let windows = windows();
    let &Traced { start_ns, end_ns, .. } = windows.iter().rfind(|it| it.start_ns <= time_ns)?;
    Some(Window { start_ns, end_ns })
}

/// Whether a span of the host's time was traced from start to end.
#[inline]
pub fn holds(start_ns: i64, end_ns: i64) -> bool {
    !is_continuous() || latest(start_ns).is_some_and(|window| end_ns <= window.end_ns)
}

/// The operators of a graph are described as it is captured, which may be between windows.
pub fn keeps_range(row: &ranges::Row) -> bool {
    row.sampled == Some(true) || holds(row.start_ns, row.end_ns)
}

/// All the work that was launched up to this time has been added.
pub fn cover_to(time_ns: i64) {
    for Traced { end_ns, covered, .. } in windows().iter_mut() {
        covered.end_ns = covered.end_ns.max(time_ns.min(*end_ns));
    }
}

/// A window's work may end after the window has closed.
pub fn cover_work(end_ns: i64) {
    if let Some(window) = windows().iter_mut().rfind(|window| window.start_ns <= end_ns) {
        window.covered.end_ns = window.covered.end_ns.max(end_ns);
    }
}

pub fn take_coverage() -> Vec<coverage::Row> {
    let take = |Traced { covered, .. }: &mut Traced| {
        let start_ns = std::mem::replace(&mut covered.start_ns, covered.end_ns);
        (start_ns < covered.end_ns).then_some(coverage::Row { start_ns, ..*covered })
    };
    windows().iter_mut().filter_map(take).collect()
}

/// Whether the window that was open at this time has closed, and is all in the file.
pub fn is_written(time_ns: i64) -> bool {
    let is_whole = |window: &Traced| window.covered.start_ns >= window.end_ns;
    windows().iter().rfind(|window| window.start_ns <= time_ns).is_none_or(is_whole)
}
