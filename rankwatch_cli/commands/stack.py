"""Run a local Kafka, InfluxDB and Prometheus."""

from typing import Annotated

import typer

from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import DEFAULT_DATA_DIR, DataDir, Json
from rankwatch_cli.output.terminal import print_json
from rankwatch_cli.stack import downloads
from rankwatch_cli.stack.servers import Stack

command = typer.Typer(help=__doc__, add_completion=False)

MavenUrl = Annotated[str, option("The Maven repository that has Kafka.", "URL")]


@command.command()
def up(
    data_dir: DataDir = DEFAULT_DATA_DIR, as_json: Json = False, maven_url: MavenUrl = downloads.MAVEN_CENTRAL
) -> None:
    """Fetch the servers if need be, start them on free loopback ports, and leave them running."""
    Stack(data_dir).up(maven_url)
    addresses = _show(Stack(data_dir), as_json)
    if not as_json:
        print(f"\nUse them with: rankwatch up --kafka {addresses['kafka']} --influx {addresses['influx']}")


@command.command()
def down(data_dir: DataDir = DEFAULT_DATA_DIR, as_json: Json = False) -> None:
    """Stop the servers, keeping their data."""
    Stack(data_dir).down()
    _show(Stack(data_dir), as_json)


@command.command()
def status(data_dir: DataDir = DEFAULT_DATA_DIR, as_json: Json = False) -> None:
    """Print the servers' addresses. Exit with 1 unless all are running."""
    if not all(_show(Stack(data_dir), as_json).values()):
        raise typer.Exit(1)


@command.command()
def fetch(maven_url: MavenUrl = downloads.MAVEN_CENTRAL) -> None:
    """Only download the servers."""
    programs = downloads.fetch(maven_url)
    _print_rows(kafka=programs.kafka_jars[0].parent, influx=programs.influxd, prometheus=programs.prometheus)


def _show(stack: Stack, as_json: bool) -> dict[str, str | None]:
    addresses = stack.addresses()
    if as_json:
        print_json(addresses)
    else:
        _print_rows(**addresses)
    return addresses


def _print_rows(**rows: object) -> None:
    for name, value in rows.items():
        print(f"{name:<11} {value or 'not running'}")
