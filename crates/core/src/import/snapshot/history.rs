//! Writes a device's history as memory events that lead from nothing to its final state.
//!
//! The history is a ring buffer, and may start mid-run. Undoing it from the final state gives
//! what was in place at its start, which is written first.

use gpuscope_allocator::{Segment, Settings, Sizer};
use gpuscope_format::schema::memory_events::Row;
use gpuscope_format::{Cell, NULL, StrId, word};

use super::device::{Block, Clock, Device, Entries, Entry, State};
use super::fact;
use crate::Sink;

/// Returns the state before the first entry, and a cell for each entry with what the final state
/// adds to it: the pool of a segment, the size of a block that is still there, or, for a request
/// to free, 1 if it stands for the free itself.
fn rewind(device: &Device, entries: &Entries, settings: &Settings) -> (State, Vec<i64>) {
    let (mut state, mut added) = (device.end.clone(), vec![NULL; device.history.len()]);
    // PyTorch can be told to leave out an action.
    let completes = entries.has(word::FREE);
    for (&index, added) in device.history.iter().zip(&mut added).rev() {
        let mut entry = entries.get(index);
        let address = entry.address.unwrap_or_default();
        let pending = || state.blocks.get(&address).is_some_and(|block| block.pending);
        if entry.action == word::FREE_REQUESTED && !completes && !pending() {
            (entry.action, *added) = (word::FREE, 1);
        }
        match entry.action {
            word::ALLOC => {
                *added = state.blocks.remove(&address).and_then(|block| block.size).to_cell();
                bound_neighbour(&mut state, address, settings);
            }
            word::FREE => {
                let (requested, stream) = (Some(entry.size), entry.stream);
                let block = Block { requested, stream, freed: true, ..Block::default() };
                state.blocks.insert(address, block);
            }
            word::FREE_REQUESTED => {
                state.blocks.entry(address).and_modify(|block| block.pending = false);
            }
            word::SEGMENT_ALLOC | word::SEGMENT_MAP => {
                *added = pool_at(&state, address).to_cell();
                state.segments.cut(address, entry.size);
            }
            word::SEGMENT_FREE | word::SEGMENT_UNMAP => _ = state.segments.add(segment(&entry)),
            _ => {}
        }
    }
    (state, added)
}

/// A large block keeps a remainder that is too small to split off. For one that is older than
/// the history, an allocation just beyond it is what shows that it did.
fn bound_neighbour(state: &mut State, address: i64, settings: &Settings) {
    let segment = state.segments.holding(address).filter(|segment| !segment.expandable);
    let lower =
        segment.and_then(|segment| state.blocks.range_mut(segment.address..address).next_back());
    if let Some((&start, block @ Block { size: None, .. })) = lower {
        let (room, rounded) =
            ((address - start) as u64, settings.round(block.requested.unwrap_or(0) as u64));
        block.size = (settings.taken(rounded, room) == room).then_some(room as i64);
    }
}

fn pool_at(state: &State, address: i64) -> Option<i64> {
    Option::from_cell(state.segments.holding(address)?.pool)
}

fn segment(entry: &Entry) -> Segment {
    Segment {
        address: entry.address.unwrap_or_default(),
        size: entry.size,
        stream: entry.stream.to_cell(),
        pool: entry.pool.to_cell(),
        expandable: matches!(entry.action, word::SEGMENT_MAP | word::SEGMENT_UNMAP),
        first_size: entry.size,
    }
}

/// Writes events, and follows the state that they make.
struct Events<'a> {
    sink: &'a mut Sink,
    /// What every row has, the time included.
    row: Row,
    state: State,
    sizer: Sizer,
}

impl Events<'_> {
    fn grow(&mut self, segment: Segment, stack: Option<i64>) {
        self.state.segments.add(segment);
        if !segment.expandable {
            self.sizer.segment_alloc(segment.address as u64, segment.size as u64);
        }
        let action = if segment.expandable { word::SEGMENT_MAP } else { word::SEGMENT_ALLOC };
        self.segment_row(action, segment, stack);
    }

    fn shrink(&mut self, mut segment: Segment, stack: Option<i64>) {
        segment.pool = self.state.segments.holding(segment.address).map_or(NULL, |old| old.pool);
        self.state.segments.cut(segment.address, segment.size);
        self.sizer.segment_free(segment.address as u64);
        let action = if segment.expandable { word::SEGMENT_UNMAP } else { word::SEGMENT_FREE };
        self.segment_row(action, segment, stack);
    }

    fn segment_row(&mut self, action: StrId, segment: Segment, stack: Option<i64>) {
        let (address, size_bytes) = (Some(segment.address), Some(segment.size));
        let (stream, pool) = (Option::from_cell(segment.stream), Option::from_cell(segment.pool));
        self.sink.push(Row { action, address, size_bytes, stream, pool, stack, ..self.row });
    }

    fn alloc(&mut self, address: i64, mut block: Block) {
        self.sizer.free(address as u64);
        if let Some(size) = block.size {
            self.sizer.adopt(address as u64, size as u64);
        }
        let requested = block.requested.unwrap_or(0) as u64;
        block.size.get_or_insert_with(|| self.sizer.alloc(address as u64, requested) as i64);
        self.state.blocks.insert(address, Block { pending: false, ..block });
        self.block_row(word::ALLOC, address, block, block.stack);
        if block.pending {
            self.defer(address, None);
        }
    }

    fn defer(&mut self, address: i64, stack: Option<i64>) {
        if let Some(block) = self.state.blocks.get_mut(&address).filter(|block| !block.pending) {
            block.pending = true;
            let block = *block;
            self.block_row(word::FREE_REQUESTED, address, block, stack);
        }
    }

    fn free(&mut self, address: i64, stack: Option<i64>) {
        self.sizer.free(address as u64);
        let block = self.state.blocks.remove(&address).unwrap_or_default();
        self.block_row(word::FREE, address, block, stack);
    }

    fn block_row(&mut self, action: StrId, address: i64, block: Block, stack: Option<i64>) {
        self.sink.push(Row {
            action,
            address: Some(address),
            size_bytes: block.size,
            requested_bytes: block.requested,
            stream: block.stream,
            pool: pool_at(&self.state, address),
            stack,
            ..self.row
        });
    }

    /// `added` is the cell that `rewind` gave it.
    fn entry(&mut self, entry: &Entry, added: Option<i64>) {
        let &Entry { action, stream, pool, stack, .. } = entry;
        let (address, requested) = (entry.address.unwrap_or_default(), Some(entry.size));
        match action {
            word::ALLOC => self.alloc(
                address,
                Block { size: added, requested, stream, stack, ..Block::default() },
            ),
            word::FREE_REQUESTED if added.is_none() => self.defer(address, stack),
            word::FREE_REQUESTED | word::FREE => self.free(address, stack),
            word::SEGMENT_ALLOC | word::SEGMENT_MAP => {
                self.grow(segment(&Entry { pool: pool.or(added), ..*entry }), stack)
            }
            word::SEGMENT_FREE | word::SEGMENT_UNMAP => self.shrink(segment(entry), stack),
            _ => {
                let (size_bytes, device_free_bytes) = (requested, entry.address);
                let row = Row { action, size_bytes, device_free_bytes, ..self.row };
                self.sink.push(Row { stream, pool, stack, ..row });
            }
        }
    }

    /// Writes whatever turns the state into `goal`, and returns how many changes that took.
    fn reach(&mut self, goal: &State) -> i64 {
        let kept = |(address, block): &(&i64, &Block)| {
            goal.blocks.get(address).is_some_and(|other| other.size == block.size)
        };
        let lacks = |state: &State, segment: &Segment| {
            let found = state.segments.holding(segment.address);
            found.is_none_or(|found| (found.address, found.size) != (segment.address, segment.size))
        };
        let gone: Vec<_> = self.state.blocks.iter().filter(|b| !kept(b)).map(|b| *b.0).collect();
        gone.iter().for_each(|&address| self.free(address, None));
        let old: Vec<_> = self.state.segments.iter().filter(|s| lacks(goal, s)).copied().collect();
        old.iter().for_each(|&segment| self.shrink(segment, None));
        let new: Vec<_> = goal.segments.iter().filter(|s| lacks(&self.state, s)).copied().collect();
        new.iter().for_each(|&segment| self.grow(segment, None));
        let mut changes = gone.len() + old.len() + new.len();
        // From the top down, so that each block's upper neighbour is there to bound its size.
        for (&address, &block) in goal.blocks.iter().rev() {
            if !self.state.blocks.contains_key(&address) {
                self.alloc(address, block);
                changes += 1;
            } else if block.pending {
                self.defer(address, None);
            }
        }
        changes as i64
    }
}

pub fn write(
    number: i64,
    device: &Device,
    entries: &Entries,
    settings: &Settings,
    clock: Clock,
    sink: &mut Sink,
) {
    let (start, added) = rewind(device, entries, settings);
    let history = || device.history.iter().map(|&index| entries.get(index));
    let first_ns = match clock {
        Clock::Unix { first_ns, .. } => {
            history().find_map(|entry| entry.time_ns).unwrap_or(first_ns)
        }
        Clock::Index => i64::from(!start.blocks.is_empty() || start.segments.bytes != 0),
    };
    let (device_number, layer) = (Some(number), Some(word::PYTORCH));
    let row = Row { time_ns: first_ns - 1, device: device_number, layer, ..Row::default() };
    let sizer = Sizer::new(settings.clone());
    let mut events = Events { sink, row, state: State::default(), sizer };
    let restated = events.reach(&start);
    let older = start.blocks.into_values().filter(|block| block.freed).count();

    let mut backwards = 0;
    for (position, (entry, added)) in history().zip(added).enumerate() {
        let time_ns = match clock {
            Clock::Unix { .. } => entry.time_ns.unwrap_or(events.row.time_ns.max(first_ns)),
            Clock::Index => first_ns + position as i64,
        };
        // The order of the entries is the allocator's own, and its clock is only approximate.
        backwards += i64::from(time_ns < events.row.time_ns);
        events.row.time_ns = events.row.time_ns.max(time_ns);
        let next = device.history.get(position + 1).map(|&index| entries.get(index));
        let completes = |next: Entry| (next.action, next.address) == (word::FREE, entry.address);
        if entry.action != word::FREE_REQUESTED || !next.is_some_and(completes) {
            events.entry(&entry, Option::from_cell(added));
        }
    }
    let repairs = events.reach(&device.end);

    if restated > 0 {
        fact(sink, "history", "partial", device_number);
    }
    let message = "blocks and segments are older than the snapshot's history, which starts mid-run \
                   or is empty; they appear just before its start";
    sink.note(word::INFO, "snapshot-mid-run", restated, message);

    let message =
        "frees are of blocks older than the history, whose sizes follow from their requests";
    sink.note(word::INFO, "snapshot-free-without-alloc", older as i64, message);
    let message = "entries are timed before the one that they follow, and were given its time";
    sink.note(word::INFO, "snapshot-clock-backwards", backwards, message);
    let message = "blocks or segments differ between the end of the history and the snapshot's \
                   final state, which was believed";
    sink.note(word::WARNING, "snapshot-history-differs", repairs, message);
}
