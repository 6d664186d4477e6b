"""Sections on the job's steps, and on what one step's time goes to."""

from collections.abc import Iterator

import polars as pl

from gpuscope import Trace
from gpuscope.reports import history, text
from gpuscope.reports.section import Row, Section, StackedBar

_NO_STEPS = (
    "None found, so all figures are of the whole run, start-up included. To mark steps, "
    'put `gpuscope.range("step")` or an NVTX range named step around each.'
)
_KINDS = {"gpu": "GPU", "waiting": "Waiting"}
# Smaller parts of a step are summed as the rest.
_LEAST_SHARE = 0.01
_MOSTLY_MODELLED = 0.9
_HUES = {"gpu": ("hue0", "hue1", "hue4", "hue7", "hue3"), "waiting": ("hue2", "hue6", "hue5")}


def phases(trace: Trace) -> list[Row]:
    """A step of each phase, averaged over the GPUs. The phase that took longest is first."""
    groups = trace.step_summary().group_by("phase", maintain_order=True)
    frame = groups.agg(
        pl.mean("^(mean_ns|median_ns|gpu_ns|(token_)?energy_j|mfu|hfu|modelled_share|tokens)$"),
        pl.max("count", "max_ns"),
        pl.min("startup_ns"),
        gpus=pl.len(),
    )
    return frame.sort(pl.col("count") * pl.col("mean_ns"), descending=True).to_dicts()


def _phase_label(row: Row, rows: list[Row]) -> str:
    return f"{row['phase']}: " * (len(rows) > 1 and row["phase"] is not None)


def _utilization(row: Row) -> str:
    if row["mfu"] is None:
        return ""
    mfu, hfu = text.percent(row["mfu"]), text.percent(row["hfu"])
    words = f". MFU {mfu}" + f", HFU {hfu}" * (hfu not in (mfu, text.UNKNOWN))
    if (modelled := row["modelled_share"] or 0) < _MOSTLY_MODELLED:
        words += f" ({text.percent(1 - modelled)} of the GPU's time has no model)"
    return words


def _sentences(rows: list[Row]) -> Iterator[str]:
    startup_ns = min((row["startup_ns"] or 0 for row in rows), default=0)
    for row in rows:
        mean, median, slowest = (text.duration(row[f"{x}_ns"]) for x in ("mean", "median", "max"))
        words = _phase_label(row, rows)
        words += f"{row['count']:,} of {mean}"
        words += f" (median {median}, slowest {slowest})" * (row["count"] > 1)
        words += f" on {row['gpus']:,} GPUs" * (row["gpus"] > 1)
        words += f", after {text.duration(startup_ns)} of start-up" * (
            startup_ns > 0 and row is rows[0]
        )
        if tokens := row["tokens"]:
            count = f"{tokens:,.1f}".removesuffix(".0")
            words += f". {text.duration(row['mean_ns'] / tokens)} a token, with {count} a step"
        words += _utilization(row)
        if row["energy_j"] is not None:
            words += f". {text.energy(row['energy_j'])} a step" + " on each" * (row["gpus"] > 1)
            words += f", {text.energy(row['token_energy_j'])} a token" * bool(tokens)
        yield f"{words}."


def summary(trace: Trace) -> Section:
    rows, prefix = phases(trace), ""
    if history.is_continuous(trace):
        rows, prefix = [row | {"startup_ns": None} for row in rows], "Traced: "
    said = tuple(prefix + sentence for sentence in _sentences(rows))
    sentences = said or (_NO_STEPS,) * bool(trace.gpu_time().height)
    return Section("steps", "Steps", trace.step_summary(), summary=sentences)


def _whole_run(trace: Trace) -> pl.DataFrame:
    """The columns of `step_breakdown` that `_stacked` reads, for a run with no steps."""
    times, idle = trace.gpu_time(), trace.idle_causes()
    kernels = trace.kernel_summary().select(name="category", time_ns="total_ns")
    copies = times.select(name=pl.lit("copy"), time_ns="copy_ns")
    gpu = pl.concat([kernels, copies], how="vertical_relaxed").with_columns(kind=pl.lit("gpu"))
    # Kernels on several streams overlap, so their times are scaled to the GPU's busy time.
    scale = times["busy_ns"].cast(pl.Float64).sum() / pl.col("time_ns").cast(pl.Float64).sum()
    waiting = idle.select(name="cause", time_ns="idle_ns", kind=pl.lit("waiting"))
    return pl.concat([gpu.with_columns(pl.col("time_ns") * scale), waiting], how="vertical_relaxed")


def _stacked(
    rows: pl.DataFrame, gpus: int, prefix: str, hues: dict[str, str]
) -> tuple[StackedBar, list[str]]:
    """The mean GPU's parts, as a chart and as sentences. `hues` has the colours used so far."""
    parts = rows.group_by("kind", "name").agg(pl.col("time_ns").cast(pl.Float64).sum() / gpus)
    parts = parts.filter(pl.col("time_ns") > 0).sort("time_ns", "name", descending=True)
    least_ns = _LEAST_SHARE * float(parts["time_ns"].sum())
    bar, totals, sentences = [], [], []
    for kind, title in _KINDS.items():
        if not (every := parts.filter(kind=kind)["name", "time_ns"].rows()):
            continue
        large = [part for part in every if part[1] >= least_ns and part[0] != "other"]
        named = large[: len(_HUES[kind])] or [part for part in every[:1] if part[0] != "other"]
        rest = [part for part in every if part not in named]
        named += rest if len(rest) < 2 else [("other", sum(time_ns for _, time_ns in rest))]
        labels = [name if kind == "gpu" else f"waiting ({name})" for name, _ in named]
        free = (hue for hue in _HUES[kind] if hue not in map(hues.get, labels))
        for label, (name, time_ns) in zip(labels, named, strict=True):
            hues[label] = "quiet" if name == "other" else hues.get(label) or next(free, "quiet")
            bar.append((label, time_ns, hues[label]))
        totals.append(f"{title} {text.duration(sum(time_ns for _, time_ns in every))}")
        listed = ", ".join(f"{name} {text.duration(time_ns)}" for name, time_ns in named)
        sentences.append(f"{prefix}{totals[-1]}: {listed}.")
    return StackedBar(prefix + " · ".join(totals), "duration_ns", bar), sentences


def breakdown(trace: Trace) -> Section:
    """One mean step's GPU time by category and its waiting by cause, or else the whole run's."""
    frame, rows = trace.step_breakdown(), phases(trace)
    charts, hues = [], dict[str, str]()
    for row in rows:
        parts = frame.filter(pl.col("phase").eq_missing(row["phase"]))
        charts.append(_stacked(parts, row["gpus"], _phase_label(row, rows), hues))
    if not rows and (times := trace.gpu_time())["busy_ns"].sum():
        charts.append(_stacked(_whole_run(trace), times.height, "", hues))
    sentences = tuple(sentence for _, said in charts for sentence in said)
    title, stacks = "A step" if rows else "The run", tuple(stack for stack, _ in charts)
    return Section("step_breakdown", title, frame, summary=sentences, stacks=stacks)


def shares(trace: Trace) -> dict[str, float]:
    """Each part's share of the main phase's step, or else of the run, the largest first."""
    parts = [part for stack in breakdown(trace).stacks[:1] for part in stack.parts]
    whole_ns = sum(time_ns for _, time_ns, _ in parts)
    return {name: time_ns / whole_ns for name, time_ns, _ in sorted(parts, key=lambda p: -p[1])}
