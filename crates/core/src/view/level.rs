//! Events at a limited resolution: those that lie within one slot of time are merged.
//!
//! Slots are a power of two long, and start at multiples of it. An event that crosses the edge
//! of a slot stays by itself. So nothing is lost for buckets that are made of whole slots.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpuscope_format::StrId;
use serde::{Deserialize, Serialize};

use super::lanes::Lane;

/// Slots this long put every time on one side of zero or the other.
pub(super) const MAX_SHIFT: u32 = 62;

/// An event, standing also for the shorter ones in its slot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub(super) struct Piece {
    pub start_ns: i64,
    pub end_ns: i64,
    pub name: StrId,
    /// The total length of the shorter ones.
    pub others_ns: i64,
    pub count: i64,
}

/// A piece in the cache, where small numbers take less room.
type Stored = (i64, i64, StrId, i64, i64);

impl From<Piece> for Stored {
    fn from(Piece { start_ns, end_ns, name, others_ns, count }: Piece) -> Stored {
        (start_ns, end_ns - start_ns, name, others_ns, count)
    }
}

impl From<Stored> for Piece {
    fn from((start_ns, length_ns, name, others_ns, count): Stored) -> Piece {
        Piece { start_ns, end_ns: start_ns + length_ns, name, others_ns, count }
    }
}

impl Piece {
    pub fn event(start_ns: i64, end_ns: i64, name: StrId) -> Piece {
        Piece { start_ns, end_ns, name, others_ns: 0, count: 1 }
    }

    /// The last nanosecond that it touches. An event of no length touches its start.
    pub fn last_ns(&self) -> i64 {
        (self.end_ns - 1).max(self.start_ns)
    }

    /// Which of several events to show: the one with the most time, then the earliest.
    #[inline]
    pub fn weight(&self, time_ns: i64) -> impl Ord + use<> {
        (time_ns, Reverse(self.start_ns), self.end_ns, self.name)
    }

    #[inline]
    fn absorb(&mut self, mut other: Piece) {
        let length = |piece: &Piece| piece.end_ns - piece.start_ns;
        if other.weight(length(&other)) > self.weight(length(self)) {
            std::mem::swap(self, &mut other);
        }
        self.others_ns =
            self.others_ns.saturating_add(other.others_ns).saturating_add(length(&other));
        self.count += other.count;
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Pieces {
    all: Vec<Piece>,
    /// The slot that was last added to, and the position of its piece.
    open: Option<(i64, usize)>,
    longest_ns: i64,
}

impl Pieces {
    #[inline]
    fn add(&mut self, piece: Piece, shift: u32) {
        self.longest_ns = self.longest_ns.max(piece.end_ns - piece.start_ns);
        let slot = piece.start_ns >> shift;
        if piece.last_ns() >> shift == slot {
            match self.open {
                Some((open, position)) if open == slot => return self.all[position].absorb(piece),
                _ => self.open = Some((slot, self.all.len())),
            }
        }
        self.all.push(piece);
    }

    /// The pieces that touch a span of time. They must be sorted.
    pub fn within(&self, start_ns: i64, end_ns: i64) -> impl Iterator<Item = &Piece> {
        let earliest_ns = start_ns.saturating_sub(self.longest_ns);
        let from = self.all.partition_point(|piece| piece.start_ns < earliest_ns);
        let begun = self.all[from..].iter().take_while(move |piece| piece.start_ns < end_ns);
        begun.filter(move |piece| piece.last_ns() >= start_ns)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Level {
    pub shift: u32,
    pub lanes: BTreeMap<Lane, Pieces>,
}

impl Level {
    pub fn new(shift: u32) -> Level {
        Level { shift, lanes: BTreeMap::new() }
    }

    pub fn pieces(&self) -> usize {
        self.lanes.values().map(|pieces| pieces.all.len()).sum()
    }

    #[inline]
    pub fn extend(&mut self, lane: Lane, more: impl IntoIterator<Item = Piece>) {
        let pieces = self.lanes.entry(lane).or_default();
        more.into_iter().for_each(|piece| pieces.add(piece, self.shift));
    }

    pub fn merge(&mut self, other: Level) {
        self.shift = self.shift.max(other.shift);
        other.lanes.into_iter().for_each(|(lane, pieces)| self.extend(lane, pieces.all));
    }

    pub fn sorted(mut self) -> Level {
        for pieces in self.lanes.values_mut() {
            pieces.all.sort_by_key(|piece| piece.start_ns);
            pieces.all.shrink_to_fit();
            pieces.open = None;
        }
        self
    }

    /// This sorted level with slots `1 << steps` times as long.
    pub fn coarser(&self, steps: u32) -> Level {
        let mut level = Level::new((self.shift + steps).min(MAX_SHIFT));
        self.lanes
            .iter()
            .for_each(|(&lane, pieces)| level.extend(lane, pieces.all.iter().copied()));
        level.sorted()
    }

    /// Lengthens the slots until there are no more than `budget` pieces, or one for each lane.
    pub fn keep_to(&mut self, budget: usize) {
        while self.shift < MAX_SHIFT && self.pieces() > budget.max(self.lanes.len()) {
            *self = std::mem::replace(self, Level::new(0)).sorted().coarser(1);
        }
    }
}
