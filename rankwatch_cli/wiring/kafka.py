"""Kafka's flags, and the connection to it."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NamedTuple

from aiokafka import AIOKafkaProducer

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers, Login
from rankwatch._internal.kafka.private_api import producer_check
from rankwatch._internal.security.secrets import Secret
from rankwatch._internal.security.tls import client_context, key_pair
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import options_in
from rankwatch_cli.service import Service


class Mechanism(StrEnum):
    """The SASL mechanisms that take a user and a password."""

    PLAIN = "PLAIN"
    SCRAM_SHA_256 = "SCRAM-SHA-256"
    SCRAM_SHA_512 = "SCRAM-SHA-512"


_option = options_in("Kafka")


@dataclass(frozen=True)
class KafkaOptions:
    kafka_tls: Annotated[bool, _option("Use TLS, trusting the system's authorities.", name="--kafka-tls")] = (
        False
    )
    kafka_ca: Annotated[Path | None, _option("Use TLS, trusting this authority.", "FILE")] = None
    kafka_cert: Annotated[Path | None, _option("Present this PEM certificate.", "FILE")] = None
    kafka_key: Annotated[Path | None, _option("The key of --kafka-cert.", "FILE")] = None
    kafka_user: Annotated[str | None, _option("Log in with SASL as this user.", "NAME")] = None
    kafka_password_file: Annotated[
        Path | None, _option("That user's password, or set RANKWATCH_KAFKA_PASSWORD.", "FILE")
    ] = None
    kafka_mechanism: Annotated[Mechanism, _option("The SASL mechanism.", case_sensitive=False)] = (
        Mechanism.SCRAM_SHA_512
    )

    def brokers(self, servers: str) -> Brokers:
        identity = key_pair("kafka", self.kafka_cert, self.kafka_key)
        encrypted = self.kafka_tls or self.kafka_ca or identity
        tls = client_context(self.kafka_ca, "--kafka-ca", identity) if encrypted else None
        password = Secret("kafka-password", self.kafka_password_file).read()
        if bool(password) != bool(self.kafka_user):
            raise RankwatchError("--kafka-user goes with --kafka-password-file or RANKWATCH_KAFKA_PASSWORD.")
        login = Login(self.kafka_mechanism.value, self.kafka_user, password) if self.kafka_user else None
        return Brokers.parse(servers, tls, login)


class Cluster(NamedTuple):
    """A Kafka cluster that has our topics."""

    brokers: Brokers
    producer: AIOKafkaProducer


async def connect(service: Service, servers: str, options: KafkaOptions) -> Cluster:
    """Connect to Kafka, and create the topics that are missing."""
    brokers = options.brokers(servers)
    await topics.create_topics(brokers)
    producer = await service.parts.enter_async_context(topics.connected(topics.new_producer(brokers)))
    service.liveness.append(producer_check(producer))
    return Cluster(brokers, producer)
