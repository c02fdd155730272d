"""Metric families for one scrape, whose series may differ in which labels they have."""

from collections.abc import Iterable, Mapping

from prometheus_client import Metric

PREFIX = "stream_pv_"

Labels = Mapping[str, str]
Series = Iterable[tuple[Labels, float | None]]
"""A series whose value is None is left out: no data must never read as 0."""


def gauge(name: str, meaning: str, series: Series | float) -> Metric:
    return _family(name, "gauge", "", meaning, series)


def counter(name: str, meaning: str, series: Series | float) -> Metric:
    return _family(name, "counter", "_total", meaning, series)


def _family(name: str, kind: str, suffix: str, meaning: str, series: Series | float) -> Metric:
    family = Metric(PREFIX + name, meaning, kind)
    for labels, value in series if isinstance(series, Iterable) else [({}, series)]:
        if value is not None:
            family.add_sample(family.name + suffix, dict(labels), value)
    return family
