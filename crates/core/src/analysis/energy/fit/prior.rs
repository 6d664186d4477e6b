//! The Gaussian prior on each class's power: a line in its rates of work, and a deviation from it.
//!
//! The line's coefficients are uncertain too, which makes the powers of like kernels correlated.
//! So readings that pin down any kernel, or any phase of a step, correct the line for all of them.

use nalgebra::{DMatrix, DVector};

use super::super::expected::{Deviation, Expected};
use super::super::overlap::WorkClass;
use super::super::usage::Usage;
use super::regression::{Solution, inverse};

/// The classes that ran longest get a power each. The rest share one.
const MOST_COLUMNS: usize = 190;
/// The columns of the idle power, and of the classes that share one.
pub const IDLE: usize = 0;
const POOL: usize = 1;

/// Relative deviations: of the line's unit, of each of its slopes, and of a kernel that overlaps.
const OF_UNIT: f64 = 0.6;
const OF_SLOPE: f64 = 0.3;
const OF_OVERLAP: f64 = 0.4;
/// One size of a name deviates from the others by this part of the name's own deviation.
const OF_SIZE: f64 = 0.32;
/// As parts of the room between idle and the ceiling: the deviation of a kernel about which
/// nothing is known, and that of a prior that has only the bounds.
const UNKNOWN: f64 = 0.31;
const BOUNDS_ALONE: f64 = 0.4;
/// The assumed deviations count as so many kernels against those that the readings show.
const ASSUMED_KERNELS: f64 = 3.0;

/// How a class's power above idle follows from the fitted ones.
#[derive(Clone, Copy, Debug)]
pub struct ClassColumn {
    pub column: usize,
    pub scale: f64,
    /// How far a class that shares its column may lie from the rest, in watts.
    pub own_deviation: f64,
    pub from_work: bool,
}

/// Rough power levels, from quantiles of the readings.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    pub idle_w: f64,
    pub idle_deviation: f64,
    /// No kernel draws more, not even for microseconds.
    pub ceiling_w: f64,
    /// Energy above idle during all the work.
    pub dynamic_j: f64,
}

pub struct Prior {
    pub class_columns: Vec<ClassColumn>,
    pub mean: DVector<f64>,
    pub ceilings: Vec<f64>,
    pub precision: DMatrix<f64>,
    /// The precision of a prior that has only the bounds.
    pub flat_precision: DMatrix<f64>,
    pub covariance: DMatrix<f64>,
    /// The part of `covariance` that is the scatter about the line.
    scatter: DMatrix<f64>,
}

impl Prior {
    pub fn new(classes: &[(WorkClass, Usage)], expected: &[Expected], levels: Levels) -> Prior {
        let room = levels.ceiling_w - levels.idle_w;
        let seconds: Vec<f64> = classes.iter().map(|(_, usage)| usage.seconds()).collect();
        let over_time = |indices: &[usize], of: &dyn Fn(usize) -> f64| -> f64 {
            indices.iter().map(|&index| seconds[index] * of(index)).sum::<f64>().max(1e-12)
        };
        let mut longest: Vec<usize> = (0..classes.len()).collect();
        longest.sort_by(|&a, &b| seconds[b].total_cmp(&seconds[a]));
        let power = |index: usize| expected[index].power();
        let unit_w =
            (levels.dynamic_j / over_time(&longest, &power)).clamp(0.04 * room, 0.6 * room);
        let deviation_w = |index: usize| match expected[index].deviation {
            Deviation::OfLine(units) => units * unit_w,
            Deviation::OfUnknown(part) => part * UNKNOWN * room,
        };

        let rest = longest.split_off(longest.len().min(MOST_COLUMNS));
        let pooled = |index: usize| ClassColumn {
            column: POOL,
            scale: power(index),
            own_deviation: deviation_w(index) * OF_SIZE.hypot(1.0),
            from_work: expected[index].from_work,
        };
        let mut class_columns: Vec<_> = (0..classes.len()).map(pooled).collect();
        let size = POOL + 1 + longest.len();
        let columns = || (POOL + 1..).zip(longest.iter().copied());
        let mut mean = DVector::zeros(size);
        let mut slopes = DMatrix::zeros(size, expected.first().map_or(0, |it| it.terms.len() - 1));
        let [mut covariance, mut scatter] = [(); 2].map(|()| DMatrix::zeros(size, size));
        for (a, index) in columns() {
            class_columns[index] =
                ClassColumn { column: a, scale: 1.0, own_deviation: 0.0, ..pooled(index) };
            mean[a] = unit_w * power(index);
            for (at, term) in expected[index].terms[1..].iter().enumerate() {
                slopes[(a, at)] = OF_SLOPE * unit_w * term;
            }
            let class = classes[index].0;
            let about_line =
                |index: usize| matches!(expected[index].deviation, Deviation::OfLine(_));
            for (b, other) in columns().filter(|&(_, other)| classes[other].0.name == class.name) {
                let own = if a == b { 1.0 + OF_SIZE * OF_SIZE } else { 1.0 };
                covariance[(a, b)] = own * deviation_w(index) * deviation_w(other);
                if about_line(index) && about_line(other) {
                    scatter[(a, b)] = covariance[(a, b)];
                }
            }
            if class != class.alone() {
                covariance[(a, a)] += (OF_OVERLAP * mean[a]).powi(2);
            }
        }
        mean[POOL] = unit_w;
        covariance[(POOL, POOL)] = (over_time(&rest, &deviation_w) / over_time(&rest, &power))
            .clamp(OF_SLOPE * unit_w, UNKNOWN * room)
            .powi(2);
        covariance += &slopes * slopes.transpose() + OF_UNIT * OF_UNIT * &mean * mean.transpose();
        (mean[IDLE], covariance[(IDLE, IDLE)]) = (levels.idle_w, levels.idle_deviation.powi(2));

        let mut flat_precision = DMatrix::identity(size, size) * (BOUNDS_ALONE * room).powi(-2);
        flat_precision[(IDLE, IDLE)] = (BOUNDS_ALONE * levels.ceiling_w).powi(-2);
        let (precision, ceilings) = (inverse(covariance.clone()), vec![room; size]);
        Prior { class_columns, mean, ceilings, precision, flat_precision, covariance, scatter }
    }

    /// Widens the scatter about the line if the readings show more of it, and says whether they
    /// do. This is MacKay's update of the evidence for a variance.
    pub fn widen(&mut self, solution: &Solution) -> bool {
        let pull = &self.precision * (&solution.unbounded - &self.mean);
        let learned = &self.precision - &self.precision * &solution.covariance * &self.precision;
        let (seen, kernels) = (pull.dot(&(&self.scatter * &pull)), learned.dot(&self.scatter));
        let factor = (ASSUMED_KERNELS + seen) / (ASSUMED_KERNELS + kernels);
        if factor.is_nan() || factor < 1.2 {
            return false;
        }
        self.covariance += &self.scatter * (factor - 1.0);
        self.scatter *= factor;
        self.class_columns.iter_mut().for_each(|place| place.own_deviation *= factor.sqrt());
        self.precision = inverse(self.covariance.clone());
        true
    }

    /// Each class's power above idle, given the power of each column.
    pub fn by_class(&self, powers: &DVector<f64>) -> Vec<f64> {
        self.class_columns.iter().map(|place| place.scale * powers[place.column]).collect()
    }
}
