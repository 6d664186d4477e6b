"""Key bindings. The help and the command palette are both made from them."""

from collections.abc import Iterable

from textual.binding import Binding
from textual.dom import DOMNode
from textual.keys import format_key


def key(keys: str, action: str, description: str) -> Binding:
    """A binding that acts before the next key is read, so that typing ahead is safe."""
    return Binding(keys, action, description, priority=True)


def shown(binding: Binding) -> str:
    return " ".join(
        format_key(name).replace("ctrl+", "^").replace("escape", "esc")
        for name in binding.key.split(",")
    )


def bindings_of(node: DOMNode) -> Iterable[Binding]:
    """The bindings that our own classes give a node, the most basic first."""
    ours = (cls for cls in reversed(type(node).__mro__) if cls.__module__.startswith("gpuscope."))
    return {each.key: each for cls in ours for each in vars(cls).get("BINDINGS", ())}.values()
