import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from kafka.net.compat import KafkaNetClient
from kafka.net.sasl.oauth import AbstractTokenProvider

from stream_pv.errors import UserError
from stream_pv.kafka.clients import faults, properties
from stream_pv.kafka.clients.base import Partition
from stream_pv.kafka.clients.clusters import CONNECT_TIMEOUT, CheckedClient
from stream_pv.kafka.clients.connection import Connection
from stream_pv.kafka.clients.pure.admin import PureAdmin
from stream_pv.kafka.clients.pure.consumers import PureMember, PureReader
from stream_pv.kafka.clients.pure.library import open_connection
from stream_pv.kafka.clients.pure.writer import PureWriter

library_log = logging.getLogger("kafka")

KNOWN = (
    KafkaAdminClient.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG | KafkaConsumer.DEFAULT_CONFIG
)
COMMON = properties.COMMON | {
    "bootstrap.timeout.ms": CONNECT_TIMEOUT * 1000,
    "metrics.enabled": False,
}
CONSUMER = properties.CONSUMER | {
    "auto.offset.reset": "none",
    "partition.assignment.strategy": [RoundRobinPartitionAssignor],
}
PRODUCER = properties.PRODUCER | {
    "max.block.ms": faults.CALL_TIMEOUT * 1000,
    # Also the pause before a transaction that finds the previous one still closing.
    "retry.backoff.ms": 10,
}


class TokenFile(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def token(self) -> str:
        return self._connection.oauth_token()


class PureClient(CheckedClient):
    name = "kafka-python"

    def __init__(self, connection: Connection) -> None:
        self._properties = dict(map(_typed, connection.properties.items()))
        super().__init__(connection)

    def admin(self) -> PureAdmin:
        return PureAdmin(open_connection(KafkaAdminClient, self._settings(KafkaAdminClient, {})))

    def reader(self, group: str = "stream-pv") -> PureReader:
        settings = self._settings(KafkaConsumer, CONSUMER) | {"group_instance_id": None}
        return PureReader(open_connection(KafkaConsumer, settings))

    def member(
        self, group: str, topics: Collection[str], from_end: Collection[Partition]
    ) -> PureMember:
        settings = self._settings(KafkaConsumer, CONSUMER | {"group.id": group})
        return PureMember(open_connection(KafkaConsumer, settings), group, topics, from_end)

    def _writer(self, transactional_id: str | None) -> PureWriter:
        defaults = PRODUCER | properties.TRANSACTIONAL | {"transactional.id": transactional_id}
        producer = open_connection(KafkaProducer, self._settings(KafkaProducer, defaults))
        return PureWriter(producer, transactional_id)

    def _probe(self, timeout: float) -> str | None:
        """Connect by hand, because the library's own bootstrap only logs why it failed."""
        try:
            network = KafkaNetClient(**self._settings(KafkaAdminClient, {}))
        except ValueError as error:
            raise faults.unreachable(self._connection, str(error)) from None
        library_log.setLevel(logging.CRITICAL)
        try:
            return self._try_brokers(network, time.monotonic() + timeout)
        finally:
            network.close()
            # Below this level the library logs its settings and requests, secrets included.
            library_log.setLevel(logging.WARNING)

    def _try_brokers(self, network: Any, deadline: float) -> str | None:
        first_reason = None
        while (left := deadline - time.monotonic()) > 0:
            links = [
                network._manager.get_connection(broker.node_id, left * 1000)
                for broker in network.cluster.bootstrap_brokers()
                if not network.connection_delay(broker.node_id)
            ]
            network.poll(timeout_ms=20)
            for link in links:
                if link.init_future.succeeded():
                    return None
                if link.init_future.failed():
                    reason = str(link.init_future.exception)
                    # The library loses the broker's verdict if the hang-up arrives with it.
                    if link.broker_version_data and self._connection.sasl_mechanism:
                        reason = f"authentication failed: {reason}"
                    if faults.refusal(self._connection, reason):
                        return reason
                    first_reason = first_reason or reason
        return first_reason or "no answer"

    def _settings(self, kind: Any, defaults: Mapping[str, object]) -> dict[str, Any]:
        connection = self._connection
        security = {
            "bootstrap_servers": connection.bootstrap_servers,
            "security_protocol": connection.security_protocol,
            "ssl_cafile": connection.ssl_ca_file,
            "ssl_certfile": connection.ssl_cert_file,
            "ssl_keyfile": connection.ssl_key_file,
            "ssl_password": connection.ssl_key_password,
            "sasl_mechanism": connection.sasl_mechanism,
            "sasl_plain_username": connection.sasl_username,
            "sasl_plain_password": connection.sasl_password,
            "sasl_oauth_token_provider": TokenFile(connection),
        }
        settings = {name.replace(".", "_"): v for name, v in {**COMMON, **defaults}.items()}
        settings |= self._properties | {name: v for name, v in security.items() if v}
        return {name: value for name, value in settings.items() if name in kind.DEFAULT_CONFIG}


def _typed(item: tuple[str, object]) -> tuple[str, object]:
    """A property as the library names it, with the type it expects."""
    dotted, text = item[0], str(item[1])
    name = dotted.replace(".", "_")
    if name not in KNOWN or name == "kafka_client":
        raise UserError(f"kafka-python has no Kafka property {dotted}. Fix or remove it.")
    if isinstance(KNOWN[name], bool):
        if text.lower() not in ("true", "false"):
            raise UserError(f"The Kafka property {dotted} must be true or false.")
        return name, text.lower() == "true"
    if isinstance(KNOWN[name], int | float) or name.endswith("_bytes"):
        if not text.isdecimal():
            raise UserError(f"The Kafka property {dotted} must be a whole number.")
        return name, int(text)
    return name, None if (name, text) == ("compression_type", "none") else text
