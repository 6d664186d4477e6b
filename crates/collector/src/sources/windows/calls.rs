//! The calls during which CUPTI must not be switched: graph captures, and those that queue work.
//!
//! If kernel records are disabled while a thread is inside a launch, CUPTI may give none again.
//! These counts have no lock, as CUPTI's callbacks change them.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::SeqCst};
use std::thread::Thread;
use std::time::Duration;

use crate::nvidia::callbacks::CallbackData;
use crate::runtime::os::{self, PerProcess};

pub const BEGIN_CAPTURE: &str = "cuStreamBeginCapture";
const END_CAPTURE: &str = "cuStreamEndCapture";
/// How long the last launch waits, as it ends, for the switch that it has put off.
const HANDOVER: Duration = Duration::from_millis(50);

static CAPTURES: AtomicU32 = AtomicU32::new(0);
static LAUNCHES: AtomicU32 = AtomicU32::new(0);
/// The thread that is switching CUPTI, or 0, and whether a switch has been put off.
static SWITCHER: AtomicI64 = AtomicI64::new(0);
static IS_PUT_OFF: AtomicBool = AtomicBool::new(false);
/// The thread that tries again when it is woken.
pub static POLLER: PerProcess<Mutex<Option<Thread>>> = PerProcess::new();

pub fn is_capturing() -> bool {
    CAPTURES.load(SeqCst) > 0
}

pub fn begins_or_ends_capture(name: &str) -> bool {
    name.starts_with(BEGIN_CAPTURE) || name == END_CAPTURE
}

fn lower(count: &AtomicU32) -> Result<u32, u32> {
    count.fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1))
}

pub fn count_capture(name: &str, data: &CallbackData) {
    // SAFETY: a call that is leaving has a result, if any is given.
    let failed = || unsafe { data.call.result.as_ref() }.is_some_and(|&code| code != 0);
    match (data.call.is_entering(), name.starts_with(BEGIN_CAPTURE)) {
        (true, begins) => _ = CAPTURES.fetch_add(begins.into(), SeqCst),
        (false, true) if !failed() => {}
        (false, _) => _ = lower(&CAPTURES),
    }
}

/// Takes any driver call.
pub fn count_launch(name: &str, data: &CallbackData) {
    // The callback may have been enabled in the middle of the call.
    thread_local!(static IS_COUNTED: Cell<bool> = const { Cell::new(false) });
    if !["cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset"].iter().any(|it| name.starts_with(it))
    {
        return;
    }
    let was_counted = IS_COUNTED.replace(data.call.is_entering());
    if !data.call.is_entering() {
        // A switch begins with a flush, which cannot run in a callback.
        if was_counted && lower(&LAUNCHES) == Ok(1) && IS_PUT_OFF.load(SeqCst) {
            os::lock(POLLER.get()).iter().for_each(Thread::unpark);
            os::wait_until(HANDOVER, || !IS_PUT_OFF.load(SeqCst));
            IS_PUT_OFF.store(false, SeqCst);
        }
        return;
    }
    LAUNCHES.fetch_add((!was_counted).into(), SeqCst);
    if SWITCHER.load(SeqCst) != 0 && SWITCHER.load(SeqCst) != os::thread_id() {
        os::wait_until(Duration::from_secs(1), || SWITCHER.load(SeqCst) == 0);
    }
}

/// Runs `switch` unless such a call is under way, and keeps new launches waiting meanwhile.
pub fn when_none(switch: impl FnOnce()) {
    IS_PUT_OFF.store(!is_capturing(), SeqCst);
    SWITCHER.store(os::thread_id(), SeqCst);
    if !is_capturing() && LAUNCHES.load(SeqCst) == 0 {
        IS_PUT_OFF.store(false, SeqCst);
        os::guard((), switch);
    }
    SWITCHER.store(0, SeqCst);
}

/// No callback will come for the ends of the calls that have been counted.
pub fn forget() {
    CAPTURES.store(0, SeqCst);
    LAUNCHES.store(0, SeqCst);
}
