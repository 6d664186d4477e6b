//! Takes polars frames in through the Arrow C stream interface.

use std::path::PathBuf;

use arrow_array::cast::AsArray;
use arrow_array::ffi_stream::RecordBatchStreamReader;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{Array, RecordBatch};
use gpuscope_core::{Control, Result, Sink};
use gpuscope_format::{Batch, Cell, Kind, Table, limits};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::run::{run, to_python};
use crate::trace::PyPart;

/// Builds a part of a trace from frames whose columns already have the schema's types.
#[pyclass(module = "gpuscope._core")]
pub struct Builder(Option<Sink>);

fn cells(sink: &mut Sink, kind: Kind, array: &dyn Array) -> Option<Vec<i64>> {
    Some(match kind {
        Kind::Int => array.as_primitive_opt::<Int64Type>()?.iter().map(Cell::to_cell).collect(),
        Kind::Float => array.as_primitive_opt::<Float64Type>()?.iter().map(Cell::to_cell).collect(),
        Kind::Bool => array.as_boolean_opt()?.iter().map(Cell::to_cell).collect(),
        Kind::Str => {
            let texts = array.as_string_view_opt()?.iter();
            texts.map(|text| text.map(|text| sink.intern(text)).to_cell()).collect()
        }
    })
}

fn push(
    sink: &mut Sink,
    table: &'static Table,
    rank: Option<i64>,
    rows: &RecordBatch,
) -> Result<()> {
    let mut batch = Batch { rows: rows.num_rows(), ..Batch::new(table, rank) };
    for (info, column) in table.columns.iter().zip(&mut batch.columns) {
        if let Some(array) = rows.column_by_name(info.name) {
            let wrong_type =
                format!("{}.{} has the type {}", table.name, info.name, array.data_type());
            *column = cells(sink, info.kind, array).ok_or_else(|| sink.error(wrong_type))?;
        }
    }
    sink.push_batch(batch);
    Ok(())
}

fn finished() -> PyErr {
    PyValueError::new_err("the builder is finished")
}

#[pymethods]
impl Builder {
    #[new]
    fn new(label: PathBuf) -> Self {
        Builder(Some(Sink::new(label)))
    }

    fn push(&mut self, table: &str, rank: Option<i64>, frame: &Bound<'_, PyAny>) -> PyResult<()> {
        let sink = self.0.as_mut().ok_or_else(finished)?;
        let table = crate::trace::table_named(table)?;
        let capsule = frame.call_method0("__arrow_c_stream__")?.cast_into::<PyCapsule>()?;
        let stream = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
        // SAFETY: by the Arrow protocol a capsule of this name holds a valid ArrowArrayStream.
        // `from_raw` moves it out and marks it released, so the capsule does not free it again.
        let reader = unsafe { RecordBatchStreamReader::from_raw(stream.as_ptr().cast()) };
        let batches: Vec<RecordBatch> =
            reader.and_then(Iterator::collect).map_err(|error| to_python(sink.error(error)))?;
        let control = Control::default();
        run(frame.py(), &control, || {
            for batch in &batches {
                for start in (0..batch.num_rows()).step_by(limits::CHUNK_ROWS) {
                    control.check()?;
                    let count = limits::CHUNK_ROWS.min(batch.num_rows() - start);
                    push(sink, table, rank, &batch.slice(start, count))?;
                }
            }
            Ok(())
        })
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<PyPart> {
        let sink = self.0.take().ok_or_else(finished)?;
        run(py, &Control::default(), || sink.finish()).map(PyPart)
    }
}
