//! Why each request failed, and what a replay says would have served it.

use super::super::sites::Sites;
use super::super::with_pool_columns;
use super::failure::{BytesByStack, Cause, Failure};
use super::recorded::Recorded;
use super::trials::{PoolTrials, ReplayQuery, Trial};
use super::{candidates, how_to_apply};
use crate::model::is_continuous;
use crate::{Frame, Result, Trace};

struct Explanation<'a> {
    replayed: &'a PoolTrials,
    failure: &'a Failure,
    cause: Cause,
    fatal: bool,
    /// What the allocator could hold with the device to itself.
    room: Option<u64>,
    /// What it could hold when the request failed.
    limit: Option<i64>,
    fix: Option<&'a Trial>,
}

/// A row for each failed allocation in the window.
pub fn explain_oom(
    trace: &Trace,
    capacity_bytes: Option<i64>,
    layer: Option<&str>,
) -> Result<Frame> {
    // Only PyTorch's allocator can be given other settings without changing the program.
    let configs =
        &|recorded: &Recorded| recorded.settings().map_or(Vec::new(), |_| candidates(recorded));
    let replays = ReplayQuery { layer, capacity_bytes, of_failures: true, configs }.run(trace)?;
    let sites = Sites::of(trace)?;
    let mut rows = Vec::new();
    for replayed in &replays {
        // Without the blocks that came and went between windows, the rest fit too well.
        let has_gaps = is_continuous(trace, replayed.pass.recorded.key.rank)?;
        let failures = replayed.pass.observed.failures.iter().enumerate();
        for (at, failure) in failures.filter(|(_, f)| f.time_ns >= trace.window().start_ns) {
            let room =
                capacity_bytes.map(|bytes| bytes as u64).or(replayed.pass.recorded.device_bytes);
            let shown = replayed.pass.recorded.capacity(&replayed.pass.observed).limits.cap;
            let cap = capacity_bytes.map(|bytes| bytes as u64).or(shown);
            let limit = failure.device_limit().or(cap).map(|bytes| bytes as i64);
            let fits = !has_gaps && replayed.trials.iter().any(|trial| trial.serves(at));
            let (cause, fatal) =
                (failure.cause(room, limit, fits), replayed.pass.fatal() == Some(at));
            let fix = fix(replayed, at).filter(|_| !has_gaps || cause != Cause::Capacity);
            rows.push(Explanation { replayed, failure, cause, fatal, room, limit, fix });
        }
    }
    let assumed = |row: &Explanation| {
        row.failure.capped && capacity_bytes.is_none() && row.replayed.pass.recorded.cap.is_none()
    };
    let frame = Frame::of(&rows)
        .cells("time_ns", |row| row.failure.time_ns)
        .cells("request_bytes", |row| row.failure.request)
        .text("cause", |row| row.cause.name().to_owned())
        .text("advice", |row| row.advice(&sites, assumed(row)))
        .text("settings", |row| row.fix.map(|fix| fix.config.to_string()))
        .cells("fatal", |row| row.fatal)
        .text("limit", |row| if row.failure.capped { "cap" } else { "device" }.to_owned())
        .cells("capacity_bytes", |row| row.limit)
        .cells("capacity_assumed", assumed)
        .cells("allocated_bytes", |row| row.failure.levels.allocated)
        .cells("reserved_bytes", |row| row.failure.levels.reserved)
        .cells("free_bytes", |row| row.failure.own_free)
        .cells("largest_free_bytes", |row| row.failure.largest_free)
        .cells("other_free_bytes", |row| row.failure.all_free - row.failure.own_free)
        .cells("device_free_bytes", |row| row.failure.device_free)
        .cells("outside_bytes", Explanation::outside)
        .text("call_site", |row| sites.call_site(row.rank(), row.failure.stack))
        .cells("stream", |row| row.failure.stream);
    Ok(with_pool_columns(frame, |row| row.replayed.pass.recorded.key))
}

/// The first candidate under which failure `at`, and every request before it, is served.
fn fix(replayed: &PoolTrials, at: usize) -> Option<&Trial> {
    let serves = |trial: &&Trial| trial.serves(at);
    let (own, others) = replayed.trials.split_first()?;
    // A replay that places old blocks anew favours every setting. Expandable segments alone
    // help by more than lucky placement, so only they are then trusted.
    let repacked =
        serves(&own) || replayed.pass.recorded.starts_mid_run || replayed.pass.has_totals;
    let expandable = replayed.pass.recorded.settings().is_some_and(|own| own.expandable_segments);
    let trusted = if repacked { usize::from(!expandable) } else { others.len() };
    others.iter().take(trusted).find(serves)
}

impl Explanation<'_> {
    fn rank(&self) -> i64 {
        self.replayed.pass.recorded.key.rank
    }

    /// What others held on a full device.
    fn outside(&self) -> Option<i64> {
        let used = self.room.filter(|_| !self.failure.capped)? as i64 - self.failure.device_free?;
        Some((used - self.failure.levels.reserved).max(0))
    }

    /// Whether the request was more than the allocator could hold, even with nothing else in it.
    fn is_oversized(&self) -> bool {
        let most = self.limit.max(self.room.map(|room| room as i64));
        most.is_some_and(|most| self.failure.request > most)
    }

    fn advice(&self, sites: &Sites, assumed: bool) -> String {
        let mut sentences = Vec::new();
        if !self.fatal {
            sentences.push("The job survived this failure.".to_owned());
        }
        if self.cause == Cause::OutsideAllocator {
            let amount = self.outside().map_or("Memory".to_owned(), size);
            sentences.push(format!(
                "{amount} of the device was held outside this allocator, by other libraries or \
                 processes. Without that, the request would have fitted."
            ));
        }
        match self.fix {
            Some(fix) => sentences.extend(self.confirmed(fix, assumed)),
            None => sentences.extend(self.unfixed(sites)),
        }
        if self.cause == Cause::Capacity && !self.is_oversized() {
            sentences.extend(self.list("The most is held by", &self.failure.holders, sites));
        }
        sentences.join(" ")
    }

    fn confirmed(&self, fix: &Trial, assumed: bool) -> Vec<String> {
        let action = how_to_apply(self.replayed, fix).unwrap_or_default();
        let limit = fix.capacity.bytes().map_or(String::new(), |bytes| {
            format!(
                " within {} {}",
                if assumed { "an assumed" } else { "the same" },
                size(bytes as i64)
            )
        });
        let mut sentences =
            vec![action, format!("In a replay, this request and all before it then fit{limit}.")];
        if !fix.caveats.is_empty() {
            sentences.push(format!("That is an estimate: {}.", fix.caveats.join("; ")));
        }
        if self.fatal {
            sentences.push("The trace ends here, so later requests are untested.".to_owned());
        }
        sentences
    }

    fn unfixed(&self, sites: &Sites) -> Vec<String> {
        let failure = self.failure;
        let tried = "No setting is known to serve this request.".to_owned();
        let tried = Some(tried).filter(|_| !self.replayed.trials.is_empty());
        match self.cause {
            Cause::OutsideAllocator => Vec::new(),
            Cause::Fragmentation => {
                let pinners =
                    self.list("The free space is pinned by blocks from", &failure.pinners, sites);
                let found = format!("{} was free, but in pieces.", size(failure.own_free));
                [Some(found), tried, pinners].into_iter().flatten().collect()
            }
            Cause::OtherPool => {
                let elsewhere = size(failure.all_free - failure.own_free);
                let found = format!("{elsewhere} was free, but kept for other streams or pools.");
                let pinners = self.list("It is pinned by blocks from", &failure.pinners, sites);
                [Some(found), tried, pinners].into_iter().flatten().collect()
            }
            Cause::Capacity if self.is_oversized() => vec![format!(
                "This one request, of {}, is more than the allocator could hold even if it were \
                 empty. Check the shape of that tensor, or compute it in parts.",
                size(failure.request)
            )],
            Cause::Capacity => {
                let (held, request) = (size(failure.levels.allocated), size(failure.request));
                let mut sentences = vec![format!(
                    "The job held {held} and asked for {request} more: it must hold less at once."
                )];
                if failure.capped {
                    sentences
                        .push("The limit was the process's own cap, not the device.".to_owned());
                } else if self.room.is_none() {
                    let hint = "The device's size is not in the trace: give it as the capacity \
                                to learn whether others held part of it.";
                    sentences.push(hint.to_owned());
                }
                sentences
            }
        }
    }

    fn list(&self, lead: &str, top_stacks: &BytesByStack, sites: &Sites) -> Option<String> {
        let item = |&(stack, bytes): &(i64, i64)| {
            let (site, origin) =
                (sites.call_site(self.rank(), stack), sites.origin(self.rank(), stack));
            let origin = origin.filter(|origin| site.as_ref() != Some(origin));
            let inner = origin.as_deref().and_then(|origin| origin.rsplit("-packages/").next());
            let inner = inner.map_or(String::new(), |inner| format!(" in {inner}"));
            format!("{}{inner}, {}", site.as_deref().unwrap_or("code with no stack"), size(bytes))
        };
        let items: Vec<_> = top_stacks.iter().map(item).collect();
        let named = top_stacks.iter().any(|&(stack, _)| sites.get(self.rank(), stack).is_some());
        named.then(|| format!("{lead}: {}.", items.join("; ")))
    }
}

fn size(bytes: i64) -> String {
    let units = [(60, "EiB"), (50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let Some((shift, unit)) = units.into_iter().find(|(shift, _)| bytes >> shift > 0) else {
        return format!("{bytes} B");
    };
    let value = bytes as f64 / (1i64 << shift) as f64;
    let decimals = 2 - (value.log10() as usize).min(2);
    format!("{value:.decimals$} {unit}")
}
