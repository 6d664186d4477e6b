"""What a user does, key by key, on the small job of conftest.py."""

import json
import threading
from pathlib import Path

import polars as pl
import pytest

import gpuscope
from gpuscope._engine.limits import report

MIB = 1 << 20


async def test_the_overview_leads_from_a_call_site_to_its_source(explore, trace):
    async with explore(trace) as user:
        assert "800 MiB at the peak" in user.screen
        assert user.lines[1].startswith(" Steps  ")
        assert "50.0 ms matmul" in user.screen
        assert "No loss or damage" in user.screen
        await user.pilot.double_click(offset=user.place_of("train.py:6"))
        await user.settle()
        assert "At the peak, 0.610 s" in user.screen
        assert "weights = load_weights()" in user.line_with("▶")


async def test_kernels_sort_filter_and_export(explore, trace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with explore(trace) as user:
        await user.press("3")
        assert "500 ms" in user.lines[3]
        assert "gemm<float, 128>" in user.lines[3]
        assert "void cutlass::gemm<float, 128>(float const*, float*)" in user.screen
        assert user.lines[user.row_of("grid") + 1].split()[-4:] == ["256", "10", "50.0", "ms"]

        await user.pilot.click(offset=user.place_of("count"))
        await user.settle()
        assert "softmax" in user.lines[3]
        await user.press("r")
        assert "rare" in user.lines[3]

        await user.press("slash", "M", "A", "enter", "e", "enter")
        assert "rare" not in user.screen
        assert pl.read_csv(tmp_path / "kernels.csv")["count"].to_list() == [10, 30]
        await user.press("escape")
        assert "rare" in user.lines[3]


async def test_the_timeline_zooms_from_the_run_to_one_kernel(explore, trace):
    async with explore(trace) as user:
        await user.press("2")
        assert all(lane in user.screen for lane in ("stream 7", "stream 9", "copy h2d", "ranges"))
        await user.press("slash", "R", "a", "r", "enter")
        assert "1.00 ms  rare" in user.screen
        assert "▏rare" in user.line_with("stream 9")
        await user.press("enter")
        assert user.app.page.view.span.length_ns == 3_000_000
        await user.press("0")
        assert user.app.page.view.span == user.app.scope.bounds


async def test_a_kernel_leads_to_its_runs_in_turn(explore, trace):
    async with explore(trace) as user:
        await user.press("3", "j", "enter")
        assert "5.00 ms  softmax" in user.screen
        starts = []
        for key in "nnNNN":
            await user.press(key)
            starts.append((user.app.page.view.cursor_ns - trace.span_ns[0]) / 1e6 - 2.5)
        assert starts == [65, 75, 65, 55, 975]


async def test_a_row_leads_to_its_own_name_and_no_longer_one(explore):
    names = ["log_softmax", "softmax", "", "log_softmax"]
    kernels = {"start_ns": [0, 1000, 2000, 3000], "end_ns": [100, 1900, 2500, 3100], "name": names}
    async with explore(gpuscope.from_frames(kernels=kernels)) as user:
        await user.press("3", "enter", "n")
        assert "900 ns  softmax" in user.screen
        await user.press("3", "j", "enter")
        assert user.app.page.view.cursor_ns == 2250
        await user.press("slash", "z", "enter")
        assert "No event matches “z”." in user.screen


async def test_the_timeline_says_whose_memory_and_power_it_shows(explore, tables):
    small = tables["memory_events"].head(2)
    memory = pl.concat([small, tables["memory_events"].with_columns(device=1)])
    sensors = pl.concat([tables["sensors"], tables["sensors"].with_columns(device=1)])
    trace = gpuscope.from_frames(**{**tables, "memory_events": memory, "sensors": sensors})
    async with explore(trace) as user:
        await user.press("2")
        assert "allocated 300 MiB" in user.line_with("Memory, rank 0 GPU 1")
        assert "Power, rank 0 GPU 0" in user.screen


async def test_the_shares_of_the_peak_count_what_is_older_than_the_trace(explore, tmp_path):
    levels = {"Device Type": 1, "Device Id": 0, "Total Reserved": 8 * MIB}
    levels |= {"Addr": 4096, "Bytes": MIB, "Total Allocated": 4 * MIB}
    event = {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": 5, "args": levels}
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": [event]}))
    async with explore(gpuscope.load(tmp_path / "t.json")) as user:
        assert "75.0%" in user.line_with("(from before the trace)")
        assert "25.0%" in user.line_with("(no stack)")


async def test_every_screen_follows_a_selected_span(explore, trace):
    async with explore(trace) as user:
        await user.press("5", "2", "j", "j", "j", "g", "x")
        assert "0.000–0.100 s" in user.lines[-1]
        await user.press("5")
        assert "▏0.08 s" in user.screen
        await user.press("3")
        assert "50.0 ms" in user.lines[3]
        assert "rare" not in user.screen
        await user.press("1")
        assert "300 MiB at the peak" in user.screen
        await user.press("escape")
        assert "800 MiB at the peak" in user.screen


async def test_dragging_selects_the_columns_dragged_over(explore, trace):
    async with explore(trace, size=(113, 30)) as user:
        await user.press("2")
        await user.pilot.mouse_down(offset=(22, 2))
        await user.pilot.hover(offset=(31, 2))
        await user.pilot.mouse_up(offset=(31, 2))
        await user.settle()
        assert [(t - trace.span_ns[0]) // 10**6 for t in user.app.scope.span] == [100, 200]


async def test_memory_follows_its_cursor_through_each_view(explore, trace):
    async with explore(trace) as user:
        await user.press("4")
        assert "700 MiB" in user.line_with("train.py:2 (forward)")
        assert "return layer(x)" in user.line_with("▶")
        await user.press("c")
        assert "700 MiB" in user.line_with("train.py:7 (train)")
        assert "forward(weights)" in user.line_with("▶")
        await user.press("enter", "j")
        assert "return layer(x)" in user.line_with("▶")
        await user.press("t")
        assert "from 0.610 s, lives for 70.0 ms" in user.screen
        await user.press("t")
        assert "224 MiB free" in user.screen
        await user.press("H")
        assert "724 MiB free" in user.screen
        await user.press("p", "t")
        assert "expandable_segments" in user.screen


async def test_memory_opens_at_a_failure(explore, tables):
    events = tables["memory_events"]
    failure = events.tail(1).with_columns(
        pl.col("time_ns") + 10**7,
        action=pl.lit("oom"),
        address=pl.lit(None, pl.Int64),
        size_bytes=pl.lit(4096 * MIB, pl.Int64),
    )
    trace = gpuscope.from_frames(**{**tables, "memory_events": pl.concat([events, failure])})
    async with explore(trace) as user:
        assert "Out of memory" in user.screen
        await user.press("enter")
        assert "At the failure, 0.990 s" in user.screen
        assert "4.00 GiB" in user.screen


async def test_the_overview_of_a_fatal_failure_shows_what_was_held_then(explore):
    trace = gpuscope.load(Path(__file__).parents[2] / "examples/out-of-memory.pickle.gz")
    async with explore(trace, size=(100, 36)) as user:
        assert "Memory at the failure" in user.screen
        assert "1.39 GiB" in user.line_with("(the backward pass)")
        await user.press("4")
        assert "1.39 GiB" in user.line_with("(the backward pass)")


async def test_a_click_on_a_tab_opens_it(explore, trace):
    async with explore(trace) as user:
        for tab in ("3 Kernels", "Copies"):
            await user.pilot.click(offset=user.place_of(tab))
            await user.settle()
        assert "h2d" in user.screen


async def test_energy_shows_the_measured_total(explore, trace):
    total = gpuscope.reports.text.energy(trace.energy_summary()["total_j"][0])
    async with explore(trace) as user:
        await user.press("5")
        assert f"Measured: {total}" in user.screen
        assert "gemm<float, 128>" in user.lines[user.row_of("≈energy") + 1]


async def test_a_rank_is_chosen_for_every_screen(explore, tables):
    kernels = tables["kernels"]
    both = pl.concat([kernels.with_columns(rank=0), kernels.head(3).with_columns(rank=1)])
    async with explore(gpuscope.from_frames(kernels=both)) as user:
        await user.press("3")
        assert "650 ms" in user.lines[3]
        await user.press("right_square_bracket", "right_square_bracket")
        assert "rank 1" in user.lines[-1]
        assert "150 ms" in user.lines[3]
        await user.press("left_square_bracket")
        assert "500 ms" in user.lines[3]


async def test_the_heat_map_opens_on_the_rank_that_came_late(explore):
    ms, rows = 10**6, []
    for step in range(12):
        for rank in range(3):
            begins = (step * 100 + (60 if (step, rank) == (7, 2) else 20)) * ms
            ends = (step * 100 + (65 if step == 7 else 25)) * ms
            rows.append((step * 100 * ms, begins, "gemm", rank))
            rows.append((begins, ends, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", rank))
    kernels = pl.DataFrame(rows, ["start_ns", "end_ns", "name", "rank"], orient="row")
    steps = kernels.filter(name="gemm").with_columns(name=pl.lit("step"))
    trace = gpuscope.from_frames(kernels=kernels.with_columns(device=0), ranges=steps)
    async with explore(trace) as user:
        await user.press("6")
        assert "rank 2 waited 0 s, and came 40.0 ms late" in user.screen
        assert "●" in user.line_with("rank 2 ")
        await user.press("k")
        assert "rank 1 waited 40.0 ms." in user.screen
        await user.press("enter")
        assert user.app.page.TITLE == "Timeline"
        assert user.app.scope.gpu.rank == 1


async def test_following_takes_in_what_was_written(explore, tables, tmp_path):
    path = tmp_path / "trace.bin"
    async with explore(lambda: gpuscope.load(path), paths=[str(path)], follow=True) as user:
        assert user.app.scope is None
        await user.press("3")
        for rows, total in ((2, "100 ms"), (5, "250 ms")):
            gpuscope.from_frames(kernels=tables["kernels"].head(rows)).save(path)
            user.app.reopen()
            await user.settle()
            assert total in user.lines[3]


async def test_keys_do_not_wait_for_a_scan(explore, tables, monkeypatch):
    release = threading.Event()
    summary = gpuscope.Trace.api_summary
    monkeypatch.setattr(gpuscope.Trace, "api_summary", lambda t: release.wait() and summary(t))
    async with explore(gpuscope.from_frames(**tables)) as user:
        await user.press("3", "t", "t")
        try:
            await user.pilot.press("t", "j", "question_mark")
            assert "Sort by the next column" in user.screen
            assert user.app.workers
        finally:
            release.set()


async def test_a_hidden_screen_gives_way_to_the_one_in_view(explore, tables, monkeypatch):
    freed, calls = threading.Event(), []
    copies, growth = gpuscope.Trace.copy_summary, gpuscope.Trace.memory_growth

    def hog(trace):
        calls.append(trace)
        try:
            while not freed.wait(0.001):
                report(1, 2)
        finally:
            freed.set()
        return copies(trace)

    def held_up(trace, layer):
        while not freed.wait(0.001):
            report(0, 0)
        return growth(trace)

    monkeypatch.setattr(gpuscope.Trace, "copy_summary", hog)
    monkeypatch.setattr(gpuscope.Trace, "memory_growth", held_up)
    async with explore(gpuscope.from_frames(**tables)) as user:
        await user.press("3", "t")
        await user.press("4", "t", "t", "t", "3")
        await user.pilot.press("t", "4", "t")
        await user.settle()
        await user.press("3")
        assert "h2d" in user.screen
        assert len(calls) == 2


async def test_the_palette_runs_a_binding(explore, trace):
    async with explore(trace) as user:
        await user.press("colon", *"to energy")
        await user.app.workers.wait_for_complete()
        await user.press("enter")
        await user.pilot.pause()
        assert user.app.page.TITLE == "Energy"


@pytest.mark.parametrize("page", "12345")
async def test_a_screen_with_no_data_says_how_to_record_it(explore, page):
    trace = gpuscope.from_frames(api_calls={"start_ns": [], "end_ns": [], "name": []})
    async with explore(trace) as user:
        await user.press(page)
        assert "`gpuscope record" in " ".join(user.screen.split())


async def test_charts_open_on_the_job_and_not_on_a_long_power_log(explore, tables):
    early = tables["sensors"].with_columns(pl.col("time_ns") - 60 * 10**9)
    sensors = pl.concat([early, tables["sensors"]])
    async with explore(gpuscope.from_frames(**{**tables, "sensors": sensors})) as user:
        assert user.lines[user.row_of("Fix first") - 1].count(" ") < 20
        for page in "24":
            await user.press(page)
            assert user.app.page.view.span.length_ns < 1.5e9


async def test_blocks_with_no_stack_unfold_into_their_ranges(explore, tables):
    events = tables["memory_events"].drop("stack")
    async with explore(gpuscope.from_frames(**{**tables, "memory_events": events})) as user:
        await user.press("4")
        assert user.lines[user.row_of("(no stack)") + 1].endswith(" step")


async def test_a_narrow_table_shows_both_ends_of_an_interval(explore, trace):
    async with explore(trace) as user:
        await user.press("5")
        assert " to " in user.line_with("95% from")
