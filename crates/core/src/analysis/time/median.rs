//! Exact medians in bounded memory. A sample says where the median lies, and a pass over all the
//! values counts those in that interval. Where that is not enough, further passes narrow it down.

/// The interval reaches this many standard errors to each side of the sample's median.
const STANDARD_ERRORS: f64 = 4.5;

/// Values are counted this many at a time, since a name's counts are seldom in the cache.
const AT_A_TIME: usize = 64;

/// The values in `low..low + width`, of which there may be about `expected`.
#[derive(Clone, Copy, Debug)]
pub struct Interval {
    low: u64,
    width: u64,
    expected: u64,
}

impl Interval {
    pub fn all(expected: u64) -> Interval {
        Interval { low: 0, width: 1 << 63, expected }
    }

    /// From a sample that has one value in every `stride`.
    pub fn around_median(sample: &mut [u64], stride: u64) -> Interval {
        let (middle, reach) =
            (sample.len() / 2, (STANDARD_ERRORS * (sample.len() as f64).sqrt() / 2.0) as usize + 1);
        if reach >= middle {
            return Interval::all((2 * sample.len() as u64 + 8) * stride);
        }
        let low = *sample.select_nth_unstable(middle - reach).1;
        let high = *sample.select_nth_unstable(middle + reach).1;
        Interval { low, width: high - low + 1, expected: 3 * reach as u64 * stride }
    }

    /// How many numbers a probe must hold to finish in one pass.
    pub fn cost(&self) -> u64 {
        self.width.min(self.expected)
    }
}

/// What one pass gathers of one interval.
#[derive(Clone, Debug)]
pub struct Probe {
    interval: Interval,
    /// With a shift, `listed` is emptied into `counts`, whose slots are that wide.
    shift: Option<u32>,
    listed: Vec<u64>,
    counts: Vec<u64>,
    below: u64,
    inside: u64,
    /// The least value beyond the interval, as an offset from its end.
    above: u64,
}

/// The index of the count that holds the value of this rank.
fn locate(counts: &[u64], rank: u64) -> Option<usize> {
    let mut seen = 0;
    counts.iter().position(|&count| {
        seen += count;
        seen > rank
    })
}

impl Probe {
    /// A probe that holds about `budget` numbers at most.
    pub fn new(interval: Interval, budget: u64) -> Probe {
        let Interval { width, expected, .. } = interval;
        let shift = (expected > budget.min(width))
            .then(|| width.div_ceil(budget).next_power_of_two().ilog2());
        let slots = shift.map_or(0, |shift| width.div_ceil(1 << shift));
        Probe {
            interval,
            shift,
            listed: Vec::new(),
            counts: vec![0; slots as usize],
            below: 0,
            inside: 0,
            above: u64::MAX,
        }
    }

    #[inline(always)]
    pub fn add(&mut self, value: u64) {
        let Interval { low, width, .. } = self.interval;
        let offset = value.wrapping_sub(low);
        self.below += u64::from(value < low);
        // Values below or inside the interval wrap to more than any value above it.
        if offset.wrapping_sub(width) < self.above {
            self.above = offset.wrapping_sub(width);
        }
        if offset < width {
            self.keep(offset);
        }
    }

    #[inline]
    fn keep(&mut self, offset: u64) {
        self.inside += 1;
        if self.shift.is_some() || self.inside <= self.interval.expected {
            self.listed.push(offset);
        }
        if self.listed.len() == AT_A_TIME {
            self.count_listed();
        }
    }

    fn count_listed(&mut self) {
        if let Some(shift) = self.shift {
            self.listed.drain(..).for_each(|offset| self.counts[(offset >> shift) as usize] += 1);
        }
    }

    pub fn merge(&mut self, other: Probe) {
        (self.below, self.inside) = (self.below + other.below, self.inside + other.inside);
        self.above = self.above.min(other.above);
        self.counts.iter_mut().zip(other.counts).for_each(|(a, b)| *a += b);
        self.listed.extend(other.listed);
    }

    /// The median of `count` values from `min` to `max`, or else the interval to look in next.
    pub fn finish(&mut self, count: u64, min: u64, max: u64) -> Result<f64, Interval> {
        let Interval { low, width, .. } = self.interval;
        let between = |low: u64, end: u64, expected| Interval {
            low: low.max(min),
            width: end.min(max + 1) - low.max(min),
            expected,
        };
        let rank = ((count - 1) / 2)
            .checked_sub(self.below)
            .ok_or_else(|| between(min, low, self.below))?;
        if rank >= self.inside {
            return Err(between(low + width, max + 1, count - self.below - self.inside));
        }
        self.count_listed();
        match self.shift {
            None if self.listed.len() as u64 == self.inside => {}
            None => return Err(between(low, low + width, self.inside)),
            Some(0) => {}
            Some(shift) => {
                let slot = locate(&self.counts, rank).unwrap_or(0);
                let first = low + ((slot as u64) << shift);
                return Err(between(first, first + (1 << shift), self.counts[slot]));
            }
        }
        let mut value = |rank: u64| {
            let offset = match self.shift {
                None => {
                    (rank < self.inside).then(|| *self.listed.select_nth_unstable(rank as usize).1)
                }
                Some(_) => locate(&self.counts, rank).map(|slot| slot as u64),
            };
            low.wrapping_add(offset.unwrap_or(width.wrapping_add(self.above))) as f64
        };
        Ok((value(rank) + value(rank + u64::from(count.is_multiple_of(2)))) / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_sorting_whatever_the_sample() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let (base, spread) = (rng.u64(..1 << 62) >> rng.u32(..63), 1 << rng.u32(..62));
            let mut values: Vec<u64> =
                (0..rng.usize(1..200)).map(|_| base + rng.u64(..spread)).collect();
            values.sort();
            let (count, budget) = (values.len(), rng.u64(2..40));
            let mut interval =
                Interval::around_median(&mut values[rng.usize(..count)..].to_vec(), 1);
            let found = loop {
                let (mut left, mut right) =
                    (Probe::new(interval, budget), Probe::new(interval, budget));
                for &value in &values {
                    let probe = if rng.bool() { &mut left } else { &mut right };
                    probe.add(value);
                }
                left.merge(right);
                match left.finish(count as u64, values[0], values[count - 1]) {
                    Ok(median) => break median,
                    Err(narrower) => interval = narrower,
                }
            };
            assert_eq!(found, (values[(count - 1) / 2] as f64 + values[count / 2] as f64) / 2.0);
        }
    }
}
