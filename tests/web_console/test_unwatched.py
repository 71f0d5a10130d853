"""The processes that an agent does not watch, in the API and on the pages."""

import re
import time

import pytest
from playwright.sync_api import expect

from rankwatch.v1.events_pb2 import UnwatchedProcess
from tests.browser import card, chromium, visit, watched_page
from tests.edge_agent.collectors.ticks import MAP_TORCH, puppet
from tests.servers import start_up
from tests.sinks.results import node_summary

MARKUP = "<u>a&amp;"


async def test_the_api_lists_counts_and_finds_them(history, client):
    process = {"pid": 7, "name": "serve.py", "user": "alice", "reason": "No group."}
    summaries = [node_summary(name) for name in ("n1", "n2", "silent")]
    for summary in summaries:
        summary.time_utc_ns = time.time_ns() - (summary.node.node == "silent") * 3600 * 10**9
    for summary in summaries[1:]:
        summary.node.unwatched.append(UnwatchedProcess(**process))
    await history.write(summaries)

    async def get(path):
        return (await client.get(f"/api/v1/fleet{path}")).json()

    assert (await get("/nodes/n2"))["unwatched"] == [process]
    assert (await get(""))["unwatched"] == {"n2": 1}
    for query, names in {
        "unwatched=true": ["n2", "silent"],
        "unwatched=false": ["n1"],
        "q=ALICE": ["n2", "silent"],
    }.items():
        assert [node["name"] for node in (await get(f"/nodes?{query}"))["nodes"]] == names


@pytest.mark.live
def test_the_front_page_leads_to_the_reason_and_a_named_process_is_a_job(tmp_path):
    with puppet() as parent:
        for title, code in {MARKUP: MAP_TORCH, "tokenizer": ""}.items():
            # Each ends with its input, when its parent does.
            command = [f"{title} --token=secret", "-S", "-c", f"import os\n{code}\nos.read(0, 1)"]
            start = f"subprocess.Popen({command}, executable='/proc/self/exe', stdin=subprocess.PIPE)"
            parent.run(f"import subprocess; globals()[{title!r}] = {start}")
        flags = "--only-tree", parent.pid, "--node", "n1", "--watch", "api=tokenizer"
        with (
            start_up(tmp_path, *flags, "--disable-collector", "uprobes") as up,
            chromium() as browser,
            watched_page(browser, up.http) as page,
        ):
            visit(page, "/")
            expect(page.get_by_role("link", name="/api-")).to_be_visible()
            card(page, "Missing data").get_by_text("1 process not watched").click()
            expect(card(page, "All nodes")).to_contain_text("1 process not watched")
            card(page, "All nodes").get_by_role("link", name="n1").click()
            listed = card(page, "Seen but not watched")
            expect(listed).to_contain_text(MARKUP)
            expect(listed.locator("code")).to_have_text(re.compile(r"--watch \d+"))
            expect(listed).not_to_contain_text("secret")
