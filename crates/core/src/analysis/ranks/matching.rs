//! Finds the same collective on every rank.
//!
//! NCCL has all ranks issue their collectives in one order, so the n-th kernel of a name is
//! the same collective everywhere. Recordings may begin or end a few collectives apart.

use std::collections::VecDeque;
use std::sync::Arc;

use gpuscope_format::schema::kernels::{self, col};
use gpuscope_format::{Batch, Cell, StrId, word};

use crate::model::Category;
use crate::{ByName, Result, Rows, Scan, Trace};

/// How many collectives apart two recordings may begin.
const MOST_SHIFT: usize = 32;
/// How many collectives of a name are compared to find that shift.
const COMPARED: usize = 128;
/// A rank is read at most this far ahead, in collectives, for one of a given name.
const MOST_AHEAD: usize = 1 << 14;

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start_ns: i64,
    pub end_ns: i64,
}

/// One collective, as each rank saw it on its own clock.
pub struct Collective {
    pub name: StrId,
    pub spans: Vec<Span>,
}

/// One rank's collectives, read ahead as far as is needed.
struct Queue {
    rows: Rows<kernels::Row>,
    waiting: ByName<VecDeque<Span>>,
    held: usize,
}

impl Queue {
    /// The next `count` or more collectives of this name, or as many as can be had.
    fn ahead(&mut self, name: StrId, count: usize) -> Result<&mut VecDeque<Span>> {
        while self.waiting.get(name).map_or(0, VecDeque::len) < count
            && self.held < MOST_AHEAD
            && let Some(kernels::Row { start_ns, end_ns, name, .. }) =
                self.rows.next_until(i64::MAX)?
        {
            self.waiting.get_or(name, VecDeque::new).push_back(Span { start_ns, end_ns });
            self.held += 1;
        }
        Ok(self.waiting.get_or(name, VecDeque::new))
    }

    fn pop(&mut self, name: StrId) -> Result<Option<Span>> {
        let span = self.ahead(name, 1)?.pop_front();
        self.held -= usize::from(span.is_some());
        Ok(span)
    }

    fn first_ends(&mut self, name: StrId) -> Result<Vec<i64>> {
        let spans = self.ahead(name, COMPARED + MOST_SHIFT)?.iter();
        Ok(spans.take(COMPARED + MOST_SHIFT).map(|span| span.end_ns).collect())
    }
}

pub fn median(values: &mut [i64]) -> i64 {
    *values.select_nth_unstable((values.len() - 1) / 2).1
}

/// How many more collectives `ends` has before the first that it shares with `reference`.
///
/// Matching collectives end together, so at the right shift the differences hardly vary.
/// Where several shifts fit alike, as in a very steady loop, the clocks are taken to be close.
fn shift(reference: &[i64], ends: &[i64], same_count: bool) -> i64 {
    let needed = reference.len().min(ends.len()).div_ceil(2).max(4);
    let fit = |shift: i64| {
        let ends = ends.iter().skip(shift.max(0) as usize);
        let pairs = ends.zip(reference.iter().skip((-shift).max(0) as usize));
        let mut gaps: Vec<i64> = pairs.map(|(end, reference)| end - reference).collect();
        (gaps.len() >= needed).then(|| {
            let offset = median(&mut gaps);
            let scatter = gaps.iter().map(|gap| gap.abs_diff(offset) as f64).sum::<f64>();
            (shift, scatter / gaps.len() as f64, offset.abs())
        })
    };
    let fits: Vec<_> = (-(MOST_SHIFT as i64)..=MOST_SHIFT as i64).filter_map(fit).collect();
    let best = fits.iter().map(|fit| fit.1).fold(f64::INFINITY, f64::min);
    let alike = fits.iter().filter(|fit| fit.1 <= 3.0 * best);
    alike
        .min_by_key(|&&(shift, _, offset)| (!(same_count && shift == 0), offset))
        .map_or(0, |fit| fit.0)
}

pub struct Matcher {
    trace: Trace,
    /// The ranks that have collectives. The first is the reference.
    pub ranks: Vec<i64>,
    totals: Vec<ByName<i64>>,
    /// The names in the reference's order.
    order: Rows<kernels::Row>,
    queues: Vec<Queue>,
    seen: ByName<()>,
    matched: i64,
}

fn is_communication(name: &str) -> bool {
    Category::of_kernel(name) == Category::Communication
}

fn kernels_named(trace: &Trace, wanted: impl Fn(StrId, &str) -> bool) -> Scan {
    let texts = (0..).zip(trace.strings().iter());
    let wanted: Arc<[bool]> = texts.map(|(id, text)| wanted(StrId(id), text)).collect();
    let keep = move |batch: &Batch, row: usize| wanted[batch.columns[col::name][row] as usize];
    trace.scan(kernels::TABLE, &[col::name]).filter(keep)
}

impl Matcher {
    /// Gives `None` unless two or more ranks have collectives.
    pub fn new(trace: &Trace) -> Result<Option<Matcher>> {
        if trace.ranks().len() < 2 {
            return Ok(None);
        }
        let all = kernels_named(trace, |_, text| is_communication(text));
        let (mut ranks, mut totals) = (Vec::new(), Vec::new());
        for rank in trace.ranks() {
            let add = |counts: &mut ByName<i64>, batch: &Batch| {
                for &name in batch.column(col::name) {
                    *counts.get_or(StrId::from_cell(name), || 0) += 1;
                }
            };
            let merge = |all: &mut ByName<i64>, more| all.merge(more, |a, b| *a += b);
            let counts = all.clone().rank(rank).fold(ByName::default, add, merge)?;
            if !counts.entries().is_empty() {
                ranks.push(rank);
                totals.push(counts);
            }
        }
        if ranks.len() < 2 {
            return Ok(None);
        }
        // A name that one rank runs far more often than another is not an operation of them all.
        let shared = |name| {
            let counts = totals.iter().map(|counts| counts.get(name).copied().unwrap_or(0));
            let (least, most) = counts.fold((i64::MAX, 0), |(l, m), n| (l.min(n), m.max(n)));
            least > 0 && (most - least) * 4 <= most
        };
        let scan = kernels_named(trace, |name, text| is_communication(text) && shared(name));
        let rows = |rank| scan.clone().ordered(rank).rows();
        let queue = |&rank: &i64| Queue { rows: rows(rank), waiting: ByName::default(), held: 0 };
        let (order, queues) = (rows(ranks[0]), ranks.iter().map(queue).collect());
        let (trace, seen) = (trace.clone(), ByName::default());
        Ok(Some(Matcher { trace, ranks, totals, order, queues, seen, matched: 0 }))
    }

    /// Drops what each rank has of this name before the first collective that all have.
    fn line_up(&mut self, name: StrId) -> Result<()> {
        let reference = self.queues[0].first_ends(name)?;
        let mut shifts = Vec::new();
        for (queue, totals) in self.queues.iter_mut().zip(&self.totals) {
            let same_count = totals.get(name) == self.totals[0].get(name);
            shifts.push(shift(&reference, &queue.first_ends(name)?, same_count));
        }
        let least = shifts.iter().copied().min().unwrap_or(0);
        for (queue, shift) in self.queues.iter_mut().zip(shifts) {
            (least..shift).try_for_each(|_| queue.pop(name).map(drop))?;
        }
        Ok(())
    }

    pub fn next_collective(&mut self) -> Result<Option<Collective>> {
        while let Some(kernels::Row { name, .. }) = self.order.next_until(i64::MAX)? {
            if self.seen.get(name).is_none() {
                self.seen.get_or(name, || ());
                self.line_up(name)?;
            }
            let spans: Vec<_> =
                self.queues.iter_mut().map(|q| q.pop(name)).collect::<Result<_>>()?;
            if let Some(spans) = spans.into_iter().collect() {
                self.matched += 1;
                return Ok(Some(Collective { name, spans }));
            }
        }
        for (&rank, totals) in self.ranks.iter().zip(&self.totals) {
            let left = totals.entries().iter().map(|entry| entry.1).sum::<i64>() - self.matched;
            let message =
                "collectives that not every rank has count as neither waiting nor transfer";
            self.trace.note(word::INFO, rank, "unmatched-collective", left, message);
        }
        Ok(None)
    }
}
