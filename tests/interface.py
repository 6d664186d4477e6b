"""Describes the public interface as facts, each of which a release promises to keep.

At a release: python tests/interface.py > tests/golden/interface-VERSION.json
"""

import argparse
import contextlib
import inspect
import io
import json
import warnings
from pathlib import Path

import gpuscope
from gpuscope import cli

ROOT = Path(__file__).parents[1]
EXAMPLE, WASTEFUL = ROOT / "examples/gpt2-train.bin", ROOT / "examples/wasteful.bin"
OOM, COUNTED = (
    ROOT / "examples/out-of-memory.pickle.gz",
    ROOT / "tests/diagnose/data/stencil-tiled.bin",
)
PRINTING = [(name, EXAMPLE) for name in ("report", "kernels", "memory", "energy", "info", "check")]
PRINTING += [("memory", OOM), ("memory", WASTEFUL, "--waste"), ("kernels", COUNTED)]
PRINTING += [("diff", ROOT / "examples/before.bin", ROOT / "examples/after.bin")]


def describe():
    """A list of facts about each subject."""
    sources = _names(), _commands(cli.parser_for(*cli.COMMANDS)), _columns()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gpuscope.DistortedTimingsWarning)
        return {subject: list(facts) for source in sources for subject, facts in source}


def _public(holder):
    return [name for name in dir(holder) if not name.startswith("_")]


def _arguments(function):
    required = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield each.kind.description
            continue
        yield f"{each.name}{default}"
        if each.kind != each.KEYWORD_ONLY:
            yield f"{each.name} at {place}"
        required += [each.name] * (not default)
    yield f"requires ({', '.join(required)})"


def _names():
    for module in (gpuscope, *(getattr(gpuscope, name) for name in gpuscope._MODULES)):
        own = (n for n, v in vars(module).items() if inspect.getmodule(v) is module and n[0] != "_")
        for name in [*getattr(module, "__all__", own), *["range"] * (module is gpuscope)]:
            subject, value = f"{module.__name__}.{name}", getattr(module, name)
            if not inspect.isclass(value):
                yield subject, _arguments(value)
            elif issubclass(value, BaseException):
                yield subject, (f"is {base.__name__}" for base in value.__mro__[1:-2])
            else:
                fields = getattr(value, "__dataclass_fields__", ())
                protocols = [n for n in ("__enter__", "__call__", "__iter__") if n in dir(value)]
                yield subject, sorted({*_public(value), *fields, *protocols})
                if value is not gpuscope.Trace:
                    yield f"{subject}()", _arguments(value)
                for member in _public(value):
                    if inspect.isroutine(method := getattr(value, member)):
                        yield f"{subject}.{member}", _arguments(method)


def _commands(parser):
    facts = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _commands(command)
            continue
        for flag in action.option_strings or [action.dest]:
            facts.append(f"{flag} takes {1 if action.nargs is None else action.nargs}")
            facts += [f"{flag} {choice}" for choice in action.choices or ()]
    required = (each.option_strings for each in parser._actions if each.required)
    facts.append(f"requires ({', '.join(flags[-1] for flags in required if flags)})")
    yield parser.prog, facts


def _result(name, traces):
    """What a member gives with no arguments, on the first trace that has the data for it."""
    for trace in traces:
        if not callable(member := getattr(trace, name)):
            return member
        with contextlib.suppress(TypeError, gpuscope.MissingDataError):
            if name == "memory_heatmap":
                return member(*trace.accesses.select("address", "time_ns").collect().row(0))
            return member(*["gemm"] * (name == "find_event"))
    return None


def _columns():
    kernels = {"start_ns": [0, 1], "end_ns": [9, 9], "name": ["ncclAllReduce"] * 2, "rank": [0, 1]}
    traces = (
        *map(gpuscope.load, (WASTEFUL, EXAMPLE, COUNTED)),
        gpuscope.from_frames(kernels=kernels),
    )
    frames = {name: _result(name, traces) for name in _public(gpuscope.Trace)}
    for name, frame in (frames | {"diff": gpuscope.diff(*PRINTING[-1][1:])}).items():
        if hasattr(frame, "collect_schema"):
            yield f"columns of {name}", (f"{n}: {t}" for n, t in frame.collect_schema().items())
    sections = {}
    for command, *arguments in PRINTING:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            cli.main([command, *map(str, arguments), "--format", "json", "--top", "1"])
        for section, rows in json.loads(printed.getvalue()).items():
            columns = sections.setdefault(f"gpuscope {command} --section {section}", {})
            columns |= dict.fromkeys(rows[0] if rows else ())
    yield from sections.items()


if __name__ == "__main__":
    lines = (f"{json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
