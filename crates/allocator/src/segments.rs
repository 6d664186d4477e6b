//! The memory that a pool has taken from the driver.

use std::collections::BTreeMap;

/// A fixed segment, or a run of mapped pages in an expandable one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Segment {
    pub address: i64,
    pub size: i64,
    pub stream: i64,
    pub pool: i64,
    pub expandable: bool,
    /// How large it was when it was made, which tells PyTorch's small pool from its large one.
    pub first_size: i64,
}

impl Segment {
    pub fn end(&self) -> i64 {
        self.address.saturating_add(self.size)
    }

    fn continues(&self, lower: &Segment) -> bool {
        (lower.end(), lower.stream, lower.pool) == (self.address, self.stream, self.pool)
            && lower.expandable
            && self.expandable
    }
}

/// They never overlap.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Segments {
    by_address: BTreeMap<i64, Segment>,
    pub bytes: i64,
}

impl Segments {
    pub fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.by_address.values()
    }

    pub fn holding(&self, address: i64) -> Option<&Segment> {
        let (_, segment) = self.by_address.range(..=address).next_back()?;
        (address < segment.end()).then_some(segment)
    }

    /// Returns false if it displaced memory that was never given back.
    pub fn add(&mut self, mut new: Segment) -> bool {
        new.size = new.end().wrapping_sub(new.address);
        let clean = self.cut(new.address, new.size) == 0;
        if new.size == 0 {
            return clean;
        }
        let upper = self.by_address.get(&new.end()).filter(|upper| upper.continues(&new));
        if let Some(upper) = upper.copied() {
            self.remove(upper.address);
            new.size = new.size.saturating_add(upper.size);
        }
        let lower = self.by_address.range(..new.address).next_back();
        if let Some((_, &lower)) = lower.filter(|(_, lower)| new.continues(lower)) {
            self.remove(lower.address);
            new = Segment { size: lower.size.saturating_add(new.size), ..lower };
        }
        self.insert(new);
        clean
    }

    pub fn remove(&mut self, address: i64) -> Option<Segment> {
        let segment = self.by_address.remove(&address)?;
        self.bytes = self.bytes.wrapping_sub(segment.size);
        Some(segment)
    }

    /// Takes a span of addresses out of whatever covers it. Returns how many bytes that was.
    pub fn cut(&mut self, address: i64, size: i64) -> i64 {
        let (end, before) = (address.saturating_add(size), self.bytes);
        while size > 0
            && let Some((_, &old)) = self.by_address.range(..end).next_back()
            && old.end() > address
        {
            self.remove(old.address);
            if old.end() > end {
                self.insert(Segment { address: end, size: old.end() - end, ..old });
            }
            if old.address < address {
                self.insert(Segment { size: address - old.address, ..old });
            }
        }
        before.wrapping_sub(self.bytes)
    }

    fn insert(&mut self, segment: Segment) {
        self.bytes = self.bytes.wrapping_add(segment.size);
        self.by_address.insert(segment.address, segment);
    }
}
