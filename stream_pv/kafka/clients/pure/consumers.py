import logging
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kafka import ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from kafka.errors import (
    KafkaError,
    LogTruncationError,
    OffsetOutOfRangeError,
    TopicAuthorizationFailedError,
)

from stream_pv.kafka.clients.base import Interrupted, Partition, Records
from stream_pv.kafka.clients.faults import (
    CALL_TIMEOUT,
    CLOSE_TIMEOUT,
    Attempt,
    bounded,
    close_quickly,
)
from stream_pv.kafka.clients.members import LOOKUP_TIMEOUT, GroupMember
from stream_pv.kafka.clients.pure.fetching import FetchedRows, Rows
from stream_pv.kafka.clients.pure.library import translated

log = logging.getLogger(__name__)

METADATA_WAIT_MS = 1000


def to_commit(offsets: Mapping[Partition, int]) -> dict[Any, Any]:
    return {TopicPartition(*p): OffsetAndMetadata(offset, "", -1) for p, offset in offsets.items()}


class _Consumer:
    """What a reader and a member have in common."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        consumer._fetcher.PartitionRecords = FetchedRows

    def close(self) -> None:
        close_quickly(lambda: self._consumer.close(timeout_ms=CLOSE_TIMEOUT * 500))

    def _take(self, max_records: int, timeout: float) -> list[Records]:
        if denied := self._consumer._cluster.unauthorized_topics:  # The library only logs these.
            raise TopicAuthorizationFailedError(set(denied))
        # While a partition has rows left, `poll` fetches without it. If the others are idle,
        # the busy one then sits out that fetch's whole wait. So use up the rows first.
        found, _ = self._consumer._fetcher.fetched_records(max_records)
        found = found or self._consumer.poll(timeout * 1000, max_records)
        return [Rows(Partition(*partition), rows) for partition, rows in found.items()]

    def _position(self, partition: Partition) -> int | None:
        """The public `position` may wait for the broker."""
        state = self._consumer._subscription.assignment.get(partition)
        return int(state.position.offset) if state and state.position else None


class PureReader(_Consumer):
    _attempt = Attempt("Read")

    def assign(self, offsets: Mapping[Partition, int]) -> None:
        self._attempt = Attempt("Read", {partition.topic for partition in offsets})
        self._consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            self._consumer.seek(TopicPartition(*partition), offset)

    def poll(self, max_records: int, timeout: float) -> list[Records]:
        with translated(self._attempt):
            return self._take(max_records, timeout)

    def position(self, partition: Partition) -> int | None:
        return self._position(partition)


class _Join(NamedTuple):
    assignment: bytes
    generation: object
    stale_at: float
    """No heartbeat is sent until a poll takes the join up."""


class PureMember(_Consumer, GroupMember, ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self, consumer: Any, group: str, topics: Collection[str], from_end: Collection[Partition]
    ) -> None:
        _Consumer.__init__(self, consumer)
        GroupMember.__init__(self, group, topics, from_end)
        self._join = consumer._coordinator._do_join_and_sync_async
        self._finished_join: _Join | None = None
        consumer._coordinator._do_join_and_sync_async = self._join_once
        consumer.subscribe(list(topics), listener=self)
        with suppress(KafkaError):  # A leader that knows no partitions yet would assign none.
            update = consumer._cluster.request_update()
            consumer._net.run(consumer._manager.wait_for, update, METADATA_WAIT_MS)

    def on_partitions_assigned(self, assigned: Collection[Any]) -> None:
        """Runs on the library's thread, but only while this one waits inside `_fetch`."""
        self._consumer.pause(*assigned)
        for partition in assigned:
            self._consumer.seek(partition, 0)  # Or the library would look for an offset itself.
        self._reassigned((Partition(*p) for p in assigned), self._consumer.group_metadata())

    def on_partitions_revoked(self, revoked: Collection[Any]) -> None:
        self._reassigned((), None)
        self._finished_join = None
        # A join begun over new metadata is otherwise forgotten if it outlasts one poll,
        # which leaves the member with no partitions for good.
        self._consumer._coordinator.request_rejoin()

    async def _join_once(self) -> bytes:
        """The library discards a join that ends between two polls, and can rebalance for ever."""
        coordinator, join = self._consumer._coordinator, self._finished_join
        if join and join.generation is coordinator._generation and time.monotonic() < join.stale_at:
            return join.assignment
        assignment: bytes = await self._join()
        stale_at = time.monotonic() + coordinator.config["session_timeout_ms"] / 2000
        self._finished_join = _Join(assignment, coordinator._generation, stale_at)
        return assignment

    def _fetch(self, max_records: int, timeout: float) -> list[Records]:
        before = self.assignment()
        with translated(self.attempt):
            joined = self._consumer._coordinator.poll(timeout * 1000)
            if self.assignment() is not before:
                return []
            try:
                return self._take(max_records, timeout if joined else 0)
            except OffsetOutOfRangeError as error:
                self._restart(dict.fromkeys(error.args[0]))
            except LogTruncationError as error:
                self._restart(error.divergent_offsets)
        return []

    def _restart(self, known_good: Mapping[Any, Any]) -> None:
        for partition, good in known_good.items():
            log.warning(
                "Offset %s of %s [%s] is out of range: its records are gone. Resuming at %s.",
                self._position(partition),
                *partition,
                good.offset if good else "the beginning",
            )
            if good:
                self._consumer.seek(partition, good.offset)
            else:
                self._consumer.seek_to_beginning(partition)

    def _pause(self, partitions: Collection[Partition]) -> None:
        self._consumer.pause(*(TopicPartition(*partition) for partition in partitions))

    def _resume_at(self, partition: Partition, offset: int) -> None:
        self._consumer.seek(TopicPartition(*partition), offset)
        self._consumer.resume(TopicPartition(*partition))

    def _commit(self, offsets: Mapping[Partition, int]) -> None:
        with translated(self.attempt):
            bounded(lambda: self._consumer.commit(to_commit(offsets), CALL_TIMEOUT * 1000))

    def _look_up(self, edges: Mapping[Partition, int]) -> dict[Partition, int]:
        asked = {TopicPartition(*partition): edge for partition, edge in edges.items()}
        with translated(self.attempt):
            found = self._consumer._fetcher.offsets_by_times(asked, LOOKUP_TIMEOUT * 1000)
        if not all(found.values()):
            raise Interrupted("a partition has no leader")
        return {Partition(*partition): answer.offset for partition, answer in found.items()}

    def _committed(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        asked = [TopicPartition(*partition) for partition in partitions]
        with translated(self.attempt):
            found = self._consumer._coordinator.fetch_committed_offsets(
                asked, LOOKUP_TIMEOUT * 1000
            )
        return {Partition(*partition): answer.offset for partition, answer in found.items()}
