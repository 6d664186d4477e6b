//! `record --accesses`: which memory each operation touches. `docs/accesses.md` describes it.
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
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use gpuscope_format::word;

use crate::options::Options;
use crate::os::{self, PerProcess};
use crate::window::Window;
use crate::{queue, session};
use call::{Call, Words};
use kernel::Kernel;
use objects::{Layer, Objects, Span};
pub use operation::drain;
pub use patching::probe;
use settings::Level;
pub use settings::Settings;

/// How the data of a callback on a driver call starts, in CUPTI and in the Sanitizer API.
#[repr(C)]
pub struct CallData {
    exiting: u32,
    function_name: *const c_char,
    arguments: u64,
    status: *const c_int,
    kernel_name: *const c_char,
}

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
static FOLLOWING: AtomicBool = AtomicBool::new(false);

fn state() -> std::sync::MutexGuard<'static, State> {
    os::lock(STATE.get())
}

/// Whether driver allocations are recorded here, and so not from CUPTI's records.
pub fn is_on() -> bool {
    FOLLOWING.load(Relaxed)
}

/// The ids of the driver calls on which `called` should run.
pub fn call_ids() -> impl Iterator<Item = u32> {
    call::ids().filter(|_| is_on())
}

/// Accesses are followed until this is dropped.
pub struct Following {
    patched: bool,
}

impl Following {
    /// Where kernels cannot be patched, it says why and follows their arguments.
    pub fn start(options: &Options) -> Option<Following> {
        let mut settings = options.accesses.clone()?;
        if settings.level > Level::Args
            && let Err(why) = patching::start(&settings, &options.packages)
        {
            let message = format!("only kernels' arguments are recorded: {why}");
            session::complain("no-sanitizer", message);
            settings = Settings::default();
            settings.level = Level::Args;
        }
        let (settings, patched) = (Arc::new(settings), patching::is_on());
        let mut state = state();
        (state.settings, state.window) = (Arc::clone(&settings), Some(options.window));
        queue::submit(0, move |out| settings.describe(out));
        FOLLOWING.store(true, Relaxed);
        Some(Following { patched })
    }

    /// Whether the Sanitizer API has the driver's callbacks, so that CUPTI cannot.
    pub fn excludes_cupti(&self) -> bool {
        self.patched
    }

    /// Waits for the kernels that are being observed.
    pub fn settle(&self, grace: Duration) {
        unheard(|| patching::settle(grace));
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        FOLLOWING.store(false, Relaxed);
        *state() = State::default();
    }
}

/// The callbacks have ended early, so any object may be used from here on.
pub fn lose_sight() {
    if is_on() {
        follow::blind_spot();
        let message = "the job took CUPTI's callbacks, so later accesses and driver allocations \
                       are not recorded";
        session::note(word::WARNING, "accesses-ended", 1, message.into());
    }
}

/// A block of a pool comes, with its size, or goes.
pub fn pool_block(layer: u32, device: i32, address: u64, bytes: Option<u64>) {
    if is_on() {
        let (objects, layer) = (&mut state().objects, Layer::Pool(layer));
        match bytes {
            Some(bytes) => {
                let (end, device) =
                    (address.saturating_add(bytes), (device >= 0).then_some(device));
                objects.add(layer, Span { start: address, end, device });
            }
            None => drop(objects.remove(layer, address)),
        }
    }
}

/// Runs `work` unless this thread is in it already, so that our own calls are not followed.
fn unheard(work: impl FnOnce()) {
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
pub unsafe fn called(id: u32, data: *const c_void, correlation: Option<u32>) {
    if !is_on() || !queue::is_open() {
        return;
    }
    // SAFETY: the caller's promise. The arguments are those of the call, as `call` reads them.
    unheard(|| unsafe {
        let data = &*data.cast::<CallData>();
        if let Some(call) = Call::new(id, Words::at(data.arguments)) {
            match data.exiting {
                0 => follow::enter(call, data.kernel_name, correlation),
                _ => follow::exit(call, data.status.as_ref() == Some(&0), correlation),
            }
        }
    });
}
