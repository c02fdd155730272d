"""Create, fill and read topics in tests and benchmarks, without the product's own adapters."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

TIMEOUT = 60
MAX_RECORD_BYTES = 32 << 20


def unique(prefix: str) -> str:
    """A name that no other test on the same broker has."""
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def create(
    bootstrap: str, *names: str, partitions: int = 1, config: Mapping[str, str] | None = None
) -> None:
    """Create topics, and return once every partition has a leader that answers."""
    admin = AdminClient({"bootstrap.servers": bootstrap})
    topics = [NewTopic(name, partitions, config=dict(config or {})) for name in names]
    for created in admin.create_topics(topics).values():
        created.result(TIMEOUT)
    ends = {TopicPartition(t, p): OffsetSpec.latest() for t in names for p in range(partitions)}
    deadline = time.monotonic() + TIMEOUT
    while any(end.exception() for end in admin.list_offsets(ends).values()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"no leader for {names}")
        time.sleep(0.05)


def produce(
    bootstrap: str,
    topic: str,
    values: Iterable[bytes | str | None],
    *,
    keys: Iterable[bytes | str | None] | None = None,
    headers: Iterable[Any] | None = None,
    timestamps: Iterable[int] | None = None,
    partitions: Iterable[int] | None = None,
    compression: str = "none",
) -> None:
    """Write one record for each value. Keys, headers and the rest run parallel to the values."""
    failures: list[KafkaError] = []
    producer = Producer(
        {
            "bootstrap.servers": bootstrap,
            "enable.idempotence": True,
            "partitioner": "murmur2_random",
            "compression.type": compression,
            "message.max.bytes": MAX_RECORD_BYTES,
            "batch.size": 500_000,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: failures.append(error),
        }
    )
    rows = zip(
        values,
        itertools.repeat(None) if keys is None else keys,
        itertools.repeat(None) if headers is None else headers,
        itertools.repeat(0) if timestamps is None else timestamps,
        itertools.repeat(-1) if partitions is None else partitions,
        strict=False,
    )
    for count, (value, key, header, timestamp, partition) in enumerate(rows, 1):
        producer.produce(topic, value, key, partition, timestamp=timestamp, headers=header)
        if count % 50_000 == 0:
            producer.flush(TIMEOUT)
    if producer.flush(TIMEOUT) or failures:
        raise KafkaException(failures[0] if failures else "records were not acknowledged")


def scan(bootstrap: str, topic: str) -> Iterator[Message]:
    """Yield a topic's committed records, up to its end or its first open transaction."""
    consumer = Consumer(
        {
            "bootstrap.servers": bootstrap,
            "group.id": unique("scan"),
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 10,
            "fetch.queue.backoff.ms": 10,
        }
    )
    try:
        metadata = consumer.list_topics(topic, TIMEOUT).topics[topic]
        if metadata.error:
            raise KafkaException(metadata.error)
        unfinished = set(metadata.partitions)
        consumer.assign([TopicPartition(topic, p, OFFSET_BEGINNING) for p in unfinished])
        while unfinished:
            message = consumer.poll(TIMEOUT)
            if message is None:
                raise TimeoutError(f"partitions {unfinished} of {topic} did not end")
            if not (error := message.error()):
                yield message
            elif error.code() == KafkaError._PARTITION_EOF:
                unfinished.discard(message.partition())
            else:
                raise KafkaException(error)
    finally:
        consumer.close()


def read(bootstrap: str, topic: str) -> list[Message]:
    """All that `scan` yields. Use `.value()`, `.key()`, `.headers()`, `.partition()` and so on."""
    return list(scan(bootstrap, topic))
