"""Wait on the product's readers and members in tests."""

import time
from collections.abc import Callable
from typing import Any

PATIENCE = 60


def until(done: Callable[[], object], *consumers: Any) -> list[Any]:
    """Poll the consumers in turn until `done()`, and return the batches that came meanwhile."""
    deadline = time.monotonic() + PATIENCE
    batches = []
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never came true")
        for consumer in consumers:
            batches += consumer.poll(1000, 0.05)
    return batches


def take(consumer: Any, count: int, column: str = "values") -> list[Any]:
    """One column of at least the next `count` records."""
    deadline = time.monotonic() + PATIENCE
    found: list[Any] = []
    while len(found) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {len(found)} of {count} records came")
        for batch in consumer.poll(1000, 0.05):
            found += getattr(batch, column)()
    return found
