"""Opening kafka-python's connections, and translating its errors."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kafka.errors import (
    KafkaConfigurationError,
    KafkaConnectionError,
    KafkaError,
    KafkaTimeoutError,
    NodeNotReadyError,
    TopicAuthorizationFailedError,
)
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from stream_pv.errors import UserError
from stream_pv.kafka.clients.base import Interrupted
from stream_pv.kafka.clients.faults import Attempt, close_quickly


def fault(attempt: Attempt, error: Exception, topic: str | None = None) -> Exception:
    topics = {topic} if topic else set()
    if isinstance(error, TopicAuthorizationFailedError) and error.args:
        topics = error.args[0] if isinstance(error.args[0], set) else topics
    if isinstance(error, KafkaConnectionError | KafkaTimeoutError | NodeNotReadyError):
        return Interrupted(f"a broker is down or out of reach ({type(error).__name__})")
    # An error that the library did not expect keeps its code only in the text.
    code = re.search(r"\[Error (\d+)\]", str(error))
    return attempt.fault(int(code[1]) if code else None, str(error), topics)


@contextmanager
def translated(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except (KafkaError, OSError) as error:
        raise fault(attempt, error) from None


class _Manager(KafkaConnectionManager):  # type: ignore[misc]
    async def _build_transport(self, *arguments: Any, **options: Any) -> Any:
        """A bare `OSError`, as from a dying broker, would end metadata refreshes for good."""
        try:
            return await super()._build_transport(*arguments, **options)
        except OSError as error:
            raise KafkaConnectionError(error) from None


class _Network(KafkaNetClient):  # type: ignore[misc]
    def __init__(self, **config: Any) -> None:
        selector = NetworkSelector(**config)
        super().__init__(selector, _Manager(selector, **config))
        # The library takes this setting but never hands it to the part that asks for metadata.
        self.cluster.config["allow_auto_create_topics"] = False

    def await_ready(self, node_id: object, timeout_ms: float) -> bool:
        """If this raises over a dead coordinator, the producer drops the request it was for."""
        try:
            return bool(super().await_ready(node_id, timeout_ms))
        except KafkaConnectionError:
            return False


def open_connection(kind: Callable[..., Any], settings: dict[str, Any]) -> Any:
    """Make a consumer, producer or admin client, which waits for the cluster to answer."""
    networks = []

    def network(**config: Any) -> Any:
        networks.append(_Network(**config))
        return networks[-1]

    with translated(Attempt("Describe")):
        try:
            return kind(**settings, kafka_client=network)
        except Exception as error:
            for client in networks:  # Or its thread and sockets would stay.
                close_quickly(client.close)
            if isinstance(error, KafkaConfigurationError | ValueError | TypeError):
                raise UserError(
                    f"kafka-python refused a Kafka property: {error}. Fix or remove it."
                ) from None
            raise
