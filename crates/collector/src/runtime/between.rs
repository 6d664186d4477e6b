//! What a continuous recording keeps of the rows from between its windows.

use std::collections::VecDeque;
use std::io::Write;

use foldhash::HashMap;
use gpuscope_format::schema::{collective_calls, memory_events};
use gpuscope_format::{StrId, Writer, word};

use super::os::{self, SECOND_NS};
use super::traced;
use super::window::LiveBlocks;

/// How often the net changes of memory are written.
const MEMORY_NS: i64 = 60 * SECOND_NS;
/// A window's work, and the sensors' response to it, last about this much longer than the window.
pub const LAG_NS: i64 = SECOND_NS / 2;
/// The latest collectives are written once none has followed for this long, as in a hang.
const STILL_NS: i64 = SECOND_NS;
const MOST_CALLS: usize = 1 << 10;

/// A layer and a device.
type Pool = (Option<StrId>, Option<i64>);

#[derive(Default)]
pub struct Between {
    changes: LiveBlocks,
    changes_written_ns: i64,
    /// The start of the last window before those changes.
    changes_after_ns: Option<i64>,
    /// The allocated and reserved bytes, and then their peaks.
    levels: HashMap<Pool, [[i64; 2]; 2]>,
    /// The latest ones, and whether each has been written.
    calls: VecDeque<(collective_calls::Row, bool)>,
}

/// Whether the sensors still show a window's work. Without windows, they always do.
pub fn is_near_window(time_ns: i64) -> bool {
    !traced::is_continuous()
        || traced::latest(time_ns).is_some_and(|it| time_ns - LAG_NS <= it.end_ns)
}

impl Between {
    pub fn add_call(&mut self, row: collective_calls::Row) {
        if self.calls.len() == MOST_CALLS {
            self.calls.pop_front();
        }
        self.calls.push_back((row, false));
    }

    /// A block that comes and goes between windows leaves no row. All that is live has its rows
    /// in a window, and when an allocation fails.
    pub fn add_memory(&mut self, row: memory_events::Row, writer: &mut Writer<impl Write>) {
        let [levels, peaks] = self.levels.entry((row.layer, row.device)).or_default();
        let size = row.size_bytes.unwrap_or(0);
        match row.action {
            word::ALLOC => levels[0] = levels[0].saturating_add(size),
            word::FREE => levels[0] = (levels[0] - size).max(0),
            word::SEGMENT_ALLOC | word::SEGMENT_MAP => levels[1] = levels[1].saturating_add(size),
            word::SEGMENT_FREE | word::SEGMENT_UNMAP => levels[1] = (levels[1] - size).max(0),
            _ => {}
        }
        *peaks = [0, 1].map(|level| peaks[level].max(levels[level]));
        let window = traced::latest(row.time_ns);
        let is_kept = row.action == word::OOM || window.is_some_and(|it| it.contains(row.time_ns));
        let after_ns = window.map(|it| it.start_ns).max(self.changes_after_ns);
        if std::mem::replace(&mut self.changes_after_ns, after_ns) != after_ns || is_kept {
            self.changes.take_changes().into_iter().for_each(|row| writer.push(row));
        }
        if is_kept { writer.push(row) } else { self.changes.push(row) }
    }

    /// The peaks of the fullest pool since the last call. Without pools, they are the driver's.
    pub fn take_peaks(&mut self) -> [Option<i64>; 2] {
        let on_gpus = self.levels.iter_mut().filter(|(key, _)| key.0 != Some(word::HOST));
        let taken = on_gpus.map(|(key, [levels, peaks])| {
            (key.0 != Some(word::DRIVER), std::mem::replace(peaks, *levels))
        });
        let Some((_, [allocated, reserved])) = taken.max() else { return [None; 2] };
        [Some(allocated), Some(reserved.max(allocated))]
    }

    /// Writes what a kill should not lose.
    pub fn seal(&mut self, writer: &mut Writer<impl Write>, is_last: bool) {
        let now_ns = os::now_ns();
        if is_last || now_ns - self.changes_written_ns >= MEMORY_NS {
            self.changes.take_changes().into_iter().for_each(|row| writer.push(row));
            self.changes_written_ns = now_ns;
        }
        let is_still = self.calls.back().is_some_and(|last| now_ns - last.0.time_ns >= STILL_NS);
        let mut seen = foldhash::HashSet::default();
        for (row, is_written) in self.calls.iter_mut().rev() {
            let is_wanted = seen.insert(row.communicator) || is_still || is_last;
            if is_wanted && !std::mem::replace(is_written, true) {
                writer.push(*row);
            }
        }
    }
}
