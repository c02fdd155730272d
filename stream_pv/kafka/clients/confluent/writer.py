import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from operator import length_hint
from typing import Any, cast

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from stream_pv.errors import UserError
from stream_pv.kafka.clients.base import Headers, Interrupted, Partition
from stream_pv.kafka.clients.confluent.library import fault, to_list, translated
from stream_pv.kafka.clients.faults import CALL_TIMEOUT, CLOSE_TIMEOUT, bounded, close_quickly
from stream_pv.kafka.clients.writers import OrderedWriter, Receipt

BY_KEY = -1
FLUSH_STEP = 0.1
OnDelivery = Callable[[KafkaError | None, Message], None]


class ConfluentWriter(OrderedWriter):
    def __init__(self, producer: Producer, transactional_id: str | None) -> None:
        super().__init__(transactional_id)
        self._producer = producer
        self._outcomes: dict[KafkaError | None, Message] = {}
        # A lost record fails its transaction. Without one, a callback in C notes each outcome.
        self._note = None if self._transactional else self._outcomes.__setitem__
        if self._transactional:
            with translated(self._attempt):
                bounded(partial(producer.init_transactions, CALL_TIMEOUT))

    def close(self) -> None:
        close_quickly(self._abort)

    def _abort(self) -> None:
        """Dropping the producer closes it. Its `close` would abort again, with no timeout."""
        producer = self._producer
        del self._producer
        producer.purge()
        producer.poll(0)
        if self._in_transaction:
            producer.abort_transaction(CLOSE_TIMEOUT)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as failure:
            self._raise_failure()  # A send after a failure says only that the state is wrong.
            raise fault(self._attempt, failure.args[0]) from None

    def _raise_failure(self) -> None:
        """Raise what has gone wrong in the background, preferring a cause to its echoes."""
        faults = [fault(self._attempt, e, m.topic()) for e, m in self._outcomes.items() if e]
        if self._in_transaction:
            try:
                self._producer.begin_transaction()  # Always refused, and so tells the state.
            except KafkaException as refusal:
                if refusal.args[0].code() != KafkaError._STATE:
                    faults.insert(0, fault(self._attempt, refusal.args[0]))
        if faults:
            raise next((f for f in faults if isinstance(f, UserError)), faults[0]) from None

    def _send_many(
        self,
        topic: str,
        partition: int | None,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None],
        headers: Sequence[Headers | None],
    ) -> None:
        self._produce(topic, partition, values, keys, headers, self._note)

    def _send(
        self,
        topic: str,
        partition: int | None,
        value: bytes | None,
        key: bytes | None,
        headers: Headers | None,
    ) -> Receipt:
        receipt = Receipt()

        def delivered(error: KafkaError | None, message: Message) -> None:
            if error:
                self._outcomes[error] = message
            else:
                receipt.offset = cast(int, message.offset())

        self._produce(topic, partition, [value], [key], [headers], delivered)
        return receipt

    def _produce(
        self,
        topic: str,
        partition: int | None,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None],
        headers: Sequence[Headers | None],
        on_delivery: OnDelivery | None,
    ) -> None:
        produce: Callable[..., None] = self._producer.produce
        number = BY_KEY if partition is None else partition
        while values:
            unsent = iter(values)
            try:
                if any(headers):
                    for value, key, header in zip(unsent, keys, headers, strict=True):
                        produce(topic, value, key, number, on_delivery, headers=list(header or ()))
                else:
                    calls = map(
                        produce, repeat(topic), unsent, keys, repeat(number), repeat(on_delivery)
                    )
                    deque(calls, maxlen=0)
                return
            except BufferError:
                if not len(self._producer):
                    raise fault(self._attempt, KafkaError(KafkaError.MSG_SIZE_TOO_LARGE)) from None
                self._flush()
                refused = len(values) - length_hint(unsent) - 1
                values, keys, headers = values[refused:], keys[refused:], headers[refused:]

    def _flush(self) -> None:
        deadline = time.monotonic() + CALL_TIMEOUT
        # In a failed transaction, records stay queued for good.
        while unacknowledged := self._producer.flush(FLUSH_STEP):
            self._raise_failure()
            if time.monotonic() > deadline:
                raise Interrupted(f"Kafka did not acknowledge {unacknowledged} records in time")
        self._raise_failure()

    def _begin_transaction(self) -> None:
        self._producer.begin_transaction()

    def _send_offsets(self, offsets: Mapping[Partition, int], identity: Any) -> None:
        # With the group's coordinator dead, the library can overrun its timeout without end.
        producer, listed = self._producer, to_list(offsets)
        bounded(lambda: producer.send_offsets_to_transaction(listed, identity, CALL_TIMEOUT))

    def _commit_transaction(self) -> None:
        bounded(partial(self._producer.commit_transaction, CALL_TIMEOUT))
