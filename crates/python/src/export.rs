//! `gpuscope._core.export`.

use std::path::PathBuf;

use gpuscope_core::export;
use pyo3::prelude::*;

use crate::arrow_out::PyFrame;
use crate::trace::PyTrace;

#[pyfunction]
fn write_perfetto(py: Python<'_>, trace: &PyTrace, path: PathBuf, objects: bool) -> PyResult<()> {
    trace.run(py, |trace| export::write_perfetto(trace, &path, objects))
}

#[pyfunction]
fn time_stacks(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, export::time_stacks)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(write_perfetto, module)?)?;
    module.add_function(wrap_pyfunction!(time_stacks, module)?)
}
