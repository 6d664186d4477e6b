//! `gpuscope._core.memory`.

use gpuscope_core::analysis::memory::{self, Liveness, RangeMemory};
use pyo3::prelude::*;

use crate::arrow_out::{FrameStream, PyFrame};
use crate::trace::PyTrace;

/// Binds analyses that take a trace, their own arguments and a layer, and give a frame.
macro_rules! analyses {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        $(
            #[pyfunction]
            fn $name(
                py: Python<'_>,
                trace: &PyTrace,
                $($argument: $type,)*
                layer: Option<&str>,
            ) -> PyResult<PyFrame> {
                trace.frame(py, |trace| memory::$name(trace, $($argument,)* layer))
            }
        )*

        fn register_analyses(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $(module.add_function(wrap_pyfunction!($name, module)?)?;)*
            Ok(())
        }
    };
}

analyses! {
    summary();
    memory_at(time_ns: Option<i64>);
    by_call_site(time_ns: Option<i64>);
    ledger(time_ns: Option<i64>);
    address_map(time_ns: Option<i64>);
    timeline(buckets: i64);
    fragmentation(buckets: i64);
    growth();
    replay(settings: Option<&str>, capacity_bytes: Option<i64>);
    advise(capacity_bytes: Option<i64>);
    explain_oom(capacity_bytes: Option<i64>);
}

#[pyfunction]
fn liveness(
    py: Python<'_>,
    trace: &PyTrace,
    columns: Vec<String>,
    layer: Option<&str>,
) -> PyResult<FrameStream> {
    trace.stream(py, |trace| Liveness::new(trace, layer, |name| columns.iter().any(|c| c == name)))
}

#[pyfunction]
fn by_range(py: Python<'_>, trace: &PyTrace, layer: Option<&str>) -> PyResult<FrameStream> {
    trace.stream(py, |trace| RangeMemory::new(trace, layer))
}

#[pyfunction]
fn by_range_name(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, memory::by_range_name)
}

#[pyfunction]
fn call_sites(py: Python<'_>, trace: &PyTrace) -> PyResult<PyFrame> {
    trace.frame(py, memory::call_sites)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(liveness, module)?)?;
    module.add_function(wrap_pyfunction!(by_range, module)?)?;
    module.add_function(wrap_pyfunction!(by_range_name, module)?)?;
    module.add_function(wrap_pyfunction!(call_sites, module)?)?;

    register_analyses(module)
}
