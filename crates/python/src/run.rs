//! Runs the core's work with the GIL released, while still answering Ctrl-C.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use gpuscope_core::{Control, Error, Result, threads};
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::prelude::*;

const POLL: Duration = Duration::from_millis(50);

pyo3::import_exception!(gpuscope.errors, ReadError);
pyo3::import_exception!(gpuscope.errors, WriteError);
pyo3::import_exception!(gpuscope.errors, MissingDataError);
pyo3::import_exception!(gpuscope.errors, UsageError);

pub fn to_python(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Read { .. } => ReadError::new_err(message),
        Error::Write { .. } => WriteError::new_err(message),
        Error::MissingData(_) => MissingDataError::new_err(message),
        Error::Usage(_) => UsageError::new_err(message),
        Error::Interrupted => PyKeyboardInterrupt::new_err(message),
    }
}

fn poll(py: Python<'_>, control: &Control) -> PyResult<()> {
    py.check_signals()?;
    py.import("gpuscope._engine.limits")?.call_method1("report", control.progress()).map(drop)
}

/// Runs `work` on the worker threads. An exception from a signal handler, or from whoever
/// watches the progress, cancels it through `control`.
pub fn run<T: Send>(
    py: Python<'_>,
    control: &Control,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let pool = threads::pool().map_err(|error| {
        UsageError::new_err(format!("cannot start worker threads: {error}. Ask for fewer"))
    })?;
    let work = || {
        let (began, outcome) = (Instant::now(), work());
        // glibc keeps what a long pass has freed, and that would add to the next one's peak.
        if began.elapsed() > 20 * POLL {
            // SAFETY: it takes no pointer, and holds the allocator's locks.
            #[cfg(all(target_os = "linux", target_env = "gnu"))]
            unsafe {
                libc::malloc_trim(0)
            };
        }
        outcome
    };
    py.detach(|| {
        let (sender, receiver) = mpsc::channel();
        pool.in_place_scope(|scope| {
            scope.spawn(move |_| drop(sender.send(work())));
            loop {
                match receiver.recv_timeout(POLL) {
                    Ok(outcome) => return outcome.map_err(to_python),
                    Err(RecvTimeoutError::Timeout) => {
                        Python::attach(|py| poll(py, control)).inspect_err(|_| control.cancel())?;
                    }
                    // The work panicked, and the scope is about to pass that on.
                    Err(RecvTimeoutError::Disconnected) => return Err(PyRuntimeError::new_err("")),
                }
            }
        })
    })
}
