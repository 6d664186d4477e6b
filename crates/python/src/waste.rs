//! `gpuscope._core.waste`.

use gpuscope_core::analysis::memory::waste::{self, Search};
use pyo3::prelude::*;

use crate::arrow_out::PyFrame;
use crate::trace::PyTrace;

#[pyfunction]
fn findings(
    py: Python<'_>,
    trace: &PyTrace,
    thresholds: Vec<(String, f64)>,
    layer: Option<&str>,
    stretch_bytes: usize,
    by_object: bool,
) -> PyResult<PyFrame> {
    let search = Search { thresholds: &thresholds, layer, stretch_bytes };
    trace.frame(py, |trace| waste::findings(trace, &search, by_object))
}

#[pyfunction]
fn needed(
    py: Python<'_>,
    trace: &PyTrace,
    thresholds: Vec<(String, f64)>,
    layer: Option<&str>,
    stretch_bytes: usize,
) -> PyResult<PyFrame> {
    let search = Search { thresholds: &thresholds, layer, stretch_bytes };
    trace.frame(py, |trace| waste::needed(trace, &search))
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
