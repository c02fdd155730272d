import numpy as np

from stream_pv.calibration.shelf import Shelf
from stream_pv.calibration.windows import FrozenWindow


def test_counts_match_direct_sums_as_windows_are_replaced():
    rng, shelf = np.random.default_rng(0), Shelf()

    def sample():
        size = rng.choice([0, 1, 2, 7, 8, 9, 100])
        return rng.integers(0, 20, size).astype(float), rng.integers(1, rng.choice([2, 5]), size)

    samples = [sample() for _ in range(12)]
    windows = [FrozenWindow(*each) for each in samples]
    for replaced in rng.integers(0, 12, 100):
        samples[replaced] = sample()
        windows[replaced] = FrozenWindow(*samples[replaced])
        which, queries = rng.integers(0, 12, 40), rng.integers(-2, 42, 40) / 2

        found = shelf.count(windows, which, queries, lambda: windows)

        for index, query, below, up_to in zip(which, queries, *found, strict=True):
            scores, weights = samples[index]
            scaled = weights * len(scores) / max(weights.sum(), 1)
            expected = scaled[scores < query].sum(), scaled[scores <= query].sum()
            np.testing.assert_allclose((below, up_to), expected)
