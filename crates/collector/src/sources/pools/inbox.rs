//! The bounded buffer between the job's threads and the writer thread.

use std::mem;
use std::sync::Mutex;

use foldhash::HashMap;
use gpuscope_format::word;

use super::event::{Event, Memory, Name, PYTORCH};
use crate::runtime::os::{self, PerProcess};
use crate::runtime::queue;
use crate::sources::accesses;

/// About 37 MB, which is reached only while the writer is stalled.
const MAX_EVENTS: usize = 1 << 19;
const MAX_NAMES: usize = 1 << 18;
const MAX_NAME_BYTES: usize = 1024;
/// How long a `free_requested` is kept back in case its `free` comes next.
const PAIRING_NS: i64 = 20_000_000;

static INBOX: PerProcess<Mutex<Inbox>> = PerProcess::new();

pub struct Inbox {
    events: Vec<Event>,
    dropped: u64,
    names: HashMap<Box<[u8]>, Name>,
    pub torch: super::torch::State,
}

impl Default for Inbox {
    fn default() -> Self {
        let mut inbox = Inbox {
            events: Vec::new(),
            dropped: 0,
            names: HashMap::default(),
            torch: Default::default(),
        };
        assert_eq!(inbox.name(b"pytorch"), Some(PYTORCH));
        inbox
    }
}

impl Inbox {
    /// `None` when there are too many names, which counts as a dropped event.
    pub fn name(&mut self, text: &[u8]) -> Option<Name> {
        let text = &text[..text.len().min(MAX_NAME_BYTES)];
        if let Some(&name) = self.names.get(text) {
            return Some(name);
        }
        if self.names.len() == MAX_NAMES {
            self.dropped += 1;
            return None;
        }
        let name = self.names.len() as Name;
        self.names.insert(text.into(), name);
        self.events.push(Event::Name(String::from_utf8_lossy(text).into()));
        Some(name)
    }

    #[inline(always)]
    pub fn push(&mut self, event: Event) {
        if self.events.len() < MAX_EVENTS {
            self.events.push(event);
        } else {
            self.dropped += 1;
        }
    }

    pub fn push_memory(&mut self, event: Memory) {
        let Memory { layer, device, address, size, requested, .. } = event;
        match event.action {
            word::ALLOC => accesses::pool_block(layer, device, address, Some(size.max(requested))),
            word::FREE => accesses::pool_block(layer, device, address, None),
            _ => {}
        }
        self.push(Event::Memory(event));
        // The next slots are in the cache of the writer thread's core, and would stall the job.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and changes nothing.
        unsafe {
            let ahead = self.events.as_ptr().wrapping_add(self.events.len() + 2).addr();
            std::arch::asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) ahead);
        }
    }

    /// A free that completes as soon as it is requested becomes one event. Says whether it did.
    pub fn complete_free(&mut self, device: i32, address: u64) -> bool {
        let Some(Event::Memory(last)) = self.events.last_mut() else { return false };
        let is_it =
            (last.action, last.device, last.address) == (word::FREE_REQUESTED, device, address);
        if is_it {
            last.action = word::FREE;
            accesses::pool_block(last.layer, device, address, None);
        }
        is_it
    }

    /// Takes the events and the count of dropped ones. It leaves `spare` in their place, so that
    /// no thread of the job has to grow a buffer.
    pub fn take(&mut self, spare: Vec<Event>) -> (Vec<Event>, u64) {
        let mut events = mem::replace(&mut self.events, spare);
        self.events.extend(events.pop_if(|event| {
            matches!(event, Event::Memory(last) if last.action == word::FREE_REQUESTED
                && os::now_ns() - last.time_ns < PAIRING_NS
                && queue::is_open())
        }));
        (events, mem::take(&mut self.dropped))
    }
}

/// For the job's threads. It does nothing unless something is being recorded.
pub fn with<T>(work: impl FnOnce(&mut Inbox) -> T) -> Option<T> {
    if !queue::is_open() {
        return None;
    }
    let mut inbox = os::lock(INBOX.get());
    // Again, or an event could slip in after the file has ended, and end up in the next recording.
    queue::is_open().then(|| work(&mut inbox))
}

/// For our own threads.
pub fn visit<T>(work: impl FnOnce(&mut Inbox) -> T) -> Option<T> {
    os::lock_or_give_up(INBOX.get()).map(|mut inbox| work(&mut inbox))
}
