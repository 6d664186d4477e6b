//! The mean of a Gaussian that is confined to a box, by expectation propagation.
//!
//! The mode would pin every poorly known power to a bound. The mean does not.

use std::f64::consts::{PI, SQRT_2};

use super::matrix::{Matrix, add_scaled};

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
pub fn mean(mut mean: Vec<f64>, mut covariance: Matrix, ceilings: &[f64]) -> Vec<f64> {
    // Each bound is stood in for by a Gaussian factor: a precision, and that times a mean.
    let mut factors = vec![(0.0, 0.0); mean.len()];
    for _ in 0..MOST_SWEEPS {
        let mut largest_move: f64 = 0.0;
        for (index, factor) in factors.iter_mut().enumerate() {
            let variance = covariance[index][index];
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
            let column = covariance[index].to_vec();
            add_scaled(&mut mean, step, &column);
            covariance.add_outer(-more_precision / divisor, &column);
            *factor = new;
            largest_move = largest_move.max((step * variance / deviation).abs());
        }
        if largest_move < 0.01 {
            break;
        }
    }
    mean.iter().zip(ceilings).map(|(value, &ceiling)| value.max(0.0).min(ceiling)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_summing_over_a_grid() {
        let mut covariance = Matrix::zeros(2);
        covariance.add_outer(1.0, &[3.0, -2.5]);
        covariance.add_outer(1.0, &[0.5, 1.0]);
        let (centre, ceilings, precision) = ([-1.0, 4.5], [6.0, 5.0], covariance.inverse());
        let (mut mass, mut sums) = (0.0, [0.0; 2]);
        for cell in 0..300 * 300 {
            let steps = [cell / 300, cell % 300];
            let point = [0, 1].map(|axis| (f64::from(steps[axis]) + 0.5) / 300.0 * ceilings[axis]);
            let offset = [point[0] - centre[0], point[1] - centre[1]];
            let weight = (-precision.quadratic(&offset) / 2.0).exp();
            mass += weight;
            add_scaled(&mut sums, weight, &point);
        }
        for (found, sum) in mean(centre.to_vec(), covariance, &ceilings).into_iter().zip(sums) {
            assert!((found - sum / mass).abs() < 0.03, "{found} against {}", sum / mass);
        }
    }

    #[test]
    fn a_mean_far_outside_ends_just_inside() {
        let mut covariance = Matrix::zeros(1);
        covariance[0][0] = 1.0;
        assert!((mean(vec![-50.0], covariance.clone(), &[10.0])[0] - 0.02).abs() < 1e-3);
        assert!((mean(vec![60.0], covariance, &[10.0])[0] - 9.98).abs() < 1e-3);
    }
}
