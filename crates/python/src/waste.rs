//! `gpuscope._core.waste`.

use gpuscope_core::analysis::memory::waste;
use pyo3::prelude::*;

use crate::arrow_out::PyFrame;
use crate::trace::PyTrace;

#[pyfunction]
fn findings(
    py: Python<'_>,
    trace: &PyTrace,
    thresholds: Vec<(String, f64)>,
    by_object: bool,
    layer: Option<&str>,
) -> PyResult<PyFrame> {
    trace.frame(py, |trace| waste::findings(trace, &thresholds, by_object, layer))
}

#[pyfunction]
fn needed(
    py: Python<'_>,
    trace: &PyTrace,
    thresholds: Vec<(String, f64)>,
    layer: Option<&str>,
) -> PyResult<PyFrame> {
    trace.frame(py, |trace| waste::needed(trace, &thresholds, layer))
}

#[pyfunction]
fn heatmap(
    py: Python<'_>,
    trace: &PyTrace,
    address: i64,
    time_ns: i64,
    buckets: i64,
    steps: i64,
    layer: Option<&str>,
) -> PyResult<PyFrame> {
    trace.frame(py, |trace| waste::heatmap(trace, address, time_ns, buckets, steps, layer))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(findings, module)?)?;
    module.add_function(wrap_pyfunction!(needed, module)?)?;
    module.add_function(wrap_pyfunction!(heatmap, module)?)
}
