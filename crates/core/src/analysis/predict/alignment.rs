//! Pairs the allocations of one program at two sizes, by a banded edit distance.
//!
//! Libraries take workspaces at one size and none at another, and the whole backward pass has one
//! stack. So the sequences differ here and there, and sizes have to help the stacks.

/// A run of extra allocations is bridged if it is shorter than half of this.
const BAND: usize = 256;
/// The cost of leaving one allocation unpaired.
const SKIP: u32 = 3;
const NEVER: u32 = u32::MAX / 2;

/// A hash of its stack, its bytes, and whether it was freed almost at once.
pub type Allocation = (u64, u64, bool);

#[derive(Clone, Copy)]
enum Move {
    Pair,
    SkipLarge,
    SkipSmall,
}

fn cost(large: Allocation, small: Allocation, ratio: f64) -> u32 {
    if large.0 != small.0 {
        return NEVER;
    }
    let growth = large.1 as f64 / small.1 as f64;
    let is = |power: f64| (growth - power).abs() < 1e-9;
    let of_bytes = match () {
        _ if large.1 == small.1 || is(ratio) || is(ratio * ratio) => 0,
        _ if 1.0 < growth && growth < ratio * ratio => 2,
        _ => 3,
    };
    of_bytes + 2 * u32::from(large.2 != small.2)
}

/// The position in `small` of each allocation in `large`, whose size is `ratio` times as much.
/// One sequence may go on after the other has ended.
pub fn align(large: &[Allocation], small: &[Allocation], ratio: f64) -> Vec<Option<usize>> {
    // A row holds the costs of having used `first`, `first + 1` and so on of `small`.
    let mut costs: Vec<u32> = (0..BAND.min(small.len() + 1) as u32).map(|at| at * SKIP).collect();
    let best = |costs: &[u32]| (0..costs.len()).min_by_key(|&at| costs[at]).unwrap_or(0);
    let (mut first, mut rows) = (0, Vec::with_capacity(large.len()));
    for &one in large {
        let start = (first + best(&costs) + 1).saturating_sub(BAND / 2).max(first);
        let above = |used: usize| *costs.get(used.wrapping_sub(first)).unwrap_or(&NEVER);
        let (mut next, mut moves) = (Vec::with_capacity(BAND), Vec::with_capacity(BAND));
        for used in start..(start + BAND).min(small.len() + 1) {
            let pair = |at: usize| above(at) + cost(one, small[at], ratio);
            let mut cell = (used.checked_sub(1).map_or(NEVER, pair), Move::Pair);
            let skip_large = above(used) + if used == small.len() { 0 } else { SKIP };
            let skip_small = next.last().map_or(NEVER, |left| left + SKIP);
            // Among equal allocations it skips the last, which is where the sequences part.
            for other in [(skip_large, Move::SkipLarge), (skip_small, Move::SkipSmall)] {
                cell = if other.0 <= cell.0 { other } else { cell };
            }
            next.push(cell.0.min(NEVER));
            moves.push(cell.1);
        }
        (costs, first) = (next, start);
        rows.push((start, moves));
    }
    let mut pairs = vec![None; large.len()];
    let mut used = first + best(&costs);
    for (pair, (start, moves)) in pairs.iter_mut().zip(rows).rev() {
        while let Move::SkipSmall = moves[used - start] {
            used -= 1;
        }
        if let Move::Pair = moves[used - start] {
            used -= 1;
            *pair = Some(used);
        }
    }
    pairs
}
