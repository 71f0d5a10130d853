"""A Kafka cluster's address, and how to log in to it."""

import ssl
from dataclasses import dataclass, field
from typing import Any

from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError

from rankwatch._internal.addresses import Address
from rankwatch.errors import RankwatchError

_TIMEOUT_MS = 5000


@dataclass(frozen=True)
class Login:
    """A SASL mechanism, such as SCRAM-SHA-512, with its user."""

    mechanism: str
    user: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Brokers:
    """What every Kafka client needs."""

    servers: tuple[str, ...]
    tls: ssl.SSLContext | None = None
    login: Login | None = None

    @classmethod
    def parse(cls, text: str, tls: ssl.SSLContext | None = None, login: Login | None = None) -> "Brokers":
        """Read the bootstrap servers given with `--kafka`."""
        return cls(tuple(str(Address.parse(part, "--kafka")) for part in text.split(",")), tls, login)

    def __str__(self) -> str:
        return ",".join(self.servers)

    def options(self) -> dict[str, Any]:
        """Return the keywords for one of aiokafka's clients."""
        protocol = "SSL" if self.tls else "PLAINTEXT"
        options = {
            "bootstrap_servers": list(self.servers),
            "ssl_context": self.tls,
            "security_protocol": f"SASL_{protocol}" if self.login else protocol,
        }
        if self.login:
            options["sasl_mechanism"] = self.login.mechanism
            options["sasl_plain_username"] = self.login.user
            options["sasl_plain_password"] = self.login.password
        return options

    async def check_admission(self) -> None:
        """Raise if every server is up but refuses us. aiokafka's clients give no reason for a refusal."""
        options = self.options() | {"request_timeout_ms": _TIMEOUT_MS}
        del options["bootstrap_servers"]
        reason = ""
        for server in self.servers:
            try:
                link = await create_conn(*Address.parse(server, "--kafka"), **options)
            except ssl.SSLCertVerificationError as error:
                reason = f"its certificate is not trusted ({error.verify_message}): check --kafka-ca"
            except (ssl.SSLError, ConnectionResetError, KafkaConnectionError):
                reason = "it hung up: see whether that port needs TLS, a client certificate or SASL"
            except KafkaError as error:
                reason = f"the login failed ({type(error).__name__}): check the user, password and mechanism"
            except OSError:
                return
            else:
                link.close()
                return
        raise RankwatchError(f"Cannot use Kafka at {self}, because {reason}.")
