"""What changed between the requests of two runs."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from profile_analysis.diff.significance import MIN_STEPS, shift, tail_shift
from profile_analysis.export.document import TOP, Document
from profile_analysis.readers.otlp import Requests
from rankwatch._internal.model.columns import Array

# With fewer, p99 is only the slowest request.
_MIN_REQUESTS = 100
# A stage is listed only if its change is at least this share of a request.
_MIN_PART_RATIO = 0.01
VERDICTS = {
    "slower": "requests are slower",
    "faster": "requests are faster",
    "noise": "no change beyond noise",
    "unproven": "too few requests to tell change from noise",
}


@dataclass(frozen=True)
class ServedRequests:
    """The requests of one run."""

    service: str
    request_us: Array
    # Failed requests are not counted, because they are often quick.
    requests_per_s: float
    error_ratio: float
    # Own microseconds in each request, by service and stage.
    stages: dict[tuple[str, str], Array]
    batch_size: float | None

    @classmethod
    def of(cls, requests: Requests) -> "ServedRequests | None":
        if not (served := requests.outermost()):
            return None
        stages: defaultdict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(len(served)))
        for row, (request, nodes) in enumerate(served):
            for node in nodes:
                stages[node.service, node.name][row] += node.own_within_ns(request) / 1e3
        start_ns, end_ns, failed = np.array([(one.start_ns, one.end_ns, one.error) for one, _ in served]).T
        sizes = [node.span.batch_size for _, nodes in served for node in nodes if node.span.batch_size]
        return cls(
            served[0][0].service,
            (end_ns - start_ns) / 1e3,
            (len(served) - failed.sum()) * 1e9 / max(end_ns.max() - start_ns.min(), 1),
            failed.mean(),
            dict(stages),
            float(np.mean(sizes)) if sizes else None,
        )


def request_figures(served: ServedRequests | None) -> Document:
    median_us, p99_us = np.quantile(served.request_us, [0.5, 0.99]) if served else (None, None)
    return {
        "requests": len(served.request_us) if served else 0,
        "request_median_us": median_us,
        "request_p99_us": p99_us,
        "requests_per_s": served and served.requests_per_s,
        "request_error_ratio": served and served.error_ratio,
        "request_batch_size": served and served.batch_size,
    }


def request_change(
    base: ServedRequests,
    new: ServedRequests,
    ratios: dict[str, float | None],
    limit: float | None,
    warnings: list[str],
) -> tuple[str, list[str]]:
    """Return the verdict, and the failures."""
    p99_ratio, rate_ratio = ratios["request_p99_us"] or 0, ratios["requests_per_s"] or 0
    fewest = min(len(base.request_us), len(new.request_us))
    middle = shift(base.request_us, new.request_us)
    moved_with_median = middle.real and middle.change * p99_ratio > 0
    tail_moved = tail_shift(base.request_us, new.request_us) or moved_with_median
    change = p99_ratio if tail_moved else middle.change if middle.real else 0
    verdict = "slower" if change > 0 else "faster" if change else "noise"
    if fewest < MIN_STEPS:
        verdict = "unproven"
    if fewest < _MIN_REQUESTS:
        warnings.append(f"With fewer than {_MIN_REQUESTS} requests on a side, p99 says little: send more.")
    if base.service != new.service:
        warnings.append(f"The requests went to different services: {base.service} and {new.service}.")
    failures = []
    if limit is not None and p99_ratio > limit:
        if tail_moved or verdict == "unproven":
            failures.append(f"p99 of requests is {p99_ratio:.1%} longer.")
        else:
            warnings.append(f"p99 of requests is {p99_ratio:.1%} longer, within its noise: send more.")
    if limit is not None and rate_ratio < -limit:
        # A lower rate alone is no failure: a server that keeps up serves as many requests as it is sent.
        if verdict == "slower" or new.error_ratio - base.error_ratio > limit:
            failures.append(f"It serves {-rate_ratio:.1%} fewer requests a second.")
        else:
            warnings.append("Fewer requests were served, but no more slowly: the load must have been lower.")
    return verdict, failures


def stage_changes(base: ServedRequests, new: ServedRequests) -> list[Document]:
    """Return the stages whose own time in a request changed by more than noise, the largest change first."""
    least_us, rows = _MIN_PART_RATIO * float(np.median(base.request_us)), []
    for key in base.stages | new.stages:
        old, now = (side.stages.get(key, np.zeros(len(side.request_us))) for side in (base, new))
        change_us = float(now.mean() - old.mean())
        if abs(change_us) >= least_us and (shift(old, now).real is not False or tail_shift(old, now)):
            figures = {"base_us": old.mean(), "new_us": now.mean(), "change_us": change_us}
            rows.append({"service": key[0], "name": key[1]} | figures)
    return largest_changes(rows, "change_us")


def largest_changes(rows: list[Document], key: str) -> list[Document]:
    return sorted(rows, key=lambda row: -abs(row[key]))[:TOP]
