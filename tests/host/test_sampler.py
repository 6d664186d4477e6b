"""The real sampler, in jobs that run on the stand-in GPU.

The machine may be busy, so these ask which line is blamed, and never for how long.
"""

import os
import platform
import sys
import textwrap

import polars as pl
import pytest
import standins

import gpuscope

PYTHONS = [sys.executable, *filter(None, os.environ.get("GPUSCOPE_TEST_PYTHONS", "").split(":"))]

PLANTED = """
    import gc, gpu, os, threading, time
    kept = [[] for _ in range(400_000)]
    wanted, (reader, writer) = threading.Semaphore(0), os.pipe()
    def hold():
        while wanted.acquire():
            sum(range(3_000_000))  # gil
    def größe():
        yield (
            1,
            time.sleep(0.03),  # sleep
        )
    class Made:
        def __init__(self):
            sum(range(3_000_000))  # compute
    threading.Thread(target=hold, daemon=True).start()
    gpu.start()
    for step in range(8):
        gpu.launch("forward", ns=40_000_000)
        time.sleep(0.01)  # hidden
        gpu.synchronize()  # gpu_wait
        gpu.launch("backward")
        list(größe())
        gc.collect()  # gc
        Made()
        threading.Timer(0.03, os.write, [writer, b"secret"]).start()
        os.read(reader, 6)  # io
        wanted.release()
        time.sleep(0.005)
"""

# Makes `process_vm_readv` and `ptrace` fail, as some containers do.
FORBID = """
    import ctypes, struct
    steps = [(0x20, 0, 0, 0), (0x15, 2, 0, 310), (0x15, 1, 0, 101)]
    steps += [(6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
    prctl, long = ctypes.CDLL(None).prctl, ctypes.c_long
    assert prctl(38, long(1), long(0), long(0), long(0)) == 0
    assert prctl(22, long(2), struct.pack("HP", len(steps), ctypes.addressof(program))) == 0
"""

CHURN = """
    import ctypes, gpu, os, signal, threading, time
    def nested(depth):
        yield from nested(depth - 1) if depth else range(20)
    def deep(depth):
        return deep(depth - 1) if depth else gpu.call(2, 20)
    def visit(number):
        scope = {"nested": nested, "deep": deep}
        exec(f"def made(): sum(nested({number % 400})), deep({number % 900})", scope)
        for _ in range(number % 50):
            scope["made"]()
    gpu.start()
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    number, deadline = 0, time.monotonic() + 2
    while time.monotonic() < deadline:
        gpu.launch()
        threads = [threading.Thread(target=visit, args=[number := number + 37]) for _ in range(3)]
        [thread.start() for thread in threads]
        visit(number)
        if (child := os.fork()) == 0:
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        [thread.join() for thread in threads]
    signal.setitimer(signal.ITIMER_REAL, 0)
    # Unlike Python's own, this sleep fails if a signal arrives.
    assert all(ctypes.CDLL(None).usleep(20_000) == 0 for _ in range(10))
"""

NATIVE = """
    #include <stdint.h>
    #include <unistd.h>
    void gpu_start(void), gpu_synchronize(void);
    void gpu_launch(const char *, int64_t, int64_t, int64_t, int64_t, int64_t);
    __attribute__((noinline)) int doze(void) {
      return usleep(30000) + 1;  // sleep
    }
    __attribute__((noinline)) void prepare(void) {
      for (volatile int i = 0; i < 20000000; i++) {}  // compute
    }
    int main(void) {
      gpu_start();
      for (int step = 0; step < 12; step++) {
        gpu_launch("solve", 1, 5000000, 0, 1, 0);
        gpu_synchronize();
        if (doze() != 1) return 1;
        prepare();
      }
    }
"""


def marked(source):
    """The lines that end in a comment of one word, by that word."""
    words = (line.split() for line in source.splitlines())
    return {it[-1]: n for n, it in enumerate(words, 1) if it[-2:-1] in (["#"], ["//"])}


def record(tmp_path, python, source, *flags):
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    done = standins.record([python, tmp_path / "job.py"], tmp_path / "job.bin", *flags)
    assert done.returncode == 0, done.stderr
    assert "internal error" not in done.stderr
    return gpuscope.load(tmp_path / "job.bin")


def check_planted(trace, source):
    stalls, lines = trace.host_stalls(), marked(source)
    for kind in ("sleep", "gc", "gil", "io"):
        assert stalls.filter(kind=kind)["line"][0] == lines[kind], kind
    assert stalls.filter(kind="sleep")["function"][0] == "größe"
    assert lines["compute"] in stalls.filter(kind="compute")["line"].head(2)
    hidden = stalls.filter(line=lines["hidden"])["idle_ns"].sum()
    assert hidden < 0.02 * stalls["idle_ns"].sum()
    waits = trace.host_samples.filter(state="gpu_wait").join(trace.stacks, ["rank", "stack"])
    assert set(waits.filter(function="<module>").collect()["line"]) == {lines["gpu_wait"]}


@pytest.mark.parametrize("python", PYTHONS)
def test_each_stall_has_its_line_and_its_kind(tmp_path, python):
    check_planted(record(tmp_path, python, PLANTED), PLANTED)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86-64")
def test_stacks_are_read_where_ptrace_is_forbidden(tmp_path):
    check_planted(record(tmp_path, sys.executable, FORBID + PLANTED), FORBID + PLANTED)


@pytest.mark.parametrize("python", PYTHONS)
def test_a_job_is_unharmed_while_its_threads_and_code_come_and_go(tmp_path, python):
    trace = record(tmp_path, python, CHURN)
    frames = trace.stacks.filter(pl.col("file").str.ends_with("job.py")).collect()
    assert {"<module>", "visit"} <= set(frames["function"])
    lines = {"nested": {3, 4}, "deep": {5, 6}, "visit": {7, 8, 9, 10, 11}}
    for function, allowed in lines.items():
        assert set(frames.filter(function=function)["line"].drop_nulls()) <= allowed


def test_no_host_leaves_samples_out(tmp_path):
    trace = record(tmp_path, sys.executable, PLANTED, "--no-host")
    assert trace.host_samples.collect().is_empty()
    with pytest.raises(gpuscope.MissingDataError, match="with_stack"):
        trace.host_stalls()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86-64")
@pytest.mark.parametrize("flags", [["-O0"], ["-O2", "-g0"]])
def test_a_native_stall_has_its_function_and_with_debug_information_its_line(tmp_path, flags):
    (tmp_path / "job.c").write_text(NATIVE)
    driver = standins.folder() / "libcuda.so.1"
    program = standins.compile_c(tmp_path / "job.c", tmp_path / "job", driver, *flags)
    assert standins.record([program], tmp_path / "job.bin").returncode == 0
    trace = gpuscope.load(tmp_path / "job.bin")
    functions = {"sleep": "doze", "compute": "prepare"}
    if trace.diagnostics.filter(code="running-stacks").collect().height:
        functions["compute"] = None
    for kind, function in functions.items():
        top = trace.host_stalls().filter(kind=kind).row(0, named=True)
        assert top["function"] == function
        assert top["line"] == (marked(NATIVE)[kind] if function and "-g0" not in flags else None)
    assert "num_workers" not in "".join(trace.findings()["fix"])
