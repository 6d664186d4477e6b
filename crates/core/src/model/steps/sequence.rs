//! The launches of a rank as the search for steps sees them, with a CUDA graph as one launch.

use gpuscope_format::StrId;

use crate::model::category::Words;
use crate::model::{Category, Launch, Role, Subscriber, launches};
use crate::{ByName, Result, Trace};

/// Bits for what a kernel tells of its place in a step.
pub(super) mod hint {
    /// A matmul, a convolution or attention.
    pub const COMPUTE: u8 = 1;
    pub const OPTIMIZER: u8 = 1 << 1;
    pub const LOSS: u8 = 1 << 2;
    /// It picks the next token, or a class.
    pub const SAMPLING: u8 = 1 << 3;
    pub const EMBEDDING: u8 = 1 << 4;
    /// It is one that a library picks when there is one new token for each sequence.
    pub const DECODE: u8 = 1 << 5;
    /// Attention, or the softmax that unfused attention has.
    pub const ATTENTION: u8 = 1 << 6;
}

const BY_NAME: [(u8, &[&str]); 5] = [
    (hint::LOSS, &["nllloss", "crossentropy", "mseloss", "msekernel", "binarycrossentropy"]),
    (hint::SAMPLING, &["argmax", "multinomial", "samplingfromprob"]),
    (hint::EMBEDDING, &["embedding", "indexselect", "vectorizedgather"]),
    (hint::DECODE, &["indexselectsmall", "decode", "pagedattention", "splitkv"]),
    (hint::ATTENTION, &["softmax"]),
];

fn hints(name: &str, category: Category) -> u8 {
    let words = Words::of(name);
    let own = match category {
        Category::Matmul | Category::Convolution => hint::COMPUTE,
        Category::Attention => hint::COMPUTE | hint::ATTENTION,
        Category::Optimizer => hint::OPTIMIZER,
        _ => 0,
    };
    BY_NAME.iter().filter(|(_, parts)| words.has(parts)).fold(own, |all, row| all | row.0)
}

/// A kernel, a copy, or the work of one graph launch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    /// Equal for the launches of one kernel, or of one graph.
    pub key: u32,
    /// The kind of a copy.
    pub copy: Option<StrId>,
    pub hints: u8,
    /// Its kernels, and how many of those have the hint `ATTENTION`.
    pub kernels: u32,
    pub attentions: u32,
    pub launched_ns: i64,
    pub start_ns: i64,
    pub end_ns: i64,
}

impl Item {
    pub fn has(&self, hints: u8) -> bool {
        self.hints & hints != 0
    }
}

struct Items<'a, F> {
    trace: &'a Trace,
    hints: ByName<u8>,
    /// The last item, with its device and its correlation if it is a graph that may go on.
    open: Option<(Item, Option<i64>, Option<i64>)>,
    visit: F,
    done: bool,
}

impl<F: FnMut(Option<i64>, Item) -> bool> Subscriber for Items<'_, F> {
    fn add(&mut self, &Launch { work, category, call, launched_ns, .. }: &Launch) {
        // What was launched before the recording began is in no step.
        if launched_ns == i64::MIN {
            return;
        }
        let name = || self.trace.strings().get(work.name);
        let hints = *self.hints.get_or(work.name, || hints(name(), category));
        let (kernels, attentions) = (work.is_kernel.into(), (hints & hint::ATTENTION != 0).into());
        let graph = work.correlation.filter(|_| call.is_some_and(|call| call.role == Role::Graph));
        match &mut self.open {
            Some((item, _, open)) if graph.is_some() && graph == *open => {
                // A sum, since the branches of a graph run in any order.
                item.key = item.key.wrapping_add(work.name.0.wrapping_mul(0x9e37_79b9));
                (item.copy, item.hints) = (None, item.hints | hints);
                (item.kernels, item.attentions) =
                    (item.kernels + kernels, item.attentions + attentions);
                item.end_ns = item.end_ns.max(work.end_ns);
            }
            open => {
                let (key, copy) =
                    (work.name.0.wrapping_mul(0x9e37_79b9), (!work.is_kernel).then_some(work.name));
                let (start_ns, end_ns) = (work.start_ns, work.end_ns);
                let item =
                    Item { key, copy, hints, kernels, attentions, launched_ns, start_ns, end_ns };
                if let Some((last, device, _)) = open.replace((item, work.device, graph)) {
                    self.done = self.done || !(self.visit)(device, last);
                }
            }
        }
    }

    fn is_done(&self) -> bool {
        self.done
    }
}

/// Visits each item with its device, until `visit` gives false.
pub(super) fn for_each(
    trace: &Trace,
    rank: i64,
    visit: impl FnMut(Option<i64>, Item) -> bool,
) -> Result<()> {
    let mut items = Items { trace, hints: ByName::default(), open: None, visit, done: false };
    launches::join(trace, rank, None, &mut items)?;
    items.open.filter(|_| !items.done).map(|(last, device, _)| (items.visit)(device, last));
    Ok(())
}
