//! The rows of `api_calls`, from CUPTI's callbacks.
//!
//! Once CUDA is running, CUPTI gives its own records of calls only if it sees every call. That
//! costs more than tracing does, and lasts until it is finalised.

use std::cell::Cell;

use gpuscope_format::schema::api_calls::Row;

use crate::nvidia::callbacks::CallbackData;
use crate::nvidia::{calls, cupti};
use crate::runtime::{os, queue, traced};
use crate::sources::host;

/// A runtime call shares its correlation id with the driver calls that it makes, and only the
/// outer call gets a row.
pub fn note(name: &'static str, data: &CallbackData) {
    thread_local! {
        static CORRELATION: Cell<Option<i64>> = const { Cell::new(None) };
        /// The name and the start of the outer call.
        static OPEN: Cell<Option<(&'static str, i64)>> = const { Cell::new(None) };
    }
    let correlation = cupti::correlation(data.correlation);
    if data.call.is_entering() {
        if CORRELATION.replace(correlation) != correlation {
            OPEN.set((!traced::is_between()).then(|| (name, os::now_ns())));
        }
    } else if let Some((_, start_ns)) = OPEN.get().filter(|open| std::ptr::eq(open.0, name)) {
        OPEN.set(None);
        let (end_ns, thread) = (os::now_ns(), os::thread_id());
        host::follow(thread as u32);
        queue::submit(0, move |out| {
            if calls::is_recorded(name) {
                let name = out.intern(name);
                out.push(Row { start_ns, end_ns, name, thread: Some(thread), correlation });
            }
        });
    }
}
