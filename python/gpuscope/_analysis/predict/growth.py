"""How each allocation of the largest recording grows with the size, judging by the others."""

from collections.abc import Mapping

import polars as pl

from gpuscope import _core
from gpuscope._analysis.predict.recording import Recording
from gpuscope._common.sites import short_site
from gpuscope._common.units import size as in_units
from gpuscope.errors import UsageError

CASES = ("likely", "low", "high")
# A library's workspaces and temporaries outlive fewer allocations than this.
_LASTING = 16
# Tensors that only one recording has may come to this share of its peak.
_STRAY_SHARE = 0.05
_BYTES = pl.col("bytes").cast(pl.Float64)
_IS_WORKSPACE = pl.col("life") == 0


def _first_stray(recording: Recording, paired: pl.Series) -> int | None:
    """The position from which a recording does what the other does not, if there is one."""
    rows = recording.allocations.with_row_index().with_columns(paired=paired)
    stray = rows.filter(~pl.col("paired"))
    # What a history finds in place is in the order of its addresses.
    stray = stray.filter(pl.col("stack").is_not_null() | pl.col("backward"))
    lasting = stray.filter(pl.col("life") >= _LASTING)
    changes = pl.concat(
        [lasting.select("bytes", at="start"), lasting.select(-pl.col("bytes"), at="end")]
    )
    held = changes.sort("at").select(pl.col("bytes").cum_sum().max()).item() or 0
    if held > _STRAY_SHARE * recording.peak_bytes or "setup" in lasting["phase"]:
        return int(lasting["index"][0])
    return int(stray["index"][0]) if 2 * stray.height > rows.height else None


def _describe(recording: Recording, at: int) -> str:
    if at >= recording.allocations.height:
        return f"{recording.label} has ended"
    row = recording.allocations.row(at, named=True)
    frames = [frame.call_site for frame in recording.stacks.get(row["stack"], ())]
    own = [frame for frame in frames if "-packages/" not in frame and "/torch/" not in frame]
    places = dict.fromkeys(short_site(each[-1]) for each in (own, frames) if each)
    return (
        f"{recording.label} takes {in_units(row['bytes'])} at {', in '.join(places) or 'no line'}"
    )


def _bytes_in(small: Recording, large: Recording, ratio: float) -> pl.Series:
    """The bytes in `small` of each allocation in `large`, or null where it has none."""
    both = (it.allocations.select("key", "bytes", _IS_WORKSPACE).rows() for it in (large, small))
    pairs = pl.Series(_core.align(next(both), next(both), ratio), dtype=pl.Int64)
    last = pairs.drop_nulls().tail(1).sum() if pairs.count() else -1
    in_small = pl.int_range(small.allocations.height, eager=True)
    # One job may run for more steps than the other.
    ended = last >= small.allocations.height - _LASTING and 4 * pairs.count() > last
    paired = pairs.is_not_null() | (pairs.backward_fill().is_null() & ended)
    taken = in_small.is_in(pairs.drop_nulls().implode()) | ((in_small > last) & (not ended))
    strays = [_first_stray(large, paired), _first_stray(small, taken)]
    if strays[1] is not None:
        strays[1] = int(pairs.backward_fill().fill_null(2**62).search_sorted(strays[1]))
    if (at := min((at for at in strays if at is not None), default=None)) is not None:
        at_small = int(pairs.head(at).drop_nulls().tail(1).sum()) + bool(pairs.head(at).count())
        # After whole steps, it is only that one of them has come to the end of its data.
        if large.allocations["backward"].head(at).rle().len() < 5:
            raise UsageError(
                f"the recordings are not of the same program. They part after {at:,} allocations, "
                f"where {_describe(small, at_small)}, and {_describe(large, at)}"
            )
        pairs = pairs.head(at).extend_constant(None, pairs.len() - at)
    rows = large.allocations.with_columns(found=small.allocations["bytes"].gather(pairs))
    alike = pl.col("found").min().over("key", "bytes")
    return rows.select(
        pl.coalesce("found", pl.when(~_IS_WORKSPACE | pairs.backward_fill().is_null()).then(alike))
    ).to_series()


def with_growth(recordings: Mapping[int, Recording]) -> pl.DataFrame:
    """The allocations of the largest recording. At `1 + x` times its size, one of them takes
    `bytes + likely_slope * x + likely_curve * x**2`. `low_` and `high_` terms give its bounds.
    """
    *smaller, largest = sorted(recordings)
    large = recordings[largest]
    # With more than three, those furthest apart say the most.
    sizes = sorted({smaller[0], smaller[len(smaller) // 2]})
    rows = large.allocations.with_columns(
        _bytes_in(recordings[size], large, largest / size).cast(pl.Float64).alias(f"at {size}")
        for size in sizes
    )
    xs = [size / largest - 1 for size in sizes]
    chords = [(pl.col(f"at {size}") - _BYTES) / x for size, x in zip(sizes, xs, strict=True)]
    if len(sizes) == 2:
        curve = (chords[1] - chords[0]) / (xs[1] - xs[0])
    else:
        # Two points tell a square from a line, if it is very nearly a square.
        is_square = (chords[0] / (_BYTES * (2 + xs[0])) - 1).abs() < 0.02
        curve = pl.when(is_square).then(chords[0] / (2 + xs[0])).otherwise(0.0)
    chord = pl.coalesce(chords[::-1])
    rows = rows.with_columns(curve=curve, chord=chord, slope=chord - curve * xs[-1])
    slope, curve, chord = pl.col("slope"), pl.col("curve"), pl.col("chord")
    # A tensor's sides are the size, or a little less, or do not depend on it.
    rises = pl.min_horizontal(curve, slope - 2 * curve, _BYTES - slope + curve) > -0.2 * _BYTES
    is_line = (curve.abs() < 1e-3 * _BYTES) & (slope >= 0) & rises
    is_curve = (curve >= 1e-3 * _BYTES) & rises
    # A workspace's sizes may lie on a curve by chance.
    is_curve &= ~_IS_WORKSPACE | ((is_curve & (pl.col("life") > 1)).any() & (curve > 0.9 * _BYTES))
    is_proportional = (slope == 0) | (slope / _BYTES).is_between(0.98, 1.04)
    is_checked = curve.is_not_null() & ~_IS_WORKSPACE & (len(sizes) == 2)
    is_known = (is_line & (is_proportional | is_checked)) | is_curve
    # A tensor that outgrows a line may be on its way to a square.
    is_steep = (chord > 1.2 * _BYTES) & (pl.col("life") > 1) & ~pl.col("backward")
    unknown = {
        "likely": (chord.clip(0, _BYTES).fill_null(_BYTES), 0.0),
        "low": (pl.lit(0.0), 0.0),
        "high": (chord.clip(_BYTES, 2 * _BYTES).fill_null(_BYTES), 0.0),
    }
    steep: dict[str, tuple[pl.Expr, pl.Expr | float]]
    steep = {"likely": (chord, 0.0), "low": (_BYTES, 0.0), "high": (2 * _BYTES, _BYTES)}
    known = slope, pl.when(is_curve).then(curve).otherwise(0.0)
    return rows.with_columns(
        pl.when(is_known)
        .then(known[at])
        .when(is_steep)
        .then(steep[case][at])
        .otherwise(unknown[case][at])
        .alias(f"{case}_{term}")
        for case in CASES
        for at, term in enumerate(["slope", "curve"])
    )
