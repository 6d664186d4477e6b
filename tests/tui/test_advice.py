"""From a finding on the Overview to its evidence."""

import polars as pl
from diagnose.made_up import MIB, MS, Job

HOSTILE = "[bold]<b>\x1b[31m漢字"


def stalled():
    """It waits for its host, and one of its two kernels has too few blocks."""
    job = Job()
    for step in range(12):
        job.launch(3 * MS, "wide")
        job.launch(2 * MS, HOSTILE, grid_x=20)
        job.work((15 + (step == 7)) * MS)
    job.count("wide", ns=3 * MS, read=24e8, written=24e8, dfma=1e9)
    return job


async def test_each_finding_leads_to_its_evidence(explore):
    async with explore(stalled().trace()) as user:
        assert "the host was busy with something else" in user.screen
        assert "[bold]<b>\\x1b[31m漢" in user.line_with("too-few-blocks")
        await user.press("enter")
        view = user.app.page.view
        assert user.app.page.TITLE == "Timeline"
        assert 110 * MS < view.cursor_ns < 121 * MS
        assert view.span.length_ns < user.app.scope.bounds.length_ns

        await user.press("1", "j")
        assert "20 blocks of 256 threads" in user.screen
        await user.press("enter")
        assert user.line_with("漢字").split()[2:5] == ["100%", "0.0231", "warps"]

        await user.press("1", "j", "i")
        assert "narrower" in user.screen
        await user.press("escape", "enter")
        assert "80.0%" in user.line_with("memory")
        assert "roofs: 2.00 TB/s, 9.75 TFLOP/s in fp64" in user.screen
        assert "667 GFLOP/s" in user.line_with("●")


async def test_a_kernel_shows_its_occupancy_and_its_roofs(explore):
    async with explore(stalled().trace(), size=(160, 45)) as user:
        await user.press("3")
        assert "80.0% of the DRAM roof and 6.8% of the FLOP roof" in user.screen
        assert user.line_with("100000").split()[-9:-5] == ["256", "100%", "116", "12"]
        await user.press("T", "T")
        assert "host" in user.lines[3]
        await user.press("enter")
        assert 110 * MS < user.app.page.view.cursor_ns < 121 * MS


async def test_evidence_on_another_rank_narrows_to_it(explore):
    tables = {name: pl.DataFrame(rows) for name, rows in stalled().tables.items() if rows}
    quiet = pl.DataFrame(
        {"start_ns": [0], "end_ns": [MS], "name": ["k"], "device": [0], "rank": [0]}
    )
    tables = {name: frame.with_columns(rank=pl.lit(1, pl.Int64)) for name, frame in tables.items()}
    tables["kernels"] = pl.concat([quiet, tables["kernels"]], how="diagonal")
    async with explore(Job().trace(**tables)) as user:
        await user.press("enter")
        assert "rank 1 GPU 0" in user.lines[-1]
        assert 110 * MS < user.app.page.view.cursor_ns < 121 * MS


async def test_a_failure_leads_to_memory(explore):
    events = [(0, "alloc", 1 << 30, 900 * MIB), (MS, "oom", None, 200 * MIB)]
    memory = pl.DataFrame(events, ["time_ns", "action", "address", "size_bytes"], orient="row")
    async with explore(Job().trace(memory_events=memory.with_columns(device=0))) as user:
        assert "out-of-memory" in user.line_with("error")
        await user.press("j", "enter")
        assert "At the failure" in user.screen


async def test_counters_alone_open_on_the_roofline(explore):
    job = Job()
    job.count(ns=MS, read=1e8, written=1e8, ffma=1e9)
    async with explore(job.trace()) as user:
        await user.press("3")
        assert "2.00 TFLOP/s" in user.line_with("●")
