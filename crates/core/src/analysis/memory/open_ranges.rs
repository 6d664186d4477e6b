//! The peak of some levels during each of many ranges, which may overlap in any way.

use std::collections::VecDeque;

/// Ranges with a `T` each, and `N` levels. An update costs the same however many are open.
pub(super) struct OpenRanges<T, const N: usize> {
    /// With their ends and serial numbers. The next to end is last.
    open: VecDeque<(i64, u64, T)>,
    /// That of the range that started last.
    serial: u64,
    /// For each level, its peak since the start of a range. The peaks fall as the serials rise.
    peaks: [Vec<(u64, i64)>; N],
}

impl<T, const N: usize> Default for OpenRanges<T, N> {
    fn default() -> Self {
        OpenRanges { open: VecDeque::new(), serial: 0, peaks: std::array::from_fn(|_| Vec::new()) }
    }
}

impl<T, const N: usize> OpenRanges<T, N> {
    /// Takes the highest levels since the last range started or ended. Call it before each.
    #[inline(always)]
    pub fn raise(&mut self, levels: [i64; N]) {
        for (peaks, level) in self.peaks.iter_mut().zip(levels) {
            while peaks.pop_if(|last| last.1 <= level).is_some() {}
            if peaks.last().is_none_or(|last| last.0 != self.serial) {
                peaks.push((self.serial, level));
            }
        }
    }

    #[inline(always)]
    pub fn enter(&mut self, end_ns: i64, range: T) {
        self.serial += 1;
        if self.open.is_empty() {
            self.peaks.iter_mut().for_each(Vec::clear);
        }
        if self.next_end().is_none_or(|next_ns| end_ns <= next_ns) {
            self.open.push_back((end_ns, self.serial, range));
        } else {
            let at = self.open.partition_point(|open| open.0 >= end_ns);
            self.open.insert(at, (end_ns, self.serial, range));
        }
    }

    #[inline(always)]
    pub fn next_end(&self) -> Option<i64> {
        self.open.back().map(|open| open.0)
    }

    /// Ends the next range, and gives its peaks. Of those that end together, the inner is first.
    #[inline(always)]
    pub fn leave(&mut self) -> Option<(T, [i64; N])> {
        let (_, serial, range) = self.open.pop_back()?;
        let peak = |peaks: &Vec<(u64, i64)>| match peaks[..] {
            [.., before, last] if before.0 < serial => last.1,
            _ => peaks[peaks.partition_point(|peak| peak.0 < serial)].1,
        };
        Some((range, self.peaks.each_ref().map(peak)))
    }
}
