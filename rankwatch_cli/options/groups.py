"""Helpers that declare flags, and let a command take a dataclass of flags as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer


def option(text: str, metavar: str | None = None, name: str | None = None, **settings: Any) -> Any:
    """Return a `typer.Option` with this help text. A switch needs `name`, or Typer adds a `--no-` form."""
    return typer.Option(*([name] if name else []), help=text, metavar=metavar, **settings)


def options_in(panel: str) -> Callable[..., Any]:
    """Return an `option` function whose flags appear under this heading in `--help`."""
    return functools.partial(option, rich_help_panel=panel)


def flattened(command: Callable[..., Any]) -> Callable[..., Any]:
    """Return the command with each dataclass parameter replaced by the fields of that dataclass."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {}
    parameters: dict[str, inspect.Parameter] = {}
    for name, parameter in signature.parameters.items():
        members = [parameter]
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            members = list(inspect.signature(groups[name]).parameters.values())
        for member in members:
            parameters.setdefault(member.name, member.replace(kind=member.KEYWORD_ONLY))
    if not groups:
        return command

    @functools.wraps(command)
    def run(**values: Any) -> Any:
        made = {
            name: group(**{field.name: values[field.name] for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        return command(**{name: values[name] for name in signature.parameters if name not in made}, **made)

    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return run
