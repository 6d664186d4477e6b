//! Exact medians in bounded memory: a coarse histogram says where the median lies,
//! and further passes over the values narrow that down. One such pass is nearly always enough.

/// Each power of two is split into 2^4 buckets.
const SUB_BITS: u32 = 4;

/// Counts of non-negative values, in buckets that are at most 1/16 of their value wide.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    first: usize,
    counts: Vec<u64>,
}

#[inline]
fn bucket_of(value: u64) -> usize {
    let shift = (value | 1 << SUB_BITS).ilog2() - SUB_BITS;
    ((u64::from(shift) << SUB_BITS) + (value >> shift)) as usize
}

fn least_in(bucket: usize) -> u64 {
    let shift = (bucket >> SUB_BITS).saturating_sub(1);
    ((bucket - (shift << SUB_BITS)) as u64) << shift
}

/// The index of the count that holds the value of this rank, and its rank within that count.
fn locate(counts: &[u64], mut rank: u64) -> Option<(usize, u64)> {
    let index = counts.iter().position(|&count| match rank.checked_sub(count) {
        Some(rest) => {
            rank = rest;
            false
        }
        None => true,
    })?;
    Some((index, rank))
}

impl Histogram {
    #[inline]
    pub fn add(&mut self, value: u64) {
        *self.count_mut(bucket_of(value)) += 1;
    }

    #[inline]
    fn count_mut(&mut self, bucket: usize) -> &mut u64 {
        if bucket.wrapping_sub(self.first) >= self.counts.len() {
            self.reach(bucket);
        }
        &mut self.counts[bucket - self.first]
    }

    #[cold]
    fn reach(&mut self, bucket: usize) {
        if self.counts.is_empty() {
            self.first = bucket;
        }
        let before = self.first.saturating_sub(bucket);
        self.counts.splice(..0, std::iter::repeat_n(0, before));
        self.first -= before;
        self.counts.resize(self.counts.len().max(bucket - self.first + 1), 0);
    }

    pub fn merge(&mut self, other: &Histogram) {
        for (bucket, count) in (other.first..).zip(&other.counts) {
            *self.count_mut(bucket) += count;
        }
    }

    /// The search for the median of the values counted here, if there are any.
    pub fn search(&self) -> Option<Search> {
        let total: u64 = self.counts.iter().sum();
        let (index, rank) = locate(&self.counts, total.checked_sub(1)? / 2)?;
        let bucket = self.first + index;
        let (low, inside) = (least_in(bucket), self.counts[index]);
        let width = least_in(bucket + 1) - low;
        Some(Search { low, width, inside, rank, even: total.is_multiple_of(2) })
    }
}

/// The lower middle value is the one of rank `rank` among the `inside` values
/// in `low..low + width`.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    low: u64,
    width: u64,
    inside: u64,
    rank: u64,
    even: bool,
}

/// What one pass gathers for one search.
#[derive(Clone, Debug)]
pub struct Probe {
    search: Search,
    /// With a shift, `cells` counts values in slots that wide. Without, it lists the values.
    shift: Option<u32>,
    cells: Vec<u64>,
    /// The least value beyond the search's range, as an offset from the range's end.
    above: u64,
}

pub enum Outcome {
    Median(f64),
    Narrowed(Search),
    /// The values changed between passes, as when a chunk became unreadable.
    Lost,
}

impl Probe {
    /// A probe that holds about `budget` numbers at most.
    pub fn new(search: Search, budget: u64) -> Probe {
        let listed = search.inside <= budget.min(search.width);
        let shift = (!listed).then(|| search.width.div_ceil(budget).next_power_of_two().ilog2());
        let slots = shift.map_or(0, |shift| search.width >> shift);
        Probe { search, shift, cells: vec![0; slots as usize], above: u64::MAX }
    }

    #[inline]
    pub fn add(&mut self, value: u64) {
        let offset = value.wrapping_sub(self.search.low);
        // Values below or inside the range wrap to more than any value above it.
        self.above = self.above.min(offset.wrapping_sub(self.search.width));
        if offset < self.search.width {
            match self.shift {
                Some(shift) => self.cells[(offset >> shift) as usize] += 1,
                None => self.cells.push(offset),
            }
        }
    }

    pub fn merge(&mut self, other: Probe) {
        self.above = self.above.min(other.above);
        match self.shift {
            Some(_) => self.cells.iter_mut().zip(other.cells).for_each(|(a, b)| *a += b),
            None => self.cells.extend(other.cells),
        }
    }

    pub fn finish(mut self) -> Outcome {
        let Search { low, width, rank, even, .. } = self.search;
        if self.shift.is_none() {
            self.cells.sort_unstable();
        }
        let offset_of = |rank: u64| match self.shift {
            None => self.cells.get(rank as usize).copied(),
            Some(_) => locate(&self.cells, rank).map(|(slot, _)| slot as u64),
        };
        if let Some(shift @ 1..) = self.shift {
            return locate(&self.cells, rank).map_or(Outcome::Lost, |(slot, rank)| {
                let (low, inside) = (low + ((slot as u64) << shift), self.cells[slot]);
                Outcome::Narrowed(Search { low, width: 1 << shift, inside, rank, even })
            });
        }
        offset_of(rank).map_or(Outcome::Lost, |lower| {
            let next = || offset_of(rank + 1).unwrap_or(width.wrapping_add(self.above));
            let upper = if even { next() } else { lower };
            Outcome::Median(((low + lower) as f64 + low.wrapping_add(upper) as f64) / 2.0)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn median(values: &[u64], budget: u64) -> f64 {
        let mut histogram = Histogram::default();
        values.iter().for_each(|&value| histogram.add(value));
        let mut search = histogram.search().unwrap();
        loop {
            let (mut left, mut right) = (Probe::new(search, budget), Probe::new(search, budget));
            let (first, second) = values.split_at(values.len() / 3);
            first.iter().for_each(|&value| left.add(value));
            second.iter().for_each(|&value| right.add(value));
            left.merge(right);
            match left.finish() {
                Outcome::Median(median) => return median,
                Outcome::Narrowed(narrower) => search = narrower,
                Outcome::Lost => panic!("the values did not change"),
            }
        }
    }

    #[test]
    fn agrees_with_sorting() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let (base, spread) = (rng.u64(..1 << 62) >> rng.u32(..63), 1 << rng.u32(..62));
            let mut values: Vec<u64> =
                (0..rng.usize(1..60)).map(|_| base + rng.u64(..spread)).collect();
            let found = median(&values, rng.u64(2..40));
            values.sort();
            let (lower, upper) = (values[(values.len() - 1) / 2], values[values.len() / 2]);
            assert_eq!(found, (lower as f64 + upper as f64) / 2.0, "{values:?}");
        }
    }
}
