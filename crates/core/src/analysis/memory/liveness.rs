//! Every allocation with its lifetime, as a stream of frames.

use std::sync::Arc;

use gpuscope_format::schema::memory_events::col;
use gpuscope_format::{Cell, Kind, NULL, StrId};

use super::choose;
use super::sites::Sites;
use super::state::{Block, Moment, Observer, Space, Walk};
use crate::{Frame, Result, Selection, Trace, Values};

/// Blocks come out as they are freed, and last those that never are. It covers every layer
/// unless one is named. `call_site` is a row of [`super::call_sites`].
pub struct Liveness {
    trace: Trace,
    ranks: std::vec::IntoIter<i64>,
    walk: Option<Walk>,
    sites: Option<Arc<Sites>>,
    ended: Ended,
}

/// The columns of the next frame. Each of the later ones is `None` unless it is wanted.
struct Ended {
    selection: Selection,
    layer: Option<StrId>,
    address: Vec<i64>,
    size: Vec<i64>,
    start: Vec<i64>,
    end: Vec<i64>,
    requested: Option<Vec<i64>>,
    stream: Option<Vec<i64>>,
    pool: Option<Vec<i64>>,
    stack: Option<Vec<i64>>,
    layers: Option<Vec<i64>>,
    device: Option<Vec<i64>>,
    wants_rank: bool,
}

impl Observer for Ended {
    #[inline(always)]
    fn freed(&mut self, space: &Space, block: &Block, end_ns: i64) {
        let outside = end_ns != NULL && !self.selection.window.overlaps(block.start_ns, end_ns);
        if outside
            || !space.is_in(&self.selection)
            || self.layer.is_some_and(|layer| layer != space.layer)
        {
            return;
        }
        self.address.push(block.address);
        self.size.push(block.size);
        self.start.push(block.start_ns);
        self.end.push(end_ns);
        let push =
            |column: &mut Option<Vec<i64>>, cell| column.iter_mut().for_each(|c| c.push(cell));
        push(&mut self.requested, space.request_of(block).to_cell());
        push(&mut self.stream, block.stream);
        push(&mut self.pool, block.pool);
        push(&mut self.stack, block.stack);
        push(&mut self.layers, space.layer.to_cell());
        push(&mut self.device, space.device.to_cell());
    }
}

impl Liveness {
    /// The frames have at least the columns that `wanted` names.
    pub fn new(trace: &Trace, layer: Option<&str>, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let column = |name| wanted(name).then(Vec::new);
        let sites = wanted("call_site").then(|| Sites::of(trace)).transpose()?;
        let ended = Ended {
            selection: trace.selection().clone(),
            layer: choose(trace, layer)?,
            address: Vec::new(),
            size: Vec::new(),
            start: Vec::new(),
            end: Vec::new(),
            requested: column("requested_bytes"),
            stream: column("stream"),
            pool: column("pool"),
            stack: column("stack").or(column("call_site")),
            layers: column("layer"),
            device: column("device"),
            wants_rank: wanted("rank"),
        };
        let ranks = trace.ranks().into_iter();
        Ok(Liveness { trace: trace.clone(), ranks, walk: None, sites, ended })
    }

    /// Takes the rows gathered so far.
    fn frame(&mut self, rank: i64) -> Frame {
        let ended = &mut self.ended;
        let rows = ended.address.len();
        let sites = self.sites.as_ref().zip(ended.stack.as_ref());
        let mut sites = sites.map(|(sites, stacks)| sites.numbers(rank, stacks));
        let mut ranks = ended.wants_rank.then(|| vec![rank; rows]);
        let columns = [
            ("address", Some(&mut ended.address)),
            ("size_bytes", Some(&mut ended.size)),
            ("start_ns", Some(&mut ended.start)),
            ("end_ns", Some(&mut ended.end)),
            ("requested_bytes", ended.requested.as_mut()),
            ("call_site", sites.as_mut()),
            ("stack", ended.stack.as_mut()),
            ("stream", ended.stream.as_mut()),
            ("pool", ended.pool.as_mut()),
            ("layer", ended.layers.as_mut()),
            ("device", ended.device.as_mut()),
            ("rank", ranks.as_mut()),
        ];
        let columns = columns.into_iter().filter_map(|(name, cells)| {
            let kind = if name == "layer" { Kind::Str } else { Kind::Int };
            let room = Vec::with_capacity(rows + rows / 8);
            Some((name, Values::Cells(kind, std::mem::replace(cells?, room))))
        });
        Frame { rows, columns: columns.collect() }
    }

    fn next_frame(&mut self) -> Result<Option<Frame>> {
        loop {
            let walk = match &mut self.walk {
                Some(walk) => walk,
                None => {
                    let Some(rank) = self.ranks.next() else { return Ok(None) };
                    let stream = self.ended.stream.as_ref().map(|_| col::stream);
                    let stack = self.ended.stack.as_ref().map(|_| col::stack);
                    let more: Vec<_> = stream.into_iter().chain(stack).collect();
                    self.walk.insert(Walk::in_window(&self.trace, rank, &more)?)
                }
            };
            let rank = walk.rank;
            if !walk.step(Moment::END, &mut self.ended)? {
                for space in walk.spaces() {
                    space.blocks().iter().for_each(|block| self.ended.freed(space, block, NULL));
                }
                self.walk = None;
            }
            if !self.ended.address.is_empty() {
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
