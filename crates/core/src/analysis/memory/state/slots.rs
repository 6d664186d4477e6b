//! The slots of live blocks, by address.
//!
//! Every event looks here once, so it is a plain table that the walk can inline whole.

use gpuscope_format::NULL;

const EMPTY: (i64, u32) = (NULL, 0);

/// A table is at most a quarter full, which is quickest, or half full from this many entries on.
const LARGE: usize = 1 << 16;

/// Open addressing with linear probing. A null key is no key.
#[derive(Clone, Debug)]
pub struct Slots {
    entries: Vec<(i64, u32)>,
    count: usize,
    /// Random, so that no trace can make its addresses collide.
    seed: u64,
}

impl Default for Slots {
    fn default() -> Slots {
        Slots { entries: vec![EMPTY; 64], count: 0, seed: fastrand::u64(..) }
    }
}

impl Slots {
    #[inline(always)]
    fn home(&self, address: i64) -> usize {
        let product = u128::from(address as u64 ^ self.seed) * 0x9e37_79b9_7f4a_7c15;
        let mixed = (product as u64 ^ (product >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> 32) as usize & (self.entries.len() - 1)
    }

    /// Where `address` is, or else where it would go.
    #[inline(always)]
    fn find(&self, address: i64) -> usize {
        let mut at = self.home(address);
        while self.entries[at].0 != address && self.entries[at].0 != NULL {
            at = (at + 1) & (self.entries.len() - 1);
        }
        at
    }

    pub fn get(&self, address: i64) -> Option<u32> {
        let (found, slot) = self.entries[self.find(address)];
        (found != NULL).then_some(slot)
    }

    /// The slot of an address that is not null, and whether it was there already.
    #[inline(always)]
    pub fn get_or(&mut self, address: i64, new: impl FnOnce() -> u32) -> (u32, bool) {
        let length = self.entries.len();
        if self.count * 4 >= length && (length < LARGE || self.count * 2 >= length) {
            self.grow();
        }
        let at = self.find(address);
        let known = self.entries[at].0 != NULL;
        if !known {
            self.entries[at] = (address, new());
            self.count += 1;
        }
        (self.entries[at].1, known)
    }

    #[inline(always)]
    pub fn remove(&mut self, address: i64) -> Option<u32> {
        let (mut hole, mask) = (self.find(address), self.entries.len() - 1);
        let (found, slot) = self.entries[hole];
        if found == NULL {
            return None;
        }
        // A later key that probed past the hole moves into it, so that it can still be found.
        let mut at = (hole + 1) & mask;
        while self.entries[at].0 != NULL {
            let probed = at.wrapping_sub(self.home(self.entries[at].0)) & mask;
            if probed >= at.wrapping_sub(hole) & mask {
                self.entries[hole] = self.entries[at];
                hole = at;
            }
            at = (at + 1) & mask;
        }
        self.entries[hole] = EMPTY;
        self.count -= 1;
        Some(slot)
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![EMPTY; 2 * self.entries.len()];
        for entry in std::mem::replace(&mut self.entries, larger) {
            if entry.0 != NULL {
                let at = self.find(entry.0);
                self.entries[at] = entry;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_hash_map() {
        let mut random = fastrand::Rng::with_seed(2);
        let (mut slots, mut map) = (Slots { seed: 5, ..Slots::default() }, HashMap::new());
        for slot in 0..100_000 {
            let address = random.i64(-2000..2000) * 512;
            if random.bool() {
                let known = map.contains_key(&address);
                let expected = *map.entry(address).or_insert(slot);
                assert_eq!(slots.get_or(address, || slot), (expected, known));
            } else {
                assert_eq!(slots.remove(address), map.remove(&address));
            }
        }
        assert_eq!(slots.count, map.len());
        assert_eq!(slots.remove(NULL), None);
    }
}
