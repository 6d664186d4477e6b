//! What a trace remembers: within a process, and between runs through the cache.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Part, Trace, lock};
use crate::cache::{Cache, Key, worth_keeping};
use crate::diagnostics::Diagnostics;
use crate::{Frame, Result};

const MOST_FRAMES: usize = 32;
const MOST_CELLS: usize = 1 << 18;

impl Part {
    /// The headers hold the checksum of every body, so they stand for the content.
    fn fingerprint(&self) -> Key {
        let headers = self.index.chunks.iter().map(|chunk| &chunk.header);
        let content = headers.fold(Key::of(self.time_offset_ns), |key, header| {
            Key::of((key, header.checksum, header.rows, header.rank, header.earliest_ns))
        });
        let ranks: Vec<i64> = self.assignments.values().map(|assigned| assigned.rank).collect();
        Key::of((self.identity, content, ranks, &self.path))
    }
}

impl Trace {
    fn remembered<T: Any + Send + Sync>(&self, key: &str) -> Option<Arc<T>> {
        let memos = lock(&self.view.memos);
        memos.iter().find(|memo| memo.0 == key)?.1.clone().downcast().ok()
    }

    /// Computes a value once for this selection, so that analyses can share it.
    pub fn memo<T: Any + Send + Sync>(
        &self,
        key: &str,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        // No lock is held meanwhile: a worker that waited on one could be asked to do the work.
        if let Some(value) = self.remembered(key) {
            return Ok(value);
        }
        let value = Arc::new(compute()?);
        lock(&self.view.memos).push((key.into(), value.clone()));
        Ok(value)
    }

    /// Like `memo`, and a value that was slow to compute also serves later runs.
    pub fn cached<T: Any + Send + Sync + Serialize + DeserializeOwned>(
        &self,
        key: &str,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        self.memo(key, || self.on_disk(key, compute))
    }

    /// Like `cached`, but only the latest few small frames stay in memory.
    pub fn cached_frame(
        &self,
        key: &str,
        compute: impl FnOnce() -> Result<Frame>,
    ) -> Result<Frame> {
        if let Some(frame) = self.remembered::<Frame>(key) {
            return Ok(Frame::clone(&frame));
        }
        let frame = self.on_disk(key, compute)?;
        if frame.rows * frame.columns.len() <= MOST_CELLS {
            let mut memos = lock(&self.view.memos);
            memos.push((key.into(), Arc::new(frame.clone())));
            let mut frames = (0..memos.len()).rev().filter(|&at| memos[at].1.is::<Frame>());
            frames.nth(MOST_FRAMES).map(|oldest| memos.remove(oldest));
        }
        Ok(frame)
    }

    fn on_disk<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(value) = self.recall(key) {
            return Ok(value);
        }
        let began = Instant::now();
        let value = compute()?;
        // A result may be quick only because an earlier one made the pass that both need.
        let mut spent = lock(&self.view.spent);
        *spent += began.elapsed();
        if worth_keeping(*spent) {
            drop(spent);
            self.keep(key, &value);
        }
        Ok(value)
    }

    fn cache_key(&self, key: &str) -> Key {
        let parts = || self.files.parts.iter().map(Part::fingerprint).collect::<Vec<_>>();
        let files = *self.whole.fingerprint.get_or_init(|| Key::of(parts()));
        Key::of((files, self.selection(), key))
    }

    /// Puts a value for this selection in the cache, with the notes that analyses have made.
    /// String ids in it stay good, since the same files always give the same ids.
    pub fn keep(&self, key: &str, value: &impl Serialize) {
        // A damaged file is read again each time, so that the damage is reported each time.
        let Some(cache) = Cache::find().filter(|_| lock(&self.files.bad_chunks).is_empty()) else {
            return;
        };
        let notes = lock(&self.view.notes).clone();
        if let Ok(bytes) = postcard::to_stdvec(&(notes, value)) {
            cache.put(self.cache_key(key), &bytes);
        }
    }

    /// The value that `keep` was given for this selection, if the cache still has it.
    pub fn recall<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let bytes = Cache::find()?.get(self.cache_key(key))?;
        let (notes, value): (Diagnostics, T) = postcard::from_bytes(&bytes).ok()?;
        notes.iter().for_each(|(found, count)| lock(&self.view.notes).set(found.clone(), count));
        Some(value)
    }
}
