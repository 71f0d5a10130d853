"""Histograms, roles, and whose time is whose in a trace."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from rankwatch._internal.spans.latencies import Latencies
from rankwatch._internal.spans.otlp import from_json
from rankwatch._internal.spans.roles import role_of
from rankwatch._internal.spans.spans import span_groups, traces_document
from rankwatch._internal.spans.trees import arrange, nodes_of, waterfall
from tests.spans import MS, SERVER, Export

SHARES = [0, 0.5, 0.9, 0.99, 1]


def arranged(export):
    return arrange([node for group in export.groups() for node in nodes_of(group)])


def own_ms(export):
    return {node.name: node.own_ns / MS for node in arranged(export)}


@given(st.lists(st.lists(st.integers(1, 10**13), min_size=1), min_size=1))
def test_merged_percentiles_are_within_half_a_percent(parts):
    merged = Latencies()
    for part in parts:
        one = Latencies()
        one.fresh_ns += part
        merged.packed.append(one.pack())
    assert merged.quantiles_s(SHARES) == pytest.approx(
        np.quantile(np.concatenate(parts), SHARES) / 1e9, 0.005
    )


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("model", ["forward", "model.predict", "llm_request", "prefill", "decode", "InferCompute"]),
        ("queue", ["queue", "model_queue", "wait for batch", "scheduler"]),
        ("decode", ["decode_image", "jpeg decode", "parse request", "deserialize"]),
        ("serialize", ["serialize", "json.dumps", "encode response"]),
        ("prepare", ["preprocess", "post-processing", "Tokenize", "prepare_model_input", "detokenize"]),
        ("other", ["auth", "redis GET", "await_me", "sparse lookup"]),
    ],
)
def test_roles_follow_from_names(role, names):
    assert {name: role_of(name) for name in names} == dict.fromkeys(names, role)


def test_a_bare_decode_is_of_the_input_only_before_the_model():
    for stages, role in (({"decode": 5, "forward": 5}, "decode"), ({"prefill": 5, "decode": 5}, "model")):
        export = Export()
        export.request(0, stages)
        assert [node.role for node in arranged(export) if node.name == "decode"] == [role]


def test_own_time_leaves_out_what_children_cover_once():
    export = Export()
    root = export.span("root", 0, 100)
    export.span("left", 10, 40, root)
    right = export.span("right", 30, 40, root)
    export.span("inner", 35, 10, right)
    export.span("afterwards", 90, 500, root)
    assert own_ms(export) == {"root": 30, "left": 40, "right": 30, "inner": 10, "afterwards": 500}
    request, *_, afterwards = arranged(export)
    assert afterwards.own_within_ns(request) == 10 * MS


def test_a_call_on_a_host_with_a_wrong_clock_is_moved_into_its_caller():
    export, far = Export(), {"service": "model", "process": {"host.name": "b"}}
    root = export.span("root", 0, 100, process={"host.name": "a"})
    call = export.span("call", 5000, 80, root, kind=SERVER, **far)
    export.span("forward", 5010, 60, call, **far)
    assert own_ms(export) == {"root": 20, "call": 20, "forward": 60}
    assert [(node.start_ns - export.epoch_ns) / MS for node in arranged(export)] == [0, 10, 20]


def test_requests_enter_at_roots_at_other_services_and_below_a_caller_that_does_not_report():
    export, absent = Export(), Export().span("caller", 0, 1)
    served = export.span("served", 0, 50, absent, kind=SERVER)
    export.span("stage", 0, 10, served)
    export.span("remote", 10, 10, served, service="model")
    export.span("orphan", 60, 5, absent)
    assert {node.name for node in arranged(export) if node.is_request} == {"served", "remote"}


@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 50), st.integers(0, 50), st.booleans()), min_size=1)
)
def test_any_parents_give_each_span_once_with_no_negative_time(spans):
    export = Export()
    first = export.span("first", 0, 1)
    for number, (parent, start, length, remote) in enumerate(spans, 1):
        span = export.span("x", start, length, first, service="ab"[remote], kind=SERVER * remote)
        span.span_id, span.parent_span_id = (number % 7 + 1).to_bytes(8), parent.to_bytes(8)
    nodes = arranged(export)
    assert len(set(nodes)) == len(nodes) == len(spans) + 1
    assert all(0 <= node.own_ns <= node.end_ns - node.start_ns for node in nodes)


def test_a_waterfall_of_a_deep_trace_keeps_its_longest_spans():
    export, parent = Export(), None
    for depth in range(3000):
        parent = export.span("deeper", depth, 2 * (3000 - depth), parent)
    nodes = arranged(export)
    kept = waterfall(parent.trace_id, nodes, nodes[0])
    assert ([row.depth for row in kept.rows], kept.omitted_spans) == (list(range(100)), 2900)


def test_prompts_are_not_kept_and_ids_in_paths_make_no_stages():
    export = Export()
    attributes = {"gen_ai.prompt": "my secret", "http.route": "/x", "tokens": 7, "inference.batch_size": 4}
    export.span("GET /users/1234/a\nb\\", 0, 1, **attributes)
    [span] = export.groups()[0].spans
    assert (span.name, span.batch_size) == ("GET /users/{id}/a b", 4)
    assert dict(span.attributes) == {"http.route": "/x", "tokens": "7", "inference.batch_size": "4"}


def test_the_phases_of_a_vllm_request_are_stages_also_after_an_export():
    export = Export()
    phases = {"in_queue": 0.3, "in_model_prefill": 0.1, "in_model_decode": 0.5}
    export.span("llm_request", 0, 1000, **{f"gen_ai.latency.time_{k}": v for k, v in phases.items()})
    assert own_ms(export) == {"llm_request": 100, "queue": 300, "prefill": 100, "decode": 500}
    [group] = export.groups()
    text = json.dumps(traces_document([(group.trace_id, nodes_of(group))]))
    assert span_groups(from_json(text.encode(), ExportTraceServiceRequest), group.received_utc_ns)[0] == [
        group
    ]
