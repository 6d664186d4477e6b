"""A program that writes an Nsight Compute report as a table with a row per launch and metric."""

import csv
import importlib
import sys
from collections.abc import Iterator

_HEADER = ["ID", "Kernel Name", "Device", "Metric Name", "Metric Unit", "Metric Value"]


def _rows(path: str) -> Iterator[list[object]]:
    report = importlib.import_module("ncu_report").load_report(path)
    ranges = map(report.range_by_idx, range(report.num_ranges()))
    actions = (each.action_by_idx(n) for each in ranges for n in range(each.num_actions()))
    for launch, action in enumerate(actions):
        kernel = action.name(action.NameBase_DEMANGLED)
        index = action.metric_by_name("device__attribute_device_index")
        device = None if index is None else index.value()
        for name in action.metric_names():
            metric = action.metric_by_name(name)
            yield [launch, kernel, device, name, metric.unit(), metric.value()]


def main(report: str, output: str) -> None:
    empty = True
    with open(output, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(_HEADER)
        for *fields, value in _rows(report):
            # With an exponent, no value can be taken for one with a thousands separator.
            writer.writerow([*fields, f"{value:.17e}" if isinstance(value, float) else value])
            empty = False
    if empty:
        sys.exit("it found no profiled launch")


if __name__ == "__main__":
    main(*sys.argv[1:])
