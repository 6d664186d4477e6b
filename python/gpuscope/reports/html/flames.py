"""Folded stacks as a flame graph, with the outermost frames on top."""

import html
import zlib
from collections import defaultdict

import polars as pl

from gpuscope._common.sites import short_site
from gpuscope.reports import text

_MOST_STACKS = 5000
_MOST_DEPTH = 48
_LEAST_SHARE = 0.004
# About how many letters fit across the page.
_LETTERS = 140

_Stack = tuple[list[str], float]


def render(stacks: pl.DataFrame) -> str:
    sums = stacks.group_by("stack").agg(pl.col("weight").cast(pl.Float64).sum())
    whole = float(sums["weight"].sum())
    rows: dict[int, str] = defaultdict(str)

    def draw(below: list[_Stack], depth: int, start: float) -> None:
        by_frame: dict[str, list[_Stack]] = defaultdict(list)
        for frames, weight in below:
            if depth < len(frames):
                by_frame[frames[depth]].append((frames, weight))
        for frame, inside in by_frame.items():
            weight = sum(stack[1] for stack in inside)
            if (share := weight / whole) >= _LEAST_SHARE:
                title = f"{text.cut(frame, 300)}: {text.duration(weight)}, {text.percent(share)}"
                label = text.cut(short_site(frame), int(share * _LETTERS)) if share > 0.03 else ""
                hue = f"hue{zlib.crc32(frame.encode()) % 8}" if frame[:1] == "[" else "quiet"
                rows[depth] += (
                    f"<g><title>{html.escape(text.printable(title))}</title>"
                    f'<rect class="{hue}" x="{start:.2%}" width="{share:.2%}"/>'
                    f'<text x="{start:.2%}" dx="4" y="15">'
                    f"{html.escape(text.printable(label))}</text></g>"
                )
                draw(inside, depth + 1, start)
            start += share

    def shortened(frames: list[str]) -> list[str]:
        half = _MOST_DEPTH // 2
        return [*frames[:half], "…", *frames[-half:]] if len(frames) > _MOST_DEPTH else frames

    heaviest = sums.sort("weight", "stack", descending=True).head(_MOST_STACKS).iter_rows()
    draw([(shortened(stack.split(";")), weight) for stack, weight in heaviest], 0, 0)
    caption = "<header><b>Stacks by the GPU's idle time, with callers on top</b></header>"
    shapes = "".join(f'<svg role="img">{row}</svg>' for row in rows.values())
    return f'<figure class="stack flames">{caption}{shapes}</figure>'
