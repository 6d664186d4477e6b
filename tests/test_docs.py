"""The manual's links lead somewhere, its API page is complete, and its examples run."""

import re
import shlex
from pathlib import Path

import pytest

import gpuscope
from gpuscope.cli import COMMANDS, parser_for

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/reference"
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
    text = "".join((REFERENCE / name).read_text() for name in ("api.md", "tables.md"))
    names = [*gpuscope.__all__, *(name for name in dir(gpuscope.Trace) if name[0] != "_")]
    assert [name for name in names if not re.search(rf"(`|## ){name}\b", text)] == []


def test_the_readme_leads_to_every_page_and_the_reference_to_every_command():
    readme, commands = PAGES[0].read_text(), (REFERENCE / "commands.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    assert [name for name in COMMANDS if f"`{name}`" not in commands] == []


@pytest.fixture
def beside_the_example(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("beside_the_example")
@pytest.mark.parametrize("code", [code for page in PAGES for code in blocks(page, "python")])
def test_python_examples(code, capsys):
    compiled = compile(code, "the manual", "exec")
    if RUNS.search(code):
        exec(compiled, {})
        assert capsys.readouterr().out


def commands():
    """Each command's arguments, and the output that is shown right after it."""
    block = r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    for page in PAGES:
        for script, shown in re.findall(block, page.read_text(), re.DOTALL | re.MULTILINE):
            lines = re.findall(r"^(?:sudo |srun .*?)?gpuscope (.*?)(?: > \S*)?$", script, re.M)
            for line in lines:
                yield pytest.param(line, shown * (line == lines[-1]), id=line[:60])


@pytest.mark.usefixtures("beside_the_example")
@pytest.mark.parametrize(("line", "shown"), list(commands()))
def test_command_examples(line, shown, cli, monkeypatch):
    arguments = shlex.split(line, comments=True)
    if not RUNS.search(line) or arguments[0] == "tui":
        parser_for(arguments[0], " ".join(arguments[:2])).parse_args(arguments)
        assert not shown
        return
    monkeypatch.setenv("COLUMNS", "110")
    done = cli(*arguments)
    assert done.returncode == 0
    assert " ".join(shown.removesuffix("…\n").split()) in " ".join(done.stdout.split())
