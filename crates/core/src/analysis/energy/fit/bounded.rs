//! The mean of a Gaussian that is confined to a box, by expectation propagation.
//!
//! The mode would pin every poorly known power to a bound. The mean does not.

use std::f64::consts::{PI, SQRT_2};

use nalgebra::{DMatrix, DVector};

const MOST_SWEEPS: usize = 12;
/// Further than this many deviations out, a normal tail is as good as exponential.
const FAR: f64 = 12.0;

/// The mean and variance of a standard normal between two bounds.
fn truncated(low: f64, high: f64) -> (f64, f64) {
    if low + high < 0.0 {
        let (mean, variance) = truncated(-high, -low);
        return (-mean, variance);
    }
    let width = high - low;
    if low > FAR || width < 1e-3 {
        let reach = (1.0 / low.abs()).min(width / 2.0);
        return (low + reach, (reach * reach).min(width * width / 12.0));
    }
    let density = |x: f64| (-x * x / 2.0).exp() / (2.0 * PI).sqrt();
    let mass = (libm::erfc(low / SQRT_2) - libm::erfc(high / SQRT_2)) / 2.0;
    let mean = (density(low) - density(high)) / mass;
    (mean, 1.0 + (low * density(low) - high * density(high)) / mass - mean * mean)
}

/// The mean within `0..=ceilings[i]`, given the mean and covariance with no bounds.
pub fn mean(
    mut mean: DVector<f64>,
    mut covariance: DMatrix<f64>,
    ceilings: &[f64],
) -> DVector<f64> {
    // Each bound is stood in for by a Gaussian factor: a precision, and that times a mean.
    let mut factors = vec![(0.0, 0.0); mean.len()];
    for _ in 0..MOST_SWEEPS {
        let mut largest_move: f64 = 0.0;
        for (index, factor) in factors.iter_mut().enumerate() {
            let variance = covariance[(index, index)];
            let precision = 1.0 / variance - factor.0;
            if !(precision.is_finite() && precision > 0.0) {
                continue;
            }
            let centre = (mean[index] / variance - factor.1) / precision;
            let deviation = precision.sqrt().recip();
            let (shift, ratio) =
                truncated(-centre / deviation, (ceilings[index] - centre) / deviation);
            let wanted = precision / ratio.clamp(1e-6, 1.0);
            let new =
                (wanted - precision, (centre + shift * deviation) * wanted - centre * precision);
            let (more_precision, more_shift) = (new.0 - factor.0, new.1 - factor.1);
            let divisor = 1.0 + more_precision * variance;
            let step = (more_shift - more_precision * mean[index]) / divisor;
            let column = covariance.column(index).into_owned();
            mean.axpy(step, &column, 1.0);
            covariance.ger(-more_precision / divisor, &column, &column, 1.0);
            *factor = new;
            largest_move = largest_move.max((step * variance / deviation).abs());
        }
        if largest_move < 0.01 {
            break;
        }
    }
    mean.map_with_location(|index, _, value| value.max(0.0).min(ceilings[index]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_summing_over_a_grid() {
        let covariance = DMatrix::from_row_slice(2, 2, &[9.25, -7.0, -7.0, 7.25]);
        let precision = super::super::regression::inverse(covariance.clone());
        let (centre, ceilings) = (DVector::from_vec(vec![-1.0, 4.5]), [6.0, 5.0]);
        let (mut mass, mut sums) = (0.0, DVector::zeros(2));
        for cell in 0..300 * 300 {
            let steps = [cell / 300, cell % 300];
            let point = DVector::from_fn(2, |axis, _| {
                (f64::from(steps[axis]) + 0.5) / 300.0 * ceilings[axis]
            });
            let offset = &point - &centre;
            let weight = (-offset.dot(&(&precision * &offset)) / 2.0).exp();
            mass += weight;
            sums += weight * point;
        }
        assert!((mean(centre, covariance, &ceilings) - sums / mass).amax() < 0.03);
    }

    #[test]
    fn a_mean_far_outside_ends_just_inside() {
        let of = |centre| mean(DVector::repeat(1, centre), DMatrix::identity(1, 1), &[10.0])[0];
        assert!((of(-50.0) - 0.02).abs() < 1e-3);
        assert!((of(60.0) - 9.98).abs() < 1e-3);
    }
}
