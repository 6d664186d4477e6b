"""An operator's inputs, from the text that `ranges` has for them."""

import json
import math
import re
from typing import Any

Shape = list[int]

_SHAPE = r"\[(?:\d{1,15}(?:,\d{1,15}){0,15})?\]"
_INPUT = rf"(?:{_SHAPE}|\[{_SHAPE}(?:,{_SHAPE})*\])"
_SHAPES = re.compile(rf"\[{_INPUT}(?:,{_INPUT})*\]", re.ASCII)
_BITS = re.compile(r"[a-z]+(\d{1,3})")


def parse_shapes(text: str | None) -> list[Any]:
    """A shape for each input, or a list of them for a list of tensors. Odd text gives none."""
    try:
        return list(json.loads(text)) if text and _SHAPES.fullmatch(text) else []
    except ValueError:
        return []


def element_bytes(dtype: str) -> float:
    """NaN for a type that is unknown, so that any sum with it is unknown too."""
    bits = _BITS.match(dtype)
    return max(int(bits[1]) / 8, 1) if bits else 1 if dtype == "bool" else math.nan


class Inputs:
    """What is missing or odd raises `IndexError`, `TypeError` or `ValueError` when it is used."""

    def __init__(self, shapes: str | None, dtypes: str | None, arguments: str | None) -> None:
        self.shapes = parse_shapes(shapes)
        self._dtypes = (dtypes or "").split(",")
        self._arguments = (arguments or "").split("|")

    def dtype(self, at: int) -> str:
        return self._dtypes[at] if at < len(self._dtypes) else ""

    def has(self, at: int) -> bool:
        """Whether an input is a tensor with dimensions."""
        return at < len(self.shapes) and bool(self.shapes[at])

    def numel(self, at: int) -> int:
        shape = self.shapes[at]
        is_list = shape and isinstance(shape[0], list)
        return sum(map(math.prod, shape)) if is_list else int(math.prod(shape))

    def itemsize(self, at: int) -> float:
        return element_bytes(self.dtype(at))

    def nbytes(self, *positions: int) -> float:
        """Of the tensors at these positions, or else of all."""
        tensors = filter(self.has, positions or range(len(self.shapes)))
        return sum(self.numel(at) * self.itemsize(at) for at in tensors)

    def text(self, at: int) -> str:
        return self._arguments[at] if at < len(self._arguments) else ""

    def integers(self, at: int) -> list[int]:
        """A number, a boolean or a list of either."""
        words = self.text(at).strip("[]").lower().split(",")
        return [int({"true": "1", "false": "0"}.get(word, word)) for word in words]
