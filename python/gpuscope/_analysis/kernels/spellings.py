"""Finds the same kernel under another tool's spelling."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

# Where demanglers disagree, and what each is read as.
_SPELLINGS = [
    (re.compile(pattern), standard)
    for pattern, standard in (
        (r"^void |\(anonymous namespace\)::|<unnamed>::|\[abi:\w+\]|\bconst\b", ""),
        (r"\{lambda\(([^{}]*?)\)#(\d+)\}|\[lambda\(([^][]*?)\) \(instance (\d+)\)\]", r"λ\2\4"),
        (r"\([\w: ]+\)(?=-?\d)", ""),
        (r"(?<=\d)(?:ul{0,2}|ll?)\b", ""),
        (r"\btrue\b", "1"),
        (r"\bfalse\b", "0"),
        (r"\s+", ""),
    )
]
_FUNCTION = re.compile(r"(?:\w+::)*(\w+)(?:[<(]|$)")
_NAMESPACES = re.compile(r"\b\w+::")
_LONGEST = 8192


def _standard(name: str) -> str:
    name = name[:_LONGEST]
    for pattern, standard in _SPELLINGS:
        name = pattern.sub(standard, name)
    return name


def _without_parameters(name: str) -> str:
    """Some tools write a template's parameters as `T1`, and some leave them out."""
    standard = _standard(name)
    depth = 0
    for at in reversed(range(len(standard)) if standard.endswith(")") else ()):
        depth += (standard[at] == ")") - (standard[at] == "(")
        if depth == 0:
            return standard[:at]
    return standard


def _without_namespaces(name: str) -> str:
    return _NAMESPACES.sub("", _without_parameters(name))


def _function(name: str) -> str:
    found = _FUNCTION.match(_standard(name))
    return found[1] if found else name


def grouped(names: Iterable[str], key: Callable[[str], object]) -> dict[object, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def same_kernels(before: Collection[str], after: Collection[str]) -> dict[str, str]:
    """The name in `after` of each kernel of `before` that has another there.

    Ever looser keys pair what is left, where only one fits.
    """
    old, new, renamed = {*before} - {*after}, {*after} - {*before}, {}
    for key in (_standard, _without_parameters, _without_namespaces, _function):
        matches = grouped(new, key)
        for stem, (first, *others) in grouped(old, key).items():
            if others or len(matches.get(stem, ())) != 1:
                continue
            # A function's name says too little, unless it is all that one of the tools gives.
            if key is not _function or "<" not in first or "<" not in matches[stem][0]:
                renamed[first] = matches[stem][0]
        old, new = old - renamed.keys(), new - {*renamed.values()}
    return renamed
