import gzip
import os
import random
import sqlite3
import sys
from contextlib import closing

import pytest

import gpuscope

KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
REPORT = b"NVIDIA Tegra Profiler Report 1234."


def rows(table, *columns):
    return sorted(table.select(columns).collect().rows())


def test_every_table_is_filled(database, warnings_of):
    trace = gpuscope.load(database())
    assert warnings_of(trace) == {}
    assert rows(
        trace.kernels, "rank", "device", "end_ns", "name", "raw_name", "shared_memory_bytes"
    ) == [
        (0, 0, 2_000_000_000, "scale(float *)", "_Z5scalePf", 0),
        (1, 1, 1_500_000_000, "scale(float *)", "_Z5scalePf", 48),
    ]
    assert rows(trace.copies, "kind", "size_bytes", "pageable") == [
        ("d2h", 512, False),
        ("h2d", 4096, True),
    ]
    assert rows(trace.api_calls, "rank", "thread", "name") == [
        (0, 101, "cudaLaunchKernel"),
        (1, 201, "cudaLaunchKernelExC_v11060"),
    ]
    assert rows(trace.ranges, "start_ns", "end_ns", "name") == [
        (50, 200, "step"),
        (60, 70, "NCCL:registered"),
        (80, 80, "mark"),
        (90, 200, "unended"),
    ]
    assert rows(trace.memory_events, "time_ns", "action", "layer", "device") == [
        (5, "alloc", "driver", 0),
        (6, "alloc", "host", None),
        (2_100_000_000, "free", "driver", 0),
    ]
    assert rows(trace.select(rank=1, device=1).devices, "uuid", "max_sm_clock_mhz") == [
        ("GPU-bbbb", 1410)
    ]


def test_ranks_come_from_mpi(database):
    ranks = "CREATE TABLE MPI_RANKS (globalTid, rank);"
    ranks += "INSERT INTO MPI_RANKS VALUES (100 << 24, 5), (200 << 24, 4)"
    assert rows(gpuscope.load(database(ranks)).kernels, "rank", "device") == [(4, 1), (5, 0)]


def test_a_call_recorded_twice_joins_its_kernel_once(database):
    path = database(
        "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (99, 111, 100 << 24 | 101, 5, 6)"
    )
    trace = gpuscope.load(path, rank=0)
    assert set(trace.api_summary()["name"]) == {"cudaLaunchKernel", "cudaLaunchKernel_v7000"}
    assert trace.kernels.join(trace.api_calls, on="correlation").collect().height == 1


def test_many_rows_keep_their_order(database):
    path = database(f"""
        DELETE FROM {KERNELS};
        WITH n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 69999)
        INSERT INTO {KERNELS} (start, end, demangledName) SELECT i, i + 2, 1 FROM n;
        DELETE FROM {KERNELS} WHERE start % 7 = 0
    """)
    starts = gpuscope.load(path).kernels.collect()["start_ns"]
    assert starts.to_list() == [start for start in range(70_000) if start % 7]


def test_bad_cells_are_counted(database, warnings_of):
    path = database(f"""
        INSERT INTO {KERNELS} (rowid, start, end, demangledName)
        VALUES (3, 5, NULL, 1), (4, 'x', 9, 1), (1 << 62, 5, 9, 404)
    """)
    assert warnings_of(gpuscope.load(path)) == {"bad-time": 2, "no-name": 1}


def test_a_graph_that_was_timed_whole_is_busy_time(database, warnings_of):
    path = database(f"""
        CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE
            (start, end, deviceId, streamId, correlationId, globalPid, graphId);
        INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE VALUES
            (1000, 9000, 0, 7, 4, 100 << 24, 2), (1100000000, 2000000000, 0, 7, 5, 100 << 24, 3);
        ALTER TABLE {KERNELS} ADD COLUMN graphId DEFAULT 3;
        UPDATE {KERNELS} SET graphId = 3;
        DROP TABLE CUPTI_ACTIVITY_KIND_MEMCPY
    """)
    trace = gpuscope.load(path, rank=0)
    # The second launch has its kernel, so it is not listed again.
    assert rows(trace.kernels, "name", "correlation", "graph") == [
        ("CUDA graph 2", 4, 2),
        ("scale(float *)", 5, 3),
    ]
    assert trace.gpu_time()["busy_ns"].item() == 900_008_000
    assert warnings_of(trace) == {"graphs-not-traced": 1}


def test_devices_are_numbered_as_their_process_saw_them(database):
    path = database("""
        CREATE TABLE TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid);
        INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (1, 0, 100), (1, 0, 200), (0, 1, 200)
    """)
    assert rows(gpuscope.load(path).devices, "rank", "device", "uuid") == [
        (0, 0, "GPU-bbbb"),
        (1, 0, "GPU-bbbb"),
        (1, 1, "GPU-aaaa"),
    ]


def test_each_process_has_its_window(database):
    assert rows(gpuscope.load(database()).table("coverage"), "rank", "start_ns", "end_ns") == [
        (0, 5, 2_100_000_000),
        (1, 100, 1_500_000_000),
    ]


def test_work_that_is_not_cuda_is_never_read_as_empty(database, warnings_of):
    vulkan = "CREATE TABLE VULKAN_WORKLOAD AS SELECT 1 AS start, 2 AS end;"
    assert warnings_of(gpuscope.load(database(vulkan))) == {"unread-work": 1}
    only = f"{vulkan} DROP TABLE {KERNELS}; DROP TABLE CUPTI_ACTIVITY_KIND_MEMCPY"
    with pytest.raises(gpuscope.ReadError, match="Vulkan"):
        gpuscope.load(database(only, "graphics"))


def test_the_file_and_its_folder_are_left_alone(database, write):
    path = database(name="a b?c#d%20.sqlite")
    content = path.read_bytes()
    assert gpuscope.load(path).row_counts()["kernels"] == 2
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], content)
    assert gpuscope.load(write(gzip.compress(content))).row_counts()["kernels"] == 2


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (
            f"VIEW {KERNELS} AS WITH n AS (SELECT 0 UNION ALL SELECT * FROM n) SELECT * FROM n",
            "view",
        ),
        (f"VIRTUAL TABLE {KERNELS} USING fts5(start)", "virtual table"),
        (f"TABLE {KERNELS} (start, end AS (zeroblob(1000000000)))", "computed columns"),
    ],
)
def test_nothing_in_the_database_runs(definition, cause, database):
    with pytest.raises(gpuscope.ReadError, match=cause):
        gpuscope.load(database(f"DROP TABLE {KERNELS}; CREATE {definition}"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("CREATE TABLE StringTable (_id_, value)", "nvprof"),
        (
            "PRAGMA writable_schema = ON; DELETE FROM sqlite_master",
            "not an export of Nsight Systems",
        ),
    ],
)
def test_other_databases_are_named(changes, cause, database):
    with pytest.raises(gpuscope.ReadError, match=cause):
        gpuscope.load(database(changes))


def test_a_cut_database_says_so(database, write):
    with pytest.raises(gpuscope.ReadError, match="cut short, at 2000 of"):
        gpuscope.load(write(database().read_bytes()[:2000]))


def test_a_corrupt_page_costs_only_its_table(database, write, warnings_of):
    content = database().read_bytes()
    page = content.index(b"unended") // 512 * 512
    trace = gpuscope.load(write(content[:page] + bytes(512) + content[page + 512 :]))
    assert (trace.row_counts()["kernels"], warnings_of(trace)) == (2, {"bad-table": 1})


@pytest.fixture
def nsys(write, monkeypatch):
    """Puts a stand-in for nsys on PATH."""

    def install(code):
        program = write(f"#!{sys.executable}\nimport shutil, sys\n{code}\n", "bin/nsys")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")

    return install


@pytest.mark.parametrize("content", [REPORT, gzip.compress(REPORT)], ids=["plain", "gzip"])
def test_a_report_is_exported_by_nsys(content, nsys, database, write):
    nsys(
        f"assert open(sys.argv[-1], 'rb').read() == {REPORT}\n"
        f"shutil.copy({str(database())!r}, sys.argv[sys.argv.index('--output') + 1])"
    )
    report = write(content, "reports/run")
    trace = gpuscope.load(report)
    assert (trace.paths, trace.row_counts()["kernels"]) == ([report], 2)
    assert list(report.parent.iterdir()) == [report]


def test_a_failed_export_is_passed_on(nsys, write):
    nsys("sys.exit('the version is too new')")
    with pytest.raises(gpuscope.ReadError, match="the version is too new"):
        gpuscope.load(write(REPORT))


def test_without_nsys_the_command_is_printed(cli, write, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    done = cli("kernels", write(REPORT, "my run.nsys-rep").name)
    assert done.returncode == 2
    assert "nsys export --type sqlite --output 'my run.sqlite' 'my run.nsys-rep'" in done.stderr


def test_a_report_beside_its_export_is_read_once(database, write, tmp_path):
    write(REPORT, "run.nsys-rep")
    export = database(name="run.sqlite")
    assert gpuscope.load(tmp_path).paths == [export]


def test_a_report_is_exported_only_once(nsys, database, write, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSCOPE_NO_CACHE", "0")
    monkeypatch.setenv("GPUSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    calls = write("", "calls")
    nsys(f"print(file=open({str(calls)!r}, 'a')); shutil.copy({str(database())!r}, sys.argv[-2])")
    report = write(REPORT)

    def exports_after_loading():
        assert rows(gpuscope.load(report).kernels, "rank", "device") == [(0, 0), (1, 1)]
        return len(calls.read_text())

    assert [exports_after_loading(), exports_after_loading()] == [1, 1]
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b"gsChnk", b"broken"))
    assert [exports_after_loading(), exports_after_loading()] == [2, 2]
    write(REPORT + b" recorded again")
    assert exports_after_loading() == 3


@pytest.mark.parametrize("page_size", [512, 4096, 65536])
def test_values_of_every_width_read_as_sqlite_reads_them(page_size, database):
    rng = random.Random(page_size)
    starts = [rng.getrandbits(rng.randrange(1, 61)) * rng.choice([1, -1]) for _ in range(1500)]
    texts = [
        f"{n}é" + "x" * int(2 ** rng.uniform(0, 17 if n % 20 == 0 else 10)) for n in range(1500)
    ]
    path = database(f"DELETE FROM NVTX_EVENTS; PRAGMA page_size = {page_size}; VACUUM")
    with closing(sqlite3.connect(path)) as connection:
        sql = "INSERT INTO NVTX_EVENTS (start, end, eventType, text) VALUES (?, 1 << 61, 59, ?)"
        connection.executemany(sql, zip(starts, texts, strict=True))
        connection.executescript("DELETE FROM NVTX_EVENTS WHERE rowid % 5 = 0")
        expected = connection.execute("SELECT start, text FROM NVTX_EVENTS").fetchall()
    assert gpuscope.load(path).ranges.select("start_ns", "name").collect().rows() == expected


def test_pytorchs_operator_ranges_lose_their_suffixes_and_keep_their_shapes(database):
    texts = [
        "aten::mm, seq = 4, op_id = 2, sizes = [[8, 4], [4, 2]], input_op_ids = [(1,0), (0,-1)]",
        "aten::t, op_id = 3",
        "forward, op_id = 1",
        "sizes = 3, or more",
    ]
    rows = ", ".join(f"({at}, 9, 59, '{text}')" for at, text in enumerate(texts))
    insert = f"INSERT INTO NVTX_EVENTS (start, end, eventType, text) VALUES {rows};"
    found = gpuscope.load(database(f"DELETE FROM NVTX_EVENTS; {insert}")).ranges.sort("start_ns")
    assert found.select("name", "kind", "sequence", "shapes").collect().rows() == [
        ("aten::mm", "operator", 4, "[[8,4],[4,2]]"),
        ("aten::t", "operator", None, None),
        ("forward", "annotation", None, None),
        ("sizes = 3, or more", "annotation", None, None),
    ]


def test_collectives_take_their_communicators_from_nccl_payloads(database):
    sql = """
        ALTER TABLE NVTX_EVENTS ADD COLUMN jsonText TEXT;
        INSERT INTO StringIds VALUES (90, 'ncclDevKernel_AllGather_RING_LL()');
    """
    for pid, start_ns in ((100, 3000), (200, 3600)):
        thread, named = f"{pid} << 24 | {pid + 1}", '"NCCL communicator ID": 18446744073709551000'
        sql += f"""
            INSERT INTO NVTX_EVENTS VALUES
                (2000, 2100, 59, 'ncclCommInitRank', {thread}, NULL, 1,
                    '{{{named}, "No. of ranks": 4}}'),
                (2200, 2500, 59, 'ncclAllGather', {thread}, NULL, 1,
                    '{{{named}, "Message size [bytes]": 256}}');
            INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (2300, 2400, {thread}, 9, 3);
            INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES
                ({start_ns}, 4000, 0, 7, 9, {pid} << 24, 90, 90, 1, 0, 0);
        """
    found = gpuscope.load(database(sql)).collectives().collect()
    assert found["communicator", "kind", "size_bytes", "wait_ns"].rows() == [
        ("18446744073709551000", "all_gather", 1024, wait_ns) for wait_ns in (600, 0)
    ]
