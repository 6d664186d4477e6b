//! CUPTI's one callback subscription, shared by allocation stacks, pacing and counters.

use std::ffi::{c_int, c_void};

use super::api::Cupti;
use super::calls::{self, DRIVER};
use super::counters::{self, Counting};
use crate::options::Options;
use crate::{accesses, os, pacing, pools};

const ENTER: u32 = 0;

/// `CUpti_CallbackData`.
#[repr(C)]
pub struct CallbackData {
    site: u32,
    pub function: usize,
    pub params: usize,
    pub result: usize,
    pub symbol: usize,
    pub context: usize,
    context_id: u32,
    scratch: usize,
    pub correlation: u32,
}

pub struct Subscription {
    cupti: &'static Cupti,
    handle: usize,
    counting: Option<Counting>,
}

impl Subscription {
    pub fn new(cupti: &'static Cupti, options: &Options) -> Result<Subscription, c_int> {
        let mut handle = 0;
        // SAFETY: `handle` is writable, and `called` has the signature of a callback.
        match unsafe { cupti.api.cuptiSubscribe(&mut handle, called, std::ptr::null_mut()) } {
            0 => {}
            status => {
                if options.counters {
                    counters::give_up("another profiler has CUPTI's callbacks.".into());
                }
                return Err(status);
            }
        }
        let counting = options.counters.then(|| Counting::start(cupti, options)).flatten();
        let wanted = |name: &str| {
            pools::ALLOCATING_CALLS.contains(&name)
                || options.separate_energy_s.is_some() && calls::launches_kernel(name)
                || counting.is_some() && counters::is_watched(name)
        };
        for id in cupti.calls.ids(DRIVER, wanted).chain(accesses::call_ids()) {
            // SAFETY: the handle is subscribed.
            unsafe { cupti.api.cuptiEnableCallback(1, handle, DRIVER, id) };
        }
        Ok(Subscription { cupti, handle, counting })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.counting = None;
        // SAFETY: the handle is subscribed.
        unsafe { self.cupti.api.cuptiUnsubscribe(self.handle) };
    }
}

unsafe extern "C" fn called(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    if domain != DRIVER {
        return;
    }
    // SAFETY: this is the data of the driver's domain.
    let data = unsafe { &*data.cast::<CallbackData>() };
    if accesses::is_on() {
        // SAFETY: as above.
        return unsafe { accesses::called(id, (&raw const *data).cast(), Some(data.correlation)) };
    }
    os::guard((), || {
        let Some(name) = Cupti::get().and_then(|cupti| cupti.calls.name(domain, id)) else {
            return;
        };
        match name {
            _ if data.site != ENTER => {}
            _ if calls::launches_kernel(name) => pacing::before_launch(),
            _ if pools::ALLOCATING_CALLS.contains(&name) => pools::allocating(data.correlation),
            _ => {}
        }
        counters::called(name, data, data.site == ENTER);
    });
}
