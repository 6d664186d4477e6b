"""Colours, by their roles. All are among the 256 standard ones, and none is a mark's only sign."""

import zlib
from dataclasses import dataclass
from functools import cache

from rich.style import Style
from textual.theme import Theme

# Each role's colour on a dark background, and on a light one.
_COLORS = {
    "background": ("#121212", "#ffffff"),
    "foreground": ("#dadada", "#262626"),
    "quiet": ("#8a8a8a", "#6c6c6c"),
    "rule": ("#444444", "#bcbcbc"),
    "panel": ("#262626", "#eeeeee"),
    "selection": ("#3a3a3a", "#d7d7ff"),
    "accent": ("#87d7ff", "#005faf"),
    "error": ("#ff5f5f", "#d70000"),
    "warning": ("#ffd75f", "#af5f00"),
    "success": ("#87d787", "#008700"),
    "time": ("#5fafff", "#0087d7"),
    "time_faint": ("#005f87", "#afd7ff"),
    "time_faintest": ("#303030", "#dadada"),
    "memory": ("#5fd7af", "#00875f"),
    "memory_faint": ("#005f5f", "#87d7af"),
    "memory_faintest": ("#303030", "#dadada"),
    "energy": ("#ffaf5f", "#d75f00"),
    "energy_faint": ("#875f00", "#ffd7af"),
}
# What names are told apart by.
_HUES = (
    ("#5fafff", "#005fd7"),
    ("#87d787", "#008700"),
    ("#ffaf5f", "#af5f00"),
    ("#d787d7", "#af00af"),
    ("#5fd7d7", "#008787"),
    ("#d7d75f", "#878700"),
    ("#ff8787", "#d7005f"),
    ("#af87ff", "#5f5fd7"),
)
_COLORS |= {f"hue{n}": pair for n, pair in enumerate(_HUES)}
_COLORS["info"] = _COLORS["quiet"]
_THEME_ROLES = ("accent", "warning", "error", "success", "foreground", "background", "panel")

NO_COLOR = "ansi-dark"
"""Textual's theme of the terminal's own two colours."""


def hue(name: str) -> str:
    """The same colour for a name on every screen, and in every run."""
    return f"hue{zlib.crc32(name.encode(errors='replace')) % len(_HUES)}"


@dataclass(frozen=True)
class Palette:
    name: str
    """`dark`, `light` or `NO_COLOR`."""

    @property
    def colored(self) -> bool:
        return self.name != NO_COLOR

    def color(self, role: str | None) -> str | None:
        return _COLORS[role][self.name == "light"] if role and self.colored else None

    @cache  # noqa: B019 - there are only three palettes
    def style(
        self, role: str | None = None, attributes: str = "none", on: str | None = None
    ) -> Style:
        return Style(color=self.color(role), bgcolor=self.color(on)) + Style.parse(attributes)

    def cursor(self, focused: bool) -> Style:
        if self.colored:
            return self.style(on="selection" if focused else "panel")
        return self.style(None, "reverse" if focused else "underline")

    def theme(self) -> Theme:
        colors = {role: _COLORS[role][self.name == "light"] for role in _THEME_ROLES}
        colors |= {"primary": colors["accent"], "surface": colors["background"]}
        return Theme(self.name, dark=self.name == "dark", **colors)  # type: ignore[arg-type]
