//! The work in flight in one CUDA context, and the slots and events that observe it.
//!
//! No launch waits for its own kernel, which may itself be waiting for a later one. Results are
//! collected as the job's later calls find them ready.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::thread;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::modules::Sight;
use super::slot::Slot;
use super::{Flight, Wish};
use crate::accesses::driver::{Driver, STREAM_NON_BLOCKING};
use crate::accesses::follow::submit;
use crate::accesses::operation::{Access, Operation};
use crate::accesses::settings::Level;
use crate::dynamic::fetch;

const ERROR_NOT_READY: c_int = 600;
/// With this many kernels in flight, a launch waits for one to end.
const USUAL_SLOTS: usize = 4;
/// If none ends for this long, they may be waiting for this one, so it gets a further slot.
/// Each further one takes this much longer to get, so that slow kernels do not use them all up.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_SLOTS: usize = 64;

#[derive(Default)]
pub struct Context {
    flying: VecDeque<(Flight, Option<Operation>)>,
    spare_slots: Vec<Slot>,
    lent_slots: usize,
    spare_events: Vec<usize>,
    /// Ours, for fetching counts.
    stream: Option<usize>,
    /// When the latest work of each stream ended.
    busy_until_ns: HashMap<Option<i64>, i64>,
}

impl Context {
    pub fn event(&mut self, driver: &Driver) -> Option<usize> {
        // SAFETY: the pointer is writable.
        self.spare_events.pop().or_else(|| fetch(|event| unsafe { driver.cuEventCreate(event, 0) }))
    }

    pub fn slot(&mut self, driver: &Driver, wish: &Wish, counting: bool) -> Option<Slot> {
        let patience = PATIENCE * (self.lent_slots + 1).saturating_sub(USUAL_SLOTS) as u32;
        let started = Instant::now();
        while self.lent_slots < MOST_SLOTS && started.elapsed() < patience {
            let before = self.lent_slots;
            self.collect_all(driver);
            if self.lent_slots < before {
                break;
            }
            thread::yield_now();
        }
        // Slots that have been outgrown stay, since freeing one would wait for the whole device.
        let slot = match self.spare_slots.iter().rposition(|slot| slot.fits(&wish.snapshot)) {
            Some(place) => self.spare_slots.remove(place),
            None if self.lent_slots >= MOST_SLOTS => return None,
            None => Slot::new(driver, wish.snapshot.edges.len(), counting)?,
        };
        self.lent_slots += 1;
        Some(slot)
    }

    /// `operation` is `None` if its call failed.
    pub fn add(&mut self, flight: Flight, operation: Option<Operation>) {
        self.flying.push_back((flight, operation));
    }

    pub fn is_idle(&self) -> bool {
        self.flying.is_empty()
    }

    /// Writes the oldest work, as far as it has ended.
    pub fn collect(&mut self, driver: &Driver) {
        while self.land(driver, 0) {}
    }

    /// Writes all that has ended, in any stream.
    pub fn collect_all(&mut self, driver: &Driver) {
        let (mut place, mut busy) = (0, Vec::new());
        while let Some(stream) = self.flying.get(place).map(|(flight, _)| flight.stream) {
            if busy.contains(&stream) {
                place += 1;
            } else if !self.land(driver, place) {
                busy.push(stream);
            }
        }
    }

    fn land(&mut self, driver: &Driver, place: usize) -> bool {
        let Some((flight, _)) = self.flying.get(place) else { return false };
        let [start, end] = flight.events;
        // SAFETY: the event is ours.
        let status = unsafe { driver.cuEventQuery(end) };
        if status == ERROR_NOT_READY {
            return false;
        }
        let Some((flight, mut operation)) = self.flying.remove(place) else { return false };
        let ended = operation.as_mut().filter(|_| status == 0);
        if let Some(operation) = ended {
            // SAFETY: the events are ours, and the pointer is writable.
            let ms = fetch(|ms| unsafe { driver.cuEventElapsedTime(ms, start, end) });
            let busy_until_ns = self.busy_until_ns.entry(operation.row.stream).or_default();
            let start_ns = flight.issued_ns.max(*busy_until_ns);
            operation.ran_ns = ms.map(|ms| (start_ns, start_ns + (f64::from(ms) * 1e6) as i64));
            *busy_until_ns = operation.ran_ns.map_or(start_ns, |(_, end_ns)| end_ns);
        }
        if let Some((mut slot, wish)) = flight.watch {
            let sight = if status == 0 { flight.sight } else { Sight::Unpatched };
            self.observe(driver, &mut slot, &wish, sight, operation.as_mut());
            self.spare_slots.push(slot);
            self.lent_slots -= 1;
        }
        self.spare_events.extend(flight.events);
        operation.into_iter().for_each(submit);
        true
    }

    /// Puts what the patch saw in the place of what the arguments named.
    fn observe(
        &mut self,
        driver: &Driver,
        slot: &mut Slot,
        wish: &Wish,
        sight: Sight,
        operation: Option<&mut Operation>,
    ) {
        if wish.every_block > 0 && self.stream.is_none() {
            // SAFETY: the pointer is writable.
            self.stream =
                fetch(|stream| unsafe { driver.cuStreamCreate(stream, STREAM_NON_BLOCKING) });
        }
        let counted_blocks = wish.blocks.div_ceil(wish.every_block.max(1).into());
        let sampled = counted_blocks < wish.blocks;
        let seen = slot.read(driver, self.stream.filter(|_| wish.every_block > 0), sampled);
        let Some(operation) = operation else { return };
        // A kernel that shows no access at all is not taken at its word, unless it has no pointers.
        let is_silent = !seen.anything && !operation.accesses.is_empty();
        let is_whole = match sight {
            Sight::Full => !is_silent,
            // Tensor maps that are not among its arguments lie in memory, and may name anything.
            Sight::Partial => wish.by_tensor_map && operation.observed == Some(Level::Args),
            Sight::Indirect | Sight::Unpatched => false,
        };
        if is_whole {
            operation.observed = Some(if seen.counted { Level::Addresses } else { Level::Objects });
        }
        if is_whole && sight == Sight::Full {
            operation.accesses = wish.textures.iter().copied().map(Access::argument).collect();
        }
        if sampled && seen.anything {
            operation.row.sampled_share = Some(counted_blocks as f64 / wish.blocks as f64);
        }
        operation.accesses.extend(seen.accesses);
    }

    /// Writes what has not ended, with only what its arguments say.
    pub fn give_up(&mut self) {
        self.flying.iter_mut().filter_map(|(_, operation)| operation.take()).for_each(submit);
    }

    /// Gives the driver back all that is not in use.
    pub fn free(&mut self, driver: &Driver) {
        self.spare_slots.drain(..).for_each(|slot| slot.free(driver));
        // SAFETY: these are ours, and idle.
        unsafe {
            for event in self.spare_events.drain(..) {
                driver.cuEventDestroy_v2(event);
            }
            self.stream.take().map(|stream| driver.cuStreamDestroy_v2(stream));
        }
    }
}
