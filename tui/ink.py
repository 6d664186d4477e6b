"""Colours. All are in the 256-colour palette, and none is the only sign of what it marks."""

import zlib
from dataclasses import dataclass
from functools import lru_cache

from rich.style import Style
from textual.theme import Theme


@lru_cache(maxsize=1024)
def pen(color: str | None = None, on: str | None = None, attributes: str = "") -> Style:
    return Style(color=color, bgcolor=on) + Style.parse(attributes or "none")


@dataclass(frozen=True)
class Ink:
    name: str
    paper: str | None = None
    text: str | None = None
    quiet: str | None = None
    rule: str | None = None
    band: str | None = None
    """Behind bars of text, and the row under a cursor that lacks the focus."""
    chosen: str | None = None
    """Behind the selected span, and the row under the cursor."""
    accent: str | None = None
    alarm: str | None = None
    caution: str | None = None
    good: str | None = None
    time: str | None = None
    memory: str | None = None
    memory_behind: str | None = None
    memory_far: str | None = None
    energy: str | None = None
    energy_behind: str | None = None
    hues: tuple[str | None, ...] = (None,)

    @property
    def colored(self) -> bool:
        return self.paper is not None

    @property
    def dim(self) -> Style:
        return pen(self.quiet)

    def hue(self, name: str) -> str | None:
        """The same colour for a name on every screen, and in every run."""
        return self.hues[zlib.crc32(name.encode(errors="replace")) % len(self.hues)]

    def cursor(self, focused: bool) -> Style:
        if self.colored:
            return pen(on=self.chosen if focused else self.band)
        return pen(attributes="reverse" if focused else "underline")

    def theme(self) -> Theme:
        return Theme(
            self.name,
            primary=self.accent or "",
            accent=self.accent,
            warning=self.caution,
            error=self.alarm,
            success=self.good,
            foreground=self.text,
            background=self.paper,
            surface=self.paper,
            panel=self.band,
            dark=self is DARK,
        )


DARK = Ink(
    "dark",
    paper="#121212",
    text="#dadada",
    quiet="#8a8a8a",
    rule="#444444",
    band="#262626",
    chosen="#3a3a3a",
    accent="#87d7ff",
    alarm="#ff5f5f",
    caution="#ffd75f",
    good="#87d787",
    time="#5fafff",
    memory="#5fd7af",
    memory_behind="#005f5f",
    memory_far="#303030",
    energy="#ffaf5f",
    energy_behind="#875f00",
    hues=("#5fafff", "#87d787", "#ffaf5f", "#d787d7", "#5fd7d7", "#d7d75f", "#ff8787", "#af87ff"),
)
LIGHT = Ink(
    "light",
    paper="#ffffff",
    text="#262626",
    quiet="#6c6c6c",
    rule="#bcbcbc",
    band="#eeeeee",
    chosen="#d7d7ff",
    accent="#005faf",
    alarm="#d70000",
    caution="#af5f00",
    good="#008700",
    time="#0087d7",
    memory="#00875f",
    memory_behind="#87d7af",
    memory_far="#dadada",
    energy="#d75f00",
    energy_behind="#ffd7af",
    hues=("#005fd7", "#008700", "#af5f00", "#af00af", "#008787", "#878700", "#d7005f", "#5f5fd7"),
)
PLAIN = Ink("ansi-dark")
"""For `NO_COLOR`: the terminal's own two colours."""

INKS = {ink.name: ink for ink in (DARK, LIGHT, PLAIN)}
