"""Call sites, short enough for a table."""

import polars as pl

NO_STACK = "(no stack)"


def shortened(column: str) -> pl.Expr:
    """A call site with its path cut to the package, or else to the file and its folder."""
    return (
        pl.col(column)
        .str.replace(r"^.*[/\\](?:site|dist)-packages[/\\]", "")
        .str.replace(r"^(?:[A-Za-z]:)?[/\\][^(]*[/\\]([^/\\(]+[/\\][^/\\(]+(?: \(.*)?)$", "${1}")
    )


def with_short_sites(frame: pl.DataFrame) -> pl.DataFrame:
    """Adds `site` and `inside` for people. Scripts still get `call_site` and `origin` in full."""
    site = shortened("call_site").fill_null(NO_STACK)
    if "origin" not in frame.columns:
        return frame.with_columns(site=site)
    inside = pl.when(pl.col("origin") != pl.col("call_site")).then(shortened("origin"))
    return frame.with_columns(site=site, inside=inside)
