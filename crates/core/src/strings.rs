//! The strings of an open trace, with one id for each distinct text across all its files.

use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::{StrId, limits, word};
use rayon::prelude::*;

use crate::demangle::demangle;

/// The words of `gpuscope_format::word` keep their ids here, so analyses compare against those.
#[derive(Clone)]
pub struct Strings {
    texts: Vec<Arc<str>>,
    ids: HashMap<Arc<str>, StrId>,
    demangled: Vec<StrId>,
    /// How many of the texts have been through `demangle_new`.
    tried: usize,
    bytes: usize,
}

impl Default for Strings {
    fn default() -> Self {
        let (texts, ids, demangled) = Default::default();
        let mut strings = Strings { texts, ids, demangled, tried: 0, bytes: 0 };
        for word in word::ALL {
            strings.intern(word);
        }
        strings
    }
}

impl Strings {
    /// Gives `None` once the limit on text is reached.
    pub(crate) fn intern(&mut self, text: &str) -> Option<StrId> {
        if let Some(id) = self.find(text) {
            return Some(id);
        }
        if self.bytes + text.len() > limits::TEXT_BYTES {
            return None;
        }
        let (id, text) = (StrId(self.texts.len() as u32), Arc::<str>::from(text));
        self.bytes += text.len();
        self.texts.push(text.clone());
        self.ids.insert(text, id);
        self.demangled.push(id);
        Some(id)
    }

    /// Adds the readable form of every mangled name that came since the last call.
    pub(crate) fn demangle_new(&mut self) {
        // In blocks, so that the limit on text also bounds what is held in between.
        for start in (self.tried..self.texts.len()).step_by(1024) {
            let block = &self.texts[start..self.texts.len().min(start + 1024)];
            let readable: Vec<_> = block.par_iter().map(|text| demangle(text)).collect();
            for (index, text) in (start..).zip(readable) {
                if let Some(id) = text.and_then(|text| self.intern(&text)) {
                    self.demangled[index] = id;
                }
            }
        }
        self.tried = self.texts.len();
    }

    pub(crate) fn demangled(&self, id: StrId) -> StrId {
        self.demangled[id.0 as usize]
    }

    pub fn get(&self, id: StrId) -> &str {
        &self.texts[id.0 as usize]
    }

    pub fn find(&self, text: &str) -> Option<StrId> {
        self.ids.get(text).copied()
    }

    /// Every text, in the order of its id.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        self.texts.iter().map(|text| &**text)
    }
}

/// The item at `index` of a list that grows as far as it is asked.
#[inline(always)]
pub(crate) fn grown<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    if list.len() <= index {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}

/// A value for each name that is met, found by indexing and not by hashing.
#[derive(Clone, Debug)]
pub struct ByName<T> {
    /// One more than each name's position in `entries`, or 0.
    slots: Vec<u32>,
    entries: Vec<(StrId, T)>,
}

impl<T> Default for ByName<T> {
    fn default() -> Self {
        ByName { slots: Vec::new(), entries: Vec::new() }
    }
}

impl<T> ByName<T> {
    #[inline]
    fn position(&self, name: StrId) -> Option<usize> {
        (*self.slots.get(name.0 as usize)? as usize).checked_sub(1)
    }

    #[inline]
    pub fn get(&self, name: StrId) -> Option<&T> {
        self.position(name).map(|position| &self.entries[position].1)
    }

    #[inline]
    pub fn get_mut(&mut self, name: StrId) -> Option<&mut T> {
        self.position(name).map(|position| &mut self.entries[position].1)
    }

    #[inline]
    pub fn get_or(&mut self, name: StrId, new: impl FnOnce() -> T) -> &mut T {
        let position = self.position(name).unwrap_or_else(|| self.insert(name, new()));
        &mut self.entries[position].1
    }

    #[cold]
    fn insert(&mut self, name: StrId, value: T) -> usize {
        self.entries.push((name, value));
        *grown(&mut self.slots, name.0 as usize) = self.entries.len() as u32;
        self.entries.len() - 1
    }

    /// Adds the entries of `other`, using `merge` for the names that both have.
    pub fn merge(&mut self, other: Self, mut merge: impl FnMut(&mut T, T)) {
        for (name, value) in other.entries {
            match self.get_mut(name) {
                Some(mine) => merge(mine, value),
                None => drop(self.insert(name, value)),
            }
        }
    }

    /// The entries, in the order that their names were met.
    pub fn entries(&self) -> &[(StrId, T)] {
        &self.entries
    }

    pub fn into_entries(self) -> Vec<(StrId, T)> {
        self.entries
    }
}

impl<T> FromIterator<(StrId, T)> for ByName<T> {
    fn from_iter<I: IntoIterator<Item = (StrId, T)>>(entries: I) -> Self {
        let mut all = ByName::default();
        for (name, value) in entries {
            all.get_or(name, || value);
        }
        all
    }
}
