"""Imports run in the directions that docs/internals/contributing.md gives."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import gpuscope

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python/gpuscope"

# What each layer may import beside itself and "common". "public" is the API by its public names.
LAYERS = {
    "common": set(),
    "api": {"public", "job"},
    "job": {"public"},
    "reports": {"public"},
    "tui": {"public", "reports"},
    "cli": {"public", "api", "job", "reports", "tui"},
}
HOMES = {"_common": "common", "errors": "common", "__main__": "cli"}
HOMES |= dict.fromkeys(["hooks", "pool", "recording"], "job")
HOMES |= {name: name for name in ("reports", "tui", "cli")}
# The job's own frameworks, which the hooks attach to, and what an extra brings.
IN_A_JOB = {"cupti", "cupy", "cupy_backends", "torch", "_gpuscope_start"}

CRATES = {
    "format": set(),
    "allocator": set(),
    "collector": {"format", "allocator"},
    "core": {"format", "allocator"},
    # It lists the collector only to carry its source.
    "python": {"core", "format", "collector"},
}
BARRED = {"collector": {"pyo3", "rayon"}, "core": {"pyo3"}, "format": {"pyo3", "rayon"}}


def modules():
    for folder, prefix in ((PACKAGE, ()), (ROOT / "tui", ("tui",))):
        for path in folder.rglob("*.py"):
            parts = (*prefix, *path.relative_to(folder).with_suffix("").parts)
            tree = ast.parse(path.read_text())
            for node in ast.walk(tree):
                if isinstance(node, ast.ImportFrom) and node.level:
                    absolute = "gpuscope", *parts[: -node.level], node.module
                    node.module = ".".join(filter(None, absolute))
            yield path, HOMES.get(parts[0], "api"), tree


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def faults(layer, tree):
    for name in imports(tree):
        top, *inner = name.split(".")
        if top == "gpuscope" and inner:
            private = any(map(is_private, inner))
            home = HOMES.get(inner[0], "api" if private else "public")
            if home not in {layer, "common", *LAYERS[layer]}:
                yield name
        elif layer == "job" and top not in {"gpuscope", *sys.stdlib_module_names, *IN_A_JOB}:
            yield name
    if layer in ("reports", "tui"):
        hidden = {"_handle", *filter(is_private, dir(gpuscope.Trace))}
        for node in ast.walk(tree):
            reaches = isinstance(node, ast.Attribute) and node.attr in hidden
            if reaches and ast.unparse(node.value) != "self":
                yield ast.unparse(node)


def test_python_layers():
    found = {f"{path}: {name}" for path, layer, tree in modules() for name in faults(layer, tree)}
    assert sorted(found) == []


@pytest.mark.parametrize(
    ("layer", "source"),
    [
        ("api", "def f():\n    from gpuscope.reports import text"),
        ("reports", "from gpuscope import _core"),
        ("reports", "from gpuscope.tuning._curve import Curve"),
        ("reports", "import gpuscope.tui.app"),
        ("tui", "trace._handle.count()"),
        ("common", "from gpuscope import Trace"),
        ("job", "import polars"),
    ],
)
def test_a_wrong_direction_is_noticed(layer, source):
    assert len(list(faults(layer, ast.parse(source)))) == 1


@pytest.mark.parametrize("folder", sorted((ROOT / "crates").iterdir()), ids=lambda path: path.name)
def test_crates(folder):
    manifest = (folder / "Cargo.toml").read_text()
    used = set(re.findall(r"^(?:\[[^]]*dependencies\.)?([\w-]+)", manifest, re.MULTILINE))
    ours = {name.removeprefix("gpuscope-") for name in used if name.startswith("gpuscope-")}
    assert ours <= CRATES[folder.name]
    assert not used & BARRED.get(folder.name, set())


COLLECTOR = ROOT / "crates/collector/src"
COLLECTOR_ORDER = ["runtime", "nvidia", "stacks", "sources", "session"]


def collector_imports():
    """The top folders that each top folder names, and the sources that each source names."""
    sources = {path.stem for path in (COLLECTOR / "sources").iterdir()} - {"mod"}
    graph = {}
    for path in COLLECTOR.glob("*/**/*.rs"):
        module = [
            part for part in path.relative_to(COLLECTOR).with_suffix("").parts if part != "mod"
        ]
        code = re.sub(r"//.*", "", path.read_text().split("#[cfg(test)]")[0])
        for root, rest in re.findall(r"\b(crate::|(?:super::)+)((?:\w+::)*(?:\{[^;]*|\w+))", code):
            base = [] if root == "crate::" else module[: -root.count("super")]
            names = base + re.findall(r"\w+", rest)
            graph.setdefault(module[0], set()).update(set(names) & set(COLLECTOR_ORDER))
            if module[0] == names[0] == "sources" and len(module) > 1 and len(base) < 2:
                graph.setdefault(module[1], set()).update(set(names) & sources)
    return {name: used - {name} for name, used in graph.items()}


def test_the_collectors_folders_have_no_import_cycle():
    assert {path.stem for path in COLLECTOR.iterdir()} == {"lib", *COLLECTOR_ORDER}
    graph = collector_imports()
    assert graph["session"] == set(COLLECTOR_ORDER[:-1])
    assert "operators" in graph["activity"]
    for place, folder in enumerate(COLLECTOR_ORDER):
        assert graph[folder] <= set(COLLECTOR_ORDER[:place]), folder
    graphlib.TopologicalSorter(graph).prepare()
