//! Reduces each call stack to the two frames worth showing, and to what the program was doing.

use std::sync::Arc;

use foldhash::HashMap;
use gpuscope_format::schema::stacks;
use gpuscope_format::{NULL, StrId};

use super::kinds::Phase;
use crate::analysis::host::Location;
use crate::{ByName, Frame, Result, Strings, Trace};

/// Code under these paths was installed, and is not the user's to edit.
const INSTALLED: [&str; 12] = [
    "site-packages/",
    "dist-packages/",
    "/lib/python3",
    "/lib64/python3",
    "/Lib/",
    "/torch/",
    "/gpuscope/hooks/",
    "/torchinductor_",
    "/usr/include/",
    "/usr/lib/",
    "/usr/local/cuda",
    "/include/c++/",
];
/// Libraries that every allocation passes through.
const RUNTIME_LIBRARIES: [&str; 5] = ["libcuda.", "libcudart", "libcupti", "libgpuscope", "libc10"];

/// The same, in the C++ frames of a PyTorch snapshot, which name no library.
const RUNTIME_FUNCTIONS: [&str; 5] =
    ["torch::unwind::", "torch::CapturedTraceback::", "torch::cuda::", "c10::", "at::detail::"];

/// How much a frame says about who allocated. Of equals, the innermost is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FramePriority {
    Runtime,
    Native,
    /// A step of the backward pass, whose threads run no Python.
    AutogradNode,
    InstalledSource,
    InstalledPython,
    OwnSource,
    OwnPython,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Site {
    /// The innermost frame of the user's own code, or the nearest thing to one.
    call_site: u32,
    /// The innermost frame with source, whoever wrote it.
    origin: u32,
    pub phase: Option<Phase>,
}

impl Site {
    /// Equal for stacks that have the same call site and origin.
    pub fn frames(&self) -> (u32, u32) {
        (self.call_site, self.origin)
    }
}

pub(crate) struct Sites {
    names: Vec<String>,
    by_stack: HashMap<(i64, i64), Site>,
}

/// The best frames of a stack so far.
struct BestFrames {
    call_site: (FramePriority, stacks::Row),
    origin: (FramePriority, stacks::Row),
    phase: Option<Phase>,
}

impl Sites {
    pub fn of(trace: &Trace) -> Result<Arc<Sites>> {
        trace.memo("memory sites", || Sites::read(trace))
    }

    fn read(trace: &Trace) -> Result<Sites> {
        let text = |id: Option<StrId>| id.map_or("", |id| trace.strings().get(id));
        let mut choices: HashMap<(i64, i64), BestFrames> = HashMap::default();
        let mut paths = ByName::default();
        let mut classified = HashMap::default();
        for batch in trace.scan_all(stacks::TABLE).batches() {
            let batch = batch?;
            for frame in batch.records::<stacks::Row>() {
                let has_line = frame.line.is_some_and(|line| line > 0);
                let key = (frame.file, frame.function, frame.library, has_line);
                let &mut (priority, phase) = classified.entry(key).or_insert_with(|| {
                    let slashed = || format!("/{}", text(frame.file).replace('\\', "/"));
                    let path = paths.get_or(frame.file.unwrap_or_default(), slashed);
                    let priority =
                        priority(path, has_line, text(frame.library), text(frame.function));
                    (priority, Phase::of_frame(path, text(frame.function)))
                });
                let source = match priority {
                    FramePriority::OwnPython => FramePriority::InstalledPython,
                    FramePriority::OwnSource => FramePriority::InstalledSource,
                    other => other,
                };
                let new =
                    BestFrames { call_site: (priority, frame), origin: (source, frame), phase };
                let stack = (batch.rank.unwrap_or_default(), frame.stack);
                choices.entry(stack).and_modify(|old| old.improve(&new)).or_insert(new);
            }
        }
        let mut choices: Vec<_> = choices.into_iter().collect();
        choices.sort_unstable_by_key(|(stack, _)| *stack);
        let (mut names, mut numbers) = (Vec::new(), HashMap::default());
        let mut number = |frame: &stacks::Row| {
            *numbers.entry(describe(frame, trace.strings())).or_insert_with_key(|name| {
                names.push(name.clone());
                names.len() as u32 - 1
            })
        };
        let site = |(stack, BestFrames { call_site, origin, phase })| {
            (stack, Site { call_site: number(&call_site.1), origin: number(&origin.1), phase })
        };
        let by_stack = choices.into_iter().map(site).collect();
        Ok(Sites { names, by_stack })
    }

    #[inline]
    pub fn get(&self, rank: i64, stack: i64) -> Option<&Site> {
        (stack != NULL).then(|| self.by_stack.get(&(rank, stack)))?
    }

    /// Stacks with the same call site have the same number.
    #[inline]
    pub fn number(&self, rank: i64, stack: i64) -> Option<u32> {
        self.get(rank, stack).map(|site| site.call_site)
    }

    /// The numbers of the call sites of a column of stacks.
    pub fn numbers(&self, rank: i64, stacks: impl Iterator<Item = i64>) -> Vec<i64> {
        // A job uses few stacks over and over, and this spares most of them the hashing.
        let mut recent = [(NULL, NULL); 1 << 10];
        let number = |stack: i64| {
            let known = &mut recent[stack as usize % (1 << 10)];
            if known.0 != stack {
                *known = (stack, self.number(rank, stack).map_or(NULL, i64::from));
            }
            known.1
        };
        stacks.map(number).collect()
    }

    pub fn name(&self, number: Option<u32>) -> Option<String> {
        number.map(|number| self.names[number as usize].clone())
    }

    pub fn call_site(&self, rank: i64, stack: i64) -> Option<String> {
        self.name(self.number(rank, stack))
    }

    pub fn origin(&self, rank: i64, stack: i64) -> Option<String> {
        self.name(self.get(rank, stack).map(|site| site.origin))
    }
}

impl BestFrames {
    fn improve(&mut self, other: &BestFrames) {
        for (mine, theirs) in
            [(&mut self.call_site, other.call_site), (&mut self.origin, other.origin)]
        {
            if theirs.0 > mine.0 || theirs.0 == mine.0 && theirs.1.depth < mine.1.depth {
                *mine = theirs;
            }
        }
        self.phase = self.phase.max(other.phase);
    }
}

pub(crate) fn priority(path: &str, has_line: bool, library: &str, function: &str) -> FramePriority {
    let python = path.ends_with(".py") || path.starts_with("/<");
    let generated = path.starts_with("/<frozen") || path.starts_with("/<eval_with_key");
    let installed = generated || INSTALLED.iter().any(|part| path.contains(part));
    match (python, installed) {
        (true, false) => FramePriority::OwnPython,
        (true, true) => FramePriority::InstalledPython,
        _ if RUNTIME_LIBRARIES.iter().any(|name| library.contains(name)) => FramePriority::Runtime,
        _ if RUNTIME_FUNCTIONS.iter().any(|name| function.starts_with(name)) => {
            FramePriority::Runtime
        }
        _ if autograd_node(function).is_some() => FramePriority::AutogradNode,
        _ if !has_line || path == "/" || path == "/??" => FramePriority::Native,
        (false, false) => FramePriority::OwnSource,
        (false, true) => FramePriority::InstalledSource,
    }
}

/// As in `MeanBackward0`.
fn autograd_node(function: &str) -> Option<&str> {
    Some(function.strip_prefix("torch::autograd::generated::")?.split_once("::apply(")?.0)
}

/// As in `train.py:18 (step)`, or `libnccl.so.2+0x4f10 (ncclCommInitRank)`.
fn describe(frame: &stacks::Row, strings: &Strings) -> String {
    let text =
        |id: Option<StrId>| id.map(|id| strings.get(id)).filter(|t| !matches!(*t, "" | "??"));
    if let Some(node) = text(frame.function).and_then(autograd_node) {
        return node.to_owned();
    }
    let (file, line) = match (text(frame.file), frame.line, text(frame.library), frame.offset) {
        (Some(file), line @ Some(1..), ..) => (Some(file.to_owned()), line),
        (.., Some(library), Some(offset)) => (Some(format!("{library}+{offset:#x}")), None),
        (file, _, library, _) => (library.or(file).map(str::to_owned), None),
    };
    Location { file, line, function: text(frame.function).map(str::to_owned) }.describe()
}

/// The names of the call sites, in the order of their numbers.
pub fn call_sites(trace: &Trace) -> Result<Frame> {
    Ok(Frame::of(&Sites::of(trace)?.names).text("call_site", String::clone).done())
}

/// A row for each stack that shows a phase of training.
pub fn stack_phases(trace: &Trace) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let rows = sites.by_stack.iter().filter_map(|(&key, site)| Some((key, site.phase?)));
    Ok(Frame::of(&rows.collect::<Vec<_>>())
        .cells("rank", |row| row.0.0)
        .cells("stack", |row| row.0.1)
        .text("phase", |row| format!("{:?}", row.1).to_lowercase())
        .done())
}
