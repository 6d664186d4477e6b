//! The readings of one sensor over time.

/// So many, evenly spread, show a sensor's usual interval.
const ENOUGH_INTERVALS: usize = 1 << 16;

/// Converts between a trace's nanoseconds and seconds since an origin, which floats hold exactly
/// enough.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimeOrigin(pub i64);

impl TimeOrigin {
    #[inline]
    pub fn seconds(self, time_ns: i64) -> f64 {
        time_ns.saturating_sub(self.0) as f64 / 1e9
    }

    pub fn nanoseconds(self, seconds: f64) -> i64 {
        self.0.saturating_add((seconds * 1e9).round() as i64)
    }
}

/// Points of seconds and value, in the order of time.
#[derive(Clone, Debug, Default)]
pub(crate) struct Series(pub Vec<(f64, f64)>);

/// The lowest, mean and highest value over some time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MinMeanMax {
    pub min: f64,
    pub mean: f64,
    pub max: f64,
}

/// The value that a share `q` of the values lie below, or `None` if there are none.
pub(crate) fn quantile(values: impl IntoIterator<Item = f64>, q: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    let index = (values.len().checked_sub(1)? as f64 * q).round() as usize;
    Some(*values.select_nth_unstable_by(index, f64::total_cmp).1)
}

impl Series {
    pub fn span(&self) -> Option<(f64, f64)> {
        Some((self.0.first()?.0, self.0.last()?.0))
    }

    pub fn seconds(&self) -> f64 {
        self.span().map_or(0.0, |(first, last)| last - first)
    }

    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|point| point.1)
    }

    /// The usual time between points.
    pub fn interval(&self) -> Option<f64> {
        let pairs = self.0.windows(2).step_by(1 + self.0.len() / ENOUGH_INTERVALS);
        quantile(pairs.map(|pair| pair[1].0 - pair[0].0), 0.5)
    }

    /// The points from `from` to `to`, both included.
    pub fn between(&self, from: f64, to: f64) -> &[(f64, f64)] {
        let rest = &self.0[self.0.partition_point(|point| point.0 < from)..];
        &rest[..rest.partition_point(|point| point.0 <= to)]
    }

    /// The latest value at `time`.
    pub fn held(&self, time: f64) -> Option<f64> {
        Some(self.0[self.0.partition_point(|point| point.0 <= time).checked_sub(1)?].1)
    }

    /// The value on the line through the points, level beyond the ends. There must be a point.
    pub fn at(&self, time: f64) -> f64 {
        match self.0.partition_point(|point| point.0 <= time) {
            0 => self.0[0].1,
            next if next == self.0.len() => self.0[next - 1].1,
            next => {
                let ((t0, v0), (t1, v1)) = (self.0[next - 1], self.0[next]);
                v0 + (v1 - v0) * (time - t0) / (t1 - t0)
            }
        }
    }

    /// The area under the line through the points. There must be a point.
    pub fn integral(&self, from: f64, to: f64) -> f64 {
        let mut last = (from, self.at(from));
        let mut area = 0.0;
        for &point in self.between(from, to).iter().chain(&[(to, self.at(to))]) {
            area += (point.0 - last.0) * (point.1 + last.1) / 2.0;
            last = point;
        }
        area
    }

    /// The spread of a value that keeps its level until the next point, as a clock does.
    pub fn spread_held(&self, from: f64, to: f64) -> Option<MinMeanMax> {
        let before = self.held(from).map(|value| (from, value));
        let points: Vec<_> = before.iter().chain(self.between(from, to)).copied().collect();
        let (start, first) = *points.first()?;
        let ends = points[1..].iter().map(|point| point.0).chain([to]);
        let area: f64 = points.iter().zip(ends).map(|(point, end)| point.1 * (end - point.0)).sum();
        let mean = if to > start { area / (to - start) } else { first };
        Some(MinMeanMax::around(mean, &points))
    }
}

impl MinMeanMax {
    pub fn around(mean: f64, points: &[(f64, f64)]) -> MinMeanMax {
        let values = || points.iter().map(|point| point.1);
        MinMeanMax { min: values().fold(mean, f64::min), mean, max: values().fold(mean, f64::max) }
    }
}
