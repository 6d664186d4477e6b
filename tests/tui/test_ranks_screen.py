"""The groups, the chain of waits and a hang, on the Ranks screen."""

import pickle

from ranks.parallel_job import Job

import gpuscope


async def test_every_table_of_a_parallel_job_shows(explore):
    job = Job(2, 2, 2, 6, slow=lambda step, rank: 1.5 if rank == 5 else 1)
    async with explore(gpuscope.from_frames(**job.tables()), size=(110, 36)) as user:
        await user.press("6")
        assert "Rank 5 is the straggler" in user.screen
        await user.press("tab", "t", "t")
        assert "keeps waiting" in user.screen
        for heading in ("exposed", "messages from", "bubbles", "No rank is at fault"):
            await user.press("t", "enter")
            assert heading in user.screen


async def test_a_hang_leads_to_its_table(explore, tmp_path):
    entry = {"process_group": ("0", "default_pg"), "profiling_name": "nccl:all_reduce"}
    entry |= {"collective_seq_id": 7, "time_created_ns": 18 * 10**17, "state": "started"}
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2]"}}
    for rank in (0, 2):
        dump = {"version": "2.9", "pg_config": config, "entries": [entry]}
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(dump))
    async with explore(gpuscope.load(tmp_path)) as user:
        assert "rank 1" in user.line_with("hang")
        await user.press("enter", "enter")
        assert "0, 2" in user.line_with("no_dump")
