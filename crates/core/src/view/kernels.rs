//! How each kernel's runs differ: in duration, and in the shape of their launch.

use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::HashMap;
use gpuscope_format::schema::kernels::{TABLE, col};
use gpuscope_format::{Batch, Column, StrId};

use crate::{Frame, Result, Scan, Trace};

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

/// The runs of each kernel, grouped by `key`.
fn tally<K: Eq + Hash + Send>(
    scan: Scan,
    key: impl Fn(&Batch, usize) -> K + Sync,
) -> Result<Vec<((StrId, K), Tally)>> {
    let add = |tallies: &mut HashMap<_, Tally>, batch: &Batch| {
        for (row, &total_ns) in batch.column(col::end_ns).iter().enumerate() {
            let group = (batch.get(col::name, row), key(batch, row));
            tallies.entry(group).or_default().add(Tally { count: 1, total_ns });
        }
    };
    let merge = |tallies: &mut HashMap<_, Tally>, more: HashMap<_, _>| {
        more.into_iter().for_each(|(group, tally)| tallies.entry(group).or_default().add(tally));
    };
    Ok(scan.durations().fold(HashMap::default, add, merge)?.into_iter().collect())
}

/// One less than the width of a duration's bin.
fn spare_bits(duration_ns: i64) -> i64 {
    (1 << (i64::BITS - duration_ns.leading_zeros()).saturating_sub(BIN_BITS)) - 1
}

/// A row for each kernel name and each bin of durations that holds a run of it.
pub fn duration_histogram(trace: &Trace) -> Result<Frame> {
    let mut rows = tally(trace.scan(TABLE, &[col::name]), |batch, row| {
        let duration_ns = batch.column(col::end_ns)[row];
        duration_ns & !spare_bits(duration_ns)
    })?;
    rows.sort_unstable_by_key(|row| row.0);
    Ok(Frame::of(&rows)
        .cells("name", |((name, _), _)| *name)
        .cells("low_ns", |((_, low_ns), _)| *low_ns)
        .cells("high_ns", |((_, low_ns), _)| low_ns | spare_bits(*low_ns))
        .cells("count", |(_, tally)| tally.count)
        .cells("total_ns", |(_, tally)| tally.total_ns)
        .done())
}

/// A row for each kernel name and each way that it was launched, longest total first.
pub fn launch_shapes(trace: &Trace) -> Result<Frame> {
    let scan = trace.scan(TABLE, &[&SHAPE[..], &[col::name]].concat());
    let mut rows = tally(scan, |batch, row| SHAPE.map(|column| batch.column(column)[row]))?;
    rows.sort_unstable_by_key(|(group, tally)| (Reverse(tally.total_ns), *group));
    let mut frame = Frame::of(&rows).cells("name", |((name, _), _)| *name);
    for (index, column) in SHAPE.into_iter().enumerate() {
        frame = frame.cells(TABLE.columns[column].name, |((_, shape), _)| shape[index]);
    }
    Ok(frame.cells("count", |row| row.1.count).cells("total_ns", |row| row.1.total_ns).done())
}
