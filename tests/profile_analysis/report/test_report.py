"""The HTML reports, in Chromium with no network."""

import json

import pytest
from playwright.sync_api import expect

from profile_analysis.report import views
from tests.browser import chromium, watched_page
from tests.profile_analysis.made import (
    COLLATING,
    EPOCH_US,
    MIB,
    sampled_thread,
    save_snapshot,
    segment,
    steady,
)
from tests.profile_analysis.per_rank.test_sampled_stacks import TOKENIZING, captured
from tests.spans import Export, served

pytestmark = pytest.mark.live
VIEWS = ("findings", "timeline", "kernels", "steps", "memory", "cpu")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, cli, tmp_path):
    """Opens a command's report. A script error, a refused resource or any request fails the test."""
    report = tmp_path / "report.html"
    with watched_page(browser, report.as_uri(), width=1300, offline=True) as page:

        def call(*arguments):
            status, _, errors = cli(*arguments, "--html", report)
            assert status < 2, errors
            page.goto(report.as_uri())
            return page

        yield call


def show(page, view):
    page.click(f"nav a[href='#{view}']")
    expect(page.locator("body")).to_have_attribute("data-shown", view)


def drag(page, canvas, left, right):
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + left, box["y"] + 30)
    page.mouse.down()
    page.mouse.move(box["x"] + right, box["y"] + 30)
    page.mouse.up()


def view_us(page):
    start, end = map(float, page.get_attribute("#lanes", "data-view").split())
    return end - start


def test_every_view_of_a_real_trace(data, open_report):
    page = open_report("analyze", data / "kineto_infer_timesformer_h100")
    expect(page.locator(".finding h2")).to_have_text(["CPU bound", "Hot operator"])

    show(page, "timeline")
    whole = view_us(page)
    # The first half of the step is preprocessing on the host.
    drag(page, page.locator("#lanes canvas").nth(1), 300, 600)
    expect(page.locator("#range-title")).to_contain_text("Python stacks in the chosen")
    expect(page.locator("#range-stacks")).to_contain_text("image_transforms.py")
    expect(page.locator("#range-stacks")).not_to_contain_text("modeling_timesformer.py")
    before = page.get_attribute("#lanes", "data-view")
    page.click("#zoom-range")
    expect(page.locator("#lanes")).not_to_have_attribute("data-view", before)
    assert 0.2 < view_us(page) / whole < 0.4

    show(page, "kernels")
    expect(page.locator("#heat .heatmaplayer image")).to_be_visible()
    expect(page.locator("#kernel-table tbody tr").first).to_contain_text("aten::_softmax")
    page.fill("#kernel-filter", "layer_norm")
    expect(page.locator("#kernel-table tbody tr")).to_have_count(1)

    show(page, "steps")
    expect(page.locator("#step-bars .barlayer .point")).to_have_count(2)
    show(page, "memory")
    expect(page.locator("#memory-tiles")).to_contain_text("4.49 GB")

    show(page, "cpu")
    frame = page.locator("#flame span", has_text="preprocess").last
    narrow, name = frame.bounding_box()["width"], frame.inner_text()
    frame.click()
    assert page.locator("#flame span", has_text=name).last.bounding_box()["width"] > narrow

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_ranks_share_the_timeline_and_a_gap_leads_to_it(data, open_report):
    page = open_report("analyze", data / "kineto_dlrm_8rank_v100")
    page.locator("a[data-gap]").first.click()
    expect(page.locator("#lanes canvas[aria-label^=rank]")).to_have_count(8)
    expect(page.locator("#timeline-note")).to_contain_text("Clocks are aligned")
    expect(page.locator("#range-title")).to_contain_text("in the chosen")
    assert view_us(page) < 8000


def test_choosing_a_block_shows_its_stack(open_report, tmp_path):
    page = open_report(
        "analyze", save_snapshot(tmp_path / "s.pickle", [segment(0, (60, "weights"), (40, "cache"))])
    )
    show(page, "memory")
    for height, owner, size in ((300, "weights", "62.9 MB"), (70, "cache", "41.9 MB")):
        page.click("#blocks", position={"x": 500, "y": height})
        expect(page.locator("#block .own")).to_have_text(f"{owner} (/job/train.py:10)")
        expect(page.locator("#block-title")).to_contain_text(size)
    for view in ("timeline", "kernels", "steps", "cpu"):
        show(page, view)
        expect(page.locator(f"[data-view={view}] .empty")).to_be_visible()


def test_samples_share_the_axis_and_text_stays_text(open_report, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_SPAN_BUDGET", 90)
    hostile = "</script><!--<img src=x onerror=alert(1)><a href='x'>a</a>"
    trace = steady(40, name=hostile, operator=hostile, loss={1: 0.5, 2: 0.4})
    trace.host(f"{hostile}(1): {hostile}", 0, 40_000, "python_function")
    trace.host("cudaMalloc", 100, 5, "cuda_runtime")
    trace.memory(100, MIB, 1)
    trace.save(tmp_path / "<img src=x>.json")
    times = [(EPOCH_US + 1000 * n) * 1000 for n in range(40)]
    series = [
        {"name": name, "label": hostile, "time_ns": times, "values": [value] * 40}
        for name, value in (("gpu_utilization_ratio", 0.5), ("network_sent_bytes_per_s", MIB))
    ]
    (tmp_path / "series").write_text(
        json.dumps({"format": "rankwatch.series", "version": 1, "series": series})
    )
    (tmp_path / "cpu").write_text(f"main (a.py:1);{hostile} (a.py:2) 60\nmain (a.py:1);wait (a.py:9) 40\n")
    (tmp_path / "cpu.gil").write_text(f"main (a.py:1);{hostile} (a.py:2) 60\n")
    page = open_report("analyze", tmp_path)
    for view in VIEWS:
        show(page, view)
        assert page.locator("img, svg a").count() == 0
    expect(page.locator("#flame-note")).to_contain_text("GIL for 60%")
    page.check("#gil-only input")
    expect(page.locator("#flame span")).to_have_text(["all", "main (a.py:1)", f"{hostile} (a.py:2)"])

    show(page, "timeline")
    expect(page.locator("#timeline-note")).to_contain_text("The trace is large")
    tips = set()
    for y in range(30, 240, 15):
        page.locator("#lanes canvas").nth(1).hover(position={"x": 200, "y": y})
        tips.add(page.text_content("#tip"))
    for words in ("launched by </script>", "allocated 1.05 MB", "a</a> 50%", "a</a> 1.05 MB/s"):
        assert any(words in tip for tip in tips), words


def test_a_sweep_is_plotted(open_report, tmp_path):
    paths = [
        steady(kernel_us=500 + size, batch_size=size).save(tmp_path / f"<b>{size}.json")
        for size in (100, 200, 400)
    ]
    page = open_report("diff", *paths, "--fail-over", "20%")
    expect(page.locator("#gate")).to_contain_text("<b>400.json: The median step takes 48.4% longer.")
    expect(page.locator("#profiles tbody tr")).to_have_count(3)
    expect(page.locator("#sweep h2")).to_have_text(["Step time", "Throughput"])
    expect(page.locator("#sweep .scatterlayer .point")).to_have_count(9)


def test_a_request_on_the_timeline_leads_to_the_stacks_under_it(open_report, tmp_path):
    trace, export, stage = steady(), Export(EPOCH_US * 1000), "<img src=x>"
    trace.host("/job/serve.py(7): slow_part", 4000, 3990, "python_function")
    trace.save(tmp_path / "trace.json")
    export.request(0, {"queue": 4, stage: 4}, process={"process.pid": 9})
    export.save(tmp_path / "spans.json")
    page = open_report("analyze", tmp_path)
    expect(page.locator(".service td.code")).to_contain_text([stage])
    show(page, "timeline")
    page.locator("#lanes canvas").nth(1).click(position={"x": 900, "y": 50})
    expect(page.locator("#range-title")).to_have_text("Python stacks in the chosen 4 ms")
    expect(page.locator("#range-stacks")).to_contain_text("slow_part")
    page.locator("#lanes canvas").nth(1).hover(position={"x": 910, "y": 50})
    expect(page.locator("#tip")).to_contain_text("api, trace ")
    assert page.locator("img").count() == 0
    paths = [served({"forward": ms}, 30).save(tmp_path / f"{ms}.json") for ms in (10, 20)]
    page = open_report("diff", *paths)
    expect(page.locator("#sweep h2")).to_have_text(["Request latency", "Requests served"])
    expect(page.locator(".changes")).to_contain_text("forward")


def test_a_range_of_a_captures_timeline_shows_its_sampled_code_and_its_workers(open_report, tmp_path):
    worker = sampled_thread((600, COLLATING, 1), pid=20, role="worker")
    page = open_report("analyze", captured(tmp_path, TOKENIZING, worker))
    show(page, "timeline")
    canvas, stacks = page.locator("#lanes canvas").nth(1), page.locator("#range-stacks")
    # The lanes begin at 150 pixels, and the first 70 ms of 600 are in `tokenize`.
    drag(page, canvas, 160, 240)
    expect(page.locator("#range-title")).to_contain_text("Python stacks in the chosen")
    expect(page.locator("#range-note")).to_be_visible()
    expect(stacks).to_contain_text("tokenize (/job (copy)/text.py:8)")
    expect(stacks).not_to_contain_text("Linear.forward")
    # Under the steps and the main thread's code is the worker's.
    canvas.click(position={"x": 400, "y": 78})
    expect(stacks).to_contain_text("collate (/job/data.py:12)")
