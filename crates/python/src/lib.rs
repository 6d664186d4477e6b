//! `gpuscope._core`: PyO3 and Arrow conversions, and no logic.

mod abort;
mod analyses;
mod arrow_in;
mod arrow_out;
mod import;
mod predict;
mod run;
mod trace;

use std::num::NonZero;

use gpuscope_core::model::Category;
use gpuscope_core::{analysis, cache, threads};
use gpuscope_format::{Kind, schema};
use pyo3::prelude::*;
use pyo3::types::PyString;

/// Each column's name, kind, and whether a row must have it.
type Columns = Vec<(&'static str, String, bool)>;

/// The tables and their columns.
#[pyfunction]
fn tables() -> Vec<(&'static str, Columns)> {
    let kind = |kind: Kind| format!("{kind:?}").to_lowercase();
    let describe = |table: &gpuscope_format::Table| {
        table.columns.iter().map(|c| (c.name, kind(c.kind), c.required)).collect()
    };
    schema::ALL.iter().map(|table| (table.name, describe(table))).collect()
}

#[pyfunction]
fn set_threads(count: NonZero<usize>) {
    threads::set(count.into());
}

/// How many CPUs this process may use, by its affinity and its cgroup's quota.
#[pyfunction]
fn available_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[pyfunction]
fn enable_cache(build: &str, least_ms: u64) {
    cache::enable(build, least_ms);
}

#[pyfunction]
fn category(kernel: &str) -> String {
    Category::of_kernel(kernel).name()
}

/// The period of `(seconds, watts)` readings in the order of time, if they have one.
#[pyfunction]
fn period(py: Python<'_>, readings: Vec<(f64, f64)>) -> Option<f64> {
    py.detach(|| Some(analysis::energy::power_period(&readings)?.period))
}

/// `text` with each password, token and key masked.
#[pyfunction]
fn mask_secrets(text: &Bound<'_, PyString>) -> String {
    gpuscope_format::mask_secrets(&text.to_string_lossy()).into()
}

#[pymodule]
mod _core {
    #[pymodule_export]
    const DEBUG_BUILD: bool = cfg!(debug_assertions);
    #[pymodule_export]
    use super::{
        abort::exit_on_abort,
        arrow_in::Builder,
        arrow_out::{FrameStream, PyFrame},
        available_cpus, category, enable_cache,
        import::{is_report, is_trace, load, recall, stage_report, too_expanded},
        mask_secrets, period,
        predict::{align, replay_allocations},
        set_threads, tables,
        trace::{PyPart, PyTrace},
    };
}
