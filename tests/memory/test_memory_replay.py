"""Replay, the causes of failures, and the memory command."""

import json
from pathlib import Path

import polars as pl
import pytest

import gpuscope

MIB = 2**20
DATA = Path(__file__).parent / "data"
EXPANDABLE = "expandable_segments:True"
COLUMNS = ["action", "address", "size_bytes", "stream", "device_free_bytes"]


def recorded(name):
    return gpuscope.load(DATA / f"gpt-{name}.pickle.gz")


def job(*events, device_mib=None, **facts):
    """Events of PyTorch's pool: an action, an address, a size, a stream and free device memory."""
    rows = [(*event, 0, None)[:5] if len(event) == 3 else (*event, None)[:5] for event in events]
    frame = pl.DataFrame(rows, COLUMNS, orient="row").with_row_index("time_ns")
    frame = frame.with_columns(
        pl.col("address", "size_bytes", "device_free_bytes").cast(pl.Int64) * MIB,
        layer=pl.lit("pytorch"),
        device=0,
    )
    schema = {"key": pl.String, "value": pl.String}
    metadata = pl.DataFrame([(k, str(v)) for k, v in facts.items()], schema, orient="row")
    devices = pl.DataFrame({"device": [0], "memory_bytes": [device_mib and device_mib * MIB]})
    return gpuscope.from_frames(memory_events=frame, metadata=metadata, devices=devices)


def block(address, size, stream=0):
    return [("segment_alloc", address, size, stream), ("alloc", address, size, stream)]


def verdict(trace, *arguments):
    return trace.explain_oom(*arguments).row(-1, named=True)


def test_every_recording_is_replayed_and_predicted_exactly():
    default = recorded("default")
    for name, truth in json.loads((DATA / "truth.json").read_text()).items():
        trace, stats = gpuscope.load(DATA / f"{name}.gz"), truth["memory_stats"]
        summary = trace.memory_summary().row(0, named=True)
        for kind in ("requested", "allocated", "reserved"):
            assert summary[f"peak_{kind}_bytes"] == stats[f"{kind}_bytes.all.peak"]
            assert summary[f"final_{kind}_bytes"] == stats[f"{kind}_bytes.all.current"]
        expected = (stats["reserved_bytes.all.peak"], truth["finished"], stats["num_alloc_retries"])
        for found in (trace.replay(None), default.replay(truth["settings"], truth["cap_bytes"])):
            assert found.select("peak_reserved_bytes", "fits", "retries").row(0) == expected, name
            assert found.select("match_share", "estimate").row(0) == (1.0, False)
        causes = trace.explain_oom()["cause"].to_list()
        assert causes == ["capacity" if "6000" in name else "fragmentation"] * stats["num_ooms"]


@pytest.mark.parametrize(
    ("settings", "cap_mib", "reserved", "fits"),
    [
        ("", None, 8_470_396_928, True),
        ("max_split_size_mb:128", None, 39_892_025_344, True),
        ("roundup_power2_divisions:4", None, 8_608_808_960, True),
        (EXPANDABLE, None, 8_445_231_104, True),
        ("", 7500, 7_600_078_848, False),
        (EXPANDABLE, 7500, 7_658_799_104, True),
        (EXPANDABLE, 6000, 5_163_188_224, False),
    ],
)
def test_one_recording_predicts_what_other_runs_measured(settings, cap_mib, reserved, fits):
    found = recorded("default").replay(settings, cap_mib and cap_mib * MIB)
    assert found.select("peak_reserved_bytes", "fits", "match_share").row(0) == (reserved, fits, 1)


@pytest.mark.parametrize("capacity", [None, 7500 * MIB])
def test_fragmentation_gets_the_fix_that_a_replay_confirms(capacity):
    found = verdict(recorded("cap7500-default"), capacity)
    assert (found["cause"], found["settings"]) == ("fragmentation", EXPANDABLE)
    assert (found["fatal"], found["limit"]) == (True, "cap")
    assert found["capacity_assumed"] == (capacity is None)
    assert EXPANDABLE in found["advice"]
    assert found["free_bytes"] > found["request_bytes"] > found["largest_free_bytes"]


def test_capacity_gets_call_sites_and_no_setting():
    found = verdict(recorded("cap6000-expandable"))
    assert (found["cause"], found["settings"]) == ("capacity", None)
    assert "train.py:18" in found["advice"]
    assert "ALLOC_CONF" not in found["advice"]


def test_kinds_at_the_peak_and_before_the_optimizers_step():
    trace = recorded("default")
    step_ns = trace.ranges.filter(pl.col("name").str.contains("step")).collect()["start_ns"][3]

    def kinds(time_ns):
        live = trace.memory_at(time_ns).group_by("kind").agg(pl.col("requested_bytes").sum())
        return dict(live.rows())

    peak, stepping = kinds(None), kinds(step_ns)
    assert peak["optimizer_state"] == 2 * peak["parameters"]
    assert peak["activations"] > peak["temporaries"] > 10 * peak["parameters"]
    # The backward thread's cuBLAS workspace lives as long as a gradient could.
    assert stepping["gradients"] == peak["parameters"] + 32 * MIB


def test_what_a_failed_backward_pass_holds_is_not_gradients():
    trace = recorded("cap7500-default")
    live = trace.memory_at(verdict(trace)["time_ns"])
    kinds = dict(live.group_by("kind").agg(pl.sum("size_bytes")).rows())
    assert kinds.get("gradients", 0) <= kinds["parameters"]
    assert kinds["temporaries"] > 1024 * MIB


@pytest.mark.parametrize(("stream", "cause"), [(0, "fragmentation"), (7, "other_pool")])
@pytest.mark.parametrize("capped", [False, True])
def test_cached_and_unreserved_bytes_add_up(stream, cause, capped):
    pinned = [*block(0, 100, stream), ("free", 0, 100, stream), ("alloc", 0, 4, stream)]
    limit = {"capacity_bytes": 180 * MIB} if capped else {}

    def failing(size):
        return verdict(job(*pinned, ("oom", None, size, 0, 5000 if capped else 80), **limit))

    assert (failing(100)["cause"], failing(100)["settings"]) == (cause, EXPANDABLE)
    assert (failing(178)["cause"], failing(178)["settings"]) == ("capacity", None)


def test_a_failure_that_less_rounding_avoids_is_not_capacity():
    rounded = {"allocator_settings": "roundup_power2_divisions:2"}
    events = job(*block(0, 96), ("oom", None, 40, 0, 30), **rounded).memory_events.collect()
    asked = pl.when(action="alloc").then(65 * MIB)
    trace = gpuscope.from_frames(
        memory_events=events.with_columns(requested_bytes=asked),
        metadata={"key": list(rounded), "value": list(rounded.values())},
    )
    assert verdict(trace)["cause"] == "fragmentation"


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("", EXPANDABLE, f"Set PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}. If the job already sets"),
        ("max_split_size_mb:64", "", "Remove max_split_size_mb:64 from"),
        ("max_split_size_mb:64", EXPANDABLE, f"Replace max_split_size_mb:64 with {EXPANDABLE}"),
        ("max_split_size_mb:64", f"max_split_size_mb:64,{EXPANDABLE}", f"Add {EXPANDABLE} to"),
    ],
)
def test_advice_names_both_variables_and_keeps_other_options(old, new, change):
    advice = job(*block(0, 20), allocator_settings=old).replay(new)["advice"].item()
    assert advice.startswith(change)
    assert "PYTORCH_CUDA_ALLOC_CONF" in advice
    assert "PYTORCH_ALLOC_CONF" in advice


@pytest.mark.parametrize("totals", [False, True])
def test_an_exported_time_range_starts_with_what_was_live(tmp_path, totals):
    trace = recorded("cap7500-default")
    if totals:
        events = trace.memory_events.filter(pl.col("action").is_in(["alloc", "free"])).collect()
        size = pl.col("size_bytes")
        total = pl.when(action="alloc").then(size).otherwise(-size).cum_sum() + 100 * MIB
        events = events.with_columns(total_allocated_bytes=total, total_reserved_bytes=2**33)
        trace = gpuscope.from_frames(memory_events=events)
    peak_ns = trace.memory_summary()["peak_time_ns"].item()
    part = trace.select(start_ns=peak_ns + 2_000_000, end_ns=trace.span_ns[1])
    part.export(tmp_path / "part")
    copy = gpuscope.load(tmp_path / "part")
    levels = pl.col("^(peak|final)_.*_bytes$")
    assert copy.memory_summary().select(levels).equals(part.memory_summary().select(levels))
    assert copy.memory_by_call_site().equals(part.memory_by_call_site())
    assert copy.replay()["estimate"].item()


def test_free_bytes_of_another_stream_are_another_pool():
    cached = [*block(0, 100, 7), ("free", 0, 100, 7), ("alloc", 0, 2, 7)]
    found = verdict(job(*cached, ("oom", None, 50, 0, 5000), capacity_bytes=120 * MIB))
    assert (found["cause"], found["other_free_bytes"]) == ("other_pool", 98 * MIB)
    assert (found["limit"], found["capacity_bytes"]) == ("cap", 120 * MIB)
    assert found["settings"] == EXPANDABLE


def test_a_full_device_is_blamed_on_others_only_if_they_made_the_difference():
    crowded = [*block(0, 100), ("oom", None, 50, 0, 10)]
    found = verdict(job(*crowded, device_mib=1000))
    assert (found["cause"], found["limit"]) == ("outside_allocator", "device")
    assert (found["outside_bytes"], found["settings"]) == (890 * MIB, None)
    assert verdict(job(*crowded, device_mib=140))["cause"] == "capacity"
    assert verdict(job(*crowded))["cause"] == "capacity"
    assert verdict(job(*crowded), 1000 * MIB)["cause"] == "outside_allocator"


def test_a_failure_is_survived_if_the_job_goes_on():
    failure = ("oom", None, 500, 0, 5000)
    events = [*block(0, 100), failure, *block(200, 20), failure, failure]
    assert job(*events).explain_oom()["fatal"].to_list() == [False, False, True]
    assert job(*events[:5]).replay()["fits"].item()
    assert not job(*events).replay()["fits"].item()
    assert job(*events[:5], fatal_error="OutOfMemoryError").explain_oom()["fatal"].item()
    assert job(*block(0, 100)).explain_oom().is_empty()


@pytest.mark.parametrize("source", ["gpuscope", "pytorch_snapshot"])
def test_empty_cache_is_repeated_and_not_taken_for_a_cap(source):
    emptied = [*block(0, 100), ("free", 0, 100), ("segment_free", 0, 100), *block(500, 60)]
    trace = job(*emptied, *block(700, 60), device_mib=1000, source=source)
    for settings in ("", "max_split_size_mb:32", EXPANDABLE):
        found = trace.replay(settings).select("peak_reserved_bytes", "match_share", "note")
        assert found.row(0) == (120 * MIB, 1.0, None)


def test_the_tie_rule_that_repeats_the_recording_is_used():
    freed = [*block(500, 30), *block(100, 30), ("free", 500, 30), ("free", 100, 30)]
    for address, share in [(100, 1.0), (500, 1.0), (110, 0.8)]:
        found = job(*freed, ("alloc", address, 12)).replay()
        assert found.select("match_share", "estimate").row(0) == (share, share < 1)


def test_frees_that_wait_for_a_stream_make_an_estimate_with_bounds():
    waiting = [*block(0, 40), ("free_requested", 0, 40), *block(100, 40), ("free", 0, 40)]
    found = job(*waiting).replay(EXPANDABLE).row(0, named=True)
    assert found["estimate"]
    bounds = (found["peak_reserved_low_bytes"], found["peak_reserved_high_bytes"])
    assert bounds == (40 * MIB, 80 * MIB)
    assert job(*waiting).replay(EXPANDABLE, 50 * MIB)["fits"].item()


def test_binned_allocators_replay_any_trace():
    events = {"time_ns": [1, 2, 3], "action": ["alloc", "free", "alloc"], "address": [8, 8, 8]}
    trace = gpuscope.from_frames(
        memory_events=pl.DataFrame({**events, "size_bytes": [600, 0, 5000]})
    )
    peaks = [
        trace.replay(f"backend:{name}")["peak_reserved_bytes"].item() for name in ("cub", "cmssw")
    ]
    assert peaks == [4096 + 32768, 1024 + 8192]
    assert not trace.replay("backend:cmssw", 8000)["fits"].item()


@pytest.mark.parametrize("settings", ["max_split:128", "expandable_segments:yes", "backend:other"])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(gpuscope.UsageError, match=settings.split(":")[0]):
        job(*block(0, 20)).replay(settings)


def test_the_command_opens_at_the_failure(cli):
    done = cli("memory", DATA / "gpt-cap7500-default.pickle.gz")
    assert done.returncode == 0
    for words in ("fragmentation", EXPANDABLE, "Ledger at the failure", "train.py:18", "pin large"):
        assert words in done.stdout


def test_advise_ranks_settings_beside_the_lower_bound(cli):
    path = DATA / "gpt-default.pickle.gz"
    rows = json.loads(cli("memory", path, "--advise", "--format=json").stdout)["advice"]
    peaks = [row["peak_reserved_bytes"] for row in rows]
    assert (rows[0]["settings"], peaks) == (EXPANDABLE, sorted(peaks))
    assert {row["lower_bound_bytes"] for row in rows} == {7_600_802_072}
    done = cli("memory", path, "--advise", "--capacity=7500MiB", "--format=json")
    fits = {row["settings"]: row["fits"] for row in json.loads(done.stdout)["advice"]}
    assert (fits[EXPANDABLE], fits[""]) == (True, False)
    assert list(fits.values()) == sorted(fits.values(), reverse=True)


@pytest.mark.parametrize("form", ["table", "json", "csv", "markdown"])
def test_every_section_prints_in_every_format(cli, form):
    path = DATA / "gpt-cap7500-default.pickle.gz"
    refusal = cli("memory", path, "--section=nothing")
    assert refusal.returncode == 2
    for section in refusal.stderr.strip().partition("choose from ")[2].split(", "):
        done = cli("memory", path, "--section", section, "--format", form, "--at=2.7")
        if section == "needed":
            assert (done.returncode, "--accesses" in done.stderr) == (2, True)
        else:
            assert done.returncode == 0, done.stderr


def test_the_rule_on_settings_replays_only_the_start_of_a_long_run(monkeypatch):
    events, address = [], 0
    for size in range(100, 140, 2):
        events += [*block(address, size), ("free", address, size)]
        address += size
    monkeypatch.setattr("gpuscope._findings.memory._MOST_REPLAYED", 10)
    found = job(*events).findings().filter(rule="allocator-settings").row(0, named=True)
    assert "reserved 1.06 GiB for its first 10 requests" in found["message"]
    assert found["subject"] == EXPANDABLE


@pytest.mark.parametrize(("memory_bytes", "severity"), [(3 << 30, "warning"), (80 << 30, "info")])
def test_settings_matter_only_where_memory_is_short(memory_bytes, severity):
    events, address = [], 0
    for size in range(100, 140, 2):
        events += [*block(address, size), ("free", address, size)]
        address += size
    trace = gpuscope.from_frames(
        memory_events=job(*events).memory_events.collect(),
        devices={"device": [0], "memory_bytes": [memory_bytes]},
    )
    assert trace.findings().filter(rule="allocator-settings")["severity"].item() == severity
