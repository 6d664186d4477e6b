//! The operator that is open on each thread, at a time that only moves forward.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use gpuscope_format::schema::{api_calls, ranges};
use gpuscope_format::{StrId, word};

use super::{MOST, Operator, OperatorCall, Operators, Pass, Source};
use crate::model::calls::{Role, SKEW_NS};
use crate::model::ranges::MAX_DEPTH;
use crate::model::work::Work;
use crate::{ByName, Result, Rows, Strings, Trace, Window};

/// At least this many calls are remembered until their work starts.
const REMEMBERED: usize = 1 << 16;

/// What the name of a range says of it.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    OptimizerStep,
    /// Autograd's range around a node, its hooks and the sums of its gradients.
    Evaluation,
    /// As in `MmBackward0`.
    Node,
    /// An operator of PyTorch's dispatcher, such as `aten::mm`.
    Dispatched,
    /// A Python function that is not PyTorch's.
    Function,
    Other,
}

impl Meaning {
    fn of(name: &str) -> Meaning {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let of_pytorch = name.starts_with("torch/") || name.contains("/torch/");
        match () {
            _ if name.starts_with("Optimizer.step#") => Meaning::OptimizerStep,
            _ if name.starts_with("autograd::engine::evaluate_function") => Meaning::Evaluation,
            _ if name.contains(".py(") && !of_pytorch => Meaning::Function,
            _ if name.contains("::") && !name.contains("autograd::") => Meaning::Dispatched,
            _ if stem.ends_with("Backward") => Meaning::Node,
            _ => Meaning::Other,
        }
    }
}

/// A range, with all that it takes from those around it.
#[derive(Clone, Copy, Default)]
struct Open {
    end_ns: i64,
    operator: Operator,
    number: Option<u32>,
    /// When the operator began.
    instance: i64,
    /// Whether it is in a backward pass inside another, as under reentrant checkpointing.
    reentrant: bool,
    /// Whether this is a module in the forward pass that has launched nothing yet.
    fresh: bool,
    /// Whether it is in a module that was called inside the backward pass.
    recomputes: bool,
    sampled: bool,
}

#[derive(Default)]
struct Thread {
    open: Vec<Open>,
    /// That of its last backward node.
    last_source: Source,
}

pub(super) struct OpenOperators<'a> {
    /// Between windows, a range that every step has must not pass for the innermost.
    pub only_sampled: bool,
    strings: &'a Strings,
    rows: Rows<ranges::Row>,
    together: Vec<ranges::Row>,
    meanings: ByName<Meaning>,
    threads: HashMap<Option<i64>, Thread>,
    /// The source of each recent sequence number. Autograd's thread counts on its own.
    by_sequence: HashMap<(bool, i64), (i64, Source)>,
    /// The names and shapes of the forward pass's outermost operators.
    forward: HashSet<(StrId, Option<StrId>)>,
}

impl<'a> OpenOperators<'a> {
    pub fn new(trace: &'a Trace, rank: i64, window: Window) -> Self {
        let rows = trace.scan_all(ranges::TABLE).window(window).ordered(rank).rows();
        let (together, meanings, threads, by_sequence, forward) = Default::default();
        let strings = trace.strings();
        OpenOperators {
            only_sampled: false,
            strings,
            rows,
            together,
            meanings,
            threads,
            by_sequence,
            forward,
        }
    }

    fn advance(&mut self, time_ns: i64, operators: &mut Operators) -> Result<()> {
        while let Some(first) = self.rows.next_until(time_ns)? {
            // Of ranges that start together, the longer holds the shorter.
            self.together.clear();
            self.together.push(first);
            while self.together.len() < MAX_DEPTH
                && let Some(row) = self.rows.next_until(first.start_ns)?
            {
                self.together.push(row);
            }
            self.together.sort_by_key(|row| (Reverse(row.end_ns), row.depth));
            (0..self.together.len()).for_each(|at| self.enter(self.together[at], operators));
        }
        Ok(())
    }

    fn enter(&mut self, row: ranges::Row, operators: &mut Operators) {
        let strings = self.strings;
        let meaning = *self.meanings.get_or(row.name, || Meaning::of(strings.get(row.name)));
        let matters = match row.kind {
            Some(word::OPERATOR | word::MODULE) => true,
            Some(word::PYTHON) => meaning == Meaning::Function,
            _ => meaning == Meaning::OptimizerStep,
        };
        if !matters {
            return;
        }
        let Thread { open, last_source } = self.threads.entry(row.thread).or_default();
        while open.pop_if(|range| range.end_ns <= row.start_ns).is_some() {}
        let around = open.last().copied().unwrap_or_default();
        let mut new = Open { end_ns: row.end_ns, number: None, fresh: false, ..around };
        new.sampled |= row.sampled == Some(true);
        let operator = &mut new.operator;
        let in_backward = matches!(operator.pass, Pass::Backward | Pass::Recomputed);
        // An optimizer's closure runs the forward pass too.
        let forward = if in_backward { Pass::Recomputed } else { Pass::Forward };
        let slot = |own_count: bool, sequence: i64| (own_count, sequence % MOST as i64);

        if row.kind == Some(word::MODULE) {
            operator.source.module = operators.module(row.name, operator.source.module, strings);
            (new.fresh, new.recomputes) = (!in_backward, in_backward);
            if !in_backward {
                (operator.pass, operator.outer) = (Pass::Forward, None);
            }
        } else if row.kind == Some(word::PYTHON) {
            operator.source.function = Some(row.name);
        } else if meaning == Meaning::OptimizerStep {
            (operator.pass, operator.name) = (Pass::Optimizer, Some(row.name));
            new.instance = row.start_ns;
        } else {
            let ranges::Row { name, shapes, dtypes, arguments, sequence, .. } = row;
            *operator = Operator { name: Some(name), shapes, dtypes, arguments, ..*operator };
            new.instance = row.start_ns;
            if meaning == Meaning::Evaluation || (meaning == Meaning::Node && sequence.is_some()) {
                new.reentrant |= in_backward && meaning == Meaning::Evaluation;
                // A node with no number accumulates the gradient that the one before it made.
                if let Some(sequence) = sequence {
                    let found = self.by_sequence.get(&slot(new.reentrant, sequence));
                    let found = found.filter(|found| found.0 == sequence);
                    *last_source = found.map_or_else(Source::default, |found| found.1);
                }
                (operator.pass, operator.outer) = (Pass::Backward, Some(name));
                (operator.source, new.recomputes) = (*last_source, false);
            } else {
                // Only an operator that autograd records has a number.
                let repeats = operator.pass == Pass::Backward
                    && sequence.is_some()
                    && (new.recomputes || self.forward.contains(&(name, shapes)));
                if repeats || (operator.pass == Pass::Optimizer && sequence.is_some()) {
                    (operator.pass, operator.outer) = (forward, None);
                }
                if operator.pass != Pass::Backward {
                    operator.source.stack = row.stack.or(operator.source.stack);
                } else if new.recomputes {
                    // Checkpointing leaves a module by an exception, so its range may end late.
                    operator.source = *last_source;
                }
                if operator.outer.is_none() && !in_backward && self.forward.len() < MOST {
                    self.forward.insert((name, shapes));
                }
                operator.outer =
                    operator.outer.or((meaning == Meaning::Dispatched).then_some(name));
                // Operators that make no node share the number of the next, so the last one counts.
                if let Some(sequence) = sequence {
                    self.by_sequence
                        .insert(slot(in_backward, sequence), (sequence, operator.source));
                }
            }
        }
        if open.len() < MAX_DEPTH {
            open.push(new);
        }
    }

    /// The operator of a call on this thread. `launches` says whether the call gives the GPU work.
    pub fn at(
        &mut self,
        time_ns: i64,
        thread: Option<i64>,
        launches: bool,
        operators: &mut Operators,
    ) -> Result<Option<OperatorCall>> {
        self.advance(time_ns, operators)?;
        let Some(Thread { open, .. }) = self.threads.get_mut(&thread) else { return Ok(None) };
        while open.pop_if(|range| range.end_ns <= time_ns).is_some() {}
        let mut entered = None;
        for range in open.iter_mut().rev().filter(|range| launches && range.fresh) {
            (entered, range.fresh) = (range.operator.source.module, false);
        }
        Ok(open.last_mut().filter(|range| range.sampled || !self.only_sampled).map(|range| {
            OperatorCall {
                operator: *range.number.get_or_insert_with(|| operators.number(range.operator)),
                instance: range.instance,
                entered,
            }
        }))
    }
}

/// The operator of each call to CUDA, remembered until the work that it launched has started.
pub(super) struct OperatorsByCall<'a> {
    pub open: OpenOperators<'a>,
    pub calls: Rows<api_calls::Row>,
    roles: ByName<Role>,
    /// The latest, and those before them.
    found: [HashMap<i64, OperatorCall>; 2],
}

pub(super) fn calls_in(trace: &Trace, rank: i64, window: Window) -> Rows<api_calls::Row> {
    use api_calls::col::{correlation, name, thread};
    trace.scan(api_calls::TABLE, &[name, thread, correlation]).window(window).ordered(rank).rows()
}

impl<'a> OperatorsByCall<'a> {
    pub fn new(trace: &'a Trace, rank: i64, window: Window) -> Self {
        let (open, calls) =
            (OpenOperators::new(trace, rank, window), calls_in(trace, rank, window));
        OperatorsByCall { open, calls, roles: ByName::default(), found: Default::default() }
    }

    /// The correlation and the operator of the next call that starts by `time_ns`.
    pub fn next_until(
        &mut self,
        time_ns: i64,
        operators: &mut Operators,
    ) -> Result<Option<(i64, Option<OperatorCall>)>> {
        while let Some(call) = self.calls.next_until(time_ns)? {
            let Some(id) = call.correlation else { continue };
            let role = *self.roles.get_or(call.name, || Role::of(self.open.strings.get(call.name)));
            let launches = !matches!(role, Role::Sync | Role::Other);
            return Ok(Some((id, self.open.at(call.start_ns, call.thread, launches, operators)?)));
        }
        Ok(None)
    }

    pub fn find(&mut self, work: &Work, operators: &mut Operators) -> Result<Option<OperatorCall>> {
        let until_ns = work.start_ns.saturating_add(SKEW_NS);
        while let Some((id, call)) = self.next_until(until_ns, operators)? {
            if self.found[0].len() == REMEMBERED {
                self.found.swap(0, 1);
                self.found[0].clear();
            }
            if let Some(call) = call {
                self.found[0].entry(id).or_insert(call);
            }
        }
        let found = work.correlation.and_then(|id| self.found.iter().find_map(|all| all.get(&id)));
        Ok(found.copied())
    }
}
