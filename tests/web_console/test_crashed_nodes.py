import pytest

from rankwatch.anomalies import Anomaly
from web_console.bad_nodes.ranking import rank_nodes


@pytest.mark.parametrize(
    ("cause", "xid", "nodes"),
    [
        ("xid", 79, ["gpu-02"]),
        ("ecc", 0, ["gpu-02"]),
        ("xid", 31, []),
        ("exception", 0, []),
        ("signal", 0, []),
        ("oom_killer", 0, []),
    ],
)
def test_a_crash_counts_against_a_node_only_with_evidence_of_its_hardware(cause, xid, nodes):
    record = Anomaly(id="a", kind="crash", cause=cause, job_id="j", ranks=[3], nodes=["gpu-02"])
    record.evidence["xid"] = xid
    assert [node.name for node in rank_nodes([record])] == nodes
