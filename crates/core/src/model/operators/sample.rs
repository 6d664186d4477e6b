//! What is learnt of a rank's operators before its launches are scanned: from the windows in which
//! the collector described them, or else from its first launches. It serves every selection.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpuscope_format::schema::{graph_nodes, ranges};
use gpuscope_format::{Batch, StrId, word};

use super::open::{OpenOperators, OperatorsByCall, calls_in};
use super::{Described, OperatorCall, Operators, sort_by_launch};
use crate::model::{Category, SKEW_NS, Work, WorkStream};
use crate::{ByName, Result, Selection, Strings, Trace, Window};

/// Without windows, this many launches are read. Several ranks share that, down to a quarter each.
const FIRST_LAUNCHES: usize = 1 << 16;
/// Once this many calls or graph nodes are described, later ones are not.
const MOST_CALLS: usize = 1 << 21;
/// Sampled ranges that are closer than this are read as one window.
const CLOSE_NS: i64 = 100_000_000;
/// A window's work is over once this much other work has come in a row.
const TAIL: usize = 1 << 13;
/// A kernel's name takes the category of its operators if this part of its time agrees.
const AGREED: f64 = 0.9;

#[derive(Default)]
pub struct Sample {
    pub(super) operators: Operators,
    /// The calls in the windows, and the work of each window in the order of its launches.
    pub(super) by_call: HashMap<i64, OperatorCall>,
    pub(super) launches: Vec<Vec<Described>>,
    by_node: HashMap<i64, OperatorCall>,
    /// The time of each kernel's name under each operator.
    times: HashMap<(StrId, u32), i64>,
    categories: ByName<Category>,
    unusable_shapes: i64,
}

pub fn sample(trace: &Trace, rank: i64) -> Result<Arc<Sample>> {
    let whole = trace.whole();
    let sample = whole.memo(&format!("operators {rank}"), || Sample::read(&whole, rank))?;
    let message = "kinds of matmul, convolution or attention have missing or odd shapes or \
        arguments, so their FLOPs are unknown. PyTorch's profiler records them with record_shapes=True";
    trace.note(word::INFO, rank, "operator-shapes", sample.unusable_shapes, message);
    Ok(sample)
}

fn windows(trace: &Trace, rank: i64) -> Result<Vec<Window>> {
    use ranges::col::{end_ns, sampled};
    let scan = |columns: &[_]| trace.scan(ranges::TABLE, columns).rank(rank);
    let look = |any: &mut bool, batch: &Batch| *any |= batch.columns[sampled].contains(&1);
    let mut windows: Vec<Window> = Vec::new();
    if scan(&[sampled]).sparse().fold(|| false, look, |any, more| *any |= more)? {
        let mut rows = scan(&[end_ns, sampled]).ordered(rank).rows::<ranges::Row>();
        while let Some(row) = rows.next_until(i64::MAX)? {
            match windows.last_mut() {
                _ if row.sampled != Some(true) => {}
                Some(last) if row.start_ns.saturating_sub(last.end_ns) < CLOSE_NS => {
                    last.end_ns = last.end_ns.max(row.end_ns)
                }
                _ => windows.push(Window { start_ns: row.start_ns, end_ns: row.end_ns }),
            }
        }
    }
    Ok(windows)
}

impl Sample {
    fn read(trace: &Trace, rank: i64) -> Result<Sample> {
        let mut sample = Sample::default();
        if trace.scan(ranges::TABLE, &[]).rank(rank).most_rows() == 0 {
            return Ok(sample);
        }
        sample.read_nodes(trace, rank)?;
        let mut by_call = OperatorsByCall::new(trace, rank, Window::ALL);
        by_call.open.only_sampled = true;
        for window in windows(trace, rank)? {
            if sample.by_call.len() < MOST_CALLS {
                by_call.calls = calls_in(trace, rank, window);
                sample.read_window(trace, rank, window, &mut by_call)?;
            }
        }
        if sample.by_call.is_empty() {
            let mut by_call = OperatorsByCall::new(trace, rank, Window::ALL);
            let mut stream = WorkStream::new(trace, rank, true);
            for _ in 0..FIRST_LAUNCHES / trace.ranks().len().clamp(1, 4) {
                let Some(work) = stream.next_work()? else { break };
                let call = by_call.find(&work, &mut sample.operators)?;
                sample.describe(work, call);
            }
        }
        sample.conclude(trace.strings());
        Ok(sample)
    }

    fn read_nodes(&mut self, trace: &Trace, rank: i64) -> Result<()> {
        let mut nodes = trace.scan_all(graph_nodes::TABLE).ordered(rank).rows::<graph_nodes::Row>();
        if nodes.next_start()?.is_none() {
            return Ok(());
        }
        let (mut open, mut last) = (OpenOperators::new(trace, rank, Window::ALL), None);
        while self.by_node.len() < MOST_CALLS
            && let Some(graph_nodes::Row { time_ns, node, thread }) = nodes.next_until(i64::MAX)?
        {
            // The clones of a node have its time.
            let call = match last {
                Some((place, call)) if place == (time_ns, thread) => call,
                _ => open.at(time_ns, thread, true, &mut self.operators)?,
            };
            last = Some(((time_ns, thread), call));
            self.by_node.extend(call.map(|call| (node, call)));
        }
        Ok(())
    }

    fn read_window(
        &mut self,
        trace: &Trace,
        rank: i64,
        window: Window,
        by_call: &mut OperatorsByCall,
    ) -> Result<()> {
        let mut inside = HashSet::default();
        while inside.len() < MOST_CALLS
            && let Some((id, call)) = by_call.next_until(window.end_ns, &mut self.operators)?
        {
            if inside.insert(id) {
                self.by_call.extend(call.map(|call| (id, call)));
            }
        }
        let onwards = Window::new(Some(window.start_ns.saturating_sub(SKEW_NS)), None);
        let later = trace.select(Selection { window: onwards, ..Selection::ALL });
        let (mut stream, mut launches) = (WorkStream::new(&later, rank, true), Vec::new());
        let mut others = 0;
        while others < TAIL
            && launches.len() < MOST_CALLS
            && let Some(work) = stream.next_work()?
        {
            let id = work.correlation.filter(|id| inside.contains(id));
            let described = self.describe(work, id.and_then(|id| self.by_call.get(&id).copied()));
            others = if id.is_some() || work.start_ns < window.end_ns { 0 } else { others + 1 };
            launches.extend(id.map(|_| described));
        }
        sort_by_launch(&mut launches);
        self.launches.push(launches);
        Ok(())
    }

    fn describe(&mut self, work: Work, call: Option<OperatorCall>) -> Described {
        let call = self.of_node(&work).or(call);
        if let Some(call) = call.filter(|_| work.is_kernel) {
            let ns = self.times.entry((work.name, call.operator)).or_default();
            *ns = ns.saturating_add(work.end_ns - work.start_ns);
        }
        Described { work, call, seen: call.is_some() }
    }

    /// Each launch of a graph calls its operators anew.
    #[inline]
    pub(super) fn of_node(&self, work: &Work) -> Option<OperatorCall> {
        let call = *self.by_node.get(&work.node?)?;
        let replay = work.correlation.unwrap_or(0).rotate_left(36);
        Some(OperatorCall { instance: call.instance ^ replay, ..call })
    }

    fn conclude(&mut self, strings: &Strings) {
        let mut times = ByName::<[f64; Category::ALL.len() + 1]>::default();
        let (mut unusable, mut categories) = (HashSet::default(), HashMap::default());
        for (&(kernel, number), &ns) in &self.times {
            let operator = self.operators.get(number);
            let category = *categories
                .entry((operator.name, operator.pass))
                .or_insert_with(|| operator.category(strings));
            let at = category.map_or(Category::ALL.len(), |category| category as usize);
            times.get_or(kernel, Default::default)[at] += ns as f64;
            if let Some(name) = operator.name.filter(|_| category.is_some_and(Category::is_dense)) {
                // Strides and masks are arguments.
                let suffice = category == Some(Category::Matmul) || operator.arguments.is_some();
                let shapes = operator.shapes.filter(|_| suffice).map(|shapes| strings.get(shapes));
                if shapes.and_then(|shapes| check_shapes(strings.get(name), shapes)).is_none() {
                    unusable.insert(name);
                }
            }
        }
        self.unusable_shapes = unusable.len() as i64;
        let agreed = |(kernel, times): (StrId, [f64; Category::ALL.len() + 1])| {
            let enough = AGREED * times.iter().sum::<f64>();
            Some((kernel, Category::ALL.into_iter().find(|&one| times[one as usize] > enough)?))
        };
        self.categories = times.into_entries().into_iter().filter_map(agreed).collect();
    }

    /// The category of a kernel: that of its operators if they agree, or else that of its name.
    pub fn category(&self, kernel: StrId, strings: &Strings) -> Category {
        Category::of_kernel(strings.get(kernel)).under(self.categories.get(kernel).copied())
    }

    /// The time of each kernel's name under an operator's name. A pair may come more than once.
    pub fn times(&self) -> impl Iterator<Item = (StrId, StrId, i64)> {
        let named = |(&(kernel, number), &ns): (&(StrId, u32), &i64)| {
            Some((kernel, self.operators.get(number).name?, ns))
        };
        self.times.iter().filter_map(named)
    }
}

/// Gives `None` unless there are two tensors, which fit each other if this is a plain matmul.
fn check_shapes(name: &str, shapes: &str) -> Option<()> {
    let sizes = |shape: &str| shape.split(',').map(|size| size.parse::<u64>().ok()).collect();
    let lists = shapes.split(['[', ']']).filter(|shape| !matches!(*shape, "" | ","));
    let tensors: Vec<Vec<u64>> = lists.map(sizes).collect::<Option<_>>()?;
    let (rank, first) = match name {
        "aten::mm" => (2, 0),
        "aten::bmm" => (3, 0),
        "aten::addmm" => (2, usize::from(!shapes.starts_with("[[]"))),
        "aten::baddbmm" => (3, usize::from(!shapes.starts_with("[[]"))),
        _ => return (tensors.len() > 1).then_some(()),
    };
    let (a, b) = (tensors.get(first)?, tensors.get(first + 1)?);
    (a.len() == rank && b.len() == rank && a[rank - 1] == b[rank - 2]).then_some(())
}
