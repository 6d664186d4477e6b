"""What each release wrote still opens whole, and all of its interface is still there.

Never rewrite the files in golden/. A release adds its own.
"""

import json
import re
from pathlib import Path

import interface
import pytest

import gpuscope
from gpuscope._engine.schema import SCHEMAS

GOLDEN = sorted(Path(__file__).with_name("golden").glob("v*.bin"))


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_it_opens_whole(path):
    trace = gpuscope.load(path)
    for table, columns in json.loads(path.with_suffix(".json").read_text()).items():
        found = (
            trace.known_diagnostics() if table == "diagnostics" else trace.table(table).collect()
        )
        assert found.select(list(columns)).to_dict(as_series=False) == columns


def test_the_version_that_is_written_has_a_golden_file(tmp_path):
    gpuscope.from_frames().save(tmp_path / "t.bin")
    assert (tmp_path / "t.bin").read_bytes()[:12] in [path.read_bytes()[:12] for path in GOLDEN]


def test_the_specification_lists_every_table_and_column():
    text = (Path(__file__).parents[1] / "docs/internals/format.md").read_text()
    listed = {
        name: columns.split(", ")
        for name, columns in re.findall(r"\| \d+ \| `(\w+)` \| (.*) \|", text)
    }
    assert listed == {name: schema.names()[:-1] for name, schema in SCHEMAS.items()}


def test_every_released_name_argument_flag_and_column_is_still_there():
    today = interface.describe()
    releases = [json.loads(path.read_text()) for path in GOLDEN[0].parent.glob("interface-*.json")]
    lost = [
        (subject, fact)
        for release in releases
        for subject, facts in release.items()
        for fact in (facts if subject in today else ["all of it"])
        if fact not in today.get(subject, ())
    ]
    assert releases
    assert lost == []
