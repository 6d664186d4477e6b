import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope

SECOND = 10**9
START_NS = 1_700_000_000 * SECOND
WATTS = [70.25, 80.5, 210, 330.75, 290.25, 150.5]


def series(trace, sensor="power_average_w", **equal):
    found = trace.sensors.filter(sensor=sensor, **equal)
    return found.select("time_ns", "value").collect().rows()


def smi_series(start_ns):
    return [(start_ns + (n + 1) * SECOND // 2, watts) for n, watts in enumerate(WATTS)]


def test_nvidia_smi(sample, write, warnings_of):
    trace = gpuscope.load(write(sample("smi.csv")))
    assert series(trace) == smi_series(START_NS)
    assert series(trace, "memory_used_bytes")[1][1] == 2**30
    assert len(series(trace, "sm_clock_mhz")) == 5
    assert warnings_of(trace) == {}
    assert "--timezone" in trace.known_diagnostics().filter(code="timezone-assumed")["message"][0]


def european(text):
    return re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(", ", ";"))


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeffPower of run 7\r\n\r\n" + european(text).replace("\n", "\r\n\r\n"),
        lambda text: european(text).replace(";", ", "),
        lambda text: text.replace(", ", "\t").encode("utf-16"),
        lambda text: re.sub(r" (W|MHz|MiB|\[W\]|\[MHz\]|\[MiB\])", "", text).upper(),
        lambda text: text.replace("2023/11/14", "14.11.2023").replace("1980 ", "1\u00a0980\u00a0"),
        lambda text: re.sub(r"2023/11/14 22(:\S+),", r"11/14/2023 10\1 PM,", text),
        lambda text: re.sub(r"2023/11/14 22(:\S+),", r"2023-11-14T23\1+01:00,", text),
        lambda text: "".join(line + line.split(",")[3].join(",\n") for line in text.splitlines()),
    ],
    ids=["spreadsheet", "commas", "powershell", "no units", "dotted", "american", "iso", "twice"],
)
def test_a_saved_log_reads_as_a_clean_one(rewrite, sample, write, warnings_of):
    clean = gpuscope.load(write(sample("smi.csv"), "clean"))
    trace = gpuscope.load(write(rewrite(sample("smi.csv"))))
    assert_frame_equal(trace.sensors, clean.sensors)
    assert warnings_of(trace) == {}


def test_a_log_with_no_header_needs_one_column_in_watts(sample, write):
    body = sample("smi.csv").partition("\n")[2]
    assert series(gpuscope.load(write(re.sub(r"W, \S+ W", "W", body)))) == smi_series(START_NS)
    with pytest.raises(gpuscope.ReadError, match="add a first line"):
        gpuscope.load(write(body))


@pytest.mark.parametrize("end", ["2023/11/14 22:13:21.0", "2023/11/14 22:13:21.000, 1"])
def test_a_cut_last_line_is_no_reading(end, write, warnings_of):
    trace = gpuscope.load(
        write(f"timestamp, power.draw [W]\n2023/11/14 22:13:20.500, 120.50\n{end}")
    )
    assert ([watts for _, watts in series(trace)], warnings_of(trace)) == ([120.5], {"bad-row": 1})


def test_gpus_that_take_turns_are_told_apart(write, warnings_of):
    lines = [
        f"2023/11/14 22:13:20.{n}0{gpu // 2}, {gpu}0{n}.5" for n in range(9) for gpu in (1, 2, 3)
    ]
    trace = gpuscope.load(write("\n".join(["timestamp, power.draw", *lines])))
    assert [watts for _, watts in series(trace, device=1)] == [200.5 + n for n in range(9)]
    assert warnings_of(trace) == {"gpus-assumed": 1}


def test_times_cut_to_the_second_are_spread(sample, write, warnings_of):
    trace = gpuscope.load(write(re.sub(r"\.\d00,", ",", sample("smi.csv"))))
    assert series(trace)[1:] == smi_series(START_NS)[1:]
    assert warnings_of(trace) == {"coarse-timestamps": 4}


@pytest.mark.parametrize("separator", [" ", ", ", ";"])
def test_dmon(separator, sample, write, warnings_of):
    trace = gpuscope.load(
        write(re.sub(r"(?<=\S) +", separator, sample("dmon.txt"))), timezone="UTC-08:00"
    )
    start_ns = START_NS + 8 * 3600 * SECOND
    assert series(trace, device=1) == [(start_ns + n * SECOND, 65 + n) for n in range(3)]
    assert len(series(trace, "sm_utilization_pct", device=1)) == 2
    assert warnings_of(trace) == {}


def test_dmon_with_no_times_says_what_it_assumed(cli, sample, write):
    path = write(re.sub(r"(?m)^(.).{23}", r"\1", sample("dmon.txt")))
    assert series(gpuscope.load(path), device=0) == [(0, 70), (SECOND, 210), (2 * SECOND, 290)]
    assert series(gpuscope.load(path, interval_ms=5000), device=0)[2] == (10 * SECOND, 290)
    assert "--interval-ms" in cli("convert", path, "-o", f"{path}.a").stderr
    assert "warning" not in cli("convert", path, "-o", f"{path}.b", "--interval-ms", 5000).stderr


def test_dcgmi_takes_its_interval_from_the_energy_counter(sample, write, warnings_of):
    trace = gpuscope.load(write(sample("dcgmi.txt")))
    assert series(trace, "energy_j") == [(0, 5000), (100_000_000, 5015), (200_000_000, 5040.025)]
    assert warnings_of(trace) == {"interval-assumed": 1}


def test_dcgmi_piped_through_a_timestamper(sample, write):
    lines = sample("dcgmi.txt").splitlines()
    text = "\n".join(f"2023-11-14 22:13:2{n}.5 {line}" for n, line in enumerate(lines))
    assert series(gpuscope.load(write(text)))[0] == (START_NS + 2_500_000_000, 100)


@pytest.mark.parametrize(
    "text", ["power.draw [W]\n70.5\n80.5\n", "timestamp,power.draw\n13:20.5,70\n13:21.0,80\n"]
)
def test_a_query_with_no_usable_times_needs_the_interval(text, write):
    with pytest.raises(gpuscope.ReadError, match="--interval-ms"):
        gpuscope.load(write(text))
    assert series(gpuscope.load(write(text), interval_ms=0.5))[1][0] == 500_000


@pytest.mark.parametrize(
    "options", [{"timezone": "Mars/Olympus"}, {"interval_ms": 0}, {"interval_ms": "5"}]
)
def test_bad_options_are_refused(options, sample, write):
    with pytest.raises(gpuscope.UsageError):
        gpuscope.load(write(sample("smi.csv")), **options)


@pytest.fixture
def timeline(sample, write):
    return write(sample("kineto.json"), "timeline")


@pytest.mark.parametrize(
    "stamp", ["2023/11/14 22:13", "2023/11/15 03:43", "2023/11/14 14:13", "07:13"]
)
def test_beside_a_trace_the_zone_is_found(stamp, timeline, sample, write, warnings_of):
    trace = gpuscope.load([write(sample("smi.csv").replace("2023/11/14 22:13", stamp)), timeline])
    assert series(trace, rank=3, device=0) == smi_series(START_NS)
    assert (trace.ranks, warnings_of(trace)) == ([3], {})


def test_a_long_log_needs_its_zone(timeline, sample, write):
    log = write(
        sample("smi.csv") + "2023/11/15 00:00:00.500, 0, Test GPU, 1 W, 1 W, 1 MHz, 1 MiB\n"
    )
    with pytest.raises(gpuscope.ReadError, match=r"ambiguous.*UTC, UTC\+01:00.*--timezone"):
        gpuscope.load([timeline, log])
    assert series(gpuscope.load([timeline, log], timezone="UTC"))[:6] == smi_series(START_NS)


def test_the_only_gpu_is_the_traces_whatever_its_number(timeline, sample, write):
    trace = gpuscope.load([timeline, write(sample("smi.csv").replace(", 0, ", ", 5, "))])
    assert len(series(trace, device=0)) == 6


def test_of_two_logs_the_finer_one_counts(timeline, sample, write):
    trace = gpuscope.load([timeline, write(sample("dmon.txt"), "dmon"), write(sample("smi.csv"))])
    assert sorted(series(trace)) == [(START_NS, 70), *smi_series(START_NS)]
    assert [value for _, value in series(trace, "temperature_c")] == [35, 41, 44]


def test_readings_follow_uuids_onto_a_relative_clock(database, write):
    lines = [
        f"2023/11/14 23:13:2{n}.250, GPU-{uuid}, {watts}"
        for n in range(3)
        for uuid, watts in [("BBBB", 2), ("cccc", 9), ("aaaa", 1)]
    ]
    trace = gpuscope.load([database(), write("\n".join(["timestamp, uuid, power.draw", *lines]))])
    found = trace.sensors.filter(pl.col("time_ns") == 1_250_000_000).select(
        "rank", "device", "value"
    )
    assert sorted(found.collect().rows()) == [(0, 0, 1), (1, 1, 2)]


@pytest.mark.parametrize(
    ("name", "why"), [("smi.csv", "do not overlap"), ("dcgmi.txt", "no timestamps")]
)
def test_a_log_that_does_not_fit_is_kept_apart(name, why, timeline, sample, write):
    trace = gpuscope.load([timeline, write(sample(name).replace("2023/", "2021/"))])
    assert set(trace.sensors.collect()["rank"]) == {4}
    assert why in trace.known_diagnostics().filter(code="log-not-aligned")["message"][0]


def test_a_logs_lead_is_not_the_jobs_start_up(sample, write, tmp_path):
    starts = pl.Series([START_NS + n * SECOND // 4 for n in range(2, 12)])
    steps = pl.DataFrame({"start_ns": starts, "end_ns": starts + SECOND // 4, "name": "step"})
    setup = steps.head(1).with_columns(pl.col("start_ns", "end_ns") - SECOND // 2, name=pl.lit("a"))
    kernels = pl.concat([setup, steps]).with_columns(device=0)
    gpuscope.from_frames(kernels=kernels, ranges=steps).save(tmp_path / "job.bin")
    header, first, rest = sample("smi.csv").split("\n", 2)
    log = write("\n".join([header, first.replace("22:13", "22:03"), first, rest]))
    trace = gpuscope.load([tmp_path / "job.bin", log])
    assert series(trace)[0][0] < START_NS - 500 * SECOND
    assert trace.step_summary()["startup_ns"].item() == SECOND // 2
