"""Refusing bad input before it changes anything."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream_pv.calibration.decisions import Floats

LABELS: dict[object, int] = {0: 0, 1: 1, -1: 0}
LABEL_WORDS = {"true": 1, "yes": 1, "positive": 1, "false": 0, "no": 0, "negative": 0}
# Weights are held within these, so that their squares can be summed.
LIGHTEST, HEAVIEST = 1e-100, 1e100


def check_share(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < 1:
        example = 0.95 if name == "confidence" else 0.05
        raise ValueError(f"{name} must lie between 0 and 1, such as {example}, not {value!r}")


def check_lengths(count: int, **columns: object) -> None:
    for name, column in columns.items():
        if column is not None and (not hasattr(column, "__len__") or len(column) != count):
            raise ValueError(f"expected {count} {name}, one for each event")


def bad_score(score: object) -> ValueError:
    return ValueError(f"a score must be a finite number, not {score!r}")


def checked_label(label: object) -> int:
    """Read a label in any of its standard forms.

    >>> [checked_label(label) for label in (True, -1, "1", " No")]
    [1, 0, 1, 0]
    """
    try:
        if not isinstance(label, str):
            return LABELS[label]
        word = label.strip().casefold()
        return LABEL_WORDS[word] if word in LABEL_WORDS else LABELS[float(word)]
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"a label must be 1, True or 'yes', or else 0, -1, False or 'no', not {label!r}"
        ) from None


def bad_weight(weight: object) -> ValueError:
    return ValueError(f"a weight must be finite and not negative, not {weight!r}")


def checked_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise bad_weight(weight)
    return min(float(weight), HEAVIEST)


def checked_score(score: float) -> float:
    quick = isinstance(score, float) and math.isfinite(score)  # numpy's floats are floats too
    return float(score if quick else checked_scores(score).item())


def checked_scores(scores: ArrayLike) -> Floats:
    column = np.atleast_1d(scores)
    try:
        if column.dtype == bool:  # far more likely the labels than the scores
            raise TypeError
        column = column.astype(float, copy=False)
    except (TypeError, OverflowError):
        raise bad_score(column.item(0)) from None
    if column.ndim > 1:
        raise ValueError(f"expected one score for each event, not an array of shape {column.shape}")
    if not np.isfinite(column).all():
        raise bad_score(column[~np.isfinite(column)].item(0))
    return column


def checked_labels(labels: ArrayLike) -> NDArray[np.uint8]:
    column = np.asarray(labels)
    if column.ndim != 1:
        raise ValueError(f"expected one label for each event, not an array of shape {column.shape}")
    if column.dtype.kind not in "biuf" or not ((column == 0) | (abs(column) == 1)).all():
        return np.fromiter(map(checked_label, column.tolist()), np.uint8, len(column))
    checked: NDArray[np.uint8] = (column == 1).astype(np.uint8)
    return checked


def checked_weights(weights: ArrayLike) -> Floats:
    column = np.asarray(weights, float)
    good = np.isfinite(column) & (column >= 0)
    if not good.all():
        raise bad_weight(column[~good].item(0))
    return column.clip(max=HEAVIEST)
