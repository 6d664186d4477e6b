//! Instants, and the delays by which each follows others.

use gpuscope_format::StrId;

use crate::analysis::host::Activity;

pub type Node = usize;

/// What a delay is spent on, which decides the fixes that shorten it.
#[derive(Clone, Copy)]
pub enum Cost {
    /// From a launch to the start of its work, or from other work that it waited for.
    Latency,
    /// The host's time before a call or in it, with what that launches, and the pause that it is.
    Host {
        work: Option<usize>,
        pause: Option<usize>,
        launches: bool,
    },
    /// Between some work and that before it in its stream.
    Gap(usize),
    Run(usize),
    /// From the end of some work to the return of the call that waited for it.
    Wait {
        call: WaitKind,
        last_in_step: bool,
    },
    /// From one member's start of a collective to a member's end of it.
    Arrival(Lateness),
}

#[derive(Clone, Copy, PartialEq)]
pub enum WaitKind {
    Device,
    Free,
    Other,
}

impl WaitKind {
    pub fn of(call: &str) -> WaitKind {
        match () {
            _ if call.contains("Free") => WaitKind::Free,
            _ if call.contains("DeviceSync") || call.contains("CtxSync") => WaitKind::Device,
            _ => WaitKind::Other,
        }
    }
}

/// How late a member came.
#[derive(Clone, Copy)]
pub struct Lateness {
    pub rank: i64,
    pub after_all_ns: i64,
    pub after_mean_ns: i64,
    /// The part of the delay that is a wait for members which are not in the graph.
    pub unseen_ns: i64,
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub from: Node,
    pub delay_ns: i64,
    pub cost: Cost,
}

/// A kernel or a copy. Its end is the node after its start.
pub struct Task {
    pub start: Node,
    pub name: StrId,
    /// How many of that name its step launched before it.
    pub nth: u32,
    pub is_kernel: bool,
    /// Whether it brings a few numbers to the host, as `.item()` does.
    pub is_result: bool,
    pub device: Option<i64>,
    pub stream: Option<i64>,
}

#[derive(Default)]
pub struct Graph {
    /// When each node was in the recording, on its rank's clock.
    pub times_ns: Vec<i64>,
    /// Those into each node.
    pub edges: Vec<Vec<Edge>>,
    pub tasks: Vec<Task>,
    /// The shares of each pause. There are none if the host's stacks are unknown.
    pub pauses: Vec<Vec<(Activity, f64)>>,
}

impl Graph {
    pub fn node(&mut self, time_ns: i64) -> Node {
        self.times_ns.push(time_ns);
        self.edges.push(Vec::new());
        self.times_ns.len() - 1
    }

    /// Adds edges that have their usual delays. The one that came last must explain the recorded
    /// time, and the others must not contradict it, so those delays are set right.
    pub fn follow(&mut self, to: Node, mut edges: Vec<Edge>) {
        let real_ns = |edge: &Edge| self.times_ns[to] - self.times_ns[edge.from];
        let last = (0..edges.len()).min_by_key(|&at| real_ns(&edges[at]) - edges[at].delay_ns);
        for (at, edge) in edges.iter_mut().enumerate() {
            let most_ns = if Some(at) == last { i64::MAX } else { edge.delay_ns };
            edge.delay_ns = real_ns(edge).min(most_ns);
        }
        self.edges[to] = edges;
    }

    /// The nodes, each after those that it follows. Clocks that differ can make a cycle, and then
    /// one of its edges is ignored.
    pub fn order(&self) -> Vec<Node> {
        let (mut order, mut seen) = (Vec::new(), vec![false; self.edges.len()]);
        let mut path = Vec::new();
        for root in 0..self.edges.len() {
            path.extend((!std::mem::replace(&mut seen[root], true)).then_some(root));
            while let Some(&node) = path.last() {
                match self.edges[node].iter().find(|edge| !seen[edge.from]) {
                    Some(edge) => {
                        seen[edge.from] = true;
                        path.push(edge.from);
                    }
                    None => order.extend(path.pop()),
                }
            }
        }
        order
    }

    /// The earliest time of each node. `delay` gives `None` for an edge that a fix removes.
    pub fn replay(&self, order: &[Node], delay: impl Fn(&Edge) -> Option<i64>) -> Vec<i64> {
        let mut times_ns = vec![None::<i64>; self.edges.len()];
        for &node in order {
            let after = |edge: &Edge| Some(times_ns[edge.from]?.saturating_add(delay(edge)?));
            let latest = self.edges[node].iter().filter_map(after).max();
            times_ns[node] = latest.or(Some(self.times_ns[node]));
        }
        times_ns.into_iter().flatten().collect()
    }
}
