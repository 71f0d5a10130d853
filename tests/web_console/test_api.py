import time

import httpx
import pytest
from prometheus_client import CollectorRegistry

from rankwatch.anomalies import Kind, to_dict
from rankwatch.errors import RankwatchError
from tests.sinks.results import AWKWARD_NAME, anomaly, job_summary, node_summary
from web_console.http_base.service_routes import new_app


async def test_anomalies_are_the_shared_json_and_can_be_filtered(history, client):
    records = [anomaly(job=AWKWARD_NAME), anomaly(5, id="b", state="resolved", kind="hang", job_id="k")]
    await history.write(records)

    async def listed(**parameters):
        return (await client.get("/api/v1/anomalies", params=parameters)).json()["anomalies"]

    first, second = map(to_dict, records)
    assert await listed() == [first, second]
    assert await listed(job=AWKWARD_NAME) == await listed(state="open") == await listed(limit=1) == [first]
    assert await listed(job="k") == await listed(kind="hang") == [second]
    assert await listed(q="DROP É") == await listed(since=time.time() + 60) == [first]
    assert await listed(node="n1", severity="warning") == [first, second]
    assert await listed(node="n") == await listed(severity="info") == await listed(q="%") == []


async def test_an_anomaly_has_its_latest_record_and_its_revisions(history, client):
    await history.write([anomaly(2), anomaly(1)])
    assert (await client.get("/api/v1/anomalies/a1")).json() == to_dict(anomaly(2))
    revisions = (await client.get("/api/v1/anomalies/a1/revisions")).json()
    assert revisions == {"revisions": [to_dict(anomaly(1)), to_dict(anomaly(2))]}


async def test_each_kind_is_listed_with_its_diagnosis_method(client):
    kinds = (await client.get("/api/v1/anomalies/kinds")).json()["kinds"]
    methods = {kind["name"]: kind["diagnosis_method"] for kind in kinds}
    assert list(methods) == list(Kind)
    assert (methods["hang"], methods["memory_growth"], methods["gpu_fault"]) == ("stack_dump", "memory", None)


async def test_following_the_links_gives_a_filtered_list_once_and_whole(history, client):
    await history.write([anomaly(id=f"a{n}", job=AWKWARD_NAME if n % 2 else "other") for n in range(10)])
    url, pages = httpx.URL("http://console/api/v1/anomalies", params={"job": AWKWARD_NAME, "limit": 2}), []
    while url:
        response = await client.get(url)
        assert response.headers["X-Total-Count"] == "5"
        pages.append([record["id"] for record in response.json()["anomalies"]])
        url = "next" in response.links and url.join(response.links["next"]["url"])
    assert pages == [["a1", "a3"], ["a5", "a7"], ["a9"]]


async def test_jobs_are_ordered_by_the_gpu_time_that_they_are_losing(history, client):
    sizes = {"small": 8, "large": 512, "recovered": 4096, "done": 8192}
    jobs = [
        job_summary("ended" if name == "done" else "healthy", name, name, time.time_ns()) for name in sizes
    ]
    for job, size in zip(jobs, sizes.values(), strict=True):
        job.job.job.world_size = size
    losses = [
        ("small", "open", 1),
        ("large", "open", 0.25),
        ("large", "open", 0.1),
        ("recovered", "resolved", 1),
    ]
    records = [anomaly(id=str(n), job_id=job, state=state) for n, (job, state, _) in enumerate(losses)]
    for record, (*_, share) in zip(records, losses, strict=True):
        record.evidence.update({"step_share_ratio": share, "gpu_hours_lost": 2})
    await history.write([*jobs, *records])

    async def listed(**parameters):
        found = (await client.get("/api/v1/jobs", params=parameters)).json()["jobs"]
        return [(job["name"], job["gpus_losing"], job["gpu_hours_lost"]) for job in found]

    large, small, recovered, done = ("large", 128, 4), ("small", 8, 2), ("recovered", 0, 2), ("done", 0, 0)
    assert await listed(sort="loss") == [large, small, recovered, done]
    assert await listed(sort="name", running=True, offset=1) == [recovered, small]
    assert await listed(state="ended") == await listed(q="DON") == await listed(job="done") == [done]


@pytest.mark.parametrize(
    ("method", "path", "status", "code", "words"),
    [
        ("GET", "/api/v1/anomalies?state=opne", 422, "unprocessable_entity", "state: Input should be 'open'"),
        ("GET", "/api/v1/jobs?limit=0", 422, "unprocessable_entity", "limit: "),
        ("GET", f"/api/v1/jobs?offset={10**30}", 422, "unprocessable_entity", "offset: "),
        ("GET", "/api/v1/jobs/nobody/ranks", 404, "not_found", "'nobody'"),
        ("GET", "/api/v1/anomalies/none/revisions", 404, "not_found", "'none'"),
        ("GET", "/api/v1/fleet/nodes/none", 404, "not_found", "'none'"),
        ("GET", "/api/v2/jobs", 404, "not_found", "/openapi.json"),
        ("PUT", "/api/v1/jobs", 405, "method_not_allowed", "PUT /api/v1/jobs"),
        ("POST", "/body", 422, "unprocessable_entity", "not JSON"),
        ("GET", "/raise/input", 400, "bad_request", "Say which."),
        ("GET", "/raise/disk", 503, "service_unavailable", "Disk full"),
        ("GET", "/raise/bug", 500, "internal_server_error", "log has the cause"),
    ],
)
async def test_every_error_has_one_shape(app, client, method, path, status, code, words):
    @app.get("/raise/{what}")
    async def fail(what: str):
        raise {"input": RankwatchError("Say which."), "disk": OSError("Disk full"), "bug": KeyError("k")}[
            what
        ]

    @app.post("/body")
    async def take(body: dict): ...

    response = await client.request(method, path, content="{", headers={"Content-Type": "application/json"})
    message = response.json()["error"]["message"]
    assert (response.status_code, response.json()) == (status, {"error": {"code": code, "message": message}})
    assert words in message


async def test_a_job_shows_its_clocks_and_what_is_missing(history, client):
    await history.write([job_summary(time_ns=time.time_ns()), *map(node_summary, ("n0", "n1", "other"))])
    [job] = (await client.get("/api/v1/jobs")).json()["jobs"]
    assert (job["name"], job["state"], job["coverage"]["ranks_reporting"]) == ("llama", "healthy", 2)
    assert job["clocks"][1] == {"node": "n1", "offset_s": 4000.5, "drift_ppm": 0, "error_s": 0.0002}
    assert job["coverage"]["timing"] is None
    assert job["coverage"]["loss_judged"] is False
    assert job["missing"] == [
        {"collector": "nvml", "state": "unavailable", "detail": "No driver.", "nodes": ["n0", "n1"]}
    ]


async def test_a_job_that_nothing_is_heard_of_does_not_stay_healthy(history, client):
    hour_ago_ns = time.time_ns() - 3600 * 10**9
    await history.write([job_summary(state, state, time_ns=hour_ago_ns) for state in ("healthy", "ended")])
    jobs = {job["id"]: job for job in (await client.get("/api/v1/jobs")).json()["jobs"]}
    assert (jobs["healthy"]["state"], jobs["ended"]["state"]) == ("no_data", "ended")
    assert (await client.get("/api/v1/jobs?state=no_data")).json()["jobs"][0]["id"] == "healthy"
    assert "check its agents" in jobs["healthy"]["warnings"][0]


async def test_openapi_describes_every_field_of_the_record(client):
    schemas = (await client.get("/openapi.json")).json()["components"]["schemas"]
    described = schemas["Anomalies"]["properties"]["anomalies"]["items"]["properties"]
    assert described.keys() >= to_dict(anomaly()).keys()
    assert described["ranks"] == {"type": "array", "items": {"type": "integer"}}


async def test_an_outage_makes_a_service_unready_but_not_dead():
    app = new_app(CollectorRegistry(), [lambda: None], [lambda: "Kafka is down"])
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://console")
    assert (await client.get("/healthz")).status_code == 200
    response = await client.get("/readyz")
    assert (response.status_code, response.text) == (503, "Kafka is down\n")
