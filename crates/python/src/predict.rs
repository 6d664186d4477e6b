//! The parts of a prediction of memory that take no single trace.

use gpuscope_core::analysis::predict::{self, Allocation};
use pyo3::prelude::*;

use crate::run::to_python;

#[pyfunction]
pub fn align(
    py: Python<'_>,
    large: Vec<Allocation>,
    small: Vec<Allocation>,
    ratio: f64,
) -> Vec<Option<usize>> {
    py.detach(|| predict::align(&large, &small, ratio))
}

#[pyfunction]
pub fn replay_allocations(
    requests: Vec<(u64, i64, i64)>,
    events: Vec<Option<usize>>,
    settings: &str,
    lenient: bool,
    cap: Option<u64>,
) -> PyResult<Option<(u64, u64, usize)>> {
    predict::replay_allocations(&requests, &events, settings, lenient, cap).map_err(to_python)
}
