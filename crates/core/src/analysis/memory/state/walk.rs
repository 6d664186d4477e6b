//! Takes one rank's memory events in order of time, and keeps a [`PoolState`] for each layer.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use gpuscope_allocator::Segment;
use gpuscope_format::schema::memory_events::{TABLE, col};
use gpuscope_format::{Batch, Cell, Column, NULL, StrId, word};
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::event::{Event, PAGE_ROWS, Page};
use super::history::History;
use super::pool_state::PoolState;
use crate::{Ordered, Result, Selection, Trace, Window};

/// What pairing allocations with frees depends on.
const PAIRING: [Column; 5] = [col::action, col::address, col::size_bytes, col::device, col::layer];
/// What the levels of a pool depend on, besides those.
const LEVELS: [Column; 4] =
    [col::requested_bytes, col::pool, col::total_allocated_bytes, col::total_reserved_bytes];

/// A point between two events. Several events can share a time, so it also counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment {
    pub time_ns: i64,
    /// How many of the rank's events come before it, at most.
    pub events: u64,
}

impl Moment {
    const START: Moment = Moment { time_ns: i64::MIN, events: 0 };
    pub const END: Moment = Moment::after(i64::MAX);

    /// After every event of this time.
    pub const fn after(time_ns: i64) -> Moment {
        Moment { time_ns, events: u64::MAX }
    }

    /// Before every event of this time.
    pub const fn before(time_ns: i64) -> Moment {
        Moment::after(time_ns.saturating_sub(1))
    }
}

/// Is told of each change, with the pool as the change left it.
#[allow(unused_variables)]
pub trait Observer {
    const NEEDS_PEAKS: bool = true;

    /// Before any event is applied.
    #[inline]
    fn coming(&mut self, pool: &PoolState, event: Event) {}
    #[inline]
    fn allocated(&mut self, pool: &PoolState, block: &Block) {}
    #[inline]
    fn freed(&mut self, pool: &PoolState, block: &Block, time_ns: i64) {}
    fn deferred(&mut self, pool: &PoolState, block: &Block) {}
    fn failed(&mut self, pool: &PoolState, event: Event) {}
    /// Before memory of this pool goes back to the driver.
    fn releasing(&mut self, pool: &PoolState, pool_id: i64) {}
    /// After any segment event.
    fn resized(&mut self, pool: &PoolState, event: Event) {}
    /// After any event, once its totals are in.
    #[inline]
    fn settled(&mut self, pool: &PoolState, time_ns: i64) {}
}

impl Observer for () {}

/// It follows every device, so that its checkpoints serve any selection.
pub struct Walk {
    pub rank: i64,
    pub selection: Selection,
    state: State,
    batches: Ordered,
    batch: Batch,
    row: usize,
    now: Moment,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct State {
    pub pools: Vec<PoolState>,
    /// By the cells of device and layer.
    indices: HashMap<(i64, i64), usize>,
    /// Those of the latest event, and its pool.
    #[serde(skip)]
    latest: Option<((i64, i64), usize)>,
    /// The sizes of the driver's blocks, kept once a pool needs them as its segments.
    driver_blocks: Option<BTreeMap<i64, i64>>,
}

impl Walk {
    /// Starts at the first event: the state inside a window comes from before it.
    /// Blocks may have null in the columns that are not asked for.
    pub fn new(trace: &Trace, rank: i64, more: &[Column]) -> Walk {
        Walk::resume(trace, rank, more, Moment::START, State::default())
    }

    /// A walk from the first event, in which only the blocks' addresses, sizes and times are right.
    pub fn pairing(trace: &Trace, rank: i64) -> Walk {
        Walk::reading(trace, rank, &PAIRING, Moment::START, State::default())
    }

    pub(super) fn resume(
        trace: &Trace,
        rank: i64,
        more: &[Column],
        now: Moment,
        state: State,
    ) -> Walk {
        Walk::reading(trace, rank, &[&PAIRING[..], &LEVELS, more].concat(), now, state)
    }

    fn reading(trace: &Trace, rank: i64, columns: &[Column], now: Moment, state: State) -> Walk {
        let window = Window { start_ns: now.time_ns + i64::from(now.events > 0), ..trace.window() };
        let scan = trace.whole().scan(TABLE, columns);
        Walk {
            rank,
            selection: trace.selection().clone(),
            state,
            batches: scan.window(window).sparse().ordered(rank),
            batch: Batch::new(TABLE, None),
            row: 0,
            now,
        }
    }

    /// Starts as late as it can before `moment`, but so that it sees what leads up to it.
    pub fn near(trace: &Trace, rank: i64, more: &[Column], moment: Moment) -> Walk {
        Walk::before(trace, rank, more, moment, 2)
    }

    /// Starts so many checkpoints `back` from `moment`.
    fn before(trace: &Trace, rank: i64, more: &[Column], moment: Moment, back: usize) -> Walk {
        let history = (moment.time_ns > i64::MIN).then(|| History::known(trace, rank)).flatten();
        let resumed = history.and_then(|history| {
            let from = history.checkpoints.get(history.count_before(moment).checked_sub(back)?)?;
            Some(history.walk_from(trace, rank, more, from))
        });
        resumed.unwrap_or_else(|| Walk::new(trace, rank, more))
    }

    /// A walk that has come to `moment`.
    pub fn to(trace: &Trace, rank: i64, more: &[Column], moment: Moment) -> Result<Walk> {
        let mut walk = Walk::before(trace, rank, more, moment, 1);
        walk.run(moment, &mut ())?;
        Ok(walk)
    }

    /// A walk that has come to the start of the window.
    pub fn in_window(trace: &Trace, rank: i64, more: &[Column]) -> Result<Walk> {
        let mut walk = Walk::before(trace, rank, more, Moment::before(trace.window().start_ns), 1);
        walk.enter_window()?;
        Ok(walk)
    }

    /// Just after the last event that was applied.
    pub fn now(&self) -> Moment {
        self.now
    }

    /// Goes past every event of the present time, and copies the state there, less its blocks.
    pub(super) fn checkpoint(&mut self, observer: &mut impl Observer) -> Result<(Moment, State)> {
        self.run(Moment::after(self.now.time_ns), observer)?;
        let State { pools, indices, driver_blocks, .. } = &mut self.state;
        let pools = pools.iter_mut().map(PoolState::without_blocks).collect();
        let (indices, driver_blocks) = (indices.clone(), driver_blocks.clone());
        Ok((self.now, State { pools, indices, driver_blocks, latest: None }))
    }

    /// The pools that stand for the selected devices.
    pub fn main_pools(&self, layer: Option<StrId>) -> Vec<&PoolState> {
        let mut pools = main_pools(self.pools(), layer);
        pools.retain(|pool| self.selection.has_device(pool.device));
        pools
    }

    pub fn pools(&self) -> &[PoolState] {
        &self.state.pools
    }

    pub fn pools_mut(&mut self) -> &mut [PoolState] {
        &mut self.state.pools
    }

    /// Goes to the start of the window, and forgets the peaks before it.
    pub(super) fn enter_window(&mut self) -> Result<()> {
        let time_ns = self.selection.window.start_ns;
        self.run(Moment::before(time_ns), &mut ())?;
        let now = Moment { time_ns, ..self.now };
        self.state.pools.iter_mut().for_each(|pool| _ = pool.take_peak(now));
        Ok(())
    }

    #[inline]
    pub fn run(&mut self, until: Moment, observer: &mut impl Observer) -> Result<()> {
        // Between the edges of ranges there is most often nothing to do.
        let idle = |walk: &Walk| {
            walk.row < walk.batch.rows && walk.batch.columns[col::time_ns][walk.row] > until.time_ns
        };
        while !idle(self) && self.step(until, observer)? {}
        Ok(())
    }

    /// Applies up to a batch of events. Returns false once there are none left before `until`.
    pub fn step(&mut self, until: Moment, observer: &mut impl Observer) -> Result<bool> {
        if self.row == self.batch.rows {
            let Some(batch) = self.batches.next().transpose()? else { return Ok(false) };
            (self.batch, self.row) = (batch, 0);
            Page::pad(&mut self.batch);
        }
        let times = &self.batch.columns[col::time_ns][self.row..self.batch.rows];
        if times[0] > until.time_ns || self.now.events >= until.events {
            return Ok(false);
        }
        // Between nested ranges there are few events, which a search of the whole batch would dwarf.
        let near = times.iter().take(8).position(|&time_ns| time_ns > until.time_ns);
        let due =
            near.unwrap_or_else(|| times.partition_point(|&time_ns| time_ns <= until.time_ns));
        let due = (due as u64).min(until.events - self.now.events) as usize;
        let (last_ns, end) = (times[due - 1], self.row + due);
        while self.row < end {
            let (page, first) = (Page::of(&self.batch, self.row / PAGE_ROWS), self.row % PAGE_ROWS);
            let rows = first..PAGE_ROWS.min(first + end - self.row);
            self.row += rows.len();
            self.now.events = self.state.apply_page(&page, rows, self.now.events, observer);
        }
        self.now.time_ns = last_ns;
        Ok(true)
    }
}

impl State {
    pub fn segment_count(&self) -> usize {
        let pooled: usize = self.pools.iter().map(|pool| pool.segments.iter().count()).sum();
        pooled + self.driver_blocks.as_ref().map_or(0, BTreeMap::len)
    }

    fn index_of(&mut self, (device, layer): (i64, i64), now: Moment) -> usize {
        let layer = Option::from_cell(layer).unwrap_or(word::DRIVER);
        *self.indices.entry((device, layer.to_cell())).or_insert_with(|| {
            let index = self.pools.len();
            self.pools.push(PoolState::new(Option::from_cell(device), layer, index, now));
            index
        })
    }

    /// Returns the count of events after them.
    fn apply_page(
        &mut self,
        page: &Page,
        mut rows: Range<usize>,
        mut events: u64,
        observer: &mut impl Observer,
    ) -> u64 {
        let plain = rows.len() > 16 && page.is_plain();
        while let Some(row) = rows.next() {
            let event = Event { page, row: row as u8 };
            events += 1;
            let now = Moment { time_ns: event.time_ns(), events };
            let key = (event.cell(col::device), event.cell(col::layer));
            let index = match self.latest {
                Some((known, index)) if known == key => index,
                _ => self.index_of(key, now),
            };
            self.latest = Some((key, index));
            let pool = &self.pools[index];
            let shares =
                !pool.has_segments && (pool.is_suballocator() || self.driver_blocks.is_some());
            if shares {
                self.share_segments(index, event);
            }
            let pool = &mut self.pools[index];
            pool.apply::<false, _>(event, events, observer);
            if plain && !shares && !pool.has_totals() {
                for row in rows.by_ref() {
                    events += 1;
                    pool.apply::<true, _>(Event { page, row: row as u8 }, events, observer);
                }
            }
        }
        events
    }

    /// A pool that reports no segments has the driver's blocks as its segments:
    /// from when one first holds a block of the pool, until the driver frees it.
    #[inline(never)]
    fn share_segments(&mut self, index: usize, event: Event) {
        let (pool, address) = (&self.pools[index], event.cell(col::address));
        match (pool.layer, event.action(), &mut self.driver_blocks) {
            (word::DRIVER, word::ALLOC, Some(blocks)) => {
                blocks.insert(address, event.bytes(col::size_bytes).unwrap_or(0));
            }
            (word::DRIVER, word::FREE, Some(blocks)) => {
                blocks.remove(&address);
                for pool in self.pools.iter_mut().filter(|pool| !pool.has_segments) {
                    pool.segments.remove(address);
                }
            }
            (_, word::ALLOC, blocks) if pool.is_suballocator() && pool.lacks_segment(event) => {
                let blocks = blocks.get_or_insert_with(|| {
                    let drivers = self.pools.iter().filter(|pool| pool.layer == word::DRIVER);
                    let blocks = drivers.flat_map(PoolState::blocks);
                    blocks.map(|block| (block.address, block.size)).collect()
                });
                if let Some((&start, &size)) = blocks.range(..=address).next_back()
                    && address != NULL
                    && address < start.saturating_add(size)
                {
                    self.pools[index].segments.add(Segment {
                        address: start,
                        size,
                        stream: NULL,
                        pool: NULL,
                        expandable: false,
                        first_size: size,
                    });
                }
            }
            _ => {}
        }
    }
}

/// The pool that stands for each device, in order of device: that of `layer` if one is given,
/// else the pool that reserved the most, else the driver's.
pub fn main_pools(pools: &[PoolState], layer: Option<StrId>) -> Vec<&PoolState> {
    let weight = |pool: &PoolState| (pool.is_suballocator(), pool.peak_ever().reserved);
    let mut best = BTreeMap::new();
    for pool in pools {
        if layer.map_or(pool.layer != word::HOST, |layer| layer == pool.layer) {
            let known = best.entry(pool.device).or_insert(pool);
            if weight(pool) > weight(known) {
                *known = pool;
            }
        }
    }
    best.into_values().collect()
}
