//! The open trace: its selections, tables and outputs.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gpuscope_core::analysis::{memory, ranks};
use gpuscope_core::{Control, Frame, Part, Result, Selection, Trace, Window, export};
use gpuscope_format::Table;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arrow_out::{FrameStream, PyFrame, StringViews};
use crate::run::run;

pub fn table_named(name: &str) -> PyResult<&'static Table> {
    Table::by_name(name).ok_or_else(|| PyKeyError::new_err(name.to_owned()))
}

/// One opened file.
#[pyclass(name = "Part", module = "gpuscope._core", frozen)]
pub struct PyPart(pub Part);

#[pyclass(name = "Trace", module = "gpuscope._core", frozen)]
pub struct PyTrace {
    trace: Trace,
    views: Arc<OnceLock<Arc<StringViews>>>,
}

impl From<Trace> for PyTrace {
    fn from(trace: Trace) -> Self {
        PyTrace { trace, views: Arc::default() }
    }
}

impl PyTrace {
    /// Runs `work` with the GIL released, and with progress and Ctrl-C connected.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Trace) -> Result<T> + Send,
    ) -> PyResult<T> {
        let control = Control::default();
        run(py, &control, || work(&self.trace.with_control(&control)))
    }

    /// Runs an analysis that gives a frame.
    pub fn frame(
        &self,
        py: Python<'_>,
        analyse: impl FnOnce(&Trace) -> Result<Frame> + Send,
    ) -> PyResult<PyFrame> {
        self.run(py, |trace| Ok(PyFrame::new(analyse(trace)?, self.views())))
    }

    /// Starts an analysis that gives a frame at a time.
    pub fn stream<I: Iterator<Item = Result<Frame>> + Send + 'static>(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&Trace) -> Result<I> + Send,
    ) -> PyResult<FrameStream> {
        self.run(py, |trace| {
            let views = self.views().clone();
            let frames = start(trace)?.map(move |frame| Ok(PyFrame::new(frame?, &views)));
            Ok(FrameStream::new(trace.control().clone(), frames))
        })
    }

    fn views(&self) -> &Arc<StringViews> {
        self.views.get_or_init(|| Arc::new(StringViews::new(self.trace.strings())))
    }
}

#[pymethods]
impl PyTrace {
    fn select(
        &self,
        start_ns: Option<i64>,
        end_ns: Option<i64>,
        ranks: Option<Vec<i64>>,
        devices: Option<Vec<i64>>,
    ) -> Self {
        let selection = Selection { window: Window::new(start_ns, end_ns), ranks, devices };
        PyTrace { trace: self.trace.select(selection), views: self.views.clone() }
    }

    fn paths(&self) -> Vec<PathBuf> {
        self.trace.paths().map(PathBuf::from).collect()
    }

    fn label(&self) -> String {
        self.trace.label()
    }

    fn ranks(&self) -> Vec<i64> {
        self.trace.ranks()
    }

    fn span(&self) -> Option<(i64, i64)> {
        self.trace.span()
    }

    fn origin_ns(&self) -> i64 {
        self.trace.whole().span().map_or(0, |(start, _)| start)
    }

    fn damage(&self) -> Vec<String> {
        self.trace.damage()
    }

    fn count(&self, py: Python<'_>, table: &str) -> PyResult<u64> {
        let table = table_named(table)?;
        self.run(py, |trace| trace.scan(table, &[]).count())
    }

    /// The named columns of a table's rows that touch a span of time.
    fn table(
        &self,
        py: Python<'_>,
        table: &str,
        names: Vec<String>,
        start_ns: Option<i64>,
        end_ns: Option<i64>,
    ) -> PyResult<FrameStream> {
        let table = table_named(table)?;
        let columns: Vec<_> = names.iter().filter_map(|name| table.column(name)).collect();
        self.run(py, |trace| {
            let window = trace.window().intersect(Window::new(start_ns, end_ns));
            let views = self.views().clone();
            let frames = trace.scan(table, &columns).window(window).sparse().map(move |batch| {
                let frame = Frame::from_batch(batch, |name| names.iter().any(|n| n == name));
                PyFrame::new(frame, &views)
            });
            Ok(FrameStream::new(trace.control().clone(), frames))
        })
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.run(py, |trace| trace.save(&path))
    }

    fn write_perfetto(&self, py: Python<'_>, path: PathBuf, objects: bool) -> PyResult<()> {
        self.run(py, |trace| export::write_perfetto(trace, &path, objects))
    }

    fn liveness(
        &self,
        py: Python<'_>,
        columns: Vec<String>,
        layer: Option<&str>,
    ) -> PyResult<FrameStream> {
        self.stream(py, |trace| memory::liveness(trace, layer, &columns))
    }

    fn memory_by_range(&self, py: Python<'_>, layer: Option<&str>) -> PyResult<FrameStream> {
        self.stream(py, |trace| memory::by_range(trace, layer))
    }

    fn collectives(&self, py: Python<'_>) -> PyResult<FrameStream> {
        self.stream(py, ranks::collectives)
    }

    fn whole(&self) -> Self {
        PyTrace { trace: self.trace.whole(), views: self.views.clone() }
    }

    fn analyse(&self, name: &str, arguments: &Bound<'_, PyTuple>) -> PyResult<PyFrame> {
        crate::analyses::run(self, name, arguments)
    }
}
