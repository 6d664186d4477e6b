//! Every allocation with its lifetime, as a stream of frames.

use std::sync::Arc;

use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{Cell, Kind, NULL, StrId};

use super::choose_layer;
use super::sites::Sites;
use super::state::{Block, Moment, Observer, PoolState, Walk};
use crate::{Frame, Result, Selection, Trace, Values};

const NAMES: [&str; 12] = [
    "address",
    "size_bytes",
    "start_ns",
    "end_ns",
    "requested_bytes",
    "call_site",
    "stack",
    "stream",
    "pool",
    "layer",
    "device",
    "rank",
];

/// Blocks come out as they are freed, and last those that never are. It covers every layer
/// unless one is named. `call_site` is a row of [`super::call_sites`].
pub struct Liveness {
    trace: Trace,
    names: Vec<&'static str>,
    ranks: std::vec::IntoIter<i64>,
    walk: Option<Walk>,
    sites: Option<Arc<Sites>>,
    ended: Ended,
}

/// The rows of the next frame.
struct Ended {
    selection: Selection,
    layer: Option<StrId>,
    /// Address, size, start and end.
    lifetimes: Vec<[i64; 4]>,
    /// Request, stack, stream and pool, if any of them is wanted.
    details: Option<Vec<[i64; 4]>>,
    /// The first row, the layer and the device of each run of rows from one pool.
    runs: Vec<(usize, [i64; 2])>,
    /// The index of the last run's pool, and whether it is selected.
    current: Option<(usize, bool)>,
}

impl Ended {
    #[cold]
    fn switch_to(&mut self, pool: &PoolState) -> bool {
        let chosen =
            self.selection.has_device(pool.device) && self.layer.is_none_or(|id| id == pool.layer);
        self.runs.push((self.lifetimes.len(), [pool.layer.to_cell(), pool.device.to_cell()]));
        self.current.insert((pool.index, chosen)).1
    }
}

impl Observer for Ended {
    const NEEDS_PEAKS: bool = false;

    #[inline(always)]
    fn freed(&mut self, pool: &PoolState, block: &Block, end_ns: i64) {
        let chosen = match self.current {
            Some((index, chosen)) if index == pool.index => chosen,
            _ => self.switch_to(pool),
        };
        // The walk stays in the window, so only a block freed at its very start can be outside.
        let start_ns = self.selection.window.start_ns;
        if chosen && (end_ns != start_ns || end_ns == NULL || block.start_ns == start_ns) {
            self.lifetimes.push([block.address, block.size, block.start_ns, end_ns]);
            if let Some(details) = &mut self.details {
                details.push([
                    pool.request_of(block).to_cell(),
                    block.stack,
                    block.stream,
                    block.pool,
                ]);
            }
        }
    }
}

impl Liveness {
    /// The frames have the columns that `wanted` names.
    pub fn new(trace: &Trace, layer: Option<&str>, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let detailed = ["requested_bytes", "call_site", "stack", "stream", "pool"]
            .iter()
            .any(|name| wanted(name));
        let ended = Ended {
            selection: trace.selection().clone(),
            layer: choose_layer(trace, layer)?,
            lifetimes: Vec::new(),
            details: detailed.then(Vec::new),
            runs: Vec::new(),
            current: None,
        };
        Ok(Liveness {
            trace: trace.clone(),
            names: NAMES.into_iter().filter(|name| wanted(name)).collect(),
            ranks: trace.ranks().into_iter(),
            walk: None,
            sites: wanted("call_site").then(|| Sites::of(trace)).transpose()?,
            ended,
        })
    }

    fn column(&self, name: &str, rank: i64) -> Vec<i64> {
        let Ended { lifetimes, details, runs, .. } = &self.ended;
        let details = details.as_deref().unwrap_or_default();
        let pick = |rows: &[[i64; 4]], at: usize| rows.iter().map(|row| row[at]).collect();
        let of_pool = |at: usize| {
            let mut cells = Vec::with_capacity(lifetimes.len());
            let ends = runs.iter().skip(1).map(|run| run.0).chain([lifetimes.len()]);
            runs.iter().zip(ends).for_each(|(run, end)| cells.resize(end, run.1[at]));
            cells
        };
        match (name, &self.sites) {
            ("address", _) => pick(lifetimes, 0),
            ("size_bytes", _) => pick(lifetimes, 1),
            ("start_ns", _) => pick(lifetimes, 2),
            ("end_ns", _) => pick(lifetimes, 3),
            ("requested_bytes", _) => pick(details, 0),
            ("call_site", Some(sites)) => sites.numbers(rank, details.iter().map(|row| row[1])),
            ("stack", _) => pick(details, 1),
            ("stream", _) => pick(details, 2),
            ("pool", _) => pick(details, 3),
            ("layer", _) => of_pool(0),
            ("device", _) => of_pool(1),
            _ => vec![rank; lifetimes.len()],
        }
    }

    /// Takes the rows gathered so far.
    fn frame(&mut self, rank: i64) -> Frame {
        let column = |&name: &&'static str| {
            let kind = if name == "layer" { Kind::Str } else { Kind::Int };
            (name, Values::Cells(kind, self.column(name, rank)))
        };
        let columns =
            self.names.iter().map(column).map(|(name, values)| (name.into(), values)).collect();
        let ended = &mut self.ended;
        let rows = ended.lifetimes.drain(..).len();
        ended.details.iter_mut().for_each(Vec::clear);
        ended.runs.clear();
        ended.current = None;
        Frame { rows, columns }
    }

    fn next_frame(&mut self) -> Result<Option<Frame>> {
        loop {
            let walk = match &mut self.walk {
                Some(walk) => walk,
                None => {
                    let Some(rank) = self.ranks.next() else { return Ok(None) };
                    self.ended.current = None;
                    let bare =
                        self.ended.details.is_none() && self.trace.window().start_ns == i64::MIN;
                    self.walk.insert(match bare {
                        true => Walk::pairing(&self.trace, rank),
                        false => Walk::in_window(&self.trace, rank, &[col::stream, col::stack])?,
                    })
                }
            };
            let rank = walk.rank;
            if !walk.step(Moment::END, &mut self.ended)? {
                for pool in walk.pools() {
                    pool.blocks().iter().for_each(|block| self.ended.freed(pool, block, NULL));
                }
                self.walk = None;
            }
            if !self.ended.lifetimes.is_empty() {
                return Ok(Some(self.frame(rank)));
            }
        }
    }
}

impl Iterator for Liveness {
    type Item = Result<Frame>;

    fn next(&mut self) -> Option<Result<Frame>> {
        self.next_frame().transpose()
    }
}
