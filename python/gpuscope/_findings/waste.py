"""The ten rules on memory that was held but not needed."""

from collections.abc import Iterator

from gpuscope._analysis import waste_words as words
from gpuscope._findings.finding import Finding, Saving
from gpuscope._findings.run import Row, Run

RULES = words.RULES


def find(run: Run) -> Iterator[Finding]:
    if run.quick:
        return
    notable = run.trace.memory_waste().filter("notable").with_columns(loud=words.is_loud())
    for row in notable.iter_rows(named=True):
        yield Finding(
            row["rule"],
            "memory",
            row["call_site"] or "an unknown call site",
            row["evidence"],
            row["advice"],
            _saving(row),
            severity="warning" if row["loud"] else None,
            rank=row["rank"],
            device=row["device"],
        )


def _saving(row: Row) -> Saving | None:
    if (saved := row["saving_bytes"]) is None:
        return None
    if row["growth_bytes"] is not None:
        # The program may well need what it keeps.
        return Saving("bytes", saved, 0, max(saved, row["total_bytes"]))
    unsure = row["likely"] or row["sampled_share"] is not None
    return Saving("bytes", saved, 0 if unsure else saved, saved)
