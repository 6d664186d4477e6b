"""Sections on the model: its operators, and the tree of its modules."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap

import polars as pl

from gpuscope import Trace
from gpuscope.reports import text
from gpuscope.reports.section import Bars, Row, Section
from gpuscope.reports.time import TOP

OUTSIDE = "(outside modules)"

_NO_OPERATORS = (
    "There are no operators here, so kernels are grouped by their category. `gpuscope record` "
    "collects PyTorch's, and so does its profiler with record_shapes=True."
)
_NO_MODULES = "There are no modules here. `gpuscope record` collects those of PyTorch."
_DENSE = ["matmul", "convolution", "attention"]
_MOST_ROOTS = 4
# A numbered layer keeps the name of its list.
_PATH_BEFORE_NAME = re.compile(r"^.*\.(?=[^\d*])")
_SHARE = pl.col("gpu_ns") / pl.col("phase_ns")


def are_described(trace: Trace) -> bool:
    """Whether these sections have more to say than the kernels do. Asking costs no scan."""
    if (steps := trace.step_summary()).height:
        return steps["modelled_share"].count() > 0
    return trace.kernel_summary()["operator"].count() > 0


def _by_phase(trace: Trace) -> pl.DataFrame:
    """Each phase's GPU time, and its steps on all GPUs. With no steps, `steps` is null."""
    times = trace.operator_summary(steady=True).group_by("phase", maintain_order=True)
    steps = trace.step_summary().group_by("phase").agg(steps=pl.sum("count"))
    return times.agg(phase_ns=pl.col("gpu_ns").cast(pl.Float64).sum()).join(
        steps, "phase", "left", nulls_equal=True, maintain_order="left"
    )


def per_step(trace: Trace, frame: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Adds each row's `share` of its phase, and a `step_` column for each of these."""
    frame = frame.join(_by_phase(trace), "phase", "left", nulls_equal=True, maintain_order="left")
    each = (pl.col(*columns) / pl.col("steps").fill_null(1)).name.prefix("step_")
    frame = frame.with_columns(each, share=_SHARE.fill_nan(None))
    return frame.sort("phase_ns", descending=True, maintain_order=True).drop("phase_ns", "steps")


def phase_column(frame: pl.DataFrame) -> dict[str, str]:
    return {"phase": "phase"} if frame["phase"].n_unique() > 1 else {}


def _title(trace: Trace, words: str) -> str:
    return words + " in a step" * (trace.step_summary().height > 0)


def _label(name: str | None, shapes: str | None, category: str) -> str:
    """As in `mm 8x64, 64x32`. Most operators are known by their first input."""
    if name is None:
        return f"({category})"
    parts = (one.strip(",").replace(",", "x") for one in (shapes or "").replace("]", "").split("["))
    tensors = [one for one in parts if one]
    if category == "elementwise":
        # The first may be a weight that is broadcast over the second.
        tensors.sort(key=lambda shape: -shape.count("x"))
    shown = tensors[-2:] if category == "matmul" else tensors[: 1 + (category == "convolution")]
    return f"{name.removeprefix('aten::')} {', '.join(shown)}".rstrip()


def _caveats(frame: pl.DataFrame) -> Iterator[str]:
    time = pl.col("gpu_ns").cast(pl.Float64)
    seen, unmodelled = frame.select(
        seen=(time * pl.col("seen_share")).sum() / time.filter(pl.col("name").is_not_null()).sum(),
        unmodelled=time.filter(pl.col("flops").is_null()).sum() / time.sum(),
    ).row(0)
    if seen < 0.995:
        yield (
            f"All times are measured. Operators were seen in {text.percent(seen)} of them, and "
            "carried to the steps that launched the same kernels."
        )
    if unmodelled >= 0.001:
        yield f"{text.percent(unmodelled)} of the time has no model, so its FLOPs are unknown."


def operators(trace: Trace) -> Section:
    frame = per_step(trace, trace.operator_summary(steady=True), "gpu_ns", "count", "energy_j")
    frame = frame.with_columns(
        operator=pl.Series(
            starmap(_label, frame["name", "shapes", "category"].rows()), dtype=pl.String
        ),
        # FLOP/s say nothing of work that only moves bytes.
        dense_flops_per_s=pl.when(pl.col("category").is_in(_DENSE)).then("flops_per_s"),
        roof=pl.when(pl.col("flops").is_null()).then(pl.lit("no model")).otherwise("bound"),
    )
    if ((calls := frame["step_count"]) == calls.round()).all():
        frame = frame.with_columns(calls.cast(pl.Int64))
    columns = phase_column(frame) | {"share": "share", "step_gpu_ns": "time"}
    columns |= {"step_count": "calls", "dense_flops_per_s": "rate", "peak_share": "of peak"}
    columns |= {"roof": "bound", "step_energy_j": "≈energy", "operator": "operator"}
    columns |= {"module": "module"}
    notes = tuple(_caveats(frame)) if frame["name"].count() else (_NO_OPERATORS,)
    bars = Bars("step_gpu_ns", ("operator",), lambda row: row["module"] or "")
    return Section("operators", _title(trace, "Operators"), frame, columns, TOP, notes, bars=bars)


def _kept_bytes(trace: Trace, root: str, fold: bool) -> dict[str, int]:
    """What each module allocated and did not free, in the last recorded call of `root`."""
    trace = trace.select(rank=trace.ranks[0])
    calls = trace.ranges.filter(kind="module", name=root).select("start_ns", "end_ns")
    for start_ns, end_ns in calls.top_k(1, by="start_ns").collect(engine="streaming").rows():
        window = trace.select(start_ns=start_ns, end_ns=end_ns + 1)
        sign = pl.col("action").replace_strict({"alloc": 1, "free": -1}, default=0)
        events = window.memory_events.filter(layer="pytorch").sort("time_ns").collect()
        if events.is_empty():
            break
        level = pl.concat([pl.Series([0]), events.select(sign * pl.col("size_bytes")).to_series()])
        ranges = window.ranges.filter(kind="module").collect()
        before, after = (
            level.cum_sum().gather(events["time_ns"].search_sorted(ranges[edge]))
            for edge in ("start_ns", "end_ns")
        )
        name = pl.col("name").str.replace_all(r"\.\d+\b", ".*") if fold else pl.col("name")
        kept = ranges.with_columns(kept=after - before).group_by(name).agg(pl.sum("kept"))
        return dict(kept.iter_rows())
    return {}


def _tree(rows: list[Row], kept: dict[str, int]) -> list[Row]:
    """The rows of one phase with their labels and memory, and the longest siblings first."""
    children: dict[str | None, list[Row]] = {}
    # A container such as a ModuleList is never called, and has its children's memory.
    for row in sorted(rows, key=lambda row: -row["depth"]):
        inner = [each["kept_bytes"] for each in children.get(row["module"], ())]
        known = [each for each in inner if each is not None]
        row["kept_bytes"] = kept.get(row["module"], sum(known) if known else None)
        row["layer"] = "│ " * row["depth"] + _PATH_BEFORE_NAME.sub("", row["module"])
        children.setdefault(row["parent"], []).append(row)
    ordered, waiting = [], children.get(None, [])
    waiting.sort(key=lambda row: row["gpu_ns"])
    while waiting:
        ordered.append(row := waiting.pop())
        waiting += sorted(children.get(row["module"], ()), key=lambda row: row["gpu_ns"])
    return ordered


def modules(trace: Trace, fold: bool = True) -> Section:
    summary = trace.module_summary(fold=fold, steady=True)
    rows, phases = [], _by_phase(trace) if summary.height else pl.DataFrame()
    for phase in phases.iter_rows(named=True):
        own = summary.filter(pl.col("phase").eq_missing(phase["phase"]))
        roots, kept = own.filter(pl.col("parent").is_null()), dict[str, int]()
        # The last call is of only one phase.
        if phases.height == 1 or phase["phase"] == "train":
            for root in roots.top_k(_MOST_ROOTS, by="gpu_ns")["module"]:
                kept |= _kept_bytes(trace, root, fold)
        rows += _tree(own.to_dicts(), kept)
        if (rest_ns := round(phase["phase_ns"] - roots["gpu_ns"].cast(pl.Float64).sum())) > 0:
            rest_ns = min(rest_ns, 2**63 - 1)
            rows.append({"phase": phase["phase"], "gpu_ns": rest_ns, "depth": 0, "layer": OUTSIDE})
    schema = {**summary.schema, "kept_bytes": pl.Int64(), "layer": pl.String()}
    frame = pl.DataFrame(rows, schema)
    if frame.is_empty():
        return Section("modules", "Model", frame, notes=(_NO_MODULES,))
    frame = per_step(trace, frame, "gpu_ns", "self_ns", "forward_ns", "backward_ns", "energy_j")
    columns = phase_column(frame) | {"share": "share", "step_gpu_ns": "time"}
    columns |= {"flops_per_s": "rate", "kept_bytes": "memory", "step_energy_j": "≈energy"}
    columns |= {"step_self_ns": "self"}
    if frame["backward_ns"].sum():
        columns |= {"step_forward_ns": "forward", "step_backward_ns": "backward"}
    note = (
        "A module includes those under it, and self does not."
        + " * stands for all the numbered layers." * fold
    )
    note += " Memory is what its forward pass leaves allocated." * (frame["kept_bytes"].count() > 0)
    bars = Bars("step_gpu_ns", ("module",), lambda row: "")
    columns |= {"layer": "module"}
    return Section("modules", _title(trace, "Model"), frame, columns, 2 * TOP, (note,), bars=bars)


def each_phase(section: Section) -> list[Section]:
    """A table for each phase, so that the first rows of none hide another."""
    if "phase" not in section.headings:
        return [section]
    columns = {name: heading for name, heading in section.headings.items() if name != "phase"}
    parts = [
        replace(
            section,
            title=f"{section.title}: {phase or 'other steps'}",
            frame=frame,
            columns=columns,
            notes=(),
        )
        for (phase,), frame in section.frame.group_by("phase", maintain_order=True)
    ]
    return [*parts[:-1], replace(parts[-1], notes=section.notes)]
