//! The free blocks of one pool and stream, by size and then by place.
//!
//! A replay spends most of its time here. Real lists are short, so sorted arrays beat a B-tree,
//! and cutting them into runs keeps a long list cheap too.

const LONGEST_RUN: usize = 128;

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
    pub fn id(self) -> u32 {
        self.0 as u32
    }
}

/// A position in the list, good until the list changes.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    run: usize,
    index: usize,
}

/// Only a list's sole run is ever empty.
#[derive(Debug)]
pub(super) struct FreeList {
    runs: Vec<Vec<Key>>,
}

impl FreeList {
    pub fn new() -> Self {
        let runs = vec![Vec::new()];
        Self { runs }
    }

    /// Where `key` is, or would go.
    #[inline]
    pub fn seek(&self, key: Key) -> Cursor {
        let all_but_last = &self.runs[..self.runs.len() - 1];
        let run = all_but_last.partition_point(|run| run[run.len() - 1] < key);
        let index = self.runs[run].partition_point(|&other| other < key);
        Cursor { run, index }
    }

    #[inline]
    pub fn get(&self, at: Cursor) -> Option<u32> {
        self.runs[at.run].get(at.index).map(|key| key.id())
    }

    #[inline]
    pub fn after(&self, Cursor { run, index }: Cursor) -> Cursor {
        let (run, index) = match index + 1 == self.runs[run].len() && run + 1 < self.runs.len() {
            true => (run + 1, 0),
            false => (run, index + 1),
        };
        Cursor { run, index }
    }

    #[inline]
    pub fn insert(&mut self, key: Key) {
        let at = self.seek(key);
        let run = &mut self.runs[at.run];
        run.insert(at.index, key);
        if run.len() > LONGEST_RUN {
            let upper = run.split_off(LONGEST_RUN / 2);
            self.runs.insert(at.run + 1, upper);
        }
    }

    #[inline]
    pub fn remove_at(&mut self, at: Cursor) {
        self.runs[at.run].remove(at.index);
        if self.runs[at.run].is_empty() && self.runs.len() > 1 {
            self.runs.remove(at.run);
        }
    }

    /// The key must be in the list.
    #[inline]
    pub fn remove(&mut self, key: Key) {
        self.remove_at(self.seek(key));
    }

    /// The blocks, smallest first.
    pub fn ids(&self) -> Vec<u32> {
        self.runs.iter().flatten().map(|key| key.id()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_an_ordered_set_as_it_grows_and_shrinks() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut list, mut set) = (FreeList::new(), BTreeSet::new());
        for id in 0..20_000 {
            let size = random.u64(1..200) * 512;
            if random.u32(..20_000) > id {
                let key = Key::new(size, random.u64(..), id);
                list.insert(key);
                set.insert(key);
                continue;
            }
            let at = list.seek(Key::first_of(size));
            let expected: Vec<_> = set.range(Key::first_of(size)..).take(2).copied().collect();
            assert_eq!(list.get(at), expected.first().map(|key| key.id()));
            if let Some(&key) = expected.first() {
                assert_eq!(list.get(list.after(at)), expected.get(1).map(|key| key.id()));
                list.remove(key);
                set.remove(&key);
            }
        }
        assert!(list.ids().into_iter().eq(set.iter().map(|key| key.id())));
    }
}
