"""The HTML report. The browser's test runs where Chromium is installed."""

import shutil
from html.parser import HTMLParser
from pathlib import Path

import polars as pl
import pytest

import gpuscope
from gpuscope.reports import findings, html
from gpuscope.reports.catalog import report

MARKUP = """</script><img src=x onerror="alert(1)"><!-- '&amp; \x1b"""
SHOWN = MARKUP.replace("\x1b", r"\x1b")


@pytest.fixture(scope="module")
def page(tables):
    kernels = tables["kernels"].with_columns(pl.col("name").replace("rare", MARKUP))
    many = kernels.head(20).with_columns(name=pl.format("kernel_{}", pl.int_range(20)))
    trace = gpuscope.from_frames(**{**tables, "kernels": pl.concat([kernels, many])})
    return html.render(trace, report(trace))


class Parts(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.texts.append(data)


def test_markup_in_a_name_is_text_and_nothing_is_fetched(page):
    parts = Parts(page)
    assert SHOWN in parts.texts
    assert "800 MiB" in parts.texts
    assert "img" not in parts.tags
    assert parts.tags.count("script") == 2
    assert all(link.startswith(("#", "data:")) for link in parts.links)


def test_a_fix_has_a_row_of_its_own_and_its_setting_is_code():
    trace = gpuscope.load(Path(__file__).parents[2] / "examples/out-of-memory.pickle.gz")
    page = html.render(trace, [findings.ranked(trace)])
    assert '<tr><td class="prose" colspan=' in page
    assert "<code>PYTORCH_CUDA_ALLOC_CONF=<wbr>expandable_segments:True</code>" in page


def test_a_trace_with_nothing_in_it_says_how_to_record():
    trace = gpuscope.from_frames()
    assert "gpuscope record" in html.render(trace, report(trace))


def test_a_loss_is_told_to_whoever_reads_the_page(trace, tmp_path):
    trace.save(tmp_path / "t.bin")
    (tmp_path / "t.bin").write_bytes((tmp_path / "t.bin").read_bytes()[:-200])
    with pytest.warns(gpuscope.DamagedTraceWarning):
        cut = gpuscope.load(tmp_path / "t.bin")
    assert "Warnings" in Parts(html.render(cut, [])).texts
    assert "Warnings" not in Parts(html.render(trace, [])).texts


def test_charts_keep_to_the_job_in_a_long_power_log(tables):
    early = tables["sensors"].with_columns(pl.col("time_ns") - 60 * 10**9)
    trace = gpuscope.from_frames(**{**tables, "sensors": pl.concat([early, tables["sensors"]])})
    assert html.charts.data(trace)["span"] == pytest.approx([59.9, 61])
    assert html.charts.data(gpuscope.from_frames(sensors=early))["span"] == pytest.approx([0, 1])


def test_the_stack_of_call_sites_adds_up_to_the_live_blocks():
    trace = gpuscope.load(Path(__file__).parents[2] / "examples/out-of-memory.pickle.gz")
    chart = html.sites.data(trace)
    assert chart["at"] in chart["times"]
    for n in (300, 1100, 1900, chart["times"].index(chart["at"])):
        live = trace.memory_at(trace.origin_ns + round(chart["times"][n] * 1e9))
        assert sum(curve["values"][n] for curve in chart["curves"]) == live["size_bytes"].sum()


def test_the_timeline_has_one_step_with_nested_ranges_apart(tables, monkeypatch):
    inner = tables["ranges"].with_columns(pl.col("end_ns") - 10**7, name=pl.lit("inner"))
    trace = gpuscope.from_frames(**{**tables, "ranges": pl.concat([inner, tables["ranges"]])})
    step = html.step.data(trace)
    lanes = {
        lane["label"]: [step["names"][event[2]] for event in lane["events"]]
        for lane in step["lanes"]
    }
    assert (step["span"], lanes["stream 7"][1:4]) == ([0, 0.1], ["softmax"] * 3)
    assert ({*lanes["annotations"]}, {*lanes["· annotations"]}) == ({"step"}, {"inner"})
    monkeypatch.setattr(html.step, "_MOST_EVENTS", 3)
    assert "Only its first 65.0 ms" in html.step.data(trace)["note"]


def test_a_table_that_is_asked_for_is_printed_too(cli, trace, tmp_path):
    trace.save(tmp_path / "t.bin")
    command = "report", tmp_path / "t.bin", "--html", tmp_path / "t.html"
    assert cli(*command).stdout == ""
    assert "softmax" in cli(*command, "--section", "kernels").stdout


def test_in_a_browser_it_draws_zooms_sorts_and_filters(page, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    (tmp_path / "report.html").write_text(page, "utf-8")
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium).new_page()
        trouble = []
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda found: trouble.append(str(found)))
        tab.goto((tmp_path / "report.html").as_uri())

        memory = tab.locator("#charts figure.memory")
        memory.scroll_into_view_if_needed()
        box = memory.locator(".plot").bounding_box()
        left, width = box["x"] + 72, box["width"] - 72
        tab.mouse.move(left + 0.65 * width, box["y"] + 50)
        assert "allocated 800 MiB" in " ".join(memory.inner_text().split())
        tab.mouse.down()
        tab.mouse.move(left + 0.75 * width, box["y"] + 50)
        tab.mouse.up()
        assert "0.72 s" in tab.locator("#charts figure.energy").inner_text()
        memory.locator(".plot").dblclick()
        assert "0.2 s" in tab.locator("#charts figure.energy").inner_text()
        assert "(forward) 700 MiB" in " ".join(tab.locator("#sites").inner_text().split())

        lanes = tab.locator("#step .plot")
        lanes.hover(position={"x": 0.4 * lanes.bounding_box()["width"], "y": 10})
        assert tab.locator("#step .about").inner_text().startswith("50 ms")
        for width in (400, 1300):
            tab.set_viewport_size({"width": width, "height": 800})
            tab.wait_for_function(f"() => document.documentElement.scrollWidth === {width}")

        kernels = tab.locator("section", has=tab.get_by_role("heading", name="Kernels", exact=True))
        rows = kernels.locator("tbody tr:visible")
        kernels.get_by_role("button", name="count").click()
        assert "softmax" in rows.first.inner_text()
        kernels.get_by_role("searchbox").fill("onerror")
        assert rows.count() == 1
        assert SHOWN in rows.first.inner_text()
        assert not trouble


def test_a_span_with_live_blocks_and_no_memory_event():
    whole = gpuscope.load(Path(__file__).parents[2] / "examples/batch-2.bin")
    time_ns = whole.memory_summary()["peak_time_ns"][0] + 1
    trace = whole.select(start_ns=time_ns, end_ns=time_ns + 1)
    assert trace.memory_events.collect().is_empty()
    assert "Memory by call site" in html.render(trace, report(trace))
