//! Writes stacks, and finds the names and source lines of native frames. It runs on the writer
//! thread, so the trace needs no binaries later and no thread of the job waits for it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use foldhash::HashMap;
use gpuscope_format::schema::stacks::Row;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::native::Frame;
use super::{Frames, StackId};
use crate::runtime::output::Output;
use crate::runtime::{elf, os};

/// Above this, reading a library's debug information would take too much of the job's memory.
const MAX_DEBUG_BYTES: u64 = 512 << 20;

/// A function that was running at an address. Inlining gives an address several.
#[derive(Default)]
struct Source {
    function: Option<String>,
    file: Option<String>,
    line: Option<u32>,
}

#[derive(Default)]
pub struct Symbols {
    known: HashMap<Frame, Vec<Source>>,
}

impl Symbols {
    pub fn write(&mut self, stacks: Vec<(StackId, Frames)>, out: &mut Output) {
        self.resolve(&stacks);
        for (id, frames) in stacks {
            let rows = match frames {
                Frames::Python(frames) => {
                    let row = |frame: &super::PythonFrame| Row {
                        function: Some(out.intern(&frame.function)),
                        file: frame.file.as_ref().map(|file| out.intern(file)),
                        line: frame.line.map(i64::from),
                        ..Default::default()
                    };
                    frames.iter().map(row).collect()
                }
                Frames::Native(frames) => self.native_rows(&frames, out),
            };
            for (depth, row) in (0..).zip(rows) {
                out.push(Row { stack: id.into(), depth, ..row });
            }
        }
    }

    fn native_rows(&self, frames: &[Frame], out: &mut Output) -> Vec<Row> {
        let sources = frames
            .iter()
            .flat_map(|frame| self.known[frame].iter().map(move |source| (frame, source)));
        let sources: Vec<_> = sources.collect();
        let caller = sources.iter().rposition(|(frame, source)| is_internal(frame, source));
        let row = |(frame, source): &(&Frame, &Source)| Row {
            function: source.function.as_ref().map(|function| out.intern(function)),
            file: source.file.as_ref().map(|file| out.intern(file)),
            line: source.line.map(i64::from),
            library: frame
                .library
                .file_name()
                .map(|_| out.intern(&frame.library.to_string_lossy())),
            offset: Some(frame.offset as i64),
            ..Default::default()
        };
        sources[caller.map_or(0, |last| last + 1)..].iter().map(row).collect()
    }

    /// Opens each library once for all of its new frames, and keeps nothing of it.
    fn resolve(&mut self, stacks: &[(StackId, Frames)]) {
        let mut wanted: BTreeMap<&Path, BTreeMap<u64, Vec<Source>>> = BTreeMap::new();
        for (_, frames) in stacks {
            let Frames::Native(frames) = frames else { continue };
            for frame in frames.iter().filter(|frame| !self.known.contains_key(frame)) {
                wanted
                    .entry(&frame.library)
                    .or_default()
                    .insert(frame.offset, vec![Source::default()]);
            }
        }
        for (library, mut offsets) in wanted {
            if !is_cuda(library) {
                os::guard(None, || describe(library, &mut offsets));
            }
            let frame = |offset| Frame { library: library.into(), offset };
            self.known
                .extend(offsets.into_iter().map(|(offset, sources)| (frame(offset), sources)));
        }
    }
}

pub fn is_cuda(library: &Path) -> bool {
    let name = library.file_name().unwrap_or_default().to_string_lossy();
    ["libcuda.so", "libcudart.so", "libcupti.so", "libsanitizer-public.so"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

/// Whether a frame lies between the allocating line and the collector. nvcc links the runtime
/// into the program, so its frames are known by name.
fn is_internal(frame: &Frame, source: &Source) -> bool {
    let is_api = |function: &String| {
        // A template's name starts with its return type.
        let function = function.strip_prefix("cudaError ").unwrap_or(function);
        ["cudaMalloc", "cudaHostAlloc", "cudaFree", "cudaMemcpy", "cudaMemset"]
            .iter()
            .any(|prefix| function.starts_with(prefix))
    };
    let in_header =
        |file: &String| ["/gpuscope.h", "/cuda_runtime.h"].iter().any(|name| file.ends_with(name));
    is_cuda(&frame.library)
        || source.file.as_ref().is_some_and(in_header)
        || source.function.as_ref().is_some_and(|function| {
            function.starts_with("gpuscope_pool_") || (source.file.is_none() && is_api(function))
        })
}

fn demangle(name: &str) -> String {
    addr2line::demangle_auto(Cow::Borrowed(name), None).into_owned()
}

fn describe(library: &Path, offsets: &mut BTreeMap<u64, Vec<Source>>) -> Option<()> {
    let bytes = elf::map(library)?;
    let file = object::File::parse(&*bytes).ok()?;
    if file.section_by_name(".debug_info").is_some_and(|info| info.size() <= MAX_DEBUG_BYTES)
        && let Ok(debug) = addr2line::Loader::new(library)
    {
        for (&offset, sources) in offsets.iter_mut() {
            if let Some(found) = source_lines(&debug, offset) {
                *sources = found;
            }
        }
    }
    // The symbol table names what has no debug information, and only by a function's true extent.
    for symbol in file
        .symbols()
        .chain(file.dynamic_symbols())
        .filter(|symbol| symbol.kind() == SymbolKind::Text)
    {
        for (_, sources) in
            offsets.range_mut(symbol.address()..symbol.address().saturating_add(symbol.size()))
        {
            if let Some(outermost @ Source { function: None, .. }) = sources.last_mut() {
                outermost.function = symbol.name().ok().map(demangle);
            }
        }
    }
    Some(())
}

fn source_lines(debug: &addr2line::Loader, offset: u64) -> Option<Vec<Source>> {
    let mut frames = debug.find_frames(offset).ok()?;
    let mut sources = Vec::new();
    while let Some(frame) = frames.next().ok()? {
        let name = frame.function.as_ref().and_then(|function| function.raw_name().ok());
        sources.push(Source {
            function: name.map(|name| demangle(&name)),
            file: frame.location.as_ref().and_then(|location| location.file).map(String::from),
            line: frame.location.and_then(|location| location.line),
        });
    }
    (!sources.is_empty()).then_some(sources)
}
