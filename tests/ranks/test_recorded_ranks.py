"""The collector's record of NCCL, and hangs read from it, through the stand-ins."""

import os
import shutil
import signal
import textwrap
import time
from contextlib import suppress

import polars as pl
import pytest
import standins

import gpuscope

pytestmark = pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")

PRELUDE = """
import gpu, nccl, os, signal, sys, time
rank, FOREVER = int(sys.argv[1]), 10**12
gpu.start()
def stop():
    time.sleep(60)
"""


def command(folder, code, ranks, *flags):
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(code))
    each = f'for r in {" ".join(map(str, ranks))}; do "$0" "$1" $r & done; wait'
    job = ["sh", "-c", each, standins.python("")[0], folder / "job.py"]
    return standins.recorded(job, folder / "t.bin", "--no-tensors", *flags)


def record(folder, code, ranks=(0,), **env):
    done = standins.run(command(folder, code, ranks), **env)
    assert "Traceback" not in done.stderr
    return gpuscope.load(folder / "t.bin")


def test_calls_are_numbered_in_each_communicator(tmp_path):
    code = """
        nccl.init(0xfedcba9876543210, 4, 2)
        nccl.create("CommSplit", 0xb, 0xfedcba9876543210, 4, 2, 0)
        for _ in range(2):
            nccl.call("AllReduce", 0xfedcba9876543210, 64)
            nccl.call("Send", 0xfedcba9876543210, 8, 3)
            nccl.call("AllGather", 0xb, 16)
        nccl.call("CommDestroy", 0xb, 2, 1, 0, ns=0)
        gpu.synchronize()
    """
    trace, world, split = record(tmp_path, code), "fedcba9876543210", f"{0xB:016x}"
    calls = trace.collective_calls.sort("time_ns").collect()
    assert calls["kind", "communicator", "sequence", "size_bytes", "peer_position"].rows() == [
        row
        for n in (1, 2)
        for row in [
            ("all_reduce", world, n, 64, None),
            ("send", world, None, 8, 3),
            ("all_gather", split, n, 16, None),
        ]
    ]
    assert calls["stack"].null_count() == 0
    groups = trace.communicators.collect()["communicator", "size", "position"].rows()
    assert groups == [(world, 4, 2), (split, None, None), (split, 2, 1)]
    assert trace.ranks == [2]
    assert "open-range" not in trace.diagnostics.collect()["code"]


def test_a_replayed_kernel_has_the_call_that_was_captured(tmp_path):
    """The first graph is never replayed, and the second has two calls in one group."""
    code = """
        nccl.call("AllReduce", 1, 1)
        for sizes in ([500], [20, 30]):
            gpu.capture(True)
            for size in sizes:
                nccl.call("AllReduce", 1, size, ns=0)
            gpu.add_node()
            nccl.call("AllReduce", 2, 7, ns=0)
            gpu.add_node()
            gpu.capture(False)
        gpu.instantiate_graph(0)
        gpu.launch("ncclDevKernel_AllReduce", 4, graph=1)
        nccl.call("AllReduce", 2, 9)
        gpu.synchronize()
    """
    found = record(tmp_path, code).collectives().collect()
    rows = found.select(pl.col("communicator").cast(int), "size_bytes").rows()
    assert rows == [(1, 1), (1, 50), (2, 7), (1, 50), (2, 7), (2, 9)]


def test_a_process_with_several_gpus_is_no_member_and_counts_no_sequence(tmp_path, cli):
    code = """
        for device in range(2):
            nccl.init(1, 4, 2 + device, device)
        for device in range(2):
            nccl.call("AllReduce", 1, 64)
        gpu.synchronize()
    """
    trace = record(tmp_path, code)
    assert trace.collective_calls.collect()["sequence"].to_list() == [None, None]
    assert trace.ranks == [0]
    assert cli("check", tmp_path / "t.bin", "--fail-on", "hang").returncode == 0


@pytest.mark.parametrize(
    ("env", "communicator"), [({}, 1), ({"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}, 1), ({}, 0)]
)
def test_ranks_come_from_nccl_where_the_launcher_gives_none(tmp_path, env, communicator):
    """A communicator that initialises without blocking has no hash yet."""
    code = f"""
        nccl.init(2 + rank // 2, 2 - rank // 2, rank % 2)
        nccl.init({communicator}, 3, rank)
        gpu.launch(f"rank{{rank}}")
        gpu.synchronize()
    """
    trace = record(tmp_path, code, [2, 0, 1], **env)
    names = [(rank, f"rank{rank}") for rank in range(3)]
    assert trace.kernels.sort("rank").collect()["rank", "name"].rows() == names
    assert not {"rank-assigned", "ranks-missing"} & {*trace.diagnostics.collect()["code"]}
    trace.save(tmp_path / "saved.bin")
    assert gpuscope.load(tmp_path / "saved.bin").ranks == [0, 1, 2]


def test_a_straggler_is_named_with_its_line(tmp_path):
    """Both ranks leave a collective at one agreed time, as they would once the last has come."""
    code = """
        def load_batch():
            time.sleep(0.06 if rank == 1 else 0.001)
        nccl.init(1, 2, rank)
        folder = os.path.dirname(__file__)
        open(f"{folder}/{rank}", "w").close()
        while not os.path.exists(f"{folder}/{1 - rank}"):
            time.sleep(0.01)
        end_ns = max(os.stat(f"{folder}/{it}").st_mtime_ns for it in range(2)) + 2 * 10**8
        for _ in range(16):
            load_batch()
            gpu.launch("gemm"), gpu.launch("relu")
            end_ns += 15 * 10**7
            nccl.call("AllReduce", 1, 64, ns=max(end_ns - time.time_ns(), 1000))
            gpu.synchronize()
    """
    (verdict,) = record(tmp_path, code, range(2)).explain_waits().to_dicts()
    assert (verdict["rank"], verdict["cause"]) == (1, "host")
    assert "job.py:9 (load_batch)" in verdict["message"]


STEPS = """
    nccl.init(1, 3, rank)
    for _ in range(4):
        gpu.launch("gemm")
        nccl.call("AllReduce", 1, 64)
    gpu.synchronize()
    time.sleep(0.3)
"""
WAIT = """
    gpu.launch("gemm")
    nccl.call("AllReduce", 1, 64, ns=FOREVER)
    gpu.launch("later")
    gpu.synchronize()
"""
HANGS = {
    "missing": "if rank == 1: stop()",
    "mismatch": "if rank == 1: nccl.call('AllReduce', 1, 32, ns=FOREVER)",
    "dead": "if rank == 1: time.sleep(1.2), os.kill(os.getpid(), signal.SIGKILL)",
    "kernel": "if rank == 1: gpu.launch('spin', ns=FOREVER), gpu.synchronize()",
    "graph": "gpu.launch('ncclDevKernel', graph=1)\n"
    "    stop() if rank == 1 else gpu.launch('ncclDevKernel', ns=FOREVER, graph=1), stop()",
    "split": "stop() if rank == 1 else nccl.call('AllReduce', 2, 64, ns=FOREVER), stop()",
    "aborted": "stop() if rank == 1 else nccl.call('AllReduce', 1, 64, ns=65 * 10**8), stop()",
    "network": "pass",
    "named": "if rank == 1: gpu.launch('spin', ns=FOREVER)",
}
ALONE = {
    "alone": "gpu.launch('before', 3), gpu.launch('spin', ns=FOREVER), gpu.launch('after'), stop()",
    "slow": "gpu.launch('before', 3), gpu.launch('spin', ns=25 * 10**8), gpu.launch('after')\n"
    "stop()",
}


LONG_LOOP = """
    import gpuscope
    nccl.init(1, 3, rank)
    for number in range(200):
        with gpuscope.range("step"):
            gpu.launch("gemm"), nccl.call("AllReduce", 1, 64), time.sleep(0.01)
"""
UNTRACED = {f"untraced {name}": HANGS[name] for name in ("missing", "mismatch", "dead", "network")}


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    """Copies of the files of jobs that still hang, each taken once it covers long enough."""
    root, jobs = tmp_path_factory.mktemp("hangs"), {}
    codes = {name: f"{STEPS}    {fault}{WAIT}" for name, fault in HANGS.items()} | ALONE
    codes |= {name: f"{LONG_LOOP}    {fault}{WAIT}" for name, fault in UNTRACED.items()}
    for name, code in codes.items():
        (root / name).mkdir()
        ranks, flags = range(1 if name in ALONE else 3), ["--continuous"] * (name in UNTRACED)
        jobs[name] = standins.start(command(root / name, code, ranks, *flags))

    def has_stood(name):
        time.sleep(0.2)
        with suppress(gpuscope.ReadError):
            trace = gpuscope.load(root / name / "t.bin")
            launched = trace.api_calls.group_by("rank").agg(pl.max("start_ns")).collect()
            if launched.height == (1 if name in ALONE else 3):
                needed_ns = 8 * 10**9 if name == "aborted" else 6 * 10**9
                if name in UNTRACED:
                    calls = trace.collective_calls.collect()
                    is_all = calls.filter(pl.col("sequence") >= 200)["rank"].n_unique() == 3
                    return is_all and trace.span_ns[1] - calls["time_ns"].max() > needed_ns
                began_ns = trace.kernels.filter(pl.col("name") != "after").select(
                    pl.max("start_ns")
                )
                return trace.span_ns[1] - (began_ns.collect().item() or 2**63) > needed_ns
        return False

    try:
        for name in sorted(jobs, key=lambda name: name == "aborted"):
            standins.wait_for(lambda name=name: has_stood(name))
            shutil.copytree(root / name, root / f"{name}-live")
    finally:
        for job in jobs.values():
            os.killpg(job.pid, signal.SIGKILL)
            standins.finish(job)
    return lambda name: root / f"{name}-live/t.bin"


@pytest.mark.parametrize(
    ("name", "cause", "sequence", "words"),
    [
        ("missing", "missing", 5, "Its host was at job.py:6 (stop)."),
        ("mismatch", "mismatch", 5, "on 32 bytes where ranks 0, 2 called all_reduce on 64 bytes"),
        ("dead", "dead", 5, "has exited, was killed or is frozen"),
        ("kernel", "kernel", 5, "The kernel spin had not ended"),
        ("named", "kernel", None, "The kernel spin had not ended"),
        ("graph", "missing", None, "job.py:6 (stop)"),
        ("split", "missing", None, "job.py:6 (stop)"),
        ("aborted", "missing", 5, "job.py:6 (stop)"),
        ("untraced missing", "missing", 201, "Its host was at job.py:6 (stop)."),
        ("untraced mismatch", "mismatch", 201, "on 32 bytes where ranks 0, 2"),
        ("untraced dead", "dead", 201, "has exited, was killed or is frozen"),
    ],
)
def test_a_job_that_still_hangs_is_explained(hung, name, cause, sequence, words):
    (row,) = gpuscope.load(hung(name)).explain_hang().to_dicts()
    assert (row["rank"], row["cause"], row["sequence"]) == (1, cause, sequence)
    assert row["waiting_ranks"] == [0, 2]
    assert words in row["message"]


@pytest.mark.parametrize("name", ["network", "untraced network"])
def test_no_rank_is_named_where_all_have_called(hung, name):
    assert gpuscope.load(hung(name)).explain_hang().is_empty()


@pytest.mark.parametrize("name", ["missing", "graph", "split"])
def test_the_guilty_rank_may_leave_no_file(hung, name, tmp_path):
    for path in hung(name).parent.rglob("*.bin"):
        shutil.copy(path, tmp_path / "one.bin")
        (rank,) = gpuscope.load(tmp_path / "one.bin").ranks
        (tmp_path / "one.bin").rename(tmp_path / f"{rank}.bin")
    found = gpuscope.load([tmp_path / "0.bin", tmp_path / "2.bin"]).explain_hang()
    assert found["rank", "cause", "waiting_ranks"].rows() == [(1, "no_dump", [0, 2])]


def test_one_process_whose_kernel_never_ends(hung, cli):
    trace = gpuscope.load(hung("alone"))
    assert trace.kernels.collect()["name"].to_list() == ["before"] * 3
    assert trace.findings()["rule", "severity"].row(0) == ("hang", "error")
    for command in ("ranks", "report", "check"):
        assert "is stuck on its GPU" in " ".join(cli(command, hung("alone")).stdout.split())
    assert cli("check", hung("alone"), "--fail-on", "hang").returncode == 1


def test_a_long_kernel_keeps_its_times_and_is_no_hang(hung):
    trace = gpuscope.load(hung("slow"))
    assert trace.unfinished_kernels.collect()["name"].to_list() == ["spin", "after"]
    kernels = trace.kernels.sort("start_ns").select("name", pl.col("end_ns") - pl.col("start_ns"))
    assert kernels.collect().rows() == [
        *[("before", 1000)] * 3,
        ("spin", 25 * 10**8),
        ("after", 1000),
    ]
    assert trace.explain_hang().is_empty()
    assert trace.api_calls.select(pl.col("correlation").is_unique().all()).collect().item()
