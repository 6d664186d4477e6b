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

/// The rows of the next frame.
struct Ended {
    names: Vec<&'static str>,
    sites: Option<Arc<Sites>>,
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

    fn column(&self, name: &str, rank: i64) -> Vec<i64> {
        let Ended { lifetimes, details, runs, .. } = self;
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
            (name.into(), Values::Cells(kind, self.column(name, rank)))
        };
        let columns = self.names.iter().map(column).collect();
        let rows = self.lifetimes.drain(..).len();
        self.details.iter_mut().for_each(Vec::clear);
        self.runs.clear();
        self.current = None;
        Frame { rows, columns }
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

/// Blocks come out as they are freed, and last those that never are. It covers every layer
/// unless one is named. `call_site` is a row of [`super::call_sites`].
pub fn liveness(
    trace: &Trace,
    layer: Option<&str>,
    columns: &[String],
) -> Result<impl Iterator<Item = Result<Frame>> + use<>> {
    let wanted = |name: &&str| columns.iter().any(|column| column == name);
    let detailed = ["requested_bytes", "call_site", "stack", "stream", "pool"].iter().any(wanted);
    let mut ended = Ended {
        names: NAMES.into_iter().filter(wanted).collect(),
        selection: trace.selection().clone(),
        layer: choose_layer(trace, layer)?,
        sites: wanted(&"call_site").then(|| Sites::of(trace)).transpose()?,
        lifetimes: Vec::new(),
        details: detailed.then(Vec::new),
        runs: Vec::new(),
        current: None,
    };
    let (mut ranks, trace, mut current) = (trace.ranks().into_iter(), trace.clone(), None::<Walk>);
    let mut next_frame = move || loop {
        let walk = match &mut current {
            Some(walk) => walk,
            None => {
                let Some(rank) = ranks.next() else { return Ok(None) };
                ended.current = None;
                current.insert(match !detailed && trace.window().start_ns == i64::MIN {
                    true => Walk::pairing(&trace, rank),
                    false => Walk::in_window(&trace, rank, &[col::stream, col::stack])?,
                })
            }
        };
        let rank = walk.rank;
        if !walk.step(Moment::END, &mut ended)? {
            for pool in walk.pools() {
                pool.blocks().iter().for_each(|block| ended.freed(pool, block, NULL));
            }
            current = None;
        }
        if !ended.lifetimes.is_empty() {
            return Ok(Some(ended.frame(rank)));
        }
    };
    Ok(std::iter::from_fn(move || next_frame().transpose()))
}
