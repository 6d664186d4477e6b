//! `gpuscope._core.view`.

use gpuscope_core::Window;
use gpuscope_core::view::{self, Direction};
use pyo3::prelude::*;

use crate::arrow_out::PyFrame;
use crate::trace::PyTrace;

#[pyfunction]
fn timeline(
    py: Python<'_>,
    trace: &PyTrace,
    buckets: i64,
    start_ns: Option<i64>,
    end_ns: Option<i64>,
    table: Option<&str>,
) -> PyResult<PyFrame> {
    trace.frame(py, |trace| view::timeline(trace, buckets, Window::new(start_ns, end_ns), table))
}

#[pyfunction]
fn find_event(
    py: Python<'_>,
    trace: &PyTrace,
    text: &str,
    time_ns: i64,
    backward: bool,
    exact: bool,
) -> PyResult<PyFrame> {
    let direction = if backward { Direction::Backward } else { Direction::Forward };
    let sought = if exact { view::Sought::Name(text) } else { view::Sought::Part(text) };
    trace.frame(py, |trace| view::find_event(trace, sought, time_ns, direction))
}

#[pyfunction]
fn duration_histogram(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, view::duration_histogram)
}

#[pyfunction]
fn launch_shapes(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, view::launch_shapes)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(timeline, module)?)?;
    module.add_function(wrap_pyfunction!(find_event, module)?)?;
    module.add_function(wrap_pyfunction!(duration_histogram, module)?)?;
    module.add_function(wrap_pyfunction!(launch_shapes, module)?)
}
