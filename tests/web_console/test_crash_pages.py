"""The pages of a crash, a divergence and a stalled job, from the engine's own results."""

import time

import pytest
from playwright.sync_api import expect

from tests.browser import card, chromium, visit, watched_page
from tests.servers import start_up
from tests.sinks.results import job_summary
from tests.stream_processors.engine.detectors.test_divergence import job, spreading_from
from tests.stream_processors.engine.dying import LOST_PEER, Fate, dying, results_of
from tests.stream_processors.engine.feeding import feed, incidents
from tests.web_console.test_pages import MARKUP, write

pytestmark = pytest.mark.live


def test_the_pages_say_what_died_diverged_or_stalled(tmp_path):
    fates = {3: Fate(0.5, status=1, raises=("ValueError", MARKUP))}
    follower = Fate(0.7, status=1, raises=LOST_PEER, raised_at=0.6)
    start = int(time.time()) - 120
    crashed = results_of(dying(fates, follower, absent=(3,), name="crashing", start_utc_s=start)[0])
    diverged = feed(job(spreading_from(2), name="diverging", start_utc_s=start))
    write(tmp_path, [*crashed, *diverged, job_summary("stalled", time_ns=time.time_ns())])
    [crash], [divergence] = incidents(crashed), incidents(diverged)

    with (
        start_up(tmp_path, "--no-agent") as up,
        chromium() as browser,
        watched_page(browser, up.http) as page,
    ):
        visit(page, f"/anomalies/{crash.id}")
        expect(card(page, "Exception")).to_contain_text(f"ValueError{MARKUP}/work/train.py:42 in step")
        expect(card(page, "Evidence")).to_contain_text("First to dieRank 3")
        expect(card(page, "Evidence")).to_contain_text("5 other ranks")
        expect(page.get_by_role("link", name="Capture", exact=True)).to_have_count(0)

        visit(page, f"/anomalies/{divergence.id}")
        expect(card(page, "Evidence")).to_contain_text("First with itRank 2")
        expect(card(page, "Evidence").get_by_role("heading", name="Loss", exact=True)).to_be_visible()

        visit(page, "/")
        expect(card(page, "Missing data")).to_contain_text("1 job: stalled")
