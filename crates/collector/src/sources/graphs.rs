//! When, and on which thread, each node of a CUDA graph is captured.
//!
//! The kernels of a replay name the nodes of an executable graph. Those are clones of the
//! captured ones, and get their originals' time and thread.

use std::cell::Cell;
use std::mem;
use std::sync::Mutex;

use foldhash::HashMap;
use gpuscope_format::schema::graph_nodes::Row;

use super::{Lifetime, Source, windows};
use crate::nvidia::callbacks::{GraphData, Listener};
use crate::nvidia::cupti::Cupti;
use crate::runtime::dynamic::fetch;
use crate::runtime::os::{self, PerProcess};
use crate::runtime::queue;

/// The nodes that can be cloned, in each of two generations.
const MAX_NODES: usize = 1 << 18;

/// By id: the newer, then the older.
static NODES: PerProcess<Mutex<[HashMap<i64, Row>; 2]>> = PerProcess::new();

thread_local!(static IS_CLONING: Cell<bool> = const { Cell::new(false) });

pub struct Graphs;

impl Source for Graphs {
    fn lifetime(&self) -> Lifetime {
        Lifetime::Callbacks
    }

    fn listener(&self) -> Option<Listener> {
        Some(Listener {
            wants: |_, name| name.starts_with("cuGraphInstantiate") || name == "cuGraphClone",
            called: |_, _, data| IS_CLONING.set(data.call.is_entering()),
        })
    }
}

impl Drop for Graphs {
    fn drop(&mut self) {
        os::lock_or_give_up(NODES.get()).as_deref_mut().map(mem::take);
    }
}

fn id(node: usize) -> Option<i64> {
    let cupti = Cupti::get()?;
    // SAFETY: the node is the one that CUPTI has just told of, and the id is writable.
    fetch(|id| unsafe { cupti.api.cuptiGetGraphNodeId(node, id) }).map(|id: u64| id as i64)
}

/// A node has been created, or cloned from `data.original_node`.
pub fn add_node(data: &GraphData, is_clone: bool) -> Option<()> {
    windows::forbid_restart();
    if !queue::is_open() || (!is_clone && IS_CLONING.get()) {
        return None;
    }
    let (node, original) = (id(data.node)?, is_clone.then(|| id(data.original_node)));
    let mut nodes = os::lock(NODES.get());
    let row = match original {
        Some(original) => Row { node, ..*nodes.iter().find_map(|known| known.get(&original?))? },
        None => Row { time_ns: os::now_ns(), node, thread: Some(os::thread_id()) },
    };
    if nodes[0].len() == MAX_NODES {
        nodes[1] = mem::take(&mut nodes[0]);
    }
    nodes[0].insert(node, row);
    queue::submit(0, move |out| {
        if out.window().contains(row.time_ns) {
            out.push(row);
        }
    });
    Some(())
}
