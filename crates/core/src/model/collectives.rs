//! Each GPU's part in its collectives: the kernel, and the call that says what it was for.

use std::collections::VecDeque;
use std::mem::take;

use foldhash::{HashMap, HashSet};
use gpuscope_format::StrId;
use gpuscope_format::schema::{collective_calls, graph_nodes};

use self::Pattern::*;
use super::calls::{QUEUE_NS, Role};
use super::category::Words;
use super::{Category, Launch, Subscriber, Union};
use crate::{ByName, Result, Trace, Window, grown};

/// The kind of a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pattern {
    Barrier,
    ReduceScatter,
    AllReduce,
    AllGather,
    AllToAll,
    SendRecv,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Send,
    Recv,
    #[default]
    Other,
}

/// Each kind's name, and the words that show it. The first row with a match decides.
const PATTERNS: [(Pattern, &str, &[&str]); 13] = [
    (Barrier, "barrier", &["barrier"]),
    (ReduceScatter, "reduce_scatter", &["reducescatter"]),
    (AllReduce, "all_reduce", &["allreduce", "crossdevicereduce", "quickreduce"]),
    (AllGather, "all_gather", &["allgather"]),
    (AllToAll, "all_to_all", &["alltoall", "all2all"]),
    (SendRecv, "send_recv", &["sendrecv"]),
    (Broadcast, "broadcast", &["broadcast", "bcast"]),
    (Reduce, "reduce", &["reduce"]),
    (Gather, "gather", &["gather"]),
    (Scatter, "scatter", &["scatter"]),
    (Send, "send", &["send"]),
    (Recv, "recv", &["recv"]),
    (Other, "other", &[]),
];

impl Pattern {
    /// From the name of a kernel, of NCCL's function or of PyTorch's.
    pub fn of(name: &str) -> Pattern {
        let words = Words::of(name);
        PATTERNS.iter().find(|row| words.has(row.2)).map_or(Other, |row| row.0)
    }

    pub fn name(self) -> &'static str {
        PATTERNS[self as usize].1
    }

    pub fn is_point_to_point(self) -> bool {
        matches!(self, Send | Recv | SendRecv)
    }

    /// Whether no member can finish before all have begun.
    pub fn synchronises(self) -> bool {
        !matches!(self, Broadcast | Reduce | Gather | Scatter | Send | Recv)
    }

    /// The whole message, from one rank's count of bytes.
    pub fn whole_bytes(self, size_bytes: i64, members: i64) -> i64 {
        size_bytes.saturating_mul(if matches!(self, AllGather | ReduceScatter) {
            members
        } else {
            1
        })
    }

    /// How many times the whole message crosses a member's link, as nccl-tests counts it.
    pub fn bus_factor(self, members: i64) -> f64 {
        let others = (members - 1) as f64 / members as f64;
        match self {
            AllReduce => 2.0 * others,
            AllGather | ReduceScatter => others,
            _ => 1.0,
        }
    }
}

/// The other end of a send or receive.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    Rank(i32),
    /// Among the communicator's members.
    Position(i32),
}

/// One GPU's part in a collective.
#[derive(Clone, Copy, Debug, Default)]
pub struct Collective {
    pub start_ns: i64,
    pub end_ns: i64,
    /// That of its kernel.
    pub name: StrId,
    pub kind: Pattern,
    pub communicator: Option<StrId>,
    pub sequence: Option<i64>,
    pub size_bytes: Option<i64>,
    pub peer: Option<Peer>,
    pub steady: bool,
    /// The time in which it ran with no compute, and with no earlier collective.
    pub exposed_ns: i64,
    /// The GPU's exposed communication and its compute, up to `start_ns`.
    pub exposed_before_ns: i64,
    pub compute_before_ns: i64,
}

impl Collective {
    pub fn length_ns(&self) -> i64 {
        self.end_ns.saturating_sub(self.start_ns)
    }

    /// Its start, on a clock that stands still while the GPU does nothing but communicate.
    pub fn own_ns(&self) -> i64 {
        self.start_ns.saturating_sub(self.exposed_before_ns)
    }
}

/// One GPU's collectives, in the order that they started.
#[derive(Default)]
pub struct GpuCollectives {
    pub device: Option<i64>,
    pub all: Vec<Collective>,
    compute: Union,
    comm: Union,
    kernels: Union,
    /// The collectives that later compute may still hide, each with the span that it alone has.
    open: VecDeque<(usize, i64, i64)>,
}

impl GpuCollectives {
    #[inline(always)]
    fn add_compute(&mut self, start_ns: i64, end_ns: i64) {
        let from_ns = start_ns.max(self.compute.end_ns);
        while self.open.front().is_some_and(|open| open.2 <= from_ns) {
            self.open.pop_front();
        }
        for &(at, start, end) in self.open.iter().take_while(|open| open.1 < end_ns) {
            self.all[at].exposed_ns -= (end.min(end_ns) - start.max(from_ns)).max(0);
        }
        self.compute.add(start_ns, end_ns);
        self.kernels.add(start_ns, end_ns);
    }

    fn add(&mut self, mut one: Collective) {
        let (start_ns, end_ns) = (one.start_ns, one.end_ns);
        let until = |union: Union| union.total_ns - (union.end_ns.max(start_ns) - start_ns);
        one.compute_before_ns = until(self.compute);
        one.exposed_before_ns = until(self.kernels) - one.compute_before_ns;
        one.exposed_ns = self.kernels.add(start_ns, end_ns);
        let from_ns = start_ns.max(self.comm.end_ns);
        if self.comm.add(start_ns, end_ns) > 0 {
            self.open.push_back((self.all.len(), from_ns, end_ns));
        }
        self.all.push(one);
    }
}

/// Collects a rank's collectives in a pass over its launches.
pub struct CollectiveScan<'a> {
    trace: &'a Trace,
    room: usize,
    /// How many there was no room for.
    pub left_out: i64,
    calls: Vec<collective_calls::Row>,
    windows: Vec<Window>,
    by_correlation: HashMap<i64, usize>,
    by_thread: HashMap<i64, Vec<usize>>,
    /// Each kernel that a thread's call is known for: the thread, the call's place among its
    /// calls, the GPU and the kernel's place there.
    joined: Vec<(i64, usize, usize, usize)>,
    /// For each node of a graph, the thread that captured it, and how many calls that had made.
    nodes: HashMap<i64, (i64, usize)>,
    /// As `joined`, for the kernels that graphs replay.
    replayed: Vec<(i64, usize, usize, usize)>,
    kinds: ByName<(Pattern, bool)>,
    gpus: Vec<GpuCollectives>,
}

impl<'a> CollectiveScan<'a> {
    /// It keeps the first `room` of them.
    pub fn new(trace: &'a Trace, rank: i64, room: usize) -> Result<Self> {
        let window = trace.window().widened(QUEUE_NS);
        // A graph's calls were made as it was captured, which may be long before.
        let captures = trace.scan_all(graph_nodes::TABLE).window(Window::ALL).rank(rank);
        let (first_ns, last_ns) = captures.span().unwrap_or((i64::MAX, i64::MAX));
        let start_ns = window.start_ns.min(first_ns.saturating_sub(QUEUE_NS));
        let scan = trace.scan_all(collective_calls::TABLE).window(Window { start_ns, ..window });
        let mut rows = scan.ordered(rank).rows::<collective_calls::Row>();
        let mut calls = Vec::new();
        let mut by_correlation = HashMap::default();
        let mut by_thread: HashMap<i64, Vec<usize>> = HashMap::default();
        while calls.len() < 2 * room
            && let Some(row) = rows.next_until(i64::MAX)?
        {
            match (row.correlation, row.thread) {
                _ if last_ns < row.time_ns && row.time_ns < window.start_ns => continue,
                (Some(id), _) => _ = by_correlation.insert(id, calls.len()),
                (None, Some(thread)) => by_thread.entry(thread).or_default().push(calls.len()),
                (None, None) => continue,
            }
            calls.push(row);
        }
        let mut nodes = HashMap::default();
        let mut rows = captures.ordered(rank).rows::<graph_nodes::Row>();
        while !by_thread.is_empty()
            && nodes.len() < 2 * room
            && let Some(row) = rows.next_until(window.end_ns)?
        {
            if let Some((&thread, own)) = row.thread.and_then(|id| by_thread.get_key_value(&id))
                && let before @ 1.. = own.partition_point(|&n| calls[n].time_ns <= row.time_ns)
            {
                nodes.insert(row.node, (thread, before));
            }
        }
        let (left_out, joined, replayed, kinds, gpus) = Default::default();
        Ok(Self {
            trace,
            room,
            left_out,
            calls,
            windows: super::windows(trace, rank)?,
            by_correlation,
            by_thread,
            joined,
            nodes,
            replayed,
            kinds,
            gpus,
        })
    }

    fn kind(&mut self, name: StrId) -> (Pattern, bool) {
        let text = self.trace.strings().get(name);
        *self.kinds.get_or(name, || (Pattern::of(text), text.starts_with("nccl")))
    }

    fn describe(&mut self, gpu: usize, at: usize, call: collective_calls::Row) {
        let (kind, _) = self.kind(call.kind);
        let one = &mut self.gpus[gpu].all[at];
        one.kind = if kind == Other { one.kind } else { kind };
        (one.communicator, one.sequence) = (call.communicator, call.sequence);
        one.size_bytes = call.size_bytes.filter(|&bytes| bytes >= 0);
        let small = |number: Option<i64>| i32::try_from(number?).ok();
        let position = small(call.peer_position).map(Peer::Position);
        one.peer = small(call.peer_rank).map(Peer::Rank).or(position);
    }

    #[cold]
    fn add_collective(&mut self, launch: &Launch) {
        let Some(room) = self.room.checked_sub(1) else {
            self.left_out += 1;
            return;
        };
        self.room = room;
        let (work, gpu) = (launch.work, launch.gpu);
        let ((kind, is_nccl), at) = (self.kind(work.name), self.gpus[gpu].all.len());
        self.gpus[gpu].device = work.device;
        self.gpus[gpu].add(Collective {
            start_ns: work.start_ns,
            end_ns: work.end_ns,
            name: work.name,
            kind,
            steady: launch.phase.is_some(),
            ..Collective::default()
        });
        if let Some(&call) = work.correlation.and_then(|id| self.by_correlation.get(&id)) {
            self.describe(gpu, at, self.calls[call]);
        } else if is_nccl
            && let Some(&(thread, before)) = work.node.and_then(|id| self.nodes.get(&id))
        {
            self.replayed.push((thread, before, gpu, at));
        } else if is_nccl
            && let Some(call) =
                launch.call.filter(|call| !call.guessed && call.role == Role::Kernel)
            && let Some(thread) = call.thread
            && let Some(own) = self.by_thread.get(&thread)
            && let before @ 1.. = own.partition_point(|&n| self.calls[n].time_ns <= call.start_ns)
        {
            self.joined.push((thread, before, gpu, at));
        }
    }

    /// The GPUs that communicate, in order of their numbers.
    pub fn finish(mut self) -> Vec<GpuCollectives> {
        let (mut joined, mut replayed) = (take(&mut self.joined), take(&mut self.replayed));
        replayed.sort_unstable();
        let replays = || replayed.chunk_by(|a, b| (a.0, a.1, a.2) == (b.0, b.1, b.2));
        joined.extend(replays().map(|kernels| kernels[0]));
        joined.sort_unstable();
        let captured: HashSet<_> = self.nodes.values().copied().collect();
        let mut done = (i64::MIN, 0);
        // At the end of a group, NCCL launches one kernel on each GPU for all the group's calls.
        for kernels in joined.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let (thread, before, ..) = kernels[0];
            let first = if done.0 == thread { done.1 } else { before - 1 };
            // What an earlier node captured is no part of this launch.
            let first =
                (first..before).rfind(|&n| captured.contains(&(thread, n))).unwrap_or(first);
            done = (thread, before);
            let own = &self.by_thread[&thread];
            let mut call = self.calls[own[before - 1]];
            // Calls on other communicators launched nothing here.
            let group = own[first..before].iter().map(|&n| &self.calls[n]);
            let group = group.filter(|one| one.communicator == call.communicator);
            // Nor did those from before this window.
            let opened = |ns| self.windows.partition_point(|window| window.start_ns <= ns);
            let group: Vec<_> =
                group.filter(|one| opened(one.time_ns) == opened(call.time_ns)).collect();
            let (count, total) = (group.len(), group.iter().filter_map(|one| one.size_bytes));
            let total = total.fold(0i64, i64::saturating_add);
            call.size_bytes = call.size_bytes.map(|_| total / kernels.len() as i64);
            for &(_, _, gpu, at) in kernels {
                self.describe(gpu, at, call);
                let one = &mut self.gpus[gpu].all[at];
                if count > 1 && one.kind.is_point_to_point() {
                    (one.kind, one.peer) = (SendRecv, None);
                }
            }
        }
        for kernels in replays() {
            let all = &mut self.gpus[kernels[0].2].all;
            let Collective { kind, communicator, size_bytes, peer, .. } = all[kernels[0].3];
            for &(.., at) in kernels {
                all[at] =
                    Collective { kind, communicator, sequence: None, size_bytes, peer, ..all[at] };
            }
        }
        self.gpus.retain(|gpu| !gpu.all.is_empty());
        self.gpus.iter_mut().for_each(|gpu| gpu.all.shrink_to_fit());
        self.gpus.sort_by_key(|gpu| gpu.device);
        self.gpus
    }
}

impl Subscriber for CollectiveScan<'_> {
    #[inline(always)]
    fn add(&mut self, launch: &Launch) {
        let gpu = grown(&mut self.gpus, launch.gpu);
        if launch.category == Category::Communication {
            self.add_collective(launch);
        } else if launch.work.is_kernel {
            gpu.add_compute(launch.work.start_ns, launch.work.end_ns);
        }
    }
}

/// The text of `communicators.members`.
pub fn members_text(ranks: &[i64]) -> String {
    ranks.iter().map(i64::to_string).collect::<Vec<_>>().join(",")
}

/// The ranks in `0,2,4` or `[0, 2, 4]`. A list that is empty or was cut short gives none.
pub fn parse_members(text: &str) -> Option<Vec<i64>> {
    let ranks = text.trim_matches(['[', ']']).split(',');
    ranks.map(|rank| rank.trim().parse::<u32>().ok().map(i64::from)).collect()
}
