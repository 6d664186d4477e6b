"""The paths of modules: how they are written, folded and nested."""

import re
from collections import defaultdict
from collections.abc import Iterable

import polars as pl

_BY_CLASS = "nn.Module: "
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_DEEPEST = 64


def readable(paths: Iterable[str]) -> dict[str, str]:
    """PyTorch's profiler numbers the modules of each class across the whole model, as in
    `GPT_0.Block_3.Linear_13`. This numbers them among their siblings: `GPT.Block.3.Linear_1`.
    """
    # `torch.compile` keeps the module that it wraps as `_orig_mod`.
    found = {path: path.replace("._orig_mod", "") for path in paths}
    by_class = [path for path in found if path.startswith(_BY_CLASS)]
    parts = {path: tuple(path.removeprefix(_BY_CLASS).split(".")) for path in by_class}
    nodes = {each[: depth + 1] for each in parts.values() for depth in range(len(each))}
    parents = {node[:-1] for node in nodes}
    siblings = defaultdict(list)
    for node in sorted(nodes, key=lambda node: (len(node[-1]), node[-1])):
        siblings[node[:-1], node[-1].rsplit("_", 1)[0]].append(node)
    names: dict[tuple[str, ...], str] = {}
    for (_, kind), alike in siblings.items():
        # Siblings with modules inside them are taken for layers, which fold.
        joint = "." if parents.issuperset(alike) else "_"
        names |= {n: f"{kind}{joint}{at}" if alike[1:] else kind for at, n in enumerate(alike)}
    for path, each in parts.items():
        found[path] = ".".join(names[each[: depth + 1]] for depth in range(len(each)))
    return found


def folded(path: str) -> str:
    return _NUMBER.sub("*", path)


def ancestors(paths: Iterable[str]) -> pl.DataFrame:
    """A row for each `path` and each `module` around it, itself included.

    `order` sorts the modules as a tree, with siblings in the order of `paths`.
    """
    keys: dict[str | None, tuple[int, ...]] = {None: ()}
    rows: list[tuple[str, str, str | None, int]] = []
    for path in paths:
        parts, parent = path.split(".", _DEEPEST), None
        for depth in range(len(parts)):
            module = ".".join(parts[: depth + 1])
            keys.setdefault(module, (*keys[parent], len(keys)))
            rows.append((path, module, parent, depth))
            parent = module
    order = {module: at for at, module in enumerate(sorted(keys, key=keys.__getitem__))}
    schema = dict.fromkeys(["path", "module", "parent"], pl.String)
    numbers = dict.fromkeys(["depth", "order"], pl.Int64)
    return pl.DataFrame([(*row, order[row[1]]) for row in rows], schema | numbers, orient="row")
