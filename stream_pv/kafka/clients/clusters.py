"""First contact with a cluster, when a failure means a wrong setting and not an outage."""

from abc import ABC, abstractmethod

from stream_pv.errors import UserError
from stream_pv.kafka.clients import faults
from stream_pv.kafka.clients.base import Interrupted, Writer
from stream_pv.kafka.clients.connection import Connection

CONNECT_TIMEOUT = 8.0


class CheckedClient(ABC):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._has_transactions = False
        if reason := self._probe(CONNECT_TIMEOUT):
            raise faults.refusal(connection, reason) or faults.unreachable(connection, reason)

    def writer(self, transactional_id: str | None) -> Writer:
        try:
            writer = self._writer(transactional_id)
        except Interrupted as reason:
            if transactional_id is None or self._has_transactions or self._probe(1.0):
                raise
            raise UserError(
                "The cluster answers, but does not start transactions. Use --delivery "
                "at-least-once or, with fewer than three brokers, lower their "
                f"transaction.state.log.replication.factor and min.isr. ({reason})"
            ) from None
        self._has_transactions |= transactional_id is not None
        return writer

    @abstractmethod
    def _probe(self, timeout: float) -> str | None:
        """Why the cluster cannot be reached, if it cannot. A `faults.refusal` ends the wait."""

    @abstractmethod
    def _writer(self, transactional_id: str | None) -> Writer: ...
