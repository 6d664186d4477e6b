"""Whole screens as text. After a wanted change, run with GPUSCOPE_UPDATE_SNAPSHOTS=1."""

import os
from pathlib import Path

import pytest

import gpuscope

SCREENS = {"timeline": "2+++", "kernels": "3j", "address_map": "4tt"}


@pytest.mark.parametrize("name", SCREENS)
async def test_a_screen_is_as_it_was(explore, tables, name):
    # Energies are estimates, which a better fit may move.
    async with explore(gpuscope.from_frames(**{**tables, "sensors": None})) as user:
        await user.press(*(key.replace("+", "plus") for key in SCREENS[name]))
        path = Path(__file__).with_name("snapshots") / f"{name}.txt"
        if os.environ.get("GPUSCOPE_UPDATE_SNAPSHOTS"):
            path.write_text(f"{user.screen}\n", "utf-8")
        assert user.lines == path.read_text("utf-8").splitlines()
