"""Stored captures through the API: uploads, reports, baselines, downloads, and what expires."""

import asyncio
import io
import json
import tarfile
from datetime import timedelta

import httpx
import pytest

from rankwatch._internal.captures.model import (
    Capture,
    CaptureRequest,
    Origin,
    RankCapture,
    RankState,
    conclude,
)
from rankwatch.client import ApiError
from rankwatch.errors import FormatError, RankwatchError
from web_console.captures.store import CaptureStore, Limits

MARKUP = "<script>alert(1)</script>"


@pytest.fixture
async def http(fleet):
    async with httpx.AsyncClient(
        base_url=f"{fleet.url}/api/v1/captures", trust_env=False, timeout=120
    ) as client:
        yield client


async def content(data):
    yield data


async def add_capture(store, size_bytes=10, **fields):
    capture = Capture(
        request=CaptureRequest("llama"), ranks=[RankCapture("rank0", state=RankState.DONE)], **fields
    )
    store.add(capture)
    await store.receive(capture, capture.ranks[0], "cpu.txt", content(b"x" * size_bytes), size_bytes)
    conclude(capture)
    store.save(capture)
    return capture


async def test_uploads_are_analysed_compared_and_given_back(fleet, http, tmp_path):
    paths = [tmp_path / "before é.txt", tmp_path / "after.txt"]
    paths[0].write_text("main (train.py:1);forward (train.py:2) 100\n")
    paths[1].write_text(
        f"main (train.py:1);forward (train.py:2) 100\nmain (train.py:1);{MARKUP} (train.py:9) 300\n"
    )
    base, new = await asyncio.gather(*(fleet.api.upload_capture([path], job="llama") for path in paths))
    assert (base.state, base.origin, base.ranks[0].files[0].name) == ("done", "upload", "before__.txt")

    report = await http.get(f"{new.id}/report")
    assert report.headers["content-security-policy"].startswith("sandbox allow-scripts")
    assert "alert(1)" in report.text
    assert MARKUP not in report.text
    assert str(tmp_path) not in report.text
    assert "findings" in await fleet.api.analysis(new.id)

    with pytest.raises(ApiError, match="baseline"):
        await fleet.api.comparison(new.id)
    await fleet.api.mark_baseline(new.id)
    assert (await fleet.api.mark_baseline(base.id)).expires_at is None
    assert [each.id for each in await fleet.api.captures(baseline=True)] == [base.id]
    assert MARKUP in json.dumps(await fleet.api.comparison(new.id))
    assert (await http.get(f"{new.id}/comparison/report")).headers["content-type"].startswith("text/html")

    with tarfile.open(fileobj=io.BytesIO((await http.get(f"{new.id}/archive")).content)) as archive:
        assert archive.getnames() == [f"{new.id}/capture.json", f"{new.id}/files/after.txt"]
        assert archive.extractfile(archive.getnames()[1]).read() == paths[1].read_bytes()
    for name in ("..%2F..%2Fcaptures.sqlite", ".cache", "files", "%2Fetc%2Fhostname"):
        assert (await http.get(f"{new.id}/files/{name}")).status_code == 404

    (fleet.captures.folder(new.id) / "files" / "after.txt").write_text("changed on the disk")
    with pytest.raises(FormatError, match="checksum"):
        await fleet.api.download_capture(new.id, tmp_path / "out")
    await fleet.api.delete_capture(new.id)
    actions = await fleet.api.request("GET", "captures/log", params={"capture_id": new.id})
    assert [each["action"] for each in actions["actions"]] == ["delete", "mark_baseline", "upload"]
    assert all(each["by"] for each in actions["actions"])
    assert not (tmp_path / "captures" / new.id).exists()


async def test_an_upload_of_nothing_readable_fails_and_loses_no_file(fleet, http):
    upload = (await http.post("uploads")).json()["id"]
    assert (await http.post(f"{upload}/finish")).status_code == 409
    assert (await http.put(f"{upload}/files/notes.txt", content=content(b"no length"))).status_code == 411
    statuses = [(await http.put(f"{upload}/files/notes.txt", content=b"hello")).status_code for _ in range(2)]
    assert statuses == [200, 409]
    assert (await http.get(f"{upload}/report")).status_code == 409
    capture = (await http.post(f"{upload}/finish")).json()
    assert (capture["state"], "no profiler trace" in capture["message"]) == ("failed", True)
    assert (await http.get(f"{upload}/files/files/notes.txt")).content == b"hello"


async def test_a_bad_order_is_refused_by_name(fleet, http):
    refusals = [
        ({"target": "llama", "type": ["cpu"]}, 422, "no field 'type'"),
        ({"target": "llama", "types": ["disk"]}, 422, "disk"),
        ({}, 422, "target"),
        ({"target": " "}, 400, "no target"),
        ({"target": "llama:3-1"}, 400, "no list of ranks"),
        ({"target": "llama:0-999999999"}, 400, "at most 64"),
        ({"target": "llama", "ranks": [-1]}, 400, "from 0"),
        ({"target": "llama", "steps": 0}, 400, "`steps`"),
        ({"target": "llama", "seconds": 1e9}, 400, "at most 300"),
        ({"target": "llama", "dump": True, "steps": 5}, 400, "stands alone"),
        ({"target": "llama", "past_s": 5, "until": "2026-03-01T10:00:00"}, 400, "time zone"),
        ({"target": "a\nb"}, 400, "printable"),
        ({"target": "x" * 100_000}, 413, "limit"),
    ]
    for body, status, words in refusals:
        answer = await http.post(f"{fleet.url}/api/v1/captures", json=body)
        assert (answer.status_code, words in answer.json()["error"]["message"]) == (status, True), answer.text
    assert (await http.post(f"{fleet.url}/api/v1/captures", content=b"[" * 50_000)).status_code == 422
    assert fleet.orders == []
    assert (await http.get("nothing")).status_code == 404
    openapi = (await http.get(f"{fleet.url}/openapi.json")).json()
    assert "past_s" in json.dumps(openapi["paths"]["/api/v1/captures"]["post"])


async def test_the_list_is_filtered_and_paged(fleet):
    made = [await add_capture(fleet.captures.store, job=job) for job in ("llama", "bert", "llama")]
    assert await fleet.api.captures(limit=1) == made[::-1]
    assert await fleet.api.captures(job="llama", state="done") == [made[2], made[0]]
    assert await fleet.api.captures(q="BER") == [made[1]]
    assert await fleet.api.captures(origin="periodic") == []


async def test_periodic_and_old_captures_give_way_and_a_baseline_never(tmp_path):
    store = CaptureStore(tmp_path, Limits(disk_bytes=400_000))
    baseline, old = await add_capture(store, 100_000, baseline=True), await add_capture(store, 100_000)
    await add_capture(store, 100_000, origin=Origin.PERIODIC)
    newer = await add_capture(store, 100_000)
    assert store.all() == [newer, old, baseline]
    newest = await add_capture(store, 100_000)
    assert store.all() == [newest, newer, baseline]
    with pytest.raises(RankwatchError, match="--captures-mb"):
        await add_capture(store, 350_000)
    assert newer in store.all()

    manifest = store.folder(newest.id) / "capture.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    store = CaptureStore(tmp_path, Limits(keep=timedelta(0)))
    store.expire()
    assert [each for each in store.all() if each.finished] == [baseline]
    assert manifest.exists()


async def test_a_volume_that_is_smaller_than_the_limit_is_never_filled(tmp_path, monkeypatch):
    store = CaptureStore(tmp_path, Limits())
    monkeypatch.setattr("web_console.captures.store.spare_bytes", lambda _: 250_000 - store.used_bytes)
    made = [await add_capture(store, 100_000) for _ in range(3)]
    assert store.all() == [made[2], made[1]]
    with pytest.raises(OSError, match="volume"):
        await add_capture(store, 300_000)
    assert store.all()[1:] == [made[2], made[1]]


async def test_an_analysis_that_runs_out_of_memory_costs_only_itself(fleet):
    with pytest.raises(RankwatchError, match="more than the console's 4 GiB"):
        await fleet.captures.reports.run(bytearray, 5 << 30)
