"""Whole batches go into the library's queue.

Its `send` takes locks and makes a future for each record, and refuses null header values.
"""

import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from kafka import TopicPartition
from kafka.errors import KafkaError
from kafka.partitioner.default import murmur2
from kafka.producer.producer_batch import ProducerBatch
from kafka.record.memory_records import MemoryRecordsBuilder

from stream_pv.kafka.clients.base import Headers, Interrupted, Partition
from stream_pv.kafka.clients.faults import CALL_TIMEOUT, CLOSE_TIMEOUT, close_quickly
from stream_pv.kafka.clients.pure.consumers import to_commit
from stream_pv.kafka.clients.pure.library import fault
from stream_pv.kafka.clients.writers import OrderedWriter, Receipt

Record = tuple[bytes | None, bytes | None, Headers | None]
MAX_QUEUED_BYTES = 32 << 20
RECORD_FORMAT = 2


class PureWriter(OrderedWriter):
    def __init__(self, producer: Any, transactional_id: str | None) -> None:
        super().__init__(transactional_id)
        self._producer = producer
        self._transactions = producer._transaction_manager
        self._queued: list[tuple[Any, Receipt]] = []
        self._queued_bytes = 0
        # The halves of a refused batch would be sent on with nobody watching their fate.
        producer._sender._can_split = lambda *_: False
        if self._transactional:
            try:
                with self._translated():
                    producer.init_transactions()
            except Exception:
                self.close()
                raise

    def close(self) -> None:
        close_quickly(self._abort)
        # The public `close` flushes first, and gives up on closing if that times out.
        self._producer._closed = True
        self._producer._unregister_cleanup()
        self._producer._sender.force_close()

    def _abort(self) -> None:
        if self._in_transaction:
            with suppress(KafkaError, Interrupted):
                self._await(self._transactions.begin_abort(), CLOSE_TIMEOUT)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except KafkaError as error:
            raise fault(self._attempt, self._transactions.last_error or error) from None

    def _send_many(
        self,
        topic: str,
        partition: int | None,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None],
        headers: Sequence[Headers | None],
    ) -> None:
        records = zip(keys, values, headers, strict=True)
        for number, placed in self._place(topic, partition, records).items():
            self._pack(TopicPartition(topic, number), placed)

    def _send(
        self,
        topic: str,
        partition: int | None,
        value: bytes | None,
        key: bytes | None,
        headers: Headers | None,
    ) -> Receipt:
        [(number, placed)] = self._place(topic, partition, [(key, value, headers)]).items()
        return self._pack(TopicPartition(topic, number), placed)

    def _place(
        self, topic: str, partition: int | None, records: Iterable[Record]
    ) -> Mapping[int, Iterable[Record]]:
        count = len(self._producer.partitions_for(topic))
        if partition is not None:
            return {partition: records}
        keyless = random.randrange(count)
        placed = defaultdict(list)
        for record in records:
            key = record[0]
            placed[keyless if key is None else (murmur2(key) & 0x7FFFFFFF) % count].append(record)
        return placed

    def _pack(self, partition: Any, records: Iterable[Record]) -> Receipt:
        """Return the receipt for the first record of the last batch."""
        now = int(time.time() * 1000)
        batch = self._new_batch()
        for key, value, headers in records:
            if batch.append(now, key, value, headers) is None:
                self._enqueue(partition, batch)
                batch = self._new_batch()
                batch.append(now, key, value, headers)
        return self._enqueue(partition, batch) if batch.next_offset() else Receipt()

    def _new_batch(self) -> Any:
        config = self._producer.config
        return MemoryRecordsBuilder(
            RECORD_FORMAT, config["compression_attrs"], config["batch_size"]
        )

    def _enqueue(self, partition: Any, records: Any) -> Receipt:
        self._producer._ensure_valid_record_size(records.size_in_bytes())
        if self._queued_bytes > MAX_QUEUED_BYTES:
            self._flush()
        self._queued_bytes += records.size_in_bytes()
        if self._transactional:
            self._transactions.maybe_add_partition_to_transaction(partition)
        batch, receipt = ProducerBatch(partition, records), Receipt()
        queue = self._producer._accumulator
        with queue._tp_lock(partition):
            queue._batches[partition].append(batch)
            queue._incomplete.add(batch)
        self._producer._sender.wakeup()
        self._queued.append((batch.produce_future, receipt))
        return receipt

    def _flush(self) -> None:
        """The public `flush` only logs what failed."""
        deadline = time.monotonic() + CALL_TIMEOUT
        for outcome, receipt in self._queued:
            if not outcome.wait(max(deadline - time.monotonic(), 0)):
                raise Interrupted("Kafka did not acknowledge records in time")
            receipt.offset, _, error_of_record = outcome.value
            if error_of_record:
                error = self._transactions.last_error or error_of_record(0)
                raise fault(self._attempt, error)
        self._queued.clear()
        self._queued_bytes = 0

    def _begin_transaction(self) -> None:
        self._producer.begin_transaction()

    def _send_offsets(self, offsets: Mapping[Partition, int], identity: object) -> None:
        self._await(self._transactions.send_offsets_to_transaction(to_commit(offsets), identity))

    def _commit_transaction(self) -> None:
        self._await(self._transactions.begin_commit())

    def _await(self, request: Any, timeout: float = CALL_TIMEOUT) -> None:
        """The public transaction calls wait for ever."""
        self._producer._sender.wakeup()
        if not request.wait(timeout * 1000):
            raise Interrupted("the transaction coordinator did not answer in time")
