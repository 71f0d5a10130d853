"""The flags that say which jobs and processes an agent watches."""

from dataclasses import dataclass
from typing import Annotated, Any

from edge_agent.discovery.naming import Watch
from edge_agent.discovery.scope import Scope
from rankwatch_cli.options.groups import options_in

_option = options_in("Which jobs")


def _patterns(text: str) -> Any:
    return _option(f"{text} May be repeated.", "PATTERN")


@dataclass(frozen=True)
class ScopeOptions:
    """`doctor` takes them too, to show what an agent with the same flags leaves out."""

    include_namespace: Annotated[list[str] | None, _patterns("Only these Kubernetes namespaces.")] = None
    exclude_namespace: Annotated[list[str] | None, _patterns("Not these namespaces.")] = None
    include_partition: Annotated[list[str] | None, _patterns("Only these Slurm partitions.")] = None
    exclude_partition: Annotated[list[str] | None, _patterns("Not these partitions.")] = None
    include_user: Annotated[list[str] | None, _patterns("Only these users, by name or number.")] = None
    exclude_user: Annotated[list[str] | None, _patterns("Not these users.")] = None
    watch: Annotated[
        list[str] | None,
        _option(
            "Also watch a process without a framework or GPU: a PID, or a shell pattern for its program or "
            "command line. Put NAME= first to name its job. May be repeated.",
            "PROCESS",
        ),
    ] = None

    def scope(self) -> Scope:
        return Scope(
            include_namespaces=self.include_namespace or (),
            exclude_namespaces=self.exclude_namespace or (),
            include_partitions=self.include_partition or (),
            exclude_partitions=self.exclude_partition or (),
            include_users=self.include_user or (),
            exclude_users=self.exclude_user or (),
            watches=[Watch.parse(text) for text in self.watch or ()],
        )
