//! `record --accesses`: which memory each operation touches. See `docs/reference/waste.md`.
//!
//! All of it comes from callbacks on the driver's calls, allocations included, so that one clock
//! orders everything. For `args` they are CUPTI's. The deeper levels take them from the Sanitizer
//! API, which also patches the kernels, and leave CUPTI off.

mod call;
mod driver;
mod follow;
mod kernel;
mod memory;
mod objects;
mod operation;
mod patching;
mod settings;
mod transfer;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use gpuscope_format::word;

use super::Source;
use crate::nvidia::callbacks::{CallData, Listener};
use crate::runtime::options::Options;
use crate::runtime::os::{self, PerProcess};
use crate::runtime::window::Window;
use crate::runtime::writer::Drain;
use crate::runtime::{log, queue};
use call::{Call, Words};
use kernel::Kernel;
use objects::{AddressSpan, Layer, Objects};
pub use patching::probe;
use settings::{Level, Settings};

/// The driver is never called under this lock.
#[derive(Default)]
struct State {
    settings: Arc<Settings>,
    window: Option<Window>,
    /// Whether operations have gone unrecorded since the last one that was.
    missed: bool,
    objects: Objects,
    kernels: HashMap<usize, Arc<Kernel>>,
    /// The address behind each texture object that lies in linear memory.
    textures: HashMap<u64, u64>,
}

static STATE: PerProcess<Mutex<State>> = PerProcess::new();
static ENABLED: AtomicBool = AtomicBool::new(false);

fn state() -> std::sync::MutexGuard<'static, State> {
    os::lock(STATE.get())
}

/// Whether driver allocations are recorded here, and so not from CUPTI's records.
pub fn is_on() -> bool {
    ENABLED.load(Relaxed)
}

/// Accesses are followed until this is dropped.
pub struct Accesses {
    patched: bool,
}

impl Accesses {
    /// Where kernels cannot be patched, it says why and follows their arguments.
    pub fn start(options: &Options) -> Option<Accesses> {
        let mut settings = Settings::read(options)?;
        if settings.level > Level::Args
            && let Err(why) = patching::start(&settings, &options.packages())
        {
            let message = format!("only kernels' arguments are recorded: {why}");
            log::warn("no-sanitizer", message);
            settings = Settings::default();
            settings.level = Level::Args;
        }
        let (settings, patched) = (Arc::new(settings), patching::is_on());
        let mut state = state();
        (state.settings, state.window) = (Arc::clone(&settings), Some(options.window));
        let now_ns = os::now_ns();
        queue::submit(0, move |out| {
            settings.describe(out);
            if patched {
                out.cover_from(now_ns);
            }
        });
        ENABLED.store(true, Relaxed);
        Some(Accesses { patched })
    }

    /// Whether the Sanitizer API has the driver's callbacks, so that CUPTI cannot.
    pub fn excludes_cupti(&self) -> bool {
        self.patched
    }
}

impl Source for Accesses {
    fn drain(&self) -> Option<Drain> {
        Some(Box::new(|out, _| operation::count_unobserved(out)))
    }

    fn listener(&self) -> Option<Listener> {
        Some(Listener {
            wants: |id, _| call::ids().any(|known| known == id),
            // SAFETY: this is the data of a callback on that call.
            called: |id, _, data| unsafe { called(id, &data.call, Some(data.correlation)) },
        })
    }

    fn settle(&self, timeout: Duration) {
        let now_ns = os::now_ns();
        untracked(|| patching::settle(timeout));
        if self.patched {
            queue::submit(0, move |out| out.cover_to(now_ns));
        }
    }

    /// Any object may be used from here on.
    fn callbacks_taken(&self) {
        follow::mark_unrecorded();
        let message = "the job took CUPTI's callbacks, so later accesses and driver allocations \
                       are not recorded";
        log::note(word::WARNING, "accesses-ended", 1, message.into());
    }
}

impl Drop for Accesses {
    fn drop(&mut self) {
        ENABLED.store(false, Relaxed);
        *state() = State::default();
    }
}

/// A block of a pool comes, with its size, or goes.
#[inline]
pub fn pool_block(layer: u32, device: i32, address: u64, bytes: Option<u64>) {
    if is_on() {
        let (objects, layer) = (&mut state().objects, Layer::Pool(layer));
        match bytes {
            Some(bytes) => {
                let (end, device) =
                    (address.saturating_add(bytes), (device >= 0).then_some(device));
                objects.add(layer, AddressSpan { start: address, end, device });
            }
            None => drop(objects.remove(layer, address)),
        }
    }
}

/// Runs `work` unless this thread is in it already, so that our own calls are not followed.
fn untracked(work: impl FnOnce()) {
    thread_local!(static BUSY: Cell<bool> = const { Cell::new(false) });
    if !BUSY.replace(true) {
        os::guard((), work);
        BUSY.set(false);
    }
}

/// Runs as the job enters or leaves a driver call.
///
/// # Safety
/// `data` is that of a callback on the driver call `id`.
unsafe fn called(id: u32, data: &CallData, correlation: Option<u32>) {
    if !is_on() || !queue::is_open() {
        return;
    }
    // SAFETY: the caller's promise. The arguments are those of the call, as `call` reads them.
    untracked(|| unsafe {
        let Some(call) = Call::new(id, Words::at(data.params as u64)) else { return };
        match data.is_entering() {
            true => follow::enter(call, data.symbol, correlation),
            false => follow::exit(call, data.result.as_ref() == Some(&0), correlation),
        }
    });
}
