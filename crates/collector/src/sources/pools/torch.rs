//! PyTorch's caching allocator, through the tracker list that it keeps for NCCL.
//!
//! A tracker is called for every event, under the allocator's lock, whether or not the memory
//! history is on. So the job's own history is left alone, and no event is built in Python.

use std::ffi::{c_char, c_int, c_void};
use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use gpuscope_format::{StrId, word};
use object::{Object, ObjectSymbol};

use super::api::enter;
use super::event::{Memory, PYTORCH, has_stack};
use super::inbox::{self, Inbox};
use super::small_blocks::{SmallBlocks, needs_stack};
use crate::runtime::dynamic::Library;
use crate::runtime::{elf, os, queue};
use crate::stacks;

const ALLOCATOR: &str = "_ZN3c104cuda20CUDACachingAllocator9allocatorE";
const VTABLE: &str = "_ZTVN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocatorE";
const ATTACH: &str = "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator27attachAllocatorTraceTracker";
/// `std::function<void(const TraceEntry&)>` of libstdc++. The entry changed namespace in 2.11.
const ARGUMENTS: [&str; 2] = [
    "ESt8functionIFvRKNS1_10TraceEntryEEE",
    "ESt8functionIFvRKNS_22CachingDeviceAllocator10TraceEntryEEE",
];

/// How `TraceEntry` starts. The Python hook checks this before it attaches.
#[repr(C)]
struct Entry {
    action: c_int,
    device: i8,
    address: u64,
    context: [usize; 2],
    stream: u64,
    size: u64,
}

/// What follows it from 2.8 on.
type PoolId = [u64; 2];

const SNAPSHOT: c_int = 7;

/// The `std::function` of libstdc++, holding a callable with no state.
#[repr(C)]
struct Function {
    storage: [usize; 2],
    manager: unsafe extern "C" fn(*mut usize, *const usize, c_int) -> bool,
    invoker: unsafe extern "C" fn(*const c_void, *const Entry),
}

static HAS_POOL_ID: AtomicBool = AtomicBool::new(false);
static FOLLOWING: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct State {
    pools: HashMap<PoolId, u32>,
    small: SmallBlocks,
    start: Option<Start>,
    /// Whether the hook has started in this recording.
    started: bool,
}

/// Events wait here while the hook lists what is older than the recording.
struct Start {
    time_ns: i64,
    thread: i64,
    /// How many devices the hook's snapshot has passed.
    listed: i32,
    waiting: Vec<Memory>,
}

impl State {
    /// Private pools are numbered from 1, in the order of their first events.
    fn pool(&mut self, id: PoolId) -> u32 {
        if id == [0, 0] {
            return 0;
        }
        let next = self.pools.len() as u32 + 1;
        *self.pools.entry(id).or_insert(next)
    }
}

fn action(number: c_int) -> Option<StrId> {
    use word::*;
    let first =
        [ALLOC, FREE_REQUESTED, FREE, SEGMENT_ALLOC, SEGMENT_FREE, SEGMENT_MAP, SEGMENT_UNMAP];
    if number == SNAPSHOT + 1 { Some(OOM) } else { first.get(number as usize).copied() }
}

/// Copies and destroys nothing, and answers questions about the callable's type with null.
unsafe extern "C" fn manage(result: *mut usize, _source: *const usize, _task: c_int) -> bool {
    // SAFETY: libstdc++ always passes a function's storage.
    unsafe { result.write(0) };
    false
}

unsafe extern "C" fn track(_storage: *const c_void, entry: *const Entry) {
    if !FOLLOWING.load(Relaxed) || !queue::is_open() {
        return;
    }
    // SAFETY: PyTorch passes a live `TraceEntry`, which has a pool id when the hook said so.
    let (entry, pool) = unsafe {
        let pool = HAS_POOL_ID.load(Relaxed).then(|| entry.add(1).cast::<PoolId>().read());
        (&*entry, pool.unwrap_or_default())
    };
    os::guard((), || match action(entry.action) {
        Some(action) => {
            let is_wanted = has_stack(action) && (action != word::ALLOC || needs_stack(entry.size));
            let stack = is_wanted.then(|| stacks::capture(entry.size)).and_then(stacks::intern);
            inbox::with(|inbox| note(inbox, action, entry, pool, stack));
        }
        None if entry.action == SNAPSHOT => enter(pass_device),
        None => {}
    });
}

fn note(
    inbox: &mut Inbox,
    action: StrId,
    entry: &Entry,
    pool: PoolId,
    stack: Option<stacks::StackId>,
) {
    if let word::ALLOC | word::FREE = action {
        inbox.torch.small.count(entry.size, if action == word::ALLOC { 1 } else { -1 });
    }
    if !inbox.torch.started
        || action == word::FREE && inbox.complete_free(entry.device.into(), entry.address)
    {
        return;
    }
    let is_block = matches!(action, word::ALLOC | word::FREE | word::FREE_REQUESTED);
    let (size, requested) = if is_block { (0, entry.size) } else { (entry.size, 0) };
    let event = Memory {
        time_ns: os::unique_now_ns(),
        action,
        layer: PYTORCH,
        device: entry.device.into(),
        address: entry.address,
        size,
        requested,
        stream: entry.stream,
        pool: inbox.torch.pool(pool),
        stack,
        thread: os::thread_id() as i32,
    };
    match &mut inbox.torch.start {
        Some(start) => start.waiting.push(event),
        None => inbox.push_memory(event),
    }
}

/// A snapshot visits the devices in order, and tells the trackers of each under its lock. What
/// other threads did on that device until then is in the snapshot, and must not count twice.
fn pass_device(inbox: &mut Inbox) {
    if let Some(start) = &mut inbox.torch.start
        && start.thread == os::thread_id()
    {
        start.waiting.retain(|event| event.device != start.listed);
        start.listed += 1;
    }
}

/// The method is not exported, so its address comes from the library's own symbol table. Its
/// mangled name spells out its signature, which makes the call safe in any release.
fn attach() -> Result<(), &'static std::ffi::CStr> {
    let library = elf::named("libc10_cuda.so").ok_or(c"libc10_cuda.so is not loaded")?;
    let bytes = elf::map(&library.path()).ok_or(c"libc10_cuda.so cannot be read")?;
    let file = object::File::parse(&*bytes).map_err(|_| c"libc10_cuda.so cannot be read")?;
    if file.symbol_table().is_none() {
        return Err(c"this build of libc10_cuda.so is stripped of its symbols");
    }
    let find = |wanted: &dyn Fn(&str) -> bool| {
        let mut defined = file.symbols().filter(|symbol| symbol.is_definition());
        let symbol = defined.find(|symbol| symbol.name().is_ok_and(wanted));
        symbol.map(|symbol| library.base + symbol.address() as usize)
    };
    let unknown = c"its allocator has an unknown interface";
    let vtable = find(&|name| name == VTABLE).ok_or(unknown)?;
    let method =
        find(&|name| name.strip_prefix(ATTACH).is_some_and(|rest| ARGUMENTS.contains(&rest)));
    let method = method.ok_or(unknown)?;
    let current =
        Library::loaded(library.path()).and_then(|it| it.address(ALLOCATOR)).ok_or(unknown)?;
    // SAFETY: the symbol is an atomic pointer to an allocator, which starts with its vtable pointer.
    let (allocator, its_vtable) = unsafe {
        let allocator = (current as *const *const usize).read();
        (allocator, allocator.as_ref().copied())
    };
    // This also proves that the file on disk is the one that was loaded.
    if its_vtable != Some(vtable + 2 * size_of::<usize>()) {
        return Err(c"its allocator is not the native one");
    }
    let mut tracker = Function { storage: [0; 2], manager: manage, invoker: track };
    // SAFETY: the name gives the signature, and the object is of the method's class. C++ passes a
    // `std::function` as a pointer to the caller's copy. This library is never unloaded.
    unsafe {
        let method: unsafe extern "C" fn(*const usize, *mut Function) = mem::transmute(method);
        method(allocator, &mut tracker);
    }
    Ok(())
}

/// Starts to follow the allocator, which must be initialised. Events wait until
/// `gpuscope_torch_listed`. Returns null, or why it cannot.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_torch_follow(has_pool_id: bool) -> *const c_char {
    // A tracker cannot be removed, so later recordings use the first one.
    static ATTACHED: OnceLock<Result<(), &std::ffi::CStr>> = OnceLock::new();
    HAS_POOL_ID.store(has_pool_id, Relaxed);
    stacks::prepare();
    if let Err(reason) = ATTACHED.get_or_init(|| os::guard(Err(c"an internal error"), attach)) {
        return reason.as_ptr();
    }
    enter(|inbox| {
        let (time_ns, thread) = (os::unique_now_ns(), os::thread_id());
        inbox.torch.start = Some(Start { time_ns, thread, listed: 0, waiting: Vec::new() });
        inbox.torch.started = true;
    });
    FOLLOWING.store(true, Relaxed);
    std::ptr::null()
}

/// A segment or a block that is older than the recording, with the action that would have made it.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_torch_adopt(
    number: c_int,
    device: c_int,
    address: u64,
    size: u64,
    requested: u64,
    stream: u64,
    pool_first: u64,
    pool_second: u64,
) {
    enter(|inbox| {
        let (Some(action), Some(start)) = (action(number), &inbox.torch.start) else { return };
        let event = Memory {
            time_ns: start.time_ns,
            action,
            layer: PYTORCH,
            device,
            address,
            size,
            requested,
            stream,
            // Later events could not name the pool, so neither does this one.
            pool: if HAS_POOL_ID.load(Relaxed) {
                inbox.torch.pool([pool_first, pool_second])
            } else {
                0
            },
            stack: None,
            thread: 0,
        };
        inbox.push_memory(event);
    });
}

/// All that is older than the recording has been adopted.
#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_torch_listed() {
    enter(|inbox| {
        for event in inbox.torch.start.take().into_iter().flat_map(|start| start.waiting) {
            inbox.push_memory(event);
        }
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn gpuscope_torch_unfollow() {
    FOLLOWING.store(false, Relaxed);
}
