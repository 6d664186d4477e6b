//! CUPTI's one callback subscription, shared by allocation stacks and by pacing.

use std::ffi::{c_int, c_void};

use super::api::Cupti;
use super::calls::{self, DRIVER};
use crate::{os, pacing, pools};

const ENTER: u32 = 0;

/// `CUpti_CallbackData`.
#[repr(C)]
struct CallbackData {
    site: u32,
    pointers: [usize; 5],
    context: u32,
    scratch: usize,
    correlation: u32,
}

pub struct Subscription {
    cupti: &'static Cupti,
    handle: usize,
}

impl Subscription {
    pub fn new(cupti: &'static Cupti, paced: bool) -> Result<Subscription, c_int> {
        let mut handle = 0;
        // SAFETY: `handle` is writable, and `called` has the signature of a callback.
        match unsafe { cupti.api.cuptiSubscribe(&mut handle, called, std::ptr::null_mut()) } {
            0 => {}
            status => return Err(status),
        }
        let wanted = |name: &str| {
            pools::ALLOCATING_CALLS.contains(&name) || paced && calls::launches_kernel(name)
        };
        for id in cupti.calls.ids(DRIVER, wanted) {
            // SAFETY: the handle is subscribed.
            unsafe { cupti.api.cuptiEnableCallback(1, handle, DRIVER, id) };
        }
        Ok(Subscription { cupti, handle })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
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
    os::guard((), || match Cupti::get().and_then(|cupti| cupti.calls.name(domain, id)) {
        Some(_) if data.site != ENTER => {}
        Some(name) if calls::launches_kernel(name) => pacing::before_launch(),
        Some(_) => pools::allocating(data.correlation),
        None => {}
    });
}
