"""Administration with a deadline, patient with leaders that are new or on the move."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import TypeVar

from stream_pv.kafka.clients.base import Interrupted, Partition, Topic
from stream_pv.kafka.clients.faults import CALL_TIMEOUT, Attempt, bounded
from stream_pv.kafka.clients.members import BEGINNING, END

T = TypeVar("T")

RETRY_PAUSE = 0.1


class PatientAdmin(ABC):
    def partition_counts(self, topics: Collection[str]) -> dict[str, int]:
        counts = {
            topic: self._retry("Describe", [topic], self._partition_count, topic)
            for topic in topics
        }
        return {topic: count for topic, count in counts.items() if count}

    def config(self, topic: str) -> dict[str, str]:
        return self._retry("DescribeConfigs", [topic], self._config, topic)

    def create(self, name: str, topic: Topic) -> None:
        # Asking first lets an operator create the topic and withhold the Create ACL.
        if not self.partition_counts([name]):
            self._retry("Create", [name], self._create, name, topic)
        self._retry("Describe", [name], self._require_leaders, name)

    def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._edges(partitions, BEGINNING)

    def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._edges(partitions, END)

    def truncate(self, offsets: Mapping[Partition, int]) -> None:
        if offsets:
            self._retry("Delete", {p.topic for p in offsets}, self._truncate, offsets)

    def _edges(self, partitions: Collection[Partition], edge: int) -> dict[Partition, int]:
        if not partitions:
            return {}
        topics = {p.topic for p in partitions}
        return self._retry("Describe", topics, self._look_up, partitions, edge)

    def _require_leaders(self, topic: str) -> None:
        if not (count := self._partition_count(topic)):
            raise Interrupted(f"topic {topic} is not known to every broker yet")
        self._look_up([Partition(topic, number) for number in range(count)], END)

    def _retry(
        self, operation: str, topics: Collection[str], call: Callable[..., T], *arguments: object
    ) -> T:
        deadline = time.monotonic() + CALL_TIMEOUT
        while True:
            try:
                with self._translated(Attempt(operation, topics)):
                    return bounded(lambda: call(*arguments), deadline - time.monotonic())
            except Interrupted:
                if deadline - time.monotonic() < 1:
                    raise
                time.sleep(RETRY_PAUSE)

    @abstractmethod
    def close(self) -> None: ...
    @abstractmethod
    def _translated(self, attempt: Attempt) -> AbstractContextManager[None]: ...
    @abstractmethod
    def _partition_count(self, topic: str) -> int:
        """Zero if there is no such topic."""

    @abstractmethod
    def _config(self, topic: str) -> dict[str, str]: ...
    @abstractmethod
    def _create(self, name: str, topic: Topic) -> None: ...
    @abstractmethod
    def _look_up(self, partitions: Collection[Partition], edge: int) -> dict[Partition, int]: ...
    @abstractmethod
    def _truncate(self, offsets: Mapping[Partition, int]) -> None: ...
