//! Block sizes for PyTorch's history, which holds only the sizes that were asked for.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::settings::Settings;

/// Follows one device's history, in memory bounded by its live blocks and segments.
///
/// A block is its request, rounded, except in a fixed segment of the large pool, where it also
/// takes a remainder too small to split off. So expandable segments need not be reported.
#[derive(Debug, Default)]
pub struct Sizer {
    settings: Settings,
    /// The ends of the fixed segments, by address.
    segments: BTreeMap<u64, u64>,
    /// Sizes by address. Only large blocks bound a remainder, so only they are kept in order.
    large: BTreeMap<u64, u64>,
    small: HashMap<u64, u64>,
}

impl Sizer {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Applies to later requests: a job may change its settings as it runs.
    pub fn set_settings(&mut self, settings: Settings) {
        self.settings = settings;
    }

    /// For a `segment_alloc` entry, or a fixed segment that is older than the history.
    pub fn segment_alloc(&mut self, address: u64, size: u64) {
        self.segments.insert(address, address.saturating_add(size));
    }

    pub fn segment_free(&mut self, address: u64) {
        self.segments.remove(&address);
    }

    /// For an `alloc` entry. Returns the block's size.
    pub fn alloc(&mut self, address: u64, requested: u64) -> u64 {
        let mut size = self.settings.round(requested);
        if !Settings::is_small(size)
            && let Some(end) = self.end_of_gap(address)
        {
            size = self.settings.taken(size, end - address);
        }
        self.adopt(address, size);
        size
    }

    /// For a live block whose size is known, such as one that is older than the history.
    pub fn adopt(&mut self, address: u64, size: u64) {
        if Settings::is_small(size) {
            self.small.insert(address, size);
        } else {
            self.large.insert(address, size);
        }
    }

    /// The size of a live block, as for a `free_requested` entry.
    pub fn size_of(&self, address: u64) -> Option<u64> {
        let small = self.small.get(&address);
        small.or_else(|| self.large.get(&address)).copied()
    }

    /// For a `free_completed` entry. Returns the block's size, if it was known.
    pub fn free(&mut self, address: u64) -> Option<u64> {
        let small = self.small.remove(&address);
        small.or_else(|| self.large.remove(&address))
    }

    /// Where the free space that starts at `address` ends, if it lies in a fixed segment.
    fn end_of_gap(&self, address: u64) -> Option<u64> {
        let (_, &end) = self.segments.range(..=address).next_back()?;
        if address >= end {
            return None;
        }
        let next = self.large.range(address + 1..end).next();
        Some(next.map_or(end, |(&start, _)| start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;

    #[test]
    fn a_large_block_takes_a_remainder_of_up_to_one_mebibyte() {
        let mut sizer = Sizer::default();
        sizer.segment_alloc(0, 20 * MIB);
        assert_eq!(sizer.alloc(0, 5 * MIB - 100), 5 * MIB);
        assert_eq!(sizer.alloc(5 * MIB, 14 * MIB), 15 * MIB);
        assert_eq!(sizer.free(0), Some(5 * MIB));
        assert_eq!(sizer.alloc(0, 4 * MIB + 1), 5 * MIB);
        assert_eq!(sizer.size_of(5 * MIB), Some(15 * MIB));
        assert_eq!(sizer.free(1), None);
    }

    #[test]
    fn small_blocks_and_blocks_outside_fixed_segments_are_only_rounded() {
        let mut sizer = Sizer::default();
        sizer.segment_alloc(0, 2 * MIB);
        assert_eq!(sizer.alloc(0, MIB - 1), MIB);
        sizer.segment_alloc(2 * MIB, 20 * MIB);
        sizer.segment_free(2 * MIB);
        assert_eq!(sizer.alloc(2 * MIB, 19 * MIB), 19 * MIB);
    }

    #[test]
    fn an_oversize_block_is_never_split() {
        let mut sizer = Sizer::new(Settings::parse("max_split_size_mb:32").unwrap());
        sizer.segment_alloc(0, 50 * MIB);
        assert_eq!(sizer.alloc(0, 40 * MIB), 50 * MIB);
    }
}
