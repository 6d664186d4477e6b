//! Hands frames to polars through the Arrow C stream interface, without copying numbers.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use arrow_array::builder::make_view;
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, RecordBatchIterator,
    RecordBatchOptions, StringViewArray, new_null_array,
};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow_schema::{DataType, Field, Schema};
use gpuscope_core::{Control, Frame, Result, Strings, Values};
use gpuscope_format::{Kind, NULL, limits};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::run::run;

/// A trace's strings in Arrow's layout. Every string column is views into this one buffer,
/// so a kernel's name is not copied for each launch.
pub struct StringViews {
    views: Vec<u128>,
    text: Buffer,
}

impl StringViews {
    pub fn new(strings: &Strings) -> Self {
        let mut text = Vec::<u8>::new();
        let view = |string: &str| {
            let view = make_view(string.as_bytes(), 0, text.len() as u32);
            text.extend(string.as_bytes());
            view
        };
        StringViews { views: strings.iter().map(view).collect(), text: text.into() }
    }

    fn array(&self, ids: &[i64], nulls: Option<NullBuffer>) -> StringViewArray {
        let views = ids.iter().map(|&id| self.views.get(id as usize).copied().unwrap_or(0));
        // SAFETY: each view is empty, or was made in `new` from a `str` that lies at its offset
        // in `text`, which is buffer 0. The limit on text keeps offsets within 32 bits.
        unsafe {
            StringViewArray::new_unchecked(views.collect(), [self.text.clone()].into(), nulls)
        }
    }
}

/// A column of a chunk that is all null. All such columns share their bytes.
fn null_array(kind: Kind, rows: usize) -> ArrayRef {
    // In the order of `Kind`.
    static NULLS: LazyLock<[ArrayRef; 4]> = LazyLock::new(|| {
        [DataType::Int64, DataType::Float64, DataType::Boolean, DataType::Utf8View]
            .map(|kind| new_null_array(&kind, limits::CHUNK_ROWS))
    });
    NULLS[kind as usize].slice(0, rows)
}

fn to_array(values: Values, rows: usize, strings: &StringViews) -> ArrayRef {
    let (kind, cells) = match values {
        Values::Text(texts) => return Arc::new(StringViewArray::from(texts)),
        Values::Cells(kind, cells) if cells.len() < rows => return null_array(kind, rows),
        Values::Cells(kind, cells) => (kind, cells),
    };
    let bits = |test: fn(i64) -> bool| BooleanBuffer::collect_bool(cells.len(), |i| test(cells[i]));
    // Nearly every column is all null, or has no negative cell and so no null. One pass of vector
    // code tells: NULL is the sign bit alone.
    let first = cells.first().map_or(0, |first| first & NULL);
    let nulls = match (first, cells.iter().fold(0, |any, &cell| any | (cell ^ first))) {
        (0, 0..) => None,
        (NULL, 0) => Some(NullBuffer::new_null(cells.len())),
        _ => Some(NullBuffer::new(bits(|cell| cell != NULL))).filter(|mask| mask.null_count() > 0),
    };
    match kind {
        Kind::Int => Arc::new(Int64Array::new(cells.into(), nulls)),
        Kind::Float => {
            Arc::new(Float64Array::new(ScalarBuffer::from(Buffer::from_vec(cells)), nulls))
        }
        Kind::Bool => Arc::new(BooleanArray::new(bits(|cell| cell != 0), nulls)),
        Kind::Str => Arc::new(strings.array(&cells, nulls)),
    }
}

/// Pass it to `polars.DataFrame`.
#[pyclass(name = "Frame", module = "gpuscope._core", frozen)]
pub struct PyFrame(RecordBatch);

impl PyFrame {
    pub fn new(frame: Frame, strings: &StringViews) -> Self {
        let convert = |(name, values)| {
            let array = to_array(values, frame.rows, strings);
            (Field::new(name, array.data_type().clone(), true), array)
        };
        let (fields, arrays): (Vec<_>, Vec<_>) = frame.columns.into_iter().map(convert).unzip();
        let options = RecordBatchOptions::new().with_row_count(Some(frame.rows));
        let batch = RecordBatch::try_new_with_options(Schema::new(fields).into(), arrays, &options);
        PyFrame(batch.expect("a frame's columns are equally long"))
    }
}

#[pymethods]
impl PyFrame {
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The protocol lets a producer keep its own schema.
        drop(requested_schema);
        let reader = RecordBatchIterator::new([Ok(self.0.clone())], self.0.schema());
        let stream = FFI_ArrowArrayStream::new(Box::new(reader));
        PyCapsule::new_with_value(py, stream, c"arrow_array_stream")
    }
}

/// An iterator over frames, which feeds a LazyFrame.
#[pyclass(module = "gpuscope._core", frozen)]
pub struct FrameStream {
    frames: Mutex<Box<dyn Iterator<Item = Result<PyFrame>> + Send>>,
    control: Control,
}

impl FrameStream {
    pub fn new(
        control: Control,
        frames: impl Iterator<Item = Result<PyFrame>> + Send + 'static,
    ) -> Self {
        FrameStream { frames: Mutex::new(Box::new(frames)), control }
    }
}

#[pymethods]
impl FrameStream {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<PyFrame>> {
        run(py, &self.control, || {
            self.frames.lock().unwrap_or_else(PoisonError::into_inner).next().transpose()
        })
    }
}
