//! The part of a trace that is looked at.

/// A span of time that includes its start and not its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub start_ns: i64,
    pub end_ns: i64,
}

impl Window {
    pub const ALL: Window = Window { start_ns: i64::MIN, end_ns: i64::MAX };

    pub fn new(start_ns: Option<i64>, end_ns: Option<i64>) -> Self {
        Window { start_ns: start_ns.unwrap_or(i64::MIN), end_ns: end_ns.unwrap_or(i64::MAX) }
    }

    /// Whether an event lies in the window, at least in part. An instant has `start == end`.
    #[inline]
    pub fn overlaps(self, start: i64, end: i64) -> bool {
        start < self.end_ns && (end > self.start_ns || start >= self.start_ns)
    }

    pub fn intersect(self, other: Window) -> Window {
        Window {
            start_ns: self.start_ns.max(other.start_ns),
            end_ns: self.end_ns.min(other.end_ns),
        }
    }

    /// Everything up to this window's end, for analyses whose state comes from earlier events.
    pub fn with_history(self) -> Window {
        Window { start_ns: i64::MIN, ..self }
    }

    /// This window, and `margin_ns` more on each side.
    pub fn widened(self, margin_ns: i64) -> Window {
        let start_ns = self.start_ns.saturating_sub(margin_ns);
        Window { start_ns, end_ns: self.end_ns.saturating_add(margin_ns) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Selection {
    pub window: Window,
    pub ranks: Option<Vec<i64>>,
    /// Rows whose device is unknown are kept.
    pub devices: Option<Vec<i64>>,
}

impl Selection {
    pub const ALL: Selection = Selection { window: Window::ALL, ranks: None, devices: None };

    pub fn has_rank(&self, rank: i64) -> bool {
        self.ranks.as_ref().is_none_or(|ranks| ranks.contains(&rank))
    }

    pub fn has_device(&self, device: Option<i64>) -> bool {
        self.devices.as_ref().zip(device).is_none_or(|(all, device)| all.contains(&device))
    }

    pub(super) fn intersect(&self, other: Selection) -> Selection {
        let both = |mine: &Option<Vec<i64>>, theirs: Option<Vec<i64>>| match (mine, theirs) {
            (Some(mine), Some(theirs)) => {
                Some(theirs.into_iter().filter(|n| mine.contains(n)).collect())
            }
            (mine, theirs) => theirs.or_else(|| mine.clone()),
        };
        Selection {
            window: self.window.intersect(other.window),
            ranks: both(&self.ranks, other.ranks),
            devices: both(&self.devices, other.devices),
        }
    }
}
