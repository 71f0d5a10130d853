"""The `rankwatch` program: it finds the command, runs it, and turns its errors into one line."""

import ast
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence
from importlib import metadata, resources
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from rankwatch.errors import RankwatchError
from rankwatch_cli import commands
from rankwatch_cli.options import settings
from rankwatch_cli.options.groups import flattened, option
from rankwatch_cli.output.terminal import plain

BAD_INPUT = 2

# The pip extra that installs each optional library.
_EXTRAS = {
    "agent": ("capstone", "elftools", "pynvml"),
    "server": ("aiokafka", "fastapi", "faust", "grpc_health", "uvicorn"),
    "analysis": ("jinja2", "opentelemetry", "plotly"),
}
# The extras `agent` and `server` both install these.
_SERVICE_LIBRARIES = ("grpc", "prometheus_client", "psutil")


def _command_names() -> list[str]:
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__))


def _listing(name: str) -> TyperCommand:
    """Return the command's line for `--help`, without importing it: its extra may be missing."""
    source = resources.files(commands).joinpath(f"{name.replace('-', '_')}.py").read_text(encoding="utf-8")
    return TyperCommand(name, help=(ast.get_docstring(ast.parse(source)) or "").partition("\n")[0])


def _load(name: str) -> Any:
    app = command = importlib.import_module(f"{commands.__name__}.{name.replace('-', '_')}").command
    if not isinstance(command, typer.Typer):
        app = typer.Typer(add_completion=False)
        app.command(name)(flattened(command))
    loaded = typer.main.get_command(app)
    loaded.params = [option for option in loaded.params if not (option.name or "").endswith("_completion")]
    settings.bind(loaded, name, _command_names())
    return loaded


class _Commands(TyperGroup):
    """Lists every command, and imports only the one that runs."""

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        self.commands = {name: TyperCommand(name) for name in _command_names()}

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.commands = {name: _listing(name) for name in self.commands}
        super().format_help(ctx, formatter)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in self.commands:
            self.commands[args[0]] = _load(args[0])
        return super().resolve_command(ctx, args)


_app = typer.Typer(cls=_Commands, add_completion=False)


@_app.callback(invoke_without_command=True)
def _program(
    context: typer.Context,
    version: Annotated[bool, option("Print the version.", name="--version")] = False,
) -> None:
    """Find the rank that holds a job back or runs out of memory, and say why."""
    if version:
        print(f"rankwatch {metadata.version('rankwatch')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _extra_with(module: str, command: str) -> str | None:
    library = module.partition(".")[0]
    if library in _SERVICE_LIBRARIES:
        return "agent" if command in ("agent", "capture", "doctor", "probe", "run") else "server"
    return next((extra for extra, libraries in _EXTRAS.items() if library in libraries), None)


def run(arguments: Sequence[str]) -> int:
    try:
        status = typer.main.get_command(_app).main(list(arguments), "rankwatch", standalone_mode=False)
    except RankwatchError as error:
        message = str(error)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        path = context.command_path if context else "rankwatch"
        message = f"{' '.join(error.format_message().split()).rstrip('.')}. See `{path} --help`."
    except ModuleNotFoundError as error:
        extra = _extra_with(error.name or "", arguments[0])
        if extra is None:
            raise
        message = (
            f"`{arguments[0]}` needs {error.name}, which comes with the `{extra}` extra: "
            f"run `pip install '.[{extra}]'` in rankwatch's source folder."
        )
    else:
        return status if isinstance(status, int) else 0
    print(f"rankwatch: {plain(message)}", file=sys.stderr)
    return BAD_INPUT


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Some CI runners have a locale with no µ or ±.
        sys.stdout.reconfigure(errors="replace")
    sys.exit(run(sys.argv[1:]))
