//! The nearest event with a given text in its name.

use gpuscope_format::Batch;

use super::lanes::{Lane, Source, with_lanes};
use super::level::Piece;
use crate::{Frame, Result, Trace, Window};

/// The first look covers this share of the trace, and each further one four times as much.
const FIRST_LOOK: i64 = 1 << 12;

type Found = Option<(Lane, Piece)>;

/// The first event to start at or after `time_ns`, or `backward` the last to start before it, whose
/// name holds `text` in any case, or is `text` if `exact`. The frame has one row or none.
pub fn find_event(
    trace: &Trace,
    text: &str,
    time_ns: i64,
    backward: bool,
    exact: bool,
) -> Result<Frame> {
    let lower = text.to_lowercase();
    let is_sought =
        |name: &str| if exact { name == text } else { name.to_lowercase().contains(&lower) };
    let matches: Vec<_> = trace.strings().iter().map(is_sought).collect();
    let mut found = None;
    if let Some((first_ns, last_ns)) = trace.span().filter(|_| matches.contains(&true)) {
        let mut reach_ns = ((last_ns - first_ns) / FIRST_LOOK).max(1);
        let mut from_ns = time_ns;
        loop {
            // An event may start before the selection does, so the last look has no end.
            let (start_ns, end_ns) = match backward {
                false => (from_ns, from_ns.max(first_ns).saturating_add(reach_ns)),
                true => match from_ns.min(last_ns).saturating_sub(reach_ns) {
                    start_ns if start_ns <= first_ns => (i64::MIN, from_ns),
                    start_ns => (start_ns, from_ns),
                },
            };
            found = nearest(trace, &matches, Window { start_ns, end_ns }, backward)?;
            from_ns = if backward { start_ns } else { end_ns };
            if found.is_some() || !(first_ns..=last_ns).contains(&from_ns) {
                break;
            }
            reach_ns = reach_ns.saturating_mul(4);
        }
    }
    let frame = Frame::of(found.as_slice())
        .cells("start_ns", |(_, event)| event.start_ns)
        .cells("end_ns", |(_, event)| event.end_ns)
        .cells("name", |(_, event)| event.name);
    let mut frame = with_lanes(frame, |row| row.0);
    frame.columns.retain(|(name, _)| *name != "depth");
    Ok(frame)
}

fn nearest(trace: &Trace, matches: &[bool], window: Window, backward: bool) -> Result<Found> {
    let distance = |(lane, event): &(Lane, Piece)| {
        let ahead = if backward { -event.start_ns } else { event.start_ns };
        (ahead, *lane, event.end_ns, event.name)
    };
    let keep = |best: &mut Found, other: Found| {
        *best = best.iter().copied().chain(other).min_by_key(distance);
    };
    let mut best = None;
    for source in Source::ALL {
        let add = |best: &mut Found, batch: &Batch| {
            for row in 0..batch.rows {
                let event = Source::event(batch, row);
                if matches[event.name.0 as usize]
                    && (window.start_ns..window.end_ns).contains(&event.start_ns)
                {
                    keep(best, Some((source.lane(batch, row), event)));
                }
            }
        };
        keep(&mut best, source.scan(trace, window).fold(|| None, add, keep)?);
    }
    Ok(best)
}
