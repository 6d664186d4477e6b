import asyncio
import inspect
from contextlib import asynccontextmanager

import polars as pl
import pytest
from textual import events

import gpuscope
from gpuscope.tui import jobs
from gpuscope.tui.app import Explorer
from gpuscope.tui.opening import Opener

MS = 1_000_000
MIB = 1 << 20
ORIGIN = 1_700_000_000_000_000_000
GEMM = "void cutlass::gemm<float, 128>(float const*, float*)"
SOURCE = """\
def forward(x):
    return layer(x)


def train():
    weights = load_weights()
    forward(weights)
"""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if inspect.iscoroutinefunction(pyfuncitem.obj):
        names = inspect.signature(pyfuncitem.obj).parameters
        asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
        return True
    return None


async def until_idle(app):
    while app.workers:
        await asyncio.sleep(0.002)


class User:
    """Presses keys, waits for whatever they start, and reads the screen."""

    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def settle(self):
        """Until no job runs and no message is on its way, twice in a row."""
        quiet = 0
        while quiet < 2 and not self.app._exception:
            await asyncio.wait_for(until_idle(self.app), 60)
            self.app._show_progress()  # Its timer may not have come round since the jobs ended.
            await self.pilot.pause(0)
            nodes = [self.app, *self.app.screen.walk_children(with_self=True)]
            busy = self.app.workers or any(node.message_queue_size for node in nodes)
            quiet = 0 if busy else quiet + 1

    async def press(self, *keys):
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
            await self.settle()

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def lines(self):
        return [strip.text.rstrip() for strip in self.strips]

    @property
    def screen(self):
        return "\n".join(self.lines)

    def row_of(self, text):
        return next(row for row, line in enumerate(self.lines) if text in line)

    def line_with(self, text):
        return self.lines[self.row_of(text)]

    def place_of(self, text):
        return self.line_with(text).index(text), self.row_of(text)


@pytest.fixture
def explore(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(jobs, "faults", [])

    @asynccontextmanager
    async def start(trace, size=(80, 24), paths=("trace.bin",), **options):
        app = Explorer(Opener(trace if callable(trace) else lambda: trace, paths), **options)
        async with app.run_test(size=size, notifications=True) as pilot:
            user = User(pilot)
            await user.settle()
            yield user
        assert not jobs.faults

    return start


def _frame(columns, rows):
    frame = pl.DataFrame(rows, columns.split(), orient="row")
    return frame.with_columns(pl.col("^(start|end|time)_ns$") * MS + ORIGIN, device=0)


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """Ten steps of 100 ms. Each runs a gemm, then three softmaxes; the last also runs `rare`."""
    script = tmp_path_factory.mktemp("job") / "train.py"
    script.write_text(SOURCE)
    steps = range(0, 1000, 100)
    kernels = [(t, t + 50, GEMM, 7, 512) for t in steps]
    kernels += [(t + n, t + n + 5, "softmax", 7, 64) for t in steps for n in (55, 65, 75)]
    kernels += [(985, 986, "rare", 9, 1)]
    base = 1 << 40
    memory = [(0, "segment_alloc", base, 1024, None), (0, "alloc", base, 100, 1)]
    for t in steps:
        size = 700 if t == 600 else 200
        memory += [(t + 10, "alloc", base + 100 * MIB, size, 2)]
        memory += [(t + 80, "free", base + 100 * MIB, size, None)]
    frames = [(1, 0, "train", 6), (2, 0, "forward", 2), (2, 1, "train", 7)]
    watts = [(t, "power_sample_w", 300.0 if t % 100 < 50 else 100.0) for t in range(0, 1001, 10)]
    return {
        "kernels": _frame("start_ns end_ns name stream grid_x", kernels).with_columns(
            grid_y=1, grid_z=1, block_x=256, block_y=1, block_z=1
        ),
        "copies": _frame("start_ns end_ns kind size_bytes", [(90, 95, "h2d", MIB)]),
        "ranges": _frame("start_ns end_ns name", [(t, t + 100, "step") for t in steps]).drop(
            "device"
        ),
        "memory_events": _frame("time_ns action address size_bytes stack", memory).with_columns(
            pl.col("size_bytes") * MIB, layer=pl.lit("pytorch"), stream=0
        ),
        "stacks": pl.DataFrame(
            frames, ["stack", "depth", "function", "line"], orient="row"
        ).with_columns(file=pl.lit(str(script))),
        "sensors": _frame("time_ns sensor value", watts),
    }


@pytest.fixture(scope="session")
def trace(tables):
    return gpuscope.from_frames(**tables)
