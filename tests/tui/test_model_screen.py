"""The Model screen, on the example."""

from pathlib import Path

import gpuscope

EXAMPLE = Path(__file__).parents[2] / "examples/gpt2-train.bin"


async def test_a_finding_leads_to_its_layer_and_on_to_its_operators(explore):
    async with explore(gpuscope.load(EXAMPLE), (120, 30)) as user:
        await user.press("enter")
        assert "MFU" in user.screen
        assert all(unit in user.line_with("│ head") for unit in ("ms", "TFLOP/s", "GiB", " J"))
        await user.press("enter")
        assert "768x50257" in user.screen
        assert "attention" not in user.screen


async def test_layers_close_and_unfold(explore):
    async with explore(gpuscope.load(EXAMPLE)) as user:
        await user.press("8", "j", "enter")
        assert "blocks ▸" in user.screen
        assert "qkv" not in user.screen
        await user.press("enter", "f")
        assert "blocks.*" not in user.screen
        assert user.screen.count("qkv") > 1


async def test_a_job_without_modules_opens_on_its_categories(explore, trace):
    async with explore(trace) as user:
        await user.press("8")
        assert "(matmul)" in user.screen
