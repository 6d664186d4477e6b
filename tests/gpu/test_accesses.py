"""`record --accesses` against real kernels. record_accesses.py runs them."""

import pytest
from touched import operations

pytestmark = pytest.mark.gpu

LEVELS = ["args", "objects", "addresses"]


def by_kernel(done):
    """How each kernel's first launch was observed, and its accesses by buffer and offset."""
    size = done.said["bytes"]

    def place(address):
        starts = ((name, start) for name, start in done.said.items() if 0 <= address - start < size)
        name, start = next(starts, ("other", address))
        return name, address - start

    found = {}
    for kernel in operations(done.trace, "kernel"):
        touched = [(mode, *place(address), *rest) for mode, address, *rest in kernel.touched]
        found.setdefault(kernel.name, (kernel.observed, touched))
    return found


def objects(kernel):
    observed, touched = kernel
    return observed, sorted({f"{mode} {name}" for mode, name, *_ in touched})


def test_arguments(access_job):
    done = access_job("known_args")
    kernels = by_kernel(done)
    named = lambda *names: ("args", [f"argument {name}" for name in names])  # noqa: E731
    assert objects(kernels["plain"]) == named("in", "out", "untouched")
    assert objects(kernels["mapped"]) == objects(kernels["textured"]) == named("in", "out")
    assert objects(kernels["indirect"]) == named("stored")


@pytest.mark.parametrize("level", LEVELS[1:])
def test_every_way_to_memory(access_job, level):
    kernels = by_kernel(access_job(f"known_{level}"))
    assert {name: objects(kernel) for name, kernel in kernels.items()} == {
        "plain": (level, ["read in", "write out"]),
        "quarter": (level, ["write out"]),
        "atomic": (level, ["read sum", "write sum"]),
        "async_copy": (level, ["read in"]),
        "bulk": (level, ["read in", "read sum", "write out", "write sum"]),
        "mapped": (level, ["argument in", "argument out", "write out"]),
        "mapped_in_memory": ("args", ["argument out", "argument stored", "write out"]),
        "indirect": ("objects", ["read stored", "write other"]),
        "textured": (level, ["argument in", "write out"]),
    }
    assert len(kernels["indirect"][1]) == 5001


def test_addresses(access_job):
    kernels = by_kernel(access_job("known_addresses"))
    assert kernels["quarter"][1] == [("write", "out", 65536 + 12, 65536, 65536)]
    assert kernels["async_copy"][1] == [("read", "in", 0, 512, 512)]
    assert {access[2:] for access in kernels["bulk"][1]} == {(0, 1024, 1024)}


def test_filter_and_sampling(access_job):
    kernels = operations(access_job("sampled").trace, "kernel")
    quarters = [kernel for kernel in kernels if kernel.name == "quarter"]
    assert {kernel.observed for kernel in kernels if kernel.name != "quarter"} == {"args"}
    expected = [("addresses", 0.25), ("objects", None)] * 2
    assert [(kernel.observed, kernel.sampled_share) for kernel in quarters] == expected
    assert sum(traffic or 0 for *_, traffic in quarters[0].touched) == 65536 // 4


@pytest.mark.parametrize("level", LEVELS)
def test_streams_copies_and_graphs(access_job, level):
    done = access_job(f"known_{level}")
    first, second, pooled = (done.said[name] for name in ("first", "second", "pooled"))
    last = operations(done.trace)[-7:]
    assert [(each.kind, each.stream_kind, each.touched) for each in last] == [
        ("set", "blocking", [("write", first + 16, 400, 400)]),
        ("record", "blocking", []),
        ("wait", "non_blocking", []),
        (
            "copy",
            "non_blocking",
            sorted([("read", first, 1088, None), ("write", second, 2112, None)]),
        ),
        ("copy", "non_blocking", [("read", second, 100, 100), ("write", pooled, 100, 100)]),
        ("graph", "non_blocking", []),
        ("sync", "non_blocking", []),
    ]
    assert (last[1].event, last[5].observed) == (last[2].event, "none")
    for table, kinds in [(done.trace.kernels, ["kernel"]), (done.trace.copies, ["copy", "set"])]:
        timed = set(table.select("correlation", "stream").collect().rows())
        assert {(each.correlation, each.stream) for each in operations(done.trace, *kinds)} <= timed


def test_a_kernel_that_waits_for_a_later_one_and_a_reset(access_job):
    kernels = operations(access_job("hazards").trace, "kernel")
    assert [kernel.observed for kernel in kernels] == ["objects"] * 10


@pytest.mark.parametrize("name", ["wasteful", "stencil", "gpt2"])
def test_results_are_the_same_at_every_level(access_job, name):
    def result(level):
        done = access_job(f"{name}_{level}")
        return (done.said["losses"], done.said["idle"]) if done.said else done.stdout

    assert result("plain")
    assert [result(level) for level in LEVELS] == [result("plain")] * 3


@pytest.mark.parametrize("level", [*LEVELS, "block"])
def test_every_operand_of_a_matrix_product_is_accessed(access_job, level):
    done = access_job(f"gpt2_{level}")
    kernels = operations(done.trace, "kernel")
    products = [product for product in done.said["products"] if product[0] > kernels[0].time_ns]
    assert len(products) >= 147
    assert any(kernel.name.startswith("nvjet") for kernel in kernels)
    for start_ns, end_ns, operands in products:
        spans = [a[1:3] for k in kernels if start_ns <= k.time_ns <= end_ns for a in k.touched]
        assert all(any(0 <= at - start < size for start, size in spans) for at in operands)
    if level in LEVELS[1:]:
        assert {kernel.observed for kernel in kernels} == {level}


@pytest.mark.parametrize("name", ["compiled", "graphs", "cupy", "jax"])
def test_frameworks(access_job, name):
    work = operations(access_job(name).trace, "kernel", "graph")
    assert any(each.observed == "objects" and each.touched for each in work) or name == "graphs"
    assert any(each.kind == "graph" for each in work) or name != "graphs"
