//! Infers what each call and each piece of work of one rank had to wait for.
//!
//! No trace has the arguments of a wait. So a call or a kernel is taken to have waited for what
//! ended just before it went on.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use gpuscope_format::{StrId, word};

use super::events::{self, Call};
use super::graph::{Cost, Edge, Graph, Node, Task, WaitKind};
use crate::analysis::host::{Activity, Pauses};
use crate::analysis::time::{DISPATCH_NS, SHORT_NS};
use crate::model::{Role, Step, Work};
use crate::{Result, Selection, Trace, Window};

/// The usual times between two kernels of a stream, and for a launch call.
const STREAM_GAP_NS: i64 = 1_500;
const LAUNCH_NS: i64 = 15_000;
/// The usual time from the end of some work to the return of a call that waited for it.
const WAKE_NS: i64 = 5_000;
/// By the two clocks, a call may return this long before the work that it waited for ends.
const SLACK_NS: i64 = 20_000;
/// A launch waits once this much work is queued.
const QUEUE: usize = 1024;
/// Waits are looked for among this many streams and threads, those that were used last.
const MOST_LANES: usize = 32;
const RESULT_BYTES: i64 = 1024;

/// The nodes at which the first step and the last are over, on the host and on the GPU.
pub struct Marks {
    pub first: Node,
    pub last: Node,
}

struct Builder<'a> {
    trace: &'a Trace,
    graph: &'a mut Graph,
    pauses: Option<Pauses<'a>>,
    backlog_ends_ns: Vec<i64>,
    /// The end of each thread's last call, and the ends of each stream's work. The newest is last.
    threads: Vec<(Option<i64>, Node)>,
    streams: Vec<([Option<i64>; 2], Vec<Node>)>,
    /// The end of the last work of each launch.
    queue: Vec<Node>,
    /// Whether some stream was told to wait for an event since the last launch.
    waits_for_event: bool,
    counts: HashMap<(Option<i64>, StrId), u32>,
    last_wait: Option<Node>,
}

fn edge(from: Node, delay_ns: i64, cost: Cost) -> Edge {
    Edge { from, delay_ns, cost }
}

impl Builder<'_> {
    fn time(&self, node: Node) -> i64 {
        self.graph.times_ns[node]
    }

    /// The last of a stream's `ends` that is over at a time.
    fn last_over(&self, ends: &[Node], time_ns: i64) -> Option<Node> {
        ends[..ends.partition_point(|&end| self.time(end) <= time_ns)].last().copied()
    }

    /// The same, of the work that was launched before the window.
    fn last_backlog_ns(&self, time_ns: i64) -> Option<i64> {
        let ends_ns = &self.backlog_ends_ns;
        ends_ns[..ends_ns.partition_point(|&ns| ns <= time_ns)].last().copied()
    }

    /// Notes what the host did from `from` to `to`, if that took at least `least_ns`.
    fn pause(
        &mut self,
        [from, to]: [Node; 2],
        thread: Option<i64>,
        least_ns: i64,
    ) -> Result<Option<usize>> {
        let span = self.time(from)..self.time(to);
        if span.end - span.start < least_ns {
            return Ok(None);
        }
        let other = self.threads.iter().rfind(|it| it.0 != thread).and_then(|it| it.0);
        let shares = self.pauses.as_mut().map(|pauses| pauses.during(span, [thread, other]));
        self.graph.pauses.push(shares.transpose()?.unwrap_or_default());
        Ok(Some(self.graph.pauses.len() - 1))
    }

    /// A thread goes on after its own last call, and after the last of any other, since threads
    /// hand work to each other.
    fn host_node(
        &mut self,
        time_ns: i64,
        thread: Option<i64>,
        work: Option<usize>,
    ) -> Result<Node> {
        let node = self.graph.node(time_ns);
        let own = self.threads.iter().find(|it| it.0 == thread).map(|it| it.1);
        let ended = self.threads.iter().map(|it| it.1).filter(|&end| self.time(end) <= time_ns);
        if let Some(latest) = ended.max_by_key(|&end| self.time(end)).or(own) {
            let pause = self.pause([latest, node], thread, DISPATCH_NS)?;
            let mut edges = vec![edge(latest, 0, Cost::Host { work, pause, launches: true })];
            edges.extend(own.filter(|&own| own != latest).map(|own| edge(own, 0, Cost::Latency)));
            self.graph.follow(node, edges);
        }
        Ok(node)
    }

    fn add_work(
        &mut self,
        work: &Work,
        stream: Option<i64>,
        launch: Edge,
        is_counted: bool,
    ) -> Node {
        let (task, key) = (self.graph.tasks.len(), [work.device, stream]);
        let [start, end] = [work.start_ns, work.end_ns].map(|ns| self.graph.node(ns));
        let own = self.streams.iter().position(|it| it.0 == key);
        let mut ends = own.map_or(Vec::new(), |at| self.streams.remove(at).1);
        let mut edges = vec![launch];
        edges.extend(ends.last().map(|&last| edge(last, STREAM_GAP_NS, Cost::Gap(task))));
        let ready_ns =
            edges.iter().map(|it| self.time(it.from) + it.delay_ns).fold(i64::MIN, i64::max);
        for (_, others) in self.streams.iter().rev().take(MOST_LANES) {
            let Some(other) = self.last_over(others, work.start_ns) else { continue };
            if self.time(other) > ready_ns || self.waits_for_event && others.last() == Some(&other)
            {
                edges.push(edge(other, STREAM_GAP_NS, Cost::Latency));
            }
        }
        // What held up a stream's first work may be work from before the window.
        let ready_ns = edges.iter().map(|it| self.time(it.from)).fold(ready_ns, i64::max);
        if is_counted || self.last_backlog_ns(work.start_ns) > Some(ready_ns) {
            self.graph.edges[start] = edges;
        } else {
            self.graph.follow(start, edges);
        }
        self.graph.follow(end, vec![edge(start, 0, Cost::Run(task))]);
        ends.push(end);
        self.streams.push((key, ends));
        let count = self.counts.entry((work.device, work.name)).or_default();
        let is_result = work.name == word::D2H && work.size_bytes <= RESULT_BYTES;
        let Work { name, is_kernel, device, .. } = *work;
        let nth = std::mem::replace(count, *count + 1);
        self.graph.tasks.push(Task { start, name, nth, is_kernel, is_result, device, stream });
        end
    }

    fn add_call(&mut self, Call { row, role, work }: &Call) -> Result<()> {
        let (name, length_ns) = (self.trace.strings().get(row.name), row.end_ns - row.start_ns);
        let task = (work.len() == 1).then_some(self.graph.tasks.len());
        let start = self.host_node(row.start_ns, row.thread, task)?;
        let usual_ns = length_ns.min(LAUNCH_NS + 1000 * work.len() as i64);
        // The time for which the collector held a launch, to read its counters, is not the job's.
        let (mut last, is_counted) = (None, *role == Role::Counted);
        for (work, stream) in work {
            let launch = edge(start, usual_ns, Cost::Latency);
            last = Some(self.add_work(work, *stream, launch, is_counted));
            self.waits_for_event = false;
        }
        self.waits_for_event |= name.contains("WaitEvent");
        let end = self.graph.node(row.end_ns);
        let is_slow = length_ns > 2 * LAUNCH_NS;
        let blocks = |(work, _): &(Work, _)| {
            work.name == word::D2H && work.pageable == Some(true)
                || is_slow && work.start_ns <= row.end_ns
        };
        let latest_ns = row.end_ns + SLACK_NS;
        let awaited: Vec<Node> = match role {
            Role::Sync => {
                let streams = self.streams.iter().rev().take(MOST_LANES);
                streams.filter_map(|it| self.last_over(&it.1, latest_ns)).collect()
            }
            Role::Copy if work.iter().any(blocks) => last.into_iter().collect(),
            _ => Vec::new(),
        };
        let launches = matches!(role, Role::Kernel | Role::Submit | Role::Copy);
        let own =
            |delay_ns, pause| edge(start, delay_ns, Cost::Host { work: task, pause, launches });
        let during = |ns: i64| (row.start_ns..=latest_ns).contains(&ns);
        let has_waited = awaited.iter().any(|&end| during(self.time(end)));
        let is_held = *role == Role::Sync
            && !has_waited
            && self.last_backlog_ns(latest_ns).is_some_and(during);
        // A launch whose work had long to wait was slow only because the queue was full.
        let is_queued = work.first().is_some_and(|it| it.0.start_ns - row.end_ns > length_ns);
        if !awaited.is_empty() && !is_held {
            let cost = Cost::Wait { call: WaitKind::of(name), last_in_step: false };
            let waits = awaited.iter().map(|&end| edge(end, WAKE_NS, cost));
            let pause =
                if has_waited { None } else { self.pause([start, end], row.thread, SHORT_NS)? };
            let own = own(usual_ns.min(WAKE_NS), pause);
            self.graph.follow(end, waits.chain([own]).collect());
            self.last_wait = Some(end);
        } else if is_held || is_queued || is_counted {
            self.graph.edges[end].push(own(usual_ns, None));
        } else {
            let pause = self.pause([start, end], row.thread, SHORT_NS)?;
            self.graph.edges[end].push(own(length_ns, pause));
        }
        self.queue.extend(last);
        let oldest = self.queue.len().checked_sub(QUEUE + 1).map(|at| self.queue[at]);
        if let Some(oldest) = oldest.filter(|&it| last.is_some() && self.time(it) <= row.end_ns) {
            self.graph.edges[end].push(edge(oldest, 0, Cost::Latency));
        }
        self.note_thread(row.thread, end);
        Ok(())
    }

    fn note_thread(&mut self, thread: Option<i64>, end: Node) {
        self.threads.retain(|it| it.0 != thread);
        self.threads.drain(..self.threads.len().saturating_sub(MOST_LANES));
        self.threads.push((thread, end));
    }

    /// The node at which both the host and the GPU are done with all that came before a time.
    fn mark(&mut self, time_ns: i64) -> Result<Node> {
        let thread = self.threads.last().and_then(|last| last.0);
        let time_ns = self.threads.last().map_or(time_ns, |last| time_ns.max(self.time(last.1)));
        let host = self.host_node(time_ns, thread, None)?;
        self.note_thread(thread, host);
        let ends = self.streams.iter().filter_map(|it| it.1.last().copied()).chain([host]);
        let edges: Vec<_> = ends.map(|end| edge(end, 0, Cost::Latency)).collect();
        let done_ns = self.backlog_ends_ns.last().map_or(time_ns, |&ns| ns.max(time_ns));
        let node =
            self.graph.node(edges.iter().map(|it| self.time(it.from)).fold(done_ns, i64::max));
        self.graph.edges[node] = edges;
        Ok(node)
    }

    fn end_step(&mut self) {
        self.counts.clear();
        let Some(end) = self.last_wait.take() else { return };
        for edge in &mut self.graph.edges[end] {
            if let Cost::Wait { last_in_step, .. } = &mut edge.cost {
                *last_in_step = true;
            }
        }
    }
}

/// A pause that no sample fell in is taken to be like the other short ones.
fn fill_pauses(pauses: &mut [Vec<(Activity, f64)>]) {
    let mut totals = BTreeMap::<_, (&Activity, f64)>::new();
    let short = pauses.iter().filter(|shares| shares.len() == 1).flatten();
    for (activity, _) in short {
        totals.entry((activity.kind, &activity.call_site)).or_insert((activity, 0.0)).1 += 1.0;
    }
    let all: f64 = totals.values().map(|total| total.1).sum();
    let usual = totals.into_values().map(|(activity, count)| (activity.clone(), count / all));
    let usual: Vec<_> = usual.filter(|share| share.1 > 0.02).collect();
    for shares in pauses.iter_mut().filter(|shares| shares.is_empty()) {
        shares.clone_from(&usual);
    }
}

/// Whether one step follows another with no long pause, such as a server's wait for a request.
pub fn adjoin(first: &Step, second: &Step) -> bool {
    let is_near = 2 * (second.start_ns - first.end_ns) < first.end_ns - first.start_ns;
    first.is_steady() && second.is_steady() && is_near
}

/// Adds some of a rank's steps to a graph. The step before them, or else the first of several,
/// only brings the GPU's queue to its usual depth, and is not measured.
pub fn add_steps(
    graph: &mut Graph,
    trace: &Trace,
    rank: i64,
    all: &[Step],
    chosen: Range<usize>,
) -> Result<Option<Marks>> {
    let has_earlier = chosen.start > 0 && adjoin(&all[chosen.start - 1], &all[chosen.start]);
    let steps = &all[chosen.start - usize::from(has_earlier)..chosen.end];
    let window = Window { start_ns: steps[0].start_ns, end_ns: steps[steps.len() - 1].end_ns };
    let Some(events) = events::read(trace, rank, window)? else { return Ok(None) };
    let (inside, first_pause) =
        (trace.select(Selection { window, ..Selection::ALL }), graph.pauses.len());
    let (threads, streams, queue, waits_for_event, counts, last_wait) = Default::default();
    let mut builder = Builder {
        pauses: Pauses::new(&inside, rank)?,
        backlog_ends_ns: events.backlog_ends_ns,
        trace,
        graph,
        threads,
        streams,
        queue,
        waits_for_event,
        counts,
        last_wait,
    };
    let mut first = builder.mark(window.start_ns)?;
    let mut calls = events.calls.iter().peekable();
    for (at, step) in steps.iter().enumerate() {
        let end_ns = steps.get(at + 1).map_or(step.end_ns, |next| next.start_ns);
        while let Some(call) = calls.next_if(|call| call.row.start_ns < end_ns) {
            builder.add_call(call)?;
        }
        builder.end_step();
        if at == 0 && (has_earlier || steps.len() > 3) {
            first = builder.mark(end_ns)?;
        }
    }
    let last = builder.mark(window.end_ns)?;
    fill_pauses(&mut graph.pauses[first_pause..]);
    Ok(Some(Marks { first, last }))
}
