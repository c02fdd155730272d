"""The worker's loop: read, decide, match, commit."""

import logging
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing

from stream_pv.engine.held_out import HeldOut
from stream_pv.engine.status import Activity
from stream_pv.kafka import topics
from stream_pv.kafka.application import enrol
from stream_pv.kafka.calibration_log import CalibrationLog
from stream_pv.kafka.clients.base import Client, Interrupted, Partition, Writer
from stream_pv.kafka.completeness import Completeness
from stream_pv.kafka.dead_letters import DeadLetters
from stream_pv.kafka.head_start import HeadStart
from stream_pv.kafka.inbox import Inbox, source_name
from stream_pv.kafka.intake import Intake
from stream_pv.kafka.join_stage import JoinStage
from stream_pv.kafka.pace import STEP_SECONDS, Every, Pace
from stream_pv.kafka.settings import Settings
from stream_pv.kafka.state_dir import StateDir
from stream_pv.kafka.transaction import Transaction
from stream_pv.ledger.ledger import Ledger
from stream_pv.vitals import Vitals

log = logging.getLogger(__name__)

_IDLE_POLL_SECONDS = 0.25
_RETRY_SECONDS = 0.5
_BATCH_BYTES = 32 * 2**20


class Stopping(Exception):
    """The worker was asked to stop while it had nothing to commit."""


class Worker:
    def __init__(
        self,
        settings: Settings,
        client: Client,
        ledger: Ledger,
        vitals: Vitals,
        stop: threading.Event,
    ) -> None:
        self._settings, self._client, self._ledger = settings, client, ledger
        self._vitals, self._stop = vitals, stop
        self._intake = Intake(settings, vitals)
        self._completeness = Completeness()
        self._pace, self._head_start = Pace(), HeadStart()
        self._each_second, self._sampling, self._chores = Every(1), Every(1), Every(5)
        self._connections = ExitStack()
        self._writer: Writer | None = None
        self._join: JoinStage | None = None
        self._input_partitions: list[Partition] = []
        self._epoch: int | None = None
        self._interrupted = False
        self._aims = ""

    def run(self, held_out: list[HeldOut]) -> None:
        """Work until told to stop. The step in hand is committed first."""
        with self._connections as stack:
            self._admin = stack.enter_context(closing(self._client.admin()))
            reader = stack.enter_context(closing(self._client.reader(self._settings.app_id)))
            topic = self._settings.calibration_topic
            self._log = CalibrationLog(
                topic, self._admin, reader, self._ledger, self._vitals.ledger_lock
            )
            stack.callback(self._close_writer)
            started = False
            while not self._stop.is_set():
                try:
                    self._vitals.turn()
                    if not started:
                        self._start(held_out)
                        started = True
                    elif self._interrupted:
                        self._recover()
                    else:
                        self._step()
                except Interrupted as error:
                    self._note_interruption(error)
                except Stopping:
                    return

    def _start(self, held_out: list[HeldOut]) -> None:
        settings, stack = self._settings, self._connections
        self._vitals.not_ready = "restoring the calibration"
        founding = enrol(
            settings,
            held_out,
            self._admin,
            self._open_writer(),
            self._log,
            self._ledger,
            self._pulse,
        )
        self._read_partition_counts()
        limit = int(self._admin.config(settings.dead_letter_topic)["max.message.bytes"])
        self._dead_letters = DeadLetters(settings.dead_letter_topic, limit)
        subscribed = settings.input_topics
        if settings.labels_topic is not None:
            subscribed.append(settings.join_topic)
        if settings.labels_topic is not None and self._join is None:
            state = StateDir(settings.state_dir, settings.app_id, founding.uid)
            stack.callback(state.close)
            reader = stack.enter_context(closing(self._client.reader(self._settings.app_id)))
            receipt = self._ledger.engine.receipt_dtype
            self._join = JoinStage(
                settings, founding.join_partitions, receipt, state.path, self._admin, reader
            )
            stack.callback(self._join.close)
        skips = settings.start_from_latest and not self._ledger.engine.position
        from_end = [p for p in self._input_partitions if skips and p.topic == settings.events_topic]
        member = self._client.member(settings.app_id, subscribed, from_end)
        self._member = stack.enter_context(closing(member))
        self._vitals.restored = True
        self._vitals.not_ready = "joining the group"
        self._interrupted = False
        log.info("Deciding %s into %s", settings.events_topic, settings.decisions_topic)

    def _step(self) -> None:
        began = time.monotonic()
        while self._log.follow():
            self._pulse()
        if self._join is not None:
            self._join.restore_some(self._member)
        transaction = Transaction(self._open_writer(), self._vitals.name, self._dead_letters)
        tick = self._each_second.due()
        complete = self._completeness.reached(self._member)

        inboxes, full = self._collect()
        self._log.follow()  # the poll may have waited
        working = time.monotonic()
        for inbox in inboxes:
            self._process(inbox, transaction)
        self._pace.record(sum(len(inbox.values) for inbox in inboxes), time.monotonic() - working)
        announced = False
        if self._join is not None:
            self._join.match(transaction, hurry=not inboxes or self._head_start.holding)
            watermark = self._ledger.watermark(map(source_name, self._input_partitions))
            announced = tick and self._join.announce(watermark, transaction)
        if transaction.offsets or complete or announced:
            self._commit(transaction, complete)
        self._report(inboxes if inboxes and self._sampling.due() else [])

        if self._join is not None:
            topic, decided = self._settings.events_topic, self._ledger.engine.position
            self._head_start.update(self._member, topic, decided, inboxes)
        if self._join is not None and tick:
            self._mark_inputs()
        if self._chores.due():
            self._do_chores()
        if inboxes and not full and not (self._join and self._join.busy):
            self._stop.wait(began + STEP_SECONDS - time.monotonic())

    def _collect(self) -> tuple[list[Inbox], bool]:
        """Poll until the batch is full or nothing more has arrived. Say which."""
        inboxes: dict[Partition, Inbox] = {}
        room, size, wait = self._pace.most_records, 0, _IDLE_POLL_SECONDS
        room_for_events = self._pace.most_events(self._ledger.engine.position)
        if self._join is not None and self._join.busy:
            room, wait = 1 if self._join.swamped else room, 0
        while (limit := min(room, room_for_events)) > 0 and size < _BATCH_BYTES:
            polled = self._member.poll(limit, 0 if inboxes else wait)
            if self._member.assignment().epoch != self._epoch:
                self._start_over(rewind=bool(inboxes or polled))
                return [], False
            if not polled:
                return list(inboxes.values()), False
            for records in polled:
                inbox = inboxes.setdefault(records.partition, Inbox(records.partition))
                values = inbox.add(records)
                room -= len(values)
                if records.partition.topic == self._settings.events_topic:
                    room_for_events -= len(values)
                size += sum(map(len, filter(None, values)))
        return list(inboxes.values()), True

    def _process(self, inbox: Inbox, transaction: Transaction) -> None:
        topic, engine = inbox.partition.topic, self._ledger.engine
        if topic == self._settings.events_topic:
            with self._vitals.ledger_lock:
                self._intake.decide(inbox, engine, self._log.position, transaction)
        elif topic == self._settings.labels_topic:
            self._intake.pass_on_labels(inbox, engine, transaction)
        elif self._join is not None:
            self._join.receive(inbox)
            return  # its offset is committed once it has been matched
        transaction.offsets[inbox.partition] = inbox.next_offset

    def _commit(self, transaction: Transaction, complete: dict[str, float]) -> None:
        writer = transaction.writer
        for progress in transaction.progress(complete):
            self._log.append(writer, progress)
        for outcomes in transaction.outcomes:
            self._log.append(writer, outcomes)
        if self._join is not None:
            self._join.route(transaction)
            self._join.write_changelog(transaction)
        writer.commit(self._member, transaction.offsets)
        self._vitals.add(transaction.activity)
        if self._join is not None:
            self._join.committed()

    def _report(self, sample: list[Inbox]) -> None:
        if (aims := self._ledger.engine.policy.aims) != self._aims:
            log.info("Aiming at %s", aims)
            self._aims = aims
        for inbox in sample:
            if inbox.partition.topic == self._settings.events_topic:
                self._vitals.sample_latency(inbox.timestamps)
        not_ready = None if self._member.assignment().settled else "joining the group"
        if self._join is not None:
            totals = self._join.totals
            self._vitals.set_backlog(sum(t.pending for t in totals), sum(t.waiting for t in totals))
            not_ready = not_ready or self._join.not_ready
        self._vitals.not_ready = not_ready

    def _mark_inputs(self) -> None:
        mine = self._member.assignment().partitions.intersection(self._input_partitions)
        clock = self._ledger.clock
        if unmarked := self._completeness.unmarked(mine, clock, self._ledger.complete):
            self._completeness.mark(clock, self._admin.end_offsets(unmarked))

    def _do_chores(self) -> None:
        settings, mine = self._settings, self._member.assignment().partitions
        self._read_partition_counts()
        roles = {settings.events_topic: "events", settings.labels_topic: "labels"}
        lag: Counter[str] = Counter()
        for partition, end in self._admin.end_offsets(mine).items() if mine else ():
            position = self._member.position(partition)
            if position is not None:
                lag[roles.get(partition.topic, "join")] += max(0, end - position)
        self._vitals.set_lag(dict(lag))
        if waiting := self._completeness.waiting():
            self._completeness.skip_deleted(self._admin.start_offsets(waiting))
        if Partition(settings.events_topic, 0) in mine:  # so exactly one worker does it
            self._log.compact(self._open_writer(), self._ledger.dump)
        if self._join is not None:
            self._join.truncate()

    def _read_partition_counts(self) -> None:
        settings = self._settings
        counts = self._admin.partition_counts([*settings.input_topics, settings.decisions_topic])
        decision_partitions = counts.pop(settings.decisions_topic, 0)
        same = decision_partitions == counts.get(settings.events_topic)
        self._intake.same_partitions = decision_partitions if same else 0
        if len(counts) == len(settings.input_topics):
            self._input_partitions = topics.partitions_of(counts)

    def _start_over(self, rewind: bool) -> None:
        """Forget what was read but not committed."""
        if self._member.assignment().epoch == self._epoch:
            self._head_start.release(self._member)
        self._head_start.forget()
        if rewind:
            self._member.rewind()
        self._epoch = self._member.assignment().epoch
        if self._join is not None:
            self._join.reassign(self._member)

    def _note_interruption(self, error: Interrupted) -> None:
        log.warning("Trying again: %s", error)
        self._vitals.add(Activity(interruptions=1))
        self._vitals.not_ready = str(error)
        self._close_writer()
        self._pace.slow_down()
        if self._interrupted:
            self._stop.wait(_RETRY_SECONDS)
        self._interrupted = True

    def _recover(self) -> None:
        self._member.poll(1, 0)  # stay in the group, however long this takes
        self._start_over(rewind=True)
        self._log.resume(self._pulse)
        self._read_partition_counts()
        self._interrupted = False

    def _pulse(self) -> None:
        self._vitals.turn()
        if self._stop.is_set():
            raise Stopping

    def _open_writer(self) -> Writer:
        if self._writer is None:
            name = f"{self._settings.app_id}-{self._vitals.name}"
            self._writer = self._client.writer(name if self._settings.exactly_once else None)
        return self._writer

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
