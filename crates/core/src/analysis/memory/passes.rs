//! Tells blocks that pile up from one iteration to the next from those of a single pass.

use std::collections::BTreeSet;

use foldhash::HashSet;

use super::kinds::Phase;
use super::state::Block;

/// Fewer passes are no loop.
const FEWEST_PASSES: usize = 4;
/// More blocks than one call site is taken to keep in a forward pass.
const MOST_IN_A_PASS: usize = 2048;

/// A phase, and how often the phase had changed by then.
type Pass = (Option<Phase>, u64);

/// Follows the allocations of one pool.
#[derive(Default)]
pub(super) struct Passes {
    now: Pass,
    /// That of each live block, by its slot.
    by_slot: Vec<Pass>,
    forward_stacks: HashSet<i64>,
    /// When the last of those first appeared.
    newest_ns: Option<i64>,
}

impl Passes {
    pub fn allocated(&mut self, block: &Block, phase: Option<Phase>) {
        self.now = (phase, self.now.1 + u64::from(phase != self.now.0));
        *crate::grown(&mut self.by_slot, block.slot as usize) = self.now;
        if phase == Some(Phase::Forward) && self.forward_stacks.insert(block.stack) {
            self.newest_ns = Some(block.start_ns);
        }
    }

    /// Whether live `blocks`, the oldest first, are like activations or gradients, which pile up
    /// layer by layer. `complete` says that the program's end was seen.
    pub fn are_of_one(&self, blocks: &[Block], complete: bool) -> bool {
        let passes: BTreeSet<_> =
            blocks.iter().filter_map(|block| self.by_slot.get(block.slot as usize)).collect();
        // Forward passes that follow each other directly look like one. But they soon run out of
        // new code, where a single one ends with some, such as a model's head.
        let repeats = self.newest_ns < blocks.get(blocks.len() / 2).map(|block| block.start_ns);
        let inference = complete && repeats || blocks.len() > MOST_IN_A_PASS;
        let loops =
            |phase: Option<_>| phase.is_none() || inference && phase == Some(Phase::Forward);
        passes.len() < FEWEST_PASSES && !passes.iter().all(|&&(phase, _)| loops(phase))
    }
}
