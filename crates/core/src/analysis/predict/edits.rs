//! What fixes do to the delays of a graph.

use foldhash::HashMap;

use super::graph::{Cost, Edge, Graph, Task, WaitKind};
use crate::analysis::host::Activity;
use crate::{Error, Result, Strings};

/// The time between two kernels of a CUDA graph.
const GRAPH_GAP_NS: f64 = 200.0;
/// A longer gap before queued work has a cause that the trace does not show, and so it stays.
const LONGEST_GAP_NS: f64 = 10_000.0;

/// A kind, a subject, and the share of some time that goes. An empty subject is every one.
///
/// | Kind | Subject | What goes |
/// |---|---|---|
/// | `work` | a name, and perhaps its place among those of that name in a step | its time on the GPU |
/// | `launch` | the same | the host's time for it, and the gap before it |
/// | `graph` | | the time of launching, as in a CUDA graph |
/// | `wait` | the name of a call | such waits. Under a share of 1, the last of each step stays |
/// | `pause` | a kind of stall, or a call site | the host's time there |
/// | `rank` | its number | its lateness. For every rank, that is from the mean |
pub type Edit = (String, String, Option<u32>, f64);

/// The share of each kind of time that is left.
pub struct Remaining<'a> {
    graph: &'a Graph,
    /// For each task, on the GPU and on the host.
    tasks: Vec<[f64; 2]>,
    pauses: Vec<f64>,
    launching: f64,
    waits: Vec<(WaitKind, f64)>,
    ranks: Vec<(Option<i64>, f64)>,
}

impl<'a> Remaining<'a> {
    pub fn after(edits: &[Edit], graph: &'a Graph, strings: &Strings) -> Result<Self> {
        let (mut by_name, mut pauses) = (HashMap::default(), Vec::new());
        let (mut launching, mut waits, mut ranks) = (1.0, Vec::new(), Vec::new());
        for (kind, subject, nth, share) in edits {
            let share = share.min(1.0);
            match kind.as_str() {
                "work" | "launch" => {
                    let left = by_name.entry((subject.as_str(), *nth)).or_insert([1.0; 2]);
                    left[usize::from(kind == "launch")] *= 1.0 - share;
                }
                "graph" => launching *= 1.0 - share,
                "wait" => waits.push((WaitKind::of(subject), share)),
                "pause" => pauses.push((subject.as_str(), 1.0 - share)),
                "rank" => ranks.push((subject.parse().ok(), share)),
                _ => return Err(Error::Usage(format!("no edit is of the kind {kind:?}"))),
            }
        }
        let drops_results = waits.iter().any(|wait| wait.0 != WaitKind::Free && wait.1 >= 1.0);
        let task = |task: &Task| {
            let name = strings.get(task.name);
            let keys = [("", None), (name, None), (name, Some(task.nth))];
            let whole = [f64::from(!(task.is_result && drops_results)); 2];
            let found = keys.iter().filter_map(|key| by_name.get(key));
            found.fold(whole, |left, more| [left[0] * more[0], left[1] * more[1]])
        };
        let left_of = |activity: Option<&Activity>| {
            let is = |subject: &str| {
                activity.is_some_and(|it| {
                    it.kind == subject || it.call_site.as_deref() == Some(subject)
                })
            };
            let found = pauses.iter().filter(|pause| pause.0.is_empty() || is(pause.0));
            let dispatches = activity.is_some_and(|activity| activity.dispatches);
            found.map(|pause| pause.1).product::<f64>() * if dispatches { launching } else { 1.0 }
        };
        let pause = |shares: &Vec<(Activity, f64)>| {
            let unknown = 1.0 - shares.iter().map(|share| share.1).sum::<f64>();
            let known = shares.iter().map(|(activity, share)| share * left_of(Some(activity)));
            known.sum::<f64>() + unknown * left_of(None)
        };
        let tasks = graph.tasks.iter().map(task).collect();
        let pauses = graph.pauses.iter().map(pause).collect();
        Ok(Remaining { graph, tasks, pauses, launching, waits, ranks })
    }

    /// `None` if the dependency is gone.
    pub fn delay(&self, edge: &Edge) -> Option<i64> {
        let ns = edge.delay_ns as f64;
        let left_ns = match edge.cost {
            Cost::Latency => ns,
            Cost::Host { work, pause, launches } => {
                let launching = if launches { self.launching } else { 1.0 };
                let launched = work.map_or(1.0, |task| self.tasks[task][1]);
                // A stall stays when the launch after it goes, unless it is PyTorch's own doing.
                let dispatching = |pause: usize| {
                    let shares = self.graph.pauses[pause].iter();
                    shares.filter(|it| it.0.dispatches).map(|it| it.1).sum::<f64>()
                };
                ns * pause.map_or(launching * launched, |pause| {
                    self.pauses[pause] * (1.0 - dispatching(pause) * (1.0 - launched))
                })
            }
            Cost::Gap(task) => {
                let (in_graph_ns, usual_ns) = (ns.min(GRAPH_GAP_NS), ns.min(LONGEST_GAP_NS));
                let left_ns = in_graph_ns + (usual_ns - in_graph_ns) * self.launching;
                ns - usual_ns + left_ns * self.tasks[task][1]
            }
            Cost::Run(task) => ns * self.tasks[task][0],
            Cost::Wait { call, last_in_step } => {
                // A wait for the whole device is often for a timer, and stays unless it is named.
                let goes = |&(named, share): &(WaitKind, f64)| {
                    (named == call || named == WaitKind::Device && call == WaitKind::Other)
                        && (share >= 1.0 || !last_in_step)
                };
                return (!self.waits.iter().any(goes)).then_some(edge.delay_ns);
            }
            Cost::Arrival(late) => {
                let sooner_ns = self.ranks.iter().map(|&(rank, share)| {
                    let own_ns = match rank {
                        None => late.after_mean_ns,
                        Some(rank) => late.after_all_ns * i64::from(rank == late.rank),
                    };
                    share * (own_ns + late.unseen_ns) as f64
                });
                ns - sooner_ns.fold(0.0, f64::max)
            }
        };
        Some(left_ns.round() as i64)
    }
}
