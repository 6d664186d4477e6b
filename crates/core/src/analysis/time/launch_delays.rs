//! How long each kernel took to start, and how long it ran in the steady state.

use std::cmp::Reverse;

use gpuscope_format::StrId;

use crate::analysis::pass;
use crate::model::{Launch, Subscriber};
use crate::{ByName, Frame, Result, Trace};

#[derive(Clone, Copy)]
struct Tally {
    steady_ns: i64,
    /// The launches whose call is known, and their delays.
    count: i64,
    total_ns: f64,
    calls_ns: f64,
    min_ns: i64,
    max_ns: i64,
}

impl Tally {
    const NONE: Tally =
        Tally { steady_ns: 0, count: 0, total_ns: 0.0, calls_ns: 0.0, min_ns: i64::MAX, max_ns: 0 };

    #[inline]
    fn add(&mut self, more: Tally) {
        self.steady_ns = self.steady_ns.saturating_add(more.steady_ns);
        self.count += more.count;
        self.total_ns += more.total_ns;
        self.calls_ns += more.calls_ns;
        self.min_ns = self.min_ns.min(more.min_ns);
        self.max_ns = self.max_ns.max(more.max_ns);
    }
}

#[derive(Default)]
pub(in crate::analysis) struct KernelTimes(ByName<Tally>);

impl Subscriber for KernelTimes {
    #[inline(always)]
    fn add(&mut self, &Launch { work, call, phase, .. }: &Launch) {
        if !work.is_kernel {
            return;
        }
        let steady_ns = phase.map_or(0, |_| work.end_ns - work.start_ns);
        let mut one = Tally { steady_ns, ..Tally::NONE };
        if let Some(call) = call.filter(|call| !call.guessed) {
            let (ns, calls_ns) =
                ((work.start_ns - call.end_ns).max(0), (call.end_ns - call.start_ns) as f64);
            one = Tally {
                steady_ns,
                count: 1,
                total_ns: ns as f64,
                calls_ns,
                min_ns: ns,
                max_ns: ns,
            };
        }
        self.0.get_or(work.name, || Tally::NONE).add(one);
    }
}

fn merged(trace: &Trace) -> Result<Vec<(StrId, Tally)>> {
    let mut all = ByName::default();
    pass::ranks(trace)?.iter().for_each(|found| all.merge(found.kernels.0.clone(), Tally::add));
    Ok(all.into_entries())
}

/// A row for each kernel name: the time from the return of its launch call to its start.
pub fn launch_delays(trace: &Trace) -> Result<Frame> {
    let mut rows = merged(trace)?;
    rows.retain(|row| row.1.count > 0);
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

/// A row for each kernel name, with its total time in the steady state.
pub fn steady_kernels(trace: &Trace) -> Result<Frame> {
    let rows = merged(trace)?;
    Ok(Frame::of(&rows).cells("name", |row| row.0).cells("total_ns", |row| row.1.steady_ns).done())
}
