//! How long each kernel took to start.

use std::cmp::Reverse;

use rayon::prelude::*;

use crate::model::{self, Launch};
use crate::{ByName, Frame, Result, Trace};

#[derive(Clone, Copy)]
struct Delays {
    count: i64,
    total_ns: f64,
    calls_ns: f64,
    min_ns: i64,
    max_ns: i64,
}

impl Delays {
    const NONE: Delays =
        Delays { count: 0, total_ns: 0.0, calls_ns: 0.0, min_ns: i64::MAX, max_ns: 0 };

    #[inline]
    fn add(&mut self, more: Delays) {
        self.count += more.count;
        self.total_ns += more.total_ns;
        self.calls_ns += more.calls_ns;
        self.min_ns = self.min_ns.min(more.min_ns);
        self.max_ns = self.max_ns.max(more.max_ns);
    }
}

/// No report shows these, so they are not worth their cost in the shared pass.
fn of_rank(trace: &Trace, rank: i64) -> Result<ByName<Delays>> {
    let mut delays = ByName::default();
    model::for_each(trace, rank, |&Launch { work, call, .. }| {
        if let Some(call) = call.filter(|call| work.is_kernel && !call.guessed) {
            let (ns, calls_ns) =
                ((work.start_ns - call.end_ns).max(0), (call.end_ns - call.start_ns) as f64);
            let one = Delays { count: 1, total_ns: ns as f64, calls_ns, min_ns: ns, max_ns: ns };
            delays.get_or(work.name, || Delays::NONE).add(one);
        }
    })?;
    Ok(delays)
}

/// A row for each kernel name: the time from the return of its launch call to its start.
pub fn launch_delays(trace: &Trace) -> Result<Frame> {
    let mut all = ByName::default();
    let ranks = trace.ranks().into_par_iter().map(|rank| of_rank(trace, rank));
    ranks.collect::<Result<Vec<_>>>()?.into_iter().for_each(|more| all.merge(more, Delays::add));
    let mut rows = all.into_entries();
    rows.sort_by_key(|(name, delays)| (Reverse(delays.count), trace.strings().get(*name)));
    Ok(Frame::of(&rows)
        .cells("name", |row| row.0)
        .cells("count", |row| row.1.count)
        .cells("mean_ns", |row| row.1.total_ns / row.1.count as f64)
        .cells("min_ns", |row| row.1.min_ns)
        .cells("max_ns", |row| row.1.max_ns)
        .cells("mean_call_ns", |row| row.1.calls_ns / row.1.count as f64)
        .done())
}
