"""Which jobs the agent watches."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from edge_agent.collector import Rank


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

    def includes(self, rank: Rank) -> bool:
        labels = rank.job.labels
        rules = (
            ([labels.get("namespace")], self.include_namespaces, self.exclude_namespaces),
            ([labels.get("partition")], self.include_partitions, self.exclude_partitions),
            ([labels.get("user"), str(rank.uid)], self.include_users, self.exclude_users),
        )
        return all(
            (not included or _matches(names, included)) and not _matches(names, excluded)
            for names, included, excluded in rules
        )


def _matches(names: list[str | None], patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names if name)
