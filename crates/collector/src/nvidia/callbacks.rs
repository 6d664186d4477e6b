//! CUPTI's one callback subscription, shared by the sources that listen to driver calls.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use super::calls::DRIVER;
use super::cupti::Cupti;
use crate::runtime::os;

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

pub struct Subscription {
    cupti: &'static Cupti,
    handle: usize,
}

impl Subscription {
    pub fn new(cupti: &'static Cupti) -> Result<Subscription, c_int> {
        let mut handle = 0;
        // SAFETY: `handle` is writable, and `called` has the signature of a callback.
        match unsafe { cupti.api.cuptiSubscribe(&mut handle, called, std::ptr::null_mut()) } {
            0 => Ok(Subscription { cupti, handle }),
            status => Err(status),
        }
    }

    pub fn listen(&self, listeners: &[Listener], on_node: NodeHandler) {
        NODE_HANDLER.get_or_init(|| on_node);
        for id in [GRAPHNODE_CREATED, GRAPHNODE_CLONED] {
            // SAFETY: the handle is subscribed.
            unsafe { self.cupti.api.cuptiEnableCallback(1, self.handle, RESOURCE, id) };
        }
        let handlers = |(name, id): (&String, u32)| {
            listeners.iter().filter(|it| (it.wants)(id, name)).map(|it| it.called).collect()
        };
        let names = self.cupti.calls.of_driver().iter();
        let table: &mut Vec<Vec<_>> = Box::leak(Box::new(names.zip(0..).map(handlers).collect()));
        HANDLERS.store(table, SeqCst);
        for (_, id) in table.iter().zip(0..).filter(|(handlers, _)| !handlers.is_empty()) {
            // SAFETY: the handle is subscribed.
            unsafe { self.cupti.api.cuptiEnableCallback(1, self.handle, DRIVER, id) };
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: the handle is subscribed.
        unsafe { self.cupti.api.cuptiUnsubscribe(self.handle) };
    }
}

unsafe extern "C" fn called(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    os::guard(None, || {
        if domain == RESOURCE && [GRAPHNODE_CREATED, GRAPHNODE_CLONED].contains(&id) {
            // SAFETY: this is the data of these two callbacks.
            let graph = unsafe { data.cast::<ResourceData>().as_ref()?.graph.as_ref()? };
            return NODE_HANDLER.get()?(graph, id == GRAPHNODE_CLONED);
        }
        let name = Cupti::get().filter(|_| domain == DRIVER)?.calls.name(domain, id)?;
        // SAFETY: a table is never freed, and this is the data of the driver's domain.
        let (table, data) = unsafe { (HANDLERS.load(SeqCst).as_ref()?, &*data.cast()) };
        table.get(id as usize)?.iter().for_each(|handler| handler(id, name, data));
        Some(())
    });
}
