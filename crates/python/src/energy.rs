//! `gpuscope._core.energy`.

use gpuscope_core::analysis::{self, energy};
use pyo3::prelude::*;

use crate::arrow_out::PyFrame;
use crate::trace::PyTrace;

#[pyfunction]
fn kernel_energy(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, energy::kernel_energy)
}

#[pyfunction]
fn energy_summary(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, energy::energy_summary)
}

#[pyfunction]
fn range_energy(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, energy::range_energy)
}

#[pyfunction]
fn sensor_summary(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, energy::sensor_summary)
}

#[pyfunction]
fn power_timeline(py: Python<'_>, trace: &PyTrace, buckets: usize) -> PyResult<PyFrame> {
    trace.frame(py, |trace| energy::power_timeline(trace, buckets))
}

#[pyfunction]
fn iterations(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, analysis::iterations::iterations)
}

/// The period of `(seconds, watts)` readings in the order of time, if they have one.
#[pyfunction]
fn period(py: Python<'_>, readings: Vec<(f64, f64)>) -> Option<f64> {
    py.detach(|| Some(analysis::iterations::rhythm(&readings)?.period))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(iterations, module)?)?;
    module.add_function(wrap_pyfunction!(period, module)?)?;
    module.add_function(wrap_pyfunction!(kernel_energy, module)?)?;
    module.add_function(wrap_pyfunction!(energy_summary, module)?)?;
    module.add_function(wrap_pyfunction!(range_energy, module)?)?;
    module.add_function(wrap_pyfunction!(sensor_summary, module)?)?;
    module.add_function(wrap_pyfunction!(power_timeline, module)?)
}
