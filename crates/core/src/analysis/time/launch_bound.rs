//! Finds the windows in which a GPU runs work about as fast as it can be launched.

use crate::analysis::pass;
use crate::model::Work;
use crate::{Frame, Result, Trace};

/// Work is judged in groups of this many operations.
const GROUP: i64 = 32;
/// A group is launch-bound if it has a nanosecond of launch gaps for this many of work, or fewer.
const BUSY_PER_GAP: i64 = 3;

#[derive(Clone, Copy, Default)]
struct Totals {
    start_ns: i64,
    end_ns: i64,
    count: i64,
    busy_ns: i64,
    gaps_ns: i64,
}

impl Totals {
    #[inline]
    fn extend(&mut self, more: Totals) {
        if self.count == 0 {
            *self = more;
            return;
        }
        self.end_ns = self.end_ns.max(more.end_ns);
        self.count += more.count;
        self.busy_ns += more.busy_ns;
        self.gaps_ns += more.gaps_ns;
    }
}

#[derive(Clone, Default)]
pub(super) struct LaunchBound {
    group: Totals,
    current: Totals,
    /// The window with the most time in gaps.
    worst: Totals,
    /// The sum of them all.
    all: Totals,
    /// That of the last work.
    correlation: Option<i64>,
}

impl LaunchBound {
    /// Takes the next work, the busy time that it adds, and the launch gap before it.
    #[inline]
    pub fn add(&mut self, work: &Work, busy_ns: i64, gaps_ns: i64) {
        let Work { start_ns, end_ns, correlation, .. } = *work;
        // The kernels of a graph have one call, so the host has no part in the gaps between them.
        let last = std::mem::replace(&mut self.correlation, correlation);
        let gaps_ns =
            if last.is_some_and(|id| id > 0) && last == correlation { 0 } else { gaps_ns };
        self.group.extend(Totals { start_ns, end_ns, count: 1, busy_ns, gaps_ns });
        if self.group.count == GROUP {
            self.judge();
        }
    }

    fn judge(&mut self) {
        let group = std::mem::take(&mut self.group);
        if group.gaps_ns == 0 || group.gaps_ns * BUSY_PER_GAP < group.busy_ns {
            self.current = Totals::default();
            return;
        }
        self.all.extend(group);
        self.current.extend(group);
        if self.current.gaps_ns > self.worst.gaps_ns {
            self.worst = self.current;
        }
    }
}

/// A row for each GPU with launch-bound windows in its steady state: their sums, and the span of the worst.
pub fn launch_bound(trace: &Trace) -> Result<Frame> {
    let ranks = pass::ranks(trace)?;
    let finished = |(rank, gpu): (i64, &super::Gpu)| {
        let mut found = gpu.launch_bound.clone();
        if found.group.count >= GROUP / 4 {
            found.judge();
        }
        (rank, gpu.device, found)
    };
    let each = pass::gpus(&ranks).map(finished);
    let rows: Vec<_> = each.filter(|row| row.2.all.count > 0).collect();
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("device", |row| row.1)
        .cells("count", |row| row.2.all.count)
        .cells("busy_ns", |row| row.2.all.busy_ns)
        .cells("idle_ns", |row| row.2.all.gaps_ns)
        .cells("start_ns", |row| row.2.worst.start_ns)
        .cells("end_ns", |row| row.2.worst.end_ns)
        .done())
}
