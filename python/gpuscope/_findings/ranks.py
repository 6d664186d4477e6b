"""The rules on ranks that keep the others waiting, for a while or for good."""

from collections.abc import Iterator
from contextlib import suppress

from gpuscope._findings.finding import Edit, Finding, Saving
from gpuscope._findings.run import Run
from gpuscope.errors import MissingDataError

RULES = ("hang", "late-rank")

_FIXES = {
    "host": "See what its host does that the others' do not, such as loading or logging.",
    "clock": "See why its clock is lowered: `gpuscope energy --section sensors` shows it.",
    "work": "Give it as much work as the others: balance the batches, the experts or the stages.",
    "kernels": "Look for a slower or hotter GPU, or another process on it.",
    "turns": "Give every rank as much work in each step: group samples of like length, and collect "
    "garbage on all ranks at once. `gpuscope ranks` lists the steps that waited longest.",
    "missing": "See why its host stopped after its last collective. Look for a data loader, a lock "
    "or a branch that only this rank takes.",
    "kernel": "Look in its kernel for a loop that never ends, or a wait for a flag or a barrier. "
    "`cuda-gdb -p PID` shows its threads.",
    "mismatch": "Make every member call the same collectives, in the same order and with the same "
    "sizes. Look for a branch or a shape that depends on the rank or on its data.",
    "dead": "Look in its log for a CUDA error, and in its host's `dmesg` for an Xid.",
    "no_dump": "Look in its log for a crash, and in its host's `dmesg` for a kill or an Xid.",
}


def find(run: Run) -> Iterator[Finding]:
    with suppress(MissingDataError):
        for row in run.trace.explain_hang().iter_rows(named=True):
            rank, fix = row["rank"], _FIXES[row["cause"]]
            # A rank that left no file cannot be looked at.
            place = rank if rank in run.trace.ranks else None
            yield Finding("hang", "time", f"rank {rank}", row["message"], fix, None, "error", place)
    if not run.timed or run.gpu_time.filter(run.gpu_time["comm_ns"] > 0).height < 2:
        return
    for row in run.trace.explain_waits().iter_rows(named=True):
        rank, cost_ns = row["rank"], row["late_ns"] * run.gpus
        subject, fix, saving = "ranks in turn", _FIXES[row["cause"]], Saving.of_time(0, cost_ns)
        if rank is not None:
            subject, fix = (
                f"rank {rank}",
                f"{fix} `gpuscope check --rank {rank}` looks at it alone.",
            )
            # If it has more work, the others have to take their share of that.
            saving = Saving("ns", cost_ns, cost_ns / 2, row["late_high_ns"] * run.gpus)
        edits = (Edit("rank", share=0.5) if rank is None else Edit("rank", str(rank)),)
        where = {name: row[name] for name in ("rank", "device", "start_ns", "end_ns")}
        yield Finding(
            "late-rank", "time", subject, row["message"], fix, saving, edits=edits, **where
        )
