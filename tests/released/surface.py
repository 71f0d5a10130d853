"""Prints what users may rely on, one fact to a line, so that an addition only adds lines.

HTTP routes are not here: `restart.py` lists them. `buf breaking` holds the protobuf files.
"""

import dataclasses
import enum
import inspect

import typer

from rankwatch import anomalies, client, errors
from rankwatch._internal.kafka import topics
from rankwatch._internal.metrics import CATALOGUE, MEASUREMENTS
from rankwatch_cli import main


def command_lines(path, command):
    yield path
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        if each in arguments:
            names = [f"argument {arguments.index(each)}"]
            form = "one" if each.nargs == 1 else "many"
        else:
            names = [*each.opts, *each.secondary_opts]
            form = "switch" if each.is_flag else "many" if each.multiple else "one"
        for name in names:
            yield f"{path} {name} {form}"
            yield from [f"{path} {name} optional"] * (not each.required)
            yield from [f"{path} {name} variable {each.envvar}"] * bool(each.envvar)
            if isinstance(choices := each.type_descriptor.annotation, enum.EnumType):
                yield from (f"{path} {name} choice {choice.value}" for choice in choices)
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(f"{path} {name}", inner)


def parameter_lines(path, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({'*' if each.kind == each.VAR_POSITIONAL else '**'})"
            continue
        yield f"{path}({each.name})"
        if each.kind != each.KEYWORD_ONLY:
            yield f"{path}({each.name}) position {place}"
        if each.default is not each.empty:
            yield f"{path}({each.name}) default {each.default!r}"


def python_lines(path, value):
    yield path
    if inspect.isfunction(value):
        yield from parameter_lines(path, value)
    if not inspect.isclass(value) or hasattr(value, "DESCRIPTOR"):
        return
    if issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value}" for member in value)
    elif inspect.isfunction(value.__init__):
        yield from parameter_lines(path, value)
    if issubclass(value, Exception):
        yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-2])
    if dataclasses.is_dataclass(value):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
    for base in value.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("rankwatch") else ():
            public = not name.startswith("_") or name in ("__enter__", "__exit__")
            if public and (inspect.isfunction(member) or isinstance(member, property)):
                yield from python_lines(f"{path}.{name}", member)


def lines():
    yield from command_lines("command", typer.main.get_command(main._app))
    for name in main._command_names():
        yield from command_lines(f"command {name}", main._load(name))
    for value in vars(topics).values():
        if isinstance(value, str) and value.startswith("rankwatch.") and "_" not in value:
            yield f"topic {value}"
    for metric in (metric for section in CATALOGUE.values() for metric in section):
        yield f"metric {metric.name} {metric.kind}"
        yield from (f"metric {metric.name} label {label}" for label in metric.labels)
    for measurement in MEASUREMENTS:
        yield from (f"measurement {measurement.name} tag {tag}" for tag in measurement.tags)
    for module in (anomalies, client, errors):
        own = [name for name, value in vars(module).items() if inspect.isclass(value) and name[0] != "_"]
        for name in getattr(module, "__all__", own):
            yield from python_lines(f"python {module.__name__}.{name}", getattr(module, name))


if __name__ == "__main__":
    print("\n".join(sorted(set(lines()))))
