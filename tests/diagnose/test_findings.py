"""Each rule fires on its own condition and on no healthy job, and the order is the promised one."""

import json
from pathlib import Path

import polars as pl
import pytest
from made_up import A100, MIB, MS, SHAPE, US, Job

import gpuscope
from gpuscope._findings import RULES
from gpuscope.reports import findings

ROOT = Path(__file__).parents[2]
STENCIL_RULES = {
    "omp-target-v0.sqlite": "copies-around-every-launch",
    "omp-target-v1.sqlite": "too-few-blocks",
    "omp-target-v1.ncu-raw.csv": "too-few-blocks",
    "omp-target-v1.sqlite omp-target-v1.ncu-raw.csv": "too-few-blocks",
    "omp-target-v2.ncu-raw.csv": "cache-rereads",
}
STREAM = {"ns": MS, "read": 8e8, "written": 8e8, "l2": 9e8, "dfma": 1e8}
SM_BUSY = "sm__throughput.avg.pct_of_peak_sustained_elapsed"


def loop(step, counters=None, steps=12):
    job = then(Job(), step, steps)
    if counters:
        job.count(**counters)
    return job


def then(job, step, steps=12):
    for _ in range(steps):
        step(job)
    return job


def after_a_slow_start(step):
    job = Job()
    job.launch(US, "fill")
    job.work(30_000 * MS)
    return then(job, step)


def side_by_side(*grids):
    job = Job()
    for step in range(12):
        span = {"start_ns": step * MS, "end_ns": (step + 1) * MS - US, "device": 0}
        job.tables["kernels"] += [SHAPE | span | {"name": f"k{n}", "grid_x": n} for n in grids]
    return job


def queued(job):
    """Its gaps are not the host's, which is far ahead."""
    job.launch(10 * MS)
    for _ in range(500):
        job.gpu_free += 50 * US
        job.launch(4 * US)


def plain(job):
    job.launch(MS)


def round_trip(job):
    job.copy("h2d", 40 * MIB, 24, pageable=False)
    job.launch(MS)
    job.copy("d2h", 40 * MIB, 24, pageable=False)


def pageable_batches(job):
    job.copy("h2d", 40 * MIB)
    for _ in range(10):
        job.launch(MS)


def reads_the_loss(job):
    job.launch(2 * MS)
    job.copy("d2h", 4, pageable=False)
    job.sync()
    job.work(MS)


def short_kernels(job):
    for _ in range(20):
        job.launch(4 * US)
        job.work(20 * US)


def loads_data(job):
    job.launch(MS)
    job.work(5 * MS)


def overlapped(job):
    """Its host work, and a wait now and then, hide behind the GPU's."""
    job.work(5 * MS)
    job.copy("h2d", MIB, 24, pageable=False)
    for _ in range(10):
        job.launch(MS)
    if len(job.tables["copies"]) == 6:
        job.sync()


FAULTS = {
    "copies-around-every-launch": loop(round_trip),
    "pageable-copies": loop(pageable_batches),
    "needless-syncs": loop(reads_the_loss),
    "launch-bound": loop(short_kernels),
    "waiting-on-host": loop(loads_data),
    "too-few-blocks": loop(lambda job: job.launch(MS, grid_x=20)),
    "low-occupancy": loop(lambda job: job.launch(MS, registers=200)),
    "cache-rereads": loop(plain, STREAM | {"read": 4e8, "written": 4e8, "l2": 16e8}),
    "kernel-reads-host-memory": loop(
        plain, {"ns": MS, "read": 0, "written": 0, "host_sectors": 6e5}
    ),
    "bandwidth-bound": loop(plain, STREAM),
}
HEALTHY = {
    "plain": loop(plain),
    "overlapped": loop(overlapped, steps=30),
    "tiled": loop(lambda job: job.launch(MS, "sm80_gemm", registers=200)),
    "tensor cores": loop(plain, {"ns": MS, "read": 2e8, "written": 1e8, "l2": 4e9, "tensor": 85}),
    "held in L2": loop(plain, {"ns": MS, "read": 1e5, "written": 0, "l2": 1e9}),
    "small and short": loop(lambda job: job.launch(8 * US, grid_x=1), steps=200),
    "custom collective": loop(lambda job: job.launch(MS, "cross_device_reduce_1stage", grid_x=36)),
    "computes, and reads a host's table": loop(
        plain, {"ns": MS, "read": 1e5, "written": 0, "host_sectors": 4000, "dfma": 4.4e9}
    ),
    "integer work": loop(plain, STREAM | {"read": 5e8, SM_BUSY: 95}),
    "small grids side by side": side_by_side(*[20] * 16),
    "a small grid behind a large one": side_by_side(20, 100_000),
    "queued long before": loop(queued, steps=1),
    "a short launch-bound start": then(loop(short_kernels), lambda job: job.launch(300 * MS), 3),
    "collective": loop(lambda job: job.launch(MS, "ncclDevKernel_AllReduce", grid_x=16)),
}


def eight_kernels(job):
    for name in "abcdefgh":
        job.launch(100 * US, name)


def after_one_wait(step, steps):
    job = loop(eight_kernels, steps=100)
    job.sync()
    return then(job, step, steps)


VARIANTS = {
    "after a slow start": ("copies-around-every-launch", after_a_slow_start(round_trip)),
    "pageable, after a slow start": ("pageable-copies", after_a_slow_start(pageable_batches)),
    "small, after a slow start": (
        "too-few-blocks",
        after_a_slow_start(lambda job: job.launch(20 * MS, grid_x=20)),
    ),
    "two streams": ("too-few-blocks", side_by_side(20, 20)),
    "nearly always idle": ("waiting-on-host", loop(lambda job: (plain(job), job.work(80 * MS)))),
    "short kernels after the loop": ("launch-bound", after_one_wait(short_kernels, 30)),
    "pauses after the loop": (
        "waiting-on-host",
        after_one_wait(lambda job: (job.launch(50 * US), job.work(MS)), 60),
    ),
    "a naive product": (
        "cache-rereads",
        loop(
            lambda job: job.launch(MS, "my_gemm"),
            {"name": "my_gemm", "ns": MS, "read": 3e7, "written": 1e7, "l2": 3e9, "ffma": 1e9},
        ),
    ),
    "uneven blocks": ("low-occupancy", loop(plain, {"read": 1e8, "written": 0, "achieved": 9})),
}


def check_order(found):
    assert found.columns[:4] == ["rule", "severity", "subject", "message"]
    keys = []
    for row in found.iter_rows(named=True):
        units = [unit for unit in ("bytes", "ns", "j") if row[f"saving_{unit}"] is not None]
        assert len(units) <= 1
        for unit in units:
            low, likely, high = (row[f"saving_{end}{unit}"] for end in ("low_", "", "high_"))
            assert 0 <= low <= likely <= high
        severity = ["error", "warning", "info"].index(row["severity"])
        keys.append((not units, severity, -(row["saving_share"] or 0)))
        assert row["rule"] in RULES
        assert all(row[name] for name in ("subject", "message", "fix"))
    assert keys == sorted(keys)
    assert [key[1] for key in keys] == sorted(key[1] for key in keys)
    return found["rule"].to_list()


@pytest.mark.parametrize("rule", FAULTS)
def test_a_fault_gets_its_rule_alone(rule):
    assert check_order(FAULTS[rule].trace().findings()) == [rule]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_fault_in_another_guise_is_warned_of(name):
    rule, job = VARIANTS[name]
    assert job.trace().findings()["rule", "severity"].rows() == [(rule, "warning")]


def test_rules_do_without_the_columns_that_they_can():
    bare = ["correlation", "thread", "registers", "shared_memory_bytes", "compute_major"]
    for rule in FAULTS.keys() - {"low-occupancy"}:
        assert check_order(FAULTS[rule].trace(without=bare).findings()) == [rule]
    for blocks, rules in [(64, ["too-few-blocks"]), (108, [])]:
        job = then(Job(), lambda job, blocks=blocks: job.launch(MS, grid_x=blocks))
        assert check_order(job.trace(without=bare).findings()) == rules


def test_every_kernel_with_a_fault_is_named():
    job = loop(lambda job: [job.launch(MS, name, grid_x=20) for name in "abcde"])
    assert sorted(job.trace().findings()["subject"]) == [*"abcde"]


def test_what_stayed_in_l2_is_not_reread():
    job = loop(plain, {"ns": 50 * US, "read": 1e7, "written": 0, "l2": 4e7})
    devices = pl.DataFrame([A100 | {"l2_bytes": 40 * MIB}])
    assert job.trace(devices=devices).findings().is_empty()
    emptied = job.trace(devices=devices, metadata={"key": ["source"], "value": ["ncu"]})
    assert check_order(emptied.findings()) == ["cache-rereads"]


def test_uploads_alone_may_be_of_new_data():
    found = loop(lambda job: (job.copy("h2d", 40 * MIB, 5), plain(job))).trace().findings()
    assert check_order(found) == ["pageable-copies", "copies-around-every-launch"]
    assert found["saving_ns"][1] == 12 * MS


def test_the_gaps_within_a_graph_are_not_the_hosts():
    job = loop(short_kernels)
    kernels = pl.DataFrame(job.tables["kernels"]).with_columns(correlation=1)
    assert job.trace(kernels=kernels).findings().is_empty()


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_gets_none(name):
    assert HEALTHY[name].trace().findings().is_empty()


def test_a_fix_saves_about_what_was_estimated():
    def without_wait(job):
        job.launch(2 * MS)
        job.copy("d2h", 4, pageable=False)
        job.work(MS)

    def pinned(job):
        job.copy("h2d", 40 * MIB, 24, pageable=False)
        for _ in range(10):
            job.launch(MS)

    for fault, fixed in [(reads_the_loss, without_wait), (pageable_batches, pinned)]:
        before, after = (loop(step, steps=100) for step in (fault, fixed))
        row = before.trace().findings().row(0, named=True)
        saved = before.gpu_free - after.gpu_free
        assert row["saving_low_ns"] <= saved <= row["saving_high_ns"] * 1.03


@pytest.mark.parametrize(("files", "rule"), STENCIL_RULES.items())
def test_the_stencils(shared, files, rule):
    trace = gpuscope.load([shared / "data/public/stencil" / name for name in files.split()])
    assert check_order(trace.findings())[0] == rule


def test_the_evidence_of_the_stencils(shared):
    def found(name):
        return gpuscope.load(shared / "data/public/stencil" / name).findings()

    assert found("cuda-v3.sqlite").is_empty()
    assert found("cuda-v4.ncu-raw.csv")["rule"].to_list() == ["bandwidth-bound"]
    for name, words in {
        "omp-target-v0.sqlite": ["4 pageable copies", "26.5 times"],
        "omp-target-v1.ncu-raw.csv": ["64 blocks", "0.05 waves", "75%", "6.25%"],
        "omp-target-v2.ncu-raw.csv": ["3.06 times"],
        "cuda-v4.ncu-raw.csv": ["of 2,039 GB/s", "0.44 FLOP"],
    }.items():
        assert [word for word in words if word not in found(name)["message"][0]] == []


def sensors(seconds, **values):
    times = range(0, seconds * 1000 * MS, 100 * MS)
    rows = [(time, name, float(value), 0) for time in times for name, value in values.items()]
    rows += [(time, "power_instant_w", 100.0 + time % 7, 0) for time in times]
    return pl.DataFrame(rows, ["time_ns", "sensor", "value", "device"], orient="row")


@pytest.mark.parametrize(
    ("mask", "subjects"), [(0x4, ["the power limit"]), (0x48, ["heat"]), (0x1, []), (0x2, [])]
)
def test_throttling(mask, subjects):
    readings = sensors(10, sm_clock_mhz=846, throttle_reasons=mask)
    for trace in (
        loop(lambda job: job.launch(1000 * MS), steps=10).trace(sensors=readings),
        gpuscope.from_frames(sensors=readings, devices=pl.DataFrame([A100])),
    ):
        found = trace.findings()
        assert found["subject"].to_list() == subjects
        assert found["saving_high_ns"].to_list() == [pytest.approx(4e9, rel=0.02)] * len(subjects)


def log(reading, gpus=1):
    """`reading(tenth of a second, device)` gives the clock and the mask, which may be `None`."""
    rows = [
        (tenth * 100 * MS + lag_ns, name, float(value), device)
        for tenth in range(201)
        for device in range(gpus)
        for lag_ns, name, value in zip(
            (0, US), ("sm_clock_mhz", "throttle_reasons"), reading(tenth, device), strict=True
        )
        if value is not None
    ]
    return pl.DataFrame(rows, ["time_ns", "sensor", "value", "device"], orient="row")


LOGS = {
    "hot": (log(lambda at, _: (1410, 0) if at < 50 else (846, 0x20)), "heat", 6e9),
    "one of many": (
        log(lambda at, d: (846, 0x48) if d == 9 and at else (1410, 0), 16),
        "heat",
        8e9,
    ),
    "no clock": (log(lambda *_: (None, 0x88)), "a hardware slowdown", None),
    "no mask": (log(lambda at, _: (1410 if at < 50 else 846, None)), "an unrecorded cause", 6e9),
    "speeding up": (log(lambda at, _: (345 if at < 50 else 1410, None)), None, None),
    "slow only at rest": (log(lambda at, _: (1400, 4) if at % 10 < 5 else (210, 1)), None, None),
    "locked by the user": (log(lambda at, _: (990, 6) if at % 2 else (1005, 2)), None, None),
}


@pytest.mark.parametrize("name", LOGS)
def test_throttling_pairs_each_clock_with_its_reason(name, monkeypatch):
    monkeypatch.setattr("gpuscope._findings.throttling._WINDOW_ROWS", 1)
    monkeypatch.setattr("gpuscope._findings.throttling._MOST_WINDOWS", 2)
    readings, subject, lost_ns = LOGS[name]
    found = loop(lambda job: job.launch(1000 * MS), steps=20).trace(sensors=readings).findings()
    expected = [(subject, pytest.approx(lost_ns, rel=0.02))] if subject else []
    assert found["subject", "saving_high_ns"].rows() == expected


def test_a_log_with_no_power_and_no_kernels_shows_throttling():
    assert gpuscope.from_frames(sensors=LOGS["hot"][0]).findings()["subject"].to_list() == ["heat"]


def ranks(late, buckets=1, idles=False):
    """Four ranks, with clocks apart. Each step computes for 8 ms and reduces as it goes."""
    rows, now = [], 0
    for step in range(12):
        slowest_ns = max(late(step, rank) for rank in range(4))
        for rank in range(4):
            at, lag_ns = now + rank * 3 * MS, late(step, rank)
            rows.append((rank, "gemm", at + lag_ns * idles, at + lag_ns + 8 * MS))
            for done_ns in range(8 * MS, 0, -8 * MS // buckets):
                end_ns = at + slowest_ns + done_ns + 200 * US
                rows.append((rank, "ncclAllReduce", at + lag_ns + done_ns, end_ns))
        now += slowest_ns + 8 * MS + 201 * US
    kernels = pl.DataFrame(rows, ["rank", "name", "start_ns", "end_ns"], orient="row")
    return gpuscope.from_frames(kernels=kernels).findings().filter(rule="late-rank")


@pytest.mark.parametrize(("buckets", "idles"), [(1, False), (1, True), (4, False)])
def test_a_late_rank_is_named_and_its_lateness_counts_once_a_step(buckets, idles):
    row = ranks(lambda _, rank: (rank == 2) * 1500 * US, buckets, idles).row(0, named=True)
    assert (row["subject"], row["rank"], row["severity"]) == ("rank 2", 2, "warning")
    assert row["saving_ns"] == pytest.approx(12 * 1500 * US, rel=0.1)
    assert row["step_ns"] - row["fixed_step_ns"] == pytest.approx(1500 * US, rel=0.1)
    assert ("GPU idles" if idles else "kernels take") in row["message"]


def test_ranks_that_are_late_in_turn_a_little_or_once():
    assert ranks(lambda step, rank: (rank == step % 4) * 2 * MS)["subject"][0] == "ranks in turn"
    assert ranks(lambda _, rank: rank * 50 * US).is_empty()
    assert ranks(lambda step, rank: (step == rank == 0) * 900 * MS + rank * US).is_empty()


def test_time_and_memory_are_ranked_together():
    job = loop(lambda job: (job.launch(200 * MS), job.work(1000 * MS)))
    events = [(0, "alloc", 1 << 30, 900 * MIB), (MS, "oom", None, 200 * MIB)]
    memory = pl.DataFrame(events, ["time_ns", "action", "address", "size_bytes"], orient="row")
    memory = memory.with_columns(device=0, layer=pl.lit("pytorch"))
    trace = job.trace(memory_events=memory, sensors=sensors(12))
    assert check_order(trace.findings()) == ["out-of-memory", "waiting-on-host"]
    assert check_order(trace.findings(quick=True)) == check_order(trace.findings())


def test_idle_energy_is_a_finding_only_if_no_other_explains_the_gaps():
    job = loop(lambda job: (job.launch(200 * MS), job.work(1000 * MS)))
    trace = job.trace(sensors=sensors(12))
    assert check_order(trace.findings()) == ["waiting-on-host"]
    without_calls = gpuscope.from_frames(kernels=trace.kernels, sensors=trace.sensors)
    assert check_order(without_calls.findings()) == ["idle-energy"]


def test_allocator_settings_come_from_a_replay():
    found = gpuscope.load(ROOT / "tests/memory/data/gpt-maxsplit.pickle.gz").findings()
    assert found["rule", "subject", "saving_bytes"].rows() == [
        ("allocator-settings", "expandable_segments:True", 39_892_025_344 - 8_445_231_104)
    ]


def test_the_example_has_only_its_vocabulary_to_warn_of():
    found = gpuscope.load(ROOT / "examples/gpt2-train.bin").findings().filter(severity="warning")
    assert found["rule", "subject"].rows() == [("unaligned-matmul", "GPT2.head")]
    assert "train_gpt2.py:47" in found["message"][0]


def test_any_tables_will_do():
    whole = FAULTS["cache-rereads"].trace()
    required = {
        "kernels": ["start_ns", "end_ns", "name"],
        "api_calls": ["start_ns", "end_ns", "name"],
        "counters": ["launch", "name", "metric", "value"],
        "devices": ["device"],
    }
    parts = [{name: whole.table(name).select(columns)} for name, columns in required.items()]
    traces = [gpuscope.from_frames(**part) for part in [{}, *parts]]
    traces += [whole.select(start_ns=10**12), whole.select(device=5)]
    for trace in traces:
        assert trace.findings().schema == whole.findings().schema
        assert trace.occupancy().schema == whole.occupancy().schema
        assert trace.roofline().schema == whole.roofline().schema
    assert traces[3].findings()["rule"].to_list() == ["cache-rereads"]


def test_the_collectors_own_pauses_are_not_the_jobs():
    job = Job()
    for _ in range(12):
        job.launch(MS, grid_x=20)
        job.work(50 * MS)
        job.tables["api_calls"][-1] |= {"name": "cudaLaunchKernel (counters)", "end_ns": job.now}
    job.count(ns=MS)
    found = job.trace().findings()
    assert found["rule", "severity"].rows() == [("too-few-blocks", "warning")]


def test_distorted_timings_fire_no_rule_and_are_said_to_be(tmp_path, cli):
    note = {"severity": "warning", "code": "timings-distorted", "count": 1, "message": "Slowed."}
    trace = FAULTS["launch-bound"].trace(diagnostics=pl.DataFrame([note]))
    assert trace.findings().is_empty()
    with pytest.warns(gpuscope.DistortedTimingsWarning, match="Slowed"):
        trace.kernel_summary()
    trace.gpu_time()
    trace.save(tmp_path / "trace.bin")
    with pytest.warns(gpuscope.DistortedTimingsWarning):
        gpuscope.load(tmp_path / "trace.bin").energy_summary()
    for command in ("kernels", "report", "check"):
        assert cli(command, tmp_path / "trace.bin").stderr.count("Slowed.") == 1
    assert "were left out" in cli("check", tmp_path / "trace.bin").stdout


def test_arguments_show_host_memory_with_no_timings():
    note = {"severity": "warning", "code": "timings-distorted", "count": 1, "message": "Slowed."}
    uses = [("kernel", "far", None, 25e6), ("kernel", "near", 0, 25e6), ("kernel", "flag", None, 8)]
    uses = pl.DataFrame(
        [*uses, ("copy", "cuMemcpy", None, 25e6)] * 4,
        {"kind": pl.String, "name": pl.String, "device": pl.Int64, "size_bytes": pl.Float64},
        orient="row",
    ).with_columns(pl.col("size_bytes").cast(pl.Int64), time_ns=pl.int_range(16), address=1 << 40)
    trace = Job().trace(
        operations=uses.select("time_ns", "kind", "name", device=0),
        accesses=uses.drop("kind", "name"),
        diagnostics=pl.DataFrame([note]),
    )
    assert trace.findings()["rule", "subject", "saving_ns"].rows() == [
        ("kernel-reads-host-memory", "far", 4 * MS)
    ]


def test_few_slow_round_trips_still_outrank_their_pageable_memory():
    def step(job):
        job.copy("h2d", 40 * MIB, 2)
        job.launch(MS)
        job.copy("d2h", 40 * MIB, 2)

    found = check_order(loop(step, steps=3).trace().findings())
    assert found == ["copies-around-every-launch", "pageable-copies"]


@pytest.fixture
def small_grid(tmp_path):
    name = "<b>[red]\x1b[2J|k"
    loop(lambda job: job.launch(MS, name, grid_x=20)).trace().save(tmp_path / "trace.bin")
    return tmp_path / "trace.bin"


@pytest.mark.parametrize(
    ("gate", "status"),
    [("error", 0), ("warning", 1), ("info", 1), ("launch-bound", 0), ("error,too-few-blocks", 1)],
)
def test_the_gate(small_grid, cli, gate, status):
    done = cli("check", small_grid, "--fail-on", gate)
    assert done.returncode == status
    assert "20 blocks of 256 threads on 108 SMs" in done.stdout
    assert ("failed on too-few-blocks" in done.stderr) == status


def test_the_command(small_grid, cli):
    assert cli("check", small_grid).stderr == ""
    assert cli("check", small_grid, "--fail-on", "too-few-block").returncode == 2
    (row,) = json.loads(cli("check", small_grid, "--format", "json").stdout)["findings"]
    assert row["rule"] == "too-few-blocks"
    for form in ("table", "markdown"):
        for command in ("check", "report"):
            done = cli(command, small_grid, "--format", form)
            assert (done.returncode, "\x1b" in done.stdout) == (0, False)
            assert "at least 864 blocks" in done.stdout
    for section in ("idle", "launch_delays", "occupancy", "roofline"):
        assert cli("kernels", small_grid, "--section", section).stdout


def test_an_idle_gpu_with_no_finding_is_not_passed_in_silence(tmp_path, cli):
    job = Job()
    job.launch(MS)
    job.work(500 * MS)
    job.launch(MS)
    job.trace().save(tmp_path / "pause.bin")
    said = cli("check", tmp_path / "pause.bin").stdout
    assert "No rule found" in said
    assert "The GPU was mostly idle" in said


def test_what_no_rule_explains_is_said():
    def notes(trace):
        return " ".join(findings.ranked(trace, 20).notes)

    uploads = loop(lambda job: job.copy("h2d", 40 * MIB, 24, pageable=False))
    assert "Copies take most" in notes(uploads.trace())
    assert "does not describe its GPU" in notes(loop(plain).trace(without=["sm_count"]))
    alone = gpuscope.from_frames(kernels=FAULTS["waiting-on-host"].trace().kernels)
    assert "does not show why" in notes(alone)
    assert "no timeline" in notes(gpuscope.from_frames())


def test_a_narrow_terminal_cuts_no_rule_and_no_saving(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    FAULTS["pageable-copies"].trace().save(tmp_path / "pageable.bin")
    loop(round_trip, steps=90).trace().save(tmp_path / "around.bin")
    lines = cli("check", tmp_path / "around.bin", tmp_path / "pageable.bin").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert not any("…" in line for line in lines)
    assert "    Subject: step" in lines


def test_every_rule_is_in_the_manual():
    page = (ROOT / "docs/reference/findings.md").read_text()
    assert [rule for rule in RULES if f"`{rule}`" not in page] == []


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [
        ("solve(double*)", "__launch_bounds__", "library"),
        ("void at::native::index_kernel<4>(long)", "library's kernel", "maxrregcount"),
        ("triton_red_fused_sum_3", "library's kernel", "maxrregcount"),
    ],
)
def test_only_the_users_own_kernels_are_to_be_edited(name, said, unsaid):
    job = loop(lambda job: job.launch(MS, name, registers=200))
    fix = job.trace().findings().filter(rule="low-occupancy")["fix"].item()
    assert said in fix
    assert unsaid not in fix


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [("solve", "cudaMallocHost", "pin_memory"), ("at::native::add", "pin_memory", "cudaMalloc")],
)
def test_a_fix_is_in_the_jobs_own_terms(name, said, unsaid):
    job = loop(lambda job: (job.copy("h2d", 64 * MIB), job.launch(MS, name)))
    fixes = " ".join(job.trace().findings().filter(pl.col("rule").str.contains("copies"))["fix"])
    assert said in fixes
    assert unsaid not in fixes
    assert "OpenMP" not in fixes
