//! `gpuscope._core.stalls`.

use gpuscope_core::analysis::{gpu_time, idle, transfers};
use pyo3::prelude::*;

use crate::arrow_out::PyFrame;
use crate::trace::PyTrace;

#[pyfunction]
fn idle_causes(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, idle::idle_causes)
}

#[pyfunction]
fn launch_bound(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, idle::launch_bound)
}

#[pyfunction]
fn launch_delays(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, idle::launch_delays)
}

#[pyfunction]
fn host_copies(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, transfers::host_copies)
}

#[pyfunction]
fn surrounded_kernels(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, transfers::surrounded_kernels)
}

#[pyfunction]
fn is_communication(name: &str) -> bool {
    gpu_time::is_communication(name)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(is_communication, module)?)?;
    module.add_function(wrap_pyfunction!(idle_causes, module)?)?;
    module.add_function(wrap_pyfunction!(launch_bound, module)?)?;
    module.add_function(wrap_pyfunction!(launch_delays, module)?)?;
    module.add_function(wrap_pyfunction!(host_copies, module)?)?;
    module.add_function(wrap_pyfunction!(surrounded_kernels, module)?)
}
