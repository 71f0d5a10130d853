"""Builds a trace's tree: each span's own time, and the spans where requests enter a service."""

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from rankwatch._internal.spans.roles import ROLES, Role, role_of
from rankwatch.errors import FormatError
from rankwatch.v1.services_pb2 import Span, SpanGroup, SpanOrigin, Waterfall, WaterfallRow

# Values of OpenTelemetry's SpanKind.
SERVER, CONSUMER = 2, 5
# Nobody reads more rows than this. A waterfall over the size limit also loses its attributes.
_MAX_WATERFALL_SPANS = 100
_MAX_WATERFALL_BYTES = 32 << 10
_BARE_DECODE = frozenset(("decode", "decoding", "Decode", "Decoding"))
_START = attrgetter("start_ns")


class Origin(NamedTuple):
    """A hashable `SpanOrigin`. Do not rename it or its fields: a checksum of its `repr` is stored."""

    service: str
    host: str
    pid: int
    jobs: tuple[str, ...]
    instance: str

    @classmethod
    def of(cls, message: SpanOrigin) -> "Origin":
        return cls(message.service, message.host, message.pid, tuple(message.jobs), message.instance)

    def message(self) -> SpanOrigin:
        return SpanOrigin(**self._asdict())


class SpanNode:
    """A span in a tree. `arrange` fills in the fields that depend on its place in the trace."""

    __slots__ = (
        *("span", "origin", "service", "id", "parent_id", "name", "start_ns", "end_ns", "error"),
        *("counted_ns", "depth", "own_ns", "role", "requests", "shift_ns"),
    )

    def __init__(self, span: Span, origin: Origin) -> None:
        self.span, self.origin, self.service = span, origin, origin.service
        self.id, self.parent_id, self.name, self.error = span.id, span.parent_id, span.name, span.error
        self.start_ns, self.end_ns = span.start_utc_ns, span.end_utc_ns
        # The time at which the span is counted: its end, unless that is far from its arrival time.
        self.counted_ns = self.end_ns
        self.depth = -1
        self.own_ns = self.shift_ns = 0
        self.role = ROLES.get(span.role) or role_of(self.name)
        # The request that the span serves in each service on its call path. Its own service comes last.
        self.requests: tuple[SpanNode, ...] = ()

    @property
    def may_be_request(self) -> bool:
        """Whether a request may enter here even if the parent is missing, as when a caller sends none."""
        return not self.parent_id or self.span.remote or self.span.kind in (SERVER, CONSUMER)

    @property
    def is_request(self) -> bool:
        """Whether a request enters its service here."""
        return bool(self.requests) and self.requests[-1] is self

    def own_within_ns(self, request: "SpanNode") -> int:
        """Return the span's own time, without the part that the request did not wait for."""
        overlap_ns = min(self.end_ns, request.end_ns) - max(self.start_ns, request.start_ns)
        return max(0, min(self.own_ns, overlap_ns))


@functools.lru_cache(4096)
def _origin(data: bytes) -> Origin:
    return Origin.of(SpanOrigin.FromString(data))


def nodes_of(group: SpanGroup) -> list[SpanNode]:
    origins = [_origin(origin.SerializeToString()) for origin in group.origins]
    try:
        return [SpanNode(span, origins[span.origin]) for span in group.spans]
    except IndexError as error:
        raise FormatError("a span names no service") from error


def arrange(nodes: Sequence[SpanNode]) -> list[SpanNode]:
    """Return the spans of one trace, each parent before its children. A node can be arranged only once."""
    nodes = sorted(nodes, key=_START)
    ids = {node.id for node in nodes}
    roots: list[SpanNode] = []
    children_of: dict[int, list[SpanNode]] = {}
    for node in nodes:
        (children_of.setdefault(node.parent_id, []) if node.parent_id in ids else roots).append(node)
    ordered: list[SpanNode] = []
    # Spans in a cycle of parents have no root, and come last.
    for root in roots + nodes:
        if root.depth < 0:
            root.depth, root.requests = 0, (root,) if root.may_be_request else ()
            pending = [root]
            while pending:
                ordered.append(node := pending.pop())
                node.own_ns = node.end_ns - node.start_ns
                if node.id in children_of:
                    children = [child for child in children_of.pop(node.id) if child.depth < 0]
                    _attach_children(node, children)
                    pending += reversed(children)
    return ordered


def _attach_children(parent: SpanNode, children: list[SpanNode]) -> None:
    if parent.is_request and not parent.span.role:
        parent.role = Role.REQUEST
    for child in children:
        child.depth, child.requests = parent.depth + 1, parent.requests
        child.shift_ns = parent.shift_ns if child.origin == parent.origin else _skew_ns(parent, child)
        child.start_ns += child.shift_ns
        child.end_ns += child.shift_ns
        if child.service != parent.service or (not parent.requests and child.may_be_request):
            child.requests = (*(one for one in parent.requests if one.service != child.service), child)
        if parent.role is Role.MODEL and child.role is Role.OTHER:
            child.role = Role.MODEL
    children.sort(key=_START)
    reach, model_follows = parent.start_ns, False
    for child in children:
        if (end_ns := min(child.end_ns, parent.end_ns)) > reach:
            parent.own_ns -= end_ns - min(max(child.start_ns, reach), end_ns)
            reach = end_ns
    for child in reversed(children):
        # A `decode` span after the model is the model's own. Before the model, it decodes the input.
        if child.name in _BARE_DECODE and not child.span.role:
            child.role = Role.DECODE if model_follows else child.role
        else:
            model_follows |= child.role is Role.MODEL or child.service != parent.service


def _skew_ns(parent: SpanNode, child: SpanNode) -> int:
    """Return the child's clock correction. A call lies within its caller, unless their clocks differ."""
    here, there = parent.origin.host, child.origin.host
    if here and here == there:
        return parent.shift_ns
    slack_ns = (parent.end_ns - parent.start_ns) - (child.end_ns - child.start_ns)
    fits = parent.start_ns <= child.start_ns and child.end_ns <= parent.end_ns
    awaited = child.span.kind == SERVER or (here and there and child.span.kind != CONSUMER)
    return parent.start_ns + slack_ns // 2 - child.start_ns if awaited and not fits and slack_ns >= 0 else 0


def waterfall(trace_id: bytes, ordered: Sequence[SpanNode], request: SpanNode) -> Waterfall:
    """Return an arranged trace as a message. For a large trace, only the longest spans are kept."""
    longest = set(sorted(ordered, key=lambda node: node.start_ns - node.end_ns)[:_MAX_WATERFALL_SPANS])
    message = Waterfall(
        trace_id=trace_id,
        name=request.name,
        start_utc_ns=request.start_ns,
        duration_s=(request.end_ns - request.start_ns) / 1e9,
        error=request.error,
        omitted_spans=len(ordered) - len(longest),
    )
    origins: dict[Origin, int] = {}
    for node in filter(longest.__contains__, ordered):
        row = WaterfallRow(
            span=node.span,
            depth=node.depth,
            own_s=node.own_ns / 1e9,
            parent_missing=not node.depth and bool(node.parent_id),
            in_request=request in node.requests,
        )
        row.span.origin = origins.setdefault(node.origin, len(origins))
        row.span.start_utc_ns, row.span.end_utc_ns, row.span.role = node.start_ns, node.end_ns, node.role
        message.rows.append(row)
    message.origins.extend(origin.message() for origin in origins)
    if message.ByteSize() > _MAX_WATERFALL_BYTES:
        for row in message.rows:
            row.span.attributes.clear()
    return message
