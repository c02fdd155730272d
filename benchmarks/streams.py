"""Test streams with a known truth, ways of labelling them, and the loop that runs a calibrator."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from stream_pv import Calibrator
from stream_pv.calibration import RECEIPT
from stream_pv.calibration.decisions import ACCEPT, REJECT

STEADY = ("flat", "surge")
DRIFTING = ("step", "wave", "jumps", "walk")


@dataclass
class Stream:
    scores: np.ndarray
    labels: np.ndarray
    segments: list[str] | None = None


def simulate(name, seed, size=200_000, positives=0.1, apart=2.0, probabilities=False):
    """Negatives are N(mu, 1) and positives N(mu + apart, 1); `name` says what changes."""
    rng = np.random.default_rng(seed)
    time, index = np.arange(size) / size, np.arange(size)
    cycle = np.sin(2 * np.pi * 8 * time)
    noise, mu, share = rng.normal(size=size), 0.0, positives
    match name:
        case "flat":
            pass
        case "step":
            mu = time >= 0.5
        case "wave":
            mu = 0.5 * cycle
        case "jumps":
            mu = rng.normal(0, 0.6, 10)[(time * 10).astype(int)]
        case "walk":
            mu = rng.normal(0, 1.5 / np.sqrt(size), size).cumsum()
        case "creep":
            mu = 0.5 * time
        case "surge":
            share = np.where((time >= 0.5) & (time < 0.7), 0.4, positives)
        case "burst":
            share = np.where((time >= 0.5) & (index < size // 2 + 5000), 0.8, positives)
        case "scale":
            noise *= np.exp(0.25 * cycle)
        case "bulk":
            noise *= np.where(noise < 0, np.exp(0.7 * cycle), 1)
        case _:
            raise ValueError(f"no stream is called {name}")
    labels = (rng.random(size) < share).astype(np.int8)
    scores = mu + noise + apart * labels
    return Stream(expit(scores - 2) if probabilities else scores, labels)


@dataclass(frozen=True)
class Labelling:
    """The chance of a label and its delay in events, given the class and whether it was held."""

    chance: Callable = lambda positive, held: 1.0
    delay: Callable = lambda positive, held: 0


def late(delay, chance=Labelling.chance):
    return Labelling(chance, lambda positive, held: delay)


def by_class(positive, held):
    return np.where(positive, 1, 0.1)


def by_decision(if_held, otherwise):
    return lambda positive, held: np.where(held, if_held, otherwise)


def chargebacks(if_held):
    """Every event let through gets a label. Of the rest, only this share of the positives do."""
    return lambda positive, held: np.where(held, if_held * positive, 1)


@dataclass
class Run:
    verdicts: np.ndarray
    state: str = ""
    exported: list[float] = field(default_factory=list)


def run(calibrator: Calibrator, stream, labelling, seed=0, batch=50, scrape_from=None):
    """Decide `batch` events, learn the labels that have come due, and repeat."""
    size = len(stream.scores)
    draws = np.random.default_rng([seed, 1]).random(size)
    receipts, due, result = np.empty(size, RECEIPT), {}, Run(np.empty(size, np.uint8))
    for turn, start in enumerate(range(0, size, batch)):
        rows = np.arange(start, min(start + batch, size))
        segments = stream.segments and stream.segments[start : start + batch]
        decisions = calibrator.decide_many(stream.scores[rows], rows.astype(np.uint64), segments)
        calibrator.observe(calibrator.tally(decisions))
        receipts[start : start + batch] = decisions.receipts
        result.verdicts[rows] = decisions.verdicts

        positive, held = stream.labels[rows] == 1, decisions.verdicts != ACCEPT
        labelled = decisions.audits | (draws[rows] < labelling.chance(positive, held))
        waits = np.broadcast_to(labelling.delay(positive, held), rows.shape) // batch
        for wait in set(waits.tolist()):
            due.setdefault(turn + wait, []).append(rows[labelled & (waits == wait)])
        if turn in due:
            ready = np.concatenate(due.pop(turn))
            calibrator.learn_many(receipts.take(ready), stream.labels[ready], np.ones(len(ready)))
        if scrape_from is not None and start >= scrape_from and start % 5000 == 0:
            rate = calibrator.status().overall.negatives.error_rate
            result.exported.append(rate.value if rate else np.nan)
    result.state = calibrator.status().overall.state
    return result


def measure(verdicts, labels, target, skip=None, label=0):
    """Rate and tracking error on the controlled class, and the share of the other one caught."""
    skip = len(labels) // 10 if skip is None else skip
    verdicts, labels = verdicts[skip:], labels[skip:]
    fired = verdicts == (ACCEPT if label else REJECT)
    errors = fired[labels == label]
    blocks = errors[: len(errors) // 2000 * 2000].reshape(-1, 2000).mean(axis=1) / target
    return {
        "rate": errors.mean() / target,
        "tracking": np.sqrt(np.mean((blocks - 1) ** 2)) if len(blocks) else np.nan,
        "power": fired[labels != label].mean(),
    }
