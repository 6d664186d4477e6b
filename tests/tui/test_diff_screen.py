"""The Diff screen."""

import polars as pl
import pytest

import gpuscope
from gpuscope.tui.opening import Opener

ODD = "[b]old\x1b[31m"


@pytest.fixture(scope="module")
def earlier(tables):
    """Its softmaxes took four fifths of the time, and it had another kernel in place of `rare`."""
    softmax = pl.col("name") == "softmax"
    kernels = tables["kernels"].with_columns(
        pl.col("end_ns") - softmax * 1_000_000, pl.col("name").replace("rare", ODD)
    )
    return gpuscope.from_frames(**tables | {"kernels": kernels})


def against(trace):
    return {"against": Opener(lambda: trace, ["old.bin"])}


async def test_it_opens_on_the_change_and_leads_to_the_kernel(explore, trace, earlier):
    async with explore(trace, **against(earlier)) as user:
        assert "since old.bin" in user.screen
        first = user.lines[user.row_of("amount") + 1].split()
        assert first[:5] + first[-3:] == [
            "+25.0%",
            "+3.00",
            "ms",
            "12.0",
            "ms",
            "kernel",
            "time",
            "softmax",
        ]
        assert "Durations before" in user.screen
        await user.press("enter")
        assert user.app.page.TITLE == "Kernels"
        assert "softmax ─" in user.screen


async def test_views_sorting_and_export(explore, trace, earlier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with explore(trace, size=(160, 45), **against(earlier)) as user:
        assert "gemm" not in user.screen
        await user.press("t")
        assert "within noise" in user.line_with("gemm")
        await user.press("s", "s", "r")
        assert "vanished" in user.lines[user.row_of("amount") + 1]
        await user.press("enter")
        assert "only in the earlier trace" in user.screen
        await user.press("t", "e", "enter")
        assert r"[b]old\x1b[31m" in user.lines[user.row_of("amount") + 1]
        assert "\x1b" not in user.screen
        saved = pl.read_csv("changes.csv")
        assert (saved.columns, saved.height) == (gpuscope.diff(earlier, trace).columns, 4)


async def test_naming_the_other_trace(explore, trace, earlier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier.save("a")
    async with explore(trace) as user:
        await user.press("7")
        assert "--against" in user.screen
        await user.press("o", "b", "enter")
        assert "cannot read b" in user.screen
        await user.press("o", "a", "enter")
        assert "+3.00 ms" in user.line_with("softmax")
        await user.press("p")
        assert "+30.0 ms" in user.line_with("softmax")
        await user.press("i")
        assert "150 ms" in user.line_with("after")
