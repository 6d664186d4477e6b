"""A figure that is saved as PNG or SVG, and the text and units on it."""

import re
import warnings
from argparse import ArgumentTypeError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from gpuscope._common.output import Kind, Output
from gpuscope.reports import text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#8a8a8a"

PICTURE = Kind.starting("a plot", rb"\x89PNG.*Software\0gpuscope|<\?xml.*<dc:title>gpuscope<")

_CYCLE = [BLUE, ORANGE, GREEN, RED, "#cc79a7", "#56b4e9", "black", GREY]
_METADATA: dict[str, dict[str, str | None]] = {
    ".png": {"Software": "gpuscope"},
    ".svg": {"Creator": "gpuscope", "Date": None},
}
_WIDTH_INCHES = 11
_USUAL_BARS, _MOST_BARS = 15, 100
_TRAILING_ZEROS = re.compile(r"\.0+(?!\d)")
_STYLE: dict[str, Any] = {
    # Otherwise a name with two dollar signs is read as a formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "gpuscope",
    "savefig.dpi": 130,
    "font.size": 9,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.prop_cycle": f"cycler(color={_CYCLE})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.1,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "lines.linewidth": 1.2,
}


def parse_path(name: str) -> Path:
    """Refuse, before any long work, a picture that could not be drawn."""
    if (path := Path(name)).suffix.lower() not in _METADATA:
        raise ArgumentTypeError(f"cannot draw {path}: end its name with {' or '.join(_METADATA)}")
    try:
        import_module("matplotlib")
    except (ImportError, ValueError) as error:
        raise ArgumentTypeError(
            f"cannot draw {path} without matplotlib ({error}). "
            "Install it with `pip install matplotlib`, or install gpuscope with its `plot` extra"
        ) from None
    return path


@contextmanager
def panels(output: Output, heights_inches: Sequence[float]) -> Iterator[list["Axes"]]:
    """Panels, one above another. They are saved, whole or not at all, when the block ends."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((_WIDTH_INCHES, sum(heights_inches)), layout="constrained")
        # Each has margins of its own, so that long names beside one do not narrow the others.
        parts = figure.subfigures(len(heights_inches), squeeze=False, height_ratios=heights_inches)
        yield [part.subplots() for part in parts.flat]
        suffix = output.path.suffix.lower()
        with output.writing() as scratch:
            figure.savefig(scratch, format=suffix[1:], metadata=_METADATA[suffix])


def leading(frame: pl.DataFrame, top: int | None) -> pl.DataFrame:
    """The rows to draw for a `--top`."""
    return frame.head(_USUAL_BARS if top is None else min(top or _MOST_BARS, _MOST_BARS))


def label(words: str, width: int = 60) -> str:
    """Text from a trace, made fit to draw."""
    return text.cut(text.abridged(text.printable(words), width), width)


def in_units(axis: "Axis", column: str) -> None:
    """Mark an axis in the unit that the name of a column implies, such as `total_ns`."""
    from matplotlib.ticker import FuncFormatter, MultipleLocator

    if column.endswith("bytes") and axis.get_scale() == "linear":
        low, high = axis.get_view_interval()
        axis.set_major_locator(MultipleLocator(1 << int(abs(high - low) / 8).bit_length()))

    def mark(value: float, _: int) -> str:
        return _TRAILING_ZEROS.sub("", text.cell(column, float(value)))

    axis.set_major_formatter(FuncFormatter(mark))
