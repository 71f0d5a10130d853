"""The parts of a pod's metadata that the agent keeps."""

from typing import NamedTuple

import msgspec

from edge_agent.kubernetes.annotations import Profiling, read_annotations

_JOBSET = "jobset.sigs.k8s.io/jobset-name"
_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io/name"
_LEADER_WORKER_GROUP = "leaderworkerset.sigs.k8s.io/group-index"


class Reference(msgspec.Struct):
    """An entry of `ownerReferences`."""

    kind: str = ""
    name: str = ""
    controller: bool = False


class Metadata(msgspec.Struct, rename="camel"):
    """The fields of an object's `metadata` that are read. The decoder skips all others."""

    uid: str = ""
    namespace: str = ""
    name: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Reference] = []


class KnownPod(NamedTuple):
    """A pod as the API server describes it."""

    namespace: str
    name: str
    # Both are empty for a bare pod.
    owner_kind: str
    owner: str
    profiling: Profiling
    mistakes: tuple[str, ...]


def known_pod(metadata: Metadata) -> KnownPod:
    profiling, mistakes = read_annotations(metadata.annotations, metadata.labels)
    return KnownPod(metadata.namespace, metadata.name, *_owner(metadata), profiling, mistakes)


def _owner(metadata: Metadata) -> tuple[str, str]:
    """Return the topmost owner. It is read from the pod's labels, so the agent needs access only to pods."""
    direct = max(metadata.owner_references, key=lambda each: each.controller, default=Reference())
    labels = metadata.labels
    if direct.kind == "Job" and labels.get(_JOBSET):
        return "JobSet", labels[_JOBSET]
    if direct.kind == "StatefulSet" and labels.get(_LEADER_WORKER_SET) and labels.get(_LEADER_WORKER_GROUP):
        return "LeaderWorkerSet", f"{labels[_LEADER_WORKER_SET]}-{labels[_LEADER_WORKER_GROUP]}"
    if direct.kind == "ReplicaSet" and direct.name.endswith(suffix := f"-{labels.get('pod-template-hash')}"):
        return "Deployment", direct.name.removesuffix(suffix)
    return direct.kind, direct.name
