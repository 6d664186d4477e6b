"""Finds the same call site after an edit."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import SequenceMatcher

_SITE = re.compile(r"(.*?)(?::(\d+)|\+(0x[0-9a-f]+))( \(.*\))?", re.DOTALL)


def _parse_site(site: str) -> tuple[str, int, str]:
    """A call site's file or library, its line or offset, and its function."""
    if not (found := _SITE.fullmatch(site)):
        return site, 0, ""
    return found[1], int(found[2][:18]) if found[2] else int(found[3], 16), found[4] or ""


def _grouped(names: Iterable[str], key: Callable[[str], object]) -> dict[object, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def same_sites(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, str]:
    """The later name of each call site, given the bytes that each holds."""
    shared = {_parse_site(site)[0] for site in before} & {_parse_site(site)[0] for site in after}

    def function(site: str) -> tuple[str, str]:
        file, _, name = _parse_site(site)
        return file if file in shared else re.split(r"[/\\]", file)[-1], name

    renamed: dict[str, str] = {}
    later = _grouped(sorted(after, key=_parse_site), function)
    for stem, old in _grouped(sorted(before, key=_parse_site), function).items():
        renamed.update(_aligned(old, later.get(stem, []), before, after))
    # What is left on one line in both runs has not both vanished and appeared.
    left = (before.keys() - renamed.keys()) & (after.keys() - renamed.values())
    return renamed | {site: site for site in left}


def _aligned(
    old: list[str], new: list[str], before: Mapping[str, float], after: Mapping[str, float]
) -> Iterator[tuple[str, str]]:
    """Pairs the sites of one function. An edit moves their lines, but keeps their order."""
    lines = [[_parse_site(site)[1] for site in sites] for sites in (old, new)]
    sizes = [before[site] for site in old], [after[site] for site in new]
    moved = not ({*lines[0]} <= {*lines[1]} or {*lines[1]} <= {*lines[0]})
    by_line = SequenceMatcher(None, lines[0], lines[1], autojunk=False)
    by_size = SequenceMatcher(None, *sizes, autojunk=False)
    agreeing = sum(
        sizes[0][a + n] == sizes[1][b + n]
        for a, b, count in by_line.get_matching_blocks()
        for n in range(count)
    )
    # A line that was inserted above may shift each site onto the line of the next.
    if len(old) != len(new) and sum(b.size for b in by_size.get_matching_blocks()) > agreeing:
        moved = True
    for _, a, a_end, b, b_end in (by_size if moved else by_line).get_opcodes():
        if a_end - a == b_end - b:
            yield from zip(old[a:a_end], new[b:b_end], strict=True)
