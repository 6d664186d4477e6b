//! What a stack says of a stall: the user's line, the library frame inside it, and its kind.

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::stacks;

use super::Kind;
use crate::analysis::memory::sites::{FramePriority, priority};
use crate::{ByName, Result, Trace};

/// PyTorch's profiler cuts off the folder that would show these to be installed.
const PACKAGES: &str = "_collections_abc _weakrefset abc accelerate ast asyncio codecs collections \
    concurrent contextlib copy dataclasses datasets deepspeed diffusers enum fsspec functools \
    genericpath gzip http huggingface_hub importlib inspect json lightning linecache logging \
    multiprocessing numpy os pandas pathlib peft pickle PIL posixpath pytorch_lightning queue \
    random re requests runpy safetensors scipy selectors shutil sklearn socket ssl subprocess \
    sympy tarfile tempfile tensorboard threading timm tokenizers torchaudio torchvision tqdm \
    traceback transformers triton typing urllib urllib3 uuid vllm wandb warnings weakref zipfile";

/// Parts of a frame's description that give its kind away. The first on a stack, from outside, wins.
const HINTS: [(Kind, &[&str]); 6] = [
    (Kind::DataLoader, &["/torch/utils/data/dataloader.py", "/torch/utils/data/_utils/"]),
    (
        Kind::Compile,
        &[
            "/torch/_dynamo/convert_frame.py",
            // By function, since their files also replay the CUDA graphs that they have recorded.
            "(compile_fx",
            "(record_function)",
            "/torch/_inductor/async_compile.py",
            "/triton/compiler/",
            "/jax/_src/compiler.py",
            "/cupy/cuda/compiler.py",
            "/numba/core/compiler",
            "/libnvrtc",
            "/libnvJitLink",
            "/libnvidia-ptxjitcompiler",
        ],
    ),
    (
        Kind::Io,
        &[
            "/torch/serialization.py",
            "/torch/distributed/checkpoint/",
            "/safetensors/",
            " of _io.",
            " of socket object",
            " of _socket.",
            " of _ssl.",
            "<built-in function open>",
            "<built-in function fsync>",
            "<built-in function read>",
            "<built-in function write>",
        ],
    ),
    (Kind::Allocator, &["(empty_cache)"]),
    (Kind::Gc, &["<built-in function collect>"]),
    (Kind::Sleep, &["<built-in function sleep>"]),
];

/// Where in the code a frame is.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Location {
    /// For native code with no source, it is the library.
    pub file: Option<String>,
    pub line: Option<i64>,
    pub function: Option<String>,
}

impl Location {
    /// As in `train.py:18 (step)`.
    pub fn describe(&self) -> String {
        let line = self.line.map_or_else(String::new, |line| format!(":{line}"));
        match (&self.file, &self.function) {
            (Some(file), Some(function)) => format!("{file}{line} ({function})"),
            (Some(file), None) => format!("{file}{line}"),
            (None, function) => function.as_deref().unwrap_or("(unknown)").into(),
        }
    }

    /// From a name of PyTorch's profiler, such as `train.py(18): step`.
    pub fn parse(name: &str) -> Location {
        let parts = name.split_once("): ").and_then(|(place, function)| {
            let (file, line) = place.rsplit_once('(')?;
            Some((file, line.parse().ok()?, function))
        });
        match parts {
            Some((file, line, function)) => Location {
                file: Some(file.into()),
                line: Some(line),
                function: Some(function.into()),
            },
            None => {
                let function =
                    name.split_once(" at 0x").map_or(name.into(), |(it, _)| format!("{it}>"));
                Location { function: Some(function), ..Location::default() }
            }
        }
    }

    /// How likely it is to be the user's to change.
    fn ownership(&self) -> u8 {
        let (file, function) = (self.file.as_deref(), self.function.as_deref().unwrap_or("_"));
        let path = format!("/{}", file.unwrap_or_default().replace('\\', "/"));
        let top = path[1..].split(['/', '.']).next().unwrap_or_default();
        let has = |parts: &[&str]| parts.iter().any(|part| path.contains(part));
        let starts = |starts: &[&str]| starts.iter().any(|start| function.starts_with(start));
        let general = has(&["/torch/", "/<"]) || has(&["/python3"]) && !has(&["-packages/"]);
        let system = has(&["/usr/lib", "//lib", "/usr/local/cuda", "/libc.", "/libstdc++", "/["]);
        match priority(&path, self.line.is_some(), &path, function) {
            _ if file.is_none() => 0,
            FramePriority::OwnPython if PACKAGES.split(' ').any(|name| name == top) => 1,
            FramePriority::OwnPython => 5,
            // The C library's own sources, and what nvcc generates, have such names.
            FramePriority::OwnSource if !has(&["/../sysdeps/", "/./", "/tmpxft_"]) => 4,
            FramePriority::Native if !system && !starts(&["_", "cu", "libcudart", "std::"]) => 3,
            FramePriority::InstalledPython if !general => 2,
            _ => 1,
        }
    }
}

struct Frame {
    place: Location,
    ownership: u8,
    hint: Option<Kind>,
}

pub type FrameId = u32;
pub type StackId = u32;

pub struct Stack {
    /// Outermost first.
    pub frames: Vec<FrameId>,
    pub line: FrameId,
    pub inside: Option<FrameId>,
    pub hint: Option<Kind>,
}

#[derive(Default)]
pub struct Stacks {
    frames: Vec<Frame>,
    by_place: HashMap<Location, FrameId>,
    by_name: ByName<FrameId>,
    stacks: Vec<Stack>,
    by_frames: HashMap<Vec<FrameId>, StackId>,
    /// The rows of `stacks`, as depths and frames, and what has been made of them.
    recorded: HashMap<i64, Vec<(i64, FrameId)>>,
    by_id: HashMap<i64, Option<StackId>>,
}

impl Stacks {
    pub fn read(trace: &Trace, rank: i64) -> Result<Stacks> {
        let (mut all, mut known) = (Stacks::default(), HashMap::default());
        let text = |id: Option<StrId>| id.map(|id| trace.strings().get(id).to_owned());
        for batch in trace.scan_all(stacks::TABLE).rank(rank).batches() {
            for row in batch?.records::<stacks::Row>() {
                let (file, line) = (row.file.or(row.library), row.line.filter(|&line| line > 0));
                let frame = *known.entry((file, line, row.function)).or_insert_with(|| {
                    all.frame(Location { file: text(file), line, function: text(row.function) })
                });
                all.recorded.entry(row.stack).or_default().push((row.depth, frame));
            }
        }
        Ok(all)
    }

    fn frame(&mut self, place: Location) -> FrameId {
        *self.by_place.entry(place).or_insert_with_key(|place| {
            let text = format!("/{}", place.describe());
            let hinted =
                HINTS.iter().find(|(_, parts)| parts.iter().any(|part| text.contains(part)));
            let (ownership, hint) = (place.ownership(), hinted.map(|found| found.0));
            self.frames.push(Frame { place: place.clone(), ownership, hint });
            self.frames.len() as FrameId - 1
        })
    }

    /// The frame of one of the profiler's Python ranges.
    pub fn named(&mut self, trace: &Trace, name: StrId) -> FrameId {
        let known = self.by_name.get(name).copied();
        let frame = known.unwrap_or_else(|| self.frame(Location::parse(trace.strings().get(name))));
        *self.by_name.get_or(name, || frame)
    }

    pub fn of_frames(&mut self, frames: Vec<FrameId>) -> Option<StackId> {
        if let Some(&known) = self.by_frames.get(&frames) {
            return Some(known);
        }
        let frame = |at: usize| &self.frames[frames[at] as usize];
        let line = (0..frames.len()).max_by_key(|&at| frame(at).ownership)?;
        // A loader with no workers calls the user's own code. Other libraries must be inside it.
        let hinted = (0..frames.len())
            .find(|&at| frame(at).hint.is_some_and(|kind| at >= line || kind == Kind::DataLoader));
        let inside = hinted.filter(|&at| at > line).unwrap_or(frames.len() - 1);
        self.stacks.push(Stack {
            line: frames[line],
            inside: (inside > line).then(|| frames[inside]),
            hint: hinted.and_then(|at| frame(at).hint),
            frames: frames.clone(),
        });
        Some(*self.by_frames.entry(frames).or_insert(self.stacks.len() as StackId - 1))
    }

    /// The stack with this id in the trace.
    pub fn of_id(&mut self, id: i64) -> Option<StackId> {
        if let Some(mut rows) = self.recorded.remove(&id) {
            rows.sort_by_key(|row| std::cmp::Reverse(row.0));
            let stack = self.of_frames(rows.into_iter().map(|row| row.1).collect());
            self.by_id.insert(id, stack);
        }
        *self.by_id.get(&id)?
    }

    pub fn get(&self, stack: StackId) -> &Stack {
        &self.stacks[stack as usize]
    }

    pub fn place(&self, frame: FrameId) -> &Location {
        &self.frames[frame as usize].place
    }
}
