//! Each lane of a trace in buckets of time, exactly, at a cost that follows the screen's size.
//!
//! A wide view comes from an index of ever coarser levels, built in one pass. A view too narrow
//! for the index holds few events, and reads them.

use super::lanes::{Lane, Source, with_lanes};
use super::level::{Level, MAX_SHIFT, Piece};
use crate::{Error, Frame, Result, Trace, Window};

const MAX_BUCKETS: i64 = 100_000;
/// The finest level has a slot for about this many events.
const EVENTS_PER_SLOT: u64 = 128;
/// The finest level of a table has at most this many pieces, of 40 bytes each.
const INDEX_PIECES: usize = 1 << 21;
/// A level this small needs no coarser one.
const FEW_PIECES: usize = 1 << 11;

/// Buckets whose edges are multiples of `1 << shift`, which is at most a quarter of a bucket.
struct Buckets {
    edges: Vec<i64>,
    shift: u32,
}

impl Buckets {
    fn new(start_ns: i64, end_ns: i64, count: i64) -> Buckets {
        let (start, length) = (i128::from(start_ns), i128::from(end_ns) - i128::from(start_ns));
        let count = length.min(count.into());
        let shift = (length / count / 4).max(1).ilog2();
        let slot = 1 << shift;
        let edge = |bucket: i128| {
            let rounding = match bucket {
                0 => 0,
                _ if bucket == count => slot - 1,
                _ => slot / 2,
            };
            ((start + length * bucket / count + rounding) >> shift << shift) as i64
        };
        Buckets { edges: (0..=count).map(edge).collect(), shift }
    }

    fn window(&self) -> Window {
        Window { start_ns: self.edges[0], end_ns: self.edges[self.edges.len() - 1] }
    }
}

#[derive(Clone, Copy)]
struct Filled {
    busy_ns: i64,
    count: i64,
    shown: Piece,
    shown_ns: i64,
}

struct Row {
    lane: Lane,
    start_ns: i64,
    end_ns: i64,
    filled: Filled,
}

fn reduce(level: &Level, buckets: &Buckets, rows: &mut Vec<Row>) {
    let (edges, window) = (&buckets.edges, buckets.window());
    let mut cells: Vec<Option<Filled>> = vec![None; edges.len() - 1];
    for (&lane, pieces) in &level.lanes {
        let mut first = 0;
        for &piece in pieces.within(window.start_ns, window.end_ns) {
            while edges[first + 1] <= piece.start_ns {
                first += 1;
            }
            let touched = edges[first..].windows(2).take_while(|span| span[0] <= piece.last_ns());
            for (span, cell) in touched.zip(&mut cells[first..]) {
                let inside_ns = piece.end_ns.min(span[1]) - piece.start_ns.max(span[0]);
                let empty = Filled { busy_ns: 0, count: 0, shown: piece, shown_ns: inside_ns };
                let cell = cell.get_or_insert(empty);
                cell.busy_ns =
                    cell.busy_ns.saturating_add(inside_ns).saturating_add(piece.others_ns);
                cell.count += piece.count;
                if piece.weight(inside_ns) > cell.shown.weight(cell.shown_ns) {
                    (cell.shown, cell.shown_ns) = (piece, inside_ns);
                }
            }
        }
        rows.extend(edges.windows(2).zip(&mut cells).filter_map(|(span, cell)| {
            Some(Row { lane, start_ns: span[0], end_ns: span[1], filled: cell.take()? })
        }));
    }
}

/// The levels of a table's index, finest first.
fn index(trace: &Trace, source: Source, shift: u32) -> Result<Vec<Level>> {
    let mut levels = vec![source.gather(trace, Window::ALL, shift, INDEX_PIECES)?];
    while let Some(last) = levels.last()
        && last.shift < MAX_SHIFT
        && last.pieces() > FEW_PIECES.max(4 * last.lanes.len())
    {
        trace.control().check()?;
        levels.push(last.coarser(3));
    }
    Ok(levels)
}

fn add_rows(trace: &Trace, source: Source, buckets: &Buckets, rows: &mut Vec<Row>) -> Result<()> {
    let whole = source.scan(trace, Window::ALL);
    let Some((first_ns, last_ns)) = whole.span() else { return Ok(()) };
    let slots = (whole.most_rows() / EVENTS_PER_SLOT).max(1);
    let finest = (last_ns.abs_diff(first_ns) / slots).max(1).ilog2();
    if finest <= buckets.shift {
        let key = format!("timeline of {}", source.table().name);
        let levels = trace.cached(&key, || index(trace, source, finest))?;
        if let Some(level) = levels.iter().rfind(|level| level.shift <= buckets.shift) {
            reduce(level, buckets, rows);
            return Ok(());
        }
    }
    reduce(&source.gather(trace, buckets.window(), buckets.shift, usize::MAX)?, buckets, rows);
    Ok(())
}

/// A row for each lane and each bucket of `window` in which that lane has an event.
/// An open end of the window is the trace's own.
pub fn timeline(trace: &Trace, count: i64, window: Window, table: Option<&str>) -> Result<Frame> {
    if !(1..=MAX_BUCKETS).contains(&count) {
        return Err(Error::Usage(format!("buckets must be from 1 to 100,000, not {count}")));
    }
    let wanted = |source: &Source| table.is_none_or(|name| name == source.table().name);
    if let Some(name) = table.filter(|_| !Source::ALL.iter().any(wanted)) {
        let names = Source::ALL.map(|source| source.table().name).join(", ");
        return Err(Error::Usage(format!("a timeline has no table {name:?}: choose from {names}")));
    }
    let mut rows = Vec::new();
    if let Some((first_ns, last_ns)) = trace.span() {
        let limit = gpuscope_format::limits::TIME_NS + 1;
        let start_ns = if window.start_ns == i64::MIN { first_ns } else { window.start_ns };
        let end_ns = if window.end_ns == i64::MAX { last_ns + 1 } else { window.end_ns };
        let (start_ns, end_ns) = (start_ns.max(-limit), end_ns.min(limit));
        if start_ns < end_ns {
            let buckets = Buckets::new(start_ns, end_ns, count);
            for source in Source::ALL.into_iter().filter(wanted) {
                add_rows(trace, source, &buckets, &mut rows)?;
            }
        }
    }
    rows.sort_by_key(|row| row.lane);
    let frame = Frame::of(&rows)
        .cells("start_ns", |row| row.start_ns)
        .cells("end_ns", |row| row.end_ns)
        .cells("busy_ns", |row| row.filled.busy_ns)
        .cells("count", |row| row.filled.count)
        .cells("name", |row| row.filled.shown.name)
        .cells("event_start_ns", |row| row.filled.shown.start_ns)
        .cells("event_end_ns", |row| row.filled.shown.end_ns);
    Ok(with_lanes(frame, |row| row.lane))
}
