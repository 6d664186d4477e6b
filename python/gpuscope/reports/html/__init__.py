"""A report as one HTML file that needs no network."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files

from gpuscope import MissingDataError, Trace, __version__
from gpuscope.reports import headlines, info
from gpuscope.reports.html import charts, sites, step, tables
from gpuscope.reports.html.tables import escaped
from gpuscope.reports.section import Section, with_debug_hint


def render(trace: Trace, sections: Sequence[Section]) -> str:
    """The page: headline figures, charts over time, then each section as a table."""
    names = "report.css", "report.js", "dygraphs/dygraph.min.js", "dygraphs/LICENSE.txt"
    style, script, library, licence = (
        files(__name__).joinpath(n).read_text("utf-8") for n in names
    )
    script = f"/* dygraphs\n{licence}*/\n{library}\n{script}"
    # Should any text ever escape, the browser still runs and fetches nothing but our own.
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    title = escaped(", ".join(path.name for path in trace.paths[:1]) or "trace")
    shown = with_debug_hint([section for section in sections if not section.is_blank])
    # The steps and what to fix come before the warnings and the charts.
    place = next((n + 1 for n, section in enumerate(shown) if section.key == "findings"), 0)
    # Whoever is sent the page does not see the warnings that its author saw.
    if (warnings := info.warnings(trace)).height:
        shown.insert(place, replace(info.diagnostics(warnings), title="Warnings"))
        place += 1
    parts = [tables.render(section, f"s{n}") for n, section in enumerate(shown)]
    links = [f'<a href="#s{n}">{escaped(section.title)}</a>' for n, section in enumerate(shown)]
    figures = {"step": step.data(trace), "charts": charts.data(trace), "sites": sites.data(trace)}
    drawn = {key: figure["title"] for key, figure in figures.items() if figure}
    parts[place:place] = (f'<section id="{key}"></section>' for key in drawn)
    links[place:place] = (f'<a href="#{key}">{name}</a>' for key, name in drawn.items())
    data = json.dumps(figures, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f"""\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title} · gpuscope</title>
<style>{style}</style>
</head>
<body>
<nav><b>gpuscope {__version__}</b><a href="#top">Overview</a>{"".join(links)}</nav>
<main id="top">
<h1>{title}</h1>
<div class="tiles">{"".join(_tiles(trace))}</div>
{"".join(parts)}
</main>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _tiles(trace: Trace) -> Iterable[str]:
    for kind, build in headlines.BY_TOPIC.items():
        with suppress(MissingDataError):
            found = build(trace)
            yield (
                f'<div class="tile {"alarm" if found.alarming else kind}"><h2>{kind}</h2>'
                f"<p><strong>{escaped(found.figure)}</strong> {escaped(found.meaning)}</p>"
                f'<p class="note">{escaped(" · ".join(found.details))}</p></div>'
            )
