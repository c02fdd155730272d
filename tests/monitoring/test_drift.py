import subprocess
import sys

import numpy as np
import pytest

from stream_pv.monitoring.drift import Drift

SCALES = {
    "margins": lambda x: x,
    "tiny probabilities": lambda x: 1 / (1 + np.exp(12 - x)),
    "huge": lambda x: 1e300 * x,
    "few values": np.round,
}


def feed(drift, scores, scrape=700):
    for start in range(0, len(scores), scrape):
        drift.update(scores[start : start + scrape].tolist())
    return drift.detections


@pytest.fixture
def drift():
    drift = Drift()
    drift.load()
    return drift


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_quiet_until_each_shift(drift, scale):
    rng = np.random.default_rng(0)
    assert feed(drift, scale(rng.normal(size=200_000))) == 0
    for count, mean in enumerate([0.5, 8, 16], 1):
        assert feed(drift, scale(rng.normal(mean, size=3000))) == count


def test_a_change_of_spread_alone_is_found(drift):
    rng = np.random.default_rng(0)
    assert feed(drift, rng.normal(size=3000), scrape=7) == 0
    assert feed(drift, rng.normal(scale=2, size=3000), scrape=7) == 1


def test_constant_scores_are_quiet(drift):
    assert feed(drift, np.full(5000, 0.3)) == 0


def test_river_loads_only_when_needed_and_no_score_is_lost_meanwhile():
    script = """
import sys, time
import stream_pv.monitoring.server
from stream_pv.monitoring.drift import Drift

drift = Drift()
drift.update([0.0] * 10)
assert "river" not in sys.modules
drift.update([0.0] * 2000 + [1.0] * 2000)
assert drift.detections == 0
while not drift.detections:
    time.sleep(0.05)
    drift.update([])
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
