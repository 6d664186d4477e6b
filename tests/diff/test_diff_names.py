"""The same kernel in another tool's spelling, and the same call site after an edit."""

import pytest
from made_up_runs import SITES, real, row, run

from gpuscope import diff
from gpuscope._analysis.kernels.spellings import same_kernels
from gpuscope._diff.sites import same_sites


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "void at::<unnamed>::fill<(int)4, (bool)1, array<char *, (unsigned long)1>>(int, T2)",
            "void at::(anonymous namespace)::fill<4, true, array<char*, 1ul> >(int, float*)",
        ),
        ("void f<g()::[lambda(float) (instance 2)]>(T1)", "void f<g()::{lambda(float)#2}>(int)"),
        ("stencil2d(const double *, unsigned long)", "stencil2d(double const*, unsigned long)"),
        ("gemm", "void cutlass::gemm<float, 128>(float*)"),
    ],
)
def test_spellings(old, new):
    assert same_kernels([old, "other"], [new, "other"]) == {old: new}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["void f<float>(float*)"], ["void f<half>(half*)"]),
        (["void f<4>()"], ["void f<8>()"]),
        (["gemm-a"], ["gemm-b"]),
        (["f"], ["void f<4>()", "void f<8>()"]),
    ],
)
def test_other_kernels_are_not_paired(old, new):
    assert same_kernels(old, new) == {}


@pytest.mark.parametrize(
    ("after", "changed"),
    [
        ({"/ci/7/train.py:11": 100, "/ci/7/train.py:23": 300, "/ci/7/train.py:35": 50}, []),
        ({"train.py:20": 100, "train.py:30": 300, "train.py:40": 50}, []),
        ({"train.py:12": 100, "train.py:22": 400, "train.py:32": 50}, [("22", "worse")]),
        (
            {"train.py:10": 300, "train.py:20": 50, "train.py:30": 50},
            [("20", "better"), ("10", "worse")],
        ),
        (
            {"train.py:10": 100, "train.py:20": 7, "train.py:30": 300, "train.py:40": 50},
            [("20", "appeared")],
        ),
        ({"train.py:10": 100, "train.py:30": 50}, [("20", "vanished")]),
        ({"train.py:10": 100, "train.py:20": 50}, [("20", "vanished")]),
    ],
)
def test_call_sites_follow_their_lines(after, changed):
    found = real(diff(run(1, sites=SITES), run(1, sites=after)))
    sites = [(name, verdict) for kind, name, _, verdict in found if kind == "call_site"]
    assert sites == [(f"train.py:{line} (main)", verdict) for line, verdict in changed]


def test_a_row_keeps_its_earlier_name():
    found = diff(run(3, [("f(const int *)", 5)]), run(3, [("f(int const*)", 5)]))
    assert row(found, "f(int const*)")["before_name"] == "f(const int *)"


def test_a_site_that_stays_on_its_line_does_not_both_vanish_and_appear():
    before = {f"a.py:{line} (f)": size for line, size in [(98, 142), (104, 192), (107, 1220)]}
    after = {f"a.py:{line} (f)": size for line, size in [(98, 431), (100, 99)]}
    assert same_sites(before, after) == {"a.py:98 (f)": "a.py:98 (f)"}
