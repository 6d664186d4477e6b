//! The span of time that `--delay` and `--duration` select.

use foldhash::HashMap;
use gpuscope_format::schema::memory_events::Row;
use gpuscope_format::word;

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub start_ns: i64,
    pub end_ns: i64,
}

impl Window {
    pub fn contains(self, time_ns: i64) -> bool {
        (self.start_ns..=self.end_ns).contains(&time_ns)
    }
}

/// Memory events from before the window, folded down to what is still held when it opens.
/// Without those, every peak would lack the model's weights.
#[derive(Default)]
pub struct LiveBlocks {
    rows: Vec<Row>,
    kept: usize,
}

impl LiveBlocks {
    pub fn push(&mut self, row: Row) {
        self.rows.push(row);
        if self.rows.len() > 2 * self.kept + (1 << 14) {
            self.cancel_pairs();
        }
    }

    /// The events that rebuild the state, in their order.
    pub fn take(&mut self) -> impl Iterator<Item = Row> + use<> {
        self.cancel_pairs();
        let rows = std::mem::take(self).rows;
        rows.into_iter().filter(|row| ![word::FREE, word::SEGMENT_FREE].contains(&row.action))
    }

    /// The same, with the frees of what was allocated earlier.
    pub fn take_changes(&mut self) -> Vec<Row> {
        if !self.rows.is_empty() {
            self.cancel_pairs();
        }
        std::mem::take(self).rows
    }

    /// Removes each allocation that has been freed. A free with no allocation stays for now,
    /// because CUPTI delivers the records of different threads out of order.
    fn cancel_pairs(&mut self) {
        self.rows.sort_by_key(|row| row.time_ns);
        let mut keep = vec![true; self.rows.len()];
        let mut live = HashMap::default();
        for (index, row) in self.rows.iter().enumerate() {
            let key = |action| (action, row.layer, row.device, row.address);
            let (opened, closed) = match row.action {
                word::ALLOC | word::SEGMENT_ALLOC | word::FREE_REQUESTED => {
                    (Some(key(row.action)), None)
                }
                word::POOL_RESIZE => {
                    let pool = (row.action, row.layer, row.device, row.pool);
                    if let Some(earlier) = live.insert(pool, index) {
                        keep[earlier] = false;
                    }
                    continue;
                }
                word::FREE => {
                    if let Some(request) = live.remove(&key(word::FREE_REQUESTED)) {
                        keep[request] = false;
                    }
                    (None, Some(key(word::ALLOC)))
                }
                word::SEGMENT_FREE => (None, Some(key(word::SEGMENT_ALLOC))),
                word::OOM => {
                    keep[index] = false;
                    continue;
                }
                _ => continue,
            };
            live.extend(opened.map(|key| (key, index)));
            if let Some(earlier) = closed.and_then(|key| live.remove(&key)) {
                (keep[earlier], keep[index]) = (false, false);
            }
        }
        let mut keep = keep.into_iter();
        self.rows.retain(|_| keep.next().unwrap_or(true));
        self.kept = self.rows.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_live_blocks_are_carried_and_memory_stays_bounded() {
        let row = |time_ns, action, address| Row {
            time_ns,
            action,
            address: Some(address),
            ..Default::default()
        };
        let mut carried = LiveBlocks::default();
        carried.push(row(0, word::ALLOC, 1));
        for step in 1..100_000 {
            // The free arrives first, as it may from another thread.
            carried.push(row(2 * step + 1, word::FREE, 2));
            carried.push(row(2 * step, word::ALLOC, 2));
            assert!(carried.rows.len() < 20_000);
        }
        carried.push(row(300_000, word::ALLOC, 2));
        carried.push(row(300_001, word::FREE, 9));
        assert_eq!(
            carried.take().collect::<Vec<_>>(),
            [row(0, word::ALLOC, 1), row(300_000, word::ALLOC, 2)]
        );
    }
}
