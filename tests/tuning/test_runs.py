"""The table of measured runs, as people and spreadsheets save it."""

import pytest

from gpuscope import ReadError
from gpuscope.tuning import Run
from gpuscope.tuning._runs import read_runs

HEADER = "sm_clock_mhz,seconds,joules\n"


@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER}1980,10.25,6421.5,a note\n,,\n{HEADER}".encode(),
        b'Sweep\r\r"Joules", Seconds ,SM clock (MHz)\rJ,s,MHz\r"6,421.5",10.25,"1,980"\r',
        b"sep=;\r\nsm_clock_mhz;seconds;joules\r\n1.980;10,25;6.421,5\r\n",
        "sm_clock_mhz\tseconds\tjoules\n1\xa0980\t10,25\t6\u202f421,5\n".encode("utf-16"),
    ],
)
def test_every_spelling_gives_the_same_run(tmp_path, content):
    (tmp_path / "runs.csv").write_bytes(content)
    assert read_runs(tmp_path / "runs.csv") == [Run(1980, 10.25, 6421.5)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER}1980,10,25,6421", "line 2 has more numbers"),
        (f'{HEADER}1980,10,"6,421"', "6,421 is ambiguous"),
        (f'{HEADER}1980,10.5,"6,4"', "some a decimal comma"),
        (f"{HEADER}1980,10,6421\nTotal,10,6421", "on line 3, sm_clock_mhz is 'Total'"),
        (f"{HEADER}1980,nan,6421", "seconds is 'nan'"),
        (f"{HEADER}1.98,10,6421", "not all in MHz"),
        ("sm_clock_mhz;seconds\n1980;10", "no column 'joules'"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, text, cause):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(ReadError, match=cause):
        read_runs(tmp_path / "runs.csv")
