//! How each kernel's runs differ: in duration, and in the shape of their launch.

use std::cmp::Reverse;

use foldhash::HashMap;
use gpuscope_format::schema::kernels::{TABLE, col};
use gpuscope_format::{Batch, Column, StrId};

use crate::{ByName, Frame, Result, Trace};

/// Durations that agree in this many leading bits share a bin, which is 1.6% to 3.1% wide.
const BIN_BITS: u32 = 6;

const SHAPE: [Column; 9] = [
    col::grid_x,
    col::grid_y,
    col::grid_z,
    col::block_x,
    col::block_y,
    col::block_z,
    col::registers,
    col::shared_memory_bytes,
    col::carveout_pct,
];

#[derive(Clone, Copy, Default)]
struct Tally {
    count: i64,
    total_ns: i64,
}

impl Tally {
    fn add(&mut self, other: Tally) {
        self.count += other.count;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
    }
}

/// The tallies of one kernel. It usually runs as it did the last time, which spares a lookup.
struct Tallies<K> {
    last: (K, Tally),
    earlier: HashMap<K, Tally>,
}

type Group<const N: usize> = ((StrId, [i64; N]), Tally);

/// The runs of each kernel, grouped by a key from the values of `columns`.
fn tally<const N: usize>(
    trace: &Trace,
    columns: [Column; N],
    key: impl Fn([i64; N]) -> [i64; N] + Sync,
) -> Result<Vec<Group<N>>> {
    let add = |names: &mut ByName<Tallies<[i64; N]>>, batch: &Batch| {
        let columns = columns.map(|column| &batch.column(column)[..batch.rows]);
        for (row, &total_ns) in batch.column(col::end_ns)[..batch.rows].iter().enumerate() {
            let key = key(std::array::from_fn(|at| columns[at][row]));
            let new = || Tallies { last: (key, Tally::default()), earlier: HashMap::default() };
            let Tallies { last, earlier } = names.get_or(batch.get(col::name, row), new);
            if (0..N).fold(0, |differs, at| differs | (key[at] ^ last.0[at])) != 0 {
                let (key, tally) = std::mem::replace(last, (key, Tally::default()));
                earlier.entry(key).or_default().add(tally);
            }
            last.1.add(Tally { count: 1, total_ns });
        }
    };
    let merge = |own: &mut Tallies<_>, more: Tallies<_>| {
        let more = more.earlier.into_iter().chain([more.last]);
        more.for_each(|(key, tally)| own.earlier.entry(key).or_default().add(tally));
    };
    let scan = trace.scan(TABLE, &[&columns[..], &[col::name]].concat()).durations();
    let names = scan.fold(ByName::default, add, |all, more| all.merge(more, merge))?;
    let rows =
        names.into_entries().into_iter().flat_map(|(name, Tallies { last, mut earlier })| {
            earlier.entry(last.0).or_default().add(last.1);
            earlier.into_iter().map(move |(key, tally)| ((name, key), tally))
        });
    Ok(rows.collect())
}

/// One less than the width of a duration's bin.
fn spare_bits(duration_ns: i64) -> i64 {
    (1 << (i64::BITS - duration_ns.leading_zeros()).saturating_sub(BIN_BITS)) - 1
}

/// A row for each kernel name and each bin of durations that holds a run of it.
pub fn duration_histogram(trace: &Trace) -> Result<Frame> {
    let mut rows = tally(trace, [col::end_ns], |[ns]| [ns & !spare_bits(ns)])?;
    rows.sort_unstable_by_key(|row| row.0);
    Ok(Frame::of(&rows)
        .cells("name", |((name, _), _)| *name)
        .cells("low_ns", |((_, [low_ns]), _)| *low_ns)
        .cells("high_ns", |((_, [low_ns]), _)| low_ns | spare_bits(*low_ns))
        .cells("count", |(_, tally)| tally.count)
        .cells("total_ns", |(_, tally)| tally.total_ns)
        .done())
}

/// A row for each kernel name and each way that it was launched, longest total first.
pub fn launch_shapes(trace: &Trace) -> Result<Frame> {
    let mut rows = tally(trace, SHAPE, |shape| shape)?;
    rows.sort_unstable_by_key(|(group, tally)| (Reverse(tally.total_ns), *group));
    let mut frame = Frame::of(&rows).cells("name", |((name, _), _)| *name);
    for (index, column) in SHAPE.into_iter().enumerate() {
        frame = frame.cells(TABLE.columns[column].name, |((_, shape), _)| shape[index]);
    }
    Ok(frame.cells("count", |row| row.1.count).cells("total_ns", |row| row.1.total_ns).done())
}
