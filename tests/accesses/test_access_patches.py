"""The levels `objects` and `addresses`, with the real patch run on the CPU."""

import random
from collections import Counter

import pytest
from test_record import codes, facts, rows
from touched import operations

import gpuscope

A, B, C, SIZE = 1 << 30, 2 << 30, 3 << 30, 1 << 16
READS_A = 'launch("plain", [A, B], [(A, 4, READ)])\n'


def whole(mode, *addresses):
    return [(mode, address, SIZE, None) for address in addresses]


def seen(trace):
    return [(kernel.observed, kernel.touched) for kernel in operations(trace, "kernel")]


def test_objects_are_those_touched_and_not_those_named(record):
    code = """
    launch("plain", [A, B], [(A + 8, 4, READ), (A, 4, READ), (C, 8, WRITE), (B, 4, PREFETCH)])
    launch("plain", [], [(B, 4, READ | WRITE), (64, 4, READ)], blocks=6)
    launch("bulk", [], [(A, 16, 0, ASYNC), (B, 32, 0, BULK_LOAD), (C, 32, 0, BULK_STORE)])
    launch("bulk", [], [(0, 16, 0, ASYNC), (A, 32, 0, BULK_REDUCE)])
    launch("plain")
    """
    trace = record("objects", code).trace
    assert seen(trace) == [
        ("objects", whole("read", A) + whole("write", C)),
        ("objects", whole("read", B) + whole("write", B)),
        ("objects", whole("read", A, B) + whole("write", C)),
        ("objects", whole("read", A) + whole("write", A)),
        ("objects", []),
    ]
    kernels = trace.kernels.sort("start_ns").collect()
    assert kernels["correlation"].to_list() == [k.correlation for k in operations(trace)]
    assert (kernels["end_ns"] - kernels["start_ns"]).to_list() == [250_000] * 5
    assert kernels.select("name", "grid_x", "block_y", "stream").row(1) == ("plain", 6, 2, 101)


def test_what_no_patch_sees_is_never_taken_for_unused(record):
    code = """
    MAP = [A, 0x180] + [0] * 14
    launch("mapped", [MAP, B], [(B, 4, WRITE)])
    launch("mapped", [C, B], [(B, 4, WRITE)])
    launch("fenced", [MAP, B], [(B, 4, WRITE)])
    launch("plain", [A])
    launch("plain", [A, B], [(B, 4, WRITE)], module=9)
    call(339, pointer(5), pointer(2, C))
    launch("plain", [5, B], [(B, 4, WRITE)])
    call(340, 5)
    launch("plain", [5, B], [(B, 4, WRITE)])
    """
    assert seen(record("objects", code).trace) == [
        ("objects", whole("argument", A, B) + whole("write", B)),
        ("args", whole("argument", B, C) + whole("write", B)),
        ("args", whole("argument", A, B) + whole("write", B)),
        ("args", whole("argument", A)),
        ("args", whole("argument", A, B) + whole("write", B)),
        ("objects", whole("argument", C) + whole("write", B)),
        ("objects", whole("write", B)),
    ]


def test_the_patches_of_a_graph_do_nothing(record):
    trace = record("objects", READS_A + 'launch("plain", [B], [(B, 4, READ)], how="graph")').trace
    assert [(each.observed, each.touched) for each in operations(trace, "graph")] == [("none", [])]
    assert codes(trace)["kernels-unobserved"] == 1


def test_a_release_with_no_hook_for_bulk_copies(record):
    code = READS_A + 'launch("bulk", [A, B], [(A, 4, READ), (B, 16, 0, BULK_LOAD)])'
    assert seen(record("objects", code, STANDIN_NO_BULK=1).trace) == [
        ("objects", whole("read", A)),
        ("args", whole("argument", A, B) + whole("read", A)),
    ]


@pytest.mark.parametrize(
    ("trouble", "code"),
    [
        ({"GPUSCOPE_SANITIZER": "/no/such.so"}, "no-sanitizer"),
        ({"GPUSCOPE_NVRTC": "/no/such.so"}, "no-patch"),
        ({"STANDIN_UNPATCHABLE": 1}, "kernels-unobserved"),
        ({"STANDIN_GPU_FULL": 1}, "kernels-unobserved"),
    ],
)
def test_trouble_falls_back_to_the_arguments_and_says_so(record, trouble, code):
    done = record("objects", READS_A * 2, **trouble)
    assert seen(done.trace) == [("args", whole("argument", A, B))] * 2
    assert code in codes(done.trace)
    assert done.stderr.count("only kernels' arguments") == code.startswith("no-")


def test_objects_outgrow_any_table(record):
    code = """
    MANY = [(4 << 30) + 512 * n for n in range(5000)]
    launch("plain", [], [(A, 4, READ)])
    for each in MANY: alloc(each, 256)
    launch("plain", [], [(each, 4, WRITE) for each in MANY[::2]])
    """
    expected = [(4 << 30) + 1024 * n for n in range(2500)]
    _, (observed, touched) = seen(record("addresses", code).trace)
    # There are pages of counts for 1,024 of them.
    assert observed == "objects"
    assert [address for _, address, _, _ in touched] == expected
    assert Counter(access[2:] for access in touched) == {(4, 4): 1024, (256, None): 1476}


def test_addresses_are_trimmed_counted_and_merged(record):
    code = """
    reads = [(A + 12 + 4 * n, 4, READ) for n in range(100)]
    launch("plain", [], reads + [(A + 1024, 8, WRITE)] * 3)
    launch("plain", [], [(B + 8 * n, 4, READ) for n in range(8)])
    alloc(C + SIZE, SIZE)
    launch("bulk", [], [(C + SIZE - 256, 1024, 0, BULK_LOAD)])
    """
    assert seen(record("addresses", code).trace) == [
        ("addresses", [("read", A + 12, 400, 400), ("write", A + 1024, 8, 24)]),
        ("addresses", [("read", B, 60, 32)]),
        ("addresses", [("read", C + SIZE - 256, 256, 256), ("read", C + SIZE, 768, 768)]),
    ]


def test_addresses_against_a_naive_count(record):
    draw = random.Random(9)
    sizes = {(4 + n) << 30: draw.choice([24, 1000, 16385, 70000, 10**9]) for n in range(8)}
    launches = [
        [
            (
                start + draw.randrange(size - 16),
                draw.choice([1, 4, 16]),
                draw.choice([1, 2]),
                3,
                *at,
            )
            for start, size in draw.choices(list(sizes.items()), k=200)
            for at in [(draw.randrange(3), 16 * draw.randrange(4))]
        ]
        for _ in range(6)
    ]
    code = f"for each in {sizes}.items(): alloc(*each)\n"
    code += f"for each in {launches}: launch('plain', [], each, blocks=3)"
    for made, (observed, touched) in zip(
        launches, seen(record("addresses", code).trace), strict=True
    ):
        counts = Counter(
            (["read", "write"][flags - 1], address + offset)
            for address, size, flags, *_ in made
            for offset in range(size)
        )
        assert observed == "addresses"
        assert sum(traffic for *_, traffic in touched) == counts.total()
        for mode, start, size, traffic in touched:
            within = [at for m, at in counts if m == mode and start <= at < start + size]
            assert (min(within), max(within)) == (start, start + size - 1)
            assert sum(counts[mode, at] for at in within) == traffic


def test_sampling_by_block_and_by_launch(record):
    code = """
    for _ in range(3):
        touched = [(A + 4 * n, 4, READ, PLAIN, n) for n in range(5)] + [(B, 4, READ, PLAIN, 1)]
        launch("plain", [], touched, blocks=5)
    launch("bulk", [], [(A, 4, READ)])
    """
    trace = record("addresses", code, "--every-block=2", "--every-launch=2").trace
    sampled = ("addresses", [("read", A, 20, 12), *whole("read", A, B)])
    assert seen(trace) == [
        sampled,
        ("objects", whole("read", A, B)),
        sampled,
        ("addresses", [("read", A, 4, 4)]),
    ]
    assert [k.sampled_share for k in operations(trace)] == [0.6, None, 0.6, None]
    assert facts(trace)["accesses_every_block"] == facts(trace)["accesses_every_launch"] == "2"


def test_the_filter_leaves_other_modules_unpatched(record):
    code = """
    launch("_ZN2my4gemmEPf", [A, B], [(A, 4, READ)])
    launch("plain", [A, B], [(A, 4, READ)])
    launch("plain", [A, B], [(A, 4, READ)], module=2)
    print(library.standin_patched_modules())
    """
    done = record("objects", code, "--kernel", "my::gemm", "--kernel", "other")
    left_out = ("args", whole("argument", A, B))
    assert seen(done.trace) == [("objects", whole("read", A)), left_out, left_out]
    assert "1" in done.stdout.split()
    assert "kernels-unobserved" not in codes(done.trace)


def test_kernels_that_wait_for_a_later_one_do_not_hang_the_job(record):
    code = """
    setting("stuck").value = 1 << 4 | 1 << 5
    launch("plain", [C], [(C, 4, READ)], stream=5)
    for _ in range(4): launch("plain", [A, B], [(A, 4, READ)], stream=4)
    setting("stuck").value = 1 << 5
    """
    trace = record("objects", code).trace
    assert seen(trace) == [("args", whole("argument", C))] + [("objects", whole("read", A))] * 4
    assert rows(trace.kernels, "stream") == [(104,)] * 4


def test_the_last_kernels_before_an_exec_are_kept(record):
    with pytest.warns(gpuscope.DamagedTraceWarning):
        trace = record("objects", READS_A + 'os.execvp("true", ["true"])').trace
    assert seen(trace) == [("objects", whole("read", A))]


def test_the_end_of_a_context_gives_back_our_memory(record):
    code = READS_A + 'call(545, 0)\nprint(setting("live_buffers").value)\n' + READS_A
    done = record("objects", code)
    assert "0" in done.stdout.split()
    assert seen(done.trace) == [("objects", whole("read", A))] * 2


def test_the_patch_is_built_once_and_a_damaged_one_again(record, tmp_path):
    def compiles(level):
        done = record(level, READS_A, GPUSCOPE_NO_CACHE="", GPUSCOPE_CACHE_DIR=tmp_path / "cache")
        assert seen(done.trace)[0][0] == level
        return "compiling" in done.stdout

    assert [compiles(level) for level in ("addresses", "addresses")] == [True, False]
    [kept] = (tmp_path / "cache/patches").iterdir()
    assert compiles("objects")
    kept.write_bytes(kept.read_bytes()[1:])
    assert compiles("addresses")
