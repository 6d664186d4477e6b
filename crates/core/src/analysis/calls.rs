//! Finds the call that launched a piece of GPU work, as both stream by.

use std::collections::VecDeque;

/// A launch call may seem to begin this long after its work, since the two clocks differ.
pub const SKEW_NS: i64 = 2_000_000;
/// With a time window, launch calls are looked for this long before it.
pub const QUEUE_NS: i64 = 10_000_000_000;
/// This many calls are remembered. CUDA queues about a thousand launches on a stream.
const REMEMBERED_CALLS: usize = 1 << 17;

/// Recent calls by correlation id. Ids climb, and work runs in about the order of its calls,
/// so both ends of this are nearly always one step from where they were.
pub struct Calls<T> {
    sorted: VecDeque<(i64, T)>,
    last_found: usize,
}

impl<T> Default for Calls<T> {
    fn default() -> Self {
        Calls { sorted: VecDeque::new(), last_found: 0 }
    }
}

impl<T> Calls<T> {
    #[inline(always)]
    pub fn add(&mut self, id: i64, call: T) {
        if self.sorted.len() == REMEMBERED_CALLS {
            self.sorted.pop_front();
            self.last_found = self.last_found.saturating_sub(1);
        }
        match self.sorted.back() {
            Some(last) if last.0 >= id => self.insert(id, call),
            _ => self.sorted.push_back((id, call)),
        }
    }

    #[cold]
    fn insert(&mut self, id: i64, call: T) {
        match self.search(id) {
            Ok(index) => self.sorted[index].1 = call,
            Err(index) => self.sorted.insert(index, (id, call)),
        }
    }

    fn search(&self, id: i64) -> Result<usize, usize> {
        self.sorted.binary_search_by_key(&id, |call| call.0)
    }

    #[inline]
    pub fn find(&mut self, id: i64) -> Option<&T> {
        let mut near = self.last_found..self.sorted.len().min(self.last_found + 4);
        self.last_found =
            near.find(|&at| self.sorted[at].0 == id).or_else(|| self.search(id).ok())?;
        Some(&self.sorted[self.last_found].1)
    }
}
