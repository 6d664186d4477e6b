//! The work in flight in one CUDA context, and the slots and events that observe it.
//!
//! No launch waits for its own kernel, which may itself be waiting for a later one. Results are
//! collected as the job's later calls find them ready.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::thread;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::modules::PatchCoverage;
use super::slot::Slot;
use super::{InFlightLaunch, PatchRequest};
use crate::nvidia::driver::Driver;
use crate::runtime::dynamic::fetch;
use crate::sources::accesses::driver::STREAM_NON_BLOCKING;
use crate::sources::accesses::follow::submit;
use crate::sources::accesses::operation::{Access, Operation};
use crate::sources::accesses::settings::Level;

const ERROR_NOT_READY: c_int = 600;
/// With this many kernels in flight, a launch waits for one to end.
const USUAL_SLOTS: usize = 4;
/// If none ends for this long, they may be waiting for this one, so it gets a further slot.
/// Each further one takes this much longer to get, so that slow kernels do not use them all up.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_SLOTS: usize = 64;

#[derive(Default)]
pub struct Context {
    in_flight: VecDeque<(InFlightLaunch, Option<Operation>)>,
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

    pub fn slot(
        &mut self,
        driver: &Driver,
        request: &PatchRequest,
        counting: bool,
    ) -> Option<Slot> {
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
        let slot = match self.spare_slots.iter().rposition(|slot| slot.fits(&request.snapshot)) {
            Some(place) => self.spare_slots.remove(place),
            None if self.lent_slots >= MOST_SLOTS => return None,
            None => Slot::new(driver, request.snapshot.edges.len(), counting)?,
        };
        self.lent_slots += 1;
        Some(slot)
    }

    /// `operation` is `None` if its call failed.
    pub fn add(&mut self, launch: InFlightLaunch, operation: Option<Operation>) {
        self.in_flight.push_back((launch, operation));
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Writes the oldest work, as far as it has ended.
    pub fn collect(&mut self, driver: &Driver) {
        while self.finish(driver, 0) {}
    }

    /// Writes all that has ended, in any stream.
    pub fn collect_all(&mut self, driver: &Driver) {
        let (mut place, mut busy) = (0, Vec::new());
        while let Some(stream) = self.in_flight.get(place).map(|(launch, _)| launch.stream) {
            if busy.contains(&stream) {
                place += 1;
            } else if !self.finish(driver, place) {
                busy.push(stream);
            }
        }
    }

    fn finish(&mut self, driver: &Driver, place: usize) -> bool {
        let Some((launch, _)) = self.in_flight.get(place) else { return false };
        let [start, end] = launch.events;
        // SAFETY: the event is ours.
        let status = unsafe { driver.cuEventQuery(end) };
        if status == ERROR_NOT_READY {
            return false;
        }
        let Some((launch, mut operation)) = self.in_flight.remove(place) else { return false };
        let ended = operation.as_mut().filter(|_| status == 0);
        if let Some(operation) = ended {
            // SAFETY: the events are ours, and the pointer is writable.
            let ms = fetch(|ms| unsafe { driver.cuEventElapsedTime(ms, start, end) });
            let busy_until_ns = self.busy_until_ns.entry(operation.row.stream).or_default();
            let start_ns = launch.issued_ns.max(*busy_until_ns);
            operation.ran_ns = ms.map(|ms| (start_ns, start_ns + (f64::from(ms) * 1e6) as i64));
            *busy_until_ns = operation.ran_ns.map_or(start_ns, |(_, end_ns)| end_ns);
        }
        if let Some((mut slot, request)) = launch.watch {
            let coverage = if status == 0 { launch.coverage } else { PatchCoverage::Unpatched };
            self.observe(driver, &mut slot, &request, coverage, operation.as_mut());
            self.spare_slots.push(slot);
            self.lent_slots -= 1;
        }
        self.spare_events.extend(launch.events);
        operation.into_iter().for_each(submit);
        true
    }

    /// Puts what the patch saw in the place of what the arguments named.
    fn observe(
        &mut self,
        driver: &Driver,
        slot: &mut Slot,
        request: &PatchRequest,
        coverage: PatchCoverage,
        operation: Option<&mut Operation>,
    ) {
        if request.every_block > 0 && self.stream.is_none() {
            // SAFETY: the pointer is writable.
            self.stream =
                fetch(|stream| unsafe { driver.cuStreamCreate(stream, STREAM_NON_BLOCKING) });
        }
        let counted_blocks = request.blocks.div_ceil(request.every_block.max(1).into());
        let sampled = counted_blocks < request.blocks;
        let touched = slot.read(driver, self.stream.filter(|_| request.every_block > 0), sampled);
        let Some(operation) = operation else { return };
        // A kernel that shows no access at all is not taken at its word, unless it has no pointers.
        let is_silent = !touched.anything && !operation.accesses.is_empty();
        let is_whole = match coverage {
            PatchCoverage::Full => !is_silent,
            // Tensor maps that are not among its arguments lie in memory, and may name anything.
            PatchCoverage::Partial => {
                request.by_tensor_map && operation.observed == Some(Level::Args)
            }
            PatchCoverage::Indirect | PatchCoverage::Unpatched => false,
        };
        if is_whole {
            operation.observed =
                Some(if touched.counted { Level::Addresses } else { Level::Objects });
        }
        if is_whole && coverage == PatchCoverage::Full {
            operation.accesses = request.textures.iter().copied().map(Access::argument).collect();
        }
        if sampled && touched.anything {
            operation.row.sampled_share = Some(counted_blocks as f64 / request.blocks as f64);
        }
        operation.accesses.extend(touched.accesses);
    }

    /// Writes what has not ended, with only what its arguments say.
    pub fn give_up(&mut self) {
        self.in_flight.iter_mut().filter_map(|(_, operation)| operation.take()).for_each(submit);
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
