"""CuPy's pool, through the real collector and a stand-in for CuPy."""


def test_blocks_of_every_thread_and_the_failure_are_recorded(job):
    run = job(
        """
        import sys, threading, cupy
        first = cupy.ndarray(1000)  # first
        cupy.ndarray(0)
        class Worker(threading.Thread):
            def run(self):
                global first
                cupy.stream.ptr = 9
                self.kept = cupy.ndarray(1)  # second
                del first
        worker = Worker()
        with cupy.cuda.MemoryHook():
            worker.start()
            worker.join()
        assert "torch" not in sys.modules
        cupy.get_default_memory_pool().limit = 4096
        cupy.ndarray(5000)
        """,
        status=1,
    )
    events = run.events("cupy").head(4)
    assert events.select("action", "size_bytes", "requested_bytes", "stream").rows() == [
        ("alloc", 1024, 1000, 0),
        ("alloc", 512, 1, 9),
        ("free", 1024, 1000, 0),
        ("oom", 5120, 5000, 9),
    ]
    assert run.own_lines(events["stack"][0]) == [run.line("first")]
    assert run.own_lines(events["stack"][1]) == [run.line("second")]
    assert not run.frames(events["stack"][1])["file"].str.contains("/hooks/").any()
    assert run.metadata("capacity_bytes") == ["4096"]
    assert run.metadata("history") == []
    assert run.stderr_warnings == []


def test_a_recording_from_inside_is_marked_partial_and_leaves_no_hook(job, tmp_path):
    run = job(
        f"""
        import threading, cupy, gpuscope
        old, bootstrap = cupy.ndarray(100), threading.Thread._bootstrap_inner
        with gpuscope.record({str(tmp_path / "inside.bin")!r}):
            new = cupy.ndarray(600)
            del old
        assert not cupy._hooks() and threading.Thread._bootstrap_inner is bootstrap
        """,
        recorded=False,
    ).with_trace(tmp_path / "inside.bin")
    assert run.events("cupy")["action", "size_bytes"].rows() == [("alloc", 1024), ("free", None)]
    assert run.metadata("history") == ["partial"]
