//! The Gaussian prior on each class's power.

use gpuscope_format::word;
use nalgebra::{DMatrix, DVector};

use super::super::fit_windows::GridFills;
use super::super::overlap::WorkClass;
use super::super::usage::Usage;
use super::regression::inverse;

/// The classes that ran longest get a power each. The rest share one.
const MOST_COLUMNS: usize = 190;
/// The columns of the idle power, and of the classes that share one.
pub const IDLE: usize = 0;
const POOL: usize = 1;

/// Deviations, as parts of the room between idle and the ceiling: of all kernels together,
/// of a name, and of one size of a name.
const COMMON: f64 = 0.3;
const OF_NAME: f64 = 0.31;
const OF_CLASS: f64 = 0.1;
/// The deviation of a prior that has only the bounds.
const BOUNDS_ALONE: f64 = 0.4;
/// A launch spends about this long starting and draining, with the GPU half empty.
const RAMP_S: f64 = 2e-6;

/// How a class's power above idle follows from the fitted ones.
#[derive(Clone, Copy, Debug)]
pub struct ClassColumn {
    pub column: usize,
    pub scale: f64,
    /// How far a class that shares its column may lie from the rest, in watts.
    pub own_deviation: f64,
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
}

/// The power expected of a class, as a part of a full-size kernel's, and how wrong that may be.
fn activity(class: WorkClass, usage: &Usage, fills: &GridFills) -> (f64, f64) {
    if !class.is_kernel() {
        let on_device = [word::D2D, word::SET].contains(&class.name);
        return if on_device { (0.7, 1.0) } else { (0.1, 0.3) };
    }
    let seconds = usage.seconds();
    let fill = fills.get(&(class.name, class.size())).copied().unwrap_or(1.0);
    let steady = seconds / (seconds + RAMP_S * usage.count.max(1) as f64);
    // Kernels that overlap may add their powers, or take turns on the SMs: expect between.
    let room = if seconds > 0.0 { (usage.share() / seconds).sqrt() } else { 1.0 };
    ((fill * steady * room).max(0.01), (0.15 + fill).min(1.0))
}

impl Prior {
    pub fn new(classes: &[(WorkClass, Usage)], fills: &GridFills, levels: Levels) -> Prior {
        let room = levels.ceiling_w - levels.idle_w;
        let seconds: Vec<f64> = classes.iter().map(|(_, usage)| usage.seconds()).collect();
        let activities: Vec<_> =
            classes.iter().map(|(c, usage)| activity(*c, usage, fills)).collect();
        let full_seconds: f64 = seconds.iter().zip(&activities).map(|(s, a)| s * a.0).sum();
        let typical = (levels.dynamic_j / full_seconds.max(1e-12)).clamp(0.05 * room, 0.7 * room);

        let mut longest: Vec<usize> = (0..classes.len()).collect();
        longest.sort_by(|&a, &b| seconds[b].total_cmp(&seconds[a]));
        longest.truncate(MOST_COLUMNS);
        let pooled = |&(scale, uncertainty): &(f64, f64)| ClassColumn {
            column: POOL,
            scale,
            own_deviation: OF_NAME.hypot(OF_CLASS) * uncertainty * room,
        };
        let mut class_columns: Vec<_> = activities.iter().map(pooled).collect();
        let mut columns = vec![None, None];
        for &index in &longest {
            class_columns[index] =
                ClassColumn { column: columns.len(), scale: 1.0, own_deviation: 0.0 };
            columns.push(Some(index));
        }

        let size = columns.len();
        let (mut covariance, mut flat_precision) =
            (DMatrix::zeros(size, size), DMatrix::zeros(size, size));
        let of = |column: usize| columns[column].map_or((1.0, 1.0), |index| activities[index]);
        let class = |column: usize| columns[column].map(|index| classes[index].0);
        for a in POOL..size {
            for b in POOL..size {
                let mut sum = COMMON * COMMON * of(a).0 * of(b).0;
                if class(a).map(|class| class.name) == class(b).map(|class| class.name) {
                    sum += OF_NAME * OF_NAME * of(a).1 * of(b).1;
                }
                covariance[(a, b)] = sum * room * room;
            }
            let overlapping = class(a).is_some_and(|class| class != class.alone());
            let own = OF_CLASS * if overlapping { 2.0 } else { 1.0 };
            covariance[(a, a)] += (own * of(a).1 * room).powi(2);
            flat_precision[(a, a)] = (BOUNDS_ALONE * room).powi(-2);
        }
        covariance[(IDLE, IDLE)] = levels.idle_deviation.powi(2);
        flat_precision[(IDLE, IDLE)] = (BOUNDS_ALONE * levels.ceiling_w).powi(-2);
        let mut mean = DVector::from_fn(size, |column, _| typical * of(column).0);
        mean[IDLE] = levels.idle_w;
        let precision = inverse(covariance);
        Prior { class_columns, mean, ceilings: vec![room; size], precision, flat_precision }
    }

    /// Each class's power above idle, given the power of each column.
    pub fn by_class(&self, powers: &DVector<f64>) -> Vec<f64> {
        self.class_columns.iter().map(|place| place.scale * powers[place.column]).collect()
    }
}
