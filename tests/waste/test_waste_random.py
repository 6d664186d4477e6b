"""Each rule, each saving and each peak against its naive version."""

import contextlib
import json
import random
from collections import Counter, defaultdict

import polars as pl
import pytest
from waste.naive import Naive, touched
from waste.programs import Program

import gpuscope


def random_program(seed):
    rng, program, live = random.Random(seed), Program(), []
    streams = rng.choice([[0], [1, 2], [0, 1, 10, 11]])

    def spans(most):
        for buffer in rng.sample(live, min(len(live), rng.randint(0, most))):
            start = rng.choice([0, 0, 10, 20, 30])
            stop = rng.choice([buffer.size, buffer.size, start + 10])
            yield buffer[start : stop : rng.choice([1, 1, 3])]

    def plain(span):
        return span and span.buffer[span.start : span.stop]

    for _ in range(60):
        stream, event, dice = rng.choice(streams), rng.randrange(2), rng.random()
        if dice < 0.22 or not live:
            site, layer = f"site{rng.randrange(4)}", rng.choice(["driver", "driver", "pool"])
            live.append(program.alloc(site, rng.choice([40, 42, 44, 45, 90]), layer))
        elif dice < 0.38:
            program.free(live.pop(rng.randrange(len(live))))
        elif dice < 0.62:
            program.kernel(list(spans(2)), list(spans(1)), stream)
        elif dice < 0.74:
            program.copy(plain(next(spans(1), None)), plain(next(spans(1), None)), stream)
        elif dice < 0.82:
            program.memset(rng.choice(live), stream)
        elif dice < 0.94:
            program.order(rng.choice(["record", "wait"]), stream, event)
        else:
            program.order("sync", *rng.choice([(None, None), (stream, None), (None, event)]))
    return program


@pytest.fixture(scope="module")
def cases():
    programs = map(random_program, range(60))
    return [(program.trace(), Naive(program)) for program in programs]


def test_each_object(cases):
    seen = Counter()
    for trace, naive in cases:
        rows = trace.memory_waste(by_object=True).to_dicts()
        found = {(row["rule"], row["address"]): row for row in rows}
        assert len(found) == len(rows)
        assert set(found) == {(rule, buffer.address) for rule, buffer in naive.findings}
        for (rule, buffer), (figures, _) in naive.findings.items():
            expected = figures | {"saving_bytes": naive.saving([(rule, buffer)]), "likely": False}
            row = found[rule, buffer.address]
            assert {name: row[name] for name in expected} == pytest.approx(expected), row
            seen[rule] += 1
    assert len(seen) == 10
    assert min(seen.values()) >= 10


def test_folded_by_call_site(cases):
    for trace, naive in cases:
        groups = defaultdict(list)
        for rule, buffer in naive.findings:
            groups[rule, buffer.name, buffer.layer].append((rule, buffer))
        expected = {key: (len(keys), naive.saving(keys)) for key, keys in groups.items()}
        frame = trace.memory_waste()
        assert frame["saving_bytes"].is_sorted(descending=True)
        rows = {(r["rule"], r["call_site"], r["layer"]): r for r in frame.to_dicts()}
        for key in [key for key, row in rows.items() if row["growth_bytes"] is not None]:
            del rows[key]
            expected.pop(key, None)
        assert {key: (row["count"], row["saving_bytes"]) for key, row in rows.items()} == expected


def test_the_peaks(cases):
    for trace, naive in cases:
        for row in trace.memory_needed().to_dicts():
            layer = row["layer"]
            buffers = [buffer for buffer in naive.program.buffers if buffer.layer == layer]
            appetites = (
                sum(len(touched(call.reads + call.writes, buffer)) for buffer in buffers)
                for call in naive.work
                if call.kind == "kernel"
            )
            assert row["peak_bytes"] == naive.peak(layer)
            assert row["peak_bytes"] == trace.memory_summary(layer=layer)["peak_allocated_bytes"][0]
            assert row["trimmed_peak_bytes"] == naive.peak(layer, map(naive.trimmed.get, buffers))
            assert row["mended_peak_bytes"] == naive.peak(layer, map(naive.mended.get, buffers))
            assert (row["kernel_bytes"] or 0) == max(appetites, default=0)
            assert (row["kernel_bytes"] or 0) <= row["mended_peak_bytes"]


@pytest.mark.parametrize("window_bytes", [0, 1500, 4000])
def test_a_run_that_is_compacted_in_windows(cases, monkeypatch, window_bytes):
    """With one stream nothing changes but the donors. With more, some waste may be missed."""

    def results(trace):
        found = {}
        for by_object, key in ((False, "call_site"), (True, "address")):
            rows = trace.memory_waste(by_object=by_object).drop("notable").to_dicts()
            found |= {(row["rule"], row["layer"], row[key]): row for row in rows}
        kept = {key: row for key, row in found.items() if key[0] != "redundant-allocation"}
        return kept, trace.memory_needed().to_dicts()

    wholes = [results(trace) for trace, _ in cases]
    monkeypatch.setattr("gpuscope._analysis.waste._WINDOW_BYTES", window_bytes)
    seen = Counter()
    for (_, naive), (whole, whole_needs) in zip(cases, wholes, strict=True):
        found, needs = results(naive.program.trace())
        if len({call.stream for call in naive.work}) == 1:
            assert (found, needs) == (whole, whole_needs)
            seen["one stream"] += 1
            continue
        for key, row in [(key, row) for key, row in found.items() if not row["likely"]]:
            assert row["saving_bytes"] <= whole[key]["saving_bytes"]
            assert row["count"] <= whole[key]["count"]
            seen[row == whole[key]] += 1
        for row, truth in zip(needs, whole_needs, strict=True):
            assert (row["peak_bytes"], row["objects"]) == (truth["peak_bytes"], truth["objects"])
            for name in ["trimmed_peak_bytes", "mended_peak_bytes"] * (not row["likely"]):
                assert truth[name] <= row[name] <= row["peak_bytes"]
    assert seen["one stream"] >= 10
    assert seen[True] > 20 * seen[False]


def test_heat_maps(cases):
    for trace, naive in cases[:15]:
        for buffer in naive.program.buffers:
            expected = [
                sum(
                    span.touches
                    for span in use.reads + use.writes
                    if span.buffer is buffer and span.start <= byte < span.stop
                )
                for use in naive.uses(buffer)
                for byte in range(buffer.size)
            ]
            place = buffer.address + 3, buffer.start_ns
            assert trace.memory_heatmap(*place, buckets=999)["touches"].to_list() == expected
            coarse = trace.memory_heatmap(*place, buckets=7, steps=3)
            assert coarse.height <= 21
            assert (coarse["touches"] * coarse["size_bytes"]).sum() == pytest.approx(sum(expected))
            assert coarse["operations"].sum() == 7 * len(naive.uses(buffer))


@pytest.mark.parametrize("seed", range(4))
def test_nonsense_gives_rows_or_a_clear_error(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuscope._analysis.waste._WINDOW_BYTES", [1 << 20, 1000][seed % 2])
    rng = random.Random(seed)
    numbers = [0, 1, 2, 40, 41, 100, -1, -50, 2**47, 2**63 - 1, -(2**63) + 1]
    for _ in range(10):
        tables = random_program(rng.randrange(999)).tables()
        for name in ("memory_events", "operations", "accesses"):
            rows = tables[name].to_dicts()
            for row in rng.sample(rows, len(rows) // 2):
                column, other = rng.choice(list(row)), rng.choice(rows)
                wild = rng.choice(numbers) if type(row[column]) is int else None
                row[column] = other[column] if rng.random() < 0.6 or "time" in column else wild
            tables[name] = pl.DataFrame(rows, tables[name].schema)
        tables["operations"] = tables["operations"].with_columns(
            sampled_share=rng.choice([None, 0.0, 1e-300, 0.5, 7.0, float("nan")])
        )
        trace = gpuscope.from_frames(**tables).select(start_ns=rng.choice([None, 200]))
        waste = trace.memory_waste()
        assert (waste["saving_bytes"].fill_null(0) <= waste["peak_bytes"]).all()
        assert (trace.memory_needed()["mended_peak_bytes"] >= 0).all()
        trace.export(tmp_path / "out.json", objects=True)
        json.loads((tmp_path / "out.json").read_text())
        for address, start_ns in waste.select("address", "start_ns").head(3).rows():
            with contextlib.suppress(gpuscope.UsageError):
                trace.memory_heatmap(address, start_ns)
