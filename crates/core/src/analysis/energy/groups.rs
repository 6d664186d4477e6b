//! Gathers kernels that cannot be told apart into groups whose energy is known.

use nalgebra::DMatrix;

use super::estimate::Z_95;

/// A group stops growing once the fit holds its energy within this part of itself.
const TIGHT: f64 = 0.1;
/// Errors that cancel at least this well belong to kernels that come together.
const ANTICORRELATED: f64 = -0.5;

struct Groups {
    members: Vec<Vec<usize>>,
    joules: Vec<f64>,
    covariance: DMatrix<f64>,
    /// Whether a group has a member that is not resolved.
    unresolved: Vec<bool>,
}

impl Groups {
    fn alive(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&group| !self.members[group].is_empty())
    }

    fn loose(&self, group: usize) -> bool {
        self.unresolved[group]
            && Z_95 * self.covariance[(group, group)].sqrt() > TIGHT * self.joules[group]
    }

    fn correlation(&self, a: usize, b: usize) -> f64 {
        let product = self.covariance[(a, a)] * self.covariance[(b, b)];
        self.covariance[(a, b)] / product.sqrt().max(f64::MIN_POSITIVE)
    }

    fn merge(&mut self, into: usize, from: usize) {
        let moved = std::mem::take(&mut self.members[from]);
        self.members[into].extend(moved);
        self.joules[into] += self.joules[from];
        for other in 0..self.members.len() {
            self.covariance[(into, other)] += self.covariance[(from, other)];
        }
        for other in 0..self.members.len() {
            self.covariance[(other, into)] += self.covariance[(other, from)];
        }
    }

    /// The loose group and the partner whose errors cancel best.
    fn closest_pair(&self) -> Option<(usize, usize)> {
        let loose = self.alive().filter(|&group| self.loose(group));
        let pairs = loose.flat_map(|a| self.alive().map(move |b| (self.correlation(a, b), a, b)));
        let closest = pairs.min_by(|a, b| a.0.total_cmp(&b.0))?;
        (closest.0 < ANTICORRELATED).then_some((closest.1, closest.2))
    }
}

/// Groups of items, given each one's energy, whether it is resolved, and their covariance.
pub(super) fn gather(
    joules: Vec<f64>,
    resolved: &[bool],
    covariance: DMatrix<f64>,
) -> Vec<Vec<usize>> {
    let members = (0..joules.len()).map(|item| vec![item]).collect();
    let unresolved = resolved.iter().map(|resolved| !resolved).collect();
    let mut groups = Groups { members, joules, covariance, unresolved };
    while let Some((a, b)) = groups.closest_pair() {
        groups.merge(a, b);
    }
    // In a steady loop no two kernels are anticorrelated: only the sum of them all is known.
    let loose: Vec<usize> = groups.alive().filter(|&group| groups.loose(group)).collect();
    if let Some((&rest, others)) = loose.split_first() {
        others.iter().for_each(|&other| groups.merge(rest, other));
        while groups.loose(rest) {
            let variance = &groups.covariance;
            let change =
                |other: usize| (2.0 * variance[(rest, other)] + variance[(other, other)], other);
            match groups.alive().map(change).min_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((change, other)) if change < -0.05 * variance[(rest, rest)] => {
                    groups.merge(rest, other)
                }
                _ => break,
            }
        }
    }
    groups.members.into_iter().filter(|members| !members.is_empty()).collect()
}
