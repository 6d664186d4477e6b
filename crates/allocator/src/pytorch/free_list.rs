//! The free blocks of one pool and stream, by size and then by place.
//!
//! A replay spends most of its time here. So sizes are cut into classes, most of which hold only
//! a few blocks, in a short array. A tree takes the overflow, and keeps a crowded class cheap.

use std::collections::BTreeSet;

const CLASSES: usize = u128::BITS as usize;
const LONGEST_ARRAY: usize = 32;

/// A block's size, place and id, packed so that one comparison orders them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u128);

impl Key {
    /// Sizes go in steps of 512 bytes and stay under 2^49. Places only break ties.
    #[inline]
    pub fn new(size: u64, place: u64, id: u32) -> Self {
        Self(u128::from(size >> 9) << 88 | u128::from(place >> 8) << 32 | u128::from(id))
    }

    /// Comes before every block of this size.
    #[inline]
    pub fn first_of(size: u64) -> Self {
        Self::new(size, 0, 0)
    }

    #[inline]
    pub fn successor(self) -> Self {
        Self(self.0 + 1)
    }

    #[inline]
    pub fn id(self) -> u32 {
        self.0 as u32
    }

    /// Four for each power of two.
    #[inline]
    fn class(self) -> usize {
        let steps = (self.0 >> 88) as u64;
        let shift = (steps | 4).ilog2() - 2;
        (4 * shift as usize + (steps >> shift) as usize).min(CLASSES - 1)
    }
}

#[derive(Debug, Default)]
struct Class {
    /// The least keys, falling. It is empty only if the class is.
    least: Vec<Key>,
    others: BTreeSet<Key>,
}

#[derive(Debug)]
pub(super) struct FreeList {
    classes: Box<[Class; CLASSES]>,
    /// A bit for each class that has a block.
    occupied: u128,
}

impl FreeList {
    pub fn new() -> Self {
        Self { classes: Box::new(std::array::from_fn(|_| Class::default())), occupied: 0 }
    }

    /// The least key that is not below `from`.
    #[inline]
    pub fn first_from(&self, from: Key) -> Option<Key> {
        let index = from.class();
        let class = &self.classes[index];
        if let Some(&key) = class.least.iter().rfind(|&&key| key >= from) {
            return Some(key);
        }
        if !class.others.is_empty()
            && let Some(&key) = class.others.range(from..).next()
        {
            return Some(key);
        }
        let above = self.occupied & (u128::MAX << 1 << index);
        self.classes.get(above.trailing_zeros() as usize)?.least.last().copied()
    }

    #[inline]
    pub fn insert(&mut self, key: Key) {
        let index = key.class();
        let Class { least, others } = &mut self.classes[index];
        self.occupied |= 1 << index;
        if !others.is_empty() && key > least[0] {
            others.insert(key);
            return;
        }
        let mut at = least.len();
        least.push(key);
        while at > 0 && least[at - 1] < key {
            least[at] = least[at - 1];
            at -= 1;
        }
        least[at] = key;
        if least.len() > LONGEST_ARRAY {
            others.extend(least.drain(..LONGEST_ARRAY / 2));
        }
    }

    /// The key must be in the list.
    #[inline]
    pub fn remove(&mut self, key: Key) {
        let index = key.class();
        let Class { least, others } = &mut self.classes[index];
        if key > least[0] {
            others.remove(&key);
            return;
        }
        // Each lesser key moves up one place, until one lands on the key itself.
        let mut moving = least.pop();
        for place in least.iter_mut().rev() {
            let Some(lesser) = moving.filter(|&moving| moving != key) else { break };
            moving = Some(std::mem::replace(place, lesser));
        }
        if least.is_empty() {
            match others.pop_first() {
                Some(next) => least.push(next),
                None => self.occupied &= !(1 << index),
            }
        }
    }

    /// The blocks, smallest first.
    pub fn ids(&self) -> Vec<u32> {
        let classes = self.classes.iter();
        let keys = classes.flat_map(|class| class.least.iter().rev().chain(&class.others));
        keys.map(|key| key.id()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_an_ordered_set_as_it_grows_and_shrinks() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut list, mut set) = (FreeList::new(), BTreeSet::new());
        for id in 0..40_000 {
            let bits = random.u32(1..39);
            let size = random.u64(..1 << bits) * 512;
            if random.u32(..40_000) > id {
                let key = Key::new(size, random.u64(..), id);
                list.insert(key);
                set.insert(key);
                continue;
            }
            let from = Key::new(size, random.u64(..), 0);
            let found = list.first_from(from);
            assert_eq!(found, set.range(from..).next().copied());
            if let Some(key) = found {
                list.remove(key);
                set.remove(&key);
            }
            if id % 1000 == 0 {
                assert!(list.ids().into_iter().eq(set.iter().map(|key| key.id())));
            }
        }
    }
}
