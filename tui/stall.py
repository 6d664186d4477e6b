"""A stall's stack, beside the source of the frame under the cursor."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import polars as pl
from textual.app import ComposeResult
from textual.containers import Container
from textual.screen import ModalScreen

from gpuscope.reports import text
from gpuscope.reports.section import Row, Section
from gpuscope.tui.keys import key
from gpuscope.tui.pages.memory.sites import Source
from gpuscope.tui.widgets.table import Table


class StallSheet(ModalScreen[None]):
    BINDINGS: ClassVar = [key("escape,q", "dismiss", "Close")]

    def __init__(self, stall: Row, traces: Sequence[Path]) -> None:
        super().__init__()
        self._stall, self._traces = stall, traces
        self._frames, self._source = Table("Stack"), Source()

    def compose(self) -> ComposeResult:
        sheet = Container(self._frames, self._source, id="stall")
        sheet.border_title = f"{self._stall['kind']}: {text.duration(self._stall['idle_ns'])} idle"
        sheet.border_subtitle = "j k choose a frame · esc closes"
        yield sheet

    def on_mount(self) -> None:
        frames = self._stall["stack"].split("\n")[::-1]
        columns = {"call_site": "innermost first"}
        self._frames.show(Section("stack", "Stack", pl.DataFrame({"call_site": frames}), columns))
        own = (n for n, frame in enumerate(frames) if frame == self._stall["call_site"])
        self._frames.move_to(next(own, 0))
        self.set_focus(self._frames)
        self.on_listing_moved()

    def on_listing_moved(self) -> None:
        frame = row["call_site"] if (row := self._frames.row) else ""
        self._source.open(frame, self._traces, "This frame has no source line.")
