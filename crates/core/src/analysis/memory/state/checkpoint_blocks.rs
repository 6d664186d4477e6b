//! The blocks of a pool's checkpoints. Each is held once, however many it lives through.

use serde::{Deserialize, Serialize};

use super::block::Block;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CheckpointBlock {
    pub block: Block,
    /// The serials of the first and the last checkpoint at which it is live.
    pub(super) first: u32,
    pub last: u32,
}

type Cells = [i64; 11];

impl CheckpointBlock {
    fn to_cells(self) -> Cells {
        let Block { address, size, requested, start_ns, stream, pool, stack, thread, .. } =
            self.block;
        let Block { slot, pending, unsegmented, reused_address, .. } = self.block;
        let bits =
            i64::from(pending) | i64::from(unsegmented) << 1 | i64::from(reused_address) << 2;
        let (slot, first, last) =
            (i64::from(slot) << 3 | bits, self.first.into(), self.last.into());
        [address, size, requested, start_ns, stream, pool, stack, thread, slot, first, last]
    }

    fn from_cells(cells: Cells) -> CheckpointBlock {
        let [address, size, requested, start_ns, stream, pool, stack, thread, slot, first, last] =
            cells;
        let [pending, unsegmented, reused_address] = [1, 2, 4].map(|bit| slot & bit != 0);
        let slot = (slot >> 3) as u32;
        let block = Block {
            address,
            size,
            requested,
            start_ns,
            stream,
            pool,
            stack,
            thread,
            slot,
            pending,
            unsegmented,
            reused_address,
        };
        CheckpointBlock { block, first: first as u32, last: last as u32 }
    }
}

/// Each block is stored as its difference from the one before, which takes a fifth of the room.
#[derive(Default, Serialize, Deserialize)]
pub struct CheckpointBlocks(Vec<u8>);

impl CheckpointBlocks {
    pub fn iter(&self) -> impl Iterator<Item = CheckpointBlock> {
        let (mut rest, mut cells) = (&self.0[..], Cells::default());
        std::iter::from_fn(move || {
            let changes: Cells;
            (changes, rest) = postcard::take_from_bytes(rest).ok()?;
            cells = std::array::from_fn(|at| cells[at].wrapping_add(changes[at]));
            Some(CheckpointBlock::from_cells(cells))
        })
    }
}

impl FromIterator<CheckpointBlock> for CheckpointBlocks {
    fn from_iter<I: IntoIterator<Item = CheckpointBlock>>(saved_blocks: I) -> CheckpointBlocks {
        let (mut bytes, mut before) = (Vec::new(), Cells::default());
        for cells in saved_blocks.into_iter().map(CheckpointBlock::to_cells) {
            let changes: Cells = std::array::from_fn(|at| cells[at].wrapping_sub(before[at]));
            bytes = postcard::to_extend(&changes, bytes).expect("a vector can grow");
            before = cells;
        }
        bytes.shrink_to_fit();
        CheckpointBlocks(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_come_back_as_they_went_in() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut cell = || [i64::MIN, i64::MAX, random.i64(..), random.i64(0..9)][random.usize(..4)];
        let saved_blocks: Vec<_> = (0..500)
            .map(|_| CheckpointBlock::from_cells(std::array::from_fn(|_| cell())))
            .collect();
        assert!(saved_blocks.iter().copied().collect::<CheckpointBlocks>().iter().eq(saved_blocks));
    }
}
