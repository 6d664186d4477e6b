"""What must not be found, what is only likely, and what ranks first."""

import polars as pl
import pytest
from waste.planted import EXAMPLES
from waste.programs import Program

import gpuscope

MIB = 1 << 20


def test_an_upload_then_a_download_is_no_dead_write():
    p = Program()
    a = p.alloc("a", 100)
    p.copy(target=a)
    p.copy(source=a)
    p.copy(target=a)
    p.kernel([a])
    p.free(a)
    assert p.findings() == {}


def test_filling_two_halves_is_no_dead_write():
    p = Program()
    a = p.alloc("a", 100)
    p.memset(a[:50])
    p.copy(target=a[50:])
    p.kernel([a])
    p.free(a)
    assert p.findings() == {}


@pytest.mark.parametrize("observed", ["addresses", "objects", "args", "none"])
def test_a_kernel_that_may_read_keeps_a_write_alive(observed):
    p = Program()
    a = p.alloc("a", 100)
    p.memset(a)
    p.kernel([a], observed=observed)
    p.memset(a)
    p.free(a)
    assert p.findings() == {}


def test_two_buffers_of_one_kernel_cannot_share():
    p = Program()
    a, b = p.alloc("a", 100), p.alloc("b", 100)
    p.kernel([a], [b])
    p.free(a, b)
    assert p.findings() == {}


def test_a_donor_serves_one_object_at_a_time():
    p = Program()
    a, b, c, d = (p.alloc(name, 100) for name in "abcd")
    p.kernel([a])
    p.kernel([b, c])
    p.kernel([d])
    p.free(a, b, c, d)
    shared = {site: row for (rule, site), row in p.findings().items() if "redundant" in rule}
    assert sorted(shared) == ["b", "d"]
    assert shared["b"]["other_site"] == "a"


def two_streams(first, second, join=lambda p: None, level="addresses"):
    p = Program(level)
    a, b, table = p.alloc("a", 100), p.alloc("b", 100), p.alloc("table", 500)
    for _ in range(3):
        p.kernel([table], [a], first)
    join(p)
    for _ in range(3):
        p.kernel([table], [b], second)
    p.order("sync")
    p.free(a, b, table)
    return p


@pytest.mark.parametrize("level", ["args", "objects", "addresses"])
@pytest.mark.parametrize("streams", [(1, 2), (0, 1), (10, 11)])
def test_concurrent_work_is_not_before_or_between(streams, level):
    p = two_streams(*streams, level=level)
    assert p.findings() == {}
    assert p.trace().memory_needed().row(0)[:3] == (700, 700, 700)


@pytest.mark.parametrize(
    ("streams", "join"),
    [
        ((1, 1), lambda p: None),
        ((0, 10), lambda p: None),
        ((10, 0), lambda p: None),
        ((1, 2), lambda p: (p.order("record", 1, 5), p.order("wait", 2, 5))),
        ((1, 2), lambda p: (p.order("record", 1, 5), p.order("sync", event=5))),
        ((1, 2), lambda p: p.order("sync", 1)),
        ((1, 2), lambda p: p.order("sync")),
    ],
)
def test_the_same_work_in_order_is(streams, join):
    found = two_streams(*streams, join).findings()
    assert {key: (row["distance"], row["saving_bytes"]) for key, row in found.items()} == {
        ("late-free", "a"): (3, 0),
        ("early-allocation", "b"): (3, 0),
        ("redundant-allocation", "b"): (0, 100),
    }


@pytest.mark.parametrize("streams", [(1, 1), (1, 2)])
def test_slices_that_are_in_use_together_cannot_share(streams):
    p = Program()
    a = p.alloc("a", 100)
    p.kernel([], [a[:50]], streams[0])
    p.kernel([], [a[50:]], streams[1])
    p.free(a)
    assert list(p.findings()) == [("sliced-access", "a")] * (streams == (1, 1))


def test_a_slice_is_measured_without_the_pools_rounding():
    p = Program()
    a = p.alloc("a", 512, "pool")
    p.kernel([], [a[:50]])
    p.kernel([], [a[50:100]])
    tables = p.tables()
    tables["memory_events"] = tables["memory_events"].with_columns(requested_bytes=100)
    row = gpuscope.from_frames(**tables).memory_waste().filter(rule="sliced-access")
    assert row["evidence"].item().endswith("of up to 50 B.")


def test_another_stream_does_not_make_an_object_idle():
    p = Program()
    a, b = p.alloc("a", 100), p.alloc("b", 500)
    p.kernel([], [a], stream=1)
    for _ in range(5):
        p.kernel([b], [b], stream=2)
    p.kernel([a], stream=1)
    p.free(a, b)
    assert p.findings() == {}


@pytest.mark.parametrize("level", ["objects", "addresses"])
def test_two_streams_that_write_halves_of_one_object(level):
    """Where the halves are not known, the writes seem to be in order. That is only likely."""
    p = Program(level)
    a, b, out = p.alloc("a", 100), p.alloc("b", 300), p.alloc("out", 500)
    p.kernel([a], [out[:250]], stream=1)
    p.kernel([b], [out[250:]], stream=2)
    p.free(a, b)
    p.order("sync")
    p.copy(source=out)
    p.free(out)
    found = p.findings()
    assert bool(found) == (level == "objects")
    assert all(row["likely"] for row in found.values())


def test_a_kernel_that_was_not_observed_makes_objects_unknown():
    p = Program()
    early = p.alloc("early", 100)
    p.free(early)
    a = p.alloc("a", 300)
    p.kernel([a], observed="none")
    p.free(a)
    assert list(p.findings()) == [("unused-allocation", "early")]
    needed = p.trace().memory_needed().row(0, named=True)
    assert (needed["unknown_objects"], needed["mended_peak_bytes"]) == (1, 300)


@pytest.mark.parametrize("level", ["args", "objects"])
def test_so_does_one_that_could_not_be_patched(level):
    p = Program(level)
    pointers, target = p.alloc("pointers", 100), p.alloc("target", 300)
    p.kernel([pointers], observed="args")
    p.free(pointers, target, p.alloc("later", 500))
    assert {site for _, site in p.findings()} == {"later"} | (
        {"target"} if level == "args" else set()
    )


def test_what_a_job_still_held_when_it_died_is_not_done_with():
    p = Program("objects")
    p.alloc("spare", 500)
    for _ in range(3):
        p.kernel([], [p.alloc("activation", 100)])
    tables = p.tables() | {"metadata": {"key": ["fatal_error"], "value": ["OutOfMemoryError"]}}
    trace = gpuscope.from_frames(**tables)
    notable = trace.memory_waste().filter("notable")
    assert notable.select("rule", "likely").rows() == [("unused-allocation", True)]
    assert trace.memory_needed()["mended_peak_bytes"].item() == 300


def test_nothing_is_judged_once_the_recorder_has_lost_sight():
    p = Program("args")
    p.free(p.alloc("spare", 500, "pool"))
    p.kernel(observed="none")
    lost_ns = p.now
    p.free(p.alloc("later", 100, "pool"))
    note = {"severity": ["warning"], "code": ["accesses-ended"], "count": [1], "message": ["m"]}
    trace = gpuscope.from_frames(**p.tables(), diagnostics=note)
    assert trace.memory_waste()["call_site"].to_list() == ["spare"]
    assert trace.memory_needed()["stopped_time_ns"].item() == lost_ns
    assert trace.select(end_ns=lost_ns).memory_needed()["stopped_time_ns"].item() is None


def test_a_heat_map_shows_what_was_not_observed():
    p = Program()
    a = p.alloc("a", 100)
    p.kernel([a[:50]])
    p.kernel(observed="none")
    heat = p.trace().memory_heatmap(a.address, a.start_ns, buckets=2)
    expected = [(1, True), (0, False), (None, None), (None, None)]
    assert heat.select("touches", "read").rows() == expected


def test_it_may_also_be_the_use_that_ends_a_gap():
    p = Program()
    a = p.alloc("a", 300)
    p.kernel([], [a[:10]])
    p.kernel()
    p.kernel(observed="none")
    p.kernel()
    p.kernel([a[:10]])
    p.kernel(observed="none")
    p.free(a)
    assert p.findings() == {}


@pytest.mark.parametrize(("level", "likely"), [("args", True), ("objects", False)])
def test_findings_from_arguments_are_likely(level, likely):
    p = Program(level)
    a, b = p.alloc("a", 100), p.alloc("b", 300)
    p.kernel([a[:10]])
    p.free(a, b)
    (row,) = p.findings().values()
    assert (row["rule"], row["call_site"], row["likely"]) == ("unused-allocation", "b", likely)
    assert ("Likely" in row["evidence"]) == likely
    finding = p.trace().findings().filter(rule="unused-allocation").row(0, named=True)
    assert (finding["saving_low_bytes"], finding["saving_bytes"]) == (0 if likely else 300, 300)


def test_skipped_launches_are_allowed_for_and_stated():
    p = Program()
    a, b = p.alloc("a", 800), p.alloc("b", 10_000)
    for n in range(8):
        observed = "objects" if n % 4 else "addresses"
        p.kernel([b[:1000]], [a[100 * n : 100 * n + 100]], observed=observed)
    p.free(a, b)
    found = p.findings()
    assert sorted(found) == [("overallocation", "b"), ("sliced-access", "a")]
    for row in found.values():
        assert row["sampled_share"] == 0.25
        assert "Sampled" in row["evidence"]
    assert found["sliced-access", "a"]["slices"] == 8
    assert p.trace().memory_needed()["sampled"].item()


def test_skipped_blocks_are_allowed_for_and_stated():
    p = Program()
    a, b, c = p.alloc("a", 800), p.alloc("b", 8000), p.alloc("c", 1600)
    p.kernel([a[:100], a[400:500], b[:100], b[400:500:9], c[::0.25]], share=0.25)
    p.free(a, b, c)
    found = p.findings()
    assert sorted(found) == [("overallocation", "b"), ("uneven-access", "b")]
    assert found["overallocation", "b"]["affected_bytes"] == 7200
    assert all(row["sampled_share"] == 0.25 for row in found.values())


def test_a_kernel_with_no_addresses_may_use_the_rest():
    p = Program()
    a = p.alloc("a", 800)
    p.kernel([a[:100]], name="seen")
    p.kernel([a], name="never sampled", observed="objects")
    p.free(a)
    assert p.findings() == {}


def test_holes_in_a_span_count_as_untouched():
    p = Program()
    a = p.alloc("a", 800)
    p.kernel([a[::0.25]])
    p.free(a)
    (row,) = p.findings().values()
    assert (row["rule"], row["affected_bytes"], row["fragmentation"]) == ("overallocation", 600, 1)
    assert row["advice"].startswith("Pack")


def test_a_pools_segments_are_not_objects():
    p = Program()
    segment = p.alloc("segment", 4096)
    p.alloc("workspace", 100)
    used = p.alloc("used", 512, "pool", segment.address)
    p.alloc("spare", 1024, "pool", segment.address + 512)
    p.kernel([used])
    p.free(used)
    assert {(site, row["layer"]) for (_, site), row in p.findings().items()} == {
        ("workspace", "driver"),
        ("spare", "pool"),
    }
    assert set(p.findings(start_ns=45)) == {("memory-leak", "workspace"), ("memory-leak", "spare")}


def test_the_peak_moves_elsewhere():
    p = Program()
    spare, a = p.alloc("spare", 1000), p.alloc("a", 100)
    p.kernel([a])
    p.free(spare, a)
    b = p.alloc("b", 900)
    p.kernel([b])
    p.free(b)
    assert p.findings()["unused-allocation", "spare"]["saving_bytes"] == 200


def training(steps, keep=0):
    p = Program("objects")
    weights, cache = p.alloc("weights", 10 * MIB, "pool"), p.alloc("cache", 64 * MIB, "pool")
    p.kernel([], [weights, cache])
    for _ in range(steps):
        hidden = p.alloc("hidden", 4 * MIB, "pool")
        p.kernel([weights], [hidden])
        loss = p.alloc("loss", keep or 512, "pool")
        p.kernel([hidden], [loss])
        p.kernel([hidden, loss], [weights])
        p.free(hidden, *[loss] * (not keep))
        p.kernel([cache], [cache])
    return p


def test_an_object_that_is_idle_in_every_step_is_saved_in_every_step():
    frame = training(50).trace().memory_waste({"temporary-idleness": 3})
    top = frame.row(0, named=True)
    assert (top["rule"], top["call_site"], top["distance"]) == ("temporary-idleness", "cache", 3)
    # The new peak is at the kernel that uses it.
    assert top["saving_bytes"] == 4 * MIB + 512
    assert frame.height < 6
    assert ("temporary-idleness", "cache") not in training(50).findings({"temporary-idleness": 4})


def test_a_long_run_is_searched_to_its_end(monkeypatch):
    def program():
        p = Program("objects")
        kept = p.alloc("kept", 64 * MIB, "pool")
        p.kernel([], [kept])
        for _ in range(100):
            first, second = (p.alloc(name, 4 * MIB, "pool") for name in ("first", "second"))
            p.kernel([], [first])
            p.kernel([], [second])
            p.free(first, second)
        p.kernel([kept])
        p.free(kept)
        return p

    whole = program().findings()
    monkeypatch.setattr("gpuscope._analysis.waste._WINDOW_BYTES", 4000)
    assert program().findings() == whole
    assert whole["temporary-idleness", "kept"]["distance"] == 200
    row = whole["redundant-allocation", "second"]
    assert (row["count"], row["saving_bytes"]) == (100, 4 * MIB)


def test_a_selection_does_not_take_its_edges_for_an_objects():
    p = Program()
    a = p.alloc("a", 100)
    p.kernel([], [a])
    start_ns = p.now + 1
    for _ in range(3):
        p.kernel()
    end_ns = p.now + 1
    p.kernel([a])
    p.free(a)
    assert list(p.findings()) == [("temporary-idleness", "a")]
    for span in ({"start_ns": start_ns}, {"end_ns": end_ns}):
        assert p.findings(**span) == {}
    assert p.findings(start_ns=start_ns, end_ns=end_ns) == {}


def test_a_saved_span_keeps_earlier_uses(tmp_path):
    p = two_streams(1, 2)
    p.trace().select(start_ns=p.now - 35).save(tmp_path / "cut.bin")
    assert gpuscope.load(tmp_path / "cut.bin").memory_waste().is_empty()


@pytest.mark.parametrize("tidied", [False, True])
def test_a_growing_call_site_is_loud_without_accesses(tidied):
    p = training(40, keep=MIB)
    p.free(*(buffer for buffer in p.buffers if tidied and buffer.end_ns is None))
    tables = p.tables()
    trace = gpuscope.from_frames(memory_events=tables["memory_events"], stacks=tables["stacks"])
    top = trace.memory_waste().row(0, named=True)
    assert (top["rule"], top["call_site"], top["count"]) == ("memory-leak", "loss", 40)
    assert top["saving_bytes"] == 39 * MIB
    assert top["growth_bytes"] == trace.memory_growth()["growth_bytes"].item()
    first = trace.findings().row(0, named=True)
    assert (first["rule"], first["severity"], first["subject"]) == (
        "memory-leak",
        "warning",
        "loss",
    )


def test_what_is_merely_never_freed_is_quiet():
    trace = gpuscope.from_frames(memory_events=training(40).tables()["memory_events"])
    row = trace.memory_waste().row(0, named=True)
    assert (row["count"], row["total_bytes"], row["saving_bytes"]) == (2, 74 * MIB, None)
    assert trace.findings().is_empty()
    with pytest.raises(gpuscope.MissingDataError, match="--accesses"):
        trace.memory_needed()


@pytest.mark.parametrize("earlier_work", [0, 100])
def test_taking_buffers_in_a_loop_is_not_growth(earlier_work):
    p = Program()
    for _ in range(earlier_work):
        p.kernel()
    layers = [p.alloc("weights", MIB) for _ in range(24)]
    for layer in layers:
        p.kernel([layer])
    p.free(*layers)
    assert p.trace().memory_growth().is_empty()
    assert ("memory-leak", "weights") not in p.findings()


@pytest.mark.parametrize("passes", [1, 8])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_one_pass_over_the_layers_is_not_growth(phase, passes):
    p = Program()
    for _ in range(passes):
        p.free(p.alloc("load", MIB, "pool"))
        for _ in range(24):
            p.alloc(phase, MIB, "pool")
    tables = {name: p.tables()[name] for name in ("memory_events", "stacks")}
    trace = gpuscope.from_frames(**tables, metadata={"key": ["fatal_error"], "value": ["Error"]})
    assert trace.memory_growth().height == (passes > 1)
    assert trace.findings()["severity"].to_list() == ["warning"] * (passes > 1)


@pytest.mark.parametrize("passes", [1, 8])
def test_forward_passes_with_nothing_between_them(passes):
    p = Program()
    for _ in range(passes):
        for name in ["stem", *["layer"] * 24, "head"]:
            p.alloc(name, MIB, "pool")
    tables = p.tables()
    outer = tables["stacks"].with_columns(pl.col("depth") + 1, function=pl.lit("forward"))
    stacks = pl.concat([tables["stacks"], outer])
    trace = gpuscope.from_frames(memory_events=tables["memory_events"], stacks=stacks)
    assert ("layer" in trace.memory_growth()["call_site"]) == (passes > 1)
    assert ("warning" in trace.findings()["severity"]) == (passes > 1)


def test_under_a_pool_only_the_drivers_own_objects_grow():
    p = Program()
    for _ in range(24):
        segment = p.alloc("tensors", MIB)
        p.alloc("handles", 4096)
        tensor = p.alloc("tensors", MIB, "pool", segment.address)
        p.kernel([tensor])
        p.free(tensor)
    leaks = p.trace().memory_waste().filter(rule="memory-leak")
    assert leaks.select("call_site", pl.col("growth_bytes") > 0).rows() == [("handles", True)]


def test_what_a_snapshot_found_in_place_is_not_growth():
    addresses = range(1, 65)
    events = {"time_ns": 0, "action": "alloc", "address": addresses, "size_bytes": MIB}
    assert gpuscope.from_frames(memory_events=pl.DataFrame(events)).memory_growth().is_empty()


@pytest.mark.parametrize("name", ["gpt2-train.bin", "before.bin"])
def test_a_healthy_training_run_has_no_leak_to_report(name):
    waste = gpuscope.load(EXAMPLES / name).memory_waste()
    assert waste.height
    assert not waste["notable"].any()
    assert waste["growth_bytes"].is_null().all()


@pytest.mark.parametrize(
    ("size", "wait", "notable"), [(10 * MIB, 2, False), (MIB // 2, 3, False), (MIB // 2, 30, True)]
)
def test_a_fix_that_saves_nothing_is_notable_by_bytes_and_wait(size, wait, notable):
    p = Program()
    idle, field = p.alloc("idle", size), p.alloc("field", 100 * MIB)
    for reads in ([idle], *[[]] * wait, [idle]):
        p.kernel(reads, [field])
    p.free(idle, field)
    (row,) = p.findings().values()
    assert (row["saving_bytes"], row["notable"]) == (0, notable)


@pytest.mark.parametrize("rule", ["early-allocation", "temporary-idleness"])
def test_a_long_wait_is_shown_before_a_brief_one(rule):
    p = Program()
    long = [p.alloc("long", 4 * MIB) for _ in range(3)]
    p.kernel(long if rule == "temporary-idleness" else [])
    for _ in range(28):
        p.kernel()
    brief = p.alloc("brief", 50 * MIB)
    for reads in ([], [brief], [], [], [brief, *long]):
        p.kernel(reads)
    p.free(brief, *long)
    shown = p.trace().memory_waste().filter("notable", rule=rule)
    assert shown["call_site"].to_list() == ["long"]


def test_ranks_and_devices_are_apart():
    tables = two_streams(1, 1).tables()
    idle = tables["memory_events"].with_columns(device=1)
    tables["memory_events"] = pl.concat([tables["memory_events"], idle], how="vertical_relaxed")
    ranks = {n: pl.concat(t.with_columns(rank=r) for r in (0, 1)) for n, t in tables.items()}
    trace = gpuscope.from_frames(**ranks)
    counts = trace.memory_waste().group_by("rank", "device", pl.col("rule") == "unused-allocation")
    expected = [(rank, device, device == 1, 3) for rank in (0, 1) for device in (0, 1)]
    assert sorted(counts.len().rows()) == expected
    assert trace.select(rank=1, device=0).memory_needed().select("rank", "device").rows() == [
        (1, 0)
    ]


def test_only_the_required_columns():
    trace = gpuscope.from_frames(
        memory_events={
            "time_ns": [1, 2, 5, 6],
            "action": ["alloc", "alloc", "free", "free"],
            "address": [100, 200, 100, 200],
            "size_bytes": [50, 70, 50, 70],
        },
        accesses={"time_ns": [3], "address": [120]},
    )
    assert trace.memory_waste().select("rule", "address").rows() == [("unused-allocation", 200)]
    assert trace.memory_heatmap(100, 1, buckets=2)["touches"].to_list() == [None, 0]


def test_streams_that_are_done_do_not_count_towards_the_limit():
    p = Program()
    a = p.alloc("a", 100)
    for stream in range(1100):
        p.kernel(stream=-1 - stream)
        p.order("sync", -1 - stream)
    p.kernel([a], stream=-1)
    p.free(a)
    assert p.findings()["early-allocation", "a"]["distance"] == 1100


def test_too_many_streams_end_the_search_and_say_so():
    p = Program()
    a = p.alloc("a", 100)
    for stream in range(1100):
        p.kernel(stream=-1 - stream)
    p.kernel([a])
    p.free(a)
    trace = p.trace()
    assert trace.memory_waste().is_empty()
    assert trace.memory_needed()["stopped_time_ns"].item() < p.now
    assert "waste-limit" in trace.known_diagnostics()["code"]


@pytest.mark.parametrize(
    "thresholds",
    [
        {"late": 1},
        {"dead-write": 1},
        {"overallocation": 80},
        {"late-free": float("nan")},
        [1],
        {"late-free": "x"},
    ],
)
def test_bad_thresholds(thresholds):
    with pytest.raises(gpuscope.UsageError, match="threshold"):
        two_streams(1, 2).findings(thresholds)
