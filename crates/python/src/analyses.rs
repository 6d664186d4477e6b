//! Every analysis that gives a frame, by the name that Python asks for.

use gpuscope_core::analysis::time::{self, batches, summary};
use gpuscope_core::analysis::waste::{self, Search};
use gpuscope_core::analysis::{self, energy, host, memory, operators, predict, ranks};
use gpuscope_core::{Trace, Window, export, model, view};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arrow_out::PyFrame;
use crate::trace::PyTrace;

type Layer<'a> = Option<&'a str>;
type Rates = Vec<(String, Option<u32>, energy::PeakShares)>;

macro_rules! analyses {
    ($trace:ident; $($cached:literal: { $($name:ident($($argument:ident: $type:ty),*) => $body:expr;)* })*) => {
        pub fn run(trace: &PyTrace, name: &str, arguments: &Bound<'_, PyTuple>) -> PyResult<PyFrame> {
            let key = format!("{name}{}", arguments.repr()?);
            let given: Vec<_> = arguments.iter().collect();
            match name {
                $($(stringify!($name) => {
                    let [$($argument),*] = &given[..] else {
                        return Err(PyKeyError::new_err(key));
                    };
                    $(let $argument: $type = $argument.extract()?;)*
                    trace.frame(arguments.py(), |$trace: &Trace| match $cached {
                        true => $trace.cached_frame(&key, || $body),
                        false => $body,
                    })
                })*)*
                _ => Err(PyKeyError::new_err(key)),
            }
        }
    };
}

analyses! {
    trace;
    // Results that depend only on the trace and on the arguments are cached.
    true: {
        step_counts() => model::step_counts(trace);
        iterations() => time::iterations(trace);
        step_summary() => time::step_summary(trace);
        step_breakdown() => time::step_breakdown(trace);
        unsteady_kernels() => time::unsteady_kernels(trace);
        kernel_summary() => summary::kernels(trace);
        api_summary() => summary::api_calls(trace);
        copy_summary() => summary::copies(trace);
        range_summary() => time::range_summary(trace);
        gpu_time(steady: bool) => time::gpu_time(trace, steady);
        idle_causes(steady: bool) => time::idle_causes(trace, steady);
        launch_bound() => time::launch_bound(trace);
        launch_delays() => time::launch_delays(trace);
        host_copies() => time::host_copies(trace);
        surrounded_kernels() => time::surrounded_kernels(trace);
        batches(edges: batches::Edges) => batches::batches(trace, &edges);
        range_batches(edges: batches::Edges) => batches::range_batches(trace, &edges);

        operator_launches(always: bool) => operators::operator_launches(trace, always);

        host_stalls() => host::host_stalls(trace);
        host_places() => host::host_places(trace);
        idle_stacks() => host::idle_stacks(trace);
        slow_steps() => host::slow_steps(trace);

        what_if(scenarios: Vec<Vec<predict::Edit>>) => predict::what_if(trace, &scenarios);
        critical_path(time: Option<i64>) => predict::critical_path(trace, time);

        rank_waits() => ranks::waits(trace);
        stragglers(by_collective: bool) => ranks::stragglers(trace, by_collective);
        rank_steps() => ranks::rank_steps(trace);
        communicator_summary(by_size: bool) => ranks::communicator_summary(trace, by_size);
        wait_chain(rank: i64, device: Option<i64>, least_ns: i64) =>
            ranks::wait_chain(trace, rank, device, least_ns);
        pipeline_stages() => ranks::pipeline_stages(trace);

        memory_summary(layer: Layer) => memory::summary(trace, layer);
        memory_at(time: Option<i64>, layer: Layer) => memory::memory_at(trace, time, layer);
        memory_by_call_site(time: Option<i64>, layer: Layer) => memory::by_call_site(trace, time, layer);
        memory_ledger(time: Option<i64>, layer: Layer) => memory::ledger(trace, time, layer);
        memory_map(time: Option<i64>, layer: Layer) => memory::address_map(trace, time, layer);
        memory_timeline(buckets: i64, layer: Layer) => memory::timeline(trace, buckets, layer);
        fragmentation(buckets: i64, layer: Layer) => memory::fragmentation(trace, buckets, layer);
        memory_growth(layer: Layer) => memory::growth(trace, layer);
        memory_by_stack() => memory::by_stack(trace);
        range_memory() => memory::by_range_name(trace);
        replay(settings: Option<&str>, capacity: Option<i64>, layer: Layer) =>
            memory::replay(trace, settings, capacity, layer);
        memory_advice(capacity: Option<i64>, layer: Layer) => memory::advise(trace, capacity, layer);
        explain_oom(capacity: Option<i64>, layer: Layer) => memory::explain_oom(trace, capacity, layer);

        memory_waste(thresholds: Vec<(String, f64)>, layer: Layer, window_bytes: usize, by_object: bool) =>
            waste::findings(trace, &Search { thresholds: &thresholds, layer, window_bytes }, by_object);
        memory_needed(thresholds: Vec<(String, f64)>, layer: Layer, window_bytes: usize) =>
            waste::needed(trace, &Search { thresholds: &thresholds, layer, window_bytes });
        memory_heatmap(address: i64, time: i64, buckets: i64, steps: i64, layer: Layer) =>
            waste::heatmap(trace, address, time, buckets, steps, layer);

        kernel_energy(rates: Rates) => energy::kernel_energy(trace, &rates);
        energy_summary(rates: Rates) => energy::energy_summary(trace, &rates);
        range_energy(rates: Rates) => energy::range_energy(trace, &rates);
        group_energy(rates: Rates, all: energy::ClassTimes, groups: Vec<energy::ClassTimes>) =>
            energy::group_energy(trace, &rates, &all, &groups);
        sensor_summary() => energy::sensor_summary(trace);
        power_timeline(buckets: usize) => energy::power_timeline(trace, buckets);

        duration_histogram() => view::duration_histogram(trace);
        launch_shapes() => view::launch_shapes(trace);
    }
    false: {
        diagnostics(complete: bool) =>
            if complete { analysis::diagnostics(trace) } else { trace.diagnostics_so_far() };
        events_before_window() => memory::events_before_window(trace);
        range_times() => time::range_times(trace);
        coverage() => model::coverage(trace);
        call_sites() => memory::call_sites(trace);
        stack_phases() => memory::stack_phases(trace);
        time_stacks() => export::time_stacks(trace);
        timeline(buckets: i64, start: Option<i64>, end: Option<i64>, table: Option<&str>) =>
            view::timeline(trace, buckets, Window::new(start, end), table);
        find_event(text: &str, time: i64, backward: bool, exact: bool) =>
            view::find_event(trace, text, time, backward, exact);
    }
}
