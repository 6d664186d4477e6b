//! Which parts of one object each operation touched, and how often.

use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{StrId, word};

use super::operations::{ObjectAccess, Operation, Operations};
use super::{covers, span};
use crate::analysis::memory::state::{Block, Moment, Observer, PoolState, Walk};
use crate::analysis::memory::{PoolKey, choose_layer, with_pool_columns};
use crate::{Error, Frame, Result, Trace, Window};

const MOST_CELLS: i64 = 1 << 22;

#[derive(Clone, Copy, Default)]
struct Heat {
    traffic: f64,
    read: bool,
    written: bool,
    named: bool,
    /// Something touched it, or may have, that `traffic` lacks.
    partial: bool,
}

/// Consecutive operations that touched the object, or may have.
struct OperationGroup {
    time_ns: i64,
    operations: i64,
    /// Theirs, if they all have the same.
    name: Option<StrId>,
    /// Whether any of them had its accesses counted.
    counted: bool,
    cells: Vec<Heat>,
}

impl OperationGroup {
    fn absorb(&mut self, other: &OperationGroup) {
        self.operations += other.operations;
        self.name = self.name.filter(|_| self.name == other.name);
        self.counted |= other.counted;
        for (mine, theirs) in self.cells.iter_mut().zip(&other.cells) {
            mine.traffic += theirs.traffic;
            mine.read |= theirs.read;
            mine.written |= theirs.written;
            mine.named |= theirs.named;
            mine.partial |= theirs.partial;
        }
    }
}

struct Map {
    key: PoolKey,
    block: Block,
    /// The offset at which each bucket starts, and then the object's size.
    edges: Vec<i64>,
    groups: Vec<OperationGroup>,
    /// The operations in a full group.
    width: i64,
}

impl Map {
    fn group(&self, operation: &Operation) -> Option<OperationGroup> {
        let mut group = None;
        let size = self.edges[self.edges.len() - 1];
        let seen = operation
            .spans
            .iter()
            .filter_map(|span| ObjectAccess::of(span, self.block.address, size));
        let anything = ObjectAccess { bytes: 0..size, mode: word::ARGUMENT, density: None };
        let unobserved = operation.is_work() && operation.row.observed == Some(word::NONE);
        for touch in seen.chain(unobserved.then_some(anything)) {
            let group = group.get_or_insert_with(|| OperationGroup {
                time_ns: operation.row.time_ns,
                operations: 1,
                name: operation.row.name.or(Some(operation.row.kind)),
                counted: false,
                cells: vec![Heat::default(); self.edges.len() - 1],
            });
            group.counted |= touch.density.is_some();
            let first = self.edges.partition_point(|&edge| edge <= touch.bytes.start) - 1;
            let buckets = self.edges.windows(2).zip(&mut group.cells).skip(first);
            for (edges, cell) in buckets.take_while(|(edges, _)| edges[0] < touch.bytes.end) {
                let bytes = edges[1].min(touch.bytes.end) - edges[0].max(touch.bytes.start);
                cell.traffic += touch.density.unwrap_or(0.0) * bytes as f64;
                cell.partial |= touch.density.is_none() || operation.share() < 1.0;
                cell.read |= touch.mode == word::READ;
                cell.written |= touch.mode == word::WRITE;
                cell.named |= touch.mode == word::ARGUMENT;
            }
        }
        group
    }

    /// When the groups run out, neighbours are joined.
    fn push(&mut self, group: OperationGroup, most: usize) {
        let full = |map: &Map| map.groups.last().is_none_or(|last| last.operations >= map.width);
        if full(self) && self.groups.len() == most {
            let mut old = std::mem::take(&mut self.groups).into_iter();
            while let Some(mut first) = old.next() {
                old.next().inspect(|second| first.absorb(second));
                self.groups.push(first);
            }
            self.width *= 2;
        }
        match (full(self), self.groups.last_mut()) {
            (false, Some(last)) => last.absorb(&group),
            _ => self.groups.push(group),
        }
    }
}

/// Waits for a block to be freed.
struct End {
    pool: usize,
    address: i64,
    time_ns: Option<i64>,
}

impl Observer for End {
    fn freed(&mut self, pool: &PoolState, block: &Block, time_ns: i64) {
        if (pool.index, block.address) == (self.pool, self.address) {
            self.time_ns.get_or_insert(time_ns);
        }
    }
}

/// The innermost block that holds an address at a time, and its life.
fn locate(
    trace: &Trace,
    rank: i64,
    (address, time_ns): (i64, i64),
    layer: Option<StrId>,
) -> Result<Option<(PoolKey, Block, Window)>> {
    let mut walk = Walk::near(&trace.whole(), rank, &[col::stack], Moment::after(time_ns));
    walk.run(Moment::after(time_ns), &mut ())?;
    let chosen = |pool: &&PoolState| covers(trace, layer, PoolKey::of(rank, pool));
    let holder = |pool: &PoolState| {
        let holds = |b: &Block| span(b.address, b.size).contains(&address);
        Some((PoolKey::of(rank, pool), pool.index, pool.blocks().into_iter().find(holds)?))
    };
    let holders = walk.pools().iter().filter(chosen).filter_map(holder);
    let Some((key, pool, block)) = holders.min_by_key(|(.., block)| block.size) else {
        return Ok(None);
    };
    let mut end = End { pool, address: block.address, time_ns: None };
    while end.time_ns.is_none() && walk.step(Moment::END, &mut end)? {}
    Ok(Some((key, block, Window::new(Some(block.start_ns), end.time_ns))))
}

/// A row for each of up to `steps` runs of operations, and each of `buckets` parts of the object.
pub fn heatmap(
    trace: &Trace,
    address: i64,
    time_ns: i64,
    buckets: i64,
    steps: i64,
    layer: Option<&str>,
) -> Result<Frame> {
    if buckets < 1 || steps < 1 || buckets.saturating_mul(steps) > MOST_CELLS {
        let wanted = format!("at least 1, with a product of at most {MOST_CELLS}");
        return Err(Error::Usage(format!("buckets and steps must be {wanted}")));
    }
    let layer = choose_layer(trace, layer)?;
    let mut maps = Vec::new();
    for rank in super::recorded_ranks(trace)? {
        let Some((key, block, life)) = locate(trace, rank, (address, time_ns), layer)? else {
            continue;
        };
        let size = block.requested_or_size().clamp(1, block.size);
        let count = buckets.min(size);
        let edge = |index| (i128::from(size) * i128::from(index) / i128::from(count)) as i64;
        let edges = (0..=count).map(edge).collect();
        let mut map = Map { key, block, edges, groups: Vec::new(), width: 1 };
        let mut work = Operations::new(trace, rank, life.intersect(trace.window()));
        while let Some(operation) = work.advance()? {
            if let Some(group) = map.group(operation) {
                map.push(group, steps as usize);
            }
        }
        maps.push(map);
    }
    if maps.is_empty() {
        let message = format!("{} has no live object at {address:#x} at that time", trace.label());
        return Err(Error::Usage(message));
    }

    let mut rows = Vec::new();
    for map in &maps {
        for (step, group) in (0i64..).zip(&map.groups) {
            let cells = map.edges.windows(2).zip(&group.cells);
            rows.extend(cells.map(|(edges, cell)| (map, step, group, edges[0]..edges[1], cell)));
        }
    }
    let frame = Frame::of(&rows)
        .cells("step", |row| row.1)
        .cells("time_ns", |row| row.2.time_ns)
        .cells("operations", |row| row.2.operations)
        .cells("name", |row| row.2.name)
        .cells("offset_bytes", |row| row.3.start)
        .cells("size_bytes", |row| row.3.end - row.3.start)
        .cells("touches", |(_, _, group, bytes, cell)| {
            let known = group.counted || !cell.partial;
            known.then(|| cell.traffic / (bytes.end - bytes.start) as f64)
        })
        .cells("exact", |row| !row.4.partial)
        .cells("read", |row| (row.4.read || !row.4.named).then_some(row.4.read))
        .cells("written", |row| (row.4.written || !row.4.named).then_some(row.4.written));
    Ok(with_pool_columns(frame, |row| row.0.key))
}
