//! Turns events into rows, on the writer thread. It remembers only what is live.

use std::mem;

use foldhash::{HashMap, HashSet};
use gpuscope_allocator::{Settings, Sizer};
use gpuscope_format::schema::memory_events;
use gpuscope_format::{StrId, word};

use super::event::{Event, Memory, Name, PYTORCH};
use super::inbox;
use crate::runtime::output::Output;
use crate::runtime::traced;

/// What a pool said of a block or a segment when it made it.
#[derive(Clone, Copy)]
struct BlockInfo {
    size: u64,
    requested: u64,
    stream: u64,
}

#[derive(Default)]
pub struct RowBuilder {
    names: Vec<StrId>,
    spare: Vec<Event>,
    /// PyTorch's, by device.
    sizers: HashMap<i32, Sizer>,
    settings: Settings,
    /// The other pools', by layer, device and address.
    blocks: HashMap<(Name, i32, u64), BlockInfo>,
    segments: HashMap<(Name, i32, u64), BlockInfo>,
    /// The layers and devices that were in use before a delayed recording began.
    partial: HashSet<(Name, i32)>,
}

impl RowBuilder {
    pub fn drain(&mut self, out: &mut Output) {
        let spare = mem::take(&mut self.spare);
        let Some((mut events, dropped)) = inbox::visit(|inbox| inbox.take(spare)) else {
            return;
        };
        for event in events.drain(..) {
            self.write(event, out);
        }
        self.spare = events;
        if dropped > 0 {
            let message = "Pool events were lost, because they came faster than they \
                could be written. Memory figures after the first loss may be wrong.";
            out.diagnostic(word::WARNING, "pool-events-dropped", dropped as i64, message);
        }
    }

    fn write(&mut self, event: Event, out: &mut Output) {
        match event {
            Event::Memory(event) => {
                let row = self.row(event);
                if (row.time_ns < out.window().start_ns || traced::is_continuous())
                    && self.partial.insert((event.layer, event.device))
                {
                    out.metadata("history", "partial", row.device, row.layer);
                }
                out.memory(row);
            }
            Event::Name(text) => self.names.push(out.intern(&text)),
            Event::Metadata { key, value, device, layer } => {
                if layer == Some(PYTORCH) && &*key == "allocator_settings" {
                    self.configure(&value, out);
                }
                let layer = layer.map(|layer| self.names[layer as usize]);
                out.metadata(&key, &value, device.map(i64::from), layer);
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
        let block = if torch { Some(self.size(event)) } else { self.look_up(event) };
        let known = |bytes: u64| (bytes != 0).then_some(bytes as i64);
        let failed = event.action == word::OOM;
        memory_events::Row {
            time_ns: event.time_ns,
            action: event.action,
            address: (!failed).then_some(event.address as i64),
            size_bytes: block.and_then(|block| known(block.size)),
            requested_bytes: block.and_then(|block| known(block.requested)),
            stream: block.map(|block| block.stream as i64),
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
    fn size(&mut self, event: Memory) -> BlockInfo {
        let Memory { address, size, requested, stream, .. } = event;
        let sizer = self.sizers.entry(event.device);
        let sizer = sizer.or_insert_with(|| Sizer::new(self.settings.clone()));
        let worked_out = match event.action {
            word::ALLOC if size == 0 => Some(sizer.alloc(address, requested)),
            word::FREE => sizer.free(address),
            word::FREE_REQUESTED => sizer.size_of(address),
            action => {
                match action {
                    word::ALLOC => sizer.adopt(address, size),
                    word::SEGMENT_ALLOC => sizer.segment_alloc(address, size),
                    word::SEGMENT_FREE => sizer.segment_free(address),
                    _ => {}
                }
                None
            }
        };
        BlockInfo { size: worked_out.unwrap_or(size), requested, stream }
    }

    /// Other pools give only an address when they free. What is older than the recording is unknown.
    fn look_up(&mut self, event: Memory) -> Option<BlockInfo> {
        let key = (event.layer, event.device, event.address);
        let block =
            BlockInfo { size: event.size, requested: event.requested, stream: event.stream };
        match event.action {
            word::FREE => return self.blocks.remove(&key),
            word::SEGMENT_FREE => return self.segments.remove(&key),
            word::ALLOC => self.blocks.insert(key, block),
            word::SEGMENT_ALLOC => self.segments.insert(key, block),
            _ => None,
        };
        Some(block)
    }
}
