//! Perfetto draws a thread's slices as a stack, and garbles those that overlap without nesting.
//! Kernels on one stream and NVTX ranges can do that, so such a slice moves to a lane of its own.

const MAX_LANES: usize = 64;

/// For each lane of one thread or stream, the ends of its open slices, outermost first.
#[derive(Default)]
pub struct Lanes(Vec<Vec<i64>>);

impl Lanes {
    /// The first lane in which a slice nests. Slices must come in the order of their starts.
    pub fn place(&mut self, start_ns: i64, end_ns: i64) -> usize {
        let nests = |open: &mut Vec<i64>| {
            while open.pop_if(|end| *end <= start_ns).is_some() {}
            open.last().is_none_or(|&end| end_ns <= end)
        };
        let lane = self.0.iter_mut().position(nests).unwrap_or(self.0.len().min(MAX_LANES - 1));
        if lane == self.0.len() {
            self.0.push(Vec::new());
        }
        self.0[lane].push(end_ns);
        lane
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_slices_of_a_lane_cross() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut slices: Vec<(i64, i64)> = (0..400)
            .map(|_| random.i64(0..2000))
            .map(|start| (start, start + start % 53))
            .collect();
        slices.sort_unstable();
        let mut lanes = Lanes::default();
        let placed: Vec<_> =
            slices.iter().map(|&(start, end)| (lanes.place(start, end), start, end)).collect();
        assert!(placed.iter().any(|slice| slice.0 > 0));
        for a in &placed {
            assert!(!placed.iter().any(|b| a.0 == b.0 && a.1 < b.1 && b.1 < a.2 && a.2 < b.2));
        }
    }
}
