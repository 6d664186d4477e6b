//! Wrappers that run before some of the job's calls: its exits, and another profiler's start.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::requests::{Request, ask, at_exit};
use crate::runtime::dynamic::Library;
use crate::runtime::redirect::{self, Redirect};

/// Every function here takes at most four integers or pointers, so one signature passes all on.
type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> usize;

/// Makes a wrapper for each function, which runs `$before` and then the function itself.
/// The first two arguments may be given names for `$before`.
macro_rules! watched {
    ($find:expr; $($name:literal $(($a:pat, $b:pat))? => $before:expr,)*) => {
        [$({
            static REAL: AtomicUsize = AtomicUsize::new(0);
            unsafe extern "C" fn wrapper(a: usize, b: usize, c: usize, d: usize) -> usize {
                $(let ($a, $b) = (a, b);)?
                $before;
                // SAFETY: `REAL` is set before anything points here, and the arguments are the caller's.
                unsafe { std::mem::transmute::<usize, Function>(REAL.load(SeqCst))(a, b, c, d) }
            }
            $find($name).map(|real| {
                REAL.store(real, SeqCst);
                Redirect { name: $name, real, replacement: wrapper as Function as usize }
            })
        }),*].into_iter().flatten().collect::<Vec<_>>()
    };
}

/// `_exit` and `exec` skip exit handlers, and Python's forked workers all end by `_exit`.
pub fn exits() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        let find = |name: &CStr| Library::program()?.address(name.to_str().ok()?);
        let redirects = watched! { find;
            c"_exit" => at_exit(),
            c"_Exit" => at_exit(),
            c"quick_exit" => at_exit(),
            c"kill"(pid, signal) => before_signal(pid as u32 == std::process::id(), signal as c_int),
            c"raise"(signal, _) => before_signal(true, signal as c_int),
            c"execv" => ask(Request::Checkpoint),
            c"execve" => ask(Request::Checkpoint),
            c"execvp" => ask(Request::Checkpoint),
            c"execvpe" => ask(Request::Checkpoint),
        };
        // SAFETY: see `Function`.
        unsafe { redirect::callers(&redirects, true) };
    });
}

/// After an uncaught Ctrl-C, Python skips the exit handlers and sends itself the signal again.
/// So do many programs that tidy up on SIGTERM.
fn before_signal(to_self: bool, signal: c_int) {
    if !to_self || ![libc::SIGINT, libc::SIGTERM, libc::SIGHUP].contains(&signal) {
        return;
    }
    // SAFETY: both calls only fill in plain data.
    let (fatal, blocked) = unsafe {
        let (mut action, mut mask): (libc::sigaction, _) = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
        (action.sa_sigaction == libc::SIG_DFL, libc::sigismember(&mask, signal) == 1)
    };
    if fatal {
        ask(if blocked { Request::Checkpoint } else { Request::Exit });
    }
}

/// CUPTI has one client. If a second one arrives while it holds a buffer of ours, both lose
/// every record, so we must be gone before that client's first call.
pub fn other_profilers(cupti: Library) {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        let find = |name: &CStr| cupti.address(name.to_str().ok()?);
        let redirects = watched! { find;
            c"cuptiSubscribe" => ask(Request::Unsubscribe),
            c"cuptiSubscribe_v2" => ask(Request::Unsubscribe),
            c"cuptiActivityEnable" => ask(Request::StepAside),
            c"cuptiActivityEnable_v2" => ask(Request::StepAside),
            c"cuptiActivityEnableAndDump" => ask(Request::StepAside),
            c"cuptiActivityEnableAndDump_v2" => ask(Request::StepAside),
            c"cuptiActivitySetAttribute_v2" => ask(Request::StepAside),
            c"cuptiActivityRegisterCallbacks" => ask(Request::StepAside),
            c"cuptiActivityRegisterCallbacks_v2" => ask(Request::StepAside),
            c"cuptiActivityRegisterTimestampCallback" => ask(Request::StepAside),
            c"cuptiActivitySetAttribute" => ask(Request::StepAside),
            c"cuptiSetThreadIdType" => ask(Request::StepAside),
            c"cuptiFinalize" => ask(Request::StepAside),
        };
        // SAFETY: see `Function`. A `Library` is never closed.
        unsafe {
            redirect::lookups(&redirects);
            redirect::callers(&redirects, false);
        }
    });
}
