"""Stack dumps on a terminal, grouped across ranks. `capture` uses this without the `analysis` extra."""

from pathlib import Path

from rich.console import Console
from rich.text import Text

from profile_analysis.cross_rank.stack_groups import StackGroup, conclusion, group_dumps, in_reading_order
from profile_analysis.model.frames import brief, is_user_code
from profile_analysis.readers.py_spy import read_json_dump
from rankwatch_cli.output.terminal import plain

_MAX_GROUPS = 16
# The innermost frames say what a stack waits for, and the user's own say why.
_INNER_FRAMES, _MAX_FRAMES = 5, 15


def print_dump(console: Console, folder: Path) -> None:
    console.print()
    print_groups(console, group_dumps(map(read_json_dump, sorted(folder.glob("*/stacks.json")))))


def print_groups(console: Console, groups: list[StackGroup]) -> None:
    """Print each group of ranks with its stack. Groups that differ from the rest come first."""
    for group, stands_apart in in_reading_order(groups)[:_MAX_GROUPS]:
        console.print(Text(plain(group.sentence()), "bold yellow" if stands_apart else "bold"))
        shown = [f for row, f in enumerate(group.position.deepest) if row < _INNER_FRAMES or is_user_code(f)]
        for frame in shown[:_MAX_FRAMES]:
            console.print(Text(plain(f"   {brief(frame)}"), "" if is_user_code(frame) else "dim"))
        console.print()
    if len(groups) > _MAX_GROUPS:
        console.print(f"`rankwatch analyze --json` has all {len(groups):,} groups.")
    if groups:
        console.print(Text(plain(conclusion(groups)) + "\n"))
