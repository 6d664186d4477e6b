"""Key bindings. The help and the command palette are both made from them."""

from textual.binding import Binding


def key(keys: str, action: str, description: str) -> Binding:
    """A binding that acts before the next key is read, so that typing ahead is safe."""
    return Binding(keys, action, description, priority=True)
