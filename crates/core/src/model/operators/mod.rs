//! The framework's call behind each launch, with its shapes, its module and its source line.
//!
//! A launch was *seen* if an operator's range was open at its call, or at the capture of its graph
//! node. A default recording has such ranges in a few steps only, and the rest are *carried* over.

mod carry;
mod open;
mod sample;

use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::StrId;

use self::carry::Carrier;
use self::open::OperatorsByCall;
pub use self::sample::{Sample, sample};
use super::calls::QUEUE_NS;
use super::{Category, Work};
use crate::{ByName, Result, Strings, Trace};

/// Beyond this many distinct operators on a rank, new ones have only their names. So with modules.
const MOST: usize = 1 << 18;
/// A module's path shows this many of the modules around it.
const LONGEST_PATH: usize = 64;
/// PyTorch's profiler names a module by its class and a number, and not by its path.
const BY_CLASS: &str = "nn.Module: ";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Pass {
    #[default]
    Forward,
    Backward,
    /// A part of the forward pass that activation checkpointing runs again.
    Recomputed,
    Optimizer,
}

/// Where in the job an operator was called.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Source {
    pub module: Option<u32>,
    pub stack: Option<i64>,
    /// For want of a stack, the innermost Python function outside PyTorch.
    pub function: Option<StrId>,
}

/// The innermost operator around a launch. It has no name if only a module was open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Operator {
    pub name: Option<StrId>,
    pub shapes: Option<StrId>,
    pub dtypes: Option<StrId>,
    pub arguments: Option<StrId>,
    /// The operator that the job called, or the node of the backward pass.
    pub outer: Option<StrId>,
    pub source: Source,
    pub pass: Pass,
}

impl Operator {
    fn without_shapes(&self) -> Operator {
        Operator { shapes: None, arguments: None, ..*self }
    }

    /// The category of its kernels, if it decides that.
    pub fn category(&self, strings: &Strings) -> Option<Category> {
        match self.pass {
            Pass::Optimizer => Some(Category::Optimizer),
            _ => Category::of_operator(strings.get(self.name?)),
        }
    }
}

/// The distinct operators and modules of a rank, by number.
#[derive(Clone, Default)]
pub struct Operators {
    all: Vec<Operator>,
    numbers: HashMap<Operator, u32>,
    /// Each module's name, and its parent if the name is not a path.
    modules: Vec<(StrId, Option<u32>)>,
    module_numbers: ByName<u32>,
}

impl Operators {
    pub fn get(&self, number: u32) -> &Operator {
        &self.all[number as usize]
    }

    fn number(&mut self, mut operator: Operator) -> u32 {
        if self.all.len() >= MOST && !self.numbers.contains_key(&operator) {
            operator = Operator { name: operator.name, pass: operator.pass, ..Operator::default() };
        }
        *self.numbers.entry(operator).or_insert_with(|| {
            self.all.push(operator);
            self.all.len() as u32 - 1
        })
    }

    fn module(&mut self, name: StrId, outer: Option<u32>, strings: &Strings) -> Option<u32> {
        if self.modules.len() >= MOST {
            return self.module_numbers.get(name).copied().or(outer);
        }
        Some(*self.module_numbers.get_or(name, || {
            self.modules.push((name, outer.filter(|_| strings.get(name).starts_with(BY_CLASS))));
            self.modules.len() as u32 - 1
        }))
    }

    /// As in `GPT.h.3.mlp`, or `nn.Module: GPT_0.Block_3.MLP_3`.
    pub fn path(&self, module: u32, strings: &Strings) -> String {
        let outwards = std::iter::successors(Some(module), |&at| self.modules[at as usize].1);
        let name = |at: u32| strings.get(self.modules[at as usize].0);
        let mut names: Vec<&str> = outwards.take(LONGEST_PATH).map(name).collect();
        names.reverse();
        names[1..].iter_mut().for_each(|name| *name = name.trim_start_matches(BY_CLASS));
        names.join(".")
    }
}

/// One call of an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperatorCall {
    /// Its number in [`Operators`].
    pub operator: u32,
    /// Tells it from the other calls of that operator.
    pub instance: i64,
    /// The outermost module whose forward call began with this launch.
    pub entered: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Described {
    pub work: Work,
    pub call: Option<OperatorCall>,
    /// False if `call` was carried over from another step.
    pub seen: bool,
}

/// Puts work in the order of its launches, which unlike the GPU's is the same in every step.
pub fn sort_by_launch(launches: &mut [Described]) {
    launches.sort_by_key(|launch| (launch.work.correlation, launch.work.node));
}

/// Whether any operator has shapes. It reads no rows.
pub fn has_shapes(trace: &Trace) -> bool {
    trace.strings().iter().any(|text| text.starts_with("[["))
}

/// Finds the operators of a rank's work.
pub struct Describer<'a> {
    pub operators: Operators,
    sample: Arc<Sample>,
    /// One of these serves: the first if every step has operators, and the second if a few do.
    by_call: Option<OperatorsByCall<'a>>,
    carrier: Carrier<'a>,
}

impl<'a> Describer<'a> {
    pub fn new(trace: &'a Trace, rank: i64) -> Result<Self> {
        let (sample, window) = (sample(trace, rank)?, trace.window().widened(QUEUE_NS));
        Ok(Describer {
            operators: sample.operators.clone(),
            by_call: sample.by_call.is_empty().then(|| OperatorsByCall::new(trace, rank, window)),
            carrier: Carrier::new(trace.strings(), &sample.launches, &sample.operators),
            sample,
        })
    }

    /// What was seen of it. Work must come in the order of its starts.
    pub fn see(&mut self, work: &Work) -> Result<Described> {
        let call = match &mut self.by_call {
            Some(by_call) => by_call.find(work, &mut self.operators)?,
            None => work.correlation.and_then(|id| self.sample.by_call.get(&id).copied()),
        };
        let call = self.sample.of_node(work).or(call);
        Ok(Described { work: *work, call, seen: call.is_some() })
    }

    /// Describes what was not seen of a step, whose launches are in order.
    /// Says whether its matmuls, convolutions and attention are as well known as a seen step's.
    pub fn carry(&mut self, step: &mut [Described]) -> bool {
        self.by_call.is_some()
            || step.iter().all(|launch| launch.seen)
            || self.carrier.carry(step, &mut self.operators)
    }
}
