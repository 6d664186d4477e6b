"""The tree of the model's modules, and its operators."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import polars as pl
from textual.widget import Widget

from gpuscope.reports import catalog, operators, steps
from gpuscope.reports.section import Row, Section
from gpuscope.tui.keys import key
from gpuscope.tui.page import Page
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.views import SectionViews


class ModelPage(Page):
    TITLE = "Model"
    HINTS = "⏎ open, o its operators, f unfold layers, t view, s sort, / filter, i details"
    BINDINGS: ClassVar = [
        key("f", "fold", "Show numbered layers apart, or together again"),
        key("o", "operators", "Show the operators that ran mostly in this module"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._steps = Paragraphs(most_rows=3)
        self._views = SectionViews(catalog.MODEL)
        self._tree, self._operators = self._views.tables.values()
        self._modules = Section("modules", "")
        self._fold = True
        self._collapsed: set[str] = set()
        self._wanted: str | None = None

    def body(self) -> Iterable[Widget]:
        return self._steps, self._views

    def load(self) -> None:
        scope, fold = self.scope, self._fold
        self.fill(self._steps, lambda: scope.ask(steps.summary), self._show_steps)
        self.fill(self._tree, lambda: scope.ask(operators.modules, fold), self._show_modules)
        self.fill_table(self._operators, operators.operators, scope)

    def _show_steps(self, section: Section) -> None:
        self._steps.show([(f"Steps  {' '.join(section.summary)}", "foreground")])

    def _show_modules(self, section: Section) -> None:
        self._modules = section
        if section.frame.is_empty():
            self._views.turn_to("Operators")
        self._draw_tree()

    def _draw_tree(self) -> None:
        frame, module = self._modules.frame, pl.col("module").fill_null("")
        frame = frame.filter(True, *(~module.str.starts_with(f"{one}.") for one in self._collapsed))
        layer = (
            pl.when(module.is_in(self._collapsed)).then(pl.col("layer") + " ▸").otherwise("layer")
        )
        self._tree.show(replace(self._modules, frame=frame.with_columns(layer=layer)))
        if self._wanted and (row := self._tree.frame["module"].index_of(self._wanted)) is not None:
            self._tree.move_to(row)
        self._wanted = None

    def reveal(self, subject: str) -> None:
        """The subject is a module, or an operator in one."""
        self._collapsed.clear()
        self._wanted = subject.rpartition(" in ")[2]
        self._views.turn_to("Modules")
        if not self._tree.notice:
            self._draw_tree()

    def show_evidence(self, finding: Row) -> None:
        if "." in finding["subject"]:
            self.reveal(finding["subject"].split()[0].removesuffix(","))
        else:
            self._views.turn_to("Operators")

    def action_fold(self) -> None:
        self._fold = not self._fold
        self.load()

    def action_operators(self) -> None:
        if self._views.table is self._tree and (row := self._tree.row):
            self._operators.filter(row["module"] or "")
            self._views.turn_to("Operators")

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        if not (row := event.listing.row) or not row["module"]:
            return
        if event.listing is self._operators:
            self.reveal(row["module"])
        elif row["module"] in self._modules.frame["parent"]:
            self._collapsed ^= {row["module"]}
            self._draw_tree()
        else:
            self.action_operators()
