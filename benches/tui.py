"""The terminal UI on a large trace, against the same keys on the small example.

The app runs with no terminal, at 160 by 45. A key's cost runs from the press to the moment that
its jobs have finished and the screen is drawn.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

import common

EXAMPLE = Path(__file__).parents[1] / "examples/gpt2-train.bin"
SIZE = (160, 45)
SHORTEST_VIEW_NS = 100_000


async def measure(path: str, started: float) -> dict[str, float]:
    from textual import events

    import gpuscope
    from gpuscope.tui import jobs
    from gpuscope.tui.app import Explorer
    from gpuscope.tui.opening import Opener
    from gpuscope.tui.time_page import TimePage

    app = Explorer(Opener(lambda: gpuscope.load(path), [path]))

    async def press(key: str, *, wait: bool = True) -> float:
        began = time.monotonic()
        await app.on_event(events.Key(key, None))
        await asyncio.sleep(0)
        while wait and app.workers:
            await asyncio.sleep(0.001)
        app.screen._compositor.render_strips()
        return time.monotonic() - began

    figures = {}
    async with app.run_test(size=SIZE):
        figures["first screen"] = time.time() - started
        answers = []
        while not answers or app.workers:
            # A sleep that overruns is time for which a key would have waited.
            began = time.monotonic()
            await asyncio.sleep(0.05)
            await press("tab", wait=False)
            answers.append(time.monotonic() - began - 0.05)
        figures["slowest key during the scan"] = max(answers)
        figures["overview complete"] = time.time() - started
        figures["timeline indexed"] = await press("2")

        page, zooms, pans = app.page, [], []
        assert isinstance(page, TimePage)
        while page.view.span.length_ns > SHORTEST_VIEW_NS:
            zooms.append(await press("plus"))
            pans += [await press("L"), await press("H")]
        await press("3")
        sorts = [await press("s") for _ in range(15)]
        for name, times in {"zoom": zooms, "pan": pans, "sort": sorts}.items():
            figures |= {f"{name}, median": statistics.median(times), f"{name}, slowest": max(times)}
    assert not jobs.faults
    return figures


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(asyncio.run(measure(sys.argv[2], float(sys.argv[3])))))
        return
    import generated

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where generated traces are kept")
    parser.add_argument("--steps", type=int, default=435_000, help="the default makes 4 GiB")
    parser.add_argument("--small", type=Path, default=EXAMPLE)
    args = parser.parse_args()
    common.require_release_build()
    small, large = (
        common.run([sys.executable, __file__, "--child", path, str(time.time())])
        for path in (args.small, generated.trace(args.folder, args.steps).path)
    )
    print(f"{'':<30}{'small':>10}{'large':>10}{'ratio':>8}")
    figures = [json.loads(run.stdout) for run in (small, large)]
    for name, seconds in figures[0].items():
        more = figures[1][name]
        print(f"{name:<30}{seconds:8.3f} s{more:8.3f} s{more / seconds:8.1f}")
    print(f"{'peak memory':<30}{small.peak_mb:7.0f} MB{large.peak_mb:7.0f} MB")


if __name__ == "__main__":
    main()
