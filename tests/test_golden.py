"""A file of each released format version still gives every value that went into it.

Never rewrite these files. A new version adds a pair.
"""

import json
import re
from pathlib import Path

import pytest

import gpuscope
from gpuscope._schema import SCHEMAS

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
    text = (Path(__file__).parents[1] / "docs/format.md").read_text()
    listed = {
        name: columns.split(", ")
        for name, columns in re.findall(r"\| \d+ \| `(\w+)` \| (.*) \|", text)
    }
    assert listed == {name: schema.names()[:-1] for name, schema in SCHEMAS.items()}
