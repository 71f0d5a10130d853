"""Finds a process's pod: from the API server's list, or else from files that the node can see."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from edge_agent.discovery.job_files import read_job_file
from edge_agent.discovery.procfs import read_text
from edge_agent.kubernetes.pods import KnownPod

_UID = r"[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12}"
# kubepods/burstable/pod<uid>/ with cgroupfs, kubepods-burstable-pod<uid>.slice with systemd.
_CGROUP_POD = re.compile(rf"[/-]pod({_UID})")
# The kubelet mounts each container's termination log from a folder named after the container.
_MOUNTED_POD = re.compile(rf"/pods/({_UID})/containers/([a-z0-9-]+)/")
_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_SEARCH_DOMAIN = re.compile(rf"^search\s+({_LABEL})\.svc\.", re.MULTILINE)
_NAMESPACE_FILE = "var/run/secrets/kubernetes.io/serviceaccount/namespace"

# Kubeflow's operators: <job>-<role>-<index>. Its Trainer, through JobSet: <job>-node-0-<index>.
_KUBEFLOW = re.compile(r"(.+)-(?:(?:master|worker|chief|launcher)-\d+|(?:trainer-)?node-\d+-\d+)")
# <jobset>-<replicated job>-<job index>-<pod index>
_JOBSET = re.compile(r"(.+)-[a-z0-9]+-\d+-\d+")
_INDEXED_JOB = re.compile(r"(.+)-\d+")


class Pod(NamedTuple):
    """A process's pod. A field is empty if it is unknown."""

    uid: str
    namespace: str
    name: str
    container: str
    # The training job that made the pod. A Deployment does not count: each replica is a job of its own.
    owner: str
    # Set only if the API server lists the pod.
    known: KnownPod | None = None


def find_pod(
    folder: str, cgroups: str, environment: Mapping[str, str], known: Mapping[str, KnownPod]
) -> Pod | None:
    """Return the pod of the process with that /proc folder and cgroup file, if it is in one."""
    # Use the first match, which the kubelet named. A pod can choose the names of the cgroups below that.
    in_cgroup = _CGROUP_POD.search(cgroups)
    if not in_cgroup and "KUBERNETES_SERVICE_HOST" not in environment:
        return None
    mounted = _MOUNTED_POD.search(read_text(f"{folder}/mountinfo"))
    found = in_cgroup or mounted
    if not found:
        return None
    uid, container = found[1].replace("_", "-"), mounted[2] if mounted else ""
    if pod := known.get(uid):
        return Pod(uid, pod.namespace, pod.name, container, pod.owner if _is_one_job(pod) else "", pod)
    root = f"{folder}/root"
    host = environment.get("HOSTNAME") or read_job_file(root, "etc/hostname").strip()
    host = host if re.fullmatch(r"[a-z0-9.-]+", host) else ""
    name = environment.get("POD_NAME") or host
    owner = _owner(root, host, name, indexed="JOB_COMPLETION_INDEX" in environment)
    return Pod(uid, _namespace(root, environment), name, container, owner)


def _is_one_job(pod: KnownPod) -> bool:
    """Return whether the owner's pods work together, unlike replicas or a pool that runs many jobs."""
    return pod.owner_kind.endswith("Job") or pod.owner_kind in ("JobSet", "StatefulSet", "LeaderWorkerSet")


def _namespace(root: str, environment: Mapping[str, str]) -> str:
    searched = _SEARCH_DOMAIN.search(read_job_file(root, "etc/resolv.conf"))
    candidates = (
        read_job_file(root, _NAMESPACE_FILE).strip(),
        searched[1] if searched else "",
        environment.get("POD_NAMESPACE", ""),
    )
    return next((name for name in candidates if re.fullmatch(_LABEL, name)), "")


def _owner(root: str, host: str, name: str, *, indexed: bool) -> str:
    hosts = read_job_file(root, "etc/hosts")
    if not indexed:
        # On the host's network, the host name is the node's. A name like gpu-worker-3 only looks like a pod.
        match = None if name == host and "(host network)" in hosts else _KUBEFLOW.fullmatch(name)
        return match[1] if match else ""
    # Dashes make a JobSet's name hard to split from the host name. By default it is the pod's subdomain.
    subdomain = re.search(rf"\s{re.escape(host)}\.({_LABEL})\.{_LABEL}\.svc\.", hosts)
    if subdomain and host.startswith(f"{subdomain[1]}-") and _JOBSET.fullmatch(host):
        return subdomain[1]
    match = _KUBEFLOW.fullmatch(host) or _JOBSET.fullmatch(host) or _INDEXED_JOB.fullmatch(host)
    return match[1] if match else ""
