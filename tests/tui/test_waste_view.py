"""The Memory screen's view of wasted memory."""

import pytest
from waste.programs import Program

KIB = 1024


@pytest.fixture(scope="module")
def wasteful():
    p = Program()
    table, slices = p.alloc("a.cu:1", 256 * KIB), p.alloc("a.cu:2\x1b[2J", 1024 * KIB)
    for start in range(0, slices.size, 256 * KIB):
        hot, cold = table[:KIB:100], table[KIB:]
        p.kernel([hot, cold], [slices[start : start + 256 * KIB]], name="[b]fill")
    p.free(slices)
    p.kernel([table], name="unsampled", observed="objects")
    p.free(table)
    return p.trace()


def heat(user):
    return [line.split()[-1] for line in user.lines if line.startswith(" [b]fill")]


@pytest.mark.parametrize("size", [(80, 24), (160, 45)])
async def test_each_finding_has_its_heat_map(explore, wasteful, size):
    async with explore(wasteful, size) as user:
        await user.press("4", "a")
        assert "Peak 1.25 MiB · first to last use 1.25 MiB · all fixed 512 KiB" in user.screen
        assert "768 KiB  sliced-access" in user.screen
        assert "Allocate one slice" in user.screen
        assert "\x1b" not in user.screen
        starts = [row.index("█") / len(row) for row in heat(user)]
        assert starts == pytest.approx([0, 0.25, 0.5, 0.75], abs=0.02)

        await user.press("j")
        assert "Keep the hot part in shared memory." in user.screen
        assert {row.rstrip("░") for row in heat(user)} == {"█"}
        await user.press("tab")
        assert "at 0 B: touched up to 100× a byte" in user.screen
        await user.press("l")
        assert "touched up to 1.00× a byte" in user.screen
        await user.press("G")
        assert "5/5 · it read the object" in user.screen


async def test_any_live_block_has_one(explore, wasteful):
    async with explore(wasteful) as user:
        await user.press("4", "t", "j", "a")
        assert "256 KiB from a.cu:1" in user.screen
        assert "1/5" in user.screen
        await user.press("tab", "j", "k")
        assert "1.00 MiB from a.cu:2" in user.screen
        await user.press("t")
        assert "At the peak" in user.screen


async def test_a_finding_leads_to_its_row(explore, wasteful):
    async with explore(wasteful) as user:
        await user.press("j", "enter")
        assert "Keep the hot part in shared memory." in user.screen
        assert "256 KiB from a.cu:1" in user.screen


async def test_without_accesses_there_are_only_leaks(explore, trace):
    async with explore(trace) as user:
        await user.press("4", "a")
        assert "memory-leak" in user.screen
        assert "has no memory accesses" in user.screen
