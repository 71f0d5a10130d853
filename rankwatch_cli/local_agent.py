"""Runs the agent of `rankwatch up` in a child process, because compiling eBPF can abort a process."""

import asyncio
import contextlib
import ctypes
import dataclasses
import enum
import inspect
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import typer

from rankwatch._internal.security.secrets import variable_of
from rankwatch.errors import RankwatchError
from rankwatch_cli import main
from rankwatch_cli.commands.agent import command as agent_command
from rankwatch_cli.options.groups import flattened
from rankwatch_cli.options.security import ClientOptions, ServerOptions

_PR_SET_PDEATHSIG = 1
_FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 60.0
# The agent flushes its last batches when it is told to stop.
_STOP_TIMEOUT_S = 10.0
_SECURITY_FLAGS = [f.name for group in (ClientOptions, ServerOptions) for f in dataclasses.fields(group)]
# `up` sets these itself, or has flags of these names that mean something else.
_NOT_PASSED_ON = ("gateway", "data_dir", "http", "config", "token", "tokens", *_SECURITY_FLAGS)
_SERVER_SECRETS = ("kafka_password", "influx_password", "influx_token", "webhook_url")

if TYPE_CHECKING:
    AgentFlags = Any
else:
    # The flags of `rankwatch agent` that `up` takes too.
    _flags = inspect.signature(flattened(agent_command)).parameters.values()
    _fields = [(one.name, one.annotation, one.default) for one in _flags if one.name not in _NOT_PASSED_ON]
    AgentFlags = dataclasses.make_dataclass("AgentFlags", _fields)


def agent_arguments(context: typer.Context, flags: AgentFlags) -> list[str]:
    """Return the flags as a command line, leaving out those that the user did not set."""
    arguments = []
    for option in context.command.params:
        name = option.name or ""
        source = context.get_parameter_source(name)
        if not hasattr(flags, name) or source is None or source.name == "DEFAULT":
            continue
        value = context.params[name]
        if isinstance(value, bool):
            arguments += (option.opts if value else option.secondary_opts)[:1]
        else:
            values: Any = value if isinstance(value, list | tuple) else [value]
            words = [each.value if isinstance(each, enum.Enum) else each for each in values]
            arguments += [f"{max(option.opts, key=len)}={word}" for word in words]
    return arguments


async def keep_agent_running(arguments: list[str], say: Callable[[str], None]) -> None:
    """Run `rankwatch agent` until cancelled, starting it again whenever it dies."""
    hidden = {variable_of(flag) for flag in (*_NOT_PASSED_ON, *_SERVER_SECRETS)}
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    pause_s = _FIRST_PAUSE_S
    while True:
        started_s = time.monotonic()
        status = await _run_once(arguments, environment)
        if status == main.BAD_INPUT:
            raise RankwatchError("The agent cannot start. To go on without one, pass --no-agent.")
        if time.monotonic() - started_s > _LONGEST_PAUSE_S:
            pause_s = _FIRST_PAUSE_S
        say(f"the agent ended with status {status}; starting it again in {pause_s:g} s")
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


async def _run_once(arguments: list[str], environment: Mapping[str, str]) -> int:
    # With its own session, the agent gets no Ctrl-C. We stop it while the gateway can still take batches.
    # -P keeps the working folder, where anyone may have put a module, out of `sys.path`.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, str(os.getpid()), *arguments),
        env=environment,
        stdin=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        return await process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _STOP_TIMEOUT_S)
            except TimeoutError:
                process.kill()


if __name__ == "__main__":
    # An agent that outlived a killed `up` would keep its uprobes attached and its spool locked.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() == int(sys.argv[1]):
        sys.exit(main.run(["agent", *sys.argv[2:]]))
