"""Membership of a consumer group: where each partition starts, and who may commit."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping

from stream_pv.kafka.clients.base import Assignment, Interrupted, Partition, Records
from stream_pv.kafka.clients.faults import Attempt

log = logging.getLogger(__name__)

LOOKUP_TIMEOUT = 2.0
BEGINNING, END = -2, -1  # The timestamps that stand for them in Kafka's protocol.


class GroupMember(ABC):
    """Partitions arrive paused, and are read only once they have been given an offset.

    Both libraries use the eager round-robin assignor, so a group can mix them.
    """

    def __init__(
        self, group: str, topics: Collection[str], from_end: Collection[Partition]
    ) -> None:
        self.attempt = Attempt("Read", topics, group)
        self._from_end = from_end
        self._assignment = Assignment(frozenset(), 0)
        self._identity: object = None
        self._reading: set[Partition] = set()
        self._unplaced: set[Partition] = set()

    def poll(self, max_records: int, timeout: float) -> list[Records]:
        before = self._assignment
        try:
            self._place()
        except Interrupted as reason:
            log.warning(
                "Waiting for the offsets of group %s: %s. If this lasts with the brokers up, "
                "look for a hanging transaction: kafka-transactions.sh find-hanging.",
                self.attempt.group,
                reason,
            )
        try:
            records = self._fetch(max_records, timeout)
        except Interrupted as reason:
            log.warning("Cannot read as group %s: %s", self.attempt.group, reason)
            return []
        return records if self._assignment is before else []

    def assignment(self) -> Assignment:
        return self._assignment

    def position(self, partition: Partition) -> int | None:
        return self._position(partition) if partition in self._reading else None

    def pause(self, partitions: Collection[Partition]) -> None:
        self._pause(self._reading.intersection(partitions))
        self._reading.difference_update(partitions)
        self._unplaced.difference_update(partitions)

    def resume_at(self, partition: Partition, offset: int) -> None:
        if partition not in self._assignment.partitions:
            raise Interrupted(f"{partition} is no longer assigned")
        self._resume_at(partition, offset)
        self._reading.add(partition)
        self._unplaced.discard(partition)

    def rewind(self) -> None:
        reading = set(self._reading)
        self.pause(reading)
        self._unplaced |= reading

    def identity(self, offsets: Mapping[Partition, int]) -> object:
        """The group metadata that came with the assignment, for the broker to fence by.

        The library's current metadata will not do: it may have rejoined since the last poll.
        """
        if self._identity is None or not self._assignment.partitions.issuperset(offsets):
            raise Interrupted("the partitions were reassigned")
        return self._identity

    def commit(self, offsets: Mapping[Partition, int]) -> None:
        """Commit outside a transaction."""
        self.identity(offsets)
        self._commit(offsets)

    def _reassigned(self, partitions: Iterable[Partition], identity: object) -> None:
        """For the library to call during `_fetch`. A revocation has no identity."""
        epoch = self._assignment.epoch + 1
        self._assignment = Assignment(frozenset(partitions), epoch, identity is not None)
        self._identity = identity
        self._reading = set()
        self._unplaced = set(self._assignment.partitions)

    def _place(self) -> None:
        if not self._unplaced:
            return
        offsets = self._committed(self._unplaced)
        if new := self._unplaced - offsets.keys():
            edges = {p: END if p in self._from_end else BEGINNING for p in new}
            offsets |= self._look_up(edges)
            if ends := {p: offsets[p] for p in new if edges[p] == END}:
                self.commit(ends)
        for partition, offset in offsets.items():
            self.resume_at(partition, offset)

    @abstractmethod
    def close(self) -> None: ...
    @abstractmethod
    def _fetch(self, max_records: int, timeout: float) -> list[Records]: ...
    @abstractmethod
    def _position(self, partition: Partition) -> int | None: ...
    @abstractmethod
    def _pause(self, partitions: Collection[Partition]) -> None: ...
    @abstractmethod
    def _resume_at(self, partition: Partition, offset: int) -> None: ...
    @abstractmethod
    def _commit(self, offsets: Mapping[Partition, int]) -> None: ...
    @abstractmethod
    def _look_up(self, edges: Mapping[Partition, int]) -> dict[Partition, int]: ...
    @abstractmethod
    def _committed(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        """Stable offsets only: an open transaction that holds one is waited for."""
