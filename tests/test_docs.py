"""The manual's links lead somewhere, its API page is complete, and its examples run."""

import re
import shlex
from pathlib import Path

import pytest

import gpuscope
from gpuscope.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# An example runs if it needs only what the repository has.
RUNS = re.compile(r"examples/[\w-]+\.(bin|pickle)|from_frames\(kernels=kernels")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_public_name():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("api.md", "tables.md"))
    names = [*gpuscope.__all__, *(name for name in dir(gpuscope.Trace) if name[0] != "_")]
    assert [name for name in names if not re.search(rf"(`|## ){name}\b", text)] == []


def test_the_readme_leads_to_every_page_and_the_reference_to_every_command():
    readme, commands = PAGES[0].read_text(), (ROOT / "docs/commands.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    assert [name for name in COMMANDS if f"`{name}`" not in commands] == []


@pytest.fixture
def beside_the_example(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("beside_the_example")
@pytest.mark.parametrize(
    "code", [c for page in PAGES for c in blocks(page, "python") if RUNS.search(c)]
)
def test_python_examples(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out


@pytest.mark.usefixtures("beside_the_example")
@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for line in "".join(blocks(page, "sh")).splitlines()
        if RUNS.search(line) and re.match("gpuscope (?!tui)", line)
    ],
)
def test_command_examples(line, cli):
    assert cli(*shlex.split(line, comments=True)[1:]).returncode == 0
