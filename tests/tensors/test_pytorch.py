"""PyTorch's allocator, through the real collector and a stand-in for PyTorch."""

import signal

import polars as pl
import pytest

from gpuscope.errors import DamagedTraceWarning

MIB = 1 << 20

RANDOM_JOB = """
    import json, random, torch
    rng = random.Random(7)
    live = []
    for step in range(600):
        if live and rng.random() < 0.45:
            tensor = live.pop(rng.randrange(len(live)))
            if rng.random() < 0.1:
                tensor.record_stream()
            del tensor
        else:
            size = int(2 ** rng.uniform(0, 23.5))
            live.append(torch.Tensor(size, rng.randrange(2), rng.choice([0, 0, 77])))
        if step % 150 == 149:
            torch.cuda.empty_cache()
        if step == 300:
            {midway}
    print(json.dumps([allocator.peaks for allocator in torch._C.allocators]))
"""


def peaks(events):
    """The plainest reading of the events."""
    now = {"requested": 0, "allocated": 0, "reserved": 0}
    highest, deferred = dict(now), set()
    for event in events.iter_rows(named=True):
        action, size = event["action"], event["size_bytes"]
        if action == "alloc":
            now["requested"] += event["requested_bytes"]
            now["allocated"] += size
        elif action == "free_requested":
            deferred.add(event["address"])
            now["allocated"] -= size
        elif action == "free":
            now["requested"] -= event["requested_bytes"]
            now["allocated"] -= 0 if event["address"] in deferred else size
            deferred.discard(event["address"])
        elif action != "oom":
            now["reserved"] += size if action in ("segment_alloc", "segment_map") else -size
        highest = {name: max(value, highest[name]) for name, value in now.items()}
    return highest


@pytest.mark.parametrize(
    ("settings", "midway"),
    [
        ("", "pass"),
        ("expandable_segments:True", "pass"),
        ("roundup_power2_divisions:4", "pass"),
        ("", "torch._C._accelerator_setAllocatorSettings('roundup_power2_divisions:4')"),
    ],
)
def test_peaks_equal_the_allocators_own(job, settings, midway):
    run = job(RANDOM_JOB.format(midway=midway), env={"PYTORCH_ALLOC_CONF": settings})
    events = run.events("pytorch")
    assert [peaks(events.filter(device=device)) for device in (0, 1)] == run.json
    assert run.metadata("allocator_settings")[0] == settings
    assert ("allocator-settings-changed" in run.codes) == (midway != "pass")
    assert run.stderr_warnings == []


def test_settings_follow_pytorchs_rules_for_strings_and_dictionaries(job):
    source = """
        import torch
        torch.Tensor(100)
        torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
        torch._C._accelerator_setAllocatorSettingsDict({"roundup_power2_divisions": {">": 1, 4: 2}})
        torch._C._accelerator_setAllocatorSettingsDict({"max_split_size_mb": None})
    """
    run = job(source, env={"PYTORCH_ALLOC_CONF": "max_non_split_rounding_mb:40"})
    assert run.metadata("allocator_settings") == [
        "max_non_split_rounding_mb:40",
        "max_split_size_mb:64",
        "max_split_size_mb:64,roundup_power2_divisions:[4:2,>:1]",
        "roundup_power2_divisions:[4:2,>:1]",
    ]


def test_each_event_has_its_sizes_stream_and_pool(job):
    run = job("""
        import torch
        plain = torch.Tensor(1000, stream=5)
        private = torch.Tensor(19_000_000, pool=40)
        private.record_stream()
        del private, plain
        torch.cuda.empty_cache()
    """)
    columns = "action", "size_bytes", "requested_bytes", "stream", "pool"
    assert run.events("pytorch").select(columns).rows() == [
        ("segment_alloc", 2 * MIB, None, 5, None),
        ("alloc", 1024, 1000, 5, None),
        ("segment_alloc", 20 * MIB, None, 0, 1),
        ("alloc", 19_000_320, 19_000_000, 0, 1),
        ("free_requested", 19_000_320, 19_000_000, 0, 1),
        ("free", 1024, 1000, 5, None),
        ("free", 19_000_320, 19_000_000, 0, 1),
        ("segment_free", 2 * MIB, None, 5, None),
        ("segment_free", 20 * MIB, None, 0, 1),
    ]


def test_an_uncaught_failure_leaves_its_request_cap_and_line(job):
    run = job(
        """
        import sys, torch
        assert sys.excepthook is sys.__excepthook__
        torch.cuda.set_per_process_memory_fraction(0.25)
        kept = torch.Tensor(200 << 20)
        torch.Tensor(100_000_001)  # fatal
        """,
        status=1,
    )
    failure = run.events("pytorch").filter(action="oom").row(0, named=True)
    assert (failure["size_bytes"], failure["address"]) == (100_000_256, None)
    assert failure["device_free_bytes"] == 824 * MIB
    assert run.own_lines(failure["stack"]) == [run.line("fatal")]
    assert run.metadata("capacity_bytes") == [str(256 * MIB)]
    assert run.metadata("fatal_error") == ["OutOfMemoryError"]


def test_a_failure_that_is_caught_is_not_called_fatal(job):
    run = job("""
        import torch
        try:
            torch.Tensor(1 << 40)
        except torch._C.OutOfMemoryError:
            pass
    """)
    assert run.events("pytorch")["action"].to_list() == ["oom"]
    assert run.metadata("fatal_error") == []


def test_sigkill_loses_under_two_seconds(job):
    run = job(
        """
        import os, time, torch
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            torch.Tensor(100)
        print(time.time_ns(), flush=True)
        os.kill(os.getpid(), 9)
        """,
        status=-signal.SIGKILL,
    )
    with pytest.warns(DamagedTraceWarning):
        events = run.events("pytorch")
    assert run.json - events["time_ns"].max() < 2e9
    assert run.own_lines(events.filter(action="alloc")["stack"][-1]) != []


def test_the_jobs_own_history_is_as_it_would_be(job):
    run = job("""
        import json, torch
        torch.cuda.memory._record_memory_history()
        kept = torch.Tensor(100)
        print(json.dumps([action for action, *_ in torch._C.history]))
    """)
    assert run.json == [3, 0]
    assert run.events("pytorch").filter(action="alloc").height == 1


def test_the_backward_pass_is_put_down_to_the_line_that_started_it(job):
    run = job("""
        import torch
        torch.autograd.backward(1111)  # first
        torch.autograd.backward(2222)  # second
        torch.Tensor(5)
        torch.autograd.backward(3333, makes_gradient=False)
    """)
    stacks = dict(run.events("pytorch").filter(action="alloc")["requested_bytes", "stack"].rows())
    assert run.frames(stacks[1111])["function"].to_list() == ["backward", "<module>"]
    assert run.own_lines(stacks[1111]) == [run.line("first")]
    assert run.own_lines(stacks[2222]) == [run.line("second")]
    assert run.frames(stacks[3333])["function"].to_list() == ["<backward>"]


def test_a_thread_that_holds_the_gil_and_waits_for_the_allocator_is_no_deadlock(job):
    run = job("""
        import ctypes, threading, torch
        torch.cuda.init()
        take_lock = ctypes.PyDLL(torch._C.c10._name).take_lock
        def allocate():
            for address in range(512, 512 * 20_001, 512):
                torch._C.c10.tell(0, 0, address, 512, 0, 0)  # here
        thread = threading.Thread(target=allocate)
        import sys; sys.setswitchinterval(1e-5)
        thread.start()
        while thread.is_alive():
            take_lock()
    """)
    events = run.events("pytorch")
    assert events.height == 20_000
    assert run.own_lines(events["stack"].unique().item()) == [run.line("here")]


def test_a_forked_worker_that_frees_a_tensor_adds_nothing(job):
    run = job("""
        import os, torch
        kept = torch.Tensor(100)
        if os.fork() == 0:
            del kept
            os._exit(0)
        assert os.wait()[1] == 0
        os._exit(0)
    """)
    assert run.events("pytorch")["action"].to_list() == ["segment_alloc", "alloc"]


def test_recordings_from_inside_start_with_what_is_live(job, tmp_path):
    run = job(
        f"""
        import json, sys, torch, gpuscope
        torch.cuda.set_per_process_memory_fraction(0.5)
        kept = [torch.Tensor(size) for size in (1, 5 << 20, (14 << 20) + 1)]
        finders, setter = list(sys.meta_path), torch._C._cuda_setMemoryFraction
        totals = []
        for name in ("first.bin", "second.bin"):
            with gpuscope.record({str(tmp_path)!r} + "/" + name):
                kept.append(torch.Tensor(3_000_000, device=1))
                totals.append([allocator.totals() for allocator in torch._C.allocators])
                del kept[1]
            kept.append(torch.Tensor(7_000_000))
            assert (sys.meta_path, torch._C._cuda_setMemoryFraction) == (finders, setter)
        print(json.dumps(totals))
        """,
        recorded=False,
    )
    for name, totals in zip(["first.bin", "second.bin"], run.json, strict=True):
        part = run.with_trace(tmp_path / name)
        events = part.events("pytorch")
        assert [peaks(events.filter(device=device)) for device in (0, 1)] == totals
        assert events.filter(action="free")["size_bytes"].null_count() == 0
        assert events.filter(pl.col("stack").is_not_null(), action="alloc").height == 1
        assert "partial" in part.metadata("history")
        assert part.metadata("capacity_bytes") == [str(512 * MIB)]


SMALL_JOB = "import torch; kept = torch.Tensor(100, pool=3); print(1)"


@pytest.mark.parametrize(("version", "pool"), [("2.2.2", None), ("2.7.1", None), ("2.8.0", 1)])
def test_pool_ids_are_read_only_where_they_exist(job, version, pool):
    run = job(SMALL_JOB, env={"STANDIN_TORCH_VERSION": version})
    assert run.events("pytorch").filter(action="alloc")["pool"].to_list() == [pool]


@pytest.mark.parametrize("version", ["1.13.1", "2.1.2", "2.99.0", "3.0.0", "nonsense"])
def test_an_unknown_release_gets_one_warning_and_runs_on(job, version):
    run = job(SMALL_JOB, env={"STANDIN_TORCH_VERSION": version})
    assert run.json == 1
    assert len(run.stderr_warnings) == 1
    assert f"Tensors are not recorded under PyTorch {version}" in run.stderr_warnings[0]


def test_a_stripped_library_gets_one_warning_and_runs_on(job, stripped_libraries):
    run = job(SMALL_JOB, env={"STANDIN_TORCH_LIBRARIES": str(stripped_libraries)})
    assert run.json == 1
    assert len(run.stderr_warnings) == 1
    assert "stripped" in run.stderr_warnings[0]


def test_an_allocator_of_another_class_is_left_alone(job):
    run = job("import torch; torch._C.c10.replace_allocator();" + SMALL_JOB)
    assert run.json == 1
    assert "not the native one" in run.stderr_warnings[0]


def test_the_stream_ordered_backend_is_noted_without_a_warning(job):
    source = "import gpuscope.pool as pool;" + SMALL_JOB + "; pool.alloc('mine', 512, 512)"
    run = job(source, env={"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert run.events("pytorch").is_empty()
    assert "tensors-other-allocator" in run.codes
    assert run.stderr_warnings == []


def test_no_tensors_and_no_operators_hook_nothing(job):
    source = """
        import json, sys, torch, gpuscope.pool
        kept = torch.Tensor(100)
        gpuscope.pool.alloc("mine", 512, 512)
        print(json.dumps("_gpuscope_hooks" in sys.modules))
    """
    run = job(source, "--no-tensors", "--no-operators")
    assert run.json is False
    assert run.events("pytorch").is_empty()
    assert run.events("mine").height == 1


def test_a_delayed_recording_starts_with_the_live_blocks_and_their_stacks(job):
    source = """
        import os, time, torch
        kept = torch.Tensor(1000)  # early
        torch.Tensor(2000)
        while time.time_ns() < int(os.environ["GPUSCOPE_START_NS"]):
            time.sleep(0.01)
        late = torch.Tensor(3000)
    """
    run = job(source, "--delay=2")
    blocks = run.events("pytorch").filter(action="alloc")
    assert blocks["requested_bytes"].to_list() == [1000, 3000]
    assert run.own_lines(blocks["stack"][0]) == [run.line("early")]
    assert run.metadata("history") == ["partial"]


def test_a_failure_between_windows_has_its_cause_and_its_lines(job):
    source = """
        import gpu, gpuscope, torch
        torch.cuda.set_per_process_memory_fraction(0.25)
        leaked = []
        while True:
            with gpuscope.range("step"):
                passing = torch.Tensor(30 << 20)  # passing
                leaked.append(torch.Tensor(2 << 20))  # leak
                gpu.launch()
                del passing
        """
    run = job(source, "--continuous", status=1)
    failure = run.trace.explain_oom().row(0, named=True)
    assert failure["time_ns"] > run.trace.coverage.collect()["end_ns"].max()
    assert run.events("pytorch").filter(size_bytes=30 << 20, action="alloc").height < 20
    live = run.events("pytorch").filter(action="alloc", size_bytes=2 << 20)
    assert live.height > 100
    assert run.own_lines(live["stack"].unique().item()) == [run.line("leak")]
    run.path.unlink()
    whole = job(source, status=1).trace.explain_oom().row(0, named=True)
    for name in ("cause", "fatal", "request_bytes", "allocated_bytes", "call_site"):
        assert failure[name] == whole[name], name


def test_small_tensors_between_windows_have_their_lines_once_there_are_more_of_them(job):
    source = """
        import gpu, gpuscope, torch
        leaked = []
        for number in range(200):
            with gpuscope.range("step"):
                passing = [torch.Tensor(4096) for _ in range(10)]
                del passing
                if number >= 100:
                    leaked.append(torch.Tensor(2048))  # leak
                gpu.launch()
        kept = torch.Tensor(2 << 20)  # large
        import os; os._exit(0)  # so that they are never freed
        """
    run = job(source, "--continuous")
    blocks = run.events("pytorch").filter(action="alloc")
    leaked = blocks.filter(size_bytes=2048)["stack"]
    assert leaked.len() == 100
    assert 0 < leaked.null_count() <= 10 * 4096 / 2048
    assert run.own_lines(leaked[-1]) == [run.line("leak")]
    assert run.own_lines(blocks["stack"][-1]) == [run.line("large")]
    assert run.trace.progress.collect()["peak_allocated_bytes"].max() == 100 * 2048 + (2 << 20)
