"""`gpuscope.pool` and `gpuscope.h`."""

import subprocess

import polars as pl
import pytest

from gpuscope import pool

COLUMNS = "action", "address", "size_bytes", "requested_bytes", "stream", "device"
EXPECTED = [
    ("segment_alloc", 4096, 8192, None, 7, 1),
    ("alloc", 4096, 512, 300, 7, 1),
    ("oom", None, 9000, None, 7, 1),
    ("free", 4096, 512, 300, 7, 1),
    ("segment_free", 4096, 8192, None, 7, 1),
]

PROGRAM = """
#include <gpuscope.h>

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *const block = (void *)4096, *const stream = (void *)7;

static inline void take(void) {
  gpuscope_pool_alloc("arena", 1, block, 512, 300, stream); // take
}

int main(int count, char **arguments) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  void *symbol = driver ? dlsym(driver, "cuInit") : NULL;
  int (*start)(unsigned);
  memcpy(&start, &symbol, sizeof start);
  if (start) start(0);
  gpuscope_pool_segment_alloc("arena", 1, block, 8192, stream);
  take(); // main
  gpuscope_pool_oom("arena", 1, 9000, stream);
  gpuscope_pool_free("arena", 1, block);
  gpuscope_pool_free("arena", 1, NULL);
  gpuscope_pool_segment_free("arena", 1, block);
  for (int left = count > 1 ? atoi(arguments[1]) : 0; left > 0; left--) {
    gpuscope_pool_alloc("busy", 0, block, 512, 512, NULL);
    gpuscope_pool_free("busy", 0, block);
  }
  puts("1");
  return 0;
}
"""


def build(tmp_path, *compiler):
    (tmp_path / "arena.c").write_text(PROGRAM)
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{pool.include_dir()}"]
    subprocess.run([*compiler, *strict, "arena.c", "-o", "arena", "-ldl"], cwd=tmp_path, check=True)
    return [tmp_path / "arena"]


def line(mark):
    return next(at for at, text in enumerate(PROGRAM.split("\n"), 1) if text.endswith(f"// {mark}"))


@pytest.mark.parametrize("compiler", [("cc", "-std=c99"), ("c++", "-std=c++11", "-xc++", "-O2")])
def test_the_header_reports_blocks_with_source_lines(job, tmp_path, compiler):
    program = build(tmp_path, *compiler, "-g")
    assert subprocess.run(program, capture_output=True, check=True).stdout == b"1\n"
    run = job(command=program)
    events = run.events("arena")
    assert events.select(COLUMNS).rows() == EXPECTED
    frames = run.frames(events["stack"][1]).head(2)
    assert frames["function", "line"].rows() == [("take", line("take")), ("main", line("main"))]
    assert set(frames["file"]) == {str(tmp_path / "arena.c")}
    assert set(frames["library"]) == {str(tmp_path / "arena")}


def test_without_debug_information_frames_still_have_names(job, tmp_path):
    run = job(command=build(tmp_path, "cc"))
    frames = run.frames(run.events("arena")["stack"][1]).head(2)
    assert frames["function", "line"].rows() == [("take", None), ("main", None)]


def test_a_busy_pool_loses_no_event_and_counts_the_stacks_it_goes_without(job, tmp_path):
    run = job(command=[*build(tmp_path, "cc"), "200000"])
    blocks = run.events("busy").filter(action="alloc")
    assert blocks.height == 200_000
    skipped = run.trace.diagnostics.filter(code="stacks-skipped").select(pl.sum("count"))
    assert skipped.collect().item() == blocks["stack"].null_count()


def test_the_calls_can_be_compiled_away(tmp_path):
    [program] = build(tmp_path, "cc", "-DGPUSCOPE_DISABLE")
    assert b"GPUSCOPE_COLLECTOR" not in program.read_bytes()


START = """
    import ctypes
    from gpuscope import pool
    ctypes.CDLL("libcuda.so.1").cuInit(0)
"""


def test_python_reports_the_same_rows(job):
    run = job(f"""{START}
    pool.segment_alloc("arena", 4096, 8192, stream=7, device=1)
    pool.alloc("arena", 4096, 512, requested=300, stream=7, device=1)  # take
    pool.oom("arena", 9000, stream=7, device=1)
    pool.free("arena", 4096, device=1)
    pool.segment_free("arena", 4096, device=1)
    """)
    events = run.events("arena")
    assert events.select(COLUMNS).rows() == EXPECTED
    assert run.frames(events["stack"][1])["line"].to_list() == [run.line("take")]


def test_mistakes_are_counted_and_never_end_the_job(job):
    run = job(f"""{START}
    pool.alloc("arena", "4096", 512)
    pool.alloc(None, 4096, 1.5)
    pool.alloc("driver", 4096, 512)
    pool.free("arena", 8192)
    """)
    assert len(run.stderr_warnings) == 1
    invalid = run.trace.diagnostics.filter(code="pool-event-invalid").collect()
    assert invalid["count"].sum() == 2
    assert run.events("driver pool")["requested_bytes"].to_list() == [512]
    assert run.events("arena")["action", "size_bytes"].rows() == [("free", None)]


def test_with_no_recording_nothing_is_loaded(job):
    source = """
        import json, sys
        from gpuscope import pool
        pool.alloc("arena", 4096, 512)
        print(json.dumps([name for name in ("ctypes", "polars") if name in sys.modules]))
    """
    assert job(source, recorded=False).json == []
