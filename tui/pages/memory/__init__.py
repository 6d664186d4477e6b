"""The Memory screen."""

from gpuscope.tui.pages.memory.page import MemoryPage

__all__ = ["MemoryPage"]
