"""Serve a fleet's pages and API."""

from rankwatch_cli.options.security import ServerOptions
from rankwatch_cli.options.shared import DEFAULT_DATA_DIR, DEFAULT_HTTP, DataDir, Http, Kafka
from rankwatch_cli.service import Service, run_service
from rankwatch_cli.wiring.anomaly_response import ResponseOptions, add_response, add_webhook
from rankwatch_cli.wiring.captures import CaptureOptions, add_captures
from rankwatch_cli.wiring.console import ConsoleOptions, add_console, feed_console
from rankwatch_cli.wiring.influx import InfluxOptions
from rankwatch_cli.wiring.kafka import KafkaOptions, connect
from rankwatch_cli.wiring.model_servers import add_services


def command(
    *,
    kafka: Kafka,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    http: Http = DEFAULT_HTTP,
    console_options: ConsoleOptions,
    capture_options: CaptureOptions,
    response_options: ResponseOptions,
    kafka_options: KafkaOptions,
    influx_options: InfluxOptions,
    security: ServerOptions,
) -> None:
    """Serve the pages and the API from the result topics, keep captures, and respond to anomalies."""

    async def assemble(service: Service) -> None:
        history = add_console(service, data_dir, console_options)
        cluster = await connect(service, kafka, kafka_options)
        captures = add_captures(service, data_dir, capture_options, cluster)
        services = await add_services(service, data_dir, influx_options, cluster, captures)
        feed_console(service, history, cluster, services.gpus)
        await add_webhook(service, data_dir, response_options, cluster)
        add_response(service, data_dir, response_options, history, captures, cluster)

    run_service("console", http, security.guard(), assemble)
