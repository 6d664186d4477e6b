//! Chrome traces: those of the PyTorch profiler (Kineto), of JAX, and gpuscope's own exports.

mod collectives;
mod event;
mod events;
mod header;
mod inputs;
pub(super) mod json;
mod output;
mod rows;
mod scalar;
mod window;
mod xla;

use std::io::{self, Read};

use gpuscope_format::schema::devices;

use self::events::{Halt, MALFORMED};
use self::header::Member;
use self::json::Stop;
use self::output::Output;
use self::window::Window;
use crate::Sink;
use crate::diagnostics::Diagnostic;
use crate::trace::UNIX_TIMES_NS;

/// The share of a window that one thread scans at a time: small enough to stay in its cache.
pub const SLICE_BYTES: usize = 256 << 10;
const SLICES_IN_WINDOW: usize = 16;

const CUT_SHORT: Diagnostic =
    Diagnostic::warning("truncated", "the file is cut short; everything before the cut was read");
const NO_RANK: Diagnostic = Diagnostic::info("no-rank", "the trace's content names no rank");
const NO_BASE: Diagnostic = Diagnostic::warning(
    "no-base-time",
    "baseTimeNanoseconds is missing, so times count from an unknown instant",
);
const NO_EVENTS: Diagnostic = Diagnostic::warning(
    "no-events",
    "the trace holds no kernel, copy, call, operator or memory event",
);
pub const TRAILING: Diagnostic =
    Diagnostic::warning("trailing-text", "text after the end of the JSON document was ignored");

/// Where a JSON document starts in `head`, if one does, after any comment lines or code fence.
pub fn sniff(head: &[u8]) -> Option<usize> {
    let mut rest = head.trim_ascii_start();
    while rest.starts_with(b"//") || rest.starts_with(b"```") {
        rest = rest[memchr::memchr2(b'\n', b'\r', rest)?..].trim_ascii_start();
    }
    let (first, after) = rest.split_first()?;
    match (first, after.trim_ascii_start().first()) {
        (b'{', Some(b'"' | b'}') | None) | (b'[', Some(b'{' | b'[' | b']') | None) => {
            Some(head.len() - rest.len())
        }
        _ => None,
    }
}

/// Reads a document that starts at the first byte of `input`.
pub fn import(input: impl Read, sink: &mut Sink, slice_bytes: usize) -> io::Result<()> {
    let mut reader = Reader {
        window: Window::new(input, slice_bytes * SLICES_IN_WINDOW),
        sink,
        out: Output::default(),
        slice_bytes,
        found: Found::default(),
    };
    reader.window.extend()?;
    let bare_array = reader.window.bytes().first() == Some(&b'[');
    reader.window.consume(reader.window.bytes().len().min(1));
    let mut state = if bare_array { State::Events } else { State::Members };
    loop {
        state = match state {
            State::Members => reader.member()?,
            State::Events => {
                reader.events(if bare_array { State::After } else { State::Members })?
            }
            State::Lost => reader.recover()?,
            State::After => reader.trailer()?,
            State::End => return reader.finish(),
        };
    }
}

/// What comes next in the stream.
#[derive(Clone, Copy)]
enum State {
    Members,
    Events,
    /// The rest of something damaged.
    Lost,
    After,
    End,
}

#[derive(Default)]
struct Found {
    event_list: bool,
    cut: bool,
    latest_ns: i64,
    base_ns: Option<i64>,
    rank: Option<i64>,
}

struct Reader<'a, R> {
    window: Window<R>,
    sink: &'a mut Sink,
    out: Output,
    slice_bytes: usize,
    found: Found,
}

impl<R: Read> Reader<'_, R> {
    fn member(&mut self) -> io::Result<State> {
        self.window.consume(json::separators(self.window.bytes()));
        let scanned = match events::attempt(self.window.bytes(), 0, self.window.last, Member::scan)
        {
            Ok(scanned) => scanned,
            Err(stop) => return self.stopped(stop, State::Members),
        };
        self.window.consume(scanned.end);
        self.sink.notes.count(rows::REPAIRED, scanned.repaired);
        match scanned.value {
            Member::Events => {
                self.found.event_list = true;
                return Ok(State::Events);
            }
            Member::End => return Ok(State::After),
            Member::BaseTime(base_ns) => self.found.base_ns = base_ns,
            Member::Distributed { rank, world_size, groups } => {
                self.out.groups.config = groups;
                self.found.rank = rank.filter(|rank| (0..=i32::MAX.into()).contains(rank));
                if let Some(size) = world_size {
                    self.out.metadata.insert("world_size", size.to_string());
                }
            }
            Member::Devices(list) => {
                for (row, name) in list {
                    let name = (!name.is_empty()).then(|| self.sink.intern(&name));
                    self.out.devices.entry(row.device).or_insert(devices::Row { name, ..row });
                }
            }
            Member::Metadata(key, value) if !value.is_empty() => {
                drop(self.out.metadata.insert(key, value))
            }
            Member::Metadata(..) | Member::Other => {}
        }
        Ok(State::Members)
    }

    fn events(&mut self, after: State) -> io::Result<State> {
        let (mut end, mut halt) = (0, Halt::Boundary);
        for slice in events::scan(self.window.bytes(), self.window.last, self.slice_bytes) {
            self.found.latest_ns = self.found.latest_ns.max(slice.rows.latest_ns);
            self.out.write(self.sink, slice.rows);
            (end, halt) = (slice.end, slice.halt);
        }
        self.window.consume(end + usize::from(halt == Halt::Closed));
        match halt {
            Halt::Boundary => Ok(State::Events),
            Halt::Closed => Ok(after),
            Halt::Stopped(stop) => self.stopped(stop, State::Events),
        }
    }

    fn stopped(&mut self, stop: Stop, state: State) -> io::Result<State> {
        match stop {
            Stop::TooDeep => Err(io::Error::other(format!(
                "its JSON is nested deeper than the limit of {} levels",
                json::MAX_DEPTH
            ))),
            Stop::Short if !self.window.last => self.window.extend().map(|()| state),
            Stop::Short if restart_point(self.window.bytes()).is_none() => {
                self.found.cut = true;
                Ok(State::End)
            }
            _ => {
                self.sink.notes.count(MALFORMED, 1);
                Ok(State::Lost)
            }
        }
    }

    fn recover(&mut self) -> io::Result<State> {
        if let Some((at, state)) = restart_point(self.window.bytes()) {
            self.window.consume(at);
            return Ok(state);
        }
        if self.window.last {
            return Ok(State::End);
        }
        // The tail is kept, since an event's start may lie across the window's end.
        self.window.consume(self.window.bytes().len().saturating_sub(1024));
        self.window.extend().map(|()| State::Lost)
    }

    fn trailer(&mut self) -> io::Result<State> {
        if self.window.bytes().iter().any(|&byte| byte > b' ' && byte != b'`') {
            self.sink.notes.count(TRAILING, 1);
        } else if !self.window.last {
            self.window.consume(self.window.bytes().len());
            return self.window.extend().map(|()| State::After);
        }
        Ok(State::End)
    }

    fn finish(self) -> io::Result<()> {
        let Reader { sink, mut out, found, .. } = self;
        let has_rows = out.has_rows();
        if !has_rows && !found.event_list {
            return Err(match found.cut {
                true => io::Error::other("it is JSON that is cut short before its first event"),
                false => super::foreign(
                    "it is JSON, but not a trace: it has no traceEvents from the PyTorch profiler",
                ),
            });
        }
        out.check()?;
        // A tool that rewrites the times as Unix times tends to leave the base in place.
        let base_ns = if found.latest_ns > UNIX_TIMES_NS { Some(0) } else { found.base_ns };
        // A merged file keeps the header of its first rank.
        let rank = out.first_rank().or(found.rank);
        sink.notes.count(CUT_SHORT, found.cut);
        sink.notes.count(NO_EVENTS, !has_rows);
        sink.notes.count(NO_RANK, rank.is_none());
        sink.notes.count(NO_BASE, found.cut && has_rows && base_ns.is_none());
        let is_unix =
            base_ns.is_some_and(|base| base.saturating_add(found.latest_ns) > UNIX_TIMES_NS);
        out.metadata.insert("clock", if is_unix { "unix" } else { "relative" }.into());
        (sink.default_rank, sink.time_offset_ns) = (rank, base_ns.unwrap_or(0));
        out.finish(sink);
        Ok(())
    }
}

/// The first event, or key that matters, after the start of `bytes`.
fn restart_point(bytes: &[u8]) -> Option<(usize, State)> {
    let event = json::next_event(bytes, 1).unwrap_or(bytes.len());
    let is_key = |&at: &usize| {
        at > 0 && header::KEYS.iter().any(|key| bytes[at..].starts_with(key.as_bytes()))
    };
    let key = memchr::memchr_iter(b'"', &bytes[..event]).find(is_key);
    key.map(|at| (at, State::Members)).or((event < bytes.len()).then_some((event, State::Events)))
}
