//! The energy of any choice of work, with its 95% interval.

use nalgebra::{DMatrix, DVector};

use super::attribution::BoardEnergy;
use super::fit::{Fit, IDLE};

pub(super) const Z_95: f64 = 1.96;
/// The relative deviation that no amount of readings removes: a kernel's power depends a little
/// on its neighbours, its data and the temperature, and the sensor is not quite linear.
const MODEL_ERROR: f64 = 0.03;
/// The same for energy from bins that were not measured.
const UNMEASURED_ERROR: f64 = 0.25;
/// `resolved` means that the readings hold an estimate within this part of itself.
const RESOLVED: f64 = 0.25;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub joules: f64,
    pub low_j: f64,
    pub high_j: f64,
    pub above_idle_j: f64,
    /// Half the interval under a prior that has only the bounds.
    flat_margin_j: f64,
    /// The part of `joules` whose FLOPs and bytes are known.
    from_work_j: f64,
}

impl Estimate {
    pub fn resolved(&self) -> bool {
        let margin = (self.high_j - self.joules).max(self.joules - self.low_j);
        self.joules > 0.0 && margin.max(self.flat_margin_j) <= RESOLVED * self.joules
    }

    /// What the estimate mostly rests on.
    pub fn basis(&self) -> String {
        match () {
            _ if self.resolved() => "readings",
            _ if self.from_work_j > self.joules / 2.0 => "work",
            _ => "time",
        }
        .into()
    }

    /// Boards that run the same job make the same errors, so their intervals add in full.
    pub fn plus(mut self, other: Estimate) -> Estimate {
        self.joules += other.joules;
        self.low_j += other.low_j;
        self.high_j += other.high_j;
        self.above_idle_j += other.above_idle_j;
        self.flat_margin_j += other.flat_margin_j;
        self.from_work_j += other.from_work_j;
        self
    }
}

/// Some of a board's work: positions among its entries, each with the part that is meant.
pub(super) type WorkSubset = [(usize, f64)];

/// The variance of a weighted sum. Most weights are zero.
fn variance_of(weights: &DVector<f64>, covariance: &DMatrix<f64>) -> f64 {
    let used = weights.iter().enumerate().filter(|(_, weight)| **weight != 0.0);
    used.map(|(at, weight)| weight * covariance.column(at).dot(weights)).sum()
}

impl BoardEnergy {
    /// How many joules the chosen work gains for each watt of each column of the fit.
    pub fn sensitivity(&self, fit: &Fit, subset: &WorkSubset) -> DVector<f64> {
        let mut seconds = DVector::zeros(fit.covariance.nrows());
        for &(index, part) in subset {
            let (entry, place) = (&self.entries[index], fit.class_columns[index]);
            seconds[IDLE] += part * entry.share;
            seconds[place.column] += part * place.scale * entry.seconds;
        }
        seconds
    }

    /// The variance that comes from not knowing how the classes in one column divide its energy.
    fn pooled_variance(&self, fit: &Fit, subset: &WorkSubset) -> f64 {
        let own =
            |index: usize| fit.class_columns[index].own_deviation * self.entries[index].seconds;
        // The sizes of one name are next to each other, and err together.
        let name = |&(index, _): &(usize, f64)| self.entries[index].class.name;
        let names = subset.chunk_by(|a, b| name(a) == name(b));
        let deviation =
            |sizes: &WorkSubset| sizes.iter().map(|&(at, part)| part * own(at)).sum::<f64>();
        names.map(|sizes| deviation(sizes).powi(2)).sum()
    }

    /// Gives `None` if the board has no fit. `subset` is in the order of the entries.
    pub fn estimate(&self, subset: &WorkSubset) -> Option<Estimate> {
        let fit = self.fit.as_ref()?;
        let sum = |of: fn(&super::attribution::ClassEnergy) -> f64| -> f64 {
            subset.iter().map(|&(index, part)| part * of(&self.entries[index])).sum()
        };
        let (joules, sensitivity) = (sum(|entry| entry.joules), self.sensitivity(fit, subset));
        // The column's sum is in the fit already, so the whole of it has no variance of its own.
        let pooled = self.pooled_variance(fit, subset);
        let pooled = pooled * (1.0 - pooled / self.pool_variance.max(f64::MIN_POSITIVE)).max(0.0);
        let model =
            (MODEL_ERROR * joules).hypot(UNMEASURED_ERROR * sum(|entry| entry.unmeasured_j));
        let margin = |variance: f64| Z_95 * (variance.max(0.0) + model * model).sqrt();
        let half = margin(variance_of(&sensitivity, &fit.covariance) + pooled);
        let shared =
            subset.iter().filter(|(index, _)| fit.class_columns[*index].own_deviation > 0.0);
        let shared_s: f64 = shared.map(|&(index, part)| part * self.entries[index].seconds).sum();
        let unknown = if pooled > 0.0 { 0.3 * fit.ceiling_w * shared_s } else { 0.0 };
        let idle_low = fit.idle_w - Z_95 * fit.covariance[(IDLE, IDLE)].sqrt();
        let floor = (idle_low * sensitivity[IDLE]).min(joules) * (1.0 - Z_95 * MODEL_ERROR);
        let ceiling = (fit.ceiling_w * sum(|entry| entry.seconds)).max(joules + Z_95 * model);
        let from_work = subset.iter().filter(|(index, _)| fit.class_columns[*index].from_work);
        Some(Estimate {
            from_work_j: from_work.map(|&(index, part)| part * self.entries[index].joules).sum(),
            joules,
            low_j: (joules - half).max(floor).max(0.0),
            high_j: (joules + half).min(ceiling),
            above_idle_j: sum(|entry| entry.above_idle_j),
            flat_margin_j: margin(
                variance_of(&sensitivity, &fit.flat_covariance) + unknown * unknown,
            ),
        })
    }

    /// Attaches the fit, which estimates need.
    pub fn with_fit(self, fit: Fit) -> BoardEnergy {
        let all: Vec<_> = (0..self.entries.len()).map(|index| (index, 1.0)).collect();
        BoardEnergy { pool_variance: self.pooled_variance(&fit, &all), fit: Some(fit), ..self }
    }
}
