"""A finding for each cause of the host's pauses, with its line. `idle` lists the rule."""

import polars as pl

from gpuscope._common.expressions import CALL_SITE
from gpuscope._common.sites import short_site
from gpuscope._common.units import duration
from gpuscope._findings.finding import Edit, Finding, Saving
from gpuscope._findings.run import FEWEST_REPEATS, STALLED_SHARE, Row, Run, largest, total
from gpuscope.errors import MissingDataError

# For each kind: what the host did, the fix in any job, and more for a job that uses PyTorch.
_KINDS = {
    "data_loader": (
        "waited for its data loader",
        "Prepare batches ahead of the loop.",
        "Give the DataLoader more num_workers, with persistent_workers=True and pin_memory=True, "
        "or make each item cheaper.",
    ),
    "gc": (
        "collected garbage",
        "Do not call gc.collect() in the loop. Call gc.freeze() once the job is set up, so that "
        "collections skip all that it holds by then.",
        "",
    ),
    "gil": (
        "waited for the GIL, which another thread held",
        "Move that thread's work to another process.",
        "",
    ),
    "io": (
        "read or wrote a file or the network",
        "Do that less often, or on another thread while the GPU works.",
        "For a checkpoint, use torch.distributed.checkpoint.async_save().",
    ),
    "sleep": ("slept", "Remove the sleep, or queue the GPU's next work before it.", ""),
    "allocator": (
        "had the driver allocate or free memory",
        "Allocate before the loop, and reuse the memory.",
        "Do not call empty_cache() in the loop. If memory is nearly full, PyTorch frees its cache "
        "by itself: try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    "compile": (
        "compiled code",
        "Compile each kernel once, before the loop, and keep its shapes and constants fixed.",
        "TORCH_LOGS=recompiles says why torch.compile starts again.",
    ),
    "cores": (
        "waited for a CPU core",
        "Give the job more cores, or run fewer threads and processes beside it (OMP_NUM_THREADS).",
        "Each of a loader's num_workers needs a core.",
    ),
    "compute": (
        "computed",
        "Do that work once before the loop, on another core, or after queueing the GPU's work and "
        "before waiting for it.",
        "If it prepares data, move it into a DataLoader with num_workers.",
    ),
    "blocked": (
        "waited for another thread or process",
        "Start what it waits for earlier, or queue the GPU's next work before waiting.",
        "",
    ),
}
_PYTORCH_FIX = (
    "That is PyTorch's own work between launches. Use fused=True for an optimizer, and "
    "torch.compile, a CUDA graph or a larger batch for a model."
)
# These have one cause, whichever lines they strike.
_ANYWHERE = ("data_loader", "gc", "compile", "cores")
_MOVED = ("compute", "blocked")


def stalls(run: Run) -> pl.DataFrame | None:
    """Those of `host_stalls`, with `call_site`, if the trace has stacks."""
    try:
        return run.frame("host_stalls").with_columns(call_site=CALL_SITE)
    except MissingDataError:
        return None


def find(run: Run, stalls: pl.DataFrame) -> tuple[list[Finding], float]:
    """The findings, and the idle time that they or a single pause account for."""
    kind = pl.col("kind")
    known = stalls.filter(kind.is_in(list(_KINDS)), pl.col("call_site").is_not_null())
    cause = pl.when(kind.is_in(_ANYWHERE)).then(kind).otherwise("call_site")
    sums = known.with_columns(cause=cause).with_columns(
        all_ns=pl.sum("idle_ns").over("cause"), line_ns=pl.sum("idle_ns").over("call_site")
    )
    found, named_ns = list[Finding](), 0.0
    for rows in sums.filter(pl.col("all_ns") >= run.span_ns / 100).partition_by("cause"):
        idle_ns = total(rows, "idle_ns")
        # With no steps, start-up is among the pauses, as when NCCL sets up a group.
        repeated_ns = idle_ns - total(rows, "longest_ns")
        repeats = total(rows, "count") >= FEWEST_REPEATS and 3 * repeated_ns > idle_ns
        recurs = (rows["step_count"] > 1).any() if run.step_ns else repeats
        shown = run.worthwhile([_finding(run, rows)], STALLED_SHARE) if recurs else []
        found += shown
        named_ns += idle_ns if shown or not (recurs or repeats) else 0
    return found, named_ns


def moved(run: Run, idle_ns: float) -> tuple[float, float]:
    """The part of the host's work that the GPU's could hide, and the saving with two workers."""
    hidden_ns = min(idle_ns, total(run.gpu_time, "busy_ns"))
    return hidden_ns, max(hidden_ns, idle_ns / 2)


def _when(run: Run, row: Row) -> str:
    cause = (pl.col(name).eq_missing(row[name]) for name in ("rank", "file", "line"))
    every = run.trace.slow_steps().filter(*cause)["every"].drop_nulls()
    return f" It recurs every {every[0]:,} steps." if every.len() else ""


def _finding(run: Run, rows: pl.DataFrame) -> Finding:
    idle_ns, top = total(rows, "idle_ns"), largest(rows, "idle_ns")
    did, fix, more = _KINDS[top["kind"]]
    if top["kind"] == "compute" and "torch/" in (top["inside"] or ""):
        fix, more = _PYTORCH_FIX, ""
    others = rows["call_site"].n_unique() - 1
    place = f"{short_site(top['call_site'])}{f' and {others:,} more' * bool(others)}"
    place += f", in {short_site(top['inside'])}" if top["inside"] else ""
    saved_ns = moved(run, idle_ns)[1] if top["kind"] in _MOVED else idle_ns
    # An edit of a line also takes its pauses of the other kinds, which have findings of their own.
    edited_ns = idle_ns if top["kind"] in _ANYWHERE else top["line_ns"]
    start_ns = top["longest_start_ns"]
    return Finding(
        "waiting-on-host",
        "time",
        top["call_site"],
        f"The host {did} at {place}. The GPU idled meanwhile for {run.cost_and_share(idle_ns)}, "
        f"and for up to {duration(top['longest_ns'])} at a time.{_when(run, top)}",
        f"{fix} {more}" if more and run.is_pytorch else fix,
        Saving("ns", saved_ns, saved_ns / 2, idle_ns),
        rank=top["rank"],
        device=top["device"],
        start_ns=start_ns,
        end_ns=start_ns and start_ns + top["longest_ns"],
        edits=(Edit("pause", top["cause"], share=saved_ns / (edited_ns or 1)),),
    )
