"""Which jobs the agent watches."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from edge_agent.collector import Rank
from edge_agent.discovery.naming import Watch


@dataclass(frozen=True)
class Scope:
    """Shell patterns. A job must match each include list that is given, and no exclude list."""

    include_namespaces: Collection[str] = ()
    exclude_namespaces: Collection[str] = ()
    include_partitions: Collection[str] = ()
    exclude_partitions: Collection[str] = ()
    # Names or numbers.
    include_users: Collection[str] = ()
    exclude_users: Collection[str] = ()

    # Processes to watch although they have no framework or GPU. The lists above apply to them too.
    watches: Collection[Watch] = ()

    def excluding_flag(self, rank: Rank) -> str:
        """Return the flag that leaves the rank out, or an empty string."""
        labels = rank.job.labels
        for kind, names, included, excluded in (
            ("namespace", [labels.get("namespace")], self.include_namespaces, self.exclude_namespaces),
            ("partition", [labels.get("partition")], self.include_partitions, self.exclude_partitions),
            ("user", [labels.get("user"), str(rank.uid)], self.include_users, self.exclude_users),
        ):
            if included and not _matches(names, included):
                return f"--include-{kind}"
            if _matches(names, excluded):
                return f"--exclude-{kind}"
        return ""


def _matches(names: list[str | None], patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names if name)
