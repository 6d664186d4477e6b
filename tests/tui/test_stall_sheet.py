import pytest
from host.stalled_job import Job, faulty


@pytest.fixture
def stalled(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("".join(f"statement_{n}()\n" for n in range(1, 100)))
    monkeypatch.chdir(tmp_path)
    return Job().loop(60, faulty).sampled()


async def test_enter_on_a_finding_shows_its_stack_beside_the_source(explore, stalled):
    line = stalled.findings()["subject"][0].split(":")[1].split()[0]
    async with explore(stalled, (120, 30)) as user:
        await user.press("enter")
        assert f"statement_{line}()" in user.line_with("▶")
        assert f"train.py:{line} (train)" in user.screen
        await user.press("escape")
        assert "statement_" not in user.screen


async def test_each_frame_of_a_stall_has_its_own_source(explore, stalled):
    async with explore(stalled, (120, 30)) as user:
        await user.press("3")
        user.app.page.reveal("", "Stalls")
        await user.press("slash", *"loader", "enter", "enter")
        assert "statement_10()" in user.line_with("▶")
        await user.press("k")
        assert "To see the source" in user.screen
