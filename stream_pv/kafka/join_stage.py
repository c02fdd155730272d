"""The second stage: matches labels to events in the join partitions that this worker owns."""

import logging
import math
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stream_pv.engine.outcomes import outcome_table
from stream_pv.join.matcher import Change, Matcher, Step
from stream_pv.join.rows import Rows, concatenate, row_dtype
from stream_pv.join.store import PendingStore, Totals
from stream_pv.kafka.clients.base import (
    Admin,
    Delivery,
    Interrupted,
    Member,
    Partition,
    Reader,
    Records,
)
from stream_pv.kafka.dead_letters import Original
from stream_pv.kafka.inbox import Inbox, source_name
from stream_pv.kafka.settings import Settings
from stream_pv.kafka.transaction import Transaction
from stream_pv.kafka.wire import Unpacker, pack, pieces

log = logging.getLogger(__name__)

DISK_RETRY_SECONDS = 5.0
_UNMATCHED = "No event with this id came within --label-timeout of the label."


class JoinRecord(msgspec.Struct, array_like=True):
    table: bytes = b""
    extras: list[bytes | None] | None = None
    watermark: float = -math.inf
    """It travels in the topic so that it cannot overtake the labels it vouches for."""


class ChangeRecord(msgspec.Struct, array_like=True):
    input_offset: int
    table: bytes
    extras: list[bytes | None] | None
    totals: Totals


@dataclass
class _Owned:
    matcher: Matcher
    restore_until: int | None
    """The changelog's end when the partition was taken over; None once it is reached."""
    watermark_sent: float = -math.inf
    unlogged: list[bytes] = field(default_factory=list)
    logged: list[Delivery] = field(default_factory=list)


class JoinStage:
    def __init__(
        self,
        settings: Settings,
        partitions: int,
        receipt: np.dtype[Any],
        directory: Path,
        admin: Admin,
        reader: Reader,
    ) -> None:
        self._settings, self._partitions, self._directory = settings, partitions, directory
        self._admin, self._reader = admin, reader
        self._dtype = row_dtype(receipt)
        self._unpack_input = Unpacker[JoinRecord](settings.join_topic, JoinRecord)
        self._unpack_change = Unpacker[ChangeRecord](settings.pending_topic, ChangeRecord)
        self._assigned: set[int] = set()
        self._owned: dict[int, _Owned] = {}
        self._needs_restore = False
        self._disk_retry_at = 0.0
        self._disk_fault: str | None = None

    @property
    def restoring(self) -> bool:
        return any(owned.restore_until is not None for owned in self._owned.values())

    @property
    def not_ready(self) -> str | None:
        if self._needs_restore or self.restoring:
            return self._disk_fault or "restoring pending decisions"
        return None

    @property
    def totals(self) -> list[Totals]:
        return [owned.matcher.store.totals for owned in self._owned.values()]

    def accepts(self, partition: Partition) -> bool:
        owned = self._owned.get(partition.number)
        return owned is not None and owned.restore_until is None and not self._needs_restore

    def reassign(self, member: Member) -> None:
        """Drop what is uncommitted, and hold each partition until its store has caught up."""
        topic = self._settings.join_topic
        mine = [p for p in member.assignment().partitions if p.topic == topic]
        member.pause(mine)
        self._assigned = {partition.number for partition in mine}
        for number, owned in list(self._owned.items()):
            if number not in self._assigned or owned.unlogged:
                self._owned.pop(number).matcher.store.close()
        self._needs_restore = True

    def restore_some(self, member: Member) -> None:
        """Read one poll of changelog, so that the group is never kept waiting."""
        if time.monotonic() < self._disk_retry_at:
            return
        with self._disk():
            if self._needs_restore:
                self._start_restore()
            if not self.restoring:
                return
            for records in self._reader.poll(20, 0.02):
                self._restore(self._owned[records.partition.number].matcher, records)
            self._finish_restores(member)

    def route(self, transaction: Transaction) -> None:
        """Send the step's events and labels to the partitions that their ids belong to."""
        if not transaction.for_join:
            return
        rows = concatenate(transaction.for_join)
        homes = rows.table["key"] % self._partitions
        for number in np.flatnonzero(np.bincount(homes.astype(np.intp))).tolist():
            for _, piece in pieces(rows.where(homes == number)):
                self._send(transaction, number, JoinRecord(piece.table.tobytes(), piece.extras))

    def announce(self, watermark: float, transaction: Transaction) -> bool:
        """Tell the owned partitions of a new watermark, and return whether any needed it."""
        behind = [
            (number, owned)
            for number, owned in self._owned.items()
            if owned.watermark_sent < watermark and owned.matcher.is_behind(watermark)
        ]
        for number, owned in behind:
            self._send(transaction, number, JoinRecord(watermark=watermark))
            owned.watermark_sent = watermark
        return bool(behind)

    def match(self, inbox: Inbox, transaction: Transaction) -> None:
        owned = self._owned[inbox.partition.number]
        with self._disk():
            # One record to a step, so that a replay repeats the steps exactly.
            for offset, value in zip(inbox.offsets, inbox.values, strict=True):
                record = self._unpack_input(value, offset)
                step = owned.matcher.step(self._rows(record), record.watermark)
                owned.matcher.store.next_input = offset + 1
                (table, extras), totals = step.change
                owned.unlogged.append(pack(ChangeRecord(offset, table.tobytes(), extras, totals)))
                self._emit(step, inbox.partition, offset, transaction)
                if owned.matcher.is_behind(record.watermark):  # more to expire than one step does
                    self._send(
                        transaction, inbox.partition.number, JoinRecord(watermark=record.watermark)
                    )

    def write_changelog(self, transaction: Transaction) -> None:
        if not self._settings.exactly_once:
            # A restore skips the inputs that the changelog covers, so their outcomes go first.
            transaction.writer.flush()
        topic = self._settings.pending_topic
        for number, owned in self._owned.items():
            owned.logged = [transaction.writer.send(topic, number, v) for v in owned.unlogged]

    def committed(self) -> None:
        with self._disk():
            for owned in self._owned.values():
                if owned.unlogged:
                    first, last = owned.logged[0].offset, owned.logged[-1].offset
                    owned.matcher.store.commit(range(first, last + 1))
                    owned.unlogged, owned.logged = [], []

    def truncate(self) -> None:
        """Delete the records that no restore of an owned partition can need."""
        offsets = {}
        for number, owned in self._owned.items():
            store = owned.matcher.store
            offsets[Partition(self._settings.join_topic, number)] = store.next_input
            offsets[self._changelog(number)] = store.oldest_needed_log_offset()
        if needless := {partition: offset for partition, offset in offsets.items() if offset}:
            self._admin.truncate(needless)

    def close(self) -> None:
        while self._owned:
            self._owned.popitem()[1].matcher.store.close()

    @contextmanager
    def _disk(self) -> Iterator[None]:
        """On a disk fault the join waits, with its input safe in Kafka, and deciding goes on."""
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            self.close()
            self._disk_fault = f"cannot write to {self._settings.state_dir}: {error}"
            self._disk_retry_at = time.monotonic() + DISK_RETRY_SECONDS
            raise Interrupted(f"{self._disk_fault}; labels wait in Kafka") from error

    def _changelog(self, number: int) -> Partition:
        return Partition(self._settings.pending_topic, number)

    def _start_restore(self) -> None:
        changelogs = [self._changelog(number) for number in self._assigned]
        starts, ends = self._admin.start_offsets(changelogs), self._admin.end_offsets(changelogs)
        for changelog in changelogs:
            directory = self._directory / str(changelog.number)
            owned = self._owned.pop(changelog.number, None)
            store = owned.matcher.store if owned else PendingStore(directory, self._dtype)
            if not starts[changelog] <= store.next_log_offset <= ends[changelog]:
                store.close()
                shutil.rmtree(directory)
                store = PendingStore(directory, self._dtype)
                store.next_log_offset = starts[changelog]
            matcher = Matcher(store, self._settings.label_timeout)
            self._owned[changelog.number] = _Owned(matcher, ends[changelog])
        self._read_unrestored()
        self._needs_restore, self._disk_fault = False, None

    def _read_unrestored(self) -> None:
        self._reader.assign(
            {
                self._changelog(number): owned.matcher.store.next_log_offset
                for number, owned in self._owned.items()
                if owned.restore_until is not None
            }
        )

    def _restore(self, matcher: Matcher, records: Records) -> None:
        applied = []
        for offset, value in zip(records.offsets(), records.values(), strict=True):
            record = self._unpack_change(value, offset)
            if record.input_offset >= matcher.store.next_input:  # at-least-once logs some twice
                matcher.restore(Change(self._rows(record), record.totals))
                matcher.store.next_input = record.input_offset + 1
                applied.append(offset)
        if applied:
            matcher.store.commit(range(applied[0], records.next_offset))

    def _finish_restores(self, member: Member) -> None:
        finished = False
        for number, owned in self._owned.items():
            store = owned.matcher.store
            position = self._reader.position(self._changelog(number)) or store.next_log_offset
            if owned.restore_until is not None and position >= owned.restore_until:
                member.resume_at(Partition(self._settings.join_topic, number), store.next_input)
                owned.restore_until, finished = None, True
                log.debug("Join partition %d holds %d pending", number, store.totals.pending)
        if finished:
            self._read_unrestored()

    def _rows(self, record: JoinRecord | ChangeRecord) -> Rows:
        return Rows(np.frombuffer(record.table, self._dtype), record.extras)

    def _send(self, transaction: Transaction, number: int, record: JoinRecord) -> None:
        transaction.writer.send(self._settings.join_topic, number, pack(record))

    def _emit(self, step: Step, source: Partition, offset: int, transaction: Transaction) -> None:
        (matched, features), previous_labels, previous_weights, _ = step.matches
        keys, receipts, labels, weights = (
            matched[c] for c in ("key", "receipt", "label", "weight")
        )
        table = outcome_table(keys, receipts, labels, weights, previous_labels, previous_weights)
        outcomes = Rows(table, features)
        if self._settings.unlabelled_are_negative:
            quiet, features = step.expired.where(step.expired.table["receipt"]["of"]["let_through"])
            negatives = outcome_table(quiet["key"], quiet["receipt"], 0, quiet["weight"])
            outcomes = concatenate([outcomes, Rows(negatives, features)])
        sequence = None
        if not self._settings.exactly_once:
            sequence = (offset << 24) + np.arange(len(outcomes.table))
        transaction.add_outcomes(outcomes, True, source_name(source), sequence)

        for packed in step.unmatched.extras or ():
            record = msgspec.msgpack.decode(packed or b"", type=Original)
            transaction.dead_letter(record, "unmatched_label", _UNMATCHED)
        transaction.activity.unmatched += len(step.unmatched.table)
        transaction.activity.expired += len(step.expired.table)
        transaction.activity.repeats += step.repeats
