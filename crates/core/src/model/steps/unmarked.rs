//! Steps from the order of the launches.
//!
//! A step ends with the optimizer, or with the choice of a token. In a job with neither, it is a
//! period of the sequence of kernels.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashSet;
use gpuscope_format::schema::ranges::{self, col};
use gpuscope_format::schema::{copies, kernels};
use gpuscope_format::word;

use super::period::{self, Loop};
use super::sequence::{self, Item, hint};
use super::{MOST_STEPS, Phase, Step, median};
use crate::model::has_shapes;
use crate::{Result, Selection, Trace, Window};

/// The loop is looked for in this many launches, from the middle of a longer trace.
const SAMPLE: usize = 400_000;
/// A pause of this length before the loop is taken for compilation.
const COMPILING_NS: i64 = 1_000_000_000;

#[derive(Clone, Copy)]
enum Rule {
    /// A step ends with the last kernel that has this hint before the model runs again.
    EndsWith {
        hint: u8,
        kernels: i64,
        length_ns: i64,
        phase: Phase,
    },
    Period(Loop),
}

/// The position of the last item of each run of `hint` that no other computing interrupts.
fn run_ends(items: &[Item], hint: u8) -> Vec<usize> {
    let (mut ends, mut last) = (Vec::new(), None);
    for (at, item) in items.iter().enumerate() {
        ends.extend(last.take_if(|_| item.has(hint::COMPUTE)));
        last = item.has(hint).then_some(at).or(last);
    }
    ends.into_iter().chain(last).collect()
}

fn ends_with(items: &[Item], hint: u8) -> Option<Rule> {
    let ends = run_ends(items, hint);
    let turns = || ends.windows(2).map(|pair| &items[pair[0] + 1..=pair[1]]);
    let count = |items: &[Item]| items.iter().map(|item| i64::from(item.kernels)).sum::<i64>();
    let time = |items: &[Item]| items.iter().map(|i| (i.end_ns - i.start_ns) as f64).sum::<f64>();
    let kernels = median(turns().map(count))?;
    let length_ns =
        median(turns().map(|turn| turn[turn.len() - 1].launched_ns - turn[0].launched_ns))?;
    let (before, looped, after) =
        (&items[..ends[0]], &items[ends[0]..ends[ends.len() - 1]], &items[ends[ends.len() - 1]..]);
    let usual = turns().filter(|turn| 5 * (count(turn) - kernels).abs() <= kernels).count();
    let regular =
        5 * usual >= 3 * turns().len() - 2 && 2 * kernels * turns().len() as i64 >= count(looped);
    // An optimizer may also run inside the backward pass, once for each layer.
    let losses = run_ends(items, hint::LOSS).len();
    let per_layer = losses > 0 && 2 * losses < ends.len() - 1 && hint == hint::OPTIMIZER;
    // Start-up may take longer than a short training loop.
    let outside = time(after) + if hint == hint::OPTIMIZER { 0.0 } else { time(before) / 2.0 };
    let decodes = turns().filter(|turn| turn.iter().any(|item| item.has(hint::DECODE))).count();
    let phase = match hint {
        hint::OPTIMIZER => Phase::Train,
        _ if 2 * decodes > turns().len() => Phase::Decode,
        _ => Phase::Unlabelled,
    };
    (regular && !per_layer && outside <= time(looped)).then_some(Rule::EndsWith {
        hint,
        kernels,
        length_ns,
        phase,
    })
}

fn find_rule(items: &[Item], whole: bool) -> Option<Rule> {
    let hinted = [hint::OPTIMIZER, hint::SAMPLING].into_iter().find_map(|h| ends_with(items, h));
    hinted.or_else(|| {
        let kernels: Vec<Item> = items.iter().copied().filter(|item| item.kernels > 0).collect();
        // A compiler's benchmarks can outnumber the launches of a short loop.
        let pause = kernels.windows(2).rposition(|p| p[1].start_ns - p[0].end_ns > COMPILING_NS);
        let compiled = || period::find(&kernels[pause? + 1..], whole);
        period::find(&kernels, whole).or_else(compiled).map(Rule::Period)
    })
}

/// Divides a stream of items into steps.
struct Splitter {
    rule: Rule,
    /// The items since the last step began, or the latest of them.
    items: VecDeque<Item>,
    open: Option<i64>,
    /// How many items have come since the last with the rule's hint.
    since_hint: Option<usize>,
    anchors: usize,
    steps: Vec<Step>,
}

impl Splitter {
    /// Where among some items a step most likely begins: at an upload, after a download, or else
    /// after the host's longest pause.
    fn edge(&self, first: usize, last: usize) -> usize {
        let upload = (first..=last).find(|&at| self.items[at].copy == Some(word::H2D));
        let download = (first..last).rfind(|&at| self.items[at].copy == Some(word::D2H));
        let launched_ns = |at: usize| self.items[at].launched_ns;
        let pause = |&at: &usize| launched_ns(at) - launched_ns(at.max(1) - 1);
        let paused = || (first..=last).rev().max_by_key(pause);
        upload.or(download.map(|at| at + 1)).or_else(paused).unwrap_or(first)
    }

    /// The position from which the items before `end` hold this many kernels, with their copies.
    fn last_kernels(&self, end: usize, count: i64, weight: fn(&Item) -> u32) -> Option<usize> {
        let mut left = count;
        let kernel = (0..end).rfind(|&at| {
            left -= i64::from(weight(&self.items[at]));
            left <= 0
        })?;
        let copies = (0..kernel).rev().take_while(|&at| self.items[at].kernels == 0).count();
        Some(self.edge(kernel - copies, kernel))
    }

    /// Ends the open step before an item, or after the last, and opens the next.
    fn cut(&mut self, at: usize, phase: Phase, warmup: bool) {
        let last = || self.items.iter().map(|item| item.launched_ns + 1).max();
        let edge = self.items.get(at).map(|item| item.launched_ns).or_else(last);
        let Some(end_ns) = edge.filter(|&ns| self.open.is_none_or(|open| open < ns)) else {
            return;
        };
        if let Some(start_ns) = self.open.replace(end_ns) {
            self.steps.push(Step { start_ns, end_ns, phase, warmup, ..Step::default() });
        }
        self.items.drain(..at);
    }

    /// Ends a turn whose last kernel with the hint is at `last`, before the item at `end`.
    fn end_turn(&mut self, last: usize, end: usize) {
        let Rule::EndsWith { kernels, length_ns, phase, .. } = self.rule else { return };
        let total: i64 = self.items.range(..=last).map(|item| i64::from(item.kernels)).sum();
        let own = self.last_kernels(last + 1, kernels, |item| item.kernels).unwrap_or(0);
        let is_long = 2 * total >= 3 * kernels;
        let (after, first) = (self.items.len() - end, self.open.is_none());
        let computes = self.items.range(..own).any(|item| item.has(hint::COMPUTE));
        let mut warmup = false;
        if phase == Phase::Decode && is_long && computes {
            // A prefill need not end with a token of its own.
            let kept = self.items.len() - own;
            let start =
                self.items.iter().position(|item| item.has(hint::EMBEDDING | hint::COMPUTE));
            if first {
                self.cut(start.unwrap_or(0), phase, false);
            }
            self.cut(self.items.len() - kept, Phase::Prefill, false);
        } else if first {
            // The first step has the usual kernels, less any before a pause for compilation.
            let longest_ns = COMPILING_NS.max(length_ns.saturating_mul(10));
            let pause =
                |at: &usize| self.items[*at].start_ns.saturating_sub(self.items[at - 1].end_ns);
            let start = (own + 1..=last).rfind(|at| pause(at) > longest_ns);
            warmup = start.is_some();
            self.cut(start.unwrap_or(own), phase, false);
        }
        let end = self.items.len() - after.min(self.items.len());
        let decodes = self.items.range(..end).any(|item| item.has(hint::DECODE));
        self.cut(
            end,
            if phase == Phase::Decode && !decodes { Phase::Prefill } else { phase },
            warmup,
        );
    }

    fn add(&mut self, item: Item) {
        if self.items.len() == SAMPLE {
            self.items.pop_front();
        }
        self.items.push_back(item);
        let last = self.items.len() - 1;
        match self.rule {
            Rule::EndsWith { hint, .. } => {
                self.since_hint =
                    self.since_hint.map(|since| since + 1).filter(|&since| since <= last);
                if let Some(since) = self.since_hint.take_if(|_| item.has(hint::COMPUTE)) {
                    self.end_turn(last - since, self.edge(last - since + 1, last));
                }
                self.since_hint = item.has(hint).then_some(0).or(self.since_hint);
            }
            Rule::Period(found) if item.key == found.anchor && item.start_ns >= found.from_ns => {
                // A first iteration may lack a few of the usual kernels, but not many.
                let back = |lead| self.last_kernels(last + 1, lead + 1, |i| i.kernels.min(1));
                let lead = found.lead as i64;
                let start = back(lead).or(back(lead - lead / 10).map(|_| 0));
                if let Some(start) = start.filter(|_| self.anchors.is_multiple_of(found.every)) {
                    self.cut(start, Phase::Unlabelled, false);
                }
                self.anchors += 1;
            }
            Rule::Period(_) => {}
        }
    }

    fn finish(mut self) -> Vec<Step> {
        match (self.rule, self.since_hint) {
            (Rule::EndsWith { .. }, Some(since)) => {
                let last = self.items.len() - 1 - since;
                self.end_turn(last, last + 1);
            }
            (Rule::Period(found), _) => {
                let mut kernels = (0..self.items.len()).filter(|&at| self.items[at].kernels > 0);
                if let Some(last) = kernels.nth(found.launches - 1) {
                    self.cut(last + 1, Phase::Unlabelled, false);
                }
            }
            _ => {}
        }
        self.steps
    }
}

/// The items of the device that has the most, and whether they are all that it has.
fn sample(trace: &Trace, rank: i64) -> Result<(Option<i64>, Vec<Item>, bool)> {
    let scans = [kernels::TABLE, copies::TABLE].map(|table| trace.scan(table, &[]).rank(rank));
    let rows = |window| scans.iter().map(|s| s.clone().window(window).most_rows()).sum::<u64>();
    let whole = rows(trace.window()) <= SAMPLE as u64;
    let mut window = trace.window();
    if let Some((first, last)) = scans[0].span().filter(|_| !whole) {
        // The latest start from which there are still enough launches, but not past the middle.
        let from =
            |parts: i64| Window { start_ns: first + (last / 8 - first / 8) * parts, ..window };
        window = (1..=4).rev().map(from).find(|&w| rows(w) >= SAMPLE as u64).unwrap_or(window);
    }
    let (mut devices, mut count) = (BTreeMap::<_, Vec<Item>>::new(), 0);
    sequence::for_each(
        &trace.select(Selection { window, ..Selection::ALL }),
        rank,
        |device, item| {
            devices.entry(device).or_default().push(item);
            count += 1;
            count < SAMPLE
        },
    )?;
    let (device, items) =
        devices.into_iter().rev().max_by_key(|own| own.1.len()).unwrap_or_default();
    Ok((device, items, whole))
}

pub(super) fn steps(trace: &Trace, rank: i64) -> Result<Vec<Step>> {
    let (device, sample, whole) = sample(trace, rank)?;
    let Some(mut rule) = find_rule(&sample, whole) else { return Ok(Vec::new()) };
    let each = |visit: &mut dyn FnMut(Item) -> bool| match whole {
        true => {
            sample.iter().all(|&item| visit(item));
            Ok(())
        }
        false => sequence::for_each(trace, rank, |own, item| own != device || visit(item)),
    };
    let mut anchors = 0;
    if let Rule::Period(found) = &mut rule {
        found.from_ns = if whole { found.from_ns } else { i64::MIN };
        // Count back from the anchor that is known to be an iteration's.
        let mut earlier = 0;
        each(&mut |item| {
            earlier += usize::from(
                item.key == found.anchor
                    && (found.from_ns..found.anchor_ns).contains(&item.start_ns),
            );
            found.every > 1 && item.start_ns < found.anchor_ns
        })?;
        anchors = found.every - earlier % found.every;
    }
    let (items, steps) = Default::default();
    let mut splitter = Splitter { rule, items, open: None, since_hint: None, anchors, steps };
    each(&mut |item| {
        splitter.add(item);
        splitter.steps.len() < MOST_STEPS
    })?;
    let steps = splitter.finish();
    let are_layers = matches!(rule, Rule::Period(_)) && are_one_pass(trace, rank, &steps)?;
    Ok(if are_layers { Vec::new() } else { steps })
}

/// Whether the turns lie within one call of a module, in which most modules run only once.
fn are_one_pass(trace: &Trace, rank: i64, turns: &[Step]) -> Result<bool> {
    let ([first, .., last], true) = (turns, has_shapes(trace)) else { return Ok(false) };
    let (mut is_within, mut calls, mut names) = (false, 0, HashSet::default());
    let columns = [col::start_ns, col::end_ns, col::name, col::kind];
    for batch in trace.scan(ranges::TABLE, &columns).rank(rank).batches() {
        for row in batch?.records::<ranges::Row>().filter(|row| row.kind == Some(word::MODULE)) {
            is_within |= row.start_ns < first.end_ns && last.start_ns < row.end_ns;
            if (first.start_ns..last.end_ns).contains(&row.start_ns) {
                calls += 1;
                names.insert(row.name);
            }
        }
    }
    Ok(is_within && 2 * names.len() > calls)
}
