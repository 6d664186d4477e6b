"""Predictions of memory, against the same made-up job at the size that was predicted."""

import functools
import json
import random
from pathlib import Path

import polars as pl
import pytest
from made_up_training import Training

import gpuscope
from gpuscope import _core
from gpuscope._analysis.predict.checkpointing import block_numbers
from gpuscope._analysis.predict.recording import Frame
from gpuscope.cli import main

MIB, GIB = 2**20, 2**30


def recordings(*sizes, job=Training, **how):
    return {size: job(size, **how).trace() for size in sizes}


def predicted(found, size, **how):
    return gpuscope.predict_memory(found, [size], **how).row(0, named=True)


def replayed(training, settings="", capacity_bytes=None):
    return training.trace().replay(settings, capacity_bytes).row(0, named=True)


@pytest.mark.parametrize("settings", [None, "expandable_segments:True"])
@pytest.mark.parametrize("size", [1, 3, 4, 32])
def test_a_batch_is_predicted_to_the_byte(size, settings):
    row = predicted(recordings(2, 4), size, settings=settings)
    truth = replayed(Training(size), settings or "")
    for level in ("allocated", "reserved"):
        assert row[f"peak_{level}_bytes"] == truth[f"peak_{level}_bytes"]
        assert row[f"peak_{level}_low_bytes"] < truth[f"peak_{level}_bytes"]
        assert row[f"peak_{level}_high_bytes"] > truth[f"peak_{level}_bytes"]
    assert (row["estimate"], row["fits"], row["capacity_bytes"]) == (True, None, None)


@pytest.mark.parametrize("sizes", [(64, 128), (64, 96, 128), (32, 64, 96, 128)])
def test_attention_grows_with_the_square_of_the_length(sizes):
    job = functools.partial(Training, 2)
    row = predicted(recordings(*sizes, job=job), 2048)
    assert row["peak_allocated_bytes"] == pytest.approx(job(2048).peak_bytes, rel=0.002)


def test_a_third_recording_shows_growth_that_is_neither_a_line_nor_a_square():
    def job(length):
        return Training(2, length + 8)

    truth = job(1024).peak_bytes
    two, three = (predicted(recordings(*it, job=job), 1024) for it in ((64, 128), (64, 96, 128)))
    assert three["peak_allocated_bytes"] == pytest.approx(truth, rel=0.002)
    assert two["peak_allocated_bytes"] < 0.9 * truth < truth < two["peak_allocated_high_bytes"]


@pytest.mark.parametrize("length", [200, 240, 300])
def test_sequences_of_another_length_in_the_smaller_recording_widen_the_bounds(length):
    row = predicted({2: Training(2, length).trace(), 4: Training(4).trace()}, 32)
    low, high = row["peak_allocated_low_bytes"], row["peak_allocated_high_bytes"]
    assert low < Training(32).peak_bytes < high
    assert "record them at their longest" in row["note"]


def test_a_peak_beyond_what_is_read_is_not_passed_over(monkeypatch):
    monkeypatch.setattr("gpuscope._analysis.predict.recording.MOST_ALLOCATIONS", 38)
    assert "peaks later" in predicted(recordings(2, 4), 8)["note"]


def test_a_snapshot_that_starts_late_has_no_stacks_for_weights_or_the_backward_pass():
    found = {}
    for size in (2, 4):
        job = Training(size)
        lost = [number for frames, number in job.stacks.items() if frames[0][2] in (5, 10)]
        job.events = [(*event[:3], None if event[3] in lost else event[3]) for event in job.events]
        found[size] = job.trace()
    for checkpoint in (False, True):
        row, truth = (
            predicted(found, 32, checkpoint=checkpoint),
            Training(32, checkpoint=checkpoint),
        )
        assert row["peak_allocated_bytes"] == pytest.approx(truth.peak_bytes, rel=0.02)


@pytest.mark.parametrize("at_two", [0, MIB, 16 * MIB, 90 * MIB])
def test_a_workspace_that_jumps_does_not_grow_faster_than_the_size(at_two):
    found = recordings(2, 4, workspace=lambda batch: at_two if batch == 2 else 64 * MIB)
    row, least = predicted(found, 32), Training(32).peak_bytes
    assert least <= row["peak_allocated_bytes"] <= least + 8 * 64 * MIB


@pytest.mark.parametrize("steps", [(1, 4), (9, 2), (1, 1)])
def test_recordings_may_differ_in_their_steps_and_their_folders(steps):
    small, large = Training(2, steps=steps[0], script="/old/train.py"), Training(4, steps=steps[1])
    row = predicted({2: small.trace(), 4: large.trace()}, 32)
    assert row["peak_allocated_bytes"] == pytest.approx(Training(32).peak_bytes, rel=0.002)


@pytest.mark.parametrize("layers", [2, 12])
def test_checkpointing(layers):
    row = predicted(recordings(2, 4, layers=layers), 32, checkpoint=True)
    truth = Training(32, layers=layers, checkpoint=True).peak_bytes
    assert row["peak_allocated_bytes"] == pytest.approx(truth, rel=0.02)
    assert truth < 0.9 * Training(32, layers=layers).peak_bytes


def test_the_blocks_of_a_sequential_of_stages_may_be_of_several_kinds():
    stage = Frame("torch/nn/modules/container.py", "forward", 253, "")
    stacks = {at: (stage, stage, Frame("blocks.py", "forward", at, "")) for at in range(20)}
    ids = [1, 2, *[11, 12, 13] * 3]
    assert block_numbers(ids, stacks) == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_a_job_that_is_checkpointed_already_is_predicted_and_has_no_more_to_gain():
    found = recordings(2, 4, checkpoint=True)
    truth = Training(32, checkpoint=True).peak_bytes
    assert predicted(found, 32)["peak_allocated_bytes"] == pytest.approx(truth, rel=0.002)
    with pytest.raises(gpuscope.MissingDataError, match="checkpointed already"):
        predicted(found, 32, checkpoint=True)


@pytest.mark.parametrize("capacity", [2 * GIB, 5 * GIB, 11 * GIB])
def test_the_largest_size_runs_and_little_more_would(capacity):
    frame = gpuscope.predict_memory(recordings(2, 4), capacity_bytes=capacity, outside_bytes=0)
    size = frame.filter("largest")["size"].item()
    assert replayed(Training(size), "", capacity)["fits"]
    assert not replayed(Training(size + size // 9 + 1), "", capacity)["fits"]


def test_the_context_takes_room_unless_the_limit_is_a_cap():
    gpu = pl.DataFrame({"device": [0], "memory_bytes": [40 * GIB]})
    cap = pl.DataFrame({"key": ["capacity_bytes"], "value": [str(8 * GIB)]})
    for tables, expected in [
        ({"devices": gpu}, (40 * GIB, 768 * MIB)),
        ({"devices": gpu, "metadata": cap}, (8 * GIB, 0)),
    ]:
        row = predicted({size: Training(size).trace(**tables) for size in (2, 4)}, 8)
        assert (row["capacity_bytes"], row["outside_bytes"]) == expected
        assert row["margin_bytes"] == expected[0] - expected[1] - row["peak_allocated_bytes"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"layers": 5}, r"part after 4 allocations.* model.py:30 \(forward\).* \(_apply\)"),
        ({"layers": 3}, r"part after 3 allocations.* \(_apply\).* model.py:30 \(forward\)"),
        ({"script": "/home/serve.py"}, "part after 0 allocations.* train.py:5.* serve.py:5"),
        ({"checkpoint": True}, "not of the same program"),
    ],
)
def test_another_program_is_refused(other, words):
    with pytest.raises(gpuscope.UsageError, match=words):
        predicted({2: Training(2).trace(), 4: Training(4, **other).trace()}, 8)


def test_bad_arguments():
    found = recordings(2, 4)
    for given, how, words in [
        ({2: found[2]}, {}, "two sizes or more"),
        ({2: found[4], 4: found[2]}, {}, "no more memory"),
        ({2: found[2], 4: found[2]}, {}, "no more memory"),
        ({0: found[2], 4: found[4]}, {}, "a size must be from 1"),
        (found, {"capacity_bytes": 0}, "must be positive"),
        (found, {"settings": "large:True"}, "unknown allocator setting"),
        ({2: found[2], 4: Training(4).trace(fails_at=9)}, {}, "ran out of memory"),
    ]:
        with pytest.raises(gpuscope.GpuscopeError, match=words):
            predicted(given, 8, **how)


def test_alignment_against_known_insertions():
    for seed in range(20):
        draw, large, small, truth = random.Random(seed), [], [], []
        for _ in range(600):
            key, size, growth = draw.randrange(2), draw.randrange(1, 10**9), draw.choice([1, 2])
            sides = draw.choices(["both", "large", "small"], [10, 1, 1])[0]
            if sides != "small":
                large.append((key, size * growth, False))
                truth.append(len(small) if sides == "both" else None)
            if sides != "large":
                small.append((key, size, False))
        # The last may be anything, since one sequence is allowed to go on.
        found = _core.align(large, small, 2)[:-8]
        wrong = [true for pair, true in zip(found, truth, strict=False) if true not in (None, pair)]
        assert len(wrong) <= len(found) / 100


def test_ways_out_are_what_making_them_frees():
    job = Training(32, layers=12)
    fixes = job.trace().memory_fixes(3 * GIB)
    saved = dict(fixes.select("fix", "saving_bytes").iter_rows())
    assert list(saved) == ["checkpointing", "half the batch", "chunked loss", "sharding"]
    for fix, mended in [
        ("checkpointing", Training(32, layers=12, checkpoint=True)),
        ("half the batch", Training(16, layers=12)),
    ]:
        assert saved[fix] == pytest.approx(job.peak_bytes - mended.peak_bytes, rel=0.06)
    assert saved["chunked loss"] == 2 * job.tokens * 8192 * 7 / 8
    assert set(fixes["needed_bytes"]) == {job.peak_bytes - 3 * GIB}
    assert fixes["enough"].to_list() == [True, True, False, False]


def test_a_failure_in_the_optimizer_is_not_blamed_on_the_batch():
    job = Training(1, 8, steps=1, layers=12)
    fixes = job.trace(fails_at=len(job.events) - 25).memory_fixes()
    assert fixes["fix"].to_list() == ["sharding", "fused optimizer"]


@pytest.fixture
def files(tmp_path):
    for size in (2, 4):
        Training(size).trace().save(tmp_path / f"{size}.bin")
    return [f"{size}={tmp_path}/{size}.bin" for size in (2, 4)]


def test_the_command(files, tmp_path, capsys):
    arguments = ["fit", *files, "--capacity", "8GiB"]
    assert main([*arguments, "--format", "json", "--plot", str(tmp_path / "fit.svg")]) == 0
    found = json.loads(capsys.readouterr().out)
    [best] = found["fit"]
    assert found["checkpointing"][-1]["size"] > 1.5 * best["size"]
    held = pl.DataFrame(found["growth"])
    assert held["size_bytes"].sum() == Training(best["size"]).peak_bytes
    assert held["layer"][0] == "model.py:10 (forward)"
    assert held.filter(kind="parameters")["growth_bytes"].item() == 0
    assert f"largest that fits: {best['size']}" in (tmp_path / "fit.svg").read_text()
    assert main(arguments) == 0
    assert f"The largest size that fits in 8.00 GiB is {best['size']}." in capsys.readouterr().out


@pytest.mark.parametrize("command", ["fit", "memory"])
def test_a_capacity_alone_says_whether_the_job_fits(files, command, capsys):
    for capacity, verdict in (("1GiB", "The job fits in"), ("200MiB", "The job does not fit in")):
        assert main([command, files[1][2:], "--capacity", capacity]) == 0
        words = capsys.readouterr().out
        assert verdict in words.splitlines()[0]
        assert ("half the batch" in words) == ("not" in verdict)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.bin", "b.bin"], "a.bin lacks its size"),
        (["2=a.bin", "2=b.bin"], "the same size"),
        (["2=a.bin", "4=b.bin"], "a.bin"),
        (["--sizes", "2,4", "--", "python", "train.py"], "put {} where the size goes"),
    ],
)
def test_bad_commands(arguments, words, capsys):
    assert main(["fit", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_resnet_at_eight_times_its_batch(shared):
    found = {size: shared / f"data/recorded/jobs/resnet-{size}.bin" for size in (8, 16)}
    row = predicted(found, 128)
    assert row["peak_allocated_bytes"] == pytest.approx(6_136_126_976, rel=0.05)
    assert row["peak_reserved_bytes"] == pytest.approx(7_446_986_752, rel=0.1)
    row = predicted(found, 128, checkpoint=True)
    assert row["peak_allocated_bytes"] == pytest.approx(2_889_119_744, rel=0.15)


def test_gpt2_at_eight_times_its_batch(capsys):
    """The true peaks are those of the same job on the H200 that recorded it."""
    found = {size: Path(__file__).parents[2] / f"examples/batch-{size}.bin" for size in (2, 4)}
    row = predicted(found, 32)
    assert row["peak_allocated_bytes"] == pytest.approx(4_602_500_608, rel=0.015)
    assert row["peak_reserved_bytes"] == pytest.approx(5_354_029_056, rel=0.05)
    row = predicted(found, 32, checkpoint=True)
    assert row["peak_allocated_bytes"] == pytest.approx(3_510_246_912, rel=0.05)
    assert main(["fit", *(f"{size}={path}" for size, path in found.items()), "--capacity=24G"]) == 0
    words = capsys.readouterr().out
    assert "GPT2LMHeadModel.transformer.h.*.mlp.act" in words
    assert "expandable_segments:True it is" in words
