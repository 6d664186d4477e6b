"""Call sites, short enough for a table."""

import polars as pl

NO_STACK, BACKWARD = "(no stack)", "(the backward pass)"


def stackless_name(blocks: pl.DataFrame) -> str:
    """What to call blocks with no call site. Autograd's threads run no Python, so give no stack."""
    kinds = blocks.filter(pl.col("call_site").is_null())["kind"]
    return (
        BACKWARD if kinds.is_in(["gradients", "temporaries"]).fill_null(False).all() else NO_STACK
    )


def shortened(column: str) -> pl.Expr:
    """A call site with its path cut to the package, or else to the file and its folder."""
    return (
        pl.col(column)
        .str.replace(r"^.*[/\\](?:site|dist)-packages[/\\]", "")
        .str.replace(r"^(?:[A-Za-z]:)?[/\\][^(]*[/\\]([^/\\(]+[/\\][^/\\(]+(?: \(.*)?)$", "${1}")
    )


def with_short_sites(frame: pl.DataFrame, live: pl.DataFrame | None = None) -> pl.DataFrame:
    """Adds `site` and `inside` for people. Scripts still get `call_site` and `origin` in full."""
    site = shortened("call_site").fill_null(NO_STACK if live is None else stackless_name(live))
    if "origin" not in frame.columns:
        return frame.with_columns(site=site)
    inside = pl.when(pl.col("origin") != pl.col("call_site")).then(shortened("origin"))
    return frame.with_columns(site=site, inside=inside)
