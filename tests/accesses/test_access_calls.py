"""What every level of `--accesses` makes of the driver's calls."""

import json
import shutil
import sys

import pytest
import standins
from test_record import codes, facts, rows
from touched import operations

import gpuscope

A, B, C, SIZE = 1 << 30, 2 << 30, 3 << 30, 1 << 16


def named(*addresses, size=SIZE):
    return [("argument", address, size, None) for address in addresses]


def test_arguments_name_objects_however_they_are_passed(record):
    code = """
    for how in (307, 442, 477, 652, "packed"):
        launch("_Z4axpyPf", [A + 8, 5, [7, C + SIZE - 1, A], B + SIZE], how=how)
    launch("nothing")
    launch("refused", [A], status=1)
    free(A)
    launch("stale", [A])
    """
    trace = record("args", code).trace
    *five, nothing, stale = operations(trace, "kernel")
    assert [(k.name, k.observed, k.touched) for k in five] == [
        ("axpy(float*)", "args", named(A, C))
    ] * 5
    assert [k.stream_kind for k in five] == ["legacy", "blocking", "legacy", "legacy", "legacy"]
    assert (nothing.touched, stale.name, stale.touched) == ([], "stale", [])
    assert (facts(trace)["accesses"], facts(trace)["timing"]) == ("args", "distorted")
    assert "timings-distorted" in codes(trace)


def test_a_driver_that_hides_the_arguments_leaves_the_kernel_unobserved(record):
    trace = record("args", 'launch("k", [A])', STANDIN_OLD_DRIVER=1).trace
    assert [(k.observed, k.touched) for k in operations(trace)] == [("none", [])]


@pytest.mark.parametrize("level", ["args", "objects"])
def test_copies_and_memsets_have_their_bytes(record, level):
    code = """
    HOST, PINNED, FAR = 1 << 20, 1 << 21, 1 << 44
    call(39, pointer(PINNED), 64), alloc(FAR, SIZE)
    call(276, A + 4, HOST, 100)
    call(279, PINNED, B, 8, 4)
    call(280, A, B, 16)
    call(319, FAR, 2, A, 1, 32, 4)
    call(251, C, 7, 10)
    call(224, C, 512, 7, 8, 3, 4)
    call(289, pointer(8, 1, 2, 0, A, 0, 512, 0, 0, 2, 0, B, 0, 64, 64, 3), 4)
    call(291, pointer(0, 1, 2, 0, 2, 0, A, 0, 0, 256, 4, *[0] * 4, 3, *[0] * 6, 16, 2, 2), 4)
    call(796, pointer(A, B), pointer(C, C + 8), pointer(8, 4), 2, 0, 0, 0, 4)
    call(798, 1, 0, 0, 4)
    call(280, A, B, 16, status=1)
    """
    trace = record(level, code).trace
    found = operations(trace, "copy", "set")
    assert [each.touched for each in found] == [
        [("write", A + 4, 100, 100)],
        [("read", B, 8, 8), ("write", 1 << 21, 8, 8)],
        [("read", B, 16, 16), ("write", A, 16, 16)],
        [("read", A, 32, 32), ("write", 1 << 44, 32, 32)],
        [("write", C, 40, 40)],
        [("write", C, 2 * 512 + 16, None)],
        [("read", A + 520, 2 * 512 + 64, None), ("write", B, 192, 192)],
        [("read", A + 9 * 256, 5 * 256 + 16, None)],
        [("read", C, 8, 8), ("read", C + 8, 4, 4), ("write", A, 8, 8), ("write", B, 4, 4)],
        [],
    ]
    assert [each.observed for each in found] == ["addresses"] * 9 + ["none"]
    assert all(each.stack for each in found)
    devices = dict(rows(trace.accesses, "address", "device"))
    assert (devices[A], devices[1 << 44], devices[1 << 21]) == (0, 1, None)
    # Only the first one makes the host wait.
    assert [each.kind for each in operations(trace)][:3] == ["copy", "sync", "copy"]
    assert len(operations(trace, "sync")) == 1
    if level == "objects":
        copies = trace.copies.sort("correlation")
        assert rows(copies, "correlation") == [(each.correlation,) for each in found]
        assert rows(copies, "kind", "size_bytes", "pageable")[:6] == [
            ("h2d", 100, True),
            ("d2h", 8, False),
            ("d2d", 16, False),
            ("p2p", 32, False),
            ("set", 40, None),
            ("set", 48, None),
        ]


@pytest.mark.parametrize("level", ["args", "objects"])
def test_events_waits_and_graphs(record, level):
    code = """
    call(119, 77, 3), call(295, 4, 77, 0)
    call(120, 77, status=600), call(120, 77), call(126, 4), call(440, 0), synchronize()
    setting("captured").value = 4
    launch("captured", [A], stream=4), call(119, 78, 4), call(598, pointer(1 << 40), 8, 4)
    setting("captured").value = 0
    call(514, 1, 4)
    free(A), free(0)
    """
    trace = record(level, code).trace
    assert [(o.kind, o.stream, o.stream_kind, o.event, o.observed) for o in operations(trace)] == [
        ("record", 103, "blocking", 77, None),
        ("wait", 104, "non_blocking", 77, None),
        ("sync", None, None, 77, None),
        ("sync", 104, "non_blocking", None, None),
        ("sync", 102, "blocking", None, None),
        ("sync", None, None, None, None),
        ("graph", 104, "non_blocking", None, "none"),
        ("sync", None, None, None, None),
    ]
    assert trace.memory_events.collect().height == 4


def test_allocations_sort_among_the_operations_and_have_stacks(record):
    code = """
    D = 4 << 30
    call(244, pointer(D), pointer(512), 100, 4, 4)
    launch("k", [D])
    free(D)
    call(598, pointer(D), 64, 4), call(600, D, 4)
    call(551, D, SIZE), call(551, D + SIZE, SIZE), call(552, D, 2 * SIZE)
    call(243, pointer(D), 8, status=2)
    """
    trace = record("args", code).trace
    events = trace.memory_events.sort("time_ns").slice(3)
    d = 4 << 30
    assert rows(events, "action", "address", "size_bytes", "stream") == [
        ("alloc", d, 2048, None),
        ("free", d, 2048, None),
        ("alloc", d, 64, 104),
        ("free", d, 64, 104),
        *((action, d + n * SIZE, SIZE, None) for action in ("alloc", "free") for n in (0, 1)),
    ]
    (allocated,), (freed,) = rows(events, "time_ns")[:2]
    kernel, sync = operations(trace)
    assert allocated < kernel.time_ns < sync.time_ns < freed
    lines = rows(events.head(2).join(trace.stacks, on="stack"), "function")
    assert lines.count(("<module>",)) == 2


def test_blocks_of_a_pool_are_objects_inside_its_segment(record):
    code = """
    from gpuscope import pool
    start()
    pool.alloc("mine", A + 512, 256)
    alloc(A, SIZE)
    pool.alloc("mine", A + 768, 256)
    launch("k", [A + 600, A + 768, A + 2000])
    pool.free("mine", A + 512)
    launch("k", [A + 600])
    """
    trace = record("args", code, started=False).trace
    first, second = operations(trace)
    assert first.touched == named(A + 512, A + 768, size=256) + named(A + 1024, size=SIZE - 1024)
    assert second.touched == named(A, size=768)


def test_a_late_start_leaves_the_past_unobserved(record):
    code = """
    launch("early", [A])
    time.sleep(max(int(os.environ["GPUSCOPE_START_NS"]) - time.time_ns(), 0) / 1e9 + 0.01)
    launch("late", [B])
    """
    found = operations(record("args", code, "--delay", "1").trace)
    if found[0].name == "early":
        pytest.skip("the job took longer to start than the delay")
    assert [(k.observed, k.touched) for k in found] == [("none", []), ("args", named(B))]


def test_a_block_of_a_program_records_arguments(record):
    code = """
    with gpuscope.record(PATH, accesses="args"):
        alloc(4 << 30, SIZE)
        launch("inside", [A, 4 << 30])
    launch("outside", [A])
    """
    found = operations(record(None, code).trace)
    assert [(k.name, k.touched) for k in found] == [("inside", named(4 << 30))]
    with pytest.raises(gpuscope.GpuscopeError, match="under `gpuscope record --accesses`"):
        gpuscope.record("never.bin", accesses="objects").__enter__()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--accesses all", "invalid choice"),
        ("--kernel gemm", "needs --accesses objects or addresses"),
        ("--accesses objects --every-launch 2", "need --accesses addresses"),
        ("--accesses objects --every-block 2", "need --accesses addresses"),
        ("--accesses addresses --every-launch 0", "from 1 to"),
        ("--accesses objects --kernel=", "a part of a kernel's name"),
        ("--accesses args --sensors-only", "--sensors-only cannot be used with --accesses"),
        ("--accesses args --counters", "--accesses cannot be used with --counters"),
    ],
)
def test_flags_that_do_not_fit(cli, flags, message):
    done = cli("record", *flags.split(), "--", "true")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("missing", [None, "GPUSCOPE_SANITIZER", "GPUSCOPE_NVRTC"])
def test_doctor(machine, missing):
    command = [sys.executable, "-m", "gpuscope", "doctor", "--format", "json"]
    done = standins.run(command, **machine | ({missing: "/no/such.so"} if missing else {}))
    [check] = [c for c in json.loads(done.stdout)["checks"] if c["subject"] == "sanitizer"]
    assert check["ok"] == (not missing)
    assert not missing or missing in check["detail"]


@pytest.mark.parametrize("folder", ["cu13/compute-sanitizer", "cu13/lib", "cuda_sanitizer_api/lib"])
def test_the_sanitizer_api_is_found_where_each_wheel_puts_it(machine, tmp_path, folder):
    library = tmp_path / "lib/python3.12/site-packages/nvidia" / folder / "libsanitizer-public.so"
    library.parent.mkdir(parents=True)
    shutil.copy(machine["GPUSCOPE_SANITIZER"], library)
    command = [sys.executable, "-m", "gpuscope", "doctor"]
    done = standins.run(command, **machine | {"GPUSCOPE_SANITIZER": "", "VIRTUAL_ENV": tmp_path})
    assert str(library) in done.stdout
