"""Whether a job fits, what would make it fit, and its memory at other sizes."""

import polars as pl

from gpuscope import Trace
from gpuscope._common.output import Output
from gpuscope.reports import text
from gpuscope.reports.plots import canvas
from gpuscope.reports.section import Row, Section, with_share

_PEAKS = {"size": "size"}
for _level in ("allocated", "reserved"):
    _PEAKS |= {f"peak_{_level}_bytes": f"≈{_level}"}
    _PEAKS |= {f"peak_{_level}_{end}_bytes": end for end in ("low", "high")}
_PEAKS |= {"fits": "fits"}


def against_capacity(
    trace: Trace, capacity_bytes: int, layer: str | None = None, outside: int = 0
) -> list[Section]:
    """Whether one recording fits, by a replay under its own settings, and if not what would help.

    `outside` is what has been taken off the capacity.
    """
    frame = trace.replay(None, capacity_bytes, layer=layer)
    row = frame.sort("fits", -pl.col("lower_bound_bytes")).row(0, named=True)
    capacity, least = text.size(capacity_bytes), row["lower_bound_bytes"]
    tensors = f"Its tensors take {text.size(least)} at once"
    if least > capacity_bytes:
        words = f"The job does not fit in {capacity}. {tensors}, which is "
        words += f"{text.size(least - capacity_bytes)} too much."
    elif not row["fits"]:
        words = f"The job does not fit in {capacity}. {tensors}, but they do not pack well: "
        words += "`gpuscope memory --advise` tries other settings."
    elif trace.explain_oom(layer=layer)["fatal"].any():
        words = f"The job fits in {capacity} up to its failure, after which nothing is known. "
        words += f"{tensors} by then."
    else:
        words = f"The job fits in {capacity}. {tensors}, and the allocator reserves "
        words += f"{text.size(row['peak_reserved_bytes'])}."
    note = (
        "That is the allocator's room. `gpuscope fit TRACE --capacity` allows for the context too."
    )
    if outside:
        note = (
            f"That is the capacity less {text.size(outside)} for the context and other libraries."
        )
    found = Section("fit", "Capacity", frame, summary=(words, note))
    return [found] if row["fits"] or layer else [found, ways_out(trace, capacity_bytes)]


def ways_out(trace: Trace, capacity_bytes: int | None = None) -> Section:
    frame = trace.memory_fixes(capacity_bytes)
    columns = {"fix": "fix", "saving_bytes": "est. saving", "saving_low_bytes": "at least"}
    columns |= {"enough": "enough"}
    needed = frame["needed_bytes"].max()
    title = "What would make it fit" + f": {text.cell('bytes', needed)} is lacking" * bool(needed)
    note = "These are of one instant, and do not add up. A later peak may need more."
    notes = (note,) * bool(frame.height)
    return Section("ways_out", title, frame, columns, None, notes, prose={"advice": "how"})


def _answer(frame: pl.DataFrame, lead: str) -> str:
    first = frame.row(0, named=True)
    if first["capacity_bytes"] is None:
        return "The recordings do not say how large the GPU is: give --capacity."
    capacity = text.size(first["capacity_bytes"])
    for row in frame.filter("largest").iter_rows(named=True):
        low, high = (text.size(row[f"peak_allocated_{end}_bytes"]) for end in ("low", "high"))
        return (
            f"{lead} largest size that fits in {capacity} is {row['size']:,}. Its tensors take an "
            f"estimated {text.size(row['peak_allocated_bytes'])} ({text.pair(low, 'to', high)}), "
            f"which leaves a margin of {text.size(row['margin_bytes'])}."
        )
    return f"{lead} job fits in {capacity} at no size."


def _outside(row: Row) -> str:
    return (
        f"That allows {text.size(row['outside_bytes'])} outside the allocator, for the context and "
        "other libraries. If the capacity is a cap on PyTorch's allocator, pass --outside 0."
    )


def answer(frame: pl.DataFrame, checkpoint: bool, expandable: int | None) -> Section:
    """`frame` has the largest size that fits, and `expandable` is that with expandable segments."""
    first = frame.row(0, named=True)
    words = [_answer(frame, "With checkpointing, the" if checkpoint else "The")]
    if expandable and expandable > 1.03 * int(frame.filter("largest")["size"].sum()):
        words.append(
            f"With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True it is {expandable:,}, since "
            "less is lost to fragmentation."
        )
    words += [_outside(first)] if first["outside_bytes"] else []
    words += [first["note"]] if first["note"] else []
    return Section("fit", "Fit", frame.filter("largest"), summary=tuple(words))


def sizes(frame: pl.DataFrame) -> Section:
    note = (
        "Near the capacity the allocator gives its cache back, so it reserves less than it would."
    )
    notes = (note,) * frame["largest"].any()
    return Section("sizes", "Peaks by size", frame, _PEAKS, None, notes)


def growth(frame: pl.DataFrame, size: int, checkpoint: bool) -> Section:
    columns = {"size_bytes": "≈size", "share": "share", "growth_bytes": "for each 1 more"}
    columns |= {"kind": "kind", "layer": "layer"}
    title = f"What holds the peak at a size of {size:,}" + ", without checkpointing" * checkpoint
    return Section("growth", title, with_share(frame, "size_bytes"), columns, 12)


def checkpointing(plain: Row, frame: pl.DataFrame, time_share: float | None) -> Section:
    """`frame` is the prediction with checkpointing, for the size of `plain` and for its largest."""
    before = plain["peak_allocated_bytes"]
    after = frame.filter(size=plain["size"])["peak_allocated_bytes"][0]
    cost = "one more forward pass of those blocks, often a quarter of the step"
    if time_share is not None:
        cost = f"about {time_share:.0%} more GPU time for the forward and backward passes"
    words = [
        f"Checkpointing every repeated block would free about {text.size(max(before - after, 0))} "
        f"of {text.size(before)} at a size of {plain['size']:,}. It would cost {cost}."
    ]
    words += [_answer(frame, "With it, the")] * (plain["capacity_bytes"] is not None)
    frame = frame.with_columns(recomputed_share=pl.lit(time_share, pl.Float64))
    return Section(
        "checkpointing", "With activation checkpointing", frame, _PEAKS, None, tuple(words)
    )


def draw(output: Output, curves: dict[str, pl.DataFrame], recorded: list[int]) -> None:
    """The peaks against the size. The first curve has its reserved bytes too."""
    with canvas.panels(output, [4.5]) as (axes,):
        main = next(iter(curves.values()))
        axes.plot(main["size"], main["peak_reserved_bytes"], color=canvas.GREY, label="reserved")
        for label, frame in curves.items():
            axes.plot(frame["size"], frame["peak_allocated_bytes"], label=label)
            bounds = frame["peak_allocated_low_bytes"], frame["peak_allocated_high_bytes"]
            axes.fill_between(frame["size"], *bounds, alpha=0.25, linewidth=0)
        seen = main.filter(pl.col("size").is_in(recorded))
        axes.plot(seen["size"], seen["peak_allocated_bytes"], "ko", label="recorded sizes")
        for row in main.filter("largest").iter_rows(named=True):
            room = row["capacity_bytes"] - (row["outside_bytes"] or 0)
            axes.axhline(room, color=canvas.RED, linestyle="--", label="room for the allocator")
            label = f"largest that fits: {row['size']:,}"
            axes.axvline(row["size"], color=canvas.GREEN, linestyle=":", label=label)
        axes.set(title="Estimated peak memory", xlabel="size", xlim=(0, None), ylim=(0, None))
        canvas.in_units(axes.yaxis, "peak_bytes")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
