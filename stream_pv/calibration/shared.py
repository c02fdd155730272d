"""The state that every worker shares: a function of the tallies, labels and seeds applied."""

from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.chance import key_of
from stream_pv.calibration.checks import HEAVIEST, LIGHTEST
from stream_pv.calibration.decisions import ACCEPT, RECEIPT, REJECT, Table
from stream_pv.calibration.ledger import Ledger, count_blocks
from stream_pv.calibration.outcomes import (
    FIRED_AT,
    LIVE_STRATA,
    OUTCOME,
    PRESUMED,
    live_outcomes,
    outcomes_of,
    strata_of,
)
from stream_pv.calibration.pool import Pool, Tests
from stream_pv.calibration.rule import Aim, Numbers
from stream_pv.calibration.selection import Selection
from stream_pv.calibration.shelf import Shelf
from stream_pv.calibration.shift import FEWEST_POSITIVES, FEWEST_SCORES, Frame, Template, frame_for
from stream_pv.calibration.track import Track

_MOST_UNCOUNTED = 4096


class Tally(msgspec.Struct, array_like=True):
    """A batch of decisions, summed by block of positions.

    `unseen` holds the receipts of events held back in a stratum that gets no labels.
    """

    count: int
    end: int
    first_block: int
    sums: bytes
    unseen: bytes
    new_segments: dict[str, int]
    shift: float


class Shared:
    """The pools, and what is known of the stream as a whole."""

    def __init__(self, aims: tuple[Aim, Aim], max_segments: int, audited: bool) -> None:
        self.aims, self.max_segments, self.audited = aims, max_segments, audited
        self.overall = Pool(0, aims)
        self.by_name: dict[str, Pool] = {}
        self.by_key: dict[int, Pool] = {}
        self.clock = 0
        self.overflowed = 0
        self.held_out = 0
        self.held_out_scales = [0.0, 0.0]
        self.shift = 0.0
        self.frame: Frame | None = None
        self.ledger = Ledger()
        self.selection = Selection()
        self.biased = False
        self.tailless: set[int] = set()
        """The keys of the segments that are biased on their own."""
        self.shelves = Shelf(), Shelf()
        # These wait until the ledger is next read, since counting is cheaper in bulk.
        self.uncounted_receipts: list[bytearray] = []
        self.uncounted_rows = bytearray()
        self.uncounted_labels = bytearray()

    @property
    def pools(self) -> list[Pool]:
        return [self.overall, *self.by_name.values()]

    @cached_property
    def template(self) -> Template | None:
        negatives, positives = self.overall.tracks
        # Without labels on negatives the usual mix is unknown, and would be taken for a shift.
        stale = self.ledger.frontier - self.ledger.reach[0].max() > max(negatives.stretch, 2000)
        if self.frame is None or self.biased or stale or self.selection.hides_negatives:
            return None
        # Too few scores cannot tell a shift from a change in the mix.
        if len(negatives.sample) < FEWEST_SCORES or len(positives.sample) < FEWEST_POSITIVES:
            return None
        share = self.selection.positive_share()
        if share is None:
            share = positives.seen / max(negatives.seen + positives.seen, 1)
        return Template.of(negatives.quantiles, positives.quantiles, self.frame, share)

    def centred(self, scores: Numbers, shift: float) -> Numbers:
        """The scores with a shift taken out."""
        return self.frame.remove(scores, self.frame.offset(shift)) if self.frame else scores

    def tests_for(self, pool: Pool | None) -> Tests:
        """A segment's own tests, or the whole stream's until it has labels enough."""
        if pool is not None and (tests := pool.cached or pool.tests()).warm:
            return tests
        return self.overall.tests()

    def retarget(self, aims: tuple[Aim, Aim]) -> None:
        self.aims = aims
        for pool in self.pools:
            pool.cached = None
            for track, aim in zip(pool.tracks, aims, strict=True):
                was_warm = track.warm
                track.retarget(aim)
                if was_warm and not track.warm:
                    self.refresh(pool, track)  # The history may hold what the window lacks.

    def admit(self, name: str, events: int) -> Pool | None:
        """Find or make a segment's pool. Past the cap, count its events as overflow."""
        if name not in self.by_name:
            if len(self.by_name) >= self.max_segments:
                self.overflowed += events
                return None
            pool = self.by_name[name] = Pool(key_of(name), self.aims)
            self.by_key[pool.key] = pool
        return self.by_name[name]

    def tally(self, receipts: Table, new_segments: dict[str, int], shift: float) -> Tally:
        if not len(receipts):
            return Tally(0, 0, 0, b"", b"", {}, shift)
        if new_segments and len(self.by_name) >= self.max_segments:
            new_segments = self._without_names(new_segments)
        first, sums = count_blocks(receipts)
        unseen = b""
        if self.selection.presuming or self.tailless:
            strata = strata_of(receipts)
            dark = self.selection.dark[strata] & (strata != ACCEPT)
            keys = np.fromiter(self.tailless, np.uint64)
            dark |= (strata == REJECT) & np.isin(receipts["segment"], keys)
            unseen = receipts.compress(dark).tobytes()
        end = int(receipts["position"][-1]) + 1
        return Tally(len(receipts), end, first, sums.tobytes(), unseen, new_segments, shift)

    def observe(self, tally: Tally) -> None:
        self.count_receipts()
        self.clock, self.shift = max(self.clock + tally.count, tally.end), tally.shift
        for name, events in tally.new_segments.items():
            self.admit(name, events)
        self._count(tally)

    def note(self, receipt: bytearray, shift: float) -> None:
        """Observe one decision."""
        if len(self.uncounted_receipts) >= _MOST_UNCOUNTED:
            self.count_receipts()
        self.uncounted_receipts.append(receipt)
        self.clock += 1
        self.shift = shift

    def record_action(self, receipt: Table, blocked: bool) -> None:
        """Move an observed decision to the stratum of what really happened to it."""
        if receipt["let_through"].item() != blocked:
            return
        buffer: object = receipt.base
        if self.uncounted_receipts and self.uncounted_receipts[-1] is buffer:
            receipt["let_through"] = not blocked
            return
        self.count_receipts()
        self.ledger.add_decided(*count_blocks(receipt), sign=-1.0)
        receipt["let_through"] = not blocked
        self.ledger.add_decided(*count_blocks(receipt))

    def count_receipts(self) -> None:
        if self.uncounted_receipts:
            receipts = np.frombuffer(b"".join(self.uncounted_receipts), RECEIPT)
            self.uncounted_receipts.clear()
            self._count(self.tally(receipts, {}, self.shift))

    def learn(self, row: bytes | bytearray, label: int, segment: int) -> None:
        """Take in one outcome."""
        self.uncounted_rows += row
        self.uncounted_labels.append(label)
        fired = row[FIRED_AT + label]
        self._file(self.overall, label, row, 1, fired)
        if segment and segment in self.by_key:
            self._file(self.by_key[segment], label, row, 1, fired)

    def learn_many(self, rows: Table, labels: NDArray[np.uint8]) -> None:
        """Take in outcomes, cut at each refresh of the whole stream's windows."""
        tracks = self.overall.tracks
        while len(rows):
            ahead = labels[: tracks[0].room + tracks[1].room]
            cut = len(ahead) - 1
            for track in tracks:
                own = np.flatnonzero(ahead == track.label)
                errors = own[rows["fired"][own, track.label]]
                cut = min([cut, *own[track.room - 1 :][:1], *errors[track.patience - 1 :][:1]])
            self._learn_between_refreshes(rows[:cut], labels[:cut])
            self.learn(rows[cut].tobytes(), int(labels[cut]), int(rows["segment"][cut]))
            rows, labels = rows[cut + 1 :], labels[cut + 1 :]

    def fit(self, rows: Table, labels: NDArray[np.uint8]) -> None:
        """Take in held-out outcomes, and use them at once."""
        self.held_out += len(rows)
        # A class's first weights get a mean of 1, or they could outweigh the live labels to come.
        for label in np.unique(labels).tolist():
            own = labels == label
            scale = self.held_out_scales[label] or 1 / float(rows["weight"][own].mean())
            self.held_out_scales[label] = scale
            rows["weight"][own] = (rows["weight"][own] * scale).clip(LIGHTEST, HEAVIEST)
        groups = [(self.overall, np.arange(len(rows)))]
        if self.by_key:
            order = rows["segment"].argsort(kind="stable")
            keys, starts = np.unique(rows["segment"][order], return_index=True)
            by_key = zip(keys.tolist(), np.split(order, starts[1:]), strict=False)
            groups += [(self.by_key[key], own) for key, own in by_key if key in self.by_key]
        for pool, indices in groups:
            for track in pool.tracks:
                if held_out := rows.take(indices[labels[indices] == track.label]).tobytes():
                    if track.rolling is not None:
                        track.rolling.update(held_out)
                    self.refresh(pool, track, held_out)

    def refresh(self, pool: Pool, track: Track, held_out: bytes = b"") -> None:
        self.count_receipts()
        if track.overall:
            self.selection = self.read_selection(self.ledger)
            self.biased = bool(self.selection.dark.any())
            self.uncounted_rows.clear()
            self.uncounted_labels.clear()
        track.refresh(self.ledger, self.selection, self.frame, held_out)
        pool.cached = None
        (self.tailless.add if pool.tracks[0].tailless else self.tailless.discard)(pool.key)
        if track.overall:
            self.__dict__.pop("template", None)
            if self.frame is None and track.rolling is None:
                self.frame = frame_for(pool.tracks[0].sample, pool.tracks[1].sample)

    def read_selection(self, ledger: Ledger) -> Selection:
        """Enter the uncounted labels in a ledger, and read it."""
        if self.uncounted_labels:
            ledger.add_labelled(live_outcomes(self.uncounted_rows), np.array(self.uncounted_labels))
        negatives, positives = self.overall.tracks
        stretch = max(negatives.stretch, positives.stretch if positives.aim.target else 0)
        return self.selection.revised(ledger, stretch, negatives.aim, self.audited)

    def _without_names(self, new_segments: dict[str, int]) -> dict[str, int]:
        """No more will be admitted, so one name can carry the count of them all."""
        refused = {name: n for name, n in new_segments.items() if name not in self.by_name}
        return {next(iter(refused)): sum(refused.values())} if refused else {}

    def _count(self, tally: Tally) -> None:
        self.ledger.advance(self.clock)
        sums = np.frombuffer(tally.sums, "<u4").reshape(-1, LIVE_STRATA, 2)
        self.ledger.add_decided(tally.first_block, sums)
        if tally.unseen:
            self._presume_negative(outcomes_of(np.frombuffer(tally.unseen, RECEIPT)))

    def _presume_negative(self, rows: Table) -> None:
        rows["stratum"] = PRESUMED
        if self.selection.presuming:
            self.overall.tracks[0].presume(rows.tobytes())
        if self.by_key:
            for index, key in enumerate(rows["segment"].tolist()):
                if key in self.by_key:
                    self.by_key[key].tracks[0].presume(rows[index].tobytes())

    def _learn_between_refreshes(self, rows: Table, labels: NDArray[np.uint8]) -> None:
        packed, size = rows.tobytes(), OUTCOME.itemsize
        self.uncounted_rows += packed
        self.uncounted_labels += labels.tobytes()
        for label in (0, 1):
            own = rows.compress(labels == label)
            self._file(
                self.overall, label, own.tobytes(), len(own), int(own["fired"][:, label].sum())
            )
        if self.by_key:
            pools = map(self.by_key.get, rows["segment"].tolist())
            for at, label, pool in zip(
                range(0, len(packed), size), labels.tolist(), pools, strict=True
            ):
                if pool is not None:
                    self._file(
                        pool, label, packed[at : at + size], 1, packed[at + FIRED_AT + label]
                    )

    def _file(
        self, pool: Pool, label: int, rows: bytes | bytearray, count: int, errors: int
    ) -> None:
        track = pool.tracks[label]
        track.pending += rows
        track.room -= count
        track.patience -= errors
        if track.rolling is not None:
            size = track.size
            track.rolling.update(rows)
            if track.size != size or track.aim.confidence:  # its level goes by the weights
                pool.cached = None
        if not track.room or not track.patience:
            self.refresh(pool, track)
