"""Applies a value's rule to a whole column, at the speed of a library call.

Each shortcut here accepts only what its rule would accept, and leaves the rest to the rule.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import repeat
from operator import sub
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_pv.records import limits, values
from stream_pv.records.refusals import BadValue, Refusal, Refusals

T = TypeVar("T")
_EPOCH = datetime(1970, 1, 1)


class Column:
    """The values of one field as they were sent. Those that break a rule go to `refusals`."""

    def __init__(self, sent: Sequence[Any], reason: str, refusals: Refusals) -> None:
        self._sent = sent
        self._reason = reason
        self._refusals = refusals

    def each(
        self, rule: Callable[[Any], T], filler: T, indices: Iterable[int] | None = None
    ) -> list[T]:
        """Apply the rule value by value. A refused value leaves the filler in its place."""
        sent = self._sent
        results = []
        for index in range(len(sent)) if indices is None else indices:
            try:
                results.append(rule(sent[index]))
            except BadValue as error:
                results.append(filler)
                self._refusals.setdefault(index, Refusal(index, self._reason, str(error)))
        return results

    def codes(self, rule: Callable[[Any], int]) -> NDArray[np.int8]:
        """For labels and actions: a few distinct values, each with a code from -1 to 1."""
        as_bytes = bytearray(self._repeated(lambda value: rule(value) & 0xFF, 0))
        return np.frombuffer(as_bytes, np.int8)

    def names(self, rule: Callable[[Any], str | None]) -> list[str | None]:
        if bool in map(type, self._sent):  # A dict takes true and 1 for one key.
            return self.each(rule, None)
        return self._repeated(rule, None)

    def numbers(self, rule: values.NumberRule) -> NDArray[np.float64]:
        numbers = self._plain_numbers()
        if numbers is None:
            return np.array(self.each(rule, math.nan))
        return self._settle(numbers, rule, rule)

    def times(self) -> NDArray[np.float64]:
        numbers = self._plain_numbers()
        if numbers is None:
            return np.array(self._iso_times() or self.each(values.read_time, math.nan))
        units = 1000.0 ** np.searchsorted(values.EPOCH_UNIT_BOUNDS, abs(numbers), side="right")
        return self._settle(numbers, values.read_epoch, values.read_time) / units

    def ids(self) -> list[Any]:
        """None stands for an absent id."""
        sent = self._sent
        try:
            plain = (
                values.is_unicode("".join(sent))
                and max(map(len, sent), default=0) <= limits.MAX_ID_LENGTH
                and all(map(str.strip, sent))
            )
        except TypeError:
            plain = set(map(type, sent)) == {int} and max(map(abs, sent)) < values.ID_NUMBER_BOUND
        return list(sent) if plain else self.each(values.read_id, None)

    def _repeated(self, rule: Callable[[Any], T], filler: T) -> list[T]:
        try:
            return list(map(_Memo(rule).__getitem__, self._sent))
        except (BadValue, TypeError):  # TypeError: a list or an object, which has no hash.
            memo = _Memo(rule)
            return self.each(lambda v: memo[v] if type(v) in _MEMOIZED else rule(v), filler)

    def _plain_numbers(self) -> NDArray[np.float64] | None:
        """The column if it is all numbers, numeric text and gaps, which give NaN."""
        for sent in self._with_and_without_blanks():
            with suppress(ValueError):
                numbers = msgspec.convert(sent, list[float | None], strict=False)
                return np.fromiter(numbers, np.float64, len(numbers))
        return None

    def _with_and_without_blanks(self) -> Iterable[Sequence[Any]]:
        yield self._sent
        yield [None if value == "" else value for value in self._sent]

    def _settle(
        self, numbers: NDArray[np.float64], bounds: values.NumberRule, rule: Callable[[Any], float]
    ) -> NDArray[np.float64]:
        """Leave whatever is absent or out of bounds to the rule."""
        doubtful = np.flatnonzero(~((numbers >= bounds.low) & (numbers <= bounds.high)))
        if len(doubtful):
            numbers[doubtful] = bounds.default
            present = [i for i in doubtful.tolist() if self._sent[i] is not None]
            numbers[present] = self.each(rule, math.nan, present)
        return numbers

    def _iso_times(self) -> list[float] | None:
        """The column if it is all ISO times, either all with a zone or all without."""
        with suppress(ValueError, TypeError):
            if not all(map(str.__contains__, self._sent, repeat(":"))):
                return None  # 20250131 is an epoch number, though it is ISO 8601 too.
            moments = list(map(datetime.fromisoformat, self._sent))
            epoch = _EPOCH.replace(tzinfo=moments[0].tzinfo and UTC)
            return list(map(timedelta.total_seconds, map(sub, moments, repeat(epoch))))
        return None


_MEMOIZED = frozenset({str, int, type(None)})


class _Memo(dict[Any, T], Generic[T]):
    def __init__(self, rule: Callable[[Any], T]) -> None:
        self._rule = rule

    def __missing__(self, value: Any) -> T:
        result = self[value] = self._rule(value)
        return result
