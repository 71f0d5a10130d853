"""Where a flag's value comes from: the command line, then `RANKWATCH_<FLAG>`, then the TOML file."""

import difflib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from rankwatch._internal.io.text import read_toml
from rankwatch._internal.security.secrets import variable_of
from rankwatch.errors import RankwatchError


def bind(command: Any, name: str, command_names: Collection[str]) -> None:
    """Give each option of a command and its subcommands a variable, and add `--config`."""
    leaves = list(_leaves(command))
    known = {flag for leaf in leaves for flag in _options(leaf)}
    for leaf in leaves:
        for flag, option in _options(leaf).items():
            option.envvar = option.envvar or variable_of(flag)
            option.show_envvar = False
        leaf.params.append(_config_option(_options(leaf), name, known, command_names))


def _leaves(command: Any) -> Iterator[Any]:
    if isinstance(command, TyperGroup):
        for subcommand in command.commands.values():
            yield from _leaves(subcommand)
    else:
        yield command


def _options(command: Any) -> dict[str, TyperOption]:
    return {
        max(option.opts, key=len).lstrip("-"): option
        for option in command.params
        if isinstance(option, TyperOption)
    }


def _config_option(
    options: dict[str, TyperOption], name: str, known: Collection[str], command_names: Collection[str]
) -> Any:
    def apply(context: typer.Context, path: Path | None) -> None:
        if path is None:
            return
        context.default_map = {}
        for key, value in _read_table(path, name, command_names).items():
            flag = key.replace("_", "-")
            if flag not in known:
                raise RankwatchError(f"{path}: `{name}` has no setting `{key}`.{_suggest(flag, known)}")
            if option := options.get(flag):
                several = option.multiple and not isinstance(value, list)
                context.default_map[option.name or flag] = [value] if several else value

    holder = typer.Typer(add_completion=False)

    @holder.command()
    def declare(
        config: Annotated[
            Path | None,
            typer.Option(
                help="A TOML file with a table of flags for each command. "
                "A flag can also be set as RANKWATCH_<FLAG>.",
                metavar="FILE",
                envvar=variable_of("config"),
                show_envvar=False,
                is_eager=True,
                expose_value=False,
                callback=apply,
            ),
        ] = None,
    ) -> None:
        """Typer builds options only from a function's signature."""

    return typer.main.get_command(holder).params[0]


def _read_table(path: Path, name: str, command_names: Collection[str]) -> dict[str, Any]:
    document = read_toml(path, "the settings file")
    for key, table in document.items():
        if not isinstance(table, dict):
            raise RankwatchError(f"{path}: put `{key}` in the table of a command, such as [{name}].")
        if key not in command_names:
            raise RankwatchError(f"{path}: there is no command `{key}`.{_suggest(key, command_names)}")
    return dict(document.get(name, {}))


def _suggest(word: str, choices: Collection[str]) -> str:
    return "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(word, choices, n=1))
