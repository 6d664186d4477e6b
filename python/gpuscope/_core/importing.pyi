from os import PathLike

from . import Part

__all__ = ["open_file"]

def open_file(path: str | PathLike[str]) -> Part: ...
