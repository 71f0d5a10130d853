"""Derives a job's id, name and labels, in such a way that every node gets the same result."""

import functools
import hashlib
import pwd
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from edge_agent.collector import JobIdentity, Roots
from edge_agent.discovery import commands, procfs, ray
from edge_agent.discovery.kubernetes import Pod, find_pod
from edge_agent.discovery.rank_finder import Worker
from edge_agent.discovery.rendezvous import Rendezvous, rendezvous_of
from edge_agent.discovery.table import read_arguments
from edge_agent.kubernetes.pods import KnownPod

# Two such parts and a suffix fit in a batch's limit for a name.
_MAX_PART_LENGTH = 100
# What Kubernetes appends to tell a Deployment's pods apart.
_REPLICA_SUFFIX_LENGTH = 5
_UNVERIFIED = "unverified"
_SLURM_CGROUP = re.compile(r"/slurm[^\n]*/job_(\d+)")


def digest(*parts: object) -> str:
    """Return a 64-bit hash of the parts, in hexadecimal."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


class Identity(NamedTuple):
    """The job and the pod that a worker belongs to."""

    job: JobIdentity
    # The worker's own labels. The job's labels are in `job`.
    labels: dict[str, str]
    pod: Pod | None


class Identities:
    def __init__(self, roots: Roots, node: str, cluster: str) -> None:
        self._cluster = cluster
        # Agents that share a machine must agree, whatever they call their nodes.
        self.boot_id = procfs.read_text(f"{roots.proc}/sys/kernel/random/boot_id").strip() or node

    def of(self, worker: Worker, pods: Mapping[str, KnownPod] | None) -> Identity:
        """Return a worker's identity. `pods` comes from the API server, and is None without --kubernetes."""
        process, environment = worker.process, worker.environment
        cgroups = procfs.read_text(f"{process.folder}/cgroup")
        pod = find_pod(process.folder, cgroups, environment, pods or {})
        adopted = _SLURM_CGROUP.search(cgroups)
        slurm_job = environment.get("SLURM_JOB_ID") or (adopted[1] if adopted else "")
        rendezvous = rendezvous_of(worker)
        if rendezvous.local:
            here = (self.boot_id, process.network)
            rendezvous = rendezvous._replace(key=rendezvous.key + here)

        user = user_name(process.uid)
        labels = {"cluster": self._cluster, "user": user, "namespace": pod.namespace if pod else ""}
        if slurm_job:
            labels["slurm_job_id"] = slurm_job
            labels["partition"] = environment.get("SLURM_JOB_PARTITION", "")
            labels["account"] = environment.get("SLURM_JOB_ACCOUNT", "")
        if worker.train_run:
            # One Ray cluster runs many jobs, whichever Slurm steps or pods its nodes were started in.
            owner = (pod.namespace, pod.known.owner if pod.known else "") if pod else process.uid
            job_id = digest(self._cluster, owner, rendezvous.key)
            name = f"{(pod and pod.namespace) or user}/{clean(worker.train_run.name)}-{job_id[:6]}"
        elif slurm_job:
            job_id, title = self._in_slurm(worker, rendezvous, slurm_job)
            name = f"{user}/{title}"
            if pod and pod.known:
                # No name in Kubernetes has a colon, so this name cannot collide with another owner's.
                job_id = digest(job_id, pod.namespace, pod.known.owner)
                name = f"{pod.namespace}/{clean(pod.known.owner or 'slurm')[:60]}:{title[-120:]}"
        elif pod:
            job_id, title = self._in_pod(worker, rendezvous, pod)
            name = f"{pod.namespace or user}/{title}"
        else:
            job_id = digest(self._cluster, process.uid, rendezvous.key)
            name = f"{user}/{clean(_program(worker))}-{job_id[:6]}"
        if pod and pods is not None and not pod.known:
            # The API server has not confirmed this pod, so keep its job apart from every confirmed job.
            job_id, name = digest(_UNVERIFIED, job_id), f"{_UNVERIFIED}:{name}"
        own_labels = {"pod": pod.name, "container": pod.container} if pod else {}
        job = JobIdentity(job_id, name, worker.world_size, _clean_labels(labels))
        return Identity(job, _clean_labels(own_labels), pod)

    def _in_slurm(self, worker: Worker, rendezvous: Rendezvous, slurm_job: str) -> tuple[str, str]:
        environment = worker.environment
        # Ignore the id of a Slurm step with one task: a script may start one job as such a step on each node.
        step = "" if environment.get("SLURM_STEP_NUM_TASKS") == "1" else environment.get("SLURM_STEP_ID", "")
        job_id = digest(self._cluster, worker.process.uid, slurm_job, step, rendezvous.key)
        title = clean(environment.get("SLURM_JOB_NAME") or _program(worker))
        suffix = f"{slurm_job}.{step}" if step else slurm_job
        return job_id, f"{title}-{clean(suffix)[:32]}" + (f"-{job_id[:6]}" if rendezvous.local else "")

    def _in_pod(self, worker: Worker, rendezvous: Rendezvous, pod: Pod) -> tuple[str, str]:
        if pod.owner and not rendezvous.single_pod:
            return digest(self._cluster, pod.namespace, pod.owner), clean(pod.owner)
        # A server's replica stays the same job when its container restarts.
        first_process = not worker.launcher and _is_first_in_container(worker)
        key = (pod.uid, pod.container) if first_process else rendezvous.key
        if not pod.known:
            job_id = digest(self._cluster, pod.namespace, key)
            title = clean(((pod.owner or pod.name) if rendezvous.single_pod else "") or _program(worker))
            return job_id, title if first_process and not pod.owner else f"{title}-{job_id[:6]}"
        # A pod can claim any rendezvous, so join only pods that have the same owner in the API server.
        scope = pod.uid if rendezvous.single_pod else pod.known.owner
        job_id = digest(self._cluster, pod.namespace, scope, key)
        if not rendezvous.single_pod:
            return job_id, f"{clean(pod.known.owner or _program(worker))}-{job_id[:6]}"
        if pod.owner and pod.known.owner_kind != "StatefulSet":
            return job_id, clean(pod.owner)
        title = pod.name
        if pod.known.owner_kind == "Deployment":
            title = f"{pod.known.owner}-{pod.name.rpartition('-')[2][-_REPLICA_SUFFIX_LENGTH:]}"
        return job_id, clean(title) if _is_first_in_container(worker) else f"{clean(title)}-{job_id[:6]}"


def _is_first_in_container(worker: Worker) -> bool:
    return procfs.innermost_id(worker.root.folder) == 1


def _program(worker: Worker) -> str:
    root = worker.root
    if named := next((each.named.name for each in (worker.process, root) if each.named), ""):
        return named
    if ray.is_worker(root.arguments):
        return ray.actor_class(root.arguments)
    name = commands.program(root.arguments or read_arguments(root)) or root.stat.name
    return PurePosixPath(name).stem if name.endswith(".py") else name


@functools.lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return clean(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)


def clean(text: str) -> str:
    """Make a job's own text printable and short."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:_MAX_PART_LENGTH])


def _clean_labels(labels: dict[str, str]) -> dict[str, str]:
    return {key: clean(value) for key, value in labels.items() if value}
