"""The screens. To add one, subclass `Page` and list it here: it gets a tab, a key and help."""

from gpuscope.tui.page import Page
from gpuscope.tui.pages.diff import DiffPage
from gpuscope.tui.pages.energy import EnergyPage
from gpuscope.tui.pages.kernels import KernelsPage
from gpuscope.tui.pages.memory import MemoryPage
from gpuscope.tui.pages.model import ModelPage
from gpuscope.tui.pages.overview import OverviewPage
from gpuscope.tui.pages.ranks import RanksPage
from gpuscope.tui.pages.timeline import TimelinePage

PAGES: tuple[type[Page], ...] = (
    OverviewPage,
    TimelinePage,
    KernelsPage,
    MemoryPage,
    EnergyPage,
    RanksPage,
    DiffPage,
    ModelPage,
)
