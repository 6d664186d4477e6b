from host.stalled_job import Job, faulty


async def test_a_key_shows_and_hides_the_critical_path_of_a_step(explore):
    async with explore(Job().loop(9, faulty).sampled(), (120, 30)) as user:
        await user.press("2", "c")
        assert "30.0 ms" in user.line_with("critical ▏")
        assert "kernel 30.0 ms" in user.line_with("The step's critical path")
        await user.press("c")
        assert "critical" not in user.screen
