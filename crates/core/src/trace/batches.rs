//! An iterator over chunks, in order, that has other threads work ahead of it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use super::lock;
use super::scan::Planned;
use crate::Result;

type Work<T> = dyn Fn(&Planned) -> Result<Option<T>> + Send + Sync;

/// The chunks that iterators want read ahead. A thread that folds looks here between its own
/// chunks, since a walk through time cannot be shared out later, and a fold can.
#[derive(Clone, Default)]
pub(super) struct ReadAhead(Arc<Mutex<VecDeque<Job>>>);
type Job = Box<dyn FnOnce() + Send>;

impl ReadAhead {
    /// Says whether there was a job.
    pub fn run_one(&self) -> bool {
        let job = lock(&self.0).pop_front();
        job.map(|job| job()).is_some()
    }
}

enum Slot<T> {
    Waiting(Planned),
    Done(std::thread::Result<Result<Option<T>>>),
    Taken,
}

impl<T> Slot<T> {
    fn fill(&mut self, work: &Work<T>) {
        if let Slot::Waiting(planned) = self {
            // A panic in a spawned job would abort the process: hand it to the consumer.
            *self = Slot::Done(catch_unwind(AssertUnwindSafe(|| work(planned))));
        }
    }
}

/// Whoever reaches a slot first fills it, the consumer included. So the consumer never waits
/// for a job that has not started, and one thread is enough.
pub struct Batches<T> {
    plan: std::vec::IntoIter<Planned>,
    work: Arc<Work<T>>,
    ahead: VecDeque<Arc<Mutex<Slot<T>>>>,
    jobs: ReadAhead,
}

impl<T: Send + 'static> Batches<T> {
    pub(super) fn new(
        plan: Vec<Planned>,
        jobs: ReadAhead,
        work: impl Fn(&Planned) -> Result<Option<T>> + Send + Sync + 'static,
    ) -> Self {
        Batches { plan: plan.into_iter(), work: Arc::new(work), ahead: VecDeque::new(), jobs }
    }

    fn look_ahead(&mut self) {
        let helpers = rayon::current_num_threads() - 1;
        let room = (2 * helpers + 1).saturating_sub(self.ahead.len());
        for planned in self.plan.by_ref().take(room) {
            let slot = Arc::new(Mutex::new(Slot::Waiting(planned)));
            if helpers > 0 {
                // Weak, so that an abandoned iterator leaves no work behind.
                let (slot, work) = (Arc::downgrade(&slot), self.work.clone());
                lock(&self.jobs.0).push_back(Box::new(move || {
                    if let Some(slot) = slot.upgrade()
                        && let Ok(mut slot) = slot.try_lock()
                    {
                        slot.fill(&*work);
                    }
                }));
                let jobs = self.jobs.clone();
                rayon::spawn(move || _ = jobs.run_one());
            }
            self.ahead.push_back(slot);
        }
    }

    /// The outcome of the next chunk, which is `Ok(None)` if it had no selected rows.
    pub(super) fn next_chunk(&mut self) -> Option<Result<Option<T>>> {
        self.look_ahead();
        let first = self.ahead.pop_front()?;
        for later in &self.ahead {
            if first.try_lock().is_ok() {
                break;
            }
            if let Ok(mut later) = later.try_lock() {
                later.fill(&*self.work);
            }
        }
        let mut first = lock(&first);
        first.fill(&*self.work);
        match std::mem::replace(&mut *first, Slot::Taken) {
            Slot::Done(outcome) => Some(outcome.unwrap_or_else(|panic| resume_unwind(panic))),
            _ => unreachable!("a slot is filled before it is taken"),
        }
    }
}

impl<T: Send + 'static> Iterator for Batches<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        loop {
            if let Some(outcome) = self.next_chunk()?.transpose() {
                return Some(outcome);
            }
        }
    }
}
