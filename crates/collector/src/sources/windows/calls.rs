//! The calls during which CUPTI must not be switched: graph captures, and those that queue work.
//!
//! If kernel records are disabled while a thread is inside a launch, CUPTI may give none again.
//! These counts have no lock, as CUPTI's callbacks change them.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use crate::nvidia::callbacks::CallbackData;
use crate::runtime::os;

const BEGIN_CAPTURE: &str = "cuStreamBeginCapture";
const END_CAPTURE: &str = "cuStreamEndCapture";

static CAPTURES: AtomicU32 = AtomicU32::new(0);
static LAUNCHES: AtomicU32 = AtomicU32::new(0);
/// The thread that is switching CUPTI, or 0, and whether a switch has been put off.
static SWITCHER: AtomicI64 = AtomicI64::new(0);
static IS_PUT_OFF: AtomicBool = AtomicBool::new(false);

pub fn is_capturing() -> bool {
    CAPTURES.load(SeqCst) > 0
}

pub fn is_counted(name: &str) -> bool {
    [BEGIN_CAPTURE, END_CAPTURE, "cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset"]
        .iter()
        .any(|start| name.starts_with(start))
}

/// Says whether a switch has been put off until the end of this call.
pub fn count(name: &str, data: &CallbackData) -> bool {
    let lower = |count: &AtomicU32| count.fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1));
    // SAFETY: a call that is leaving has a result, if any is given.
    let failed = || unsafe { data.call.result.as_ref() }.is_some_and(|&code| code != 0);
    let begins = name.starts_with(BEGIN_CAPTURE);
    match (data.call.is_entering(), begins || name == END_CAPTURE) {
        (true, true) => _ = CAPTURES.fetch_add(begins.into(), SeqCst),
        (false, true) if begins && !failed() => {}
        (false, true) => _ = lower(&CAPTURES),
        (true, false) => {
            LAUNCHES.fetch_add(1, SeqCst);
            if SWITCHER.load(SeqCst) != 0 && SWITCHER.load(SeqCst) != os::thread_id() {
                os::wait_until(Duration::from_secs(1), || SWITCHER.load(SeqCst) == 0);
            }
        }
        (false, false) => {
            let is_last = lower(&LAUNCHES) == Ok(1);
            return is_last && IS_PUT_OFF.load(SeqCst) && IS_PUT_OFF.swap(false, SeqCst);
        }
    }
    false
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
