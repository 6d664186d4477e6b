import csv
import io
import sys

import pytest
from polars.testing import assert_frame_equal

import gpuscope


def rows(trace, *columns):
    return trace.counters.select(columns).collect().rows()


def test_the_details_page(sample, write, warnings_of):
    trace = gpuscope.load(write(sample("details.csv")))
    assert rows(trace, "launch", "name", "section", "metric", "value", "unit", "text") == [
        (0, "scale(float *, int)", "Speed", "Duration", 680_190, "ns", None),
        (0, "scale(float *, int)", "Speed", "Elapsed Cycles", 799_220, "cycle", None),
        (0, "scale(float *, int)", "Speed", "Memory Throughput", 35.48, "%", None),
        (1, "relu(float*)", "Memory", "Memory Throughput", 1563.25e9, "byte/s", None),
        (1, "relu(float*)", "Memory", "Hit Rate", None, None, "n/a"),
    ]
    assert trace.devices.select("compute_major", "compute_minor").collect().rows() == [(8, 6)]
    assert warnings_of(trace) == {}


def test_an_old_raw_page_in_german(sample, write):
    assert rows(gpuscope.load(write(sample("raw.csv"))), "launch", "metric", "value", "unit")[
        :5
    ] == [
        (0, "device__attribute_display_name", None, None),
        (0, "dram__bytes_read.sum", 537_407_488, "byte"),
        (0, "gpu__time_duration.sum", 680_192, "ns"),
        (0, "sm__cycles_elapsed.avg.per_second", 1.41e9, "hz"),
        (1, "device__attribute_display_name", None, None),
    ]


def test_a_spreadsheet_changes_nothing(sample, write):
    table = [row for row in csv.reader(sample("details.csv").splitlines()[3:]) if len(row) > 1]
    out = io.StringIO()
    writer = csv.writer(out, delimiter=";")
    writer.writerows([["\ufeffMy profile"], [], table[0]])
    for row in table[1:]:
        row[14] = row[14].translate(str.maketrans(",.", ".,"))
        writer.writerows([row, [""] * 18])
    clean = gpuscope.load(write(sample("details.csv"), "clean"))
    assert_frame_equal(gpuscope.load(write(out.getvalue())).counters, clean.counters)


def test_a_number_that_the_file_leaves_ambiguous_is_flagged(write, warnings_of):
    trace = gpuscope.load(
        write('ID,Kernel Name,Metric Name,Metric Unit,Metric Value\n0,k,Duration,ns,"680.192"')
    )
    assert (rows(trace, "value"), warnings_of(trace)) == ([(680_192,)], {"ambiguous-number": 1})


def test_appended_runs_get_launches_of_their_own(sample, write):
    assert sorted(set(rows(gpuscope.load(write(sample("raw.csv") * 2)), "launch"))) == [
        (0,),
        (1,),
        (2,),
        (3,),
    ]


def test_a_cut_row_is_skipped(sample, write, warnings_of):
    text = sample("details.csv")
    trace = gpuscope.load(write(text[: text.index("563.25")]))
    assert (trace.row_counts()["counters"], warnings_of(trace)) == (3, {"bad-row": 1})


STAND_IN = """
from types import SimpleNamespace as New

METRICS = {"device__attribute_device_index": (1, ""), "ratio": (1.125, ""), "time": (2.5, "us")}

def load_report(path):
    if b"damaged" in open(path, "rb").read():
        raise RuntimeError("no such block")
    action = New(
        NameBase_DEMANGLED=1,
        name=lambda base: "k<1, 2>()",
        metric_names=lambda: METRICS,
        metric_by_name=lambda name: metric(*METRICS[name]),
    )
    one = New(num_actions=lambda: 1, action_by_idx=lambda _: action)
    return New(num_ranges=lambda: 2, range_by_idx=lambda _: one)

def metric(value, unit):
    return New(value=lambda: value, unit=lambda: unit)
"""


def test_a_report_is_read_through_nvidias_package(write, monkeypatch):
    folder = write(STAND_IN, "packages/ncu_report.py").parent
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    found = rows(gpuscope.load(write(b"NVR\0")), "launch", "name", "device", "value")
    assert found == [
        (launch, "k<1, 2>()", 1, value) for launch in (0, 1) for value in (1, 1.125, 2500)
    ]
    with pytest.raises(gpuscope.ReadError, match="no such block"):
        gpuscope.load(write(b"NVR\0damaged"))


def test_without_that_package_both_remedies_are_named(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "ncu_report", None)
    with pytest.raises(gpuscope.ReadError, match=r"pip install ncu-report.*ncu --import"):
        gpuscope.load(write(b"NVR\0"))


def test_the_table_may_follow_megabytes_of_output(sample, write):
    chatter = '==PROF== Profiling "scale": 0%....50%....100% - 9 passes\n' * 30_000
    assert gpuscope.load(write(chatter + sample("raw.csv"))).row_counts()["counters"] == 8
