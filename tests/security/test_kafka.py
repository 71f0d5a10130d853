"""A real broker that demands TLS, with SASL on one port and a client certificate on another."""

import os
import string
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization

from rankwatch._internal.kafka import topics
from rankwatch.errors import RankwatchError
from rankwatch_cli.stack.downloads import MAVEN_CENTRAL, fetch, find_java
from rankwatch_cli.wiring.kafka import KafkaOptions, Mechanism
from stream_processors.simulator import simulate
from tests.ingest_gateway.serving import upload
from tests.jobs import free_port, soon, wait_until
from tests.servers import start_up
from tests.stream_processors.live.events import SLOW_RANK, slow_rank_scenario

pytestmark = pytest.mark.live

PASSWORD = "secret-for-kafka"


@pytest.fixture(scope="module")
def broker(tmp_path_factory, pki):
    folder = tmp_path_factory.mktemp("broker")
    ports = {name: free_port() for name in ("sasl", "mutual", "inner", "controller")}
    template = string.Template(Path(__file__).with_name("kafka.properties").read_text())
    (folder / "kafka.properties").write_text(template.substitute(ports, ca=pki.ca, password=PASSWORD))
    key = serialization.load_pem_private_key(pki.server.key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "keystore.pem").write_bytes(key + pki.server.cert.read_bytes())
    jars = os.pathsep.join(map(str, fetch(MAVEN_CENTRAL).kafka_jars))
    java = [find_java(), "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", jars]
    user = f"--add-scram=SCRAM-SHA-512=[name=rankwatch,password={PASSWORD}]"
    formatting = ["kafka.tools.StorageTool", "format", "--standalone", "--cluster-id=secured", user]
    subprocess.run([*java, *formatting, "-c", "kafka.properties"], cwd=folder, check=True)
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*java, "kafka.Kafka", "kafka.properties"], cwd=folder, stdout=output, stderr=output
        ) as server,
    ):
        try:
            wait_until(lambda: "Kafka Server started" in log.read_text() or server.poll(), "Kafka")
            assert server.poll() is None, log.read_text()
            yield SimpleNamespace(**{name: f"127.0.0.1:{port}" for name, port in ports.items()})
        finally:
            server.kill()


async def test_a_straggler_is_found_through_tls_and_sasl(broker, pki, tmp_path):
    flags = ["--no-agent", "--kafka", broker.sasl, "--kafka-ca", pki.ca, "--kafka-user", "rankwatch"]
    with start_up(tmp_path, *flags, RANKWATCH_KAFKA_PASSWORD=PASSWORD) as up:
        await upload(up.grpc, simulate(slow_rank_scenario("secured")))
        found = await soon(lambda: up.api("anomalies", kind="straggler"), "the straggler")
    assert found[0]["ranks"] == [SLOW_RANK]
    assert PASSWORD not in up.log()


async def test_a_wrong_password_is_named_as_the_cause(broker, pki, monkeypatch):
    options = KafkaOptions(kafka_ca=pki.ca, kafka_user="rankwatch", kafka_mechanism=Mechanism.PLAIN)
    monkeypatch.setenv("RANKWATCH_KAFKA_PASSWORD", PASSWORD)
    await options.brokers(broker.sasl).check_admission()
    monkeypatch.setenv("RANKWATCH_KAFKA_PASSWORD", "secret-but-wrong")
    with pytest.raises(RankwatchError, match="password") as refusal:
        await options.brokers(broker.sasl).check_admission()
    assert "secret" not in str(refusal.value)


async def test_only_a_certificate_of_the_authority_gets_in(broker, pki):
    def presenting(pair):
        return KafkaOptions(kafka_ca=pki.ca, kafka_cert=pair.cert, kafka_key=pair.key).brokers(broker.mutual)

    await topics.create_topics(presenting(pki.client))
    lacking = KafkaOptions(kafka_ca=pki.ca), KafkaOptions(kafka_tls=True), KafkaOptions()
    for brokers in presenting(pki.stranger), *(options.brokers(broker.mutual) for options in lacking):
        with pytest.raises(RankwatchError, match="certificate"):
            await brokers.check_admission()
