//! Opening files.

use std::path::PathBuf;

use gpuscope_core::Control;
use gpuscope_core::import::{self, Input, Options};
use pyo3::prelude::*;

use crate::run::{run, to_python};
use crate::trace::{PyPart, PyTrace};

#[derive(FromPyObject)]
pub enum PyInput<'py> {
    Part(PyRef<'py, PyPart>),
    /// A path, its name in messages, and whether it may be skipped.
    File(PathBuf, PathBuf, bool),
}

/// Opens files of any known format, and parts that are open already, as one trace.
#[pyfunction]
pub fn load(
    py: Python<'_>,
    inputs: Vec<PyInput<'_>>,
    timezone: Option<&str>,
    interval_ms: Option<f64>,
) -> PyResult<PyTrace> {
    let options = Options::new(timezone, interval_ms).map_err(to_python)?;
    let convert = |input| match input {
        PyInput::Part(part) => Input::Part(part.0.clone().into()),
        PyInput::File(path, name, optional) => Input::File { path, name, optional },
    };
    let inputs = inputs.into_iter().map(convert).collect();
    let control = Control::default();
    run(py, &control, || import::load(inputs, &options, &control)).map(PyTrace::from)
}

/// If a file is a report that only NVIDIA's tools read, puts it in `folder` for them.
#[pyfunction]
pub fn stage_report(
    py: Python<'_>,
    path: PathBuf,
    name: PathBuf,
    folder: PathBuf,
) -> PyResult<PathBuf> {
    let control = Control::default();
    run(py, &control, || import::stage_report(&path, &name, &folder, &control))
}

/// Whether a file is such a report.
#[pyfunction]
pub fn is_report(py: Python<'_>, path: PathBuf) -> bool {
    py.detach(|| import::is_report(&path))
}

/// Whether a file starts as a record of a process does.
#[pyfunction]
pub fn is_trace(py: Python<'_>, path: PathBuf) -> bool {
    py.detach(|| import::is_trace(&path))
}

/// Why compressed content of this size is refused, if it is.
#[pyfunction]
pub fn too_expanded(stored_bytes: u64, content_bytes: u64) -> Option<String> {
    import::check_expansion(stored_bytes, content_bytes).err().map(|error| error.to_string())
}

/// The import of a file that has not changed since, if the cache has it.
#[pyfunction]
pub fn recall(py: Python<'_>, path: PathBuf) -> PyResult<Option<PyPart>> {
    let control = Control::default();
    run(py, &control, || Ok(import::recall(&path, &control).map(PyPart)))
}
