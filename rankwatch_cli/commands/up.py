"""Run everything on this machine."""

from typing import Annotated

import typer

from ingest_gateway.batches.stores import BatchStore, KafkaStore
from ingest_gateway.server import GrpcPort
from rankwatch._internal.model.thresholds import load_policy
from rankwatch_cli.local_agent import AgentFlags, agent_arguments, keep_agent_running
from rankwatch_cli.options import shared
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.security import ServerOptions
from rankwatch_cli.service import Service, run_service
from rankwatch_cli.wiring.anomaly_response import ResponseOptions, add_response, add_webhook
from rankwatch_cli.wiring.captures import CaptureOptions, add_captures, add_local_relay
from rankwatch_cli.wiring.console import ConsoleOptions, add_console, feed_console
from rankwatch_cli.wiring.gateway import add_gateway, open_port
from rankwatch_cli.wiring.influx import InfluxOptions, add_influx
from rankwatch_cli.wiring.kafka import KafkaOptions, connect
from rankwatch_cli.wiring.model_servers import add_services
from rankwatch_cli.wiring.processor import add_kafka_processor, add_local_processor
from sinks.base import Fanout


def command(
    context: typer.Context,
    *,
    data_dir: shared.DataDir = shared.DEFAULT_DATA_DIR,
    grpc: shared.Grpc = shared.DEFAULT_GRPC,
    http: shared.Http = shared.DEFAULT_HTTP,
    kafka: Annotated[str | None, option("Go through this Kafka and Faust, as a fleet does.", "H:P")] = None,
    thresholds: shared.Thresholds = None,
    no_agent: Annotated[bool, option("Watch nothing on this machine.", name="--no-agent")] = False,
    agent_flags: AgentFlags,
    console_options: ConsoleOptions,
    capture_options: CaptureOptions,
    response_options: ResponseOptions,
    kafka_options: KafkaOptions,
    influx_options: InfluxOptions,
    security: ServerOptions,
) -> None:
    """Run the agent, the gateway, the processor and the console on this machine. It needs no other server."""
    policy = load_policy(thresholds)

    async def assemble(service: Service) -> None:
        history = add_console(service, data_dir, console_options)
        cluster = await connect(service, kafka, kafka_options) if kafka else None
        captures = add_captures(service, data_dir, capture_options, cluster)
        services = await add_services(service, data_dir, influx_options, cluster, captures)
        followers = await add_influx(service, influx_options, cluster or data_dir)
        followers += await add_webhook(service, data_dir, response_options, cluster)
        store: BatchStore
        if cluster:
            feed_console(service, history, cluster, services.gpus)
            await add_kafka_processor(service, cluster, policy)
            add_response(service, data_dir, response_options, history, captures, cluster)
            store = KafkaStore(cluster.producer)
        else:
            sink = Fanout([history, services.gpus, *followers])
            store = processor = await add_local_processor(service, data_dir, sink, policy)
            add_response(service, data_dir, response_options, history, captures, processor)
        port = GrpcPort(service.guard)
        add_gateway(service, port, store, services.spans, add_local_relay(service, port, captures, cluster))
        await open_port(service, port, grpc)
        if not no_agent:
            arguments = [f"--gateway={port.private_target}", f"--data-dir={data_dir}"]
            service.spawn(keep_agent_running(arguments + agent_arguments(context, agent_flags), service.say))

    run_service("up", http, security.guard(), assemble)
