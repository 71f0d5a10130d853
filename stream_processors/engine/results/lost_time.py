"""Counts a job's lost GPU time once, and shares it among the incidents that caused it.

Each detector says what its finding would cost alone. But all ranks wait for the slowest, so six slow nodes
cost no more than one. At each moment the job therefore loses what its costliest incident claims. It loses
more only if its steps show that, as when a slow link adds to a slow GPU. The incidents of that moment share
the loss in proportion to their claims.

A published figure is never taken back. So an incident that is found late gets only the part of the past
that no other incident has been charged with.
"""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from stream_processors.engine.support.state_codec import Saved

# Charges are kept to compare with backdated claims. Neighbours that differ by less than this are merged.
_SIMILAR_RATIO = 0.1
_MAX_CHARGES = 32


class Span(Saved):
    """The loss of some GPUs' worth of time, between two moments in job time."""

    start: float
    end: float
    gpus: float


class Account(Saved, kw_only=True):
    """The lost time of one incident."""

    gpu_hours: float = 0.0
    # Not shared out yet: what its detector claims, and what the whole job's steps showed at those times.
    claims: list[Span] = msgspec.field(default_factory=list)
    measured: list[Span] = msgspec.field(default_factory=list)
    # The latest parts of `gpu_hours`.
    charges: list[Span] = msgspec.field(default_factory=list)

    def claim(self, start: float, end: float, gpus: float, measured_gpus: float) -> None:
        if end > start and gpus > 0:
            self.claims.append(Span(start, end, gpus))
            if measured_gpus > gpus:
                self.measured.append(Span(start, end, measured_gpus))

    def charge(self, start: float, end: float, gpus: float) -> None:
        self.gpu_hours += gpus * (end - start) / 3600
        last = self.charges[-1] if self.charges else None
        if last and last.end == start and abs(gpus - last.gpus) <= _SIMILAR_RATIO * last.gpus:
            last.gpus += (gpus - last.gpus) * (end - start) / (end - last.start)
            last.end = end
        else:
            self.charges.append(Span(start, end, gpus))
            del self.charges[:-_MAX_CHARGES]


def settle(accounts: Iterable[Account]) -> None:
    """Turn the claims of one job's incidents into charges. Pass its resolved incidents too."""
    accounts = list(accounts)
    claiming = [account for account in accounts if account.claims]
    if not claiming:
        return
    since = min(account.claims[0].start for account in claiming)
    charges = [span for account in accounts for span in account.charges if span.end > since]
    spans = [*charges, *(span for account in claiming for span in account.claims)]
    edges = np.unique([(span.start, span.end) for span in spans])

    claims = np.array([_between(edges, account.claims) for account in claiming])
    measured = np.max([_between(edges, account.measured) for account in claiming], axis=0)
    charged, claimed = _between(edges, charges), claims.sum(axis=0)
    uncharged = np.clip(np.maximum(measured, claims.max(axis=0)) - charged, 0, claimed)
    shares = claims * (uncharged / np.where(claimed > 0, claimed, 1))
    for account, share in zip(claiming, shares, strict=True):
        for index in np.flatnonzero(share > 0):
            account.charge(float(edges[index]), float(edges[index + 1]), float(share[index]))
        account.claims, account.measured = [], []


def _between(edges: Array, spans: Sequence[Span]) -> Array:
    """Return the sum of the spans between each edge and the next."""
    gpus = np.zeros(len(edges) - 1)
    for span in spans:
        gpus[edges.searchsorted(span.start) : edges.searchsorted(span.end)] += span.gpus
    return gpus
