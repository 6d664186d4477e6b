//! Nsight Compute's CSV: the details page, a row per metric, and the raw page, a column per metric.

mod units;

use std::collections::BTreeMap;
use std::io::{self, Read};

use gpuscope_format::schema::{counters, devices};

use super::source::Source;
use super::text::number::{Locale, integer};
use super::text::table::{Row, Table, simplified};
use super::text::{BAD_ROW, GUESSED_NUMBER};
use crate::Sink;
use crate::diagnostics::{Diagnostic, Diagnostics};

const RULES: Diagnostic = Diagnostic::info(
    "not-imported",
    "the advice of Nsight Compute's rules is not a metric, and was left out",
);
const NO_UNITS: Diagnostic = Diagnostic::warning(
    "no-units",
    "the row of units is missing, so values are as the file has them",
);
const NO_METRICS: Diagnostic = Diagnostic::warning("no-events", "the table holds no metrics");

/// How much a row looks like the header.
pub fn score(cells: &[String]) -> usize {
    let has = |name| cells.iter().any(|cell| simplified(cell) == name);
    usize::from(has("kernelname") && (has("id") || has("metricvalue")))
}

pub fn import(source: &Source, sink: &mut Sink) -> io::Result<()> {
    let mut locale = Locale::default();
    visit(source.preview(), |metric| locale.observe(metric.number()))?;

    let mut gpus: BTreeMap<i64, devices::Row> = BTreeMap::new();
    let mut count = 0;
    let notes = visit(source.text(), |metric| {
        let (unit, exponent) = units::base(metric.unit);
        let number = locale.read(metric.number(), exponent, exponent == 0 && unit != "%");
        let mut optional = |text: &str| (!text.is_empty()).then(|| sink.intern(text));
        let (section, unit) = (optional(metric.section), optional(&unit));
        let text = optional(if number.is_some() { "" } else { metric.value });
        let row = counters::Row {
            launch: metric.launch,
            name: sink.intern(metric.kernel),
            metric: sink.intern(metric.name),
            value: number.map(|number| number.value),
            section,
            unit,
            text,
            device: metric.device,
            correlation: None,
        };
        sink.push(row);
        if let Some(device) = metric.device {
            let gpu = gpus.entry(device).or_insert(devices::Row { device, ..Default::default() });
            describe(gpu, &metric, &row);
        }
        count += 1;
        sink.notes.count(GUESSED_NUMBER, number.is_some_and(|number| number.guessed));
    })?;
    gpus.into_values().for_each(|row| sink.push(row));
    sink.notes.count(NO_METRICS, count == 0);
    sink.notes.merge(notes);
    sink.metadata("source", "ncu");
    Ok(())
}

/// Fills in what a metric says of the GPU itself.
fn describe(gpu: &mut devices::Row, metric: &Metric, row: &counters::Row) {
    if gpu.compute_major.is_none()
        && let Some(capability) = Locale::default().read(metric.capability, 1, false)
    {
        let tenths = capability.value.round() as i64;
        (gpu.compute_major, gpu.compute_minor) = (Some(tenths / 10), Some(tenths % 10));
    }
    let value = row.value.map(|value| value as i64);
    match metric.name.strip_prefix("device__attribute_").unwrap_or(metric.name) {
        "display_name" => gpu.name = row.text,
        "total_memory" => gpu.memory_bytes = value,
        "compute_capability_major" => gpu.compute_major = value,
        "compute_capability_minor" => gpu.compute_minor = value,
        "multiprocessor_count" | "# SMs" => gpu.sm_count = value,
        "max_threads_per_multiprocessor" => gpu.threads_per_sm = value,
        "max_blocks_per_multiprocessor" => gpu.blocks_per_sm = value,
        "max_registers_per_multiprocessor" => gpu.registers_per_sm = value,
        "max_shared_memory_per_multiprocessor" => gpu.shared_memory_per_sm_bytes = value,
        "l2_cache_size" => gpu.l2_bytes = value,
        "max_gpu_frequency_khz" => gpu.max_sm_clock_mhz = value.map(|khz| khz / 1000),
        _ => {}
    }
}

#[derive(Clone, Copy)]
struct Metric<'a> {
    launch: i64,
    kernel: &'a str,
    device: Option<i64>,
    capability: &'a str,
    section: &'a str,
    name: &'a str,
    unit: &'a str,
    value: &'a str,
}

impl Metric<'_> {
    /// The value without the list that `--print-metric-instances` puts after it.
    fn number(&self) -> &str {
        self.value.split_once(" (").map_or(self.value, |(total, _)| total)
    }
}

fn visit(input: impl Read, mut each: impl FnMut(Metric)) -> io::Result<Diagnostics> {
    let no_table = "it is the output of Nsight Compute, but holds no CSV table; run ncu with --csv";
    let mut table = Table::find(input, score)?.ok_or_else(|| super::foreign(no_table))?;
    let column = |name| table.header.iter().position(|title| simplified(title) == name);
    let [id, kernel, device, capability] = ["id", "kernelname", "device", "cc"].map(column);
    let [section, name, unit, value] =
        ["sectionname", "metricname", "metricunit", "metricvalue"].map(column);
    let raw = match (id, name, value) {
        (None, ..) => {
            return Err(io::Error::other("its table has no ID column to tell launches apart"));
        }
        (_, Some(_), Some(_)) => Vec::new(),
        _ => raw_columns(&table.header)?,
    };
    let needed = raw.last().copied().max(value).max(name).unwrap_or(0);
    let retyped = |name: &String| match name.contains(char::is_lowercase) {
        true => name.clone(),
        false => name.to_lowercase(),
    };
    let metrics: Vec<String> = table.header.iter().map(retyped).collect();
    let (mut units, mut notes) = (None::<Row>, Diagnostics::default());
    let (mut repeats, mut first_launch, mut next_launch) = (0, 0i64, 0);
    while let Some(row) = table.next()? {
        if row.cells[0].starts_with("==") {
            continue;
        }
        if !raw.is_empty() && row.cell(id).is_empty() && row.cell(kernel).is_empty() {
            units = Some(row);
            continue;
        }
        let whole =
            row.cells.len() > needed + usize::from(row.torn) && !row.cell(kernel).is_empty();
        let Some(launch) = integer(row.cell(id)).filter(|&id| whole && id >= 0) else {
            notes.count(BAD_ROW, 1);
            continue;
        };
        // Appended runs each count their launches from 0, so later ones are moved past the earlier.
        if std::mem::replace(&mut repeats, table.repeats) != table.repeats && launch == 0 {
            first_launch = next_launch;
        }
        let launch = first_launch.saturating_add(launch);
        next_launch = next_launch.max(launch.saturating_add(1));
        let metric = Metric {
            launch,
            kernel: row.cell(kernel),
            device: integer(row.cell(device)),
            capability: row.cell(capability),
            section: row.cell(section),
            name: row.cell(name),
            unit: row.cell(unit),
            value: row.cell(value),
        };
        match (raw.is_empty(), metric.name.is_empty()) {
            (true, true) => notes.count(RULES, 1),
            (true, false) => each(metric),
            (false, _) => notes.count(NO_UNITS, units.is_none()),
        }
        for &column in &raw {
            let unit = units.as_ref().map_or("", |units| units.cell(Some(column)));
            each(Metric { name: &metrics[column], unit, value: &row.cells[column], ..metric });
        }
    }
    Ok(notes)
}

/// The columns of a raw page that hold metrics. No other column has such a name.
fn raw_columns(header: &[String]) -> io::Result<Vec<usize>> {
    let is_metric = |name: &str| !name.contains(' ') && (name.contains('_') || name.contains('.'));
    let columns: Vec<usize> = (0..header.len()).filter(|&at| is_metric(&header[at])).collect();
    if columns.is_empty() {
        let cause = "its table has neither Metric Name and Metric Value nor a column for each metric; \
                         export it with `ncu --import REPORT --csv --page raw`";
        return Err(io::Error::other(cause));
    }
    Ok(columns)
}
