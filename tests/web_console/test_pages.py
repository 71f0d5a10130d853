"""The pages in Chromium, on a real `up` whose history is made up. Any error in the browser fails a test."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from playwright.sync_api import expect

from rankwatch._internal.captures.model import DEFAULT_TYPES, CaptureType
from rankwatch._internal.formatting import precise_size
from rankwatch.anomalies import Kind
from sinks.store.history import open_history
from tests.browser import card, chromium, visit, watched_page
from tests.jobs import wait_until
from tests.profile_analysis.made import MIB, frames, save_snapshot, segment, steady
from tests.servers import get, start_up
from tests.sinks.results import anomaly, job_summary, node_summary
from tests.web_console.made import own_times, readings

pytestmark = pytest.mark.live

MARKUP = '<u id=x>a/b</u> &amp; "c" 100%?#'
RANKS, SLOW_RANK = 4096, 2817
# How dark each line of the heat map is, near its right end.
DARKNESS = """canvas => {
    const { data, height } = canvas.getContext("2d").getImageData(canvas.width - 175, 0, 1, canvas.height);
    return Array.from({ length: height }, (_, y) => 255 - data[4 * y + 1]);
}"""


def write(folder, results):
    async def store():
        with open_history(folder / "data") as history:
            await history.write(results)

    # Playwright has this thread's event loop.
    with ThreadPoolExecutor() as thread:
        thread.submit(asyncio.run, store()).result()


def large_job(time_s):
    job = job_summary("anomalous", name=MARKUP, time_ns=time_s * 10**9)
    job.job.job.world_size = RANKS
    job.job.job.labels["user"] = MARKUP
    job.job.warnings.append(MARKUP)
    flat = {
        "gpu_memory_bytes": 4e10,
        "gpu_memory_limit_bytes": 8e10,
        "gpu_temperature_celsius": 70,
        "tcp_rtt_s": 1e-4,
    }
    figures = {name: np.full(RANKS, value) for name, value in flat.items()}
    own = own_times(RANKS, time_s, SLOW_RANK)
    return [job, *readings(time_s, own_time_s=own, wait_time_s=1.4 - own, **figures)]


def records():
    common = {"job": MARKUP, "nodes": [MARKUP], "advice": [MARKUP], "changes": ["state"]}
    slow = anomaly(ranks=[SLOW_RANK], victims=range(256), summary=f"Slow: {MARKUP}", **common)
    slow.evidence.update({"excess_s": 0.3, "step_time_s": 1.4, "step_share_ratio": 0.2, "not_seen": MARKUP})
    slow.diagnosis.state, slow.diagnosis.summary = "done", MARKUP
    slow.diagnosis.location.function = slow.diagnosis.location.file = MARKUP
    slow.diagnosis.stack.extend([slow.diagnosis.location] * 2)
    leak = anomaly(id="leak", kind="memory_growth", pool="gpu", ranks=[7], summary="It leaks.", **common)
    leak.evidence.update({"seconds_to_oom": 7200, "used_bytes": 4e10, "limit_bytes": 8e10})
    newer = anomaly(id="newer", kind="from_a_later_release", job="", job_id="", ranks=[], nodes=[])
    return [slow, leak, newer]


def send_request(up):
    export, end_ns = ExportTraceServiceRequest(), time.time_ns()
    resource = export.resource_spans.add()
    resource.resource.attributes.add(key="service.name").value.string_value = MARKUP
    spans, times = resource.scope_spans.add().spans, {"trace_id": b"t" * 16, "end_time_unix_nano": end_ns}
    for span, length_ms in [
        ({"name": "POST /chat", "span_id": b"r" * 8, "kind": Span.SPAN_KIND_SERVER}, 100),
        ({"name": f"model {MARKUP}", "span_id": b"m" * 8, "parent_span_id": b"r" * 8}, 75),
    ]:
        spans.add(start_time_unix_nano=end_ns - length_ms * 10**6, **span, **times)
    headers = {"Content-Type": "application/x-protobuf"}
    httpx.post(f"{up.http}/v1/traces", content=export.SerializeToString(), headers=headers, trust_env=False)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder, now_s = tmp_path_factory.mktemp("pages"), int(time.time()) // 10 * 10
    node = node_summary(MARKUP)
    node.node.devices[0].model = node.node.collectors[1].detail = MARKUP
    others = [job_summary(job_id=f"j{number}", name=f"other-{number}") for number in range(30)]
    past = [result for ago_s in range(120, -1, -10) for result in large_job(now_s - ago_s)]
    write(folder, [node, *others, *past, *records()])
    with start_up(folder, "--no-agent") as up:
        up.folder = folder
        send_request(up)
        yield up
        assert "Traceback" not in up.log()


@pytest.fixture
def page(browser, up):
    with watched_page(browser, up.http) as page:
        yield page


def open_tab(page, name):
    page.get_by_role("navigation").get_by_text(name).click()
    expect(page.locator("h1")).to_have_text(name)


@pytest.mark.long
def test_every_empty_page_says_what_to_do(browser, tmp_path):
    advice = {
        "Anomalies": "as they are found",
        "Captures": "rankwatch capture",
        "Services": "OTEL_EXPORTER_OTLP_ENDPOINT",
        "Nodes": "rankwatch agent",
        "Silences": "rankwatch silence",
        "Fleet": "rankwatch agent",
    }
    with start_up(tmp_path, "--no-agent") as empty, watched_page(browser, empty.http) as page:
        visit(page, "/jobs/nobody")
        expect(page.locator("main")).to_contain_text("No job of the last 7 days has the name or id “nobody”")
        for name, words in advice.items():
            open_tab(page, name)
            expect(page.locator("main")).to_contain_text(words)


def test_markup_is_text_on_every_page_and_none_outgrows_a_phone(page, up):
    wait_until(lambda: up.api("services"), "the service")
    page.set_viewport_size({"width": 360, "height": 700})
    name = quote(MARKUP, safe="")
    for path in ("", f"jobs/{name}", "anomalies", "anomalies/a1", "anomalies/leak", "nodes", f"nodes/{name}"):
        visit(page, f"/{path}")
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("#x").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
    open_tab(page, "Services")
    model = page.get_by_role("list", name="Waterfall").get_by_role("listitem").nth(1)
    expect(model).to_contain_text(f"model {MARKUP}")
    expect(model.locator("i")).to_have_attribute("style", "margin-left: 25%; width: 75%;")
    expect(card(page, "Latency by stage").get_by_role("row").nth(1)).to_contain_text("75%")


def test_one_slow_rank_among_4096_is_plain_to_see_and_can_be_chosen(page):
    visit(page, "/jobs/j?rank=0")
    heat = page.get_by_role("img", name="Heat map")
    expect(heat).to_have_accessible_name(re.compile(rf"Standing out: rank {SLOW_RANK} \+30%\.$"))
    darkness = np.array(heat.evaluate(DARKNESS))
    lines = np.flatnonzero(darkness > 150)
    assert lines.tolist() == [SLOW_RANK // 64 * 4 + line for line in range(4)]
    assert np.delete(darkness, lines).max() < 50

    heat.click(position={"x": 600, "y": int(lines[0]) - 3})
    expect(page.get_by_role("spinbutton", name="Rank")).to_have_value(str(SLOW_RANK))
    page.get_by_text("Zoom to ranks 2816").click()
    expect(page.get_by_text("Show all ranks")).to_be_visible()
    heat.focus()
    for key in ("Shift+ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    row = int(re.search(r"Rank (\d+):", page.locator("#tip").inner_text())[1])
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(f"rank={row}&ranks=2816-2879"))
    expect(heat).to_be_focused()


@pytest.mark.long
def test_a_link_holds_the_whole_view(page):
    visit(page, "/jobs/j?rank=5")
    page.get_by_role("link", name="Network").click()
    expect(page.get_by_role("img", name="TCP RTT")).to_be_visible()
    page.evaluate("scrollTo(0, 0)")
    box = page.get_by_role("img", name="Heat map").bounding_box()
    page.mouse.move(box["x"] + 400, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 700, box["y"] + 20)
    page.mouse.up()
    expect(page.get_by_role("group", name="Time")).to_contain_text(" to ")
    url, times = page.url, page.get_by_role("group", name="Time").inner_text()
    # Grafana gives the same times in milliseconds.
    visit(page, re.sub(r"(from|to)=(\d+)", r"\g<0>000", url))
    assert page.get_by_role("group", name="Time").inner_text() == times
    expect(page.get_by_role("img", name="TCP RTT")).to_have_accessible_name(re.compile("Rank 5 100 µs"))

    for path in ("/jobs/j?rank=-1&from=9&to=3&last=x&ranks=9-1&figure=no&offset=z", "/anomalies/newer"):
        visit(page, path)
        expect(page.locator("h1")).not_to_have_text(re.compile("cannot be shown|Not found"))


def test_updates_keep_focus_and_selection_and_an_outage_is_told(page, up):
    visit(page, "/")
    jobs = card(page, "Jobs")
    expect(jobs.get_by_role("row").nth(1)).to_contain_text(re.compile(r"a/b.*819 GPUs"))
    jobs.get_by_role("button", name="Next").click()
    expect(jobs).to_contain_text("31 of 31")
    page.keyboard.press("/")
    page.keyboard.type("OTHER-1")
    expect(jobs.get_by_role("row")).to_have_count(12)
    page.locator(".verdict").first.evaluate(
        "link => (chosen = new Range()).selectNodeContents(link.firstChild)"
    )
    chosen = page.evaluate("chosen.toString()")

    write(up.folder, [job_summary(job_id="new", name="other-100", time_ns=time.time_ns())])
    expect(jobs).to_contain_text("other-100")
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("OTHER-1")
    assert page.evaluate("chosen.toString()") == chosen != ""

    page.route("**/api/**", lambda route: route.abort())
    page.evaluate("dispatchEvent(new Event('refresh'))")
    expect(page.get_by_role("alert")).to_contain_text("does not answer. This is how things stood at")
    expect(jobs).to_contain_text("other-100")
    page.unroute("**/api/**")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.problems[:] = [problem for problem in page.problems if "ERR_FAILED" not in problem]


def test_a_silence_is_made_from_an_anomaly_and_ended(page, up):
    visit(page, "/anomalies/a1")
    page.locator("main").get_by_role("link", name="Silence").click()
    page.get_by_label("Reason").fill(MARKUP)
    page.evaluate("dispatchEvent(new Event('refresh'))")
    page.get_by_label("For", exact=False).last.select_option("8 hours")
    page.get_by_role("button", name="Silence").click()
    listed = card(page, "Current and past")
    expect(listed).to_contain_text("Expires in 8 h")
    [silence] = up.api("silences")
    assert (silence["anomaly_id"], silence["reason"]) == ("a1", MARKUP)
    listed.get_by_role("button", name="End").click()
    expect(listed.get_by_role("row").nth(1)).to_contain_text("Ended")
    assert up.api("silences", state="active") == []


def test_uploads_are_compared_with_the_baseline_and_can_be_downloaded(page, tmp_path):
    def upload(*files):
        visit(page, "/captures?form=upload")
        page.get_by_label("Files").set_input_files(files)
        page.get_by_label("Job").fill(MARKUP)
        page.get_by_role("button", name="Upload").click()
        expect(page.locator("h1")).to_have_text(MARKUP)

    upload(steady(20, 980, MARKUP).save(tmp_path / "before.json"))
    page.get_by_role("button", name="Mark as baseline").click()
    expect(page.get_by_role("button", name="Unmark as baseline")).to_be_visible()

    kept = {"action": "alloc", "addr": 0, "size": 8 * MIB, "frames": frames(MARKUP)}
    snapshot = save_snapshot(tmp_path / "memory.pickle", [segment(0, (8, MARKUP))], [kept])
    upload(after := steady(20, 1180, MARKUP).save(tmp_path / "after #2.json"), snapshot)
    expect(card(page, "Findings")).to_contain_text(MARKUP)
    expect(card(page, "Comparison")).to_contain_text(re.compile(r"Steps are slower.*\+20%"))
    with page.expect_download() as download:
        page.get_by_role("link", name="after").click()
    assert json.loads(download.value.path().read_bytes()) == json.loads(after.read_bytes())
    page.get_by_role("link", name="Open the comparison").click()
    expect(page.locator("td.code").first).to_contain_text("<u id=x>")
    assert page.locator("#x").count() == 0


def test_the_form_offers_the_servers_capture_types(page):
    visit(page, "/captures")
    offered = page.locator("input[name=types]").evaluate_all("all => all.map(e => [e.value, e.checked])")
    assert offered == [[name, name in DEFAULT_TYPES] for name in (*CaptureType, "dump")]


def test_the_pages_take_the_kinds_of_anomaly_from_the_server(page):
    for path in ("/anomalies", "/silences"):
        visit(page, path)
        offered = page.get_by_label("Kind").locator("option").evaluate_all("all => all.map(e => e.value)")
        assert offered == ["", *Kind]
    visit(page, "/anomalies/leak")
    order = page.locator("main").get_by_role("link", name="Capture", exact=True)
    expect(order).to_have_attribute("href", re.compile("ranks=7&types=memory"))


def test_a_form_says_what_is_wrong_with_it(page):
    visit(page, "/captures?target=llama&ranks=7-3")
    page.get_by_role("button", name="Start the capture").click()
    expect(page.locator("output")).to_contain_text("“7-3” is not a rank")
    page.get_by_label("Ranks").fill("0, 3 - 7")
    page.get_by_label("Steps").fill("999999")
    page.get_by_role("button", name="Start the capture").click()
    expect(page.locator("output")).to_contain_text("at most 1,000")
    assert page.problems.pop().endswith("400 (Bad Request)")


@pytest.mark.long
def test_a_past_flame_graph_is_ordered_in_the_browsers_zone_and_deleted(page, up):
    visit(page, "/captures?target=llama&ranks=2")
    page.get_by_role("link", name="From the past").click()
    page.get_by_label("Length").select_option("15 minutes")
    page.get_by_label("Ending at").fill("2026-03-01T10:30")
    page.get_by_role("button", name="Fetch the flame graph").click()
    expect(page.locator("main")).to_contain_text("No agent is connected")
    [request] = [each["request"] for each in up.api("captures", q="llama")]
    assert (request["ranks"], request["past_s"]) == ([2], 900)
    assert datetime.fromisoformat(request["until"]) == datetime(2026, 3, 1, 10, 30).astimezone()

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("h1")).to_have_text("Captures")
    assert up.api("captures", q="llama") == []


@pytest.mark.long
def test_the_console_works_under_a_proxys_prefix(page, up):
    asked = []

    def proxy(route):
        asked.append(route.request.url)
        route.fulfill(response=route.fetch(url=route.request.url.replace("/tools/watch", "")))

    page.route("**/*", proxy)
    visit(page, f"/tools/watch/jobs/{quote(MARKUP)}")
    expect(page.locator("h1")).to_have_text(MARKUP)
    open_tab(page, "Nodes")
    page.unroute_all(behavior="ignoreErrors")
    assert [url for url in [page.url, *asked] if not url.startswith(f"{up.http}/tools/watch/")] == []


def test_pages_allow_no_inline_or_foreign_content(up):
    policy = get(f"{up.http}/jobs/j").headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|\*|https?:", policy)
    for name in ("routes.py", "shared/__init__.py", "shared", "..%2Fshell.html"):
        assert get(f"{up.http}/assets/{name}").json()["error"]["code"] == "not_found"


def test_every_list_is_paged_and_every_route_has_the_one_error(up):
    description = get(f"{up.http}/openapi.json").json()
    assert "HTTPValidationError" not in description["components"]["schemas"]
    lists = []
    for path, methods in description["paths"].items():
        answer = methods.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        name = answer.get("application/json", {}).get("schema", {}).get("$ref", "").rpartition("/")[2]
        fields = list(description["components"]["schemas"].get(name, {}).get("properties", {}).values())
        if [field.get("type") for field in fields] == ["array"]:
            lists.append(url := up.http + path.format(job_id="j", anomaly_id="a1"))
            assert get(url, limit=1).headers["X-Total-Count"].isdecimal(), path
            assert get(url, limit=0).json()["error"]["code"] == "unprocessable_entity", path
    named = {url.rpartition("/")[2] for url in lists}
    assert named >= {"jobs", "ranks", "anomalies", "captures", "services", "nodes", "silences"}


def test_scripts_give_bytes_as_a_reports_tables_do(page):
    sizes = [0, 999, 1000, 2**20, 62_914_560, 512e6, 8e10, 2.2e12]
    visit(page, "/silences")
    shown = page.evaluate("async (all) => all.map((await import('/assets/shared/units.js')).size)", sizes)
    assert shown == [precise_size(size) for size in sizes]
