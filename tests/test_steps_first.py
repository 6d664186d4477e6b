"""The report, the page and the notebook open with the steps, and keep start-up apart."""

import json
from pathlib import Path

import polars as pl
import pytest

import gpuscope
from gpuscope.reports import findings, headlines, html
from gpuscope.reports.catalog import report

MS = 10**6


def job(ranks=1, gemm_ms=70):
    """After five seconds of start-up, 20 steps of 100 ms. Each has a gemm and 20 ms of softmax."""
    starts = range(5000, 7000, 100)
    kernels = [(0, 1, "init"), (4999, 5000, "init")] + [
        (t, t + gemm_ms, "sm90_xmma_gemm") for t in starts
    ]
    kernels += [(t + 80, t + 100, "softmax_warp_forward") for t in starts]

    def table(rows):
        frame = pl.DataFrame(sorted(rows), ["start_ns", "end_ns", "name"], orient="row")
        frame = frame.with_columns(pl.col("start_ns", "end_ns") * MS)
        return pl.concat(frame.with_columns(rank=rank) for rank in range(ranks))

    ranges = table((t, t + 100, "step") for t in starts)
    return gpuscope.from_frames(kernels=table(kernels).with_columns(device=0), ranges=ranges)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_report_opens_with_one_gpu_s_step(cli, tmp_path, ranks):
    job(ranks).save(tmp_path / "t.bin")
    first, second, third = cli("report", tmp_path / "t.bin").stdout.split("\n\n")[:3]
    assert first.startswith("Steps ")
    assert "of 100 ms (median 100 ms, slowest 100 ms)" in first
    assert "s of start-up" in first
    assert second.startswith("A step    GPU 90.0 ms: matmul 70.0 ms, ")
    assert "Waiting 10.0 ms" in second
    assert third.startswith("Fix first")


def test_scripts_get_the_steps_and_csv_is_still_the_run(cli, tmp_path):
    job().save(tmp_path / "t.bin")
    tables = json.loads(cli("report", tmp_path / "t.bin", "--format", "json").stdout)
    assert tables["steps"][0]["mean_ns"] == 100 * MS
    assert sum(row["time_ns"] for row in tables["step_breakdown"]) == pytest.approx(100 * MS)
    assert cli("report", tmp_path / "t.bin", "--format", "csv").stdout.startswith("start_ns,end_ns")


def test_start_up_is_in_no_headline():
    trace = job()
    assert headlines.time(trace).details[0] == "90.0% busy"
    assert "90.0% busy" in trace._repr_html_()
    page = html.render(trace, report(trace))
    assert "matmul 70.0 ms" in page
    assert page.index("<h2>Steps") < page.index("<h2>A step") < page.index("<h2>Fix first")


def test_with_no_finding_it_says_what_the_time_goes_to():
    assert "The time goes to: 80% matmul, 20% " in findings.ranked(job(gemm_ms=80)).notes[0]


def test_with_no_steps_it_describes_the_whole_run(cli, tmp_path):
    kernels = {"start_ns": [0, 3 * MS], "end_ns": [MS, 4 * MS], "name": ["sgemm", "other"]}
    gpuscope.from_frames(kernels=kernels).save(tmp_path / "t.bin")
    said = cli("report", tmp_path / "t.bin").stdout
    assert "all figures are of the whole run" in said
    assert "The run   GPU 2.00 ms: matmul 1.00 ms, other 1.00 ms." in said
    assert "Waiting 2.00 ms" in said


def test_a_saving_of_time_reads_as_the_step_before_and_after():
    row = {"saving_bytes": None, "step_ns": 127 * MS, "fixed_step_ns": 95 * MS}
    row |= {"saving_ns": 320 * MS, "saving_low_ns": 160 * MS, "saving_high_ns": 400 * MS}
    assert findings._saving(row)[1:] == ("step 127 -> 95.0 ms", "87.0 to 111 ms")


def test_files_that_were_not_closed_get_one_warning(cli, tmp_path):
    whole = job(3)
    for rank in whole.ranks:
        whole.select(rank=rank).save(path := tmp_path / f"{rank}.bin")
        path.write_bytes(path.read_bytes()[:-48])
    [line] = [it for it in cli("report", tmp_path).stderr.splitlines() if "was not closed" in it]
    assert line.endswith("(and so for 2 more)")


def test_a_step_of_several_phases_is_called_their_mean():
    trace = gpuscope.load(Path(__file__).parent / "data/serve-graph.bin")
    assert "A step here is the mean over all phases." in findings.ranked(trace).notes
