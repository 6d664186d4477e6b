//! The little dense algebra that the fit needs.

use std::ops::{Index, IndexMut};

/// A square matrix. Indexing gives a row.
#[derive(Clone, Debug, Default)]
pub struct Matrix {
    pub size: usize,
    cells: Vec<f64>,
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    // Four sums, so that the compiler may use vector instructions.
    let ((a_fours, a_rest), (b_fours, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut sums = [0.0; 4];
    for (a, b) in a_fours.iter().zip(b_fours) {
        (0..4).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

/// `to += factor * from`
pub fn add_scaled(to: &mut [f64], factor: f64, from: &[f64]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += factor * from);
}

impl Index<usize> for Matrix {
    type Output = [f64];

    fn index(&self, row: usize) -> &[f64] {
        &self.cells[row * self.size..][..self.size]
    }
}

impl IndexMut<usize> for Matrix {
    fn index_mut(&mut self, row: usize) -> &mut [f64] {
        &mut self.cells[row * self.size..][..self.size]
    }
}

impl Matrix {
    pub fn zeros(size: usize) -> Matrix {
        Matrix { size, cells: vec![0.0; size * size] }
    }

    pub fn plus(&self, other: &Matrix) -> Matrix {
        let mut sum = self.clone();
        add_scaled(&mut sum.cells, 1.0, &other.cells);
        sum
    }

    /// `self += factor * vector * vector'`
    pub fn add_outer(&mut self, factor: f64, vector: &[f64]) {
        for (row, &value) in vector.iter().enumerate().filter(|(_, value)| **value != 0.0) {
            add_scaled(&mut self[row], factor * value, vector);
        }
    }

    pub fn times(&self, vector: &[f64]) -> Vec<f64> {
        (0..self.size).map(|row| dot(&self[row], vector)).collect()
    }

    /// `self * other'`
    pub fn times_transposed(&self, other: &Matrix) -> Matrix {
        let cells = (0..self.size).flat_map(|row| other.times(&self[row])).collect();
        Matrix { size: self.size, cells }
    }

    /// `vector' * self * vector`
    pub fn quadratic(&self, vector: &[f64]) -> f64 {
        let used = vector.iter().enumerate().filter(|(_, value)| **value != 0.0);
        used.map(|(row, value)| value * dot(&self[row], vector)).sum()
    }

    /// The trace of the product of two symmetric matrices.
    pub fn trace_with(&self, other: &Matrix) -> f64 {
        dot(&self.cells, &other.cells)
    }

    /// The inverse of a symmetric positive definite matrix, by Cholesky's factors.
    pub fn inverse(&self) -> Matrix {
        let size = self.size;
        let mut lower = Matrix::zeros(size);
        for row in 0..size {
            for column in 0..=row {
                let rest = self[row][column] - dot(&lower[row][..column], &lower[column][..column]);
                lower[row][column] = match row == column {
                    // Rounding can take a pivot of a nearly singular matrix below zero.
                    true => rest.max(self[row][row] * 1e-13).max(f64::MIN_POSITIVE).sqrt(),
                    false => rest / lower[column][column],
                };
            }
        }
        // Row `i` of `solved` is column `i` of the factor's inverse, which is zero above `i`.
        let mut solved = Matrix::zeros(size);
        for unit in 0..size {
            for row in unit..size {
                let known = dot(&lower[row][unit..row], &solved[unit][unit..row]);
                solved[unit][row] = (f64::from(row == unit) - known) / lower[row][row];
            }
        }
        let mut inverse = Matrix::zeros(size);
        for row in 0..size {
            for column in 0..=row {
                let value = dot(&solved[row][row..], &solved[column][row..]);
                (inverse[row][column], inverse[column][row]) = (value, value);
            }
        }
        inverse
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_times_its_inverse_is_the_identity() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut matrix = Matrix::zeros(11);
        for _ in 0..30 {
            matrix.add_outer(1.0, &(0..11).map(|_| random.f64() - 0.5).collect::<Vec<_>>());
        }
        let inverse = matrix.inverse();
        for row in 0..11 {
            for (column, value) in matrix.times(&inverse[row]).into_iter().enumerate() {
                assert!((value - f64::from(row == column)).abs() < 1e-9);
            }
        }
    }
}
