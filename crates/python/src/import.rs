//! `gpuscope._core.importing`.

use std::path::PathBuf;

use gpuscope_core::{Control, import};
use pyo3::prelude::*;

use crate::run::run;
use crate::trace::PyPart;

/// Opens one file of any known format.
#[pyfunction]
fn open_file(py: Python<'_>, path: PathBuf) -> PyResult<PyPart> {
    let control = Control::default();
    run(py, &control, || import::open(&path, &control)).map(PyPart::from)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(open_file, module)?)
}
