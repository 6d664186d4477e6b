//! Fits the powers to the readings, with errors that are uneven, correlated and partly systematic.

use nalgebra::{Cholesky, DMatrix, DVector};

use super::super::series::quantile;
use super::bounded;
use super::prior::{IDLE, Prior};

/// An error of this part of the power above idle is allowed to line up with any one pattern in
/// the work. It does not average out, so a mix that hardly varies never seems to tell much.
const SYSTEMATIC: f64 = 0.002;
/// That error is taken to stay the same for at most this many readings.
const SYSTEMATIC_READINGS: f64 = 1000.0;
/// The least relative drift of the power above idle from one block of readings to the next.
const LEAST_DRIFT: f64 = 0.005;
/// Residuals beyond this many deviations count for less.
const OUTLIER: f64 = 2.5;

/// One measurement of power.
pub struct Row {
    pub duties: DVector<f64>,
    pub watts: f64,
    pub noise: Noise,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Noise {
    /// A single reading. Those of one block share a drift. `aliasing` is the response's, or zero
    /// where the times of the ADC's samples are known.
    Reading { block: u32, aliasing: f64 },
    /// The mean over a bin, with this error as a part of the power above idle.
    Mean { relative: f64 },
}

pub struct Solution {
    pub powers: DVector<f64>,
    /// The powers before they are confined to their bounds, and their covariance.
    pub unbounded: DVector<f64>,
    pub covariance: DMatrix<f64>,
    /// The Fisher information of the rows.
    pub information: DMatrix<f64>,
    /// For each row, one over the variance of its noise.
    pub weights: Vec<f64>,
    /// The effective degrees of freedom of the fit.
    freedom: f64,
    /// The root mean square of the readings' residuals.
    pub residual_w: f64,
    /// The deviation of the fitted readings about their median.
    pub explained_w: f64,
}

impl Solution {
    /// Where to start from: the prior alone.
    pub fn unfitted(prior: &Prior) -> Solution {
        let (powers, information) =
            (prior.mean.clone(), DMatrix::zeros(prior.mean.len(), prior.mean.len()));
        Solution {
            unbounded: powers.clone(),
            covariance: prior.covariance.clone(),
            powers,
            information,
            weights: Vec::new(),
            freedom: 0.0,
            residual_w: 0.0,
            explained_w: 0.0,
        }
    }
}

/// A row against the powers found so far.
struct Error<'a> {
    row: &'a Row,
    dynamic: f64,
    residual: f64,
    variance: f64,
}

impl Error<'_> {
    fn is_reading(&self) -> bool {
        matches!(self.row.noise, Noise::Reading { .. })
    }
}

/// The rows with their variances: a floor, plus a part that grows with the load.
fn errors<'a>(rows: &'a [Row], last: &Solution) -> Vec<Error<'a>> {
    let idle = last.powers[IDLE];
    let error = |row: &'a Row| {
        let fitted = row.duties.dot(&last.powers);
        Error {
            row,
            dynamic: (fitted - idle).max(0.0),
            residual: row.watts - fitted,
            variance: 0.0,
        }
    };
    let mut errors: Vec<_> = rows.iter().map(error).collect();
    let readings = || errors.iter().filter(|error| error.is_reading());
    let count = readings().count() as f64;
    let mean_dynamic = (readings().map(|e| e.dynamic).sum::<f64>() / count.max(1.0)).max(1e-3);
    let quiet = readings().filter(|e| e.dynamic < 0.02 * mean_dynamic).map(|e| e.residual.abs());
    let quiet = 1.48 * quantile(quiet, 0.5).unwrap_or(0.0);
    let floor = quiet.max(0.005 * (idle + mean_dynamic)).max(0.01).powi(2);
    // Three readings' worth of a pessimistic guess stand in where there are few.
    let excess: f64 = readings().map(|e| e.residual.powi(2) - floor).sum();
    let guess = 3.0 * (0.2 * mean_dynamic).powi(2);
    let slope = (excess.max(0.0) + guess) / ((count - last.freedom).max(0.0) + 3.0) / mean_dynamic;
    let mut squares = last.powers.map(|watts| watts * watts);
    squares[IDLE] = 0.0;
    for error in &mut errors {
        error.variance = floor
            + match error.row.noise {
                // The slope is that of most readings. A lone burst among them is far noisier, as
                // the ADC may hit or miss it.
                Noise::Reading { aliasing, .. } => (slope * error.dynamic)
                    .max(aliasing * (error.row.duties.dot(&squares) - error.dynamic.powi(2))),
                Noise::Mean { relative } => (relative * error.dynamic).powi(2),
            };
        error.variance *= (error.residual.abs() / error.variance.sqrt() / OUTLIER).max(1.0);
    }
    errors
}

fn blocks<'a, 'b>(errors: &'a [Error<'b>]) -> impl Iterator<Item = &'a [Error<'b>]> {
    errors.chunk_by(|a, b| a.is_reading() && a.row.noise == b.row.noise)
}

/// The variance of the blocks' relative drift, and how much the correlation that is left
/// between neighbouring readings inflates their noise.
fn correlation(errors: &[Error]) -> (f64, f64) {
    let (mut excess, mut total) = (0.0, f64::MIN_POSITIVE);
    let (mut products, mut squares) = (0.0, f64::MIN_POSITIVE);
    for block in blocks(errors).filter(|block| block.len() > 1) {
        let gradient: f64 = block.iter().map(|e| e.dynamic * e.residual / e.variance).sum();
        let curvature: f64 = block.iter().map(|e| e.dynamic * e.dynamic / e.variance).sum();
        let drift = gradient / (curvature + 1.0);
        (excess, total) = (excess + gradient * drift - 1.0, total + curvature);
        let left = |e: &Error| (e.residual - drift * e.dynamic) / e.variance.sqrt();
        products += block.windows(2).map(|pair| left(&pair[0]) * left(&pair[1])).sum::<f64>();
        squares += block.iter().map(|e| left(e).powi(2)).sum::<f64>();
    }
    let next = (products / squares).clamp(0.0, 0.9);
    ((excess / total).clamp(LEAST_DRIFT * LEAST_DRIFT, 1.0), (1.0 + next) / (1.0 - next))
}

/// The inverse of a symmetric positive definite matrix.
pub fn inverse(matrix: DMatrix<f64>) -> DMatrix<f64> {
    // Rounding can take a pivot of a nearly singular matrix below zero.
    let pivot = (1e-13 * matrix.diagonal().amax()).max(f64::MIN_POSITIVE);
    Cholesky::new_with_substitute(matrix, pivot).expect("the substitute is positive").inverse()
}

/// One round: weighs the rows by their errors under the `last` solution, and solves again.
pub fn solve(rows: &[Row], prior: &Prior, last: &Solution) -> Solution {
    let errors = errors(rows, last);
    let (drift, inflation) = correlation(&errors);
    let repeats = (rows.len() as f64).min(SYSTEMATIC_READINGS);
    let size = prior.mean.len();
    let (mut information, mut gradient) = (DMatrix::zeros(size, size), DVector::zeros(size));
    for block in blocks(&errors) {
        // Each row is divided by the deviation of its noise.
        let whitened = |of: &dyn Fn(&Error) -> f64| {
            let variance =
                |e: &Error| e.variance * inflation + repeats * (SYSTEMATIC * e.dynamic).powi(2);
            DVector::from_iterator(block.len(), block.iter().map(|e| of(e) / variance(e).sqrt()))
        };
        let (scales, watts, dynamic) =
            (whitened(&|_| 1.0), whitened(&|e| e.row.watts), whitened(&|e| e.dynamic));
        let duties =
            DMatrix::from_fn(size, block.len(), |at, row| block[row].row.duties[at] * scales[row]);
        information.gemm(1.0, &duties, &duties.transpose(), 1.0);
        // The block's own drift is integrated out.
        let (along, curvature) = (&duties * &dynamic, 1.0 / drift + dynamic.norm_squared());
        information.ger(-1.0 / curvature, &along, &along, 1.0);
        gradient += duties * &watts - along * (dynamic.dot(&watts) / curvature);
    }
    // Information weaker than that of the bounds is more likely an artefact than a fact. This
    // shrinks it towards zero, and leaves strong information almost as it is.
    let fade = &information * inverse(&information + &prior.flat_precision);
    let gradient = &fade * gradient + &prior.precision * &prior.mean;
    let information = fade * information;
    let covariance = inverse(&information + &prior.precision);
    let freedom = covariance.dot(&information);
    let unbounded = &covariance * gradient;
    let powers = bounded::mean(unbounded.clone(), covariance.clone(), &prior.ceilings);
    let readings = || errors.iter().filter(|error| error.is_reading());
    let squares: f64 = readings().map(|e| (e.row.watts - e.row.duties.dot(&powers)).powi(2)).sum();
    let residual_w = (squares / readings().count().max(1) as f64).sqrt();
    let level = |q| quantile(readings().map(|error| error.dynamic), q).unwrap_or(0.0);
    let explained_w = (level(0.75) - level(0.25)) / 1.35;
    let weights = errors.iter().map(|error| error.variance.recip()).collect();
    Solution {
        powers,
        unbounded,
        covariance,
        information,
        weights,
        freedom,
        residual_w,
        explained_w,
    }
}
