//! Scans a window of `traceEvents` on several threads.
//!
//! Each thread starts where an event seems to start. Its work is kept only if the slice before
//! it ended exactly there, so the result is that of one scan from the front.

use rayon::prelude::*;

use super::event::Event;
use super::json::{self, Quotes, Scan, Scanner, Stop};
use super::rows::Rows;
use crate::diagnostics::Diagnostic;

pub const MALFORMED: Diagnostic =
    Diagnostic::warning("bad-json", "events or fields that are not JSON were skipped");

/// Why a slice ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// It reached the start of the next slice.
    Boundary,
    /// It reached the bracket that closes the array.
    Closed,
    /// An event could not be scanned, and no later one is in the window.
    Stopped(Stop),
}

pub struct Slice<'a> {
    pub rows: Rows<'a>,
    start: usize,
    pub end: usize,
    pub halt: Halt,
}

/// Scans as much of `bytes` as it can. `last` says that the file ends with them.
pub fn scan(bytes: &[u8], last: bool, slice_bytes: usize) -> Vec<Slice<'_>> {
    let mut starts = vec![0];
    while let Some(start) = json::next_event(bytes, starts[starts.len() - 1] + slice_bytes) {
        starts.push(start);
    }
    starts.push(usize::MAX);
    let guesses: Vec<_> =
        starts.par_windows(2).map(|ends| slice(bytes, ends[0], ends[1], last)).collect();
    let mut kept: Vec<Slice> = Vec::with_capacity(guesses.len());
    for (guess, &limit) in guesses.into_iter().zip(&starts[1..]) {
        match kept.last() {
            Some(before) if before.halt != Halt::Boundary => break,
            Some(before) if before.end != guess.start => {
                kept.push(slice(bytes, before.end, limit, last))
            }
            _ => kept.push(guess),
        }
    }
    kept
}

fn slice(bytes: &[u8], start: usize, limit: usize, last: bool) -> Slice<'_> {
    let mut rows = Rows::default();
    let mut end = start;
    let halt = loop {
        end += json::separators(&bytes[end..]);
        let scanned = match bytes.get(end) {
            _ if end >= limit => break Halt::Boundary,
            None => break Halt::Stopped(Stop::Short),
            Some(b']') => break Halt::Closed,
            Some(b'{') => attempt(bytes, end, last, Event::scan),
            Some(_) => Err(Stop::Malformed),
        };
        match scanned {
            Ok(scanned) => {
                rows.add(&scanned.value, scanned.repaired);
                end = scanned.end;
            }
            Err(Stop::Short) if !last => break Halt::Stopped(Stop::Short),
            Err(Stop::TooDeep) => break Halt::Stopped(Stop::TooDeep),
            Err(stop) => {
                let Some(next) = json::next_event(bytes, end + 1) else {
                    break Halt::Stopped(stop);
                };
                rows.notes.count(MALFORMED, 1);
                end = next;
            }
        }
    };
    rows.drop_untimed();
    Slice { rows, start, end, halt }
}

pub struct Scanned<T> {
    pub value: T,
    pub end: usize,
    pub repaired: bool,
}

/// Runs `scan` from `start`, and again with each looser way of ending strings while it fails.
#[inline(always)]
pub fn attempt<'a, T>(
    bytes: &'a [u8],
    start: usize,
    last: bool,
    scan: impl Fn(&mut Scanner<'a>) -> Scan<T>,
) -> Scan<Scanned<T>> {
    let mut stop = Stop::Malformed;
    for quotes in Quotes::ATTEMPTS {
        let mut scanner = Scanner::new(bytes, start, quotes);
        match scan(&mut scanner) {
            Ok(value) => {
                return Ok(Scanned {
                    value,
                    end: scanner.position,
                    repaired: quotes != Quotes::Strict,
                });
            }
            Err(Stop::Short) if last => stop = Stop::Short,
            Err(Stop::Malformed) => {}
            Err(other) => return Err(other),
        }
    }
    Err(stop)
}
