"""Call sites as people read them."""

import re

_FOLDERS = re.compile(r"^[^(]*[/\\]")


def short_site(call_site: str) -> str:
    """A call site without the folders of its file."""
    return _FOLDERS.sub("", call_site)
