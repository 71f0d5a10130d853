"""Write docs/reference/configuration.md from the real commands: `python -m scripts.write_config_doc`."""

import enum
import typing
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.core import TyperGroup, TyperOption

from rankwatch_cli import main
from rankwatch_cli.options.shared import DEFAULT_DATA_DIR

PAGE = Path(__file__).parent.parent / "docs/reference/configuration.md"

_INTRODUCTION = """\
<!-- Generated from the commands by `python -m scripts.write_config_doc`. -->
# Commands and flags

A flag overrides the variable `RANKWATCH_<FLAG>`, which overrides the TOML file named by `--config` or
`RANKWATCH_CONFIG`. The file has a table for each command, and an unknown key is an error. Files of settings,
thresholds and secrets may be UTF-8, UTF-16 or UTF-32, and up to 1 MiB.

```sh
rankwatch agent --exclude-user ci --exclude-user 'build-*' --spool-mb 512
RANKWATCH_EXCLUDE_USER='ci build-*' RANKWATCH_SPOOL_MB=512 rankwatch agent
```

```toml
[agent]
exclude-user = ["ci", "build-*"]
spool-mb = 512
```

*The data folder* is `/var/lib/rankwatch` for root and `~/.local/state/rankwatch` for others, or `rankwatch`
under `XDG_STATE_HOME` if that is set. [Secrets](../how-to/secure-a-fleet.md#secrets) and
[thresholds](thresholds.md) are set separately.

Commands exit with 0 on success, 1 if a check failed, and 2 for bad input or usage. Services shut down cleanly
on SIGINT or SIGTERM, and exit with 0.
"""


def commands() -> dict[str, Any]:
    """Return each command that can be run, by its words."""

    def leaves(words: str, command: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(command, TyperGroup):
            for name, below in command.commands.items():
                yield from leaves(f"{words} {name}", below)
        else:
            yield words, command

    return dict(leaf for name in main._command_names() for leaf in leaves(name, main._load(name)))


def _default(option: Any) -> str:
    value = option.default
    if option.required:
        return "required"
    if value == DEFAULT_DATA_DIR:
        return "the data folder"
    if value is None or value is False or value in ("", (), []):
        return ""
    return f"`{value:g}`" if isinstance(value, float) else f"`{getattr(value, 'value', value)}`"


def _placeholder(option: Any) -> str:
    annotation = option.type_descriptor.annotation
    kind = next(iter(typing.get_args(annotation)), annotation)
    if isinstance(kind, enum.EnumType):
        return "|".join(each.value for each in kind)
    return "N" if kind in (int, float) else "TEXT"


def _row(parameter: Any) -> str:
    text = parameter.help or ""
    if not isinstance(parameter, TyperOption):
        name = parameter.metavar or parameter.name.upper()
    elif parameter.is_flag:
        name = ", ".join([*parameter.opts, *parameter.secondary_opts])
    else:
        name = f"{max(parameter.opts, key=len)} {parameter.metavar or _placeholder(parameter)}"
    cells = f"`{name}`", _default(parameter), text.replace("<", r"\<").replace("*", r"\*")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def _table(rows: list[str]) -> str:
    return "| Flag | Default | Meaning |\n| --- | --- | --- |\n" + "".join(rows) + "\n" if rows else ""


def render() -> str:
    """Return the page. Flags that several commands take alike are listed once."""
    found = commands()
    takers: dict[str, list[str]] = defaultdict(list)
    for words, command in found.items():
        for parameter in command.params:
            if parameter.name != "config" and not parameter.hidden:
                takers[_row(parameter)].append(words)
    shared: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row, names in takers.items():
        shared[tuple(names)].append(row)
    shared = {names: rows for names, rows in shared.items() if len(names) > 1 and len(rows) > 2}

    def link(names: tuple[str, ...]) -> str:
        first, *others = (row.split("`")[1].split()[0] for row in shared[names])
        return f"[`{first}` and {len(others)} more](#for-{'-'.join(names).replace(' ', '-')})"

    parts = [_INTRODUCTION, "\n## Commands\n\n"]
    listed = {row for rows in shared.values() for row in rows}
    for words, command in found.items():
        summary = " ".join((command.help or "").partition("\n\n")[0].split())
        own = [row for row in map(_row, command.params) if row in takers and row not in listed]
        parts += [f"### `rankwatch {words}`\n\n{summary}\n\n", _table(own)]
        if links := [link(names) for names in shared if words in names]:
            parts.append(f"Also: {', '.join(links)}.\n\n")
    parts.append("## Shared flags\n\n")
    for names, rows in shared.items():
        parts += [f"### For {', '.join(f'`{name}`' for name in names)}\n\n", _table(rows)]
    return "".join(parts).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
