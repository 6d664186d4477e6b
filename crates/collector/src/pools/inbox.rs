//! The bounded buffer between the job's threads and the writer thread.

use std::mem;
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use foldhash::HashMap;

use super::event::{Action, Event, Memory, Name, PYTORCH};
use super::stacks::{Frames, Table};
use crate::os::{self, PerProcess};
use crate::{accesses, queue};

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
    latest_ns: i64,
    pub stacks: Table,
    pub torch: super::torch::State,
}

/// All that has arrived since the last one.
pub struct Batch {
    pub stacks: Vec<(u32, Frames)>,
    pub events: Vec<Event>,
    pub dropped: u64,
    pub stacks_skipped: u64,
}

impl Default for Inbox {
    fn default() -> Self {
        let mut inbox = Inbox {
            events: Vec::new(),
            dropped: 0,
            names: HashMap::default(),
            latest_ns: 0,
            stacks: Table::default(),
            torch: Default::default(),
        };
        assert_eq!(inbox.name(b"pytorch"), Some(PYTORCH));
        inbox
    }
}

impl Inbox {
    /// The time, never the same twice, so that sorting by time keeps an allocator's own order.
    pub fn now_ns(&mut self) -> i64 {
        self.latest_ns = os::now_ns().max(self.latest_ns + 1);
        self.latest_ns
    }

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

    pub fn push(&mut self, event: Event) {
        if self.events.len() < MAX_EVENTS {
            self.events.push(event);
        } else {
            self.dropped += 1;
        }
    }

    /// A free that completes as soon as it is requested becomes one event.
    pub fn push_memory(&mut self, event: Memory) {
        let Memory { layer, device, address, size, requested, .. } = event;
        match event.action {
            Action::Alloc => {
                accesses::pool_block(layer, device, address, Some(size.max(requested)))
            }
            Action::Free => accesses::pool_block(layer, device, address, None),
            _ => {}
        }
        if event.action == Action::Free
            && let Some(Event::Memory(last)) = self.events.last_mut()
            && last.action == Action::FreeRequested
            && (last.address, last.device) == (event.address, event.device)
        {
            last.action = Action::Free;
        } else {
            self.push(Event::Memory(event));
        }
    }

    /// Takes the events, and leaves `spare` in their place so that no thread of the job has to
    /// grow a buffer.
    pub fn take(&mut self, spare: Vec<Event>) -> Batch {
        let mut events = mem::replace(&mut self.events, spare);
        self.events.extend(events.pop_if(|event| {
            matches!(event, Event::Memory(last) if last.action == Action::FreeRequested
                && os::now_ns() - last.time_ns < PAIRING_NS
                && queue::is_open())
        }));
        Batch {
            stacks: self.stacks.take_fresh(),
            events,
            dropped: mem::take(&mut self.dropped),
            stacks_skipped: self.stacks.take_skipped(),
        }
    }
}

/// For the job's threads. It does nothing unless something is being recorded.
pub fn with<T>(work: impl FnOnce(&mut Inbox) -> T) -> Option<T> {
    if !queue::is_open() {
        return None;
    }
    let mut inbox = os::lock(INBOX.get());
    // Again, or an event could slip in after `clear` and end up in the next recording.
    queue::is_open().then(|| work(&mut inbox))
}

/// For the writer thread. It gives up in the end, since a fatal signal may have stopped the
/// thread that holds the lock.
pub fn visit<T>(work: impl FnOnce(&mut Inbox) -> T) -> Option<T> {
    let mut guard = None;
    os::wait_until(Duration::from_millis(250), || {
        guard = (0..10_000).find_map(|_| match INBOX.get().try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        });
        guard.is_some()
    });
    guard.map(|mut inbox| work(&mut inbox))
}

pub fn clear() {
    visit(mem::take);
}
