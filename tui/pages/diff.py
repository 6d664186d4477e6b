"""What changed since an earlier trace, and how a kernel's durations moved."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import polars as pl
from textual.containers import Horizontal
from textual.widget import Widget

import gpuscope
from gpuscope import MissingDataError, Trace
from gpuscope.reports import changes, text
from gpuscope.reports.headlines import Headline
from gpuscope.reports.section import Row, Section
from gpuscope.tui.dialogs import Prompt, Sheet, tell
from gpuscope.tui.keys import key
from gpuscope.tui.opening import Opener
from gpuscope.tui.page import Page
from gpuscope.tui.scope import Scope
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.histogram import Histogram
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.tile import Tile
from gpuscope.tui.widgets.views import Views

_HOW = (
    "Press o to name an earlier trace to compare with, or start with "
    "`gpuscope tui after.bin --against before.bin`."
)
_TILES = {"wall_ns": "time", "peak_bytes": "memory", "energy_j": "energy"}
_COLORS = {"worse": "error", "appeared": "warning", "better": "success", "vanished": "success"}
_VIEWS = {
    "Changes": (changes.REAL, f"{changes.NOTHING} Press t for all the rows."),
    "All": (pl.lit(True), ""),
    "Appeared or vanished": (pl.col("verdict").is_in(["appeared", "vanished"]), "Nothing did."),
}
_PAGES = {"kernel": "Kernels", "call_site": "Memory", "range": "Timeline", "copy": "Timeline"}
_PAGES |= dict.fromkeys(changes.MODEL_KINDS, "Model")
# The column that each one of text is sorted by.
_ORDERS = {"by": "change_share", "amount": "run_share", "was": "before", "is": "after"}
_COLUMNS = ("by amount was what label", "outcome by amount was is within what label")
_WIDE = 120


@dataclass(frozen=True)
class _Comparison:
    before: Scope
    found: pl.DataFrame
    rows: pl.DataFrame
    """`found`, with its words."""
    notes: list[str]


def _diff(after: Trace, before: Trace, per: Any) -> pl.DataFrame:
    return gpuscope.diff(before, after, per=per)


class _Changes(Table):
    """Its figures are text, as their units differ. Each sorts by the number behind it."""

    def sort_key(self, column: str) -> pl.Expr:
        if column == "within":
            return (pl.col("noise") / pl.col("before")).fill_nan(None)
        return pl.col(_ORDERS.get(column, column))

    def point_at(self, name: str) -> bool:
        """A name has a row for each metric, so the cursor keeps its place instead."""
        return False

    def color_of(self, column: str, row: Row) -> str | None:
        color = _COLORS.get(row["verdict"], "quiet")
        return color if color == "quiet" or column in ("by", "amount", "outcome") else None

    async def action_inspect(self) -> None:
        if row := self.row:
            terms = [(name, changes.quantity(row, name)) for name in ("before", "after", "noise")]
            terms = [(name, row[name]) for name in ("name", "before_name", "per")] + terms
            notes = [("", note) for note in self.section.notes]
            known = [(name, text.printable(value)) for name, value in terms if value]
            await self.app.push_screen(Sheet({changes.what(row): known + notes}))


def _headline(row: Row) -> Headline:
    from_to = " → ".join(changes.quantity(row, side) for side in ("before", "after"))
    if row["verdict"] == "unknown":
        return Headline("?", "unknown", [from_to])
    per = "at the peak" if row["metric"] == "peak_bytes" else f"per {row['per']}"
    details = [from_to, ", ".join(filter(None, [per, changes.within(row)]))]
    return Headline(changes.by(row), changes.verdict(row), details, row["verdict"] == "worse")


def _explanation(row: Row) -> str:
    words = f"From {changes.from_to(row)}: {changes.verdict(row)}"
    if row["verdict"] == "unknown":
        return f"{words}, as one run did not record it, or distorted it."
    if row["verdict"] not in ("appeared", "vanished"):
        words += f", with a noise of {changes.quantity(row, 'noise')}"
    if row["kind"] == "run":
        return f"{words}."
    if row["run_share"]:
        words += f". That is {text.number(100 * abs(row['run_share']))}% of the run"
    counts = [
        f"{row[f'{side}_count'] or 0:,.1f}".removesuffix(".0") for side in ("before", "after")
    ]
    if counts[0] != counts[1]:
        words += f". Its count went from {counts[0]} to {counts[1]}"
    return f"{words}."


class DiffPage(Page):
    TITLE = "Diff"
    HINTS = "o other trace, t view, ⏎ to evidence, p per run, / filter, s sort, e export"
    BINDINGS: ClassVar = [
        key("o", "choose", "Name the earlier trace to compare with"),
        key("p", "toggle_per", "Compare whole runs, or iterations again"),
    ]
    can_focus = True

    def __init__(self) -> None:
        super().__init__()
        self._tiles = {metric: Tile(topic) for metric, topic in _TILES.items()}
        self._tables = {name: _Changes() for name in _VIEWS}
        self._views = Views(self._tables)
        self._about = Paragraphs("", id="change")
        self._histograms = Histogram("Durations before"), Histogram("Durations after")
        self._pair = Horizontal(*self._histograms, id="pair")
        self._opener: Opener | None = None
        self._earlier: dict[Opener, Scope] = {}
        self._per: str | None = None
        self._shown: _Comparison | None = None
        self._durations: list[pl.DataFrame] = []

    def body(self) -> Iterable[Widget]:
        for tile in self._tiles.values():
            tile.can_focus = False
        return Horizontal(*self._tiles.values(), id="outcome"), self._views, self._about, self._pair

    def compare_with(self, earlier: Opener) -> None:
        self._opener, self._earlier = earlier, {}
        self._reload()

    def _reload(self) -> None:
        self.loaded = False
        self._blank()
        self.enter()

    def load(self) -> None:
        scope, opener, opened, per = self.scope, self._opener, self._earlier, self._per
        self._shown, self._durations = None, []

        def compare() -> _Comparison:
            if opener is None:
                raise MissingDataError(_HOW)
            if opener not in opened:
                opened[opener] = opener.open()
            # A span of this trace means nothing in the other, and a GPU may not be there.
            gpu = scope.gpu if scope.gpu and scope.gpu.rank in opened[opener].trace.ranks else None
            before = opened[opener].narrowed(None, gpu)
            found = scope.ask(_diff, before.trace, per)
            notes = [changes.basis(found), *changes.caveats(found, before.trace, scope.trace)]
            return _Comparison(before, found, changes.with_words(found), notes)

        self.require(compare, self._show)

    def take_focus(self) -> None:
        """With nothing to compare, the page itself takes the keys."""
        self.can_focus = self._shown is None
        if self.display and self.can_focus:
            self.screen.set_focus(self)
        else:
            super().take_focus()

    def _show(self, shown: _Comparison) -> None:
        self._shown, scope = shown, self.scope
        totals = {row["metric"]: row for row in shown.found.filter(kind="run").to_dicts()}
        for metric, tile in self._tiles.items():
            if metric in totals:
                tile.show(_headline(totals[metric]))
            else:
                tile.say("Not recorded.")
        self._views.tabs.set_caption(f"since {self._opener and self._opener.label}")
        self.on_resize()
        both = (each.ask(Trace.duration_histogram) for each in (shown.before, scope))
        self.fill(self._histograms[0], lambda: list(both), self._note_durations)

    def on_resize(self) -> None:
        if (shown := self._shown) is None:
            return
        columns = _COLUMNS[self.app.size.width >= _WIDE]
        for name, (chosen, none) in _VIEWS.items():
            rows = shown.rows.filter(chosen)
            notes = [none] * rows.is_empty() + shown.notes
            notes += [changes.OUTSIDE] * rows["what"].str.ends_with("*").any()
            section = changes.table("changes", name, rows, columns)
            self._tables[name].show(replace(section, notes=tuple(notes)))
        self._describe()

    def _note_durations(self, durations: list[pl.DataFrame]) -> None:
        self._durations = durations
        self._describe()

    @property
    def _row(self) -> Row | None:
        return self._tables[self._views.current].row

    def _describe(self) -> None:
        row = self._row
        self._about.display = row is not None
        self._pair.display = row is not None and row["kind"] == "kernel"
        if row is None:
            return
        self._about.heading = f"{row['label']}: {row['what']}"
        in_full = row["name"] != row["label"] and self.app.size.width >= _WIDE
        self._about.show([(_explanation(row), "foreground"), *[(row["name"], "quiet")] * in_full])
        if self._durations and self._pair.display:
            names = row["before_name"] or row["name"], row["name"]
            bins = [
                each.filter(name=name) for each, name in zip(self._durations, names, strict=True)
            ]
            self._histograms[0].show(bins[0], bins[1])
            self._histograms[1].show(bins[1], bins[0])

    def on_listing_moved(self) -> None:
        self._describe()

    def on_views_turned(self) -> None:
        self._describe()

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        if (row := self._row) is None:
            return
        if row["verdict"] == "vanished" or row["after"] is None:
            tell(self, "That is only in the earlier trace.")
        elif row["kind"] == "run":
            title = {"bytes": "Memory", "j": "Energy"}.get(row["metric"].rpartition("_")[2])
            self.post_message(self.Jump(title or "Timeline"))
        else:
            self.post_message(self.Jump(_PAGES[row["kind"]], row["name"]))

    def exported(self) -> Section | None:
        section = super().exported()
        if section is None or self._shown is None:
            return None
        return replace(section, frame=section.frame.select(self._shown.found.columns))

    async def action_choose(self) -> None:
        def chosen(path: str | None) -> None:
            if path and (name := path.strip()):
                self.compare_with(Opener(lambda: gpuscope.load(name), [name]))

        await self.app.push_screen(Prompt("Compare with:"), chosen)

    def action_toggle_per(self) -> None:
        self._per = None if self._per else "run"
        self._reload()
