//! CUPTI's one callback subscription, shared by the sources that listen to driver calls.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

use super::calls::{DRIVER, RUNTIME};
use super::cupti::Cupti;
use crate::runtime::os::{self, PerProcess};

const ENTER: u32 = 0;
const RESOURCE: u32 = 3;
const GRAPHNODE_CREATED: u32 = 13;
const GRAPHNODE_CLONED: u32 = 20;
pub const MULTIPLE_SUBSCRIBERS: c_int = 39;

/// How the data of a callback on a driver call starts, in CUPTI and in the Sanitizer API.
#[repr(C)]
pub struct CallData {
    site: u32,
    pub function: *const c_char,
    pub params: *const usize,
    pub result: *const c_int,
    pub symbol: *const c_char,
}

/// `CUpti_CallbackData`.
#[repr(C)]
pub struct CallbackData {
    pub call: CallData,
    pub context: usize,
    context_id: u32,
    scratch: usize,
    pub correlation: u32,
}

/// `CUpti_ResourceData`, in a callback about a graph.
#[repr(C)]
struct ResourceData {
    context: usize,
    stream: usize,
    graph: *const GraphData,
}

/// How `CUpti_GraphData` starts.
#[repr(C)]
pub struct GraphData {
    graph: usize,
    original_graph: usize,
    pub node: usize,
    pub original_node: usize,
}

impl CallData {
    pub fn is_entering(&self) -> bool {
        self.site == ENTER
    }
}

/// Both functions take a driver call's id and its plain name.
pub struct Listener {
    pub wants: fn(u32, &str) -> bool,
    /// Runs on the job's thread, as it enters and as it leaves a wanted call.
    pub called: Handler,
}

type Handler = fn(u32, &str, &CallbackData);

/// The handlers of each call, by its id. A table is never freed, as a callback may be reading it.
static HANDLERS: AtomicPtr<Vec<Vec<Handler>>> = AtomicPtr::new(std::ptr::null_mut());

/// Runs on the job's thread for each new node of a graph, and is told whether that is a clone.
type NodeHandler = fn(&GraphData, bool) -> Option<()>;

static NODE_HANDLER: OnceLock<NodeHandler> = OnceLock::new();

/// Runs before any listener, for each call of either interface that has a callback. It takes the
/// call's domain and its plain name.
pub static CALL_HANDLER: OnceLock<fn(u32, &'static str, &CallbackData)> = OnceLock::new();

/// The handle of the subscription, while there is one.
static SUBSCRIBER: PerProcess<Mutex<Option<usize>>> = PerProcess::new();

/// Does nothing without a subscription.
fn enable(cupti: &Cupti, domain: u32, ids: impl IntoIterator<Item = u32>) {
    if let Some(handle) = *os::lock(SUBSCRIBER.get()) {
        for id in ids {
            // SAFETY: the handle is subscribed.
            unsafe { cupti.api.cuptiEnableCallback(1, handle, domain, id) };
        }
    }
}

/// Gives `CALL_HANDLER` more calls, until the subscription ends.
pub fn add_calls(cupti: &Cupti, which: fn(&str) -> bool) {
    for domain in [RUNTIME, DRIVER] {
        enable(cupti, domain, cupti.calls.ids(domain, which));
    }
}

pub struct Subscription(&'static Cupti);

impl Subscription {
    pub fn new(cupti: &'static Cupti) -> Result<Subscription, c_int> {
        let mut handle = 0;
        // SAFETY: `handle` is writable, and `called` has the signature of a callback.
        match unsafe { cupti.api.cuptiSubscribe(&mut handle, called, std::ptr::null_mut()) } {
            0 => *os::lock(SUBSCRIBER.get()) = Some(handle),
            status => return Err(status),
        }
        Ok(Subscription(cupti))
    }

    pub fn listen(&self, listeners: &[Listener], on_node: NodeHandler) {
        NODE_HANDLER.get_or_init(|| on_node);
        let handlers = |(name, id): (&String, u32)| {
            listeners.iter().filter(|it| (it.wants)(id, name)).map(|it| it.called).collect()
        };
        let names = self.0.calls.of_driver().iter();
        let table: Vec<Vec<_>> = names.zip(0..).map(handlers).collect();
        HANDLERS.store(Box::leak(Box::new(table)), SeqCst);
        self.enable_listeners();
    }

    /// Asks CUPTI for the callbacks of the latest `listen`.
    pub fn enable_listeners(&self) {
        enable(self.0, RESOURCE, [GRAPHNODE_CREATED, GRAPHNODE_CLONED]);
        // SAFETY: a table is never freed.
        let table = unsafe { HANDLERS.load(SeqCst).as_ref() }.into_iter().flatten();
        enable(self.0, DRIVER, table.zip(0..).filter(|it| !it.0.is_empty()).map(|it| it.1));
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let handle = os::lock(SUBSCRIBER.get()).take();
        // SAFETY: the handle is subscribed.
        handle.map(|handle| unsafe { self.0.api.cuptiUnsubscribe(handle) });
    }
}

unsafe extern "C" fn called(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    os::guard(None, || {
        if domain == RESOURCE && [GRAPHNODE_CREATED, GRAPHNODE_CLONED].contains(&id) {
            // SAFETY: this is the data of these two callbacks.
            let graph = unsafe { data.cast::<ResourceData>().as_ref()?.graph.as_ref()? };
            return NODE_HANDLER.get()?(graph, id == GRAPHNODE_CLONED);
        }
        let name = Cupti::get()?.calls.name(domain, id)?;
        // SAFETY: a table is never freed, and only a call has a name.
        let (table, data) = unsafe { (HANDLERS.load(SeqCst).as_ref()?, &*data.cast()) };
        CALL_HANDLER.get().inspect(|handler| handler(domain, name, data));
        let handlers = table.get(id as usize).filter(|_| domain == DRIVER)?;
        handlers.iter().for_each(|handler| handler(id, name, data));
        Some(())
    });
}
