//! `gpuscope._core`: PyO3 and Arrow conversions, and no logic.

mod arrow_in;
mod arrow_out;
mod energy;
mod export;
mod import;
mod memory;
mod run;
mod stalls;
mod trace;
mod view;
mod waste;

use std::num::NonZero;

use gpuscope_core::{cache, threads};
use gpuscope_format::{Kind, schema};
use pyo3::prelude::*;

/// Each column's name, kind, and whether a row must have it.
type Columns = Vec<(&'static str, &'static str, bool)>;

/// The tables and their columns.
#[pyfunction]
fn tables() -> Vec<(&'static str, Columns)> {
    let kind = |kind| match kind {
        Kind::Int => "int",
        Kind::Float => "float",
        Kind::Bool => "bool",
        Kind::Str => "str",
    };
    let describe = |table: &gpuscope_format::Table| {
        table.columns.iter().map(|c| (c.name, kind(c.kind), c.required)).collect()
    };
    schema::ALL.iter().map(|table| (table.name, describe(table))).collect()
}

#[pyfunction]
fn set_threads(count: NonZero<usize>) {
    threads::set(count.into());
}

#[pyfunction]
fn available_cpus() -> usize {
    threads::available()
}

#[pyfunction]
fn enable_cache(build: &str) {
    cache::enable(build);
}

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("DEBUG_BUILD", cfg!(debug_assertions))?;
    module.add_function(wrap_pyfunction!(tables, module)?)?;
    module.add_function(wrap_pyfunction!(set_threads, module)?)?;
    module.add_function(wrap_pyfunction!(available_cpus, module)?)?;
    module.add_function(wrap_pyfunction!(enable_cache, module)?)?;
    module.add_class::<arrow_in::Builder>()?;
    module.add_class::<arrow_out::PyFrame>()?;
    module.add_class::<arrow_out::FrameStream>()?;
    module.add_class::<trace::PyPart>()?;
    module.add_class::<trace::PyTrace>()?;
    let submodules: &[(&str, Register)] = &[
        ("energy", energy::register),
        ("export", export::register),
        ("importing", import::register),
        ("memory", memory::register),
        ("stalls", stalls::register),
        ("view", view::register),
        ("waste", waste::register),
    ];
    let loaded = module.py().import("sys")?.getattr("modules")?;
    for &(name, register) in submodules {
        let full_name = format!("gpuscope._core.{name}");
        let submodule = PyModule::new(module.py(), &full_name)?;
        register(&submodule)?;
        module.add(name, &submodule)?;
        loaded.set_item(full_name, submodule)?;
    }
    Ok(())
}
