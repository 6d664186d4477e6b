//! Finds the stretches in which a GPU runs work about as fast as it can be launched.

use crate::analysis::work::Work;

/// Work is judged in groups of this many operations.
const GROUP: i64 = 32;
/// A group is launch-bound if it has a nanosecond of launch gaps for this many of work, or fewer.
const BUSY_PER_GAP: i64 = 3;

#[derive(Clone, Copy, Default)]
pub struct Stretch {
    pub start_ns: i64,
    pub end_ns: i64,
    pub count: i64,
    pub busy_ns: i64,
    pub gaps_ns: i64,
}

impl Stretch {
    #[inline]
    fn extend(&mut self, more: Stretch) {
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

#[derive(Default)]
pub struct Stretches {
    group: Stretch,
    current: Stretch,
    /// The stretch with the most time in gaps.
    pub worst: Stretch,
    /// The sum of them all.
    pub all: Stretch,
}

impl Stretches {
    /// Takes the next work, the busy time that it adds, and the launch gap before it.
    #[inline]
    pub fn add(&mut self, work: &Work, busy_ns: i64, gaps_ns: i64) {
        let Work { start_ns, end_ns, .. } = *work;
        self.group.extend(Stretch { start_ns, end_ns, count: 1, busy_ns, gaps_ns });
        if self.group.count < GROUP {
            return;
        }
        let group = std::mem::take(&mut self.group);
        if group.gaps_ns == 0 || group.gaps_ns * BUSY_PER_GAP < group.busy_ns {
            self.current = Stretch::default();
            return;
        }
        self.all.extend(group);
        self.current.extend(group);
        if self.current.gaps_ns > self.worst.gaps_ns {
            self.worst = self.current;
        }
    }
}
