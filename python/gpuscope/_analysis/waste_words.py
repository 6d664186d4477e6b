"""Puts a row of `memory_waste` into words, and picks the rows that are worth a person's time."""

from typing import Any

import polars as pl

from gpuscope._common.sites import short_site
from gpuscope._common.units import counted, percent, size

_ADVICE = {
    "memory-leak": "Free it after its last use, unless the program needs it to the end.",
    "early-allocation": "Allocate it just before its first use.",
    "late-free": "Free it just after its last use.",
    "unused-allocation": "Remove the allocation.",
    "redundant-allocation": "Reuse that object, and drop this allocation.",
    "temporary-idleness": "Move it to the host while it waits, or free it and compute it again.",
    "dead-write": "Drop the first write, or narrow it to the bytes that are read.",
    "overallocation": "Shrink it to the part that is used.",
    "uneven-access": "Keep the hot part in shared memory.",
    "sliced-access": "Allocate one slice, and reuse it for each operation.",
}
_GROWING = (
    "Find what keeps these blocks, such as a list of tensors or of losses with their graphs, or a "
    "missing free in a loop. Detach them, move them to the host, or drop them."
)
_SCATTERED = "Pack the parts that are used together, then shrink it."

RULES = tuple(_ADVICE)

_WORTH_SHARE = 0.01
_TINY_SHARE, _TINY_BYTES = 0.0001, 64
_LOUD_BYTES = 1 << 20
_MOST_OF_A_RULE = 3
_GAP_RULES = ("early-allocation", "late-free", "temporary-idleness")
_BRIEF_OPERATIONS = 2
_HELD_SHARE = 0.1


def advice(row: dict[str, Any]) -> str:
    if row["growth_bytes"] is not None:
        return _GROWING
    return _SCATTERED if (row["fragmentation"] or 0) > 0.5 else _ADVICE[row["rule"]]


def evidence(row: dict[str, Any]) -> str:
    count, total = row["count"], size(row["total_bytes"])
    if row["growth_bytes"] is not None:
        grown = size(row["growth_bytes"])
        return f"It keeps growing: by {grown} over the run, to {total} in {count:,} blocks."
    if row["rule"] == "memory-leak":
        what = f"{total} is" if count == 1 else f"{count:,} objects of {total} in all are"
        sentences = [f"{what} not freed by the end of the trace."]
    else:
        sentences = [_what_happened(row)]
        sentences += [f"It is the worst of {count:,} such objects."] * (count > 1)
    if row["sampled_share"] is not None:
        share = percent(row["sampled_share"])
        sentences.append(f"Sampled: addresses were counted for {share} of its launches' blocks.")
    if row["likely"]:
        sentences.append("Likely, but not certain.")
    return " ".join(sentences)


def _what_happened(row: dict[str, Any]) -> str:
    whole, part, distance = size(row["size_bytes"]), size(row["affected_bytes"]), row["distance"]
    operations = counted(distance or 0, "operation")
    other = f" from {short_site(row['other_site'])}" if row["other_site"] else ""
    match row["rule"]:
        case "early-allocation":
            return f"{whole} is allocated {operations} before its first use."
        case "late-free":
            return f"{whole} is freed {operations} after its last use."
        case "unused-allocation":
            return f"{whole} is never read or written."
        case "redundant-allocation":
            return f"{whole} would fit in an object{other} that is done with before its first use."
        case "temporary-idleness":
            return f"{whole} lies idle for {operations} between two uses."
        case "dead-write":
            write = f"{row['operation']}{other}"
            return f"{part} that {write} wrote is overwritten before anything reads it."
        case "overallocation":
            together = percent(1 - row["fragmentation"]) if row["fragmentation"] else "all"
            return f"{part} of {whole} is never touched, and {together} of that lies in one piece."
        case "uneven-access":
            return (
                f"In one launch, the counts of accesses across it vary by "
                f"{percent(row['variation'])} of their mean. {part} of {whole} is hot."
            )
    largest = size(row["slice_bytes"])
    return f"{row['slices']:,} operations each use their own slice of {whole}, of up to {largest}."


def is_loud() -> pl.Expr:
    """Whether a call site grows by enough to matter."""
    least = (pl.col("peak_bytes") * _WORTH_SHARE).clip(upper_bound=_LOUD_BYTES)
    return (pl.col("growth_bytes") >= least).fill_null(False)


def _is_trivial() -> pl.Expr:
    """Whether a row is true of nearly any program, and its fix worth next to nothing."""
    rule, saving, site = pl.col("rule"), pl.col("saving_bytes"), pl.col("call_site")
    total, peak, driver = pl.col("total_bytes"), pl.col("peak_bytes"), pl.col("layer") == "driver"
    small, tiny = (
        total < (peak * share).clip(_TINY_BYTES) for share in (_WORTH_SHARE, _TINY_SHARE)
    )
    no_gain = saving <= peak * _TINY_SHARE
    in_python = site.str.contains(r"\.py:|^<[^>]*>:")
    # Libraries keep their workspaces for good, and their users can do nothing about it.
    workspace = (total < peak * _WORTH_SHARE) & pl.col("origin").ne_missing(site)
    workspace |= driver & (in_python | site.str.contains(r"^lib(nccl|cu|nv)[^ /]*\.so"))
    # Without its last use, a block that is never freed is not known to be wasted.
    unproven = saving.is_null()
    distance = pl.col("distance")
    held_briefly = pl.col("affected_bytes").cast(pl.Float64) * distance < peak * _HELD_SHARE
    cases = {
        # Python leaves what it still holds at its exit to the system.
        ("memory-leak",): pl.col("growth_bytes").is_null() & (workspace | unproven | in_python),
        ("unused-allocation",): workspace,
        _GAP_RULES: (distance <= _BRIEF_OPERATIONS) | no_gain & held_briefly,
        # Reuse saves a call too, which is slow unless a pool serves it.
        ("redundant-allocation",): no_gain & (small | ~driver),
        ("overallocation", "sliced-access"): no_gain & small,
        ("dead-write",): tiny,
    }
    return pl.any_horizontal(rule.is_in(rules) & case for rules, case in cases.items())


def is_notable() -> pl.Expr:
    """Each rule's best row, and the next two if they save enough or grow.

    Ranks often run the same code, so a call site counts once.
    """
    distinct = pl.struct("rule", "call_site").is_first_distinct()
    trivial = _is_trivial().fill_null(False)
    best = ~trivial & pl.struct("rule", trivial=trivial).is_first_distinct()
    worth = distinct & (pl.col("saving_bytes") > pl.col("peak_bytes") * _WORTH_SHARE)
    few = [
        chosen & (chosen.cum_sum().over("rule") <= _MOST_OF_A_RULE)
        for chosen in (worth, distinct & is_loud())
    ]
    return pl.any_horizontal(best, *few).fill_null(False)
