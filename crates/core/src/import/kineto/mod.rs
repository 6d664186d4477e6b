//! The PyTorch profiler's traces: Kineto's dialect of the Chrome trace format.

mod event;
mod events;
mod header;
mod json;
mod rows;
mod scalar;
mod window;

use std::io::{self, Read};

use gpuscope_format::schema::devices;

use self::events::{Halt, MALFORMED};
use self::header::Member;
use self::json::Stop;
use self::window::Window;
use super::notes::{CUT_SHORT, Note, Notes};
use crate::Sink;

/// The share of a window that one thread scans at a time: small enough to stay in its cache.
pub const STRETCH_BYTES: usize = 256 << 10;
const STRETCHES_IN_WINDOW: usize = 16;
/// A time above this, which is in 2001, is a Unix time.
const UNIX_TIMES_NS: i64 = 1_000_000_000_000_000_000;

const NO_RANK: Note = Note::info("no-rank", "the trace names no rank, so it was given a free one");
const NO_BASE: Note = Note::warning(
    "no-base-time",
    "baseTimeNanoseconds is missing, so times count from an unknown instant",
);
const NO_EVENTS: Note =
    Note::warning("no-events", "the trace holds no kernel, copy, call, operator or memory event");
const TRAILING: Note =
    Note::warning("trailing-text", "text after the end of the JSON document was ignored");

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
pub fn import(input: impl Read, sink: &mut Sink, stretch_bytes: usize) -> io::Result<()> {
    let mut reader = Reader {
        window: Window::new(input, stretch_bytes * STRETCHES_IN_WINDOW),
        sink,
        stretch_bytes,
        notes: Notes::default(),
        found: Found::default(),
    };
    reader.window.extend()?;
    let bare_array = reader.window.bytes().first() == Some(&b'[');
    reader.window.consume(reader.window.bytes().len().min(1));
    let mut place = if bare_array { Place::Events } else { Place::Members };
    loop {
        place = match place {
            Place::Members => reader.member()?,
            Place::Events => {
                reader.events(if bare_array { Place::After } else { Place::Members })?
            }
            Place::Lost => reader.recover()?,
            Place::After => reader.trailer()?,
            Place::End => return reader.finish(),
        };
    }
}

/// What comes next in the stream.
#[derive(Clone, Copy)]
enum Place {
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
    rows: bool,
    cut: bool,
    latest_ns: i64,
    base_ns: Option<i64>,
    rank: Option<i64>,
    pid: Option<i64>,
}

struct Reader<'a, R> {
    window: Window<R>,
    sink: &'a mut Sink,
    stretch_bytes: usize,
    notes: Notes,
    found: Found,
}

impl<R: Read> Reader<'_, R> {
    fn member(&mut self) -> io::Result<Place> {
        self.window.consume(json::separators(self.window.bytes()));
        let scanned = match events::attempt(self.window.bytes(), 0, self.window.last, Member::scan)
        {
            Ok(scanned) => scanned,
            Err(stop) => return self.stopped(stop, Place::Members),
        };
        self.window.consume(scanned.end);
        self.notes.add_many(rows::REPAIRED, scanned.repaired.into());
        match scanned.value {
            Member::Events => {
                self.found.event_list = true;
                return Ok(Place::Events);
            }
            Member::End => return Ok(Place::After),
            Member::BaseTime(base_ns) => self.found.base_ns = base_ns,
            Member::Distributed { rank, world_size } => {
                self.found.rank = rank.filter(|rank| (0..=i32::MAX.into()).contains(rank));
                if let Some(size) = world_size {
                    self.sink.metadata("world_size", &size.to_string());
                }
            }
            Member::Devices(list) => {
                for (row, name) in list {
                    let name = (!name.is_empty()).then(|| self.sink.intern(&name));
                    self.sink.push(devices::Row { name, ..row });
                }
            }
            Member::Fact(key, value) => self.sink.metadata(key, &value),
            Member::Other => {}
        }
        Ok(Place::Members)
    }

    fn events(&mut self, after: Place) -> io::Result<Place> {
        let (mut end, mut halt) = (0, Halt::Boundary);
        for stretch in events::scan(self.window.bytes(), self.window.last, self.stretch_bytes) {
            stretch.rows.write(self.sink);
            self.found.rows |= !stretch.rows.is_empty();
            self.found.latest_ns = self.found.latest_ns.max(stretch.rows.latest_ns);
            self.found.pid = self.found.pid.or(stretch.rows.pid);
            self.notes.merge(stretch.rows.notes);
            (end, halt) = (stretch.end, stretch.halt);
        }
        self.window.consume(end + usize::from(halt == Halt::Closed));
        match halt {
            Halt::Boundary => Ok(Place::Events),
            Halt::Closed => Ok(after),
            Halt::Stopped(stop) => self.stopped(stop, Place::Events),
        }
    }

    fn stopped(&mut self, stop: Stop, place: Place) -> io::Result<Place> {
        match stop {
            Stop::TooDeep => Err(io::Error::other(format!(
                "its JSON is nested deeper than the limit of {} levels",
                json::MAX_DEPTH
            ))),
            Stop::Short if !self.window.last => self.window.extend().map(|()| place),
            Stop::Short if landmark(self.window.bytes()).is_none() => {
                self.found.cut = true;
                Ok(Place::End)
            }
            _ => {
                self.notes.add(MALFORMED);
                Ok(Place::Lost)
            }
        }
    }

    fn recover(&mut self) -> io::Result<Place> {
        if let Some((at, place)) = landmark(self.window.bytes()) {
            self.window.consume(at);
            return Ok(place);
        }
        if self.window.last {
            return Ok(Place::End);
        }
        // The tail is kept, since a landmark may lie across the window's end.
        self.window.consume(self.window.bytes().len().saturating_sub(1024));
        self.window.extend().map(|()| Place::Lost)
    }

    fn trailer(&mut self) -> io::Result<Place> {
        if self.window.bytes().iter().any(|&byte| byte > b' ' && byte != b'`') {
            self.notes.add(TRAILING);
        } else if !self.window.last {
            self.window.consume(self.window.bytes().len());
            return self.window.extend().map(|()| Place::After);
        }
        Ok(Place::End)
    }

    fn finish(self) -> io::Result<()> {
        let Reader { sink, mut notes, found, .. } = self;
        if !found.rows && !found.event_list {
            return Err(match found.cut {
                true => io::Error::other("it is JSON that is cut short before its first event"),
                false => super::foreign(
                    "it is JSON, but not a trace: it has no traceEvents from the PyTorch profiler",
                ),
            });
        }
        // A tool that rewrites the times as Unix times tends to leave the base in place.
        let base_ns = if found.latest_ns > UNIX_TIMES_NS { Some(0) } else { found.base_ns };
        notes.add_many(CUT_SHORT, found.cut.into());
        notes.add_many(NO_EVENTS, (!found.rows).into());
        notes.add_many(NO_RANK, found.rank.is_none().into());
        notes.add_many(NO_BASE, (found.cut && found.rows && base_ns.is_none()).into());
        notes.write(sink);
        sink.metadata("source", "kineto");
        let is_unix =
            base_ns.is_some_and(|base| base.saturating_add(found.latest_ns) > UNIX_TIMES_NS);
        sink.metadata("clock", if is_unix { "unix" } else { "relative" });
        if let Some(pid) = found.pid {
            sink.metadata("pid", &pid.to_string());
        }
        (sink.default_rank, sink.time_offset_ns) = (found.rank, base_ns.unwrap_or(0));
        Ok(())
    }
}

/// The first event, or key that matters, after the start of `bytes`.
fn landmark(bytes: &[u8]) -> Option<(usize, Place)> {
    let event = json::next_event(bytes, 1).unwrap_or(bytes.len());
    let is_key = |&at: &usize| {
        at > 0 && header::KEYS.iter().any(|key| bytes[at..].starts_with(key.as_bytes()))
    };
    let key = memchr::memchr_iter(b'"', &bytes[..event]).find(is_key);
    key.map(|at| (at, Place::Members)).or((event < bytes.len()).then_some((event, Place::Events)))
}
