"""A continuous recording's whole run on the Overview: the example's steps are its one window."""

from pathlib import Path

import polars as pl
import pytest

import gpuscope
from gpuscope.reports import series

EXAMPLE = Path(__file__).parents[2] / "examples/gpt2-train.bin"
SECOND = 10**9


def continued(seconds):
    """Untraced steps take 100 ms, and from the 60th second on 200 ms."""
    example = gpuscope.load(EXAMPLE)
    names = [name for name, rows in example.row_counts().items() if rows and name != "sensors"]
    tables = {name: example.table(name).collect() for name in {*names, "coverage"}}
    start_ns = example.span_ns[0] + SECOND * pl.int_range(seconds, eager=True)
    count = pl.when(pl.int_range(pl.len()) < 60).then(10).otherwise(5)
    tables["progress"] = pl.DataFrame({"start_ns": start_ns}).with_columns(
        end_ns=start_ns + SECOND, count=count, step=count.cum_sum(), total_ns=SECOND
    )
    return gpuscope.from_frames(**tables)


def test_mfu_is_scaled_to_untraced_steps_and_unknown_without_a_window():
    trace = continued(120)
    step = trace.step_summary().row(0, named=True)
    assert trace.history()["mfu"].to_list() == [
        pytest.approx(step["mfu"] * step["mean_ns"] / 1e8),
        None,
    ]
    busy = series.busy(trace, 100)["mean_share"]
    assert (busy[0] is not None, busy[-1]) == (True, None)


async def test_following_shows_the_change_once_it_has_come(explore, tmp_path):
    path = tmp_path / "trace.bin"
    continued(50).save(path)
    async with explore(lambda: gpuscope.load(path), (120, 40), [str(path)], follow=True) as user:
        assert "up to step 500" in user.screen
        assert "MFU, estimated" in user.screen
        assert "went from" not in user.screen
        continued(120).save(path)
        user.app.reopen()
        await user.settle()
        assert "near step 601, a step went from 100 ms to 200 ms" in user.screen
