//! Turns events into rows, on the writer thread. It remembers only what is live.

use std::mem;

use foldhash::{HashMap, HashSet};
use gpuscope_allocator::{Settings, Sizer};
use gpuscope_format::schema::{memory_events, ranges};
use gpuscope_format::{StrId, word};

use super::event::{Action, Event, Memory, Name, PYTORCH, StackId};
use super::inbox;
use super::stacks::{Frames, Symbols};
use crate::output::Output;

/// What a pool said of a block or a segment when it made it.
#[derive(Clone, Copy)]
struct Held {
    size: u64,
    requested: u64,
    stream: u64,
}

#[derive(Default)]
pub struct Ledger {
    names: Vec<StrId>,
    spare: Vec<Event>,
    symbols: Symbols,
    /// PyTorch's, by device.
    sizers: HashMap<i32, Sizer>,
    settings: Settings,
    /// The other pools', by layer, device and address.
    blocks: HashMap<(Name, i32, u64), Held>,
    segments: HashMap<(Name, i32, u64), Held>,
    /// The layers and devices that were in use before a delayed recording began.
    partial: HashSet<(Name, i32)>,
}

impl Ledger {
    pub fn drain(&mut self, out: &mut Output) {
        let spare = mem::take(&mut self.spare);
        let Some(mut batch) = inbox::visit(|inbox| inbox.take(spare)) else {
            return;
        };
        self.write_stacks(batch.stacks, out);
        for event in batch.events.drain(..) {
            self.write(event, out);
        }
        self.spare = batch.events;
        if batch.dropped > 0 {
            let message = "Pool or operator events were lost, because they came faster than they \
                could be written. Memory figures after the first loss may be wrong.";
            out.diagnostic(word::WARNING, "pool-events-dropped", batch.dropped as i64, message);
        }
        if batch.stacks_skipped > 0 {
            let message = "Allocations have no stack, because unwinding them all would have \
                slowed the job by more than 2%.";
            out.diagnostic(word::INFO, "stacks-skipped", batch.stacks_skipped as i64, message);
        }
    }

    pub fn write_stacks(&mut self, stacks: Vec<(StackId, Frames)>, out: &mut Output) {
        self.symbols.write(stacks, out);
    }

    fn write(&mut self, event: Event, out: &mut Output) {
        match event {
            Event::Memory(event) => {
                let row = self.row(event);
                if row.time_ns < out.window().start_ns
                    && self.partial.insert((event.layer, event.device))
                {
                    out.metadata("history", "partial", row.device, row.layer);
                }
                out.memory(row);
            }
            Event::Span(span) => out.range(ranges::Row {
                start_ns: span.start_ns,
                end_ns: span.end_ns,
                name: self.names[span.name as usize],
                thread: Some(span.thread),
                depth: Some(span.depth.into()),
                kind: Some(span.kind),
            }),
            Event::Name(text) => self.names.push(out.intern(&text)),
            Event::Metadata { key, value, device, layer } => {
                if layer == Some(PYTORCH) && &*key == "allocator_settings" {
                    self.configure(&value, out);
                }
                let layer = layer.map(|layer| self.names[layer as usize]);
                out.metadata(&key, &value, device.map(i64::from), layer);
            }
            Event::Diagnostic { severity, code, message } => {
                out.diagnostic(severity, &code, 1, &message);
            }
        }
    }

    fn configure(&mut self, text: &str, out: &mut Output) {
        let (settings, errors) = Settings::parse_lenient(text);
        for error in errors {
            let message = format!("PyTorch's block sizes were worked out without this: {error}");
            out.diagnostic(word::WARNING, "allocator-setting-unknown", 1, &message);
        }
        if settings != self.settings && !self.sizers.is_empty() {
            let message = format!("The job changed PyTorch's allocator settings to \"{text}\".");
            out.diagnostic(word::INFO, "allocator-settings-changed", 1, &message);
        }
        for sizer in self.sizers.values_mut() {
            sizer.set_settings(settings.clone());
        }
        self.settings = settings;
    }

    fn row(&mut self, event: Memory) -> memory_events::Row {
        let torch = event.layer == PYTORCH;
        let held = if torch { Some(self.size(event)) } else { self.recall(event) };
        let known = |bytes: u64| (bytes != 0).then_some(bytes as i64);
        let failed = event.action == Action::Oom;
        memory_events::Row {
            time_ns: event.time_ns,
            action: match event.action {
                Action::Alloc => word::ALLOC,
                Action::Free => word::FREE,
                Action::FreeRequested => word::FREE_REQUESTED,
                Action::SegmentAlloc => word::SEGMENT_ALLOC,
                Action::SegmentFree => word::SEGMENT_FREE,
                Action::SegmentMap => word::SEGMENT_MAP,
                Action::SegmentUnmap => word::SEGMENT_UNMAP,
                Action::Oom => word::OOM,
            },
            address: (!failed).then_some(event.address as i64),
            size_bytes: held.and_then(|held| known(held.size)),
            requested_bytes: held.and_then(|held| known(held.requested)),
            stream: held.map(|held| held.stream as i64),
            device: (event.device >= 0).then_some(event.device.into()),
            layer: Some(self.names[event.layer as usize]),
            pool: known(event.pool.into()),
            stack: event.stack.map(i64::from),
            thread: known(event.thread as u64),
            device_free_bytes: (failed && torch).then_some(event.address as i64),
            ..Default::default()
        }
    }

    /// PyTorch does not say how large a block is, but that follows from its rules.
    fn size(&mut self, event: Memory) -> Held {
        let Memory { address, size, requested, stream, .. } = event;
        let sizer = self.sizers.entry(event.device);
        let sizer = sizer.or_insert_with(|| Sizer::new(self.settings.clone()));
        let worked_out = match event.action {
            Action::Alloc if size == 0 => Some(sizer.alloc(address, requested)),
            Action::Free => sizer.free(address),
            Action::FreeRequested => sizer.size_of(address),
            action => {
                match action {
                    Action::Alloc => sizer.adopt(address, size),
                    Action::SegmentAlloc => sizer.segment_alloc(address, size),
                    Action::SegmentFree => sizer.segment_free(address),
                    _ => {}
                }
                None
            }
        };
        Held { size: worked_out.unwrap_or(size), requested, stream }
    }

    /// Other pools give only an address when they free. What is older than the recording is unknown.
    fn recall(&mut self, event: Memory) -> Option<Held> {
        let key = (event.layer, event.device, event.address);
        let held = Held { size: event.size, requested: event.requested, stream: event.stream };
        match event.action {
            Action::Free => return self.blocks.remove(&key),
            Action::SegmentFree => return self.segments.remove(&key),
            Action::Alloc => self.blocks.insert(key, held),
            Action::SegmentAlloc => self.segments.insert(key, held),
            _ => None,
        };
        Some(held)
    }
}
