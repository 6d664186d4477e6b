"""The summary that a notebook shows."""

from xml.etree import ElementTree

import gpuscope
from gpuscope._io import notebook

MARKUP = "<script>alert('$x$')</script>&\x1b"
KERNELS = {"start_ns": [0, 3000], "end_ns": [1000, 4000], "name": ["a", "b"]}


def shown(trace):
    return {key.text: value.text for key, value in ElementTree.XML(trace._repr_html_())[1]}


def test_it_has_the_figures_and_text_stays_text():
    memory = {"time_ns": [0], "action": ["alloc"], "address": [4096], "size_bytes": [3 << 20]}
    devices = {"device": [0], "name": [MARKUP]}
    rows = shown(gpuscope.from_frames(kernels=KERNELS, memory_events=memory, devices=devices))
    assert rows["GPU"] == MARKUP.replace("\x1b", r"\x1b")
    assert rows["Time"] == "50.0% busy over 4.00 µs"
    assert rows["Memory"] == "3.00 MiB at the peak"
    assert "kernels 2" in rows["Rows"]
    assert "Energy" not in rows


def test_an_empty_trace_is_said_to_be_so():
    assert shown(gpuscope.from_frames())["Rows"] == "none"


def test_it_does_not_wait_for_long_work(monkeypatch):
    monkeypatch.setattr(notebook, "_PATIENCE_S", 0)
    assert list(shown(gpuscope.from_frames(kernels=KERNELS))) == ["Length", "Ranks", "More"]
